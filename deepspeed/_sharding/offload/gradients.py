"""Sends reduced gradients to the memory in which they will be applied."""

import itertools
from collections.abc import Sequence

import torch

from deepspeed._comm.quantized import QuantizedSums
from deepspeed._comm.streams import Lane, Pending
from deepspeed._comm.transport import Transport

from ..buffer import FlatBuffer
from ..parameter import ShardedParameter
from .placement import Offload


class SplitTotal:
    """This rank's row of a bucket's reduced gradient, in parts that lie either on the host or on the device."""

    def __init__(self, buffers: Sequence[FlatBuffer], dtype: torch.dtype, offload: Offload) -> None:
        self._transport = buffers[0].transport
        self._dtype = dtype
        self._offload = offload
        self._columns: dict[FlatBuffer, int] = {}
        pieces = []
        column = 0
        for buffer in buffers:
            self._columns[buffer] = column
            column += buffer.layout.width
            cut = offload.cut(buffer.layout, buffer.rank)
            pieces += [(True, cut), (False, buffer.layout.width - cut)]
        # Neighbouring pieces in the same memory become one part, which moves with one copy.
        self._hosted: list[bool] = []
        self._sizes: list[int] = []
        for hosted, run in itertools.groupby((piece for piece in pieces if piece[1]), lambda piece: piece[0]):
            self._hosted.append(hosted)
            self._sizes.append(sum(size for _, size in run))
        self._parts: list[torch.Tensor] = []

    def reduce_scatter(self, sums: Transport | QuantizedSums, gradients: torch.Tensor, add: bool) -> Pending:
        """Sums are made on the device, even with what the host already has, so the host never waits for one."""
        transport = self._transport
        if not self._parts:
            self._parts = list(map(self._empty, self._hosted, self._sizes))
        parts = self._parts
        own = transport.chunk(gradients)
        reduction = sums.reduce_scatter(gradients, own, add=False)

        def deliver() -> None:
            reduction.wait()
            if not parts:
                return
            for part, values in zip(parts, own.split(self._sizes), strict=True):
                if add:
                    values = torch.empty_like(part, device=own.device).copy_(part, non_blocking=True).add_(values)
                part.copy_(values.to(part.dtype), non_blocking=True)

        return transport.streams.aside(Lane.TO_HOST, deliver)

    def all_reduce(self, sums: Transport | QuantizedSums, dtype: torch.dtype) -> Pending:
        """Sum the parts with the other replicas', on the device, in `dtype`."""
        parts = self._parts
        device = self._transport.device

        def exchange() -> None:
            for part in parts:
                values = torch.empty_like(part, device=device).copy_(part, non_blocking=True).to(dtype)
                sums.all_reduce(values).wait()
                part.copy_(values.to(part.dtype), non_blocking=True)

        return self._transport.streams.aside(Lane.TO_HOST, exchange)

    def _empty(self, hosted: bool, size: int) -> torch.Tensor:
        if hosted:
            return self._offload.empty(size, self._dtype)
        return torch.empty(size, dtype=self._dtype, device=self._transport.device)

    def view(self, record: ShardedParameter) -> torch.Tensor:
        """This rank's range of one parameter's gradient."""
        column = self._columns[record.buffer] + record.position
        for part in self._parts:
            if column < len(part):
                return part.narrow(0, column, record.stop - record.start)
            column -= len(part)
        return self._empty(record.is_hosted(self._offload), 0)

    def on_device(self) -> list[torch.Tensor]:
        return [part for part, hosted in zip(self._parts, self._hosted, strict=False) if not hosted]

    def free(self) -> None:
        self._parts = []
