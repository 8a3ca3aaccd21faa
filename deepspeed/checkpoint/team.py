"""The ranks that save or load one checkpoint, and which of them hold the same model."""

from typing import Any, Protocol

import torch.distributed as dist
from torch import nn

from deepspeed._comm.experts import divided_experts
from deepspeed._comm.grid import Grid
from deepspeed._comm.host import host_group


class PlacedModel(Protocol):
    """A model, and its place in the process grid. An engine is one."""

    module: nn.Module
    grid: Grid
    mpu: Any

    def get_model_parallel_rank(self) -> int: ...


class Team:
    """Divides all ranks by the part of the model that they hold. Making one is collective.

    Pipeline and tensor parallelism give different ranks different parts. Without them there is one part.
    """

    def __init__(self, model: PlacedModel) -> None:
        self.peers = host_group()
        self.rank = self.peers.rank
        pipe = model.grid.pipe
        self.stage = pipe.rank() if pipe else 0
        self.stages = pipe.size() if pipe else 1
        self.parts = self._ranks_by_part(model)
        self.part = next(index for index, ranks in enumerate(self.parts) if self.rank in ranks)
        self.replicas = self.parts[self.part]  # This rank's data-parallel group.
        self.width = len(self.parts) // self.stages  # The number of parts in one stage.
        expert_groups = (groups.replicas for _, _, groups in divided_experts(model.module))
        # Of the ranks that hold the same part, or the same experts, the first one lists their names.
        self.brings_names = self.rank == self.replicas[0] or any(group.rank() == 0 for group in expert_groups)

    def _ranks_by_part(self, model: PlacedModel) -> list[list[int]]:
        """The ranks that hold each part, ordered by pipeline stage and then by tensor-parallel rank."""
        if model.mpu is None:
            return [list(range(self.peers.size))]
        grid = model.grid
        members = tuple(dist.get_process_group_ranks(grid.replicas))
        tensor_rank = grid.get_tensor_model_parallel_rank() if grid.pipe else model.get_model_parallel_rank()
        places: dict[tuple[int, ...], tuple[int, int]] = {}
        for ranks, place in self.peers.exchange((members, (self.stage, tensor_rank))):
            places.setdefault(ranks, place)
        return [list(ranks) for ranks in sorted(places, key=lambda ranks: (places[ranks], ranks))]
