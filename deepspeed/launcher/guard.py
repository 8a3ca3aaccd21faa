"""Splits the launcher in two, so that whichever half is killed, the other ends the job.

The front is the process that the user started; it only passes signals on. The guard is its fork, in a session of its
own, and the parent of every child. A pipe, the lifeline, brings it the front's signals, and closes when the front dies.
As a subreaper the guard inherits the workers of a dead rank, so it finds them even if they have left the session.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NoReturn

from .child import PR_SET_CHILD_SUBREAPER, prctl
from .reports import Failure
from .supervisor import Supervisor, watched_signals


def run_guarded(supervisor: Supervisor) -> int:
    """Run the supervisor's children to their end, and return the exit status."""
    sys.stdout.flush()
    sys.stderr.flush()
    lifeline, held_end = os.pipe()
    # Signals wait until each half has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched_signals())
    guard = os.fork()
    if guard == 0:
        os.close(held_end)
        _be_guard(supervisor, lifeline)
    os.close(lifeline)
    try:
        with _forwarding_signals(guard, held_end):
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            returncode = os.waitstatus_to_exitcode(os.waitpid(guard, 0)[1])
    finally:
        os.close(held_end)
    with contextlib.suppress(OSError):
        os.killpg(guard, signal.SIGKILL)
    if returncode >= 0:
        return returncode
    failure = Failure.of_process(f"the launcher's guard process on {supervisor.host}", returncode)
    supervisor.announce(failure)
    return supervisor.conclude(failure)


def _be_guard(supervisor: Supervisor, lifeline: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        status = supervisor.run(lifeline)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # Never return into the program that called main().


@contextlib.contextmanager
def _forwarding_signals(guard: int, lifeline: int) -> Iterator[None]:
    def forward(number: int, _frame: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(lifeline, bytes([number]))

    def suspend(_number: int, _frame: object) -> None:
        # The terminal's Ctrl-Z does not reach the guard's session.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(guard, signal.SIGSTOP)
            os.kill(guard, signal.SIGCONT)  # A suspended job is often killed next.
            os.kill(os.getpid(), signal.SIGSTOP)
            os.killpg(guard, signal.SIGCONT)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, forward) for number in watched_signals()}
        previous[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
