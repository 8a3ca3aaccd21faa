"""The norm of the whole model's gradient, in which each element counts once however many ranks have it."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import counts_in_norm
from deepspeed._comm.transport import Transport
from deepspeed._utils.logging import log_dist
from deepspeed.ops.norm import sum_of_squares

from ..mesh import Placement
from ..model import Model
from ..offload.placement import Offload
from ..parameter import ShardedParameter
from .loss_scaler import LossScaler

Gradients = dict[ShardedParameter, Tensor]


class GradientNorm:
    def __init__(self, model: Model, transport: Transport, offload: Offload | None, mpu: Any) -> None:
        self._model = model
        self._transport = transport
        self._streams = transport.streams
        self._offload = offload
        self._mpu = mpu
        self._sharded = model.stage.optimizer is Placement.SHARDED

    def of(self, grads: Gradients) -> float:
        """Collective. This is the step's one wait for the device."""
        transport = self._transport
        if self._streams.apart and (self._offload or any(buffer.offload for buffer in self._model.members)):
            total = self._squares_with_offload(grads)
            if self._mpu is None:
                return math.sqrt(total)
            squares = torch.full((1,), total, dtype=torch.float64, device=transport.device)
        else:
            self._streams.epoch += 1  # No copy needs a wait, but what was read ahead will be stale.
            squares = self._squares(grads, transport.device)
            if (self._sharded or self._model.packer.experts) and transport.size > 1:
                transport.all_reduce(squares).wait()
        if self._mpu is not None:
            comm.all_reduce(squares, group=self._mpu.get_model_parallel_group())
        return math.sqrt(squares.item())

    def _squares(self, grads: Gradients, device: torch.device | str) -> Tensor:
        total = torch.zeros(1, dtype=torch.float64, device=device)
        if not self._sharded:
            grads = {record: _stored_values(grad) for record, grad in grads.items()}
        counted = grads
        if self._mpu is not None:
            counted = {record: grad for record, grad in counted.items() if counts_in_norm(record.param, self._mpu)}
        if self._sharded or self._model.packer.experts:
            # The ranks' sums are added, so of the ranks that have the same gradients only one may count them.
            counted = {record: grad for record, grad in counted.items() if record.buffer.is_first_copy}
        if counted:
            total += sum_of_squares(list(counted.values()))
        if len(counted) < len(grads):  # The others add nothing, unless they are not finite.
            total += 0 * sum_of_squares([grad for record, grad in grads.items() if record not in counted])
        return total

    def _squares_with_offload(self, grads: Gradients) -> float:
        """One wait brings the host its gradients, the edited weights, and the device's part of the sum."""
        offload = self._offload
        hosted = {record: grad for record, grad in grads.items() if offload and record.is_hosted(offload)}
        others = {record: grad for record, grad in grads.items() if record not in hosted}
        [on_device] = self._streams.read(self._squares(others, self._transport.device))
        return sum(self._transport.host.exchange(on_device + self._squares(hosted, "cpu").item()))

    def report_overflow(self, grads: Gradients, scaler: LossScaler) -> None:
        """Name the parameters at fault. Overflows are routine under a dynamic scale, so they are not warnings."""
        mine = [record.name for record, grad in grads.items() if not _stored_values(grad).isfinite().all()]
        found = {name for names in self._transport.host.exchange(mine) for name in names}
        names = [name for name in self._model.names.values() if name in found]
        where = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        cause = f"the gradient of {where} is NaN or inf" if names else "the gradient's norm is not finite"
        if scaler.dynamic:
            log_dist(f"Step skipped at loss scale {scaler.cur_scale:g}: {cause}", [0])
        else:
            log_dist(f"Step skipped: {cause}", [0], logging.WARNING)


def _stored_values(grad: Tensor) -> Tensor:
    return grad.values() if grad.is_sparse else grad
