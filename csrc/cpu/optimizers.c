/* Optimizer steps that adopt edits, scale the gradient, update and write back in one pass over memory. */
#include "../includes/rules.h"
#include "convert.h"
#include "parallel.h"

/* One parameter: the columns of deepspeed/ops/optimizer.py. An optimizer with one state tensor gives it twice. */
typedef struct {
    ds_tensor param, grad, weight, first, second;
} row;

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
    uint16_t expected[DS_TILE], difference = 0;
    narrow(expected, param, kind, count);
    for (int i = 0; i < count; i++) difference |= expected[i] ^ weight[i];
    return difference != 0;
}

/* A weight that is not its rounded master was edited since the last step, and the edit wins. */
static void adopt_edits(float *restrict param, const uint16_t *restrict weight, int kind, int count)
{
    uint16_t expected[DS_TILE];
    float edited[DS_TILE];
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

DS_INLINE void step_tile(algorithm which, settings s, row r, int64_t at, int count)
{
    prefetch(r.param, at, count), prefetch(r.grad, at, count), prefetch(r.weight, at, count);
    prefetch(r.first, at, count), prefetch(r.second, at, count);
    float scratch[DS_TILE], *param = (float *)r.param.data + at;
    uint16_t *weight = r.weight.kind == DS_ABSENT ? NULL : (uint16_t *)r.weight.data + at;
    const float *grad = as_floats(scratch, r.grad, at, count);
    if (weight && may_be_edited(param, weight, r.weight.kind, count)) adopt_edits(param, weight, r.weight.kind, count);
    update(which, s, param, grad, (float *)r.first.data + at, (float *)r.second.data + at, count);
    if (weight) narrow(weight, param, r.weight.kind, count);
}

DS_INLINE double step_range(algorithm which, const settings *shared, const row *tensor, int64_t at, int64_t stop)
{
    settings s = {.grad_factor = shared->grad_factor}; /* Copies, which no store can alias. */
    if (which == ADAM) s.adam = shared->adam;
    if (which == ADAGRAD) s.adagrad = shared->adagrad;
    if (which == LION) s.lion = shared->lion;
    const row r = *tensor;
    for (; at + DS_TILE <= stop; at += DS_TILE) step_tile(which, s, r, at, DS_TILE);
    if (at < stop) step_tile(which, s, r, at, stop - at);
    return 0;
}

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

DS_OPTIMIZER(adam, ADAM)
DS_OPTIMIZER(adagrad, ADAGRAD)
DS_OPTIMIZER(lion, LION)
