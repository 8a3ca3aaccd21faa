"""The process grid. Eight ranks at tensor- or sequence-parallel size 2:

0 1      A row works on one batch: it is a `model` or a `sequence` group.
2 3      A column is a `data` group.
4 5      `replicas` hold the same parameters, and ZeRO shards among them: a column if rows split the
6 7      model, and all ranks if they split the sequence.

With both at size 2, the rows split the model, and each sequence is shared by two rows: 0 with 2, and 1 with 3. A column
is then the `replicas`, and `data` is every second rank of it.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from deepspeed._utils.torch_internals import before_destroying, group_timeout

from .collectives import get_world_group
from .host import host_group

Group = dist.ProcessGroup
_made: "weakref.WeakKeyDictionary[Group, dict[tuple[int, ...], Group | None]]" = weakref.WeakKeyDictionary()


@functools.cache
def when_the_world_ends(forget: Callable[[], None]) -> None:
    """Have `destroy_process_group()` call `forget`. A group that is still held keeps its threads and sockets."""
    before_destroying(lambda group: forget() if group is dist.group.WORLD else None)


def group_of(ranks: Iterable[int]) -> Group:
    """Collective over all ranks, each of which names the members of its own group."""
    world = get_world_group()
    mine = tuple(sorted(ranks))
    # The world has no group here, since an entry that held its own key would outlive `destroy_process_group`.
    made = _made.setdefault(world, {tuple(range(world.size())): None})
    for members in sorted(set(host_group().exchange(mine)) - made.keys()):
        made[members] = dist.new_group(list(members), timeout=group_timeout(world))
    return made[mine] or world


def neighbours(size: int, key: str, among: Group | None = None) -> Group:
    """The group of `size` consecutive ranks that includes this one. Collective over all ranks."""
    among = among or get_world_group()
    if size < 1 or among.size() % size:
        raise ValueError(f"{key} is {size}, which does not divide the {among.size()} rank(s)")
    first = among.rank() - among.rank() % size
    return group_of(dist.get_process_group_ranks(among)[first : first + size])


def _across(*rows: Group) -> Group:
    """The ranks that have the same positions in their own such groups as this one. Collective over all ranks."""
    mine = [row.rank() for row in rows]
    return group_of(rank for rank, places in enumerate(host_group().exchange(mine)) if places == mine)


@dataclass(frozen=True)
class Grid:
    """This rank's process groups. It has the getters of Megatron's `mpu`, and so can be used as one."""

    data: Group
    replicas: Group
    sequence: Group | None = None
    model: Group | None = None
    attention: str | None = None  # The attention of transformers that Ulysses was put around.
    pipe: Group | None = None  # The stages of this rank's pipeline, in order. The other groups lie within one stage.

    @classmethod
    def of(cls, mpu: Any) -> "Grid":
        """The grid that a client's `mpu` describes. Without one, all ranks are data-parallel.

        Args:
            mpu: An object with Megatron's getters, such as `get_data_parallel_group`, or None.
        """
        if isinstance(mpu, Grid):
            return mpu
        if mpu is None:
            return cls(get_world_group(), get_world_group())
        sequence = None
        if hasattr(mpu, "get_sequence_parallel_world_size") and mpu.get_sequence_parallel_world_size() > 1:
            sequence = mpu.get_sequence_parallel_group()
        if sequence and not hasattr(mpu, "get_data_parallel_group"):
            return cls.splitting_sequence(sequence)
        data = mpu.get_data_parallel_group() or get_world_group()
        replicas = mpu.get_sequence_data_parallel_group() if sequence else data
        model = None
        if hasattr(mpu, "get_model_parallel_group"):
            model = mpu.get_model_parallel_group() or get_world_group()
        return cls(data, replicas, sequence, model)

    @classmethod
    def splitting_model(cls, row: Group) -> "Grid":
        """Collective. The grid of a tensor-parallel run.

        Args:
            row: The ranks with which this one shares the model.
        """
        column = _across(row)
        return cls(column, column, model=row)

    @classmethod
    def splitting_sequence(cls, row: Group) -> "Grid":
        """Collective. The grid of a sequence-parallel run.

        Args:
            row: The ranks with which this one shares each sequence.
        """
        return cls(_across(row), get_world_group(), sequence=row)

    @classmethod
    def splitting(cls, model: Group | None, sequence_size: int) -> "Grid":
        """Collective. Consecutive ranks among those that hold the same part of the model share each sequence.

        Args:
            model: This rank's tensor-parallel group, or None.
            sequence_size: How many ranks share a sequence.
        """
        if model is None:
            return cls.splitting_sequence(neighbours(sequence_size, "sequence_parallel_size"))
        if sequence_size < 2:
            return cls.splitting_model(model)
        replicas = _across(model)
        sequence = neighbours(sequence_size, "sequence_parallel_size", among=replicas)
        return cls(_across(model, sequence), replicas, sequence, model)

    def get_data_parallel_group(self) -> Group:
        """The ranks that do what this one does, each on a batch of its own."""
        return self.data

    def get_data_parallel_world_size(self) -> int:
        """The number of ranks in the data-parallel group."""
        return self.data.size()

    def get_data_parallel_rank(self) -> int:
        """This rank's place in the data-parallel group."""
        return self.data.rank()

    def get_sequence_data_parallel_group(self) -> Group:
        """The ranks that hold the same parameters as this one. ZeRO shards among them."""
        return self.replicas

    def get_sequence_data_parallel_world_size(self) -> int:
        """The number of ranks that hold the same parameters."""
        return self.replicas.size()

    def get_sequence_data_parallel_rank(self) -> int:
        """This rank's place among those that hold the same parameters."""
        return self.replicas.rank()

    def get_sequence_parallel_group(self) -> Group:
        """The ranks with which this one shares each sequence. It raises if there are none."""
        if self.sequence is None:
            raise RuntimeError("there is no sequence-parallel group: give initialize() an `mpu` that has one")
        return self.sequence

    def get_sequence_parallel_world_size(self) -> int:
        """The number of ranks that share a sequence."""
        return self.sequence.size() if self.sequence else 1

    def get_sequence_parallel_rank(self) -> int:
        """This rank's place among those that share a sequence."""
        return self.sequence.rank() if self.sequence else 0

    def get_model_parallel_group(self) -> Group:
        """The ranks among which each layer is split. It raises if layers are whole."""
        if self.model is None:
            raise RuntimeError("there is no model-parallel group: set tensor_parallel.autotp_size, or give an `mpu`")
        return self.model

    def get_model_parallel_world_size(self) -> int:
        """The number of ranks among which each layer is split."""
        return self.model.size() if self.model else 1

    def get_model_parallel_rank(self) -> int:
        """This rank's place among those that split each layer."""
        return self.model.rank() if self.model else 0

    def get_tensor_model_parallel_src_rank(self) -> int:
        """The global rank of the first member of this rank's tensor-parallel group."""
        if self.get_tensor_model_parallel_world_size() == 1:
            return dist.get_rank()
        return dist.get_global_rank(self.get_tensor_model_parallel_group(), 0)

    get_tensor_model_parallel_group = get_model_parallel_group
    get_tensor_model_parallel_world_size = get_model_parallel_world_size
    get_tensor_model_parallel_rank = get_model_parallel_rank


def counts_in_norm(param: Tensor, mpu: Any) -> bool:
    """Whether this rank's copy of a parameter counts towards the global gradient norm.

    A parameter that tensor parallelism does not split is the same on all those ranks, so only the first counts it.
    Likewise only the first stage counts a parameter that is tied across pipeline stages.
    """
    if getattr(param, "ds_pipe_replicated", False):
        return False
    if getattr(param, "model_parallel", False) or getattr(param, "tensor_model_parallel", False):
        return True
    getters = ("get_tensor_model_parallel_rank", "get_slice_parallel_rank", "get_model_parallel_rank")
    return next(getattr(mpu, name) for name in getters if hasattr(mpu, name))() == 0
