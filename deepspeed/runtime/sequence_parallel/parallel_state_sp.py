"""Upstream's path for `deepspeed._parallel.sequence.parallel_state`."""

from deepspeed._parallel.sequence.parallel_state import initialize_sequence_parallel
from deepspeed._paths import alias

__all__ = ["initialize_sequence_parallel"]

alias(__name__, "deepspeed._parallel.sequence.parallel_state")
