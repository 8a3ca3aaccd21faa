"""A parameter that no rank used is decayed

PyTorch's optimizers skip a parameter whose gradient is None. The program prints the weight of an unused head,
at first 1, after one AdamW step.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 unused_parameter.py
Expected: {'stage 0': 1.0, 'stage 1': 1.0, 'stage 2': 1.0, 'stage 3': 1.0}
Actual: {'stage 0': 0.75, 'stage 1': 0.75, 'stage 2': 0.75, 'stage 3': 0.75}

Fault: `DeepSpeedEngine._get_gradients_for_reduction` in `deepspeed/runtime/engine.py` replaces a missing gradient by
zeros and leaves them there. From stage 1 on the optimizer steps whole flat partitions, with zeros in such places
(`get_all_grad_tensors` in `deepspeed/runtime/zero/stage_1_and_2.py`), so it cannot tell "unused" from "zero".

Fix: Reduce one "used" flag for each parameter with the gradients. At stage 0, set the gradient of a parameter that no
rank used back to None. From stage 1 on, leave its range of the partition out of the update.
"""

import sys

import torch

import deepspeed


class Heads(torch.nn.ModuleList):
    def forward(self, x, choice):
        return self[choice](x).sum()


def unused_weight(stage):
    model = Heads(torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    torch.nn.init.ones_(model[1].weight)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0.5)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, 1), 0))
    engine.step()
    return engine(torch.ones(1, 1), 1).item()


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": unused_weight(stage) for stage in range(4)}
expected = dict.fromkeys(actual, 1.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
