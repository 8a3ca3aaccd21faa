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

/* These two move between a value for each block of a tile and one for each element. Compilers do not vectorise that. */
#ifdef __AVX2__

DS_INLINE void spread(int32_t *restrict each, const uint8_t *restrict scales)
{
    __m256i all = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)scales));
#ifdef __AVX512F__
    const __m512i halves = _mm512_set_epi32(1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0);
    for (int b = 0; b < BLOCKS; b += 2) {
        __m512i blocks = _mm512_add_epi32(halves, _mm512_set1_epi32(b));
        _mm512_storeu_si512(each + b * DS_BLOCK, _mm512_permutexvar_epi32(blocks, _mm512_castsi256_si512(all)));
    }
#else
    for (int b = 0; b < BLOCKS; b++)
        _mm256_storeu_si256((void *)(each + b * DS_BLOCK), _mm256_permutevar8x32_epi32(all, _mm256_set1_epi32(b)));
#endif
}

/* Each round halves the number of vectors, and the number of lanes that belong to a block. */
DS_INLINE void find_largest(int32_t *restrict largest, const int32_t *restrict each)
{
    __m256i v[BLOCKS];
    for (int b = 0; b < BLOCKS; b++) v[b] = _mm256_loadu_si256((const void *)(each + b * DS_BLOCK));
    for (int b = 0; b < 8; b += 2)
        v[b] = _mm256_max_epi32(_mm256_unpacklo_epi32(v[b], v[b + 1]), _mm256_unpackhi_epi32(v[b], v[b + 1]));
    for (int b = 0; b < 8; b += 4)
        v[b] = _mm256_max_epi32(_mm256_unpacklo_epi64(v[b], v[b + 2]), _mm256_unpackhi_epi64(v[b], v[b + 2]));
    __m256i low = _mm256_permute2x128_si256(v[0], v[4], 0x20), high = _mm256_permute2x128_si256(v[0], v[4], 0x31);
    _mm256_storeu_si256((void *)largest, _mm256_max_epi32(low, high));
}

#else

DS_INLINE void spread(int32_t *restrict each, const uint8_t *restrict scales)
{
    for (int b = 0; b < BLOCKS; b++)
        for (int i = 0; i < DS_BLOCK; i++) each[b * DS_BLOCK + i] = scales[b];
}

DS_INLINE void find_largest(int32_t *restrict largest, const int32_t *restrict each)
{
    for (int b = 0; b < BLOCKS; b++) {
        largest[b] = 0;
        for (int i = 0; i < DS_BLOCK; i++) largest[b] = ds_greatest(largest[b], each[b * DS_BLOCK + i]);
    }
}

#endif

DS_INLINE int blocks_in(int count) { return (count + DS_BLOCK - 1) / DS_BLOCK; }

DS_INLINE float *load_moment(float *restrict scratch, moment m, int64_t at, int count, int is_signed)
{
    if (m.values.kind != DS_BYTES) return (float *)as_floats(scratch, m.values, at, count);
    const uint8_t *codes = (const uint8_t *)m.values.data + at;
    uint8_t scales[BLOCKS] = {0};
    int32_t each[TILE];
    memcpy(scales, (const uint8_t *)m.scales.data + at / DS_BLOCK, blocks_in(count));
    spread(each, scales);
    for (int i = 0; i < count; i++) scratch[i] = ds_decode(codes[i], each[i], is_signed);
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
    uint8_t *restrict codes = (uint8_t *)m.values.data + at, scales[BLOCKS];
    int32_t each[TILE], largest[BLOCKS];
    for (int i = 0; i < count; i++) each[i] = ds_magnitude(values[i]);
    for (int i = count; i < TILE; i++) each[i] = 0;
    find_largest(largest, each);
    for (int b = 0; b < BLOCKS; b++) scales[b] = ds_block_scale(largest[b], is_signed);
    spread(each, scales);
    for (int i = 0; i < count; i++) codes[i] = ds_encode(values[i], each[i], is_signed, draws[i] << shift);
    memcpy((uint8_t *)m.scales.data + at / DS_BLOCK, scales, blocks_in(count));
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
