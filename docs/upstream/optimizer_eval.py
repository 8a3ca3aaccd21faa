"""An optimizer's eval() does not reach the model, so schedule-free optimizers evaluate the wrong weights

Schedule-free optimizers move the weights to their average in `eval()`. This one sets them to 5 there. The program
prints the weight with which a bf16 model then computes, after one step has taken it from 1 to 0.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 optimizer_eval.py
Expected: {'stage 0': 5.0, 'stage 1': 5.0, 'stage 2': 5.0, 'stage 3': 5.0}
Actual: {'stage 0': 0.0, 'stage 1': 0.0, 'stage 2': 0.0, 'stage 3': 0.0}

Fault: `DeepSpeedZeroOptimizer.step` in `deepspeed/runtime/zero/stage_1_and_2.py`, like the steps of the other
wrappers, copies the fp32 masters to the model after an update, and not after other calls. The optimizer's groups hold
the masters, so what it writes at another time stays there.

Fix: Wrap the optimizer's `train` and `eval` where it has them, and copy the masters to the model afterwards.
"""

import sys

import torch

import deepspeed


class Resetting(torch.optim.SGD):
    @torch.no_grad()
    def eval(self):
        for param in self.param_groups[0]["params"]:
            param.fill_(5)


def weight_for_evaluation(stage):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = Resetting(model.parameters(), lr=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    one = torch.ones(1, 1, dtype=torch.bfloat16)
    engine.backward(engine(one).sum())
    engine.step()
    optimizer.eval()
    return round(engine(one).item(), 3)


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": weight_for_evaluation(stage) for stage in range(4)}
expected = dict.fromkeys(actual, 5.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
