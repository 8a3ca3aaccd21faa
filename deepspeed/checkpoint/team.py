"""The ranks that save or load one checkpoint, and which of them hold the same model."""

from typing import TYPE_CHECKING

import torch.distributed as dist

from deepspeed.comm.host import host_group

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine


class Team:
    """Making one is collective."""

    def __init__(self, engine: "DeepSpeedEngine") -> None:
        self.peers = host_group()
        self.rank = self.peers.rank
        self.parts = [list(range(self.peers.size))]
        if engine.mpu is not None:
            members = tuple(dist.get_process_group_ranks(engine.grid.replicas))
            groups: dict[tuple[int, ...], int] = {}
            for ranks, place in self.peers.exchange((members, engine.get_model_parallel_rank())):
                groups.setdefault(ranks, place)
            self.parts = [list(ranks) for ranks in sorted(groups, key=lambda ranks: (groups[ranks], ranks))]
        self.part = next(index for index, ranks in enumerate(self.parts) if self.rank in ranks)
        self.replicas = self.parts[self.part]  # This rank's data-parallel group.
