"""Converts a checkpoint to upstream's universal layout. This package resumes at any size or stage without it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from deepspeed.checkpoint.cli import reporting_errors
from deepspeed.checkpoint.folder import find_folder
from deepspeed.checkpoint.reading import open_checkpoint
from deepspeed.checkpoint.state import Reader
from deepspeed.checkpoint.upstream.export import to_universal


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Read the converter's command line.

    Args:
        arguments: By default they are this process's.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_folder", required=True, help="a tag folder")
    parser.add_argument("--output_folder", required=True, help="the new tag folder; `latest_universal` goes beside it")
    hints = parser.add_argument_group("accepted for upstream's scripts; the result is the same without them")
    hints.add_argument("--num_extract_workers", type=int, default=4)
    hints.add_argument("--num_merge_workers", type=int, default=2)
    hints.add_argument("--keep_temp_folder", action="store_true")
    hints.add_argument("--no_strict", dest="strict", action="store_false")
    hints.add_argument("--inject_missing_state", action="store_true")
    return parser.parse_args(arguments)


def main(args: argparse.Namespace) -> None:
    """Convert a checkpoint to upstream's universal form. The client's state is carried over, which unpickles it.

    Args:
        args: What `parse_arguments` returned.
    """
    to_universal(open_checkpoint(find_folder(args.input_folder), Reader(allow_pickle=True)), Path(args.output_folder))


if __name__ == "__main__":
    with reporting_errors():
        main(parse_arguments())
