"""Changes to torch.distributed that show the program's own collectives and messages to program_waits.py.

The methods of `ProcessGroup` are wrapped, since every function of torch.distributed ends in one of them, under
whichever name it was imported. The functional collectives of DTensor and of compiled code are operators, and get a
kernel. A send or a receive must not wait when it is issued, since both ranks may send first. So `Work.wait` is
wrapped too.
"""

import datetime
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any

import torch.distributed as dist
from torch import Tensor

from deepspeed._comm.transport import issuing
from deepspeed._utils.signals import signals_held_back
from deepspeed._utils.torch_internals import (
    END_OF_COALESCING,
    before_batches_of_messages,
    before_functional_collectives,
    group_timeout,
    without_dynamo,
)

from .program_waits import Meeting, ProgramWaits, wait_for

# Each torch has only some of these.
_COLLECTIVES = """_allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single
    allgather allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base
    barrier broadcast gather reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    reduce_scatter_tensor_coalesced scatter""".split()  # noqa: SIM905
_NO_TIMEOUT = datetime.timedelta(0)


class _Issued:
    """An operation that has been issued and not waited for. It must not hold its work, which is its key.

    is_host_message: gloo finds out that a message is through only inside `wait()`, so a thread has to call that.
    """

    def __init__(self, meetings: list[Meeting], group: dist.ProcessGroup, is_host_message: bool) -> None:
        self._meetings = meetings
        self._patience = group_timeout(group)
        self._is_host_message = is_host_message
        self._outcome: futures.Future[bool] | None = None

    def wait(self, work: dist.Work, original: Callable[..., bool], timeout: datetime.timedelta) -> bool:
        def is_through() -> bool:
            if not self._is_host_message:
                return work.is_completed()
            if self._outcome is None:
                self._outcome = _in_background(functools.partial(original, work, max(timeout, self._patience)))
            return self._outcome.done()

        wait_for(self._meetings, timeout or self._patience, is_through)
        self._meetings = []
        if self._outcome is None:
            return original(work, timeout)
        if timeout and not futures.wait([self._outcome], timeout.total_seconds()).done:
            raise RuntimeError(f"a message has timed out after {timeout.total_seconds():g} s")
        return self._outcome.result()


def _in_background(call: Callable[[], bool]) -> "futures.Future[bool]":
    """An executor's thread would keep the process from ending."""
    outcome: futures.Future[bool] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="deepspeed-message", daemon=True).start()
    return outcome


_watchers: "weakref.WeakKeyDictionary[ProgramWaits, list[int]]" = weakref.WeakKeyDictionary()
_issued: "weakref.WeakKeyDictionary[dist.Work, _Issued]" = weakref.WeakKeyDictionary()
# Inside a batch NCCL gives no work for a message, but one for all at the end.
_batches: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[Meeting]]" = weakref.WeakKeyDictionary()


def watch(watcher: ProgramWaits, order: list[int]) -> None:
    """Tell the watcher of each operation that is not the core's own. All ranks must give it the same `order`."""
    _watchers[watcher] = order
    _install()


def _in_order() -> list[ProgramWaits]:
    return sorted(_watchers, key=_watchers.__getitem__)


@functools.cache
def _install() -> object:
    """The cache keeps the result alive, and with it the kernels."""
    replacements: dict[str, Callable[..., Any]] = dict.fromkeys(_COLLECTIVES, _collective)
    replacements |= {"send": _send, "recv": _receive, "recv_anysource": _receive_from_any}
    replacements |= {"monitored_barrier": _monitored_barrier, END_OF_COALESCING: _end_batch}
    for name, replacement in replacements.items():
        if hasattr(dist.ProcessGroup, name):
            _replace(dist.ProcessGroup, name, replacement)
    before_batches_of_messages(_for_the_program(_before_batch))
    return before_functional_collectives(_for_the_program(_before_blocking))


@functools.cache
def _install_wait() -> None:
    """This is done late, since it costs a call for each of the core's collectives too."""
    _replace(dist.Work, "wait", _wait)


