"""Ranks as points of a grid with named axes, and the process groups along the axes of a pipeline."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch.distributed as dist

from deepspeed._comm.collectives import get_world_group, init_distributed
from deepspeed._comm.grid import Grid, Group, group_of
from deepspeed._paths import pickled_as

_AXES = ("pipe", "data", "model")


@pickled_as("deepspeed.runtime.pipe.topology")
class ProcessTopology:
    """The places of ranks on named axes. Ranks count in row-major order, so neighbours differ in the last axis.

    Args:
        axes: The name of each axis.
        dims: The size of each axis.
    """

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        if len(axes) != len(dims) or min(dims, default=0) < 1:
            raise ValueError(f"a topology needs a size of 1 or more for each axis, not {dims} for {axes}")
        self.axes = list(axes)
        self.dims = list(dims)
        self.ProcessCoord = cast(Any, collections.namedtuple)("ProcessCoord", self.axes)
        self._coords = [self.ProcessCoord(*point) for point in itertools.product(*map(range, dims))]
        self.mapping = {coord: rank for rank, coord in enumerate(self._coords)}

    def __str__(self) -> str:
        return " x ".join(f"{size} {axis}" for axis, size in zip(self.axes, self.dims, strict=True))

    def world_size(self) -> int:
        """The number of ranks."""
        return len(self._coords)

    def get_axis_names(self) -> list[str]:
        """The names of the axes, in order."""
        return self.axes

    def get_dim(self, axis: str) -> int:
        """The size of an axis, or 0 if the topology has no such axis.

        Args:
            axis: The name of an axis.
        """
        return self.dims[self.axes.index(axis)] if axis in self.axes else 0

    def get_rank(self, **coord: int) -> int:
        """The rank at one point.

        Args:
            **coord: Its place on every axis, by the axis's name.
        """
        if coord.keys() != set(self.axes) or self.ProcessCoord(**coord) not in self.mapping:
            raise ValueError(f"{coord} is not one point of {self}; filter_match() finds several")
        return self.mapping[self.ProcessCoord(**coord)]

    def get_coord(self, rank: int) -> Any:
        """A rank's place on each axis, as a named tuple.

        Args:
            rank: A global rank.
        """
        if not 0 <= rank < self.world_size():
            raise ValueError(f"there is no rank {rank} in {self}")
        return self._coords[rank]

    def get_rank_repr(
        self, rank: int, omit_axes: Iterable[str] = ("data", "pipe"), inner_sep: str = "_", outer_sep: str = "-"
    ) -> str:
        """A rank's place as text for a file name, such as "model_01".

        Args:
            rank: A global rank.
            omit_axes: The axes to leave out.
            inner_sep: What stands between an axis and the place on it.
            outer_sep: What stands between two axes.
        """
        omitted = set(omit_axes)
        coord = self.get_coord(rank)._asdict()
        return outer_sep.join(f"{axis}{inner_sep}{at:02}" for axis, at in coord.items() if axis not in omitted)

    def filter_match(self, **coord: int) -> list[int]:
        """The ranks that have these coordinates.

        Args:
            **coord: A place on some of the axes, by their names.
        """
        return [rank for at, rank in self.mapping.items() if all(getattr(at, a) == i for a, i in coord.items())]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        """The ranks that have one place on an axis.

        Args:
            axis: The name of an axis.
            idx: That place.
        """
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """Every line of ranks that differ only in this axis.

        Args:
            axis: The name of an axis.
        """
        starts = self.get_axis_list(axis, 0) if axis in self.axes else []
        return [self.along(rank, axis) for rank in starts]

    def along(self, rank: int, *axes: str) -> list[int]:
        """The ranks that differ from this one in these axes at most.

        Args:
            rank: A global rank.
            *axes: The names of the axes.
        """
        return self.filter_match(
            **{axis: at for axis, at in self.get_coord(rank)._asdict().items() if axis not in axes}
        )


@pickled_as("deepspeed.runtime.pipe.topology")
class PipeDataParallelTopology(ProcessTopology):
    """The axes "pipe" and "data", so that the ranks of one stage are neighbours.

    Args:
        num_pp: The number of pipeline stages.
        num_dp: The number of data-parallel copies of the pipeline.
    """

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


@pickled_as("deepspeed.runtime.pipe.topology")
class PipeModelDataParallelTopology(ProcessTopology):
    """The axes "pipe", "data" and "model", so that the ranks that split a layer are neighbours.

    Args:
        num_pp: The number of pipeline stages.
        num_mp: The number of ranks among which each layer is split.
        num_dp: The number of data-parallel copies of the pipeline.
    """

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])


def _balanced(ranks: int) -> ProcessTopology:
    """The world size's prime factors go to the pipe axis and the data axis in turn."""
    dims = [1, 1]
    turn = 0
    factor = 2
    while ranks > 1:
        if ranks % factor:
            factor += 1
        else:
            dims[turn] = dims[turn] * factor
            ranks = ranks // factor
            turn = 1 - turn
    return PipeDataParallelTopology(*dims)


