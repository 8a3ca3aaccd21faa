"""Stages 1 and 2 turn a trained bf16 parameter into fp32 when its group also holds fp32 ones

The config asks for no cast. The program prints what the bf16 layer returns for a bf16 input, after `initialize`.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 mixed_dtypes.py
Expected: ['torch.bfloat16', 'torch.bfloat16', 'torch.bfloat16', 'torch.bfloat16']
Actual: ['torch.bfloat16', 'torch.float32, and forward raises', 'torch.float32, and forward raises', 'torch.bfloat16']

Fault: `DeepSpeedZeroOptimizer.__init__` in `deepspeed/runtime/zero/stage_1_and_2.py` flattens each optimizer group into
one tensor, which promotes all to a common dtype. `_update_model_bit16_weights` then makes the parameters views of it.

Fix: Keep one flat buffer for each dtype within a group.
"""

import sys

import torch

import deepspeed


class Pair(torch.nn.ModuleList):
    def forward(self, x):
        return self[1](self[0](x).bfloat16())


def outcome(stage):
    model = Pair([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4, dtype=torch.bfloat16)])
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    try:
        engine.backward(engine(torch.ones(1, 4)).sum())
    except RuntimeError as error:
        if "same dtype" not in str(error):
            raise
        return f"{model[1].weight.dtype}, and forward raises"
    engine.step()
    return str(model[1].weight.dtype)


deepspeed.init_distributed("gloo")
expected, actual = ["torch.bfloat16"] * 4, [outcome(stage) for stage in range(4)]
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
