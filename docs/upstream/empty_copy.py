"""At stage 3, saving state_dict() or copying the module gives empty tensors without a warning

An export or an averaged copy that was written for a lower stage seems to succeed, and holds no weights. That the
weights need gathering first is intended; the fault is the silence.

Kind: lost data
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 empty_copy.py
Expected: {'save': 'whole or refused', 'deepcopy': 'whole or refused'}
Actual: {'save': 'shape (0,)', 'deepcopy': 'shape (0,)'}

Fault: `free_param` in `deepspeed/runtime/zero/partition_parameters.py` leaves an ordinary empty tensor in a partitioned
parameter, and nothing stops torch from saving or copying that.

Fix: Make the placeholder raise when it is pickled or copied, with the parameter's name and a pointer to
`GatheredParameters`. The engine's own checkpoints, which store placeholders on purpose, need a way around that.
"""

import copy
import io
import sys

import torch

import deepspeed


def save(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))["weight"]


def deepcopy(module):
    return copy.deepcopy(module).weight


def outcome(take):
    try:
        shape = tuple(take(model).shape)
    except RuntimeError as error:
        if "GatheredParameters" not in str(error):
            raise
        return "whole or refused"
    return "whole or refused" if shape == (4, 4) else f"shape {shape}"


deepspeed.init_distributed("gloo")
model = torch.nn.Linear(4, 4, bias=False)
config = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
actual = {take.__name__: outcome(take) for take in (save, deepcopy)}
expected = dict.fromkeys(actual, "whole or refused")
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
