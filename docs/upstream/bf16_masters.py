"""With bf16 masters, every update below half a step of bf16 is lost

4,096 weights start at 1.5, where bf16's values are 0.008 apart, and Adam takes 20 steps of 0.001. The program prints
how far their mean has moved. They never move, however long the run is.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 bf16_masters.py
Expected: {'stage 1': 0.02, 'stage 2': 0.02, 'stage 3': 0.02}
Actual: {'stage 1': 0.0, 'stage 2': 0.0, 'stage 3': 0.0}

Fault: `_configure_master_weights` in `deepspeed/runtime/base_optimizer.py` makes the masters bf16, and the optimizer
then updates them in place. Each result is rounded to nearest, so a change of less than about 0.2 to 0.4% of a weight
is dropped in every step.

Fix: Compute the update in fp32 and round it stochastically, with the same random bits on all replicas. Or carry what
the rounding has lost into the next step, as Kahan's summation does.
"""

import sys

import torch

import deepspeed


def movement(stage):
    model = torch.nn.Linear(4096, 1, bias=False)
    torch.nn.init.constant_(model.weight, 1.5)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True},
        "zero_optimization": {"stage": stage},
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(20):
        engine.backward(engine(torch.ones(1, 4096, dtype=torch.bfloat16)).sum())
        engine.step()
    with deepspeed.zero.GatheredParameters([model.weight]):
        return round(1.5 - model.weight.float().mean().item(), 2)


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": movement(stage) for stage in (1, 2, 3)}
expected = dict.fromkeys(actual, 0.02)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
