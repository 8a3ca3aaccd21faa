"""Named ranges in the traces of torch.profiler, and of Nsight under `torch.autograd.profiler.emit_nvtx`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch.autograd import profiler

from .torch_internals import is_tracing

_F = TypeVar("_F", bound=Callable[..., Any])
_NO_RANGE = contextlib.nullcontext()


def label(name: str) -> contextlib.AbstractContextManager:
    """A named range. `record_function` always costs two operator calls, so it is used only while tracing."""
    return profiler.record_function(name) if is_tracing() else _NO_RANGE


def instrument_w_nvtx(func: _F) -> _F:
    """A decorator that gives each call a range in a profile.

    Args:
        func: The function, whose name the range gets.
    """

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        with label(func.__qualname__):
            return func(*args, **kwargs)

    return call  # type: ignore[return-value]
