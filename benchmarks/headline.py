"""The tables that head the report: transformers' models under shipped configs and torch's AdamW, beside FSDP2."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import report
import virtual_clock
from measure import Job
from report import Row, Rows
from shipped import SIZES, Case
from workloads import Workload, scaled_down

_GRAPH_LAYERS = 3  # One block is the first, one is the last, and one is neither.

# Each row of the summary: its measure, the figure's key in a result, its label, and how the figure is obtained.
_SUMMARY = [
    ("host", "calls", "Python calls a step, above the floor", "counted"),
    ("host", "launches", "Launches a step, above the floor", "counted"),
    ("graphs", "graphs", "Graphs for a compiled block", "counted"),
    ("clock", "ms", f"Step on {virtual_clock.RANKS} H100s, ms", "modelled"),
    ("timed", "ms", "Step on this machine, ms", "timed"),
]
_SUMMARY_CONTENDERS = ("fsdp2", "ours3", "upstream3")


@dataclass(frozen=True)
class Measure:
    """What a counted or modelled measure runs unless it is told otherwise, and how its results are shown."""

    cases: tuple[str, ...]
    contenders: tuple[str, ...]
    upstream_cases: tuple[str, ...]  # Upstream is slow to watch, so by default it runs only these.
    ranks: int  # The number of processes.
    tabulate: Callable[[Rows], str]


def jobs_for(measure: str, cases: list[str] | None, contenders: list[str] | None) -> Iterator[tuple[str, Job]]:
    """Each case's name with each of its jobs. Cases share the job of a contender that cannot tell them apart."""
    defaults = MEASURES[measure]
    names = list(contenders or defaults.contenders)
    if measure == "host":  # Every count is shown as what it adds to the floor's.
        names = list(dict.fromkeys(["floor", *names]))
    for case in cases or defaults.cases:
        if measure == "graphs":  # torch.compile gives up on a block that transformers checkpoints, with any engine.
            case = case.replace("-ckpt", "")
        words = case.split("-")
        if measure == "graphs" and not Case.parse(case).layers:
            words.append(f"{_GRAPH_LAYERS}layers")
        without_sizes = [word for word in words if word not in SIZES]
        for contender in names:
            if contender.endswith(("-adam", "-torch")):  # These differ from the others only when they are timed.
                continue
            if contender.startswith("upstream") and not (cases or contenders or case in defaults.upstream_cases):
                continue
            workload = "-".join(words if contender.endswith("3") else without_sizes)
            yield case, Job(contender, workload, "cpu", defaults.ranks, threads=1, warmup=0, steps=0, measure=measure)


def check_losses(rows: Rows) -> None:
    """A contender that computes something else must not pass for a lean one."""
    for name, by_contender in rows.items():
        report.check_losses(scaled_down(Case.parse(name), 1), by_contender)


def _title(contender: str) -> str:
    name = contender.replace("ours", "Stage ").replace("upstream", "Upstream ").replace("-torch", ", `torch`")
    return {"floor": "Floor", "ddp": "DDP", "fsdp2": "FSDP2"}.get(name, name)


def _contenders(rows: Rows) -> list[str]:
    return list(dict.fromkeys(contender for by_contender in rows.values() for contender in by_contender))


def _cell(row: Row | None, show: Callable[[Row], str]) -> str:
    if row is None:
        return "not run"
    if "failed" in row:
        return "failed"
    if not report.is_sound(row):
        return f"{show(row)}, **loss differs**"
    return show(row)


def _figure(by_contender: dict[str, Row], contender: str, key: str) -> float | None:
    return by_contender.get(contender, {}).get(key)


def _beside_fsdp2(by_contender: dict[str, Row], contender: str, key: str, base: float = 0) -> str:
    """A figure less `base`, with its ratio to FSDP2's in brackets."""
    fsdp2 = _figure(by_contender, "fsdp2", key)

    def show(row: Row) -> str:
        value = row[key] - base
        # A mean such as 1.3 graphs must not be rounded to 1.
        text = f"{value:.3g}" if abs(value) < 10 else f"{value:,.0f}"
        if contender in ("floor", "fsdp2") or fsdp2 is None or fsdp2 == base:
            return text
        return f"{text} ({value / (fsdp2 - base):.2f})"

    return _cell(by_contender.get(contender), show)


def _section(title: str, about: str, head: list[str], lines: list[list[str]], rows: Rows) -> str:
    parts = [f"## {title}", about, report.table(head, lines)]
    failures = []
    for name, by_contender in rows.items():
        for contender, row in by_contender.items():
            if "failed" in row:
                failures.append(f"- {_title(contender)} failed on `{name}`: {row['failed']}")
    if failures:
        parts.append("\n".join(failures))
    return "\n\n".join(parts)


