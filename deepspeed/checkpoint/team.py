"""The ranks that save or load one checkpoint, and which of them hold the same model."""

from typing import TYPE_CHECKING

import torch.distributed as dist

from deepspeed._comm.experts import divided_experts
from deepspeed._comm.host import host_group

if TYPE_CHECKING:
    from deepspeed._engine.engine import DeepSpeedEngine


class Team:
    """Making one is collective."""

    def __init__(self, engine: "DeepSpeedEngine") -> None:
        self.peers = host_group()
        self.rank = self.peers.rank
        self.parts = [list(range(self.peers.size))]
        pipe = engine.grid.pipe
        self.stage, self.stages = (pipe.rank(), pipe.size()) if pipe else (0, 1)
        if engine.mpu is not None:
            members = tuple(dist.get_process_group_ranks(engine.grid.replicas))
            across = engine.grid.get_tensor_model_parallel_rank() if pipe else engine.get_model_parallel_rank()
            groups: dict[tuple[int, ...], tuple[int, int]] = {}
            for ranks, place in self.peers.exchange((members, (self.stage, across))):
                groups.setdefault(ranks, place)
            self.parts = [list(ranks) for ranks in sorted(groups, key=lambda ranks: (groups[ranks], ranks))]
        self.part = next(index for index, ranks in enumerate(self.parts) if self.rank in ranks)
        self.replicas = self.parts[self.part]  # This rank's data-parallel group.
        self.width = len(self.parts) // self.stages  # The parts of one stage.
        experts = (groups.replicas for _, _, groups in divided_experts(engine.module))
        # Whether it is the first of the ranks that hold its part, or some of its experts.
        self.brings_names = self.rank == self.replicas[0] or any(group.rank() == 0 for group in experts)
