"""The package's one logger."""

import functools
import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any


class LoggerFactory:
    """Makes loggers that write as the package's does."""

    @staticmethod
    def create_logger(name: str | None = None, level: int = logging.WARNING) -> logging.Logger:
        """A logger that writes to stderr, and passes nothing on to the root logger.

        Args:
            name: Its name, which must be given.
            level: The lowest level of `logging` that it writes.
        """
        if name is None:
            raise ValueError("a logger needs a name")
        made = logging.getLogger(name)
        made.setLevel(level)
        made.propagate = False
        if not made.handlers:
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(logging.Formatter(f"[{name.lower().replace('%', '%%')} %(levelname)s] %(message)s"))
            made.addHandler(handler)
        return made


logger = LoggerFactory.create_logger("DeepSpeed", logging.INFO)


def _rank() -> int:
    # The launcher logs too, and must not import torch.
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_initialized() else int(os.environ.get("RANK", 0))


def _is_among(ranks: Sequence[int] | None) -> bool:
    return ranks is not None and (-1 in ranks or _rank() in ranks)


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Log on some of the ranks.

    Args:
        message: The text.
        ranks: The global ranks that write, where -1 stands for all. With None, no rank does.
        level: One of the levels of `logging`.
    """
    if _is_among(ranks):
        logger.log(level, message)


_logged: set[tuple[str, int]] = set()


def log_dist_once(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """`log_dist`, the first time that this message comes up.

    Args:
        message: The text.
        ranks: The global ranks that write, where -1 stands for all. With None, no rank does.
        level: One of the levels of `logging`.
    """
    if _is_among(ranks) and (message, level) not in _logged:
        _logged.add((message, level))
        logger.log(level, message)


def print_json_dist(message: dict[str, Any], ranks: Sequence[int] | None = None, path: str | None = None) -> None:
    """Write a dict as JSON on some of the ranks.

    Args:
        message: The dict. The key "rank" is added to what is written.
        ranks: The global ranks that write, where -1 stands for all. With None, no rank does.
        path: The file to write, in place of stdout.
    """
    if not _is_among(ranks):
        return
    text = json.dumps({**message, "rank": _rank()})
    if path is None:
        print(text, flush=True)
    else:
        with open(path, "w") as file:
            file.write(text)


def print_dist(message: str, ranks: Sequence[int] | None = None) -> None:
    """Print on some of the ranks, whatever the log level.

    Args:
        message: The text.
        ranks: The global ranks that write, where -1 stands for all. With None, no rank does.
    """
    if _is_among(ranks):
        print(message, flush=True)


@functools.cache
def warn_once(message: str, each_host: bool = False) -> None:
    """Warn the first time that this message comes up: on rank 0, or with `each_host` on every host's first rank."""
    rank = int(os.environ.get("LOCAL_RANK", 0)) if each_host else _rank()
    if rank == 0:
        logger.warning(message)


@functools.cache
def warning_once(*args: Any, **kwargs: Any) -> None:
    """Upstream's helper for clients: `logger.warning`, the first time that these arguments come up on this rank.

    Args:
        *args, **kwargs: Those of `logger.warning`.
    """
    logger.warning(*args, **kwargs)


vars(logger)["warning_once"] = warning_once


def _level(name: str) -> int:
    level = logging.getLevelName(name.upper())
    if not isinstance(level, int):
        raise ValueError(f"{name!r} is not a log level; use debug, info, warning, error or critical")
    return level


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    """Set the level of the package's logger.

    Args:
        log_level_str: The level's name, such as "warning".
        custom_logger: Set this logger's level instead.
    """
    (custom_logger or logger).setLevel(_level(log_level_str))


def should_log_le(max_log_level_str: str) -> bool:
    """Whether the package's logger writes messages of a level.

    Args:
        max_log_level_str: The level's name, such as "info".
    """
    return logger.getEffectiveLevel() <= _level(max_log_level_str)
