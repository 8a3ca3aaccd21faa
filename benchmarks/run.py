"""Measure training steps beside upstream DeepSpeed, FSDP2, DDP and the floor, and check the losses.

    make bench BENCH_ARGS="--only headline"
    make bench BENCH_ARGS="--only clock --cases llama-lora-8192tokens --contenders fsdp2 ours3"
    make bench BENCH_ARGS="--workloads wide deep --contenders floor ours3 upstream3"

Measures, of which the first four train transformers' models with shipped configs and torch's AdamW:
    host         counted: the Python calls, launches and collectives that an engine adds to a step
    clock        modelled: a step's time on a virtual clock of 8 H100s
    graphs       counted: the graphs into which torch.compile cuts a block
    timed        timed: the steps of a small Llama, on this machine
    headline     those four together
    workloads    timed: steps and peak memory of the benchmark's own model, with sizes that are set by hand

A case for the first three is `llama` or `moe`, followed by any of these words, each after a hyphen:
    lora, ckpt             LoRA, and gradient checkpointing
    auto, axolotl, unset   stage 3's sizes: as transformers fills in "auto" (the default), with axolotl's zeros, or none
    Ntokens, Nlayers       the tokens of a rank on the clock (by default 2048), and a depth other than the real one
    divided                DeepSpeed's engines divide the experts of `moe` among all ranks
    fullgraph, inductor    the options of torch.compile
Upstream is slow to watch, so it runs only some of the default cases unless --cases or --contenders is given.

Contenders:
    floor        forward, backward and a fused AdamW over one rank's share, with no communication
    ddp, fsdp2   torch's own. For bf16 they keep fp32 weights, under autocast and FSDP2's mixed precision
    oursN        this checkout at ZeRO stage N; oursN-torch adds DS_TRANSPORT=torch, which rules out shared memory
    upstreamN    upstream at stage N. On GPUs it gets torch's fused AdamW, and so compiles nothing but for `offload`
    *-adam       DeepSpeedCPUAdam alone, for the workload `adam`

A step's time runs from one barrier to the next, and the median is shown. Peak memory is the largest over ranks: on
CPUs the growth of the resident size, set-up included; on GPUs what torch allocates during the steps.
The exit status is 1 if a contender failed or its losses differ. That torch.compile refuses a peer is a finding, and
leaves the status at 0.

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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import contenders
import headline
import psutil
import report
import torch
from measure import OUR_PACKAGE, Job
from server import Result, Server
from shipped import Case
from workloads import WORKLOADS

ROOT = OUR_PACKAGE.parent
HEADLINE = [*headline.MEASURES, "timed"]
MEASURES = [*HEADLINE, "workloads"]
TIMED_WORKLOADS = ["llama", "llama-lora-ckpt"]
TIMED_CONTENDERS = "floor fsdp2 ours3 ours3-torch upstream3"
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


def case_name(text: str) -> str:
    try:
        Case.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*MEASURES, "headline"], metavar="MEASURE", help="any of %(choices)s")
    add("--cases", nargs="+", type=case_name, metavar="CASE", help="for host, clock and graphs")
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
    select(args)
    if args.cases and not args.probes:
        parser.error("--cases is for the measures host, clock and graphs")
    if not args.probes and not plan(args):
        parser.error("none of these contenders can run any of these workloads")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output {args.output}: {error.strerror}")
    return args


def select(args: argparse.Namespace) -> None:
    """Work out what is to run: `args.probes`, which are counted or modelled, and `args.workloads`, which are timed."""
    if args.only:
        measures = list(args.only)
        if "headline" in measures:
            measures += HEADLINE
    elif args.cases:
        measures = list(headline.MEASURES)
    elif args.workloads:
        measures = []
    else:
        measures = MEASURES
    if args.contenders:
        args.contenders = list(dict.fromkeys(args.contenders))

    args.probes = {}
    for name in headline.MEASURES:
        if name in measures and (jobs := list(headline.jobs_for(name, args.cases, args.contenders))):
            args.probes[name] = jobs

    workloads = list(args.workloads or [])
    if not workloads and "timed" in measures:
        workloads += TIMED_WORKLOADS
    if not args.workloads and "workloads" in measures:
        workloads += DEFAULT_WORKLOADS[args.device].split()
    args.workloads = list(dict.fromkeys(workloads))


def contenders_for(args: argparse.Namespace, workload: str) -> list[str]:
    if args.contenders:
        return args.contenders
    if not WORKLOADS[args.device][workload].case:
        return DEFAULT_CONTENDERS[args.device].split()
    # On GPUs there is only one transport.
    return [name for name in TIMED_CONTENDERS.split() if args.device == "cpu" or not name.endswith("-torch")]


def plan(args: argparse.Namespace) -> list[list[Job]]:
    """The jobs, in lists that share processes.

    A process's peak resident size never falls, so on CPUs each job has its own, and those that are compared run close
    in time. CUDA takes seconds to start, so on GPUs one set of processes runs all of a contender's workloads.
    """
    shared: dict[object, list[Job]] = {}
    for workload in args.workloads:
        work = WORKLOADS[args.device][workload]
        device, ranks, threads = ("cpu", 1, 1) if work.task == "adam" else (args.device, args.ranks, args.threads)
        for name in contenders_for(args, workload):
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


@contextlib.contextmanager
def servers(args: argparse.Namespace) -> Iterator[Callable[[list[Job]], Iterable[Result]]]:
    """Gives a function that runs jobs in their contender's environment, whose server starts on its first job."""
    started: dict[bool, Server | None] = {}
    absent = {"failed": f"{args.upstream} holds neither an environment nor a deepspeed package; run `make peer`"}

    def run(jobs: list[Job]) -> Iterable[Result]:
        is_upstream = jobs[0].contender.startswith("upstream")
        if is_upstream not in started:
            if is_upstream:
                started[is_upstream] = start_upstream(args)
            else:
                started[is_upstream] = Server(Path(sys.executable), ROOT, args.output / "logs", args.timeout)
        server = started[is_upstream]
        return server.run(jobs) if server else [absent] * len(jobs)

    try:
        yield run
    finally:
        for server in filter(None, started.values()):
            server.close()


