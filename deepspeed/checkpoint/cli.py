"""The `ds_checkpoint` command: inspect, verify and convert checkpoints, ours or upstream's."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from deepspeed._utils.dtypes import dtype_name
from deepspeed.checkpoint import manifest, weights
from deepspeed.checkpoint.errors import CheckpointError, NeedsPickle
from deepspeed.checkpoint.folder import find_folder
from deepspeed.checkpoint.ranges import Ranges
from deepspeed.checkpoint.reading import manifest_bytes, open_checkpoint
from deepspeed.checkpoint.state import Reader, SavedState
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.upstream import export

# The options of `convert`, and the targets to which each applies.
_OPTIONS = {
    "dtype": ("safetensors", "torch"),
    "max_shard_size": ("safetensors", "torch"),
    "exclude_frozen_parameters": ("safetensors", "torch"),
    "stage": ("upstream",),
    "world_size": ("upstream",),
    "no_client_state": ("upstream", "universal"),
}


@contextlib.contextmanager
def reporting_errors(debug: bool = False) -> Iterator[None]:
    """End a command with one line, not a traceback, when the fault is in its input."""
    try:
        yield
    except (CheckpointError, OSError, ValueError) as error:
        if debug:
            raise
        sys.exit(f"error: {error}")


def _describe(state: SavedState) -> dict[str, Any]:
    trained = [parameter for parameter in state.parameters.values() if parameter.trained]
    frozen = [parameter for parameter in state.parameters.values() if not parameter.trained]
    try:
        optimizer = state.optimizer()
        kinds = sorted({key for entry in optimizer.state.values() for key in entry.elementwise}) if optimizer else []
        about = f"{optimizer.type or 'unnamed'}, groups: {len(optimizer.groups)}, state: {kinds}" if optimizer else None
    except NeedsPickle:
        about = "holds pickled objects"
    return {
        "folder": str(state.path.parent),
        "format": state.format,
        "written_by": state.writer,
        "zero_stage": state.stage,
        "data_parallel_size": state.world,
        "model_parallel_size": state.parts,
        **state.counters,
        "trained_elements": sum(parameter.tensor.numel for parameter in trained),
        "frozen_elements": sum(parameter.tensor.numel for parameter in frozen),
        "optimizer": about,
        "bytes": sum(path.stat().st_size for path in state.path.parent.rglob("*") if path.is_file()),
    }


def _describe_tensors(state: SavedState) -> dict[str, dict[str, Any]]:
    rows = {}
    for key in state.keys:
        if parameter := state.parameter(key):
            kind = (
                f"tied to {state.aliases[key]}"
                if key in state.aliases
                else "trained"
                if parameter.trained
                else "frozen"
            )
            rows[key] = {"shape": list(parameter.tensor.shape), "dtype": dtype_name(parameter.dtype), "kind": kind}
        elif buffer := state.buffers.get(key):
            rows[key] = {"shape": list(buffer.shape), "dtype": dtype_name(buffer.dtype), "kind": "buffer"}
    return rows


def _inspect(folder: Path, options: argparse.Namespace) -> None:
    state = open_checkpoint(folder, Reader(parts=None))
    summary = _describe(state)
    tensors = _describe_tensors(state) if options.tensors else {}
    if options.json:
        print(json.dumps({**summary, "tensors": tensors} if options.tensors else summary, indent=2))
        return
    for name, value in summary.items():
        print(f"{name.replace('_', ' '):20} {f'{value:,}' if isinstance(value, int) else value}")
    for name, row in tensors.items():
        print(f"{name:{max(map(len, tensors))}}  {row['dtype']:9} {row['shape']!s:16} {row['kind']}")


def _verify(folder: Path, options: argparse.Namespace) -> None:
    data = manifest_bytes(folder)
    if data is None:
        first = open_checkpoint(folder, Reader(parts=None))
        readers = [Reader(rank, first.world, part, None) for part in range(first.parts) for rank in range(first.world)]
        for reader in tqdm(readers, "Verifying", unit="rank", disable=None):
            open_checkpoint(folder, reader).verify_files(reader.rank, reader.world)
    else:
        _verify_ranges(Ranges(folder, manifest.parse(data, folder / manifest.MANIFEST)))
    print(f"{folder} is intact")


def _verify_ranges(ranges: Ranges) -> None:
    """Check every byte, and report every file that fails."""
    problems: dict[Path, str] = {}

    @contextlib.contextmanager
    def noting(path: Path) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            problems.setdefault(path, str(error))

    for name, path in ranges.paths.items():
        with noting(path):
            ranges.verify_file(name)
    pieces = [(extent, tensor) for tensor in ranges.tensors() for extent in tensor.overlapping(0, tensor.numel)]
    total = sum((extent.stop - extent.start) * tensor.dtype.itemsize for extent, tensor in pieces)
    with tqdm(desc="Verifying", total=total, unit="B", unit_scale=True, disable=None) as progress:
        for extent, tensor in sorted(pieces, key=lambda piece: (piece[0].path, piece[0].offset)):
            with noting(extent.path):
                StoredTensor(tensor.shape, tensor.dtype, [tensor.located(extent)]).verify(extent.start, extent.stop)
            progress.update((extent.stop - extent.start) * tensor.dtype.itemsize)
    if problems:
        lines = list(problems.values())
        if ranges.manifest.node_local:
            lines.append("This checkpoint is node-local: bring all nodes' files together to verify it")
        raise CheckpointError("\n".join(lines))


def _convert(folder: Path, options: argparse.Namespace) -> None:
    for name, targets in _OPTIONS.items():
        if getattr(options, name) is not None and options.to not in targets:
            raise ValueError(f"--{name} does not apply to --to {options.to}")
    resumable = options.to in ("upstream", "universal")
    state = open_checkpoint(folder, Reader(allow_pickle=resumable and not options.no_client_state))
    if options.no_client_state:
        state.client_state = dict
    tag = folder.resolve().name
    if options.to == "upstream":
        export.to_upstream(state, options.output / tag, options.stage, options.world_size)
    elif options.to == "universal":
        export.to_universal(state, options.output / tag)
    else:
        dtype = weights.parse_dtype(options.dtype or "float32")
        state.verify_files(0, 1)
        entries = weights.lazy_state_dict(state, dtype, bool(options.exclude_frozen_parameters))
        weights.write_shards(entries, options.output, options.max_shard_size or "5GB", options.to == "safetensors")
    print(f"Wrote {options.output}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ds_checkpoint", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.add_argument("checkpoint", help="the folder given to save_checkpoint, or a tag folder in it")
        sub.add_argument("-t", "--tag", help="default: the one that `latest` names")
        sub.set_defaults(function=function)
        return sub

    inspect = command("inspect", _inspect, "show what a checkpoint holds")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    command("verify", _verify, "check every file against its checksums")
    convert = command("convert", _convert, "write plain weights, or a checkpoint that upstream resumes from")
    convert.add_argument("output", type=Path, help="the folder to write into")
    convert.add_argument("--to", choices=("safetensors", "torch", "upstream", "universal"), default="safetensors")
    convert.add_argument("--dtype", help="of plain weights (default: float32)")
    convert.add_argument("--max_shard_size", help="of one file of plain weights (default: 5GB)")
    convert.add_argument("--exclude_frozen_parameters", action="store_true", default=None, help="from plain weights")
    convert.add_argument("--stage", type=int, choices=range(4), help="that upstream will run at (default: as saved)")
    convert.add_argument("--world_size", type=int, help="that upstream will run at (default: as saved)")
    convert.add_argument("--no_client_state", action="store_true", default=None, help="leave it out; unpickle nothing")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    with reporting_errors():
        options.function(find_folder(options.checkpoint, options.tag), options)


if __name__ == "__main__":
    main()
