"""How the cost of ZeRO-3 grows with the number of layers and of ranks.

    python benchmarks/scaling.py [--only depth | --only ranks | --only bookkeeping]

depth: real ranks train the workload `deep`, and then ten times its layers.
ranks: one rank of a 70B-shaped model is simulated at each world size, and set against the ZeRO arithmetic.
bookkeeping: what the checkpoint's manifest, the host channel and the plans cost that rank.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import bookkeeping
import report
import run
import simulation
import torch
from workloads import WORKLOADS, Model, Workload

from deepspeed.utils import logger

# A layer has 856M parameters and the embedding 1,051M, so a bucket is one of either.
LLAMA_70B = Workload(
    "the shape of Llama 3 70B",
    layers=80,
    width=8192,
    inner=28672,
    head=128,
    kv_heads=8,
    vocab=128256,
    length=16,
    bf16=True,
    bucket=1_100_000_000,
    live=2_200_000_000,
    persistent=100_000,
)


PLAN_LENGTH = 6144  # The collectives of a pass through 48 layers of 128 experts that are gathered one by one.


def depth(output: Path) -> str:
    choice = ["--workloads", "deep", "deep-x10", "--contenders", "floor", "ddp", "ours2", "ours3"]
    args = run.parse_arguments([*choice, "--steps", "5", "--output", str(output)])
    *_, rows = run.measure(args)
    lines = []
    for name in args.contenders:
        small, large = rows["deep"][name], rows["deep-x10"][name]
        if not (report.is_sound(small) and report.is_sound(large)):
            sys.exit(f"{name}: {small.get('failed') or large.get('failed') or 'the losses differ'}")
        lines.append([name])
        for key, scale in (("ms", 1), ("setup_s", 1000)):
            lines[-1] += [f"{scale * small[key]:,.0f}", f"{scale * large[key]:,.0f}", f"{large[key] / small[key]:.1f}"]
    layers = WORKLOADS[args.device]["deep"].layers
    head = ["Contender"]
    for what in ("Step", "Set-up"):
        head += [f"{what} at {layers} layers, ms", f"At {10 * layers}, ms", "Ratio"]
    return f"## Ten times the layers\n\n{run.describe_machine(args, rows)}\n\n{report.table(head, lines)}"


def world_size(work: Workload, sizes: list[int], steps: int) -> str:
    with torch.device("meta"):
        parameters = sum(param.numel() for param in Model(work).parameters())
    columns = [_column(work, parameters, ranks, steps) for ranks in sizes]
    lines = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return (
        f"## One rank of many (simulated)\n\nOne step at stage 3 in bf16, with {parameters / 1e9:.2f}B parameters in "
        f"{work.layers} layers and {work.length} tokens, on meta tensors in torch's fake process group. Buckets hold "
        f"{work.bucket / 1e9:g}B elements, and at most {work.live / 1e9:g}B stay gathered. Nothing is computed or "
        "sent. Host time is this process's, with torch's shape inference in it, and without the votes between ranks, "
        "which take log2(ranks) rounds each. The arithmetic is in brackets: two gathers and one reduction of 2 bytes a "
        "parameter, and 16 bytes a parameter shared among the ranks.\n\n"
        + report.table(["Ranks", *(f"{ranks:,}" for ranks in sizes)], lines)
    )


def _column(work: Workload, parameters: int, ranks: int, steps: int) -> dict[str, str]:
    print(f"Simulating one rank of {ranks:,}", file=sys.stderr)
    counter, held = simulation.counts(work, ranks)
    setup, step = simulation.host_seconds(work, ranks, steps)
    remote = (ranks - 1) / ranks  # The part of a buffer that crosses the network.

    def gigabytes(found: float, expected: float) -> str:
        return f"{found / 1e9:,.2f} ({expected / 1e9:,.2f})"

    return {
        "All-gathers": str(counter.calls["all_gather"]),
        "Reduce-scatters": str(counter.calls["reduce_scatter"]),
        "All-reduces": str(counter.calls["all_reduce"]),
        "Received in gathers, GB": gigabytes(remote * counter.bytes["all_gather"], remote * 4 * parameters),
        "Sent in reductions, GB": gigabytes(remote * counter.bytes["reduce_scatter"], remote * 2 * parameters),
        "Memory between steps, GB": gigabytes(held, 16 * parameters / ranks),
        "Peak above that, GB": f"{(counter.peak - held) / 1e9:,.2f}",
        "Host time for zero.Init and initialize, s": f"{setup:.2f}",
        "Host time for a step, s": f"{step:.2f}",
    }


def overheads(work: Workload, sizes: list[int]) -> str:
    columns = [_overheads(work, ranks) for ranks in sizes]
    lines = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return (
        f"## Bookkeeping on one rank of many (simulated)\n\nThe manifest is that of {work.layers} layers with Adam at "
        f"stage 3, and the plan has {PLAN_LENGTH:,} collectives. Times are processor time, with no disk or network. "
        "Messages and merges are counted.\n\n" + report.table(["Ranks", *(f"{ranks:,}" for ranks in sizes)], lines)
    )


def _overheads(work: Workload, ranks: int) -> dict[str, str]:
    print(f"Keeping the books of {ranks:,} ranks", file=sys.stderr)
    save, load, size = bookkeeping.manifest(work, ranks)
    agreement, exchange, sent = bookkeeping.exchange(ranks)
    merges, alike, different = bookkeeping.closing(ranks, PLAN_LENGTH)
    return {
        "Manifest, MB": f"{size / 1e6:.2f}",
        "Manifest in a save, s": f"{save.seconds:.2f}",
        "Manifest in a load, s": f"{load.seconds:.2f}",
        "Peak memory for either, MB": f"{max(save.peak, load.peak) / 1e6:.0f}",
        "Messages in an agreement": str(agreement),
        "Messages in an exchange": str(exchange),
        "Sent in an exchange of one number, kB": f"{sent / 1e3:.1f}",
        "Merges to close a settled plan": str(merges),
        "Closing it when ranks behave alike, ms": f"{alike * 1e3:.2f}",
        "Closing it when all differ, ms": f"{different * 1e3:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", choices=["depth", "ranks", "bookkeeping"])
    add("--ranks", type=run.positive, nargs="+", default=[8, 64, 1024], help="to simulate; default: %(default)s")
    add("--layers", type=run.positive, default=LLAMA_70B.layers, help="to simulate; default: %(default)s")
    add("--steps", type=run.positive, default=3, help="simulated steps that are timed; default: %(default)s")
    add("--output", type=Path, default=run.ROOT / "output/bench", help="gets scaling.md")
    args = parser.parse_args()
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output {args.output}: {error.strerror}")
    logger.setLevel("WARNING")

    parts = ["# Scaling"]
    work = dataclasses.replace(LLAMA_70B, layers=args.layers)
    if args.only in (None, "depth"):
        parts.append(depth(args.output))
    if args.only in (None, "ranks"):
        parts.append(world_size(work, args.ranks, args.steps))
    if args.only in (None, "bookkeeping"):
        parts.append(overheads(work, args.ranks))
    text = "\n\n".join(parts) + "\n"
    (args.output / "scaling.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
