"""Stage 1 without contiguous_gradients averages the gradients of different experts

Each of two ranks holds one expert. Their gradients are 2 and -10. The program prints both weights, at first 0, after
one SGD step at rate 1. The log warns only that the combination is experimental.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 moe_gradients.py
Expected: {'contiguous': [-2.0, 10.0], 'not contiguous': [-2.0, 10.0]}
Actual: {'contiguous': [-2.0, 10.0], 'not contiguous': [8.0, 8.0]}

Fault: `DeepSpeedZeroOptimizer.buffered_reduce_fallback` in `deepspeed/runtime/zero/stage_1_and_2.py` reduces every
gradient over the whole data-parallel group. Only the contiguous path picks the expert's own group.

Fix: Reduce an expert's gradient over its expert-data-parallel group on this path too, still dividing by the size of
the whole group. Short of that, refuse the setting, as stage 2 does.
"""

import sys

import torch

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer


def trained_experts(contiguous):
    expert = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(expert.weight)
    model = MoE(1, expert, num_experts=2, ep_size=2)
    model.deepspeed_moe.gate.wg.weight.data = torch.tensor([[100.0], [-100.0]])  # Positive tokens go to expert 0.
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 1, "contiguous_gradients": contiguous},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(groups, lr=1), config=config)
    output, *_ = engine(torch.tensor([1.0, 1.0, -5.0, -5.0]).view(1, 4, 1))
    engine.backward(output.sum())
    engine.step()
    weights = [None, None]
    torch.distributed.all_gather_object(weights, model.deepspeed_moe.experts.deepspeed_experts[0].weight.item())
    return weights


deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
actual = {"contiguous": trained_experts(True), "not contiguous": trained_experts(False)}
expected = dict.fromkeys(actual, [-2.0, 10.0])
if rank == 0:
    print(f"expected: {expected}\nactual: {actual}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(actual != expected)
