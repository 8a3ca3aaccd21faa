"""The workloads of docs/parallelism.md and docs/experts.md. Ours and upstream go through the same public calls."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Layer, Model, Workload, attend

_SPECS = [
    {"patterns": [r".*\.(query|key|value|gate|expand)\.weight$"], "partition_type": "column"},
    {"patterns": [r".*\.(mix|contract)\.weight$"], "partition_type": "row"},
]


def prepare(work: Workload, model: Model, config: dict[str, Any]) -> Any:
    """Change the model and the config. Returns the `mpu`, if one is needed."""
    if work.parallel == "tensor":
        specs = {"use_default_specs": False, "layer_specs": _SPECS}
        config["tensor_parallel"] = {"autotp_size": dist.get_world_size(), "partition_config": specs}
    elif work.parallel == "hierarchical":
        config["zero_optimization"]["zero_hpz_partition_size"] = 2
    elif work.parallel == "sequence":
        return _split_sequence(model)
    elif work.parallel == "experts":
        for layer in model.layers:
            _add_experts(layer, work)
    elif work.tiles:
        _tile(model, work.tiles)
    return None


class _MLP(nn.Module):
    forward = Layer.mlp


def _add_experts(layer: Layer, work: Workload) -> None:
    from deepspeed.moe.layer import MoE

    expert, ranks = _MLP(), dist.get_world_size()
    for name in ("gate", "expand", "contract"):
        expert.add_module(name, getattr(layer, name))
        delattr(layer, name)
    layer.moe = MoE(work.width, expert, 2 * ranks, ranks, k=2, top2_2nd_expert_sampling=False)
    layer.mlp = lambda x: layer.moe(x)[0]


def _split_sequence(model: Model) -> Any:
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
    from deepspeed.sequence.layer import DistributedAttention

    ranks, whole_forward = dist.get_world_size(), model.forward
    mpu.initialize_sequence_parallel(ranks)
    attention = DistributedAttention(attend, mpu.get_sequence_parallel_group(), 2, 1)
    for layer in model.layers:
        layer.attention = lambda *three: attention(*three, 0)

    def forward(*inputs: Tensor) -> Tensor:
        share = whole_forward(*(each.chunk(ranks, 1)[dist.get_rank()] for each in inputs)) / ranks
        dist.all_reduce(total := share.detach().clone())
        return share + (total - share.detach())

    model.forward = forward
    return mpu


def _tile(model: Model, tiles: int) -> None:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

    def tile_mlp(layer: Layer) -> None:
        params = [layer.gate.weight, layer.expand.weight, layer.contract.weight]
        layer.mlp = lambda x: TiledMLP.apply(Layer.mlp, layer, x, tiles, params)

    def tile_loss(head: nn.Module, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head(x).float(), targets)

    def loss(x: Tensor, targets: Tensor) -> Tensor:
        head = model.logits
        return TiledFusedLogitsLoss.apply(tile_loss, head, x, targets.contiguous(), None, tiles, [head.weight], "mean")

    for layer in model.layers:
        tile_mlp(layer)
    model.loss = loss
