"""Stage 3 fails on a module whose parameters have no elements

Such layers arise from pruning, or from a head with no classes. The lower stages train the same model.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 empty_parameter.py
Expected: an output of shape (1, 3)
Actual: AssertionError({'id': 2, 'status': 'NOT_AVAILABLE', 'numel': 0, 'ds_numel': 0, ...

Fault: `PartitionedParameterCoordinator._fetch_sub_module_impl` in
`deepspeed/runtime/zero/partitioned_param_coordinator.py` skips the gather when there are no elements to fetch, and
then asserts that every parameter of the module is available.

Fix: Decide by whether any parameter is missing, not by the count of elements. An empty parameter needs no
communication, only its shape and status.
"""

import sys

import torch

import deepspeed


class SideBySide(torch.nn.ModuleList):
    def forward(self, x):
        return torch.cat([head(x) for head in self], dim=1)


deepspeed.init_distributed("gloo")
model = SideBySide([torch.nn.Linear(4, 3), torch.nn.Linear(4, 0)])
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

expected = "an output of shape (1, 3)"
try:
    output = engine(torch.ones(1, 4))
    engine.backward(output.sum())
    engine.step()
    actual = f"an output of shape {tuple(output.shape)}"
except AssertionError as error:
    actual = repr(error)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
