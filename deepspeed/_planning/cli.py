"""The `ds_plan` command: a table of memory for each stage and offload, and the config of the first that fits."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deepspeed._config.base import DeepSpeedConfigError
from deepspeed._planning.estimates import Choice
from deepspeed._utils.dtypes import DTYPES

from .models import PlanError, build_model, cause, load_config, set_checkpointing
from .peak import CHOICES, Job, Needs, Planner
from .trace import assume, trace

GIB = 2**30
_USUAL_SEQ_LEN = 2048


def _size(text: str) -> int:
    """Memory is sold in powers of two, so GB is GiB."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(?:([MGT])(?:I?B|I)?)?", text.strip().upper())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB, 1.5TB or 512MB")
    if not found[2] and float(found[1]) > 4096:
        raise argparse.ArgumentTypeError(f"{text} would be in GB; add the unit, as in {text}MB")
    return int(float(found[1]) * 2 ** {"M": 20, "G": 30, "T": 40}[found[2] or "G"])


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    about = "Show the memory that training takes at each stage and offload, and write a config that fits."
    parser = argparse.ArgumentParser(prog="ds_plan", description=about)
    parser.add_argument("model", help="a transformers config.json, its folder, or a name on the hub")

    def add(name: str, text: str, **options: Any) -> None:
        text += " (default: %(default)s)" if "default" in options else ""
        parser.add_argument(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), help=text, **options)

    size: dict[str, Any] = {"type": _size, "metavar": "SIZE"}
    count: dict[str, Any] = {"type": _count, "metavar": "N"}
    add("gpu_memory", "of one GPU, such as 80GB", required=True, **size)
    add("num_gpus", "on each node", default=1, **count)
    add("num_nodes", "that train together", default=1, **count)
    add("host_memory", "of one node (default: not checked)", **size)
    add("nvme_path", "a folder on each node's disk; NVMe is recommended only with it", metavar="FOLDER")
    add("reserve", "of each GPU, for CUDA, NCCL and fragmentation (default: 1GB and a tenth)", **size)
    add("micro_batch", "sequences on each GPU at a time", default=1, **count)
    add("seq_len", f"tokens in a sequence (default: {_USUAL_SEQ_LEN}, or the model's limit if lower)", **count)
    add("gradient_accumulation_steps", "micro-batches in an update", default=1, **count)
    add("gradient_checkpointing", "your program recomputes each layer", action="store_true")
    add("precision", "of the weights", choices=list(DTYPES), default="bf16")
    add("attention", "sdpa stands for any fused kernel (default: sdpa if the model has it)", choices=("sdpa", "eager"))
    add("activation_memory", "use this figure, and do not trace the model", **size)
    add("trust_remote_code", "run the code that comes with the model", action="store_true")
    add("trainer", 'write "auto" for the optimizer settings that transformers\' Trainer fills in', action="store_true")
    add("output", "the config to write", type=Path, default="ds_config.json", metavar="FILE")
    add("force", "replace that file if it exists", action="store_true")
    return parser


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:,.2f}"


def _offload(choice: Choice) -> str:
    parts = {"optimizer": choice.optimizer, "param": choice.params}
    return ", ".join(f"{part}={device}" for part, device in parts.items() if device != "none") or "none"


def _prepare(options: argparse.Namespace) -> Planner:
    """Build and trace the model, and say what was assumed."""
    config = load_config(options.model, options.trust_remote_code)
    model = build_model(config, DTYPES[options.precision], options.attention, options.trust_remote_code)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    seq_len = options.seq_len or min(limit or _USUAL_SEQ_LEN, _USUAL_SEQ_LEN)
    if options.activation_memory is not None:
        arrivals = assume(model, options.activation_memory)
        batch = "Activations as given"
    else:
        if options.gradient_checkpointing:
            set_checkpointing(model)
        try:
            arrivals = trace(model, options.micro_batch, seq_len)
        except Exception as error:
            raise PlanError(
                f"{type(model).__name__} does not run on the meta device ({cause(error)}). "
                "Give the activations of one micro-batch with --activation_memory"
            ) from error
        sample = f"{seq_len} tokens" if model.main_input_name == "input_ids" else "1 image"
        batch = (
            f"Micro-batches of {options.micro_batch} x {sample}, {config._attn_implementation} attention, "
            f"{'with' if options.gradient_checkpointing else 'no'} gradient checkpointing"
        )
    accumulation = options.gradient_accumulation_steps
    job = Job(
        options.num_gpus, options.num_nodes, options.micro_batch, accumulation, options.precision, options.gpu_memory
    )
    planner = Planner(model, arrivals, job)
    print(f"{type(model).__name__}: {planner.counts.total:,} parameters, trained with AdamW in {job.precision}")
    print(f"{batch}; {accumulation} to an update")
    if limit and seq_len > limit:
        print(f"Note: --seq_len exceeds the config's max_position_embeddings, {limit}")
    if getattr(config, "quantization_config", None):
        print(f"Note: the config is of a quantized model, but all its weights are counted in {job.precision}")
    if idle := planner.counts.trained - sum(arrival.param.numel() for arrival in arrivals):
        print(f"Note: {idle:,} parameters took no part in the traced batch, so their activations are not counted")
    return planner


