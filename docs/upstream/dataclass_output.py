"""Stage 3 fails in backward when a module that owns parameters returns a dataclass

The same module trains if it returns a dict. The program prints the gradient of the input, which equals the weight.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 dataclass_output.py
Expected: [[3.0, 3.0]]
Actual: RuntimeError('mat2 must be a matrix')

Fault: `apply_to_tensors_only` in `deepspeed/runtime/zero/utils.py` looks inside tuples, lists and dicts only; for
anything else it logs a warning. So the output gets no hook that gathers the module's weights before its backward.

Fix: Look inside dataclasses too. Better, gather a weight when autograd unpacks it, by saved-tensor hooks, so that the
type of the output does not matter.
"""

import dataclasses
import sys

import torch

import deepspeed


@dataclasses.dataclass
class Result:
    value: torch.Tensor


class Product(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((2, 1), 3.0))

    def forward(self, x):
        return Result(x @ self.weight)


deepspeed.init_distributed("gloo")
model = torch.nn.Sequential(Product())
config = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
x = torch.ones(1, 2, requires_grad=True)
loss = engine(x).value.sum()

expected = [[3.0, 3.0]]
try:
    engine.backward(loss)
    actual = x.grad.tolist()
except RuntimeError as error:
    actual = repr(error)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
