/* What each optimizer does to one element. Valid as C and as CUDA, so that every kernel can share it.
 *
 * The structs mirror the named tuples of deepspeed/ops, field for field. Kernels are compiled without
 * contraction into fused multiply-adds, so a vector lane and a scalar tail round alike.
 */
#pragma once

#include <math.h>

#ifdef __CUDACC__
#define DS_ELEMENT static __host__ __device__ __forceinline__
#else
#define DS_ELEMENT static inline __attribute__((always_inline))
#endif

typedef struct {
    float l2;    /* weight decay that is added to the gradient */
    float decay; /* decoupled weight decay, as a factor on the parameter */
    float one_minus_beta1, beta2, one_minus_beta2;
    float root_scale; /* bias correction of the second moment's root */
    float eps;
    float step_size; /* learning rate with the bias correction of the first moment */
} ds_adam_rule;

typedef struct {
    float l2, eps, step_size;
} ds_adagrad_rule;

typedef struct {
    float decay, beta1, one_minus_beta1, beta2, one_minus_beta2, step_size;
} ds_lion_rule;

DS_ELEMENT float ds_adam_element(ds_adam_rule r, float param, float grad, float *exp_avg, float *exp_avg_sq)
{
    grad += r.l2 * param;
    float first = *exp_avg + (grad - *exp_avg) * r.one_minus_beta1;
    float second = *exp_avg_sq * r.beta2 + grad * r.one_minus_beta2 * grad;
    *exp_avg = first;
    *exp_avg_sq = second;
    return param * r.decay - first * r.step_size / (sqrtf(second) * r.root_scale + r.eps);
}

DS_ELEMENT float ds_adagrad_element(ds_adagrad_rule r, float param, float grad, float *sum)
{
    grad += r.l2 * param;
    *sum += grad * grad;
    return param - grad * r.step_size / (sqrtf(*sum) + r.eps);
}

DS_ELEMENT float ds_lion_element(ds_lion_rule r, float param, float grad, float *exp_avg)
{
    float blend = *exp_avg * r.beta1 + grad * r.one_minus_beta1;
    float sign = (blend > 0 ? 1.0f : 0.0f) - (blend < 0 ? 1.0f : 0.0f);
    *exp_avg = *exp_avg * r.beta2 + grad * r.one_minus_beta2;
    return param * r.decay - sign * r.step_size;
}
