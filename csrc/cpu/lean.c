/* The steps of optimizers.c for parameters and state of 16 or 8 bits, which are rounded stochastically.
 *
 * A tile at a time is widened to fp32 on the stack, so no wider copy reaches memory.
 */
#include "step.h"

typedef struct {
    ds_tensor values, scales; /* Only 8-bit values have scales. */
} moment;

/* One parameter: the lean columns of deepspeed/ops/optimizer.py. The address of `counter` is a number. */
typedef struct {
    ds_tensor param, grad, weight;
    moment first, second;
    ds_tensor counter;
} row;

enum { TILE = DS_LEAN_TILE, BLOCKS = TILE / DS_BLOCK };
_Static_assert(BLOCKS == sizeof(uint64_t), "the scales of a tile must fill one word");

/* Compilers do not vectorise work across the elements of a block. In 16 bits, a block is one 128-bit lane. */
#ifdef __AVX2__

#ifdef __AVX512BW__
typedef __m512i vector;
#define VECTOR(operation) _mm512_##operation
#else
typedef __m256i vector;
#define VECTOR(operation) _mm256_##operation
#endif

enum { PER_VECTOR = sizeof(vector) / sizeof(int16_t) };

/* Gives each element of a tile its block's byte of `scales`. */
DS_INLINE void spread(int16_t *each, uint64_t scales)
{
    int16_t places[TILE];
    for (int i = 0; i < TILE; i++) places[i] = 0xff00 | i / DS_BLOCK; /* A negative index gives a zero byte. */
    for (int i = 0; i < TILE; i += PER_VECTOR) {
        vector v;
        memcpy(&v, places + i, sizeof v);
        v = VECTOR(shuffle_epi8)((vector){0} + (long long)scales, v);
        memcpy(each + i, &v, sizeof v);
    }
}

/* Replaces each element of a tile by the largest of its block. */
DS_INLINE void spread_largest(int16_t *each)
{
    for (int i = 0; i < TILE; i += PER_VECTOR) {
        vector v;
        memcpy(&v, each + i, sizeof v);
        v = VECTOR(max_epi16)(v, VECTOR(alignr_epi8)(v, v, 8));
        v = VECTOR(max_epi16)(v, VECTOR(alignr_epi8)(v, v, 4));
        v = VECTOR(max_epi16)(v, VECTOR(alignr_epi8)(v, v, 2));
        memcpy(each + i, &v, sizeof v);
    }
}

#else

DS_INLINE void spread(int16_t *each, uint64_t scales)
{
    uint8_t bytes[BLOCKS];
    memcpy(bytes, &scales, BLOCKS);
    for (int b = 0; b < BLOCKS; b++)
        for (int i = 0; i < DS_BLOCK; i++) each[b * DS_BLOCK + i] = bytes[b];
}

DS_INLINE void spread_largest(int16_t *each)
{
    for (int16_t *block = each; block < each + TILE; block += DS_BLOCK) {
        int16_t largest = 0;
        for (int i = 0; i < DS_BLOCK; i++) largest = ds_greatest(largest, block[i]);
        for (int i = 0; i < DS_BLOCK; i++) block[i] = largest;
    }
}

#endif

DS_INLINE int blocks_in(int count) { return (count + DS_BLOCK - 1) / DS_BLOCK; }

DS_INLINE float *load_moment(float *restrict scratch, moment m, int64_t at, int count, int is_signed)
{
    if (m.values.kind != DS_BYTES) return (float *)as_floats(scratch, m.values, at, count);
    const uint8_t *codes = (const uint8_t *)m.values.data + at;
    uint64_t scales = 0;
    int16_t each[TILE];
    memcpy(&scales, (const uint8_t *)m.scales.data + at / DS_BLOCK, blocks_in(count));
    spread(each, scales);
    for (int i = 0; i < count; i++) scratch[i] = from_bf16(ds_decode(codes[i], each[i], is_signed));
    return scratch;
}

