/* Optimizer steps that adopt edits, scale the gradient, update and write back in one pass over memory. */
#include "../includes/rules.h"
#include "convert.h"
#include "parallel.h"

/* One parameter, as deepspeed/ops/optimizer.py lays it out: eight 64-bit words. */
typedef struct {
    int64_t size;
    float *param;
    const void *grad;
    int64_t grad_dtype;
    uint16_t *weight; /* the 16-bit copy, or NULL */
    int64_t weight_dtype;
    float *state[2];
} row;

_Static_assert(sizeof(row) == 64, "pointers must have 64 bits");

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

/* A weight that is not its rounded master was edited since the last step, and the edit wins. */
DS_INLINE void adopt_edits(float *restrict param, const uint16_t *restrict weight, int dtype, int count)
{
    uint16_t expected[DS_TILE], difference = 0;
    narrow(expected, param, dtype, count);
    for (int i = 0; i < count; i++) difference |= expected[i] ^ weight[i];
    if (!difference) return;
    float edited[DS_TILE];
    widen(edited, weight, dtype, count);
    for (int i = 0; i < count; i++) param[i] = expected[i] == weight[i] ? param[i] : edited[i];
}

DS_INLINE void update(algorithm kind, settings s, float *restrict param, const float *restrict grad,
                      float *restrict first, float *restrict second, int count)
{
    for (int i = 0; i < count; i++) {
        float g = grad[i] * s.grad_factor;
        if (kind == ADAM) param[i] = ds_adam_element(s.adam, param[i], g, first + i, second + i);
        if (kind == ADAGRAD) param[i] = ds_adagrad_element(s.adagrad, param[i], g, first + i);
        if (kind == LION) param[i] = ds_lion_element(s.lion, param[i], g, first + i);
    }
}

DS_INLINE void step_tile(algorithm kind, settings s, row r, int64_t at, int count)
{
    float scratch[DS_TILE];
    const float *grad = as_floats(scratch, r.grad, r.grad_dtype, at, count);
    if (r.weight) adopt_edits(r.param + at, r.weight + at, r.weight_dtype, count);
    update(kind, s, r.param + at, grad, r.state[0] + at, kind == ADAM ? r.state[1] + at : NULL, count);
    if (r.weight) narrow(r.weight + at, r.param + at, r.weight_dtype, count);
}

DS_INLINE double step_range(algorithm kind, const settings *shared, const row *tensor, int64_t at, int64_t stop)
{
    settings s = {.grad_factor = shared->grad_factor}; /* Copies, which no store can alias. */
    if (kind == ADAM) s.adam = shared->adam;
    if (kind == ADAGRAD) s.adagrad = shared->adagrad;
    if (kind == LION) s.lion = shared->lion;
    const row r = *tensor;
    for (; at + DS_TILE <= stop; at += DS_TILE) step_tile(kind, s, r, at, DS_TILE);
    if (at < stop) step_tile(kind, s, r, at, stop - at);
    return 0;
}

#define DS_OPTIMIZER(name, kind)                                                             \
    static double visit_##name(const void *s, const void *r, int64_t start, int64_t stop)    \
    {                                                                                        \
        return step_range(kind, s, r, start, stop);                                          \
    }                                                                                        \
    int ds_##name(const row *rows, int64_t count, int threads, const settings *s)            \
    {                                                                                        \
        double unused;                                                                       \
        return ds_visit(visit_##name, s, rows, sizeof *rows, count, threads, &unused);       \
    }

DS_OPTIMIZER(adam, ADAM)
DS_OPTIMIZER(adagrad, ADAGRAD)
DS_OPTIMIZER(lion, LION)
