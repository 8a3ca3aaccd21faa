/* Optimizer steps that adopt edits, scale the gradient, update and write back in one pass over memory. */
#include "step.h"

/* One parameter: the columns of deepspeed/ops/optimizer.py. An optimizer with one state tensor gives it twice. */
typedef struct {
    ds_tensor param, grad, weight, first, second;
} row;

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
    const settings s = own_settings(which, shared);
    const row r = *tensor;
    for (; at + DS_TILE <= stop; at += DS_TILE) step_tile(which, s, r, at, DS_TILE);
    if (at < stop) step_tile(which, s, r, at, stop - at);
    return 0;
}

DS_OPTIMIZER(adam, ADAM)
DS_OPTIMIZER(adagrad, ADAGRAD)
DS_OPTIMIZER(lion, LION)