def summary_table(measured: dict[str, Rows], workloads: dict[str, Workload]) -> str:
    """Stage 3 beside its peers, on the first case of each measure. It is empty if there is no such row."""
    lines = []
    for measure, key, label, kind in _SUMMARY:
        if not measured.get(measure):
            continue
        name, by_contender = next(iter(measured[measure].items()))
        if "ours3-torch" in by_contender:  # A gain that comes from shared memory would not carry over to NCCL.
            by_contender = {**by_contender, "ours3": by_contender["ours3-torch"]}
            label = "Step on this machine over gloo, ms"
        base = _figure(by_contender, "floor", key) if measure == "host" else 0
        if base is None or "ours3" not in by_contender:
            continue
        case = workloads[name].case if measure == "timed" else Case.parse(name)
        assert case
        model = case.title()
        if measure == "timed":
            model += f" of width {workloads[name].width:,}"
        cells = [_beside_fsdp2(by_contender, contender, key, base) for contender in _SUMMARY_CONTENDERS]
        lines.append([label, kind, model, SIZES[case.sizes], *cells])
    if not lines:
        return ""
    about = "transformers' models, with torch's AdamW. The ratio to FSDP2 is in brackets, and lower is better."
    head = ["Measure", "Kind", "Model", "Sizes", *map(_title, _SUMMARY_CONTENDERS)]
    return _section("Headline", about, head, lines, {})


def host_table(rows: Rows) -> str:
    contenders = _contenders(rows)
    lines = []
    for key, label in (("calls", "Python calls"), ("launches", "Launches"), ("collectives", "Collectives")):
        for name, by_contender in rows.items():
            case = Case.parse(name)
            floor = _figure(by_contender, "floor", key)
            if floor is None:
                continue
            line = [label, case.title(), SIZES[case.sizes]]
            for contender in contenders:
                line.append(_beside_fsdp2(by_contender, contender, key, 0 if contender == "floor" else floor))
            lines.append(line)
    about = (
        "**Counted** in one step on one of two CPU ranks, which take the path that they take with NCCL. Each engine's "
        "figure is what it adds to the floor's, with its ratio to FSDP2's in brackets."
    )
    return _section("Host work (counted)", about, ["Count", "Model", "Sizes", *map(_title, contenders)], lines, rows)


def clock_table(rows: Rows) -> str:
    contenders = _contenders(rows)
    lines = []
    for name, by_contender in rows.items():
        case = Case.parse(name)
        cells = [_beside_fsdp2(by_contender, contender, "ms") for contender in contenders]
        lines.append([case.title(), SIZES[case.sizes], f"{case.tokens:,}", *cells])
    about = (
        f"**Modelled**, not timed: milliseconds a step on a virtual clock of {virtual_clock.RANKS} H100s, with the "
        "ratio to FSDP2 in brackets. FSDP2 shards as stage 3 does."
    )
    head = ["Model", "Sizes", "Tokens a rank", *map(_title, contenders)]
    return _section(f"Step time on {virtual_clock.RANKS} H100s (modelled)", about, head, lines, rows)


def graphs_table(rows: Rows) -> str:
    def show(row: Row) -> str:
        return f"{row['graphs']:.3g} ({row['compiled']})"

    contenders = _contenders(rows)
    lines = []
    for name, by_contender in rows.items():
        case = Case.parse(name)
        options = f'`backend="{case.compiler}", fullgraph={case.fullgraph}`'
        cells = [_cell(by_contender.get(contender), show) for contender in contenders]
        lines.append([case.title(), SIZES[case.sizes], options, *cells])
    about = (
        "**Counted** on one of two CPU ranks, with `compile()` called on each block: the graphs that one block's "
        "forward runs and, in brackets, the graphs that were compiled for the whole model."
    )
    head = ["Model", "Sizes", "Compiled with", *map(_title, contenders)]
    return _section("Graphs for a compiled block (counted)", about, head, lines, rows)


def timed_table(machine: str, rows: Rows, workloads: dict[str, Workload]) -> str:
    contenders = _contenders(rows)
    lines = []
    for name, by_contender in rows.items():
        work = workloads[name]
        assert work.case
        title = dataclasses.replace(work.case, layers=0).title()
        size = f"{work.layers} layers of width {work.width:,}, {'bf16' if work.bf16 else 'fp32'}"
        cells = [_beside_fsdp2(by_contender, contender, "ms") for contender in contenders]
        lines.append([title, size, f"{work.rows * work.length:,}", *cells])
    about = f'**Timed**: milliseconds a step with `"auto"` sizes, and the ratio to FSDP2 in brackets. {machine}'
    head = ["Model", "Cut down to", "Tokens a rank", *map(_title, contenders)]
    return _section("Step time on this machine (timed)", about, head, lines, rows)


MEASURES = {
    "host": Measure(
        cases=("llama", "llama-axolotl", "llama-unset", "llama-lora-ckpt", "moe"),
        contenders=("floor", "fsdp2", "ours3", "upstream3"),
        upstream_cases=("llama",),
        ranks=2,
        tabulate=host_table,
    ),
    "clock": Measure(
        cases=(
            "llama-ckpt",
            "llama-ckpt-axolotl",
            "llama-ckpt-unset",
            "llama-lora-ckpt",
            "moe-ckpt-4096tokens",
            "moe-ckpt-4096tokens-divided",
            "llama-ckpt-4096tokens-hybrid-4micro",
            "llama-lora-ckpt-4096tokens-hybrid",
        ),
        contenders=("floor", "fsdp2", "ours3", "upstream3", "ours2"),
        upstream_cases=("llama-ckpt", "llama-ckpt-axolotl", "llama-lora-ckpt"),
        ranks=1,
        tabulate=clock_table,
    ),
    "graphs": Measure(
        cases=("llama", "llama-fullgraph", "llama-fullgraph-inductor"),
        contenders=("fsdp2", "ours3", "upstream3"),
        upstream_cases=("llama",),
        ranks=2,
        tabulate=graphs_table,
    ),
}
