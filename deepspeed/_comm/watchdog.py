"""Logs where every rank is when a job has stopped making progress, long before a timeout would end it.

A thread on the first rank watches. It asks the others over the host channel, whose threads answer whatever their main
thread is blocked in, so the report covers the model's own collectives as well as ours.
"""

import concurrent.futures
import os
import sys
import threading
import traceback
import weakref
from typing import Any

from deepspeed._utils.logging import logger

from .endpoint import Refusal

_STALL_SECONDS = 180.0
_ANSWER_SECONDS = 10.0
_FRAMES = 12
_MOST_STACKS = 8
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WAITING_LOOPS = os.path.dirname(__file__) + os.sep


class Progress:
    """This process's last meeting with other ranks."""

    count = 0
    place = "no call of the engine so far"


def watch(host: Any) -> None:
    """Call this on every rank, with the host group of all ranks. The thread ends when that is dropped."""
    host.offer("position", _position)
    if host.rank == 0 and not host.alone:
        seconds = float(os.environ.get("DEEPSPEED_STALL_SECONDS", _STALL_SECONDS))
        seconds = min(seconds, host.timeout.total_seconds() / 3)
        dropped = threading.Event()
        arguments = (weakref.ref(host), dropped, seconds)
        if seconds > 0:
            threading.Thread(target=_run, args=arguments, name="deepspeed-watchdog", daemon=True).start()
        weakref.finalize(host, dropped.set)


def _run(host: "weakref.ref[Any]", dropped: threading.Event, seconds: float) -> None:
    reported = None
    while True:
        count = Progress.count
        if dropped.wait(seconds * 3 / 4):
            return
        if count != Progress.count:
            continue
        before = _survey(host())
        if dropped.wait(seconds / 4):
            return
        after = _survey(host())
        # Ranks that are all busy with work of their own are not stuck.
        standing = count, [old == new and new for old, new in zip(before, after, strict=False)]
        if count == Progress.count and any(standing[1]) and standing != reported:
            logger.warning("%s", _report(after, seconds))
            reported = standing


def _position() -> str:
    """The main thread's stack, down to its call of this package if that waits for other ranks in a loop."""
    frames = list(traceback.extract_stack(sys._current_frames().get(threading.main_thread().ident or 0)))
    waits = [index for index, frame in enumerate(frames) if frame.filename.startswith(_WAITING_LOOPS)]
    if waits:
        del frames[waits[0] :]
        while len(frames) > 1 and frames[-2].filename.startswith(_PACKAGE):
            frames.pop()
    return f"{Progress.place}\n{''.join(traceback.format_list(frames[-_FRAMES:]))}"


def _survey(host: Any) -> list[str]:
    def ask(rank: int) -> str:
        try:
            return host.ask(rank, "position", seconds=_ANSWER_SECONDS)
        except (OSError, Refusal) as error:
            return f"no answer ({error}): it has died, its node is cut off, or a C function holds Python's lock\n"

    if host is None:
        return []
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        return list(pool.map(ask, range(host.size)))


def _report(positions: list[str], seconds: float) -> str:
    """Ranks at one place share an entry. The rarest places come first, since the cause is usually there."""
    ranks: dict[str, list[int]] = {}
    for rank, position in enumerate(positions):
        ranks.setdefault(position, []).append(rank)
    entries = sorted(ranks.items(), key=lambda entry: len(entry[1]))
    if len(entries) > _MOST_STACKS:
        entries[_MOST_STACKS - 1 : -1] = []
    text = "".join(f"rank(s) {', '.join(map(str, where))}: {position}" for position, where in entries)
    return f"The ranks have not met for {seconds:g} s or more, and some stand still. This is where they are:\n{text}"
