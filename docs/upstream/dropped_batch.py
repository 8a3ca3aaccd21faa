"""From stage 1 on, engine.zero_grad() does not drop the gradients

A loop drops a bad batch, whose gradient is 100, by calling `engine.zero_grad()`. The next batch has a gradient of 1.
The program prints how far one SGD step at rate 1 moves the weight.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 dropped_batch.py
Expected: {'stage 0': 1.0, 'stage 1': 1.0, 'stage 2': 1.0, 'stage 3': 1.0}
Actual: {'stage 0': 1.0, 'stage 1': 101.0, 'stage 2': 101.0, 'stage 3': 101.0}

Fault: `DeepSpeedEngine.zero_grad` in `deepspeed/runtime/engine.py` only sets each `param.grad` to None. By then ZeRO
has moved the gradients into buffers of its own, and the next backward adds to those.

Fix: Have it clear the ZeRO optimizer's accumulated gradients too, as a step that overflows does.
"""

import sys

import torch

import deepspeed


def movement(stage):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    engine.backward(100 * engine(torch.ones(1, 1)).sum())
    engine.zero_grad()
    engine.backward(engine(torch.ones(1, 1)).sum())
    engine.step()
    return -engine(torch.ones(1, 1)).item()


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": movement(stage) for stage in range(4)}
expected = dict.fromkeys(actual, 1.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
