"""Upstream's names for the arguments of collectives, which are taken beside torch's."""

import functools
from collections.abc import Callable
from typing import Any

# For each operation, this maps upstream's keyword to torch's.
_KEYWORDS = {
    "all_gather_into_tensor": {"tensor": "input_tensor"},
    "all_to_all_single": {"tensor": "input"},
    "reduce_scatter_tensor": {"output_tensor": "output", "tensor": "input"},
}


def with_upstreams_keywords(operation: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of torch's collectives so that it accepts upstream's keywords too.

    `debug`, the name of the caller, is a hint without effect, because the logger finds the caller itself.
    """
    renamed = _KEYWORDS.get(operation, {})

    @functools.wraps(function)
    def call(*args: Any, debug: Any = None, **kwargs: Any) -> Any:
        translated = {renamed[key]: kwargs.pop(key) for key in renamed if key in kwargs}
        return function(*args, **translated, **kwargs)

    return call
