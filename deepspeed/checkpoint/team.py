"""The ranks that save or load one checkpoint, and which of them hold the same model."""

import torch.distributed as dist

from deepspeed._comm.experts import divided_experts
from deepspeed._comm.host import host_group
from deepspeed.checkpoint.training_state import TrainingState


class Team:
    """Divides all ranks by the part of the model that they hold. Making one is collective.

    Pipeline and tensor parallelism give different ranks different parts. Without them there is one part.
    """

    def __init__(self, training: TrainingState) -> None:
        self.peers = host_group()
        self.rank = self.peers.rank
        pipe = training.grid.pipe
        self.stage = pipe.rank() if pipe else 0
        self.stages = pipe.size() if pipe else 1
        self.parts = self._ranks_by_part(training)
        self.part = next(index for index, ranks in enumerate(self.parts) if self.rank in ranks)
        self.replicas = self.parts[self.part]  # This rank's data-parallel group.
        self.width = len(self.parts) // self.stages  # The number of parts in one stage.
        expert_groups = (groups.replicas for _, _, groups in divided_experts(training.module))
        # Of the ranks that hold the same part, or the same experts, the first one lists their names.
        self.brings_names = self.rank == self.replicas[0] or any(group.rank() == 0 for group in expert_groups)

    def _ranks_by_part(self, training: TrainingState) -> list[list[int]]:
        """The ranks that hold each part, ordered by pipeline stage and then by tensor-parallel rank."""
        if training.model_parallel_rank is None:
            return [list(range(self.peers.size))]
        grid = training.grid
        members = dist.get_process_group_ranks(grid.replicas)
        own = (min(members), members.index(self.rank), self.stage, training.model_parallel_rank)
        groups: dict[int, list[tuple[int, int]]] = {}  # By their lowest rank: each member's position, and its rank.
        places: dict[int, tuple[int, int]] = {}
        for rank, (lowest, position, stage, model_rank) in enumerate(self.peers.exchange(own)):
            groups.setdefault(lowest, []).append((position, rank))
            places.setdefault(lowest, (stage, model_rank))
        order = sorted(groups, key=lambda lowest: (places[lowest], lowest))
        return [[rank for _, rank in sorted(groups[lowest])] for lowest in order]
