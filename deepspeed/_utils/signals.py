"""Holds signals back while the program is in a state that a handler must not see."""

import _signal
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

# Ctrl-C, and those with which a scheduler, a terminal or the program's own timer announces the end of a job.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGURG", "SIGCONT", "SIGALRM")
_STOPS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# An alarm may also be the program's way out of a hang, so it is held back for this long at most.
_ALARM_SECONDS = 60.0


class signals_held_back:
    """Run the Python handlers of stop signals after the block. A second signal of one kind is handled at once.

    Blocks may overlap in any order, and the handlers run when the last has ended.
    """

    _open: ClassVar[set["signals_held_back"]] = set()
    _handlers: ClassVar[dict[int, Callable[..., Any]]] = {}
    _has_set_timer: ClassVar[bool] = False
    held: ClassVar[list[int]] = []

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # Handlers run in the main thread only.
            return
        if not self._open:
            for number in _STOPS:
                # The function in `signal` only adds a conversion to an enum, which costs more than all else here.
                if callable(handler := _signal.getsignal(number)) and handler is not _hold:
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
            signal.raise_signal(self._take(self.held[0]))

    @classmethod
    def deliver(cls) -> None:
        """Run the handlers now, at a point in a block where that is safe."""
        while cls.held:
            number = cls._take(cls.held[0])
            cls._handlers[number](number, None)

    @classmethod
    def _put(cls, number: int) -> None:
        cls.held.append(number)
        if number == signal.SIGALRM and not signal.getitimer(signal.ITIMER_REAL)[0]:
            cls._has_set_timer = True
            signal.setitimer(signal.ITIMER_REAL, _ALARM_SECONDS)

    @classmethod
    def _take(cls, number: int) -> int:
        cls.held.remove(number)
        if number == signal.SIGALRM and cls._has_set_timer:
            cls._has_set_timer = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        return number


def _hold(number: int, frame: FrameType | None) -> None:
    if number in signals_held_back.held:
        signals_held_back._take(number)
        signals_held_back._handlers[number](number, frame)
    else:
        signals_held_back._put(number)
