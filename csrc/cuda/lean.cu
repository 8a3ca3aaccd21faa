/* The steps of optimizers.cu for parameters and state of 16 or 8 bits, which are rounded stochastically.
 *
 * A thread takes the DS_BLOCK neighbouring elements that share a scale, so it needs no other thread's values. It moves
 * them in one access if they are aligned, as the engine's are.
 */
#include "../includes/rounding.h"
#include "step.h"

/* The lean columns of deepspeed/ops/optimizer.py. The address in COUNTER is a number. */
enum { PARAM, GRAD, WEIGHT, FIRST, FIRST_SCALES, SECOND, SECOND_SCALES, COUNTER, COLUMNS };

template <typename Word> struct alignas(sizeof(Word) == 1 ? 8 : 16) packed {
    uint32_t words[DS_BLOCK * sizeof(Word) / 4];
};

/* A thread's elements of one tensor, held as bits. Those past the tensor's end are zero. */
struct block {
    void *data;
    uint8_t *scale_at = NULL;
    int kind, count, scale = 0;
    int64_t start;
    uint32_t bits[DS_BLOCK] = {};

    __device__ block(const batch<COLUMNS> &b, int row, int column, int64_t start, int count)
        : data(b.data[row][column]), kind(b.kind[row][column]), count(count), start(start)
    {
        if (kind == DS_BYTES) scale_at = (uint8_t *)b.data[row][column + 1] + start / DS_BLOCK;
    }

    __device__ __forceinline__ void load()
    {
        if (kind == DS_FP32) load_as<uint32_t>();
        else if (kind == DS_BYTES) load_as<uint8_t>(), scale = *scale_at;
        else if (kind != DS_ABSENT) load_as<uint16_t>();
    }

    __device__ __forceinline__ float get(int i, bool is_signed = true) const
    {
        if (kind == DS_BYTES) return __uint_as_float((uint32_t)ds_decode(bits[i], scale, is_signed) << 16);
        if (kind == DS_FP16) return __half2float(__ushort_as_half(bits[i]));
        return __uint_as_float(kind == DS_BF16 ? bits[i] << 16 : bits[i]);
    }

    __device__ __forceinline__ uint32_t nearest(float value) const
    {
        if (kind == DS_FP16) return __half_as_ushort(__float2half_rn(value));
        return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    }

    __device__ __forceinline__ void store_nearest(const float (&values)[DS_BLOCK])
    {
        DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) bits[i] = nearest(values[i]);
        store_as<uint16_t>();
    }

    __device__ __forceinline__ void store(const float (&values)[DS_BLOCK], const uint32_t (&draws)[DS_BLOCK], int shift,
                                          bool is_signed = true)
    {
        if (kind == DS_FP32) {
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) bits[i] = __float_as_uint(values[i]);
            store_as<uint32_t>();
        } else if (kind == DS_BYTES) {
            int16_t largest = 0;
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) {
                bits[i] = i < count ? ds_round_stub(values[i], draws[i] << shift) : 0;
                largest = ds_greatest(largest, ds_magnitude(bits[i]));
            }
            *scale_at = scale = ds_block_scale(largest, is_signed);
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) bits[i] = ds_encode(bits[i], scale, is_signed);
            store_as<uint8_t>();
        } else if (kind == DS_BF16) {
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) bits[i] = ds_round_bf16(values[i], draws[i] << shift);
            store_as<uint16_t>();
        } else {
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) bits[i] = ds_round_fp16(values[i], draws[i] << shift);
            store_as<uint16_t>();
        }
    }

  private:
    template <typename Word> __device__ __forceinline__ bool moves_at_once(const Word *first) const
    {
        return count == DS_BLOCK && (uintptr_t)first % alignof(packed<Word>) == 0;
    }

    template <typename Word> __device__ __forceinline__ void load_as()
    {
        constexpr int WIDTH = 8 * sizeof(Word);
        const Word *first = (const Word *)data + start;
        if (moves_at_once(first)) {
            const packed<Word> all = *(const packed<Word> *)first;
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) bits[i] = (Word)(all.words[i * WIDTH / 32] >> i * WIDTH % 32);
        } else {
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++)
                if (i < count) bits[i] = first[i];
        }
    }

    template <typename Word> __device__ __forceinline__ void store_as() const
    {
        constexpr int WIDTH = 8 * sizeof(Word);
        Word *first = (Word *)data + start;
        if (moves_at_once(first)) {
            packed<Word> all = {};
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) all.words[i * WIDTH / 32] |= bits[i] << i * WIDTH % 32;
            *(packed<Word> *)first = all;
        } else {
            DS_UNROLL for (int i = 0; i < DS_BLOCK; i++)
                if (i < count) first[i] = bits[i];
        }
    }
};

