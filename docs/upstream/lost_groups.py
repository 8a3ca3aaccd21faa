"""At stages 1 and 2, an optimizer step that raises leaves the optimizer with only one of its groups

The optimizer has two groups, and runs out of memory in its first step. The loop catches that, clears the gradients and
goes on. The program prints how far the next step moves the output.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 lost_groups.py
Expected: {'stage 0': 2.0, 'stage 1': 2.0, 'stage 2': 2.0, 'stage 3': 2.0}
Actual: {'stage 0': 2.0, 'stage 1': 'IndexError', 'stage 2': 'IndexError', 'stage 3': 2.0}

Fault: `DeepSpeedZeroOptimizer._optimizer_step` in `deepspeed/runtime/zero/stage_1_and_2.py` replaces `param_groups` by
a list of one group for the call, and puts the whole list back only if the call returns.

Fix: Put it back in a `finally` clause.
"""

import contextlib
import sys

import torch

import deepspeed


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def movement(stage):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    torch.nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], lr=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, 1)).sum())
    with optimizer.register_step_pre_hook(out_of_memory), contextlib.suppress(torch.OutOfMemoryError):
        engine.step()
    engine.zero_grad()
    try:
        engine.backward(engine(torch.ones(1, 1)).sum())
        engine.step()
    except Exception as error:
        return type(error).__name__
    return -engine(torch.ones(1, 1)).item()


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": movement(stage) for stage in range(4)}
expected = dict.fromkeys(actual, 2.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
