/* What the steps in fp32 (optimizers.c) and those on narrower state (lean.c) share. */
#pragma once

#include "convert.h"
#include "parallel.h"

/* The caller passes only as many floats as its rule has. */
typedef struct {
    float grad_factor;
    union {
        ds_adam_rule adam;
        ds_adagrad_rule adagrad;
        ds_lion_rule lion;
    };
} settings;

typedef enum { ADAM, ADAGRAD, LION } algorithm;

/* A quick test for the usual case, in which nothing was edited. It may raise a false alarm on a tie or NaN. */
DS_INLINE int may_be_edited(const float *restrict param, const uint16_t *restrict weight, int kind, int count)
{
    if (kind == DS_BF16) {
        /* A float rounds to a bf16 whose bits lie less than 0x8000 from its own. */
        uint32_t farthest = 0;
        for (int i = 0; i < count; i++) {
            uint32_t offset = bits_of(param[i]) - ((uint32_t)weight[i] << 16) + 0x7fff;
            farthest = offset > farthest ? offset : farthest;
        }
        return farthest > 2 * 0x7fff;
    }
    uint16_t expected[DS_LEAN_TILE], difference = 0;
    narrow(expected, param, kind, count);
    for (int i = 0; i < count; i++) difference |= expected[i] ^ weight[i];
    return difference != 0;
}

/* A weight that is not its rounded master was edited since the last step, and the edit wins. */
static void adopt_edits(float *restrict param, const uint16_t *restrict weight, int kind, int count)
{
    uint16_t expected[DS_LEAN_TILE];
    float edited[DS_LEAN_TILE];
    narrow(expected, param, kind, count);
    widen(edited, weight, kind, count);
    for (int i = 0; i < count; i++) param[i] = expected[i] == weight[i] ? param[i] : edited[i];
}

DS_INLINE void update(algorithm which, settings s, float *restrict param, const float *restrict grad,
                      float *restrict first, float *restrict second, int count)
{
    for (int i = 0; i < count; i++) {
        float g = grad[i] * s.grad_factor;
        if (which == ADAM) param[i] = ds_adam_element(s.adam, param[i], g, first + i, second + i);
        if (which == ADAGRAD) param[i] = ds_adagrad_element(s.adagrad, param[i], g, first + i);
        if (which == LION) param[i] = ds_lion_element(s.lion, param[i], g, first + i);
    }
}

/* A copy, which no store can alias. */
DS_INLINE settings own_settings(algorithm which, const settings *shared)
{
    settings s = {.grad_factor = shared->grad_factor};
    if (which == ADAM) s.adam = shared->adam;
    if (which == ADAGRAD) s.adagrad = shared->adagrad;
    if (which == LION) s.lion = shared->lion;
    return s;
}

/* The entry point of one algorithm, in a file that has defined `row` and `step_range`. */
#define DS_OPTIMIZER(name, which)                                                            \
    static double visit_##name(const void *s, const void *r, int64_t start, int64_t stop)    \
    {                                                                                        \
        return step_range(which, s, r, start, stop);                                         \
    }                                                                                        \
    int ds_##name(const row *rows, int64_t count, int threads, const settings *s)            \
    {                                                                                        \
        double unused;                                                                       \
        return ds_visit(visit_##name, s, rows, sizeof *rows, count, threads, &unused);       \
    }
