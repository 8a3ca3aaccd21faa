/* Just enough of CUDA to run csrc/cuda on a CPU, so that its indexing and batching are tested without a GPU.
 *
 * A block's threads run one after another, from the last to the first. That serves kernels in which values only
 * travel towards thread 0.
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads()

typedef int cudaError_t, cudaFuncAttributes;
typedef void *cudaStream_t;
#define cudaSetDevice(device) 0
#define cudaGetLastError() 0
#define cudaGetErrorString(error) ""
#define cudaFuncGetAttributes(...) 0

static struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;

/* `kernel<<<blocks, threads, 0, stream>>>(...)` is rewritten as `EACH_THREAD(blocks, threads, 0, stream) kernel(...)`. */
#define EACH_THREAD(blocks, threads, ...)                                        \
    for (gridDim.x = (blocks), blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) \
        for (threadIdx.x = (threads); threadIdx.x--;)

static inline double __shfl_down_sync(unsigned, double value, unsigned lanes)
{
    static double offered[32][32]; /* by distance and lane */
    unsigned lane = threadIdx.x % 32;
    offered[lanes][lane] = value;
    return lane + lanes < 32 ? offered[lanes][lane + lanes] : value;
}

#define __float_as_uint(value) __builtin_bit_cast(uint32_t, value)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __half_as_ushort(value) __builtin_bit_cast(uint16_t, value)
#define __ushort_as_half(bits) __builtin_bit_cast(_Float16, (uint16_t)(bits))
#define __half2float (float)
#define __float2half_rn (_Float16)
#define __bfloat16_as_ushort

static inline uint16_t __float2bfloat16_rn(float value)
{
    uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
