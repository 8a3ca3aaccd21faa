/* What the steps in optimizers.cu and those that round stochastically (lean.cu) share. */
#pragma once

#include "../includes/rules.h"
#include "tiles.h"

DS_DEVICE float update(ds_adam_rule r, float p, float g, float *a, float *b) { return ds_adam_element(r, p, g, a, b); }
DS_DEVICE float update(ds_adagrad_rule r, float p, float g, float *a, float *) { return ds_adagrad_element(r, p, g, a); }
DS_DEVICE float update(ds_lion_rule r, float p, float g, float *a, float *) { return ds_lion_element(r, p, g, a); }
