"""Upstream's second name for `zero_to_fp32`, whose `--dtype` chooses the type of the weights."""

from collections.abc import Sequence

from deepspeed.checkpoint import zero_to_fp32


def main(args: Sequence[str] | None = None) -> None:
    """Convert a checkpoint to plain weights.

    Args:
        args: The arguments of `zero_to_fp32`. By default they are the command line's.
    """
    zero_to_fp32.main(args)


if __name__ == "__main__":
    main()
