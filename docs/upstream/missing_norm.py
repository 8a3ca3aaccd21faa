"""In fp32 at stage 0, get_global_grad_norm() returns None

The gradient's norm is 3, and it is clipped to 1. The program prints what the engine reports after the step. A script
that formats or compares the result raises a TypeError.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 missing_norm.py
Expected: {'stage 0': 3.0, 'stage 1': 3.0, 'stage 2': 3.0, 'stage 3': 3.0}
Actual: {'stage 0': None, 'stage 1': 3.0, 'stage 2': 3.0, 'stage 3': 3.0}

Fault: `DeepSpeedEngine.clip_fp32_gradients` in `deepspeed/runtime/engine.py` drops the norm that its clipping returns.
Only the wrappers for ZeRO and for 16 bits record one.

Fix: Keep that result in `_global_grad_norm`.
"""

import sys

import torch

import deepspeed


def norm(stage):
    model = torch.nn.Linear(1, 1, bias=False)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    engine.backward(3 * engine(torch.ones(1, 1)).sum())
    engine.step()
    found = engine.get_global_grad_norm()
    return found and float(found)


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": norm(stage) for stage in range(4)}
expected = dict.fromkeys(actual, 3.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
