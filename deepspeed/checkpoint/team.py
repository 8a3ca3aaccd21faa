"""The ranks that save or load one checkpoint, and which of them hold the same model."""

from typing import TYPE_CHECKING

import torch.distributed as dist

from deepspeed.comm.host import host_group

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine


class Team:
    """Making one is collective. Ranks are numbered within the team."""

    def __init__(self, engine: "DeepSpeedEngine") -> None:
        # Without model parallelism, other data-parallel groups train models of their own.
        self.group = engine.data_parallel_group if engine.mpu is None else None
        self.peers = host_group(self.group)
        self.rank = self.peers.rank
        self.parts = [list(range(self.peers.size))]
        if engine.mpu is not None:
            members = dist.get_process_group_ranks(engine.data_parallel_group or dist.group.WORLD)
            position = getattr(engine.mpu, "get_model_parallel_rank", lambda: 0)()
            groups: dict[tuple[int, ...], int] = {}
            for ranks, place in self.peers.exchange((tuple(members), position)):
                groups.setdefault(ranks, place)
            self.parts = [list(ranks) for ranks in sorted(groups, key=lambda ranks: (groups[ranks], ranks))]
        self.part = next(index for index, ranks in enumerate(self.parts) if self.rank in ranks)
        self.replicas = self.parts[self.part]  # This rank's data-parallel group.
