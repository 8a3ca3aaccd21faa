"""torch's FLOP counter, taught the products that it would miss, and made safe to run during training."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from deepspeed._utils.torch_internals import in_backward

Shape = Sequence[int]


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _vector_product(left: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left)


def _grouped_product(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
    """An operand of two dimensions is cut among the groups, so their number counts only if neither is."""
    return 2 * math.prod(left[-len(right) :]) * right[-1]


def _recurrence(inputs: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
    return 2 * math.prod(inputs[:-1]) * sum(math.prod(weight) for weight in weights if len(weight) == 2)


_FORMULAS = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mv": _vector_product,
    "dot": _vector_product,
    "addmv": lambda _, matrix, *__, **___: _vector_product(matrix),
    "_grouped_mm": _grouped_product,
    "_cudnn_rnn": _recurrence,
    "mkldnn_rnn_layer": lambda inputs, first, second, *_, **__: _recurrence(inputs, (first, second)),
}


class _Accounts(contextlib.nullcontext):
    """Tells the counter whom to charge. Its own tracker hooks every input tensor, and charges backward too."""

    def __init__(self, running: list[Any]) -> None:
        super().__init__()
        self._running = running

    @property
    def parents(self) -> Sequence[Any]:
        return () if in_backward() else self._running


def uncompiled() -> contextlib.AbstractContextManager:
    """Compiled code hides its operators."""
    return torch.compiler.set_stance("force_eager")


_settings = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def _operators_shown() -> Iterator[None]:
    """These settings are the process's, and profilers may stop in any order, so the last one restores them."""
    global _users
    if not _users:
        _settings.enter_context(uncompiled())
        _settings.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)  # It makes one opaque operator of a whole layer.
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            _settings.close()


@contextlib.contextmanager
def counting(running: list[Any]) -> Iterator[dict[Any, dict[Any, int]]]:
    """Charge each operator to all that is in `running` at the time. Yields the FLOPs by account and operator."""
    from torch.utils.flop_counter import FlopCounterMode  # Not sooner: its import loads Triton, or warns.

    known = {getattr(torch.ops.aten, name): rule for name, rule in _FORMULAS.items() if hasattr(torch.ops.aten, name)}
    counter = FlopCounterMode(display=False, custom_mapping=known)
    counter.mod_tracker = _Accounts(running)  # type: ignore[assignment]
    with _operators_shown(), counter:
        # Another profiler may be the one to pop this mode, and torch 2.6 crashes if nothing else holds it by then.
        _settings.callback(id, counter.mode)
        yield counter.flop_counts
