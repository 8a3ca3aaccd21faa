"""A module that serves as the `mpu` of sequence parallelism, once `initialize_sequence_parallel` has run."""

from deepspeed._comm import groups
from deepspeed._comm.grid import Grid, neighbours

__getattr__ = groups.__getattr__


def initialize_sequence_parallel(sequence_parallel_size: int) -> None:
    """Collective. Make the process groups of sequence parallelism, so that this module is an `mpu`.

    Args:
        sequence_parallel_size: The number of consecutive ranks that share each sequence.
    """
    row = neighbours(sequence_parallel_size, "sequence_parallel_size")
    grid = Grid.splitting_sequence(row)
    groups._remember(grid, grid)
