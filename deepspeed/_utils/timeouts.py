"""How long a rank waits for another."""

import datetime
import os

# torch adds a timeout to its clock in 64-bit nanoseconds. From 292 years on that overflows, and the wait ends at once.
LONGEST_TIMEOUT = datetime.timedelta(days=36_500)


def default_timeout() -> datetime.timedelta:
    """DEEPSPEED_TIMEOUT minutes, which may be `inf`, or else 30."""
    minutes = float(os.environ.get("DEEPSPEED_TIMEOUT", 30))
    return datetime.timedelta(minutes=min(minutes, LONGEST_TIMEOUT.total_seconds() / 60))
