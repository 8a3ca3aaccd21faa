"""Whole parameters, for a while, from a model that tensor parallelism has split."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._comm import collectives as comm
from deepspeed._comm.host import host_group
from deepspeed._comm.splits import splits
from deepspeed._comm.transport import as_bytes, same_bytes
from deepspeed._sharding import GatheredParameters
from deepspeed._utils.torch_internals import get_data, set_data

_gathered = WeakIdKeyDictionary()


def check_none_gathered() -> None:
    if len(_gathered):
        raise RuntimeError("a split model cannot run inside GatherReplacedLayerParams; leave the block first")


@contextlib.contextmanager
def _whole(param: Tensor) -> Iterator[None]:
    split = splits[param]
    local = get_data(param)
    set_data(param, split.join(local))
    _gathered[param] = True
    try:
        yield
    finally:
        values = get_data(param)
        set_data(param, local)
        del _gathered[param]
    shape = split.whole_shape(local.shape)
    if not _is_the_same_everywhere(values, shape, split.group):
        raise RuntimeError(
            f"a parameter of shape {shape} was reshaped inside GatherReplacedLayerParams, or "
            "edited differently on different ranks, so the edit cannot be kept. Make the same edit on every rank"
        )
    own = split.take(values)
    if any(host_group(split.group).exchange(not same_bytes(own, local))):
        with torch.no_grad():
            param.copy_(own)


def _is_the_same_everywhere(values: Tensor, shape: tuple[int, ...], group: dist.ProcessGroup) -> bool:
    """Collective. Whether all ranks have that shape, and the first rank's bytes."""
    host = host_group(group)
    if set(host.exchange((tuple(values.shape), values.dtype))) != {(shape, values.dtype)}:
        return False
    first = values.clone(memory_format=torch.contiguous_format)
    if first.numel():
        comm.broadcast(as_bytes(first), host.ranks[0], group)
    return all(host.exchange(same_bytes(first, values)))


class GatherReplacedLayerParams:
    """Make split parameters whole for the length of a `with` block, also under ZeRO-3. Every rank must enter it.

    An edit that all ranks make alike is kept, and any other raises.

    Args:
        params: One parameter or several.
        module: It is not needed.
        enabled: If false, the block does nothing.
    """

    def __init__(
        self, params: Tensor | Iterable[Tensor | None] | None, module: nn.Module | None = None, enabled: bool = True
    ) -> None:
        listed = [] if params is None or not enabled else [params] if isinstance(params, Tensor) else list(params)
        self._params = [param for param in dict.fromkeys(listed) if param is not None]
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        params = [param for param in self._params if param not in _gathered]
        with contextlib.ExitStack() as stack:
            stack.enter_context(GatheredParameters(params))
            for param in sorted(filter(splits.__contains__, params), key=lambda param: splits[param].order):
                stack.enter_context(_whole(param))
            self._exits.append(stack.pop_all())

    def __exit__(self, *error: object) -> None:
        self._exits.pop().__exit__(*error)  # type: ignore[arg-type]
