/* Stochastic rounding to 16 and to 8 bits. Valid as C and as CUDA, and free of branches, so that it vectorises.
 *
 * deepspeed/ops/rounding.py explains the draws and deepspeed/ops/moments.py the 8-bit codes. Both give the same bits.
 * Each rounding adds the top bits of a draw to the bits that it is about to drop.
 */
#pragma once

#include <string.h>

#include "rules.h"
#include "tensor.h"

/* One draw serves an element's parameter and both of its states. Each takes it shifted left by this much. */
enum { DS_PARAM_SHIFT = 0, DS_FIRST_SHIFT = 8, DS_SECOND_SHIFT = 16 };

DS_ELEMENT uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

DS_ELEMENT float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

DS_ELEMENT int32_t ds_least(int32_t a, int32_t b) { return a < b ? a : b; }

DS_ELEMENT int32_t ds_greatest(int32_t a, int32_t b) { return a > b ? a : b; }

/* The constants are those of MurmurHash3's finalizer, in which every bit of the input moves every bit of the result. */
DS_ELEMENT uint32_t ds_draw(uint32_t counter)
{
    counter = (counter ^ counter >> 16) * 0x85ebca6bu;
    counter = (counter ^ counter >> 13) * 0xc2b2ae35u;
    return counter ^ counter >> 16;
}

DS_ELEMENT uint32_t ds_round_bf16(float value, uint32_t draw)
{
    return value != value ? 0x7fc0 : (bits_of(value) + (draw >> 16)) >> 16;
}

/* The bits of a magnitude in a narrower format, whose least normal number has the bits `normal`, and which drops
 * `dropped` bits of a float. Adding that number to a smaller one spaces the results evenly, as subnormals are. */
DS_ELEMENT int32_t ds_round_magnitude(int32_t magnitude, int32_t normal, int dropped, uint32_t draw)
{
    int32_t moved = ds_greatest(bits_of(float_of(magnitude) + float_of(normal)), magnitude + (1 << 23));
    return (moved - normal + (int32_t)(draw >> (32 - dropped))) >> dropped;
}

DS_ELEMENT uint32_t ds_round_fp16(float value, uint32_t draw)
{
    int32_t magnitude = ds_least(bits_of(value) & 0x7fffffff, bits_of(0x1p16f));
    uint32_t half = ds_round_magnitude(magnitude, bits_of(0x1p-14f), 13, draw);
    return value != value ? 0x7e00 : (bits_of(value) >> 16 & 0x8000) | half;
}

/* The bits of a moment's magnitude. What is not finite, or nearly so, counts as 2^126. */
DS_ELEMENT int32_t ds_magnitude(float value) { return ds_least(bits_of(value) & 0x7fffffff, bits_of(0x1p126f)); }

/* The scale of a block: the float exponent of its least normal code, such that `largest` fits even if rounded up. */
DS_ELEMENT int32_t ds_block_scale(int32_t largest, int is_signed)
{
    return ds_greatest(((largest + (1 << 19) - 1) >> 23) - (is_signed ? 6 : 14), 5);
}

DS_ELEMENT uint32_t ds_encode(float value, int32_t scale, int is_signed, uint32_t draw)
{
    int32_t magnitude = ds_magnitude(value);
    int32_t code = ds_round_magnitude(magnitude, scale << 23, 19, draw);
    /* An update is divided by the root of a second moment, so one that is above zero must stay so. */
    return is_signed ? code | (bits_of(value) >> 24 & 0x80) : ds_greatest(code, ds_least(magnitude, 1));
}

DS_ELEMENT float ds_decode(uint32_t code, int32_t scale, int is_signed)
{
    int32_t normal = scale << 23;
    int32_t moved = ((is_signed ? code & 0x7f : code) << 19) + normal;
    uint32_t magnitude = moved - normal < 1 << 23 ? bits_of(float_of(moved) - float_of(normal)) : moved - (1 << 23);
    return float_of(is_signed ? magnitude | (code & 0x80) << 24 : magnitude);
}
