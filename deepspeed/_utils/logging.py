"""The package's one logger."""

import functools
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

logger = logging.getLogger("DeepSpeed")
logger.setLevel(logging.INFO)
logger.propagate = False
_handler = logging.StreamHandler(sys.stderr)
_handler.setFormatter(logging.Formatter("[deepspeed %(levelname)s] %(message)s"))
logger.addHandler(_handler)


def _rank() -> int:
    # The launcher logs too, and must not import torch.
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_initialized() else int(os.environ.get("RANK", 0))


def _is_among(ranks: Sequence[int] | None) -> bool:
    return ranks is not None and (-1 in ranks or _rank() in ranks)


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the listed ranks; -1 stands for all."""
    if _is_among(ranks):
        logger.log(level, message)


def print_dist(message: str, ranks: Sequence[int] | None = None) -> None:
    """Print on the listed ranks, whatever the log level; -1 stands for all."""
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
    """Upstream's helper for clients: `logger.warning`, the first time that these arguments come up on this rank."""
    logger.warning(*args, **kwargs)


vars(logger)["warning_once"] = warning_once


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    level = logging.getLevelName(log_level_str.upper())
    if not isinstance(level, int):
        raise ValueError(f"{log_level_str!r} is not a log level; use debug, info, warning, error or critical")
    (custom_logger or logger).setLevel(level)
