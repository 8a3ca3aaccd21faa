"""Logs where every rank is when a job has stopped making progress, long before a timeout would end it.

A thread on the first rank watches. It asks the others over the host channel, whose threads answer whatever their main
thread is blocked in, so the report covers the model's own collectives as well as ours. The last rank watches too, and
reports only if the first has frozen.
"""

import concurrent.futures
import itertools
import os
import socket
import sys
import threading
import traceback
import weakref
from typing import Any

from deepspeed._utils.logging import logger
from deepspeed._utils.timeouts import stall_seconds

from .endpoint import Refusal

_ANSWER_SECONDS = 10.0
_FRAMES = 12
_MOST_STACKS = 8
_MOST_HOSTS = 4
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WAITING_LOOPS = os.path.dirname(__file__) + os.sep


class Progress:
    """This process's last meeting with other ranks."""

    count = 0
    place = "no call of the engine so far"


class _Watched:
    """The largest group that this process is in, and what ends its watch. With an `mpu` it may not be all ranks."""

    size = 1
    over = threading.Event()


def watch(host: Any) -> None:
    """Call this on every rank of a host group. The watch ends when that is dropped, or a larger one is watched."""
    host.offer("position", _position)
    seconds = stall_seconds(host.timeout)
    if host.alone or (host.size <= _Watched.size and not _Watched.over.is_set()):
        return
    _Watched.over.set()
    _Watched.size = host.size
    over = _Watched.over = threading.Event()
    weakref.finalize(host, over.set)
    if seconds and host.rank in (0, host.size - 1):
        arguments = (weakref.ref(host), over, seconds)
        threading.Thread(target=_run, args=arguments, name="deepspeed-watchdog", daemon=True).start()


def _run(host: "weakref.ref[Any]", over: threading.Event, seconds: float) -> None:
    reported = None
    while True:
        count = Progress.count
        if over.wait(seconds * 3 / 4):
            return
        if count != Progress.count:
            continue
        before = _survey(host())
        if over.wait(seconds / 4):
            return
        after = _survey(host())
        # Ranks that are all busy with work of their own are not stuck.
        standing = count, [answer for answer in after.items() if answer[1] == before.get(answer[0])]
        if count == Progress.count and standing[1] and standing != reported:
            logger.warning("%s", _report(after, seconds))
            reported = standing


def _position() -> tuple[str, str]:
    """This host, and the main thread's stack, down to its call of this package if that waits for others in a loop."""
    frames = list(traceback.extract_stack(sys._current_frames().get(threading.main_thread().ident or 0)))
    waits = [index for index, frame in enumerate(frames) if frame.filename.startswith(_WAITING_LOOPS)]
    if waits:
        del frames[waits[0] :]
        while len(frames) > 1 and frames[-2].filename.startswith(_PACKAGE):
            frames.pop()
    return socket.gethostname(), f"{Progress.place}\n{''.join(traceback.format_list(frames[-_FRAMES:]))}"


def _survey(host: Any) -> dict[int, tuple[str, str]]:
    """Each rank's host and position, by its rank in the job. The last rank leaves this to the first, if that lives."""

    def ask(rank: int) -> tuple[str, str]:
        try:
            return host.ask(rank, "position", seconds=_ANSWER_SECONDS)
        except (OSError, Refusal) as error:
            return "", f"no answer ({error}): it has died, its node is cut off, or a C function holds Python's lock\n"

    if host is None or (host.rank and _is_first_there(host)):
        return {}
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        return dict(zip(host.ranks, pool.map(ask, range(host.size)), strict=True))


def _is_first_there(host: Any) -> bool:
    try:
        host.ask(0, "has left", seconds=_ANSWER_SECONDS)
    except TimeoutError:
        return False
    except (OSError, Refusal):  # It has exited, which is no stall: ranks that wait for it raise, and others may go on.
        pass
    return True


def _report(answers: dict[int, tuple[str, str]], seconds: float) -> str:
    """Ranks at one place share an entry. The rarest places come first, since the cause is usually there."""
    ranks: dict[str, list[int]] = {}
    for rank, (_, position) in answers.items():
        ranks.setdefault(position, []).append(rank)
    entries = sorted(ranks.items(), key=lambda entry: len(entry[1]))
    if len(entries) > _MOST_STACKS:
        entries[_MOST_STACKS - 1 : -1] = []
    text = f"The ranks have not met for {seconds:g} s or more, and some stand still. This is where they are:\n"
    for position, where in entries:
        hosts = list(dict.fromkeys(filter(None, (answers[rank][0] for rank in where))))
        names = ", ".join(hosts) if len(hosts) <= _MOST_HOSTS else f"{len(hosts)} hosts"
        text += f"rank(s) {_in_runs(where)}{names and ' on '}{names}: {position}"
    return text


def _in_runs(ranks: list[int]) -> str:
    """As in "0-6, 8, 9"."""
    parts = []
    for _, run in itertools.groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        members = [str(rank) for _, rank in run]
        parts += members if len(members) < 3 else [f"{members[0]}-{members[-1]}"]
    return ", ".join(parts)
