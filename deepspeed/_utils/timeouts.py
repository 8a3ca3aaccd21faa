"""How long a rank waits for another."""

import datetime
import math
import os

# torch adds a timeout to its clock in 64-bit nanoseconds. From 292 years on that overflows, and the wait ends at once.
LONGEST_TIMEOUT = datetime.timedelta(days=36_500)


def default_timeout() -> datetime.timedelta:
    """DEEPSPEED_TIMEOUT minutes, which may be `inf`, or else 30."""
    minutes = _number("DEEPSPEED_TIMEOUT", 30, "minutes")
    return datetime.timedelta(minutes=min(minutes, LONGEST_TIMEOUT.total_seconds() / 60))


def stall_seconds(timeout: datetime.timedelta) -> float:
    """How long a wait lasts before the log explains it, which is well within `timeout`. With 0 it never does."""
    return min(_number("DEEPSPEED_STALL_SECONDS", 180, "seconds"), timeout.total_seconds() / 3)


def _number(variable: str, default: float, unit: str) -> float:
    text = os.environ.get(variable) or default
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number >= 0:
        raise ValueError(f"{variable}={text} is not a number of {unit}")
    return number
