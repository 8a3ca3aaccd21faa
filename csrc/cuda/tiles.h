/* Cuts the rows of a table into tiles, each the work of one block, and moves a thread's share of a tile.
 *
 * The rows travel as a kernel argument, so nothing is allocated, copied or waited for. Neighbouring threads take
 * neighbouring elements, one at a time: that needs no alignment, and the engine's tensors start anywhere.
 */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../includes/tensor.h"

#define DS_DEVICE static __device__ __forceinline__
#define DS_UNROLL _Pragma("unroll")

constexpr int THREADS = 256;

/* As many rows of WIDTH tensors as fit, beside a few settings, in the 4 KiB of arguments that any driver takes. */
template <int WIDTH> struct batch {
    static constexpr int ROWS = 3968 / (12 + 9 * WIDTH);
    void *data[ROWS][WIDTH];
    int64_t size[ROWS];
    int32_t first_tile[ROWS];
    uint8_t kind[ROWS][WIDTH];
    int32_t rows, tiles;
};

/* NULL, or what went wrong since the last call. */
static const char *last_error()
{
    cudaError_t error = cudaGetLastError();
    return error ? cudaGetErrorString(error) : NULL;
}

/* Calls launch(batch) until every row that has elements was in a batch. Returns NULL or an error. */
template <int WIDTH, int ITEMS, typename Launch>
static const char *for_each_batch(const ds_tensor *table, int64_t count, int device, Launch launch)
{
    if (cudaSetDevice(device)) return last_error();
    for (const ds_tensor *row = table, *end = table + count * WIDTH; row < end;) {
        batch<WIDTH> b = {};
        for (; row < end && b.rows < b.ROWS; row += WIDTH) {
            int64_t tiles = (row->size + THREADS * ITEMS - 1) / (THREADS * ITEMS);
            if (!tiles) continue;
            if (tiles > INT32_MAX) return "a tensor has too many elements";
            if (tiles > INT32_MAX - b.tiles) break;
            for (int j = 0; j < WIDTH; j++) b.data[b.rows][j] = row[j].data, b.kind[b.rows][j] = row[j].kind;
            b.size[b.rows] = row->size;
            b.first_tile[b.rows++] = b.tiles;
            b.tiles += tiles;
        }
        if (b.rows) launch(b);
        if (const char *error = last_error()) return error;
    }
    return NULL;
}

template <int WIDTH> DS_DEVICE int row_of(const batch<WIDTH> &b, int tile)
{
    int row = 0;
    for (int stop = b.rows; stop - row > 1;) {
        int middle = (row + stop) / 2;
        if (b.first_tile[middle] <= tile) row = middle;
        else stop = middle;
    }
    return row;
}

/* A thread's elements are at `start + i * THREADS`, for each i < ITEMS with `i * THREADS < left`. */
struct share {
    int row, left;
    int64_t start;
};

template <int ITEMS, int WIDTH> DS_DEVICE share share_of(const batch<WIDTH> &b, int tile)
{
    int row = row_of(b, tile);
    int64_t start = (int64_t)(tile - b.first_tile[row]) * (THREADS * ITEMS) + threadIdx.x;
    int64_t left = b.size[row] - start;
    return {row, left < THREADS * ITEMS ? (int)left : THREADS * ITEMS, start};
}

/* A thread's elements of one tensor, held as bits. Only `get` waits for them, so all loads are in flight together. */
template <int ITEMS> struct elements {
    void *data;
    int kind;
    share at;
    uint32_t bits[ITEMS] = {};

    template <int WIDTH>
    __device__ elements(const batch<WIDTH> &b, share s, int column)
        : data(b.data[s.row][column]), kind(b.kind[s.row][column]), at(s)
    {
    }

    __device__ void load()
    {
        if (kind == DS_FP32) load_as<uint32_t>();
        else if (kind != DS_ABSENT) load_as<uint16_t>();
    }

    __device__ void store() const
    {
        if (kind == DS_FP32) store_as<uint32_t>();
        else if (kind != DS_ABSENT) store_as<uint16_t>();
    }

    __device__ float get(int i) const
    {
        if (kind == DS_FP16) return __half2float(__ushort_as_half(bits[i]));
        return __uint_as_float(kind == DS_BF16 ? bits[i] << 16 : bits[i]);
    }

    __device__ uint32_t rounded(float value) const
    {
        if (kind == DS_FP32) return __float_as_uint(value);
        if (kind == DS_FP16) return __half_as_ushort(__float2half_rn(value));
        return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    }

    __device__ void set(int i, float value) { bits[i] = rounded(value); }

  private:
    template <typename Word> __device__ void load_as()
    {
        const Word *words = (const Word *)data + at.start;
        DS_UNROLL for (int i = 0; i < ITEMS; i++)
            if (i * THREADS < at.left) bits[i] = words[i * THREADS];
    }

    template <typename Word> __device__ void store_as() const
    {
        Word *words = (Word *)data + at.start;
        DS_UNROLL for (int i = 0; i < ITEMS; i++)
            if (i * THREADS < at.left) words[i * THREADS] = bits[i];
    }
};
