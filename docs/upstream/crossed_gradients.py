"""Stages 1 and 2 add one parameter's gradient to another's when ranks use different parameters

Rank 0 uses only expert 0, with gradient 2, and rank 1 only expert 1, with gradient 20. The program prints how far
one SGD step at rate 1 moves each expert. Where the ranks' parameters differ in total size, gloo aborts instead.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 crossed_gradients.py
Expected: {'stage 0': [1.0, 10.0], 'stage 1': [1.0, 10.0], 'stage 2': [1.0, 10.0]}
Actual: {'stage 0': [1.0, 10.0], 'stage 1': [11.0, 11.0], 'stage 2': [11.0, 11.0]}

Fault: `DeepSpeedZeroOptimizer.reduce_independent_p_g_buckets_and_remove_grads` in
`deepspeed/runtime/zero/stage_1_and_2.py` packs whichever gradients this rank has, one after another. The buckets are
then summed by position, and nothing checks that a position means the same parameter on every rank.

Fix: Give each parameter a place in a bucket that all ranks agree on, send the buckets in one order, and send zeros
for a gradient that a rank lacks. Short of that, compare the buckets' parameter ids and raise if they differ.
"""

import sys

import torch

import deepspeed


class Experts(torch.nn.ModuleList):
    def forward(self, x, choice):
        return self[choice](x).sum()


def movement(stage):
    model = Experts(torch.nn.Linear(4, 1, bias=False) for _ in range(2))
    for expert in model:
        torch.nn.init.zeros_(expert.weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    engine.backward(engine(torch.full((1, 4), [2.0, 20.0][rank]), rank))
    engine.step()
    return [expert.weight.mean().abs().item() for expert in model]


deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
actual = {f"stage {stage}": movement(stage) for stage in (0, 1, 2)}
expected = dict.fromkeys(actual, [1.0, 10.0])
if rank == 0:
    print(f"expected: {expected}\nactual: {actual}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(actual != expected)
