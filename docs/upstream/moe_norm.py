"""In 16 bits at stage 0, the gradient norm leaves out the experts unless the optimizer is FusedAdam

The dense layer's gradient is 3 and the expert's is 4. The program prints the norm that clipping uses.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 moe_norm.py
Expected: {'stage 0': 5.0, 'stage 1': 5.0}
Actual: {'stage 0': 3.0, 'stage 1': 5.0}

Fault: `FP16_UnfusedOptimizer.step` in `deepspeed/runtime/fp16/unfused_optimizer.py` separates the experts' gradients
from the shared ones, and takes the norm of the shared ones only.

Fix: Add the experts' squared norm, summed over the expert-parallel group, as `clip_grad_norm_` does in fp32.
"""

import sys

import torch

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer


def scalar_layer(value):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, value)
    return layer


def gradient_norm(stage):
    model = torch.nn.Sequential(scalar_layer(4), MoE(1, scalar_layer(3), num_experts=1))
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
    output, *_ = engine(torch.ones(1, 4, 1, dtype=torch.bfloat16))
    engine.backward(output.mean())
    engine.step()
    return round(float(engine.get_global_grad_norm()), 2)


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": gradient_norm(stage) for stage in (0, 1)}
expected = dict.fromkeys(actual, 5.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
