"""Holds signals back while the program is in a state that a handler must not see."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

# Ctrl-C, and those with which schedulers announce the end of a job.
_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class signals_held_back:
    """Run the Python handlers of stop signals after the block. A second signal of one kind is handled at once.

    Blocks may overlap in any order, and the handlers run when the last has ended.
    """

    _open: ClassVar[set["signals_held_back"]] = set()
    _handlers: ClassVar[dict[int, Callable[..., Any]]] = {}
    held: ClassVar[list[int]] = []

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # Handlers run in the main thread only.
            return
        if not self._open:
            for number in _STOPS:
                if callable(handler := signal.getsignal(number)) and handler is not _hold:
                    self._handlers[number] = handler
                    signal.signal(number, _hold)
        self._open.add(self)

    def __exit__(self, *_: Any) -> None:
        if self not in self._open:
            return
        self._open.remove(self)
        if self._open:
            return
        for number, handler in self._handlers.items():
            if signal.getsignal(number) is _hold:  # Otherwise the block has set a handler of its own.
                signal.signal(number, handler)
        while self.held:
            signal.raise_signal(self.held.pop(0))

    @classmethod
    def deliver(cls) -> None:
        """Run the handlers now, at a point in a block where that is safe."""
        while cls.held:
            number = cls.held.pop(0)
            cls._handlers[number](number, None)


def _hold(number: int, frame: FrameType | None) -> None:
    held = signals_held_back.held
    if number in held:
        held.remove(number)
        signals_held_back._handlers[number](number, frame)
    else:
        held.append(number)
