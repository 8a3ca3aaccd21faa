"""Stage 3 builds a weight from the shards of two parameters when ranks call different modules

Expert 0's weights are all 1, and expert 1's all 2. Rank 0 calls expert 0 on an identity matrix, so that the output is
its weight, while rank 1 calls expert 1. Nothing is raised in that pass. Ranks that skip a module or call it more often
can also hang or abort. `set_z3_leaf_modules` is a remedy only for those who know that they need it.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 crossed_weights.py
Expected: [1.0, 1.0, 1.0, 1.0]
Actual: [1.0, 1.0, 2.0, 2.0]

Fault: `PartitionedParameterCoordinator._fetch_sub_module_impl` in
`deepspeed/runtime/zero/partitioned_param_coordinator.py` starts an all-gather for the module that this rank enters,
and it pairs with whichever all-gather the others start. `reset_step` compares the ranks' module orders only afterwards,
and only while it has no complete trace.

Fix: Let the ranks agree on each gather before it starts, over a host-side group, and have every rank join the gathers
that any rank asks for. Short of that, exchange the parameter ids and raise before a mixed weight is used.
"""

import sys

import torch

import deepspeed


class Experts(torch.nn.ModuleList):
    def forward(self, x, choice):
        return self[choice](x)


deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
model = Experts(torch.nn.Linear(4, 1, bias=False) for _ in range(2))
for value, expert in enumerate(model, 1):
    torch.nn.init.constant_(expert.weight, value)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
output = engine(torch.eye(4), rank)
engine.backward(output.sum())
engine.step()

expected, actual = [rank + 1.0] * 4, output.flatten().tolist()
if rank == 0:
    print(f"expected: {expected}\nactual: {actual}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(actual != expected)
