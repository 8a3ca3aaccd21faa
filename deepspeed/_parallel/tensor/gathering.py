"""Whole parameters, for a while, from a model that tensor parallelism has split."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._comm.host import host_group
from deepspeed._comm.splits import splits
from deepspeed._sharding.flat import fingerprint
from deepspeed._sharding.partition_parameters import GatheredParameters
from deepspeed._utils.torch_internals import get_data, set_data

_gathered = WeakIdKeyDictionary()


def check_none_gathered() -> None:
    if len(_gathered):
        raise RuntimeError("a split model cannot run inside GatherReplacedLayerParams; leave the block first")


@contextlib.contextmanager
def _whole(param: Tensor) -> Iterator[None]:
    split, local = splits[param], get_data(param)
    set_data(param, split.join(local))
    before, _gathered[param] = fingerprint(get_data(param)).cpu(), True
    try:
        yield
    finally:
        values = get_data(param)
        set_data(param, local)
        del _gathered[param]
    after = fingerprint(values).cpu()
    found = host_group(split.group).exchange((tuple(values.shape), after.numpy().tobytes()))
    if set(found) != {(split.whole_shape(local.shape), after.numpy().tobytes())}:
        raise RuntimeError(
            f"a parameter of shape {split.whole_shape(local.shape)} was reshaped inside GatherReplacedLayerParams, or "
            "edited differently on different ranks, so the edit cannot be kept. Make the same edit on every rank"
        )
    if not torch.equal(before, after):
        with torch.no_grad():
            param.copy_(split.take(values))


class GatherReplacedLayerParams:
    """Make split parameters whole for the length of a `with` block, also under ZeRO-3. Every rank must enter it.

    An edit that all ranks make alike is kept, and any other raises. `module` is not needed.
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
