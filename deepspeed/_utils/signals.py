"""Holds signals back while the program is in a state that a handler must not see."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Ctrl-C, and those with which schedulers announce the end of a job.
_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


@contextlib.contextmanager
def signals_held_back() -> Iterator[None]:
    """Run the Python handlers of stop signals after the block. A second signal of one kind is handled at once."""
    if threading.current_thread() is not threading.main_thread():  # Handlers run in the main thread only.
        yield
        return
    handlers = {number: handler for number in _STOPS if callable(handler := signal.getsignal(number))}
    held: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if number in held:
            held.remove(number)
            handlers[number](number, frame)
        else:
            held.append(number)

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:  # Otherwise the block has set a handler of its own.
                signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
