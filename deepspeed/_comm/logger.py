"""Counts and times communication. There is one logger in a process, whichever engine or program switched it on."""

import collections
import contextlib
import datetime
import functools
import inspect
import os
import sys
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from deepspeed._utils.logging import print_dist
from deepspeed._utils.timer import milliseconds

from .streams import Pending

# Each operation, and the argument of torch's function whose bytes are the size of the message.
OPERATIONS = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter"), "tensor"),
    **dict.fromkeys(("send", "recv", "isend", "irecv"), "tensor"),
    **dict.fromkeys(("barrier", "monitored_barrier", "all_gather_object", "broadcast_object_list"), ""),
    "all_gather_into_tensor": "input_tensor",
    "reduce_scatter": "input_list",
    "reduce_scatter_tensor": "input",
    "all_to_all": "input_tensor_list",
    "all_to_all_single": "input",
    "batch_isend_irecv": "p2p_op_list",
}
_PAIRWISE = ("send", "recv", "isend", "irecv", "batch_isend_irecv")
_signature = functools.cache(inspect.signature)
Table = dict[str, dict[int, dict[str, Any]]]  # Figures by name and size.


class _Series:
    """The calls under one name on one group, in order. The n-th call is the same collective on all its ranks."""

    def __init__(self) -> None:
        self.sizes = array("q")
        self.times = array("d")


class _Call:
    """One entry of a series. Its time is how long it blocked this rank, in the call itself and in any later wait."""

    def __init__(self, series: _Series, size: int) -> None:
        self._times = series.times
        self._index = len(series.times)
        series.sizes.append(size)
        series.times.append(0.0)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        start = milliseconds()
        yield
        self._times[self._index] += milliseconds() - start


class _TimedWork:
    """Wraps torch's handle of an asynchronous call, to time the wait.

    If the logger waited at once instead, two ranks that both begin with a receive would deadlock.
    """

    def __init__(self, work: dist.Work, call: _Call) -> None:
        self._work = work
        self._call = call

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        with self._call.timed():
            return self._work.wait(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


class CommsLogger:
    def __init__(self) -> None:
        self.enabled = False
        self.prof_all = True
        self.verbose = False
        self.debug = False
        self.prof_ops: list[str] = []
        self._series: dict[tuple[str, str, tuple[int, ...]], _Series] = collections.defaultdict(_Series)
        self._thread = threading.local()

    def record(
        self, operation: str, size: int, group: Any, run: Callable[[], Any], name: str = "", prof: bool = False
    ) -> Any:
        """Call `run`, which communicates. Whatever it calls in turn is not counted again."""
        name = name or operation
        wanted = prof or self.prof_all or name in self.prof_ops or operation in self.prof_ops
        if not wanted or getattr(self._thread, "busy", False) or dist.get_rank(group) < 0:
            return run()
        ranks = [dist.get_rank()] if operation in _PAIRWISE else dist.get_process_group_ranks(group or dist.group.WORLD)
        if self.debug:
            name += f" | [Caller Func: {_caller()}]"
        series = self._series[name, operation, tuple(ranks)]
        call = _Call(series, size)
        self._thread.busy = True
        try:
            with call.timed():
                result = run()
                if isinstance(result, Pending):  # All ranks issue these in one order, so waiting now is safe.
                    result.wait()
        finally:
            self._thread.busy = False
        if self.verbose:
            print_dist(f"comm op: {name} | time (ms): {series.times[-1]:.2f} | msg size: {_in_words(size)}", [0])
        if isinstance(result, list):
            return [_TimedWork(work, call) for work in result]
        return _TimedWork(result, call) if isinstance(result, dist.Work) else result

    def reset_data(self) -> None:
        self._series.clear()

    def has_data(self) -> bool:
        return bool(self._series)

    def get_total_operations(self) -> int:
        return sum(len(series.sizes) for series in self._series.values())

    def get_operation_names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _, _ in self._series))

    def log_all(self, print_log: bool = True, show_straggler: bool = False, return_dict: bool = False) -> Any:
        """Rank 0 prints its own calls. With `show_straggler` it is collective."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        summary = self._summary()
        stragglers = self._stragglers(world) if show_straggler else None
        if print_log:
            print_dist(_render(summary), [0])
            if stragglers is not None:
                print_dist(_render(stragglers), [0])
        metadata = {"world_size": world, "rank": rank, "timestamp": datetime.datetime.now().isoformat()}
        return {"summary": summary, "straggler_analysis": stragglers, "metadata": metadata} if return_dict else None

    def _summary(self) -> Table:
        def calls() -> Iterator[tuple[str, int, tuple[float, ...]]]:
            for (name, operation, ranks), series in self._series.items():
                moved, carried = _traffic(operation, len(ranks))
                for size, time in zip(series.sizes, series.times, strict=True):
                    yield name, size, (time, size * moved, size * carried)

        def figures(count: int, time: float, moved: float, carried: float) -> dict[str, float]:
            gigabits = 8e-6 / time if time else 0.0  # This turns bytes into gigabits per second.
            speeds = {"tput_avg_gbps": moved * gigabits, "busbw_avg_gbps": carried * gigabits}
            return {"total_latency_ms": time, "avg_latency_ms": time / count, **speeds}

        return _tabulate(calls(), figures)

    def _stragglers(self, world: int) -> Table:
        """Split each call's time into communication and waiting for the slowest rank.

        The rank that arrives last waits for nobody, so the shortest time of any rank is taken as the communication.
        """
        everyone: list[Any] = [{key: series.times for key, series in self._series.items()}] * world
        if world > 1:
            dist.all_gather_object(everyone, everyone[0])

        def calls() -> Iterator[tuple[str, int, tuple[float, ...]]]:
            for key, series in self._series.items():
                alike = [theirs[key] for theirs in everyone if len(theirs.get(key, ())) == len(series.times)]
                for size, time, *times in zip(series.sizes, series.times, *alike, strict=True):
                    yield key[0], size, (min(times), time - min(times))

        def figures(count: int, least: float, excess: float) -> dict[str, float]:
            totals = {"total_comm_lat_ms": least, "total_straggler_ms": excess}
            return {**totals, "avg_comm_lat_ms": least / count, "avg_straggler_ms": excess / count}

        return _tabulate(calls(), figures)


comms_logger = CommsLogger()


def logged(operation: str, torch_name: str) -> Callable[..., Any]:
    """Wrap torch's function for the logger. `prof` logs a call that `prof_ops` leaves out; `log_name` names it."""

    @functools.wraps(getattr(dist, torch_name))
    def call(*args: Any, prof: bool = False, log_name: str = "", **kwargs: Any) -> Any:
        function = getattr(dist, torch_name)
        if not comms_logger.enabled:
            return function(*args, **kwargs)
        given = _signature(call).bind(*args, **kwargs).arguments
        size = _nbytes(given.get(OPERATIONS[operation]))
        group = given.get("group")
        return comms_logger.record(operation, size, group, lambda: function(*args, **kwargs), log_name, prof)

    return call