template <typename Rule, int STATES, bool FIRST_IS_SIGNED>
static __global__ void __launch_bounds__(THREADS)
    step(const batch<COLUMNS> b, const Rule rule, float factor, const float *factor_on_device)
{
    const int row = row_of(b, blockIdx.x);
    const int64_t start = ((int64_t)(blockIdx.x - b.first_tile[row]) * THREADS + threadIdx.x) * DS_BLOCK;
    if (start >= b.size[row]) return;
    const int count = b.size[row] - start < DS_BLOCK ? (int)(b.size[row] - start) : DS_BLOCK;
    block param(b, row, PARAM, start, count), grad(b, row, GRAD, start, count), weight(b, row, WEIGHT, start, count);
    block first(b, row, FIRST, start, count), second(b, row, SECOND, start, count);
    if (factor_on_device) factor = *factor_on_device;
    param.load(), grad.load(), weight.load(), first.load();
    if (STATES == 2) second.load();

    const uint32_t counter = (uintptr_t)b.data[row][COUNTER] + start;
    float values[DS_BLOCK], ones[DS_BLOCK], twos[DS_BLOCK];
    uint32_t draws[DS_BLOCK];
    DS_UNROLL for (int i = 0; i < DS_BLOCK; i++) {
        float value = param.get(i);
        /* A weight that is not its rounded master was edited since the last step, and the edit wins. */
        if (weight.kind != DS_ABSENT && weight.bits[i] != weight.nearest(value)) value = weight.get(i);
        ones[i] = first.get(i, FIRST_IS_SIGNED);
        twos[i] = STATES == 2 ? second.get(i, false) : 0;
        values[i] = update(rule, value, grad.get(i) * factor, ones + i, twos + i);
        draws[i] = ds_draw(counter + i);
    }
    param.store(values, draws, DS_PARAM_SHIFT);
    if (weight.kind != DS_ABSENT) weight.store_nearest(values);
    first.store(ones, draws, DS_FIRST_SHIFT, FIRST_IS_SIGNED);
    if (STATES == 2) second.store(twos, draws, DS_SECOND_SHIFT, false);
}

/* `settings` holds the gradients' factor, then the rule. `factor_on_device`, if not NULL, replaces that factor. */
template <typename Rule, int STATES, bool FIRST_IS_SIGNED>
static const char *launch(const ds_tensor *table, int64_t count, int device, cudaStream_t stream, const float *settings,
                          const float *factor_on_device)
{
    Rule rule;
    memcpy(&rule, settings + 1, sizeof rule);
    return for_each_batch<COLUMNS, DS_BLOCK>(table, count, device, [&](const batch<COLUMNS> &b) {
        step<Rule, STATES, FIRST_IS_SIGNED><<<b.tiles, THREADS, 0, stream>>>(b, rule, *settings, factor_on_device);
    });
}

#define DS_OPTIMIZER(name, ...)                                                                                     \
    extern "C" const char *ds_##name##_lean(const ds_tensor *table, int64_t count, int device, cudaStream_t stream, \
                                            const float *settings, const float *factor_on_device)                   \
    {                                                                                                               \
        return launch<ds_##name##_rule, __VA_ARGS__>(table, count, device, stream, settings, factor_on_device);     \
    }

DS_OPTIMIZER(adam, 2, true)
DS_OPTIMIZER(adagrad, 1, false)
DS_OPTIMIZER(lion, 1, true)
