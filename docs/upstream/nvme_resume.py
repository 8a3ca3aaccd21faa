"""Resuming with the optimizer on NVMe loses Adam's step count and moments

The program saves after five steps, reverses the gradient, and prints the size of the next step in learning rates.
Momentum should keep it going forward. A new engine goes back by 1, as a new Adam does. An engine that took one step
before it loaded has the saved moments, but keeps its own step count.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 nvme_resume.py
Expected: {'unbroken': 0.57, 'new engine': 0.57, 'used engine': 0.57}
Actual: {'unbroken': 0.57, 'new engine': -1.0, 'used engine': -0.05}

Fault: `DeepSpeedEngine.load_checkpoint` in `deepspeed/runtime/engine.py` skips `_load_zero_checkpoint` when the
optimizer is on NVMe, and only copies the swap files back. They do not hold the step count. And a new optimizer has no
state yet, so the swapper knows of no moments to read, and the first step starts them from zero.

Fix: On this path too, read the rank's optimizer file. Restore the step counts from it, and register each saved state
tensor with the swapper before the first step.
"""

import sys
import tempfile

import torch

import deepspeed
from deepspeed.ops.op_builder import AsyncIOBuilder

if not AsyncIOBuilder().is_compatible():
    sys.exit("cannot run here: the async_io op needs libaio")


def new_engine(swap):
    model = torch.nn.Linear(1024, 512, bias=False)  # Large enough to be swapped.
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": swap}},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def step(engine, sign=1):
    """Returns the mean weight before the step."""
    output = engine(torch.ones(1, 1024))
    engine.backward(sign * output.sum())
    engine.step()
    return output.mean().item() / 1024


def next_step_size(engine):
    return round((step(engine, -1) - step(engine, -1)) / 0.01, 2)


deepspeed.init_distributed("gloo")
with tempfile.TemporaryDirectory() as folder:
    engines = {name: new_engine(tempfile.mkdtemp(dir=folder)) for name in ("unbroken", "new engine", "used engine")}
    unbroken, new, used = engines.values()
    for engine in [unbroken] * 5 + [used]:
        step(engine)
    unbroken.save_checkpoint(f"{folder}/saved")
    new.load_checkpoint(f"{folder}/saved")
    used.load_checkpoint(f"{folder}/saved")
    actual = {name: next_step_size(engine) for name, engine in engines.items()}
expected = dict.fromkeys(actual, 0.57)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
