"""Stages 1 and 2 step with an unreduced gradient if ds_grad_is_ready is still False when backward ends

The two ranks' gradients are 2 and 6. The program prints the weight, at first 0, after one SGD step at rate 1.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 held_gradient.py
Expected: {'stage 0': -4.0, 'stage 1': -4.0, 'stage 2': -4.0}
Actual: {'stage 0': -4.0, 'stage 1': -2.0, 'stage 2': -2.0}

Fault: `DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue` in `deepspeed/runtime/zero/stage_1_and_2.py`
takes each `.grad` in this rank's partition for reduced, including one that the flag kept out of the buckets.

Fix: When the outermost backward ends, reduce every gradient that is still held back.
"""

import sys

import torch

import deepspeed


def trained_weight(stage):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    model.weight.ds_grad_is_ready = False
    engine.backward(engine(torch.full((1, 1), [2.0, 6.0][rank])).sum())
    engine.step()
    return model.weight.item()


deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
actual = {f"stage {stage}": trained_weight(stage) for stage in (0, 1, 2)}
expected = dict.fromkeys(actual, -4.0)
if rank == 0:
    print(f"expected: {expected}\nactual: {actual}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(actual != expected)
