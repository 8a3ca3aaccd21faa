"""Stages 2 and 3 fail on a block that is used twice under reentrant checkpointing

The loss is the square of a weight of 3, so one SGD step at rate 1 takes it to -3. Stage 3 stops at an assertion with no
message, in `__reduce_and_partition_ipg_grads`. Non-reentrant checkpointing works.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 recomputed_twice.py
Expected: {'stage 1': -3.0, 'stage 2': -3.0, 'stage 3': -3.0}
Actual: {'stage 1': -3.0, 'stage 2': 'AssertionError in reduce_ipg_grads', 'stage 3': 'AssertionError in
    __reduce_and_partition_ipg_grads'}

Fault: `DeepSpeedZeroOptimizer.reduce_ipg_grads` in `deepspeed/runtime/zero/stage_1_and_2.py` and
`DeepSpeedZeroOptimizer_Stage3.__reduce_and_partition_ipg_grads` in `deepspeed/runtime/zero/stage3.py` assert that a
parameter gets one gradient in a backward. Each reentrant segment runs a backward of its own, and delivers another.

Fix: Add a further gradient to the parameter's place in the bucket if that has not been sent. If it has, reduce the new
gradient too and add it to the partition.
"""

import sys
import traceback

import torch
from torch.utils.checkpoint import checkpoint

import deepspeed


class Twice(torch.nn.Sequential):
    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self[0], x, use_reentrant=True)
        return x.sum()


def trained_weight(stage):
    model = Twice(torch.nn.Linear(1, 1, bias=False))
    weight = torch.nn.init.constant_(model[0].weight, 3)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD([weight], lr=1), config=config)
    loss = engine(torch.ones(1, 1, requires_grad=True))
    try:
        engine.backward(loss)
    except AssertionError as error:
        return f"AssertionError in {traceback.extract_tb(error.__traceback__)[-1].name}"
    engine.step()
    with deepspeed.zero.GatheredParameters([weight]):
        return weight.item()


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": trained_weight(stage) for stage in (1, 2, 3)}
expected = dict.fromkeys(actual, -3.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