def _nbytes(message: Any) -> int:
    if isinstance(message, (list, tuple)):
        return sum(map(_nbytes, message))
    tensor = getattr(message, "tensor", message)
    return tensor.numel() * tensor.element_size() if isinstance(tensor, torch.Tensor) else 0


def _caller() -> str:
    """The innermost function outside this folder."""
    frame = sys._getframe()
    while frame.f_back and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
        frame = frame.f_back
    return frame.f_code.co_name


def _traffic(operation: str, ranks: int) -> tuple[float, float]:
    """For each byte of a message: the bytes that the algorithm moves, and those that one rank's link carries."""
    foreign = (ranks - 1) / ranks
    if operation.startswith("all_gather"):
        return ranks, ranks * foreign
    if operation == "all_reduce":
        return 2, 2 * foreign
    if operation.startswith(("all_to_all", "reduce_scatter")):
        return 1, foreign
    return 1, 1


def _tabulate(calls: Iterable[tuple[str, int, tuple[float, ...]]], figures: Callable[..., dict[str, float]]) -> Table:
    """Group the calls by name and size. `figures` makes a row from a group's count and the sums of its values."""
    sums: dict[tuple[str, int], list[Any]] = {}
    for name, size, values in calls:
        earlier = sums.get((name, size)) or [0] * (1 + len(values))
        sums[name, size] = [total + value for total, value in zip(earlier, (1, *values), strict=True)]
    table: Table = {}
    for (name, size), totals in sorted(sums.items()):
        sizes = {"msg_size_bytes": size, "msg_size_str": _in_words(size)}
        table.setdefault(name, {})[size] = {"count": totals[0], **figures(*totals), **sizes}
    return table


def _in_words(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{round(size / 1024**power, 2)} {('B', 'KB', 'MB', 'GB', 'TB')[power]}"


def _render(table: Table) -> str:
    entries = [(name, entry) for name, by_size in table.items() for entry in by_size.values()]
    if not entries:
        return 'No communication was logged. "comms_logger": {"enabled": true} switches the logger on.'
    keys = [key for key in entries[0][1] if key.endswith(("_ms", "_gbps"))]
    rows = [["operation", "size", "count", *keys]]
    rows += [[name, e["msg_size_str"], str(e["count"]), *(f"{e[key]:.2f}" for key in keys)] for name, e in entries]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
