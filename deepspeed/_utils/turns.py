"""Lets one thread at a time into the engines of a process.

Engines share the order of their collectives and the state of the running pass, so there is one lock for all of them.
A turn is one call: another thread's call may come between a forward and its backward, as it may in one thread.
At stage 3 a forward or a backward that bypasses the engine takes a turn too.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .timeouts import default_timeout
from .torch_internals import in_backward

Method = TypeVar("Method", bound=Callable[..., Any])

turn = threading.RLock()


def in_turn(method: Method) -> Method:
    """Make a call wait until no other thread is inside an engine."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not turn.acquire(blocking=False):
            # On a GPU, autograd runs hooks and recomputations in a thread of its own, on behalf of the one that has
            # the turn and is waiting for them.
            if in_backward():
                return method(*args, **kwargs)
            _wait()
        try:
            return method(*args, **kwargs)
        finally:
            turn.release()

    return cast(Method, call)


def _wait() -> None:
    seconds = min(default_timeout().total_seconds(), threading.TIMEOUT_MAX)
    if not turn.acquire(timeout=seconds):
        raise RuntimeError(
            f"the thread {threading.current_thread().name!r} has waited {seconds:g} s for another thread "
            "to leave an engine. Engines take one thread at a time, so a forward must not wait for a thread that calls "
            "one. DEEPSPEED_TIMEOUT sets the minutes"
        )
