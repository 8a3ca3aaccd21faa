"""Which ranks share a tensor, and what each ZeRO stage divides among them."""

import enum
from typing import NamedTuple

import torch

from deepspeed._comm.quantized import QuantizedSums
from deepspeed._comm.transport import Transport


class Placement(enum.Enum):
    """How a tensor is spread along an axis of the mesh."""

    REPLICATED = "every rank has all of it"
    SHARDED = "every rank has one range of it"


class Stage(NamedTuple):
    """A ZeRO stage is one placement, along the mesh's `shard` axis, for each kind of model state.

    `gradients` describes them between the micro-batches of an update. Wherever the optimizer's state is sharded, the
    last reduction leaves each rank only its own range of the gradients.
    """

    weights: Placement
    gradients: Placement
    optimizer: Placement


_REPLICATED = Placement.REPLICATED
_SHARDED = Placement.SHARDED
STAGES = (
    Stage(weights=_REPLICATED, gradients=_REPLICATED, optimizer=_REPLICATED),
    Stage(weights=_REPLICATED, gradients=_REPLICATED, optimizer=_SHARDED),
    Stage(weights=_REPLICATED, gradients=_SHARDED, optimizer=_SHARDED),
    Stage(weights=_SHARDED, gradients=_SHARDED, optimizer=_SHARDED),
)
# Stage 3 treats its small parameters as stage 2 treats all of them.
PERSISTENT = STAGES[2]


class Mesh(NamedTuple):
    """The named axes along which a buffer is divided. Each axis is the transport among the ranks that lie on it.

    Tensor, sequence and pipeline parallelism decide which ranks hold the same parameters before a mesh is made, so
    they are no axes of it. The ranks that hold one expert are the `shard` axis of that expert's mesh.
    """

    shard: Transport
    # Under `zero_hpz_partition_size`, the neighbouring ranks among which backward gathers a second copy of the weights.
    node: Transport | None = None
    # Under `shard_size`, the ranks that have the same shard as this one, and all the ranks on either axis.
    replicate: Transport | None = None
    both: Transport | None = None
    # Under `zero_quantized_gradients`, what sums gradients along `replicate`, or along `shard` if there is no other.
    quantized: QuantizedSums | None = None

    @property
    def holders(self) -> Transport:
        """All the ranks that have a part of the buffer."""
        return self.both or self.shard

    def sums_along(self, axis: Transport, dtype: torch.dtype) -> Transport | QuantizedSums:
        is_slowest = axis is (self.replicate or self.shard)
        return self.quantized if self.quantized and is_slowest and dtype.is_floating_point else axis