def _obstacles(choice: Choice, needs: Needs, room: int, options: argparse.Namespace) -> list[str]:
    found = ["GPU"] if needs.gpu > room else []
    found += ["host"] if options.host_memory is not None and needs.host > options.host_memory else []
    return found or (["needs --nvme_path"] if choice.optimizer == "nvme" and not options.nvme_path else [])


def _why_nothing_fits(planner: Planner, room: int, options: argparse.Namespace) -> str:
    leanest = planner.needs(CHOICES[-1])
    if leanest.gpu <= room:
        if not _obstacles(CHOICES[-1], leanest, room, argparse.Namespace(**{**vars(options), "nvme_path": "given"})):
            return "only offload to NVMe would: give a folder with --nvme_path, or use more nodes"
        return f"a node needs {_gib(leanest.host)} GiB of host memory even with NVMe; use more nodes"
    text = f"even with everything offloaded a GPU needs {_gib(leanest.gpu)} GiB, and has {_gib(room)} to use. "
    if leanest.activations < leanest.gpu - room or options.activation_memory is not None:
        return text + "Use larger GPUs, or tensor parallelism"
    remedies = ["--gradient_checkpointing"] * (not options.gradient_checkpointing)
    remedies += ["a smaller --micro_batch"] * (options.micro_batch > 1)
    remedies += ["a shorter --seq_len", "larger GPUs"]
    return (
        text
        + f"Activations take {_gib(leanest.activations)}, which more GPUs do not lower; try {' or '.join(remedies)}"
    )


def _write(config: dict[str, Any], path: Path, force: bool) -> None:
    text = json.dumps(config, indent=2) + "\n"
    try:
        with open(path, "w" if force else "x") as file:
            file.write(text)
    except FileExistsError:
        with contextlib.suppress(OSError):
            if path.is_file() and path.read_bytes() == text.encode():
                return
        raise PlanError(f"{path} exists and was left alone; pass --force, or another --output") from None
    except OSError as error:
        raise PlanError(f"cannot write {path}: {error.strerror}") from error


def _run(options: argparse.Namespace) -> None:
    reserve = GIB + options.gpu_memory // 10 if options.reserve is None else options.reserve
    if (room := options.gpu_memory - reserve) <= 0:
        raise PlanError(f"--gpu_memory leaves nothing beside the --reserve of {_gib(reserve)} GiB")
    with contextlib.suppress(OSError):
        if options.output.samefile(
            Path(options.model, "config.json") if os.path.isdir(options.model) else options.model
        ):
            raise PlanError(f"--output {options.output} is the model's own config")
    planner = _prepare(options)
    best = None
    host = "not checked (see --host_memory)" if options.host_memory is None else f"{_gib(options.host_memory)} GiB"
    print(f"{options.num_nodes} node(s) of {options.num_gpus} GPU(s), with {_gib(room)} GiB of each to use ", end="")
    print(f"and {_gib(reserve)} in reserve; host memory {host}\n")
    row = "{:<6}{:<28}{:>9}{:>13}{:>9}{:>10}{:>11}{:>11}  {}".format
    print(row("Stage", "Offload", "States", "Activations", "Buffers", "GPU GiB", "Host GiB", "Disk GiB", "Fits"))
    for choice in CHOICES:
        needs = planner.needs(choice)
        obstacles = _obstacles(choice, needs, room, options)
        best = best or (None if obstacles else choice)
        verdict = f"no: {', '.join(obstacles)}" if obstacles else "yes, recommended" if choice is best else "yes"
        print(row(choice.stage, _offload(choice), *map(_gib, (*needs[:3], needs.gpu, *needs[3:])), verdict))
    print(flush=True)
    if best is None:
        raise PlanError(f"nothing fits, so no config was written: {_why_nothing_fits(planner, room, options)}")

    config = planner.config(best, options.nvme_path)
    if options.trainer:
        config["optimizer"]["params"] = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        config["gradient_clipping"] = "auto"
    _write(config, options.output, options.force)
    print(f"Wrote {options.output}: stage {best.stage}, offload {_offload(best)}.")
    if not options.trainer:
        print("- Set optimizer.params.lr there, or pass --trainer to leave it to transformers' Trainer.")
    if options.gradient_checkpointing:
        print("- Switch gradient checkpointing on in your program, since no config can.")
    if best.stage == 3:
        print(f"- Build the model in {options.precision} under deepspeed.zero.Init, or after TrainingArguments.")
    if best.optimizer != "none" and options.host_memory is None:
        print(f"- Make sure that each node has {_gib(planner.needs(best).host)} GiB of host memory to spare.")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(_parser().parse_args(arguments))
    except (PlanError, DeepSpeedConfigError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