def probe(args: argparse.Namespace) -> Iterator[tuple[str, report.Rows]]:
    """A counted or modelled measure and its rows so far, after each job."""
    with servers(args) as run:
        for name, jobs in args.probes.items():
            rows: report.Rows = {}
            results: dict[Job, Result] = {}
            for case, job in jobs:
                if job not in results:
                    print(f"{name:8}{job.workload:34}{job.contender}", file=sys.stderr, flush=True)
                    (results[job],) = run([job])
                rows.setdefault(case, {})[job.contender] = dict(results[job])
                headline.check_losses(rows)
                yield name, rows


def measure(args: argparse.Namespace) -> Iterator[report.Rows]:
    """The timed rows so far, after each measurement."""
    rounds: dict[tuple[str, str], list[Result]] = {}
    with servers(args) as run:
        for jobs in plan(args) * args.rounds:
            for job, result in zip(jobs, run(jobs), strict=True):
                outcome = f"failed: {result['failed']}" if "failed" in result else f"{result['ms']:9.1f} ms"
                print(f"{job.workload:16}{job.contender:14}{outcome}", file=sys.stderr, flush=True)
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


def write_report(args: argparse.Namespace, probed: dict[str, report.Rows], timed: report.Rows) -> str:
    workloads = WORKLOADS[args.device]
    shipped = {name: rows for name, rows in timed.items() if workloads[name].case}
    parts = ["# Benchmark", headline.summary_table({**probed, "timed": shipped}, workloads)]
    parts += [headline.MEASURES[name].tabulate(rows) for name, rows in probed.items()]
    record: dict[str, object] = {**probed, "results": timed}
    if timed:
        machine = describe_machine(args, timed)
        record["machine"] = machine
        if shipped:
            parts.append(headline.timed_table(machine, shipped, workloads))
        parts += ["# Each timed workload", report.markdown(machine, timed, workloads, args.ranks)]
    text = "\n\n".join(filter(None, parts)) + "\n"
    (args.output / "results.md").write_text(text)
    (args.output / "results.json").write_text(json.dumps(record, indent=1))
    return text


def all_sound(measures: dict[str, report.Rows]) -> bool:
    for name, rows in measures.items():
        for by_contender in rows.values():
            for contender, row in by_contender.items():
                refused_peer = name == "graphs" and "torch._dynamo" in row.get("failed", "") and "ours" not in contender
                if not (report.is_sound(row) or refused_peer):
                    return False
    return True


def main() -> int:
    args = parse_arguments()
    probed: dict[str, report.Rows] = {}
    timed: report.Rows = {}
    # The report is written after each job, so that a run which is cut short keeps what it has.
    for name, rows in probe(args):
        probed[name] = rows
        text = write_report(args, probed, timed)
    for timed in measure(args):
        text = write_report(args, probed, timed)
    print(text, flush=True)
    if timed:
        try:
            report.chart(describe_machine(args, timed), timed, args.output / "results.png")
        except ImportError as error:
            print(f"No chart: {error}", file=sys.stderr)
    print(f"Results are in {args.output}", file=sys.stderr)
    return int(not all_sound({**probed, "timed": timed}))


if __name__ == "__main__":
    sys.exit(main())
