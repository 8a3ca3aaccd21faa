"""The engine steps ReduceLROnPlateau with the batch size as its metric

The scheduler halves the rate when its metric fails to improve. The program never gives it a metric, and prints the
rate, at first 1, after four steps. With the default patience it falls tenfold every 11 steps.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 plateau_scheduler.py
Expected: 1.0
Actual: 0.125

Fault: `DeepSpeedEngine._take_model_step` in `deepspeed/runtime/engine.py` answers any TypeError from the scheduler's
`step` by calling it again with the train batch size. That is meant for Megatron's scheduler. Here it is a metric that
never improves.

Fix: Leave a `ReduceLROnPlateau` to the program unless `lr_kwargs` has its metric, and let other TypeErrors through.
"""

import sys

import torch

import deepspeed

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
config = {"train_micro_batch_size_per_gpu": 1}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
for _ in range(4):
    engine.backward(engine(torch.ones(1, 1)).sum())
    engine.step()
actual = optimizer.param_groups[0]["lr"]
expected = 1.0
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
