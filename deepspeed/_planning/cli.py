"""The `ds_plan` command: a table of memory and time for each stage and offload, and the config of one that fits."""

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
from deepspeed._utils.dtypes import DTYPES

from .estimates import FORMS, Choice, Counts
from .job import Cluster, Job
from .models import PlanError, build_model, load_config
from .peak import Needs
from .search import Limits, Row, Search, forms_for, recommend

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


def _rate(text: str) -> float:
    """In bytes a second. Links are sold in powers of ten, and a small b stands for bits."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?)\s*([MGT])(B|b|bit)(?:/s|ps)?", text.strip())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 100Gb, in bits, or 25GB, in bytes")
    return float(found[1]) * 10 ** {"M": 6, "G": 9, "T": 12}[found[2]] / (1 if found[3] == "B" else 8)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    about = "Show the memory and time that training takes at each stage and offload, and write a config that fits."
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
    rate: dict[str, Any] = {"type": _rate, "metavar": "RATE"}
    add("network", "a second, of all of one node's cards", default="100Gb", **rate)
    add("gpu_link", "a second, from one GPU to others of its node; 20GB for PCIe 4", default="320GB", **rate)
    add("tflops", "that one GPU sustains in 16 bits; 250 for an A100", default=650, **count)
    add("host_memory", "of one node (default: not checked)", **size)
    add("nvme_path", "a folder on each node's disk; NVMe is recommended only with it", metavar="FOLDER")
    add("reserve", "of each GPU, for CUDA, NCCL and fragmentation (default: 1GB and a tenth)", **size)
    add("micro_batch", "sequences on each GPU at a time", default=1, **count)
    add("seq_len", f"tokens in a sequence (default: {_USUAL_SEQ_LEN}, or the model's limit if lower)", **count)
    add("gradient_accumulation_steps", "micro-batches in an update", default=1, **count)
    add("gradient_checkpointing", "your program recomputes each layer", action="store_true")
    add("offload_activations", "and keeps the layers' inputs on the host", action="store_true")
    add("optimizer_state", "masters in 16 bits; or moments in 16 or 8 bits too", choices=list(FORMS), default="fp32")
    add("tensor_parallel", "ranks that split each layer", default=1, **count)
    add("sequence_parallel", "ranks that split each sequence", default=1, **count)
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


def _total(needs: Needs) -> str:
    """Rounded up, so that what does not fit never looks as if it did."""
    return f"{-(-100 * needs.gpu // GIB) / 100:,.2f}"


def _offload(choice: Choice) -> str:
    parts = {"optimizer": choice.optimizer, "param": choice.params}
    return ", ".join(f"{part}={device}" for part, device in parts.items() if device != "none") or "none"


def _mesh(row: Row) -> str:
    """The axes that have more than one rank."""
    job = row.planner.job
    shard = (row.choice.shard_size or job.replicas) if row.choice.stage else 1
    axes = {"replicate": job.replicas // shard, "shard": shard, "tensor": job.tensor}
    text = " x ".join(f"{name} {size}" for name, size in axes.items() if size > 1) or "-"
    # These two divide the work among ranks that the axes above have counted already.
    within = {"sequence": job.sequence, "expert": job.expert}
    return text + "".join(f", {name} {size}" for name, size in within.items() if size > 1)


def _check(options: argparse.Namespace) -> None:
    if options.optimizer_state not in (forms := forms_for(options.precision)):
        raise PlanError(f"with --precision {options.precision}, --optimizer_state is one of {', '.join(forms)}")
    if options.offload_activations and not options.gradient_checkpointing:
        raise PlanError("--offload_activations moves what checkpoints keep, so it needs --gradient_checkpointing")
    if options.num_gpus % (options.tensor_parallel * options.sequence_parallel):
        raise PlanError("--tensor_parallel times --sequence_parallel must divide --num_gpus, to stay within a node")
    with contextlib.suppress(OSError):
        own = Path(options.model, "config.json") if os.path.isdir(options.model) else options.model
        if options.output.samefile(own):
            raise PlanError(f"--output {options.output} is the model's own config")


def _prepare(options: argparse.Namespace, limits: Limits) -> tuple[Search, Job]:
    """Build and trace the model, and say what was assumed."""
    config = load_config(options.model, options.trust_remote_code)
    model = build_model(config, DTYPES[options.precision], options.attention, options.trust_remote_code)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    rates = options.tflops * 1e12, options.gpu_link, options.network
    job = Job(
        cluster=Cluster(options.num_gpus, options.num_nodes, options.gpu_memory, *rates),
        micro_batch=options.micro_batch,
        seq_len=options.seq_len or min(limit or _USUAL_SEQ_LEN, _USUAL_SEQ_LEN),
        accumulation=options.gradient_accumulation_steps,
        precision=options.precision,
        checkpointing=options.gradient_checkpointing,
        offloads_activations=options.offload_activations,
        form=FORMS[options.optimizer_state],
        tensor=options.tensor_parallel,
        sequence=options.sequence_parallel,
    )
    search = Search(model, limits, options.activation_memory)
    planner = search.planner(job)
    batch = "Activations as given"
    if options.activation_memory is None:
        sample = f"{job.seq_len} tokens" if model.main_input_name == "input_ids" else "1 image"
        batch = (
            f"Micro-batches of {job.micro_batch} x {sample}, {config._attn_implementation} attention, "
            f"{'with' if job.checkpointing else 'no'} gradient checkpointing"
        )
    lean = "" if options.optimizer_state == "fp32" else f", and from stage 1 on with {options.optimizer_state} state"
    print(f"{type(model).__name__}: {Counts.of(model).total:,} parameters, trained with AdamW in {job.precision}{lean}")
    print(f"{batch}; {job.accumulation} to an update")
    if limit and job.seq_len > limit:
        print(f"Note: --seq_len exceeds the config's max_position_embeddings, {limit}")
    if getattr(config, "quantization_config", None):
        print(f"Note: the config is of a quantized model, but all its weights are counted in {job.precision}")
    arrived = [event.param for event in planner.trace.backward if event.is_arrival and event.param is not None]
    if idle := planner.counts.trained - sum(param.numel() for param in arrived):
        print(f"Note: {idle:,} parameters took no part in the traced batch, so their activations are not counted")
    return search, job


def _print_table(rows: list[Row], best: Row | None) -> None:
    width = max(len("Mesh"), *(len(_mesh(row)) for row in rows))
    line = f"{{:<6}}{{:<28}}{{:>9}}{{:>13}}{{:>9}}{{:>10}}{{:>11}}{{:>11}}{{:>9}}  {{:<{width}}}  {{}}".format
    sizes = "States", "Activations", "Buffers", "GPU GiB", "Host GiB", "Disk GiB"
    print(line("Stage", "Offload", *sizes, "Step s", "Mesh", "Fits"))
    for row in rows:
        needs = row.needs
        figures = [*map(_gib, needs[:3]), _total(needs), *map(_gib, needs[3:])]
        verdict = "yes, recommended" if row is best else "yes"
        if row.obstacles:
            verdict = f"no: {', '.join(row.obstacles)}"
        print(line(row.choice.stage, _offload(row.choice), *figures, f"{row.seconds:,.2f}", _mesh(row), verdict))
    print()


def _print_remedies(search: Search, job: Job, present: Row | None) -> None:
    remedies = search.remedies(job, present)
    if more_nodes := search.more_nodes(job, present):
        remedies.append(more_nodes)
    if not remedies:
        return
    if present:
        print(f"With offload, each GPU trains on {present.pace:,.0f} tokens a second. These changes would help:")
    else:
        print("The cheapest changes that make it fit:")
    line = "{:>16}  {:<6}{:<28}{:>9}  {}".format
    print(line("Tokens/s a GPU", "Stage", "Offload", "GPU GiB", "Add these options"))
    for options, row, _ in remedies:
        print(line(f"{row.pace:,.0f}", row.choice.stage, _offload(row.choice), _total(row.needs), options))
    print()


def _why_nothing_fits(leanest: Row, room: int, options: argparse.Namespace) -> str:
    needs = leanest.needs
    if needs.gpu <= room:
        if "host" not in leanest.obstacles:
            return "only offload to NVMe would: give a folder with --nvme_path, or use more nodes"
        return f"a node needs {_gib(needs.host)} GiB of host memory even with NVMe; use more nodes"
    text = f"even with everything offloaded a GPU needs {_gib(needs.gpu)} GiB, and has {_gib(room)} to use. "
    if needs.activations < needs.gpu - room or options.activation_memory is not None:
        return text + "Use larger GPUs, or tensor parallelism"
    remedies = ["--gradient_checkpointing"] * (not options.gradient_checkpointing)
    remedies += ["a smaller --micro_batch"] * (options.micro_batch > 1)
    remedies += ["a shorter --seq_len", "larger GPUs"]
    return (
        text + f"Activations take {_gib(needs.activations)}, which more GPUs do not lower; try {' or '.join(remedies)}"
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


def _print_advice(best: Row, options: argparse.Namespace) -> None:
    """Say what the program has to do, since no config can."""
    job = best.planner.job
    if not options.trainer:
        print("- Set optimizer.params.lr there, or pass --trainer to leave it to transformers' Trainer.")
    if job.checkpointing:
        print("- Switch gradient checkpointing on in your program, since no config can.")
    if job.offloads_activations:
        print("- Run the forward inside CheckpointHiddenStatesOffload (docs/activation-memory.md).")
    if job.tensor > 1:
        print("- Choose batches by engine.get_data_parallel_rank() (docs/parallelism.md).")
    if job.sequence > 1:
        print(f"- Register Ulysses with sequence_parallel_size={job.sequence} (docs/parallelism.md).")
    if job.expert > 1:
        print("- The experts are divided, so all ranks must run each forward together (docs/experts.md).")
    if best.choice.stage == 3:
        print(f"- Build the model in {job.precision} under deepspeed.zero.Init, or after TrainingArguments.")
    if (best.choice.optimizer != "none" or job.offloads_activations) and options.host_memory is None:
        print(f"- Make sure that each node has {_gib(best.needs.host)} GiB of host memory to spare.")


def _run(options: argparse.Namespace) -> None:
    reserve = GIB + options.gpu_memory // 10 if options.reserve is None else options.reserve
    if (room := options.gpu_memory - reserve) <= 0:
        raise PlanError(f"--gpu_memory leaves nothing beside the --reserve of {_gib(reserve)} GiB")
    _check(options)
    search, job = _prepare(options, Limits(room, options.host_memory, bool(options.nvme_path)))
    host = "not checked (see --host_memory)" if options.host_memory is None else f"{_gib(options.host_memory)} GiB"
    print(f"{options.num_nodes} node(s) of {options.num_gpus} GPU(s), with {_gib(room)} GiB of each to use ", end="")
    print(f"and {_gib(reserve)} in reserve; host memory {host}")
    print(f"Times are modelled, at {options.tflops:g} TFLOP/s, {options.gpu_link / 1e9:g} GB/s between GPUs ", end="")
    print(f"and {8 * options.network / 1e9:g} Gb/s between nodes\n")
    rows = search.table(job)
    best = recommend(rows)
    _print_table(rows, best)
    if best is None or best.choice.optimizer != "none":
        _print_remedies(search, job, best)
    sys.stdout.flush()
    if best is None:
        raise PlanError(f"nothing fits, so no config was written: {_why_nothing_fits(rows[-1], room, options)}")

    config = best.planner.config(best.choice, options.nvme_path)
    if options.trainer:
        config["optimizer"]["params"] = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        config["gradient_clipping"] = "auto"
    _write(config, options.output, options.force)
    mesh = f", mesh {_mesh(best)}" if job.cluster.gpus > 1 else ""
    print(f"Wrote {options.output}: stage {best.choice.stage}, offload {_offload(best.choice)}{mesh}.")
    _print_advice(best, options)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, on `sys.argv` unless arguments are given."""
    try:
        _run(_parser().parse_args(arguments))
    except (PlanError, DeepSpeedConfigError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