@pickled_as("deepspeed.runtime.pipe.topology")
class PipelineParallelGrid(Grid):
    """The process groups of a pipeline, as an `mpu`. Making one is collective.

    Its "model-parallel" group is all the stages and tensor slices of one replica.

    Args:
        topology: The ranks' places. By default they are divided between stages and data as evenly as possible.
        process_group: If it is given, it must have all ranks.
    """

    pipe: Group
    model: Group

    def __init__(self, topology: ProcessTopology | None = None, process_group: Group | None = None) -> None:
        init_distributed()
        self.global_rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self._topology = topology = topology or _balanced(self.world_size)
        if topology.world_size() != self.world_size or (process_group or get_world_group()).size() != self.world_size:
            raise ValueError(f"the topology ({topology}) and its process_group must cover all {self.world_size} ranks")
        if others := [axis for axis in topology.axes if axis not in _AXES and topology.get_dim(axis) > 1]:
            raise ValueError(f"a pipeline's topology has the axes {', '.join(_AXES)}, and not {others[0]!r}")
        self.pp_group, self.dp_group, self.slice_group = (topology.along(self.global_rank, axis) for axis in _AXES)
        pipe, data, model = map(group_of, (self.pp_group, self.dp_group, self.slice_group))
        super().__init__(data, data, model=model, pipe=pipe)
        self._replica = group_of(topology.along(self.global_rank, "pipe", "model"))
        self.stage_id = pipe.rank()
        self.pipe_parallel_size = pipe.size()
        self.data_parallel_id = data.rank()
        self.data_parallel_size = data.size()
        self.model_parallel_size = self.slice_parallel_size = model.size()
        self.is_first_stage = self.stage_id == 0
        self.is_last_stage = self.stage_id == pipe.size() - 1

    def topology(self) -> ProcessTopology:
        """The places of all ranks."""
        return self._topology

    def stage_to_global(self, stage_id: int, **coord: int) -> int:
        """The global rank that has this one's other coordinates in a stage.

        Args:
            stage_id: That stage.
            **coord: Places that differ from this rank's, by the axis's name.
        """
        own = self._topology.get_coord(self.global_rank)._asdict()
        return self._topology.get_rank(**{**own, "pipe": stage_id, **coord})

    def get_global_rank(self) -> int:
        """This rank's number among all."""
        return self.global_rank

    def get_data_parallel_group_ranks(self) -> list[int]:
        """The global ranks of the data-parallel group."""
        return self.dp_group

    def get_pipe_parallel_group(self) -> Group:
        """The ranks that a micro-batch of this one passes through."""
        return self.pipe

    def get_pipe_parallel_world_size(self) -> int:
        """The number of stages."""
        return self.pipe.size()

    def get_pipe_parallel_rank(self) -> int:
        """This rank's stage."""
        return self.pipe.rank()

    def get_model_parallel_group(self) -> Group:
        """The ranks that together hold one copy of the model."""
        return self._replica

    def get_model_parallel_world_size(self) -> int:
        """The number of ranks that hold one copy of the model."""
        return self._replica.size()

    def get_model_parallel_rank(self) -> int:
        """This rank's place among those that hold its copy of the model."""
        return self._replica.rank()

    get_stage_id = get_pipeline_model_parallel_rank = get_pipe_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_data_parallel_id = Grid.get_data_parallel_rank
    get_slice_parallel_group = Grid.get_tensor_model_parallel_group
    get_slice_parallel_world_size = Grid.get_tensor_model_parallel_world_size
    get_slice_parallel_rank = Grid.get_tensor_model_parallel_rank