def _replace(holder: type, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(holder, name)
    replaced = _for_the_program(functools.partial(replacement, original), original)
    setattr(holder, name, functools.wraps(original)(replaced))


def _for_the_program(function: Callable[..., Any], for_the_core: Any = None) -> Callable[..., Any]:
    """The result calls `function` for the program's operations. For the core's it calls `for_the_core`, if given."""
    eager = without_dynamo(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if issuing.now:
            return None if for_the_core is None else for_the_core(*args, **kwargs)
        # Shutting the compiler out imports it. Until someone else has, it cannot be tracing.
        return (eager if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


# Collectives.


def _collective(original: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    description = _describe(original.__name__, args)
    with signals_held_back():  # Once past the fence, the other ranks count on this one.
        # Newer torches say so in the options if they will wait at once, and then NCCL returns no work.
        if not all([getattr(each, "asyncOp", True) for each in (*args, *kwargs.values())]):
            _before_blocking(group, description)
            return original(group, *args, **kwargs)
        meetings = [watcher.before_collective(group, description) for watcher in _in_order()]
        return _remember(original(group, *args, **kwargs), meetings, group)


def _describe(name: str, args: tuple) -> str:
    """It says only what must be the same on all ranks."""
    if name == "allreduce" and args and isinstance(args[0], list):
        return f"allreduce of {sum([tensor.numel() for tensor in args[0]])} element(s)"
    return name


def _before_blocking(group: dist.ProcessGroup, description: str, timeout: datetime.timedelta | None = None) -> None:
    meetings = [watcher.before_collective(group, description, timeout is not None) for watcher in _in_order()]
    if any(meetings):
        wait_for(list(filter(None, meetings)), timeout or group_timeout(group))


def _monitored_barrier(original: Any, group: dist.ProcessGroup, timeout: Any = None, *args: Any, **kwargs: Any) -> None:
    with signals_held_back():
        _before_blocking(group, "monitored_barrier", timeout or group_timeout(group))
        original(group, timeout, *args, **kwargs)


# Messages. The arguments have torch's names.


def _send(original: Any, group: dist.ProcessGroup, tensors: Sequence[Tensor], dstRank: int, tag: int) -> Any:
    return _message(original(group, tensors, dstRank, tag), group, tensors, (group.rank(), dstRank), tag)


def _receive(original: Any, group: dist.ProcessGroup, tensors: Sequence[Tensor], srcRank: int, tag: int) -> Any:
    return _message(original(group, tensors, srcRank, tag), group, tensors, (srcRank, group.rank()), tag)


def _receive_from_any(original: Any, group: dist.ProcessGroup, tensors: Sequence[Tensor], tag: int) -> Any:
    return _message(original(group, tensors, tag), group, tensors, None, tag)


def _message(
    work: dist.Work | None, group: dist.ProcessGroup, tensors: Sequence[Tensor], ends: tuple[int, int] | None, tag: int
) -> dist.Work | None:
    meetings = [watcher.after_message(group, ends, tag, is_batched=work is None) for watcher in _in_order()]
    if work is None:
        _batches.setdefault(group, []).extend(filter(None, meetings))
    return _remember(work, meetings, group, is_host_message=tensors[0].is_cpu)


def _before_batch(group: dist.ProcessGroup, first: Tensor) -> None:
    if not first.is_cpu:
        for watcher in _in_order():
            watcher.before_batch(group)


def _end_batch(original: Any, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> dist.Work | None:
    meetings = _batches.pop(group, [])
    return _remember(original(group, *args, **kwargs), meetings, group)


# Works.


def _remember(
    work: dist.Work | None, meetings: Iterable[Meeting | None], group: dist.ProcessGroup, is_host_message: bool = False
) -> dist.Work | None:
    if work is not None and (found := list(filter(None, meetings))):
        _install_wait()
        _issued[work] = _Issued(found, group, is_host_message)
    return work


def _wait(original: Any, work: dist.Work, timeout: datetime.timedelta = _NO_TIMEOUT) -> bool:
    issued = _issued.get(work)
    return original(work, timeout) if issued is None else issued.wait(work, original, timeout)