/* Values in fp32 were updated where they lie. */
DS_INLINE void store(ds_tensor t, const float *restrict values, const uint32_t *restrict draws, int shift, int64_t at,
                     int count)
{
    uint16_t *restrict out = (uint16_t *)t.data + at;
    if (t.kind == DS_BF16)
        for (int i = 0; i < count; i++) out[i] = ds_round_bf16(values[i], draws[i] << shift);
    if (t.kind == DS_FP16)
        for (int i = 0; i < count; i++) out[i] = ds_round_fp16(values[i], draws[i] << shift);
}

DS_INLINE void store_moment(moment m, const float *restrict values, const uint32_t *restrict draws, int shift,
                            int64_t at, int count, int is_signed)
{
    if (m.values.kind != DS_BYTES) return store(m.values, values, draws, shift, at, count);
    uint8_t *restrict codes = (uint8_t *)m.values.data + at;
    uint8_t *restrict scales = (uint8_t *)m.scales.data + at / DS_BLOCK;
    int16_t stubs[TILE], each[TILE];
    for (int i = 0; i < count; i++) stubs[i] = ds_round_stub(values[i], draws[i] << shift);
    for (int i = count; i < TILE; i++) stubs[i] = 0;
    for (int i = 0; i < TILE; i++) each[i] = ds_magnitude(stubs[i]);
    spread_largest(each);
    for (int i = 0; i < TILE; i++) each[i] = ds_block_scale(each[i], is_signed);
    for (int i = 0; i < count; i++) codes[i] = ds_encode(stubs[i], each[i], is_signed);
    for (int b = 0; b < blocks_in(count); b++) scales[b] = each[b * DS_BLOCK];
}

DS_INLINE void step_tile(algorithm which, settings s, const row *r, int64_t at, int count)
{
    prefetch(r->param, at, count), prefetch(r->grad, at, count), prefetch(r->weight, at, count);
    prefetch(r->first.values, at, count), prefetch(r->second.values, at, count);
    _Alignas(64) float scratch[4][TILE];
    _Alignas(64) uint32_t draws[TILE];
    uint32_t counter = (uintptr_t)r->counter.data + at;
    for (int i = 0; i < count; i++) draws[i] = ds_draw(counter + i);

    float *param = (float *)as_floats(scratch[0], r->param, at, count);
    const float *grad = as_floats(scratch[1], r->grad, at, count);
    float *first = load_moment(scratch[2], r->first, at, count, which != ADAGRAD);
    float *second = which == ADAM ? load_moment(scratch[3], r->second, at, count, 0) : NULL;
    uint16_t *weight = r->weight.kind == DS_ABSENT ? NULL : (uint16_t *)r->weight.data + at;
    if (weight && may_be_edited(param, weight, r->weight.kind, count)) adopt_edits(param, weight, r->weight.kind, count);
    update(which, s, param, grad, first, second, count);

    store(r->param, param, draws, DS_PARAM_SHIFT, at, count);
    if (weight) narrow(weight, param, r->weight.kind, count);
    store_moment(r->first, first, draws, DS_FIRST_SHIFT, at, count, which != ADAGRAD);
    if (which == ADAM) store_moment(r->second, second, draws, DS_SECOND_SHIFT, at, count, 0);
}

/* One copy serves the ends of all tensors, whatever the algorithm. It is built for size, since it hardly runs. */
static __attribute__((noinline, cold)) void step_end(algorithm which, settings s, const row *r, int64_t at, int count)
{
    step_tile(which, s, r, at, count);
}

DS_INLINE double step_range(algorithm which, const settings *shared, const row *tensor, int64_t at, int64_t stop)
{
    const settings s = own_settings(which, shared);
    const row r = *tensor;
    for (; at + TILE <= stop; at += TILE) step_tile(which, s, &r, at, TILE);
    if (at < stop) step_end(which, s, tensor, at, stop - at);
    return 0;
}

DS_OPTIMIZER(adam_lean, ADAM)
DS_OPTIMIZER(adagrad_lean, ADAGRAD)
DS_OPTIMIZER(lion_lean, LION)
