/* Optimizer steps that adopt edits, scale the gradient, update and write back in one pass over memory. */
#include <string.h>

#include "step.h"

/* The columns of deepspeed/ops/optimizer.py. An optimizer with one state tensor gives it twice. */
enum { PARAM, GRAD, WEIGHT, FIRST, SECOND, COLUMNS };

constexpr int STEP_ITEMS = 4;

template <typename Rule, int STATES>
static __global__ void __launch_bounds__(THREADS)
    step(const batch<COLUMNS> b, const Rule rule, float factor, const float *factor_on_device)
{
    const share s = share_of<STEP_ITEMS>(b, blockIdx.x);
    elements<STEP_ITEMS> param(b, s, PARAM), grad(b, s, GRAD), weight(b, s, WEIGHT);
    elements<STEP_ITEMS> first(b, s, FIRST), second(b, s, SECOND);
    if (factor_on_device) factor = *factor_on_device;
    param.load(), grad.load(), weight.load(), first.load();
    if (STATES == 2) second.load();
    DS_UNROLL for (int i = 0; i < STEP_ITEMS; i++) {
        float value = param.get(i), one = first.get(i), two = second.get(i);
        /* A weight that is not its rounded master was edited since the last step, and the edit wins. */
        if (weight.kind != DS_ABSENT && weight.bits[i] != weight.rounded(value)) value = weight.get(i);
        value = update(rule, value, grad.get(i) * factor, &one, &two);
        param.set(i, value), weight.set(i, value), first.set(i, one), second.set(i, two);
    }
    param.store(), weight.store(), first.store();
    if (STATES == 2) second.store();
}

/* `settings` holds the gradients' factor, then the rule. `factor_on_device`, if not NULL, replaces that factor. */
template <typename Rule, int STATES>
static const char *launch(const ds_tensor *table, int64_t count, int device, cudaStream_t stream, const float *settings,
                          const float *factor_on_device)
{
    Rule rule;
    memcpy(&rule, settings + 1, sizeof rule);
    return for_each_batch<COLUMNS, STEP_ITEMS>(table, count, device, [&](const batch<COLUMNS> &b) {
        step<Rule, STATES><<<b.tiles, THREADS, 0, stream>>>(b, rule, *settings, factor_on_device);
    });
}

#define DS_OPTIMIZER(name, STATES)                                                                           \
    extern "C" const char *ds_##name(const ds_tensor *table, int64_t count, int device, cudaStream_t stream, \
                                     const float *settings, const float *factor_on_device)                   \
    {                                                                                                        \
        return launch<ds_##name##_rule, STATES>(table, count, device, stream, settings, factor_on_device);   \
    }

DS_OPTIMIZER(adam, 2)
DS_OPTIMIZER(adagrad, 1)
DS_OPTIMIZER(lion, 1)

/* NULL, or why this library cannot run on the device: the driver may be older than nvcc, for one. */
extern "C" const char *ds_check_device(int device)
{
    cudaFuncAttributes unused;
    cudaError_t error = cudaSetDevice(device);
    if (!error) error = cudaFuncGetAttributes(&unused, step<ds_adam_rule, 2>);
    cudaGetLastError();
    return error ? cudaGetErrorString(error) : NULL;
}
