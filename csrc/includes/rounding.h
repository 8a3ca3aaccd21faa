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

DS_ELEMENT uint32_t ds_round_fp16(float value, uint32_t draw)
{
    float size = fabsf(value) < 0x1p16f ? fabsf(value) : 0x1p16f;
    /* Adding the least normal number to smaller ones spaces the results evenly, as subnormals are. */
    uint32_t moved = bits_of(size + (size < 0x1p-14f ? 0x1p-14f : size));
    uint32_t half = (moved - bits_of(0x1p-14f) + (draw >> 19)) >> 13;
    return value != value ? 0x7e00 : (bits_of(value) >> 16 & 0x8000) | half;
}

/* A moment on its way to 8 bits is a *stub*: a float's sign, its exponent and three bits of its mantissa. */
DS_ELEMENT int16_t ds_round_stub(float value, uint32_t draw) { return (bits_of(value) + (draw >> 12)) >> 20; }

DS_ELEMENT int16_t ds_greatest(int16_t a, int16_t b) { return a > b ? a : b; }

DS_ELEMENT int16_t ds_magnitude(int16_t stub) { return stub & 0x7ff; }

/* A block's scale is the exponent that its codes count from. It puts the largest magnitude among the last eight. */
DS_ELEMENT int16_t ds_block_scale(int16_t largest, int is_signed)
{
    return ds_greatest((largest >> 3) - (is_signed ? 15 : 31), 0);
}

DS_ELEMENT uint8_t ds_encode(int16_t stub, int16_t scale, int is_signed)
{
    int16_t magnitude = ds_magnitude(stub);
    /* An update is divided by the root of a second moment, so one that is above zero must stay so. */
    int16_t code = ds_greatest(magnitude - (scale << 3), !is_signed && magnitude);
    return is_signed ? code | (stub >> 4 & 0x80) : code;
}

/* The result is a bf16. */
DS_ELEMENT uint16_t ds_decode(uint16_t code, uint16_t scale, int is_signed)
{
    uint16_t steps = is_signed ? code & 0x7f : code;
    uint16_t magnitude = steps ? (steps << 4) + (scale << 7) : 0;
    return is_signed ? magnitude | (code << 8 & 0x8000) : magnitude;
}
