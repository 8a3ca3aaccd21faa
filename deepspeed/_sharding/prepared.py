"""Gathers that a weight's class prepares itself, by the hooks that it has for FSDP2. So float8 travels in 8 bits.

FSDP2 hands a hook rows of the weight, and a rank here owns a range of its elements. That makes no difference to a hook
that converts each element alone, with a scale that the ranks share. A class with any other hook is gathered plainly.
"""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from deepspeed._comm.streams import Pending
from deepspeed._comm.transport import Transport, issuing
from deepspeed._utils.torch_internals import plain_tensor_ops
from deepspeed._utils.wrappers import Form

from .layout import Layout

_TRIAL_ELEMENTS = 48


class Preparation:
    """The hooks of the members of one flat buffer, which all send the dtype `wire`."""

    def __init__(self, forms: Sequence[Form], wire: torch.dtype, layout: Layout, transport: Transport) -> None:
        self._forms = forms
        self._wire = wire
        self._layout = layout
        self._transport = transport
        self._mesh = _device_mesh(transport.group, transport.device)
        # For each member, the wrapper whose hook prepared the last gather, and what that hook wants back.
        self._prepared: list[tuple[Any, Any]] = []

    def gather(self, shard: Tensor) -> tuple[Tensor, Pending]:
        """Collective, as the hooks may be."""
        transport = self._transport
        raw = transport.empty(self._layout.length * self._wire.itemsize, torch.uint8)
        own = transport.chunk(raw).view(self._wire)
        prepared = []
        for index, form in enumerate(self._forms):
            start, stop, position = self._layout.owned(index, transport.rank)
            # A rank that owns nothing still takes part in the hook's collectives, with a zero as FSDP2's padding is.
            values = shard.narrow(0, position, stop - start) if start < stop else shard.new_zeros(1)
            wrapper, [sent], metadata = _prepare(form, values, self._mesh)
            own.narrow(0, position, stop - start).copy_(sent[: stop - start])
            prepared.append((wrapper, metadata))
        self._prepared = prepared
        return raw.view(self._wire), transport.all_gather(raw)

    def finish(self, index: int, received: Tensor, dtype: torch.dtype) -> Tensor:
        """The tensor with which a module computes, from a member's gathered values."""
        wrapper, metadata = self._prepared[index]
        return wrapper.fsdp_post_all_gather((received,), metadata, dtype)[0]


def wire_dtype(form: Form, dtype: torch.dtype, transport: Transport) -> torch.dtype | None:
    """Collective. The dtype that the form's hook makes of each element, or None if it has no hook of that kind."""
    if transport.size == 1 or not hasattr(form.kind, "fsdp_pre_all_gather"):
        return None
    values = torch.ones(_TRIAL_ELEMENTS, dtype=dtype, device=transport.device)
    try:
        _, sent, _ = _prepare(form, values, _device_mesh(transport.group, transport.device))
    except (AssertionError, AttributeError, IndexError, RuntimeError, ValueError):  # It needs rows, or FSDP2's objects.
        return None
    return sent[0].dtype if len(sent) == 1 and sent[0].shape == values.shape else None


def _prepare(form: Form, values: Tensor, mesh: DeviceMesh) -> tuple[Any, Sequence[Tensor], Any]:
    wrapper = dataclasses.replace(form, shape=values.shape, strides=(1,)).build([values])
    # The longer form of the hook also takes the whole weight's size and strides, the module and FSDP2's policy.
    arguments = (mesh, form.shape, form.strides, None, None)[: _arity(form.kind)]
    with torch.no_grad(), plain_tensor_ops(), issuing:
        return wrapper, *wrapper.fsdp_pre_all_gather(*arguments)


@functools.cache
def _arity(kind: Any) -> int:
    return len(inspect.signature(kind.fsdp_pre_all_gather).parameters) - 1


def _device_mesh(group: dist.ProcessGroup, device: torch.device) -> DeviceMesh:
    return DeviceMesh.from_group(group, device.type)
