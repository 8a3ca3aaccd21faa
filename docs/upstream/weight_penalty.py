"""At stage 3 a penalty on the weights, added to the loss after forward, is computed from empty tensors

Four weights of 3 give a sum of squares of 36, and a gradient of 6 each.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 weight_penalty.py
Expected: penalty 36.0, then gradient [[6.0, 6.0, 6.0, 6.0]]
Actual: penalty 0.0, then RuntimeError('Function PowBackward0 returned an invalid gradient at index 0 - got [0] but
    expected shape compatible with [1, 4]')

Fault: `ZeROOrderedDict.__getitem__` in `deepspeed/runtime/zero/parameter_offload.py` gathers a partitioned parameter on
access only while a forward is running. Afterwards the caller computes with the empty placeholder.

Fix: Let a partitioned parameter intercept the torch functions that are applied to it, and gather itself for them and
for their backward. Short of that, raise at the use, with the parameter's name.
"""

import sys

import torch

import deepspeed
from deepspeed.utils import safe_get_full_grad

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(4, 1, bias=False)
torch.nn.init.constant_(model.weight, 3)
config = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
loss = engine(torch.zeros(1, 4)).sum()
penalty = model.weight.square().sum()

expected = "penalty 36.0, then gradient [[6.0, 6.0, 6.0, 6.0]]"
try:
    engine.backward(loss + penalty)
    actual = f"penalty {penalty.item()}, then gradient {safe_get_full_grad(model.weight).tolist()}"
except RuntimeError as error:
    actual = f"penalty {penalty.item()}, then {error!r}"
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
