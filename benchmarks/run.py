"""Measure step time and peak memory beside upstream DeepSpeed, FSDP2, DDP and the floor, and check the losses.

    make bench BENCH_ARGS="--workloads wide deep --contenders floor ours3 upstream3"

Contenders:
    floor        forward, backward and a fused AdamW over one rank's share, with no communication
    ddp, fsdp2   torch's own. For bf16 they keep fp32 weights, under autocast and FSDP2's mixed precision
    oursN        this checkout at ZeRO stage N; oursN-torch adds DS_TRANSPORT=torch, which rules out shared memory
    upstreamN    upstream at stage N. On GPUs it gets torch's fused AdamW, and so compiles nothing but for `offload`
    *-adam       DeepSpeedCPUAdam alone, for the workload `adam`

A step's time runs from one barrier to the next, and the median is shown. Peak memory is the largest over ranks: on
CPUs the growth of the resident size, set-up included; on GPUs what torch allocates during the steps.
The exit status is 1 if a contender failed or its losses differ.

Upstream compiles for a minute or two on its first run. If that is interrupted, later runs wait for ever on a file
named `lock` under ~/.cache/torch_extensions: delete it.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import contenders
import psutil
import report
import torch
from measure import OUR_PACKAGE, Job
from server import Result, Server
from workloads import WORKLOADS

ROOT = OUR_PACKAGE.parent
DEFAULT_WORKLOADS = {
    "cpu": "wide deep lora batch large generate adam tensor sequence hierarchical tiled-8 pipeline experts",
    "cuda": "wide deep lora batch generate",
}
DEFAULT_CONTENDERS = {
    "cpu": """floor ddp fsdp2 ours0 ours1 ours2 ours3 ours3-torch upstream0 upstream1 upstream2 upstream3 ours-adam
        upstream-adam""",
    "cuda": "floor ddp fsdp2 ours0 ours2 ours3 upstream2 upstream3 ours-adam upstream-adam",
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", choices=WORKLOADS, default=os.environ.get("DS_ACCELERATOR") or ("cuda" if gpus else "cpu"))
    add("--workloads", nargs="+", choices=WORKLOADS["cpu"], metavar="NAME", help="any of %(choices)s")
    add("--contenders", nargs="+", choices=contenders.NAMES, metavar="NAME", help="any of %(choices)s")
    add("--ranks", type=positive, help="default: one for each GPU, or 2 on CPUs")
    add("--threads", type=positive, help="for each rank; default: 1 on CPUs, a share of the cores on GPUs")
    add("--warmup", type=positive, default=4, help="steps that are not timed; default: %(default)s")
    add("--steps", type=positive, default=8, help="steps that are timed; default: %(default)s")
    add("--rounds", type=positive, default=1, help="repeats of everything, against noise; default: %(default)s")
    add("--timeout", type=positive, default=900, help="seconds for one measurement; default: %(default)s")
    add("--upstream", type=Path, default=ROOT / ".venv-peer", help="its environment, or a folder with its deepspeed/")
    add("--output", type=Path, default=ROOT / "output/bench", help="gets results.md, .json and .png, and logs/")
    args = parser.parse_args(argv)

    args.ranks = args.ranks or (max(gpus, 1) if args.device == "cuda" else 2)
    if args.device == "cuda" and args.ranks > gpus:
        parser.error(f"each of the {args.ranks} rank(s) needs a GPU, but torch finds {gpus}")
    cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
    args.threads = args.threads or (max(1, cores // args.ranks) if args.device == "cuda" else 1)
    args.workloads = list(dict.fromkeys(args.workloads or DEFAULT_WORKLOADS[args.device].split()))
    args.contenders = list(dict.fromkeys(args.contenders or DEFAULT_CONTENDERS[args.device].split()))
    if not plan(args):
        parser.error("none of these contenders can run any of these workloads")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output {args.output}: {error.strerror}")
    return args


def plan(args: argparse.Namespace) -> list[list[Job]]:
    """The jobs, in lists that share processes.

    A process's peak resident size never falls, so on CPUs each job has its own, and those that are compared run close
    in time. CUDA takes seconds to start, so on GPUs one set of processes runs all of a contender's workloads.
    """
    shared: dict[object, list[Job]] = {}
    for workload in args.workloads:
        work = WORKLOADS[args.device][workload]
        device, ranks, threads = ("cpu", 1, 1) if work.task == "adam" else (args.device, args.ranks, args.threads)
        for name in args.contenders:
            if contenders.can_run(name, work):
                job = Job(name, workload, device, ranks, threads, args.warmup, args.steps)
                shared.setdefault(name if device == "cuda" else job, []).append(job)
    return list(shared.values())


def start_upstream(args: argparse.Namespace) -> Server | None:
    folder, logs = args.upstream.absolute(), args.output / "logs"
    if (folder / "bin/python").exists():
        return Server(folder / "bin/python", None, logs, args.timeout)
    if (folder / "deepspeed/__init__.py").exists():
        return Server(Path(sys.executable), folder, logs, args.timeout)
    return None


def measure(args: argparse.Namespace) -> Iterator[report.Rows]:
    """The rows so far, after each measurement."""
    groups, rounds = plan(args), dict[tuple[str, str], list[Result]]()
    absent = {"failed": f"{args.upstream} holds neither an environment nor a deepspeed package; run `make peer`"}
    with contextlib.ExitStack() as stack:
        ours = Server(Path(sys.executable), ROOT, args.output / "logs", args.timeout)
        stack.callback(ours.close)
        upstream = start_upstream(args) if any(name.startswith("upstream") for name in args.contenders) else None
        if upstream:
            stack.callback(upstream.close)
        for jobs in groups * args.rounds:
            server = upstream if jobs[0].contender.startswith("upstream") else ours
            for job, result in zip(jobs, server.run(jobs) if server else [absent] * len(jobs), strict=True):
                outcome = f"failed: {result['failed']}" if "failed" in result else f"{result['ms']:9.1f} ms"
                print(f"{job.workload:14}{job.contender:14}{outcome}", file=sys.stderr, flush=True)
                rounds.setdefault((job.workload, job.contender), []).append(result)
                yield tabulate(rounds, args.device)


def tabulate(rounds: dict[tuple[str, str], list[Result]], device: str) -> report.Rows:
    rows: report.Rows = {}
    for (workload, contender), results in rounds.items():
        rows.setdefault(workload, {})[contender] = report.summarise(results)
    for workload, by_contender in rows.items():
        report.check_losses(WORKLOADS[device][workload], by_contender)
    return rows


def describe_machine(args: argparse.Namespace, rows: report.Rows) -> str:
    every = [row for by_contender in rows.values() for row in by_contender.values()]
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    hardware = [*{row["gpu"] for row in every if row.get("gpu")}, cpu[1] if cpu else platform.machine()]
    versions = sorted({row["torch"] for row in every if "torch" in row})
    return (
        f"{args.ranks} {args.device} rank(s) of {args.threads} thread(s) on {' and '.join(hardware)}, with torch "
        f"{' and '.join(versions)}. Median of {args.steps} steps after {args.warmup}, over {args.rounds} round(s)."
    )


def main() -> int:
    args = parse_arguments()
    for rows in measure(args):  # Written each time, so that a run which is cut short keeps what it has.
        machine = describe_machine(args, rows)
        text = report.markdown(machine, rows, WORKLOADS[args.device], args.ranks)
        (args.output / "results.md").write_text(text)
        (args.output / "results.json").write_text(json.dumps({"machine": machine, "results": rows}, indent=1))
    print(text, flush=True)
    try:
        report.chart(machine, rows, args.output / "results.png")
    except ImportError as error:
        print(f"No chart: {error}", file=sys.stderr)
    print(f"Results are in {args.output}", file=sys.stderr)
    return int(not all(report.is_sound(row) for by_contender in rows.values() for row in by_contender.values()))


if __name__ == "__main__":
    sys.exit(main())
