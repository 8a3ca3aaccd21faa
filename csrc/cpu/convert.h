/* Conversions between fp32 and the 16-bit formats, a short run of elements at a time. All round to nearest even. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__F16C__) || defined(__AVX2__)
#include <immintrin.h>
#endif

#include "../includes/rounding.h"

#define DS_INLINE static inline __attribute__((always_inline))

/* Elements converted at once: few enough that all the streams of a kernel stay in flight together.
 * Narrower state has fewer bytes to an element, and more kinds to tell apart for each tile. */
enum { DS_TILE = 32, DS_LEAN_TILE = 64 };

DS_INLINE float from_bf16(uint16_t half) { return float_of((uint32_t)half << 16); }

DS_INLINE uint16_t to_bf16(float value)
{
    uint32_t bits = bits_of(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#ifdef __AVX2__
/* Eight of to_bf16, each in 32 bits. Compilers spend more instructions on narrowing these than on rounding. */
DS_INLINE __m256i to_bf16_lanes(const float *in)
{
    __m256 value = _mm256_loadu_ps(in);
    __m256i bits = _mm256_castps_si256(value), is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    return _mm256_blendv_epi8(_mm256_srli_epi32(rounded, 16), _mm256_set1_epi32(0x7fc0), is_nan);
}
#endif

#if defined(__F16C__)

DS_INLINE float from_fp16(uint16_t half) { return _cvtsh_ss(half); }

DS_INLINE uint16_t to_fp16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

#else /* Free of branches, so that the compiler vectorises them for any instruction set. */

DS_INLINE float from_fp16(uint16_t half)
{
    uint32_t magnitude = half & 0x7fff;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of((uint32_t)(half & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
}

DS_INLINE uint16_t to_fp16(float value)
{
    float size = fabsf(value);
    uint32_t bits = bits_of(size);
    uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Just above 0.5, floats are as far apart as fp16's subnormals, so the addition does the rounding. */
    uint32_t subnormal = bits_of(size + 0.5f) - bits_of(0.5f);
    uint32_t half = size < 0x1p-14f ? subnormal : normal;
    half = size >= 0x1p16f ? 0x7c00 : half;
    half = size != size ? 0x7e00 : half;
    return (bits_of(value) >> 16 & 0x8000) | half;
}

#endif

DS_INLINE void widen(float *restrict out, const uint16_t *restrict in, int kind, int count)
{
    int i = 0;
    if (kind == DS_BF16) {
        for (; i < count; i++) out[i] = from_bf16(in[i]);
        return;
    }
#ifdef __AVX512F__ /* A load stalls if it spans two stores that are still under way. */
    for (; i + 16 <= count; i += 16)
        _mm512_storeu_ps(out + i, _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(in + i))));
#endif
#ifdef __F16C__
    for (; i + 8 <= count; i += 8) _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(in + i))));
#endif
    for (; i < count; i++) out[i] = from_fp16(in[i]);
}

DS_INLINE void narrow(uint16_t *restrict out, const float *restrict in, int kind, int count)
{
    int i = 0;
    if (kind == DS_BF16) {
#ifdef __AVX2__
        for (; i + 16 <= count; i += 16) {
            __m256i interleaved = _mm256_packus_epi32(to_bf16_lanes(in + i), to_bf16_lanes(in + i + 8));
            _mm256_storeu_si256((void *)(out + i), _mm256_permute4x64_epi64(interleaved, _MM_SHUFFLE(3, 1, 2, 0)));
        }
#endif
        for (; i < count; i++) out[i] = to_bf16(in[i]);
        return;
    }
#ifdef __F16C__
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((void *)(out + i), _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
#endif
    for (; i < count; i++) out[i] = to_fp16(in[i]);
}

/* Elements [start, start + count) as floats: in place if they are, else widened into `scratch`. */
DS_INLINE const float *as_floats(float *scratch, ds_tensor t, int64_t start, int count)
{
    if (t.kind == DS_FP32) return (const float *)t.data + start;
    widen(scratch, (const uint16_t *)t.data + start, t.kind, count);
    return scratch;
}

/* Asks for memory some way past elements [start, start + count). The hardware's own guesses stop at each page. */
DS_INLINE void prefetch(ds_tensor t, int64_t start, int count)
{
    enum { AHEAD = 512, LINE = 64 };
    if (t.kind == DS_FP32)
        for (int i = 0; i < 4 * count; i += LINE) __builtin_prefetch((const char *)t.data + 4 * (start + AHEAD) + i);
    else if (t.kind == DS_BYTES)
        for (int i = 0; i < count; i += LINE) __builtin_prefetch((const char *)t.data + start + 2 * AHEAD + i);
    else if (t.kind != DS_ABSENT)
        for (int i = 0; i < 2 * count; i += LINE) __builtin_prefetch((const char *)t.data + 2 * (start + AHEAD) + i);
}
