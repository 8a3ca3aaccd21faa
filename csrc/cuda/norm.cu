/* The sum of squares of many tensors, in double precision, where no square of a float can overflow. */
#include "tiles.h"

constexpr int NORM_ITEMS = 16, WARP = 32;

/* Each block adds to a sum of its own. With no atomics, the same tensors always give the same bits. */
static __global__ void __launch_bounds__(THREADS) add_squares(const batch<1> b, double *sums)
{
    double sum = 0;
    for (int64_t tile = blockIdx.x; tile < b.tiles; tile += gridDim.x) {
        elements<NORM_ITEMS> values(b, share_of<NORM_ITEMS>(b, tile), 0);
        values.load();
        DS_UNROLL for (int i = 0; i < NORM_ITEMS; i++) {
            double value = values.get(i);
            sum = fma(value, value, sum);
        }
    }
    __shared__ double of_warp[THREADS / WARP];
    for (int lanes = WARP / 2; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < THREADS / WARP; warp++) sum += of_warp[warp];
        sums[blockIdx.x] += sum;
    }
}

/* Adds the squares to the `blocks` partial sums on the device, which the caller zeroes and then totals. */
extern "C" const char *ds_sum_of_squares(const ds_tensor *table, int64_t count, int device, cudaStream_t stream,
                                         double *sums, int blocks)
{
    return for_each_batch<1, NORM_ITEMS>(table, count, device, [&](const batch<1> &b) {
        add_squares<<<b.tiles < blocks ? b.tiles : blocks, THREADS, 0, stream>>>(b, sums);
    });
}
