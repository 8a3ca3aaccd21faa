"""Stages 1 and 2 do not average the gradient of a parameter that is outside the engine's optimizer

The bias is left for a second optimizer of the program's own. Its gradient is 2 on rank 0 and 20 on rank 1, and the
program prints what rank 0 finds in `.grad`. Each rank would train a copy of its own.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 side_optimizer.py
Expected: {'stage 0': 11.0, 'stage 1': 11.0, 'stage 2': 11.0}
Actual: {'stage 0': 11.0, 'stage 1': 2.0, 'stage 2': 2.0}

Fault: `DeepSpeedZeroOptimizer.create_gradient_handling_hooks` in `deepspeed/runtime/zero/stage_1_and_2.py` hooks only
the parameters of the optimizer's groups, and nothing else reduces the others. Stage 0 reduces every parameter of the
module.

Fix: After backward, all-reduce the gradients of the module's other trainable parameters, as stage 0 does.
"""

import sys

import torch

import deepspeed


def bias_gradient(stage):
    model = torch.nn.Linear(1, 1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD([model.weight], lr=1), config=config)
    engine.backward([2.0, 20.0][torch.distributed.get_rank()] * engine(torch.ones(1, 1)).sum())
    return None if model.bias.grad is None else model.bias.grad.item()


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": bias_gradient(stage) for stage in range(3)}
expected = dict.fromkeys(actual, 11.0)
if torch.distributed.get_rank() == 0:
    print(f"expected: {expected}\nactual: {actual}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(actual != expected)
