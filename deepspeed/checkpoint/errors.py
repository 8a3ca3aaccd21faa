"""Checkpoint failures, and how one rank's failure becomes every rank's."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or does not fit the model that it is loaded into."""


class NeedsPickle(CheckpointError):
    def __init__(self) -> None:
        super().__init__(
            "The checkpoint's scheduler, optimizer or module state holds an object that only pickle can restore. "
            "Leave that state out of the load or, if you trust the checkpoint, allow the client's state to be loaded"
        )


def damaged(path: os.PathLike[str], reason: str) -> CheckpointError:
    return CheckpointError(f"Checkpoint file {path} is damaged: {reason}")


def missing(path: os.PathLike[str]) -> CheckpointError:
    return CheckpointError(f"Checkpoint file {path} is missing")


def listed(names: Iterable[object], limit: int = 12) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


class Peers(Protocol):
    """The ranks that save or load together."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def alone(self) -> bool: ...

    def exchange(self, value: Any, /) -> list[Any]: ...

    def send(self, value: Any, to: int, /) -> None: ...

    def receive(self, source: int, /) -> Any: ...


def share(peers: Peers, action: Callable[[], T]) -> list[T]:
    """Run `action` on every rank and return all results. If it fails anywhere, raise everywhere."""
    result = None
    failure = None
    cause = None
    try:
        result = action()
    except Exception as error:
        failure = _portable(error, peers.rank)
        cause = error
    outcomes = peers.exchange((result, failure))
    for _, first_failure in outcomes:
        if first_failure is not None:
            raise _rebuilt(*(failure or first_failure)) from cause
    return [outcome for outcome, _ in outcomes]


def agree(peers: Peers, action: Callable[[], T]) -> T:
    """Like `share`, but each rank keeps its result to itself."""
    kept: list[T] = []
    share(peers, lambda: kept.append(action()))
    return kept[0]


_PORTABLE = {kind.__name__: kind for kind in (OSError, CheckpointError, ValueError, TypeError, FileNotFoundError)}


def _portable(error: Exception, rank: int) -> tuple[Any, ...]:
    """The name of an error's class and its arguments, which say where it arose."""
    where = f"(on rank {rank})"
    if isinstance(error, OSError) and error.errno:
        return "OSError", error.errno, f"{error.strerror} {where}", error.filename and str(error.filename)
    if isinstance(error, CheckpointError):
        return "CheckpointError", f"{error} {where}"
    if type(error) in (ValueError, TypeError, FileNotFoundError):
        return type(error).__name__, f"{error} {where}"
    return "CheckpointError", f"{type(error).__name__}: {error} {where}"


def _rebuilt(name: str, *arguments: Any) -> Exception:
    return _PORTABLE[name](*arguments)
