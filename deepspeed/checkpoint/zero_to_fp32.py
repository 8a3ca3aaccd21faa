"""Turns a checkpoint, ours or upstream's and of any stage, into an ordinary state dict. No ranks are needed."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from deepspeed.checkpoint import manifest, weights
from deepspeed.checkpoint.cli import reporting_errors
from deepspeed.checkpoint.filesystem import names_in
from deepspeed.checkpoint.folder import PathLike, find_folder
from deepspeed.checkpoint.inventory import Inventory
from deepspeed.checkpoint.ranges import Ranges
from deepspeed.checkpoint.reading import manifest_bytes, open_checkpoint
from deepspeed.checkpoint.state import Reader
from deepspeed.checkpoint.upstream.names import model_file


def _lazy_weights(
    checkpoint_dir: PathLike, tag: str | None, exclude_frozen: bool, dtype: torch.dtype, reader: Reader | None = None
) -> dict:
    state = open_checkpoint(find_folder(checkpoint_dir, tag), reader or Reader())
    state.verify_files(0, 1)
    return weights.lazy_state_dict(state, dtype, exclude_frozen)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: PathLike, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """A checkpoint's whole weights in fp32, as a state dict on the CPU. It needs no ranks.

    Args:
        checkpoint_dir: The folder that `save_checkpoint` was given, or a tag folder in it. It may be upstream's.
        tag: By default, the one that `latest` names.
        exclude_frozen_parameters: Leave out what was not trained.
        lazy_mode: Read a tensor only when its `contiguous()` is called.
    """
    entries = _lazy_weights(checkpoint_dir, tag, exclude_frozen_parameters, torch.float32)
    return entries if lazy_mode else weights.materialize(entries)


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write the weights into `output_dir` as `save_pretrained` does, holding one shard in memory at a time.

    Args:
        checkpoint_dir: The folder that `save_checkpoint` was given, or a tag folder in it. It may be upstream's.
        output_dir: The folder for the weights, which `from_pretrained` reads.
        dtype: That of floating-point tensors, or its name.
        max_shard_size: The limit of one file, in bytes or as text such as "5GB". With None there is one file.
        safe_serialization: Write safetensors, and not .bin files.
        tag: By default, the one that `latest` names.
        exclude_frozen_parameters: Leave out what was not trained.
    """
    entries = _lazy_weights(checkpoint_dir, tag, exclude_frozen_parameters, weights.parse_dtype(dtype))
    weights.write_shards(entries, Path(output_dir), max_shard_size, safe_serialization)


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """`convert_zero_checkpoint_to_state_dict`, in fp32.

    Args:
        checkpoint_dir: The folder that `save_checkpoint` was given, or a tag folder in it. It may be upstream's.
        output_dir: The folder for the weights, which `from_pretrained` reads.
        max_shard_size: The limit of one file, in bytes or as text such as "5GB". With None there is one file.
        safe_serialization: Write safetensors, and not .bin files.
        tag: By default, the one that `latest` names.
        exclude_frozen_parameters: Leave out what was not trained.
    """
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir, output_dir, torch.float32, max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    )


def load_state_dict_from_zero_checkpoint(
    model: torch.nn.Module, checkpoint_dir: PathLike, tag: str | None = None
) -> torch.nn.Module:
    """Move a plain model to the CPU and load the weights into it, not strictly.

    Args:
        model: A model that no engine holds. It is returned.
        checkpoint_dir: The folder that `save_checkpoint` was given, or a tag folder in it. It may be upstream's.
        tag: By default, the one that `latest` names.
    """
    reader = Reader(keys_by_path=Inventory(model).keys_by_path())
    state_dict = weights.materialize(_lazy_weights(checkpoint_dir, tag, False, torch.float32, reader))
    model.cpu().load_state_dict(state_dict, strict=False)
    return model


def _manifest(folder: Path) -> manifest.Manifest | None:
    data = manifest_bytes(folder)
    return None if data is None else manifest.parse(data, folder / manifest.MANIFEST)


def get_optim_files(checkpoint_dir: PathLike) -> list[str]:
    """Files of a tag folder in which `torch.load(file)["optimizer_state_dict"]["zero_stage"]` is the stage.

    Args:
        checkpoint_dir: The tag folder.
    """
    folder = Path(checkpoint_dir)
    if ours := _manifest(folder):
        return [str(folder / ours.stage_file)]
    names = [name for name in names_in(folder) if name.endswith("_optim_states.pt")]
    if not names:
        raise FileNotFoundError(f"There are no optimizer files in {folder}")
    return [str(folder / name) for name in sorted(names, key=lambda name: [*map(int, re.findall(r"\d+", name))])]


def get_model_state_file(checkpoint_dir: PathLike, zero_stage: int) -> str:
    """The file of a tag folder that has the keys of `client_state` at its top level.

    Args:
        checkpoint_dir: The tag folder.
        zero_stage: The stage that saved it, on which upstream's name for the file depends.
    """
    folder = Path(checkpoint_dir)
    ours = _manifest(folder)
    path = Ranges(folder, ours).state_file(0) if ours else folder / model_file(0, 0 if zero_stage == 3 else None)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}")
    return str(path)


def get_model_state_files(checkpoint_dir: PathLike) -> list[str]:
    """The model files of a tag folder, in the order of their ranks.

    Args:
        checkpoint_dir: The tag folder.
    """
    folder = Path(checkpoint_dir)
    names = [name for name in names_in(folder) if name.endswith("_model_states.pt")]
    if not names:
        return [get_model_state_file(folder, 0)]
    return [str(folder / name) for name in sorted(names, key=lambda name: [*map(int, re.findall(r"\d+", name))])]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `zero_to_fp32` command.

    Args:
        arguments: By default they are the command line's.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint_dir", help="the folder given to save_checkpoint, or a tag folder in it")
    parser.add_argument("output_dir", help="where the weights go")
    parser.add_argument("-t", "--tag", help="default: the one that `latest` names")
    parser.add_argument("--max_shard_size", default="5GB", help="of one output file (default: %(default)s)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors rather than .bin")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="write only what was trained")
    parser.add_argument("--dtype", default="float32", help="of floating-point tensors (default: %(default)s)")
    parser.add_argument("-d", "--debug", action="store_true", help="show a traceback with an error")
    options = vars(parser.parse_args(arguments))
    with reporting_errors(options.pop("debug")):
        convert_zero_checkpoint_to_state_dict(**options)


if __name__ == "__main__":
    main()
