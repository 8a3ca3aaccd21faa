"""Turns results into checked rows, Markdown tables and a chart."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from workloads import Workload

Row = dict[str, Any]
Rows = dict[str, dict[str, Row]]  # By workload and contender.

# The project's aims: a workload, a contender, what it is divided by, the figure, and the largest ratio wanted.
TARGETS = [
    *(
        (workload, contender, "floor", "ms", most)
        for workload, most in (("wide", 1.5), ("lora", 1.5), ("deep", 2.0), ("batch", 1.2))
        for contender in ("ours3", "ours2")
    ),
    *(
        (workload, "ours3-torch", peer, "ms", 0.67)
        for workload in ("wide", "deep", "lora")
        for peer in ("upstream3", "fsdp2")
    ),
    *((workload, "ours0", "ddp", "ms", 1.05) for workload in ("wide", "deep", "lora", "batch")),
    ("large", "ours3", "16 bytes a parameter, shared", "peak_mib", 1.35),
    ("large", "ours3", "fsdp2", "peak_mib", 1.0),
    ("large", "ours2", "upstream2", "peak_mib", 0.85),
    *((workload, "ours2", "upstream2", "ms", 1.0) for workload in ("tensor", "sequence", "tiled-8", "experts")),
    ("pipeline", "ours1", "upstream1", "ms", 1.0),
    ("hierarchical", "ours3", "upstream3", "ms", 1.0),
    ("adam", "ours-adam", "floor", "ms", 1.1),
    ("generate", "ours3", "floor", "ms", 1.25),
]


def summarise(rounds: Sequence[Row]) -> Row:
    """The median over rounds, or a failure if there was one."""
    for result in rounds:
        if "failed" in result:
            return dict(result)
    keys = rounds[0].keys() & {"ms", "setup_s", "peak_mib", "bubble"}
    medians = {key: statistics.median(result[key] for result in rounds) for key in keys}
    return {**rounds[0], **medians, "each_ms": [ms for result in rounds for ms in result["each_ms"]]}


def check_losses(work: Workload, rows: dict[str, Row]) -> None:
    """Compare every step's loss with that of the plainest contender. The floor has a loss only when it generates."""
    rows = {name: row for name, row in rows.items() if "losses" in row and (name != "floor" or work.task == "generate")}
    if len(rows) < 2:
        return
    reference = next(name for name in ("floor", "ddp", "fsdp2", *rows) if name in rows)
    expected = rows[reference]["losses"]
    rounding, drift = (5e-3, 0.05) if work.bf16 else (1e-4, 1e-3)
    allowed = rounding + drift * (max(expected) - min(expected))
    for row in rows.values():
        gaps = [abs(got - wanted) for got, wanted in zip(row["losses"], expected, strict=True)]
        gap = max(gaps) if all(map(math.isfinite, gaps)) else math.inf
        row.update(reference=reference, loss_gap=gap, loss_equal=gap <= allowed)


def is_sound(row: Row) -> bool:
    return "failed" not in row and row.get("loss_equal", True)


def table(head: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    rows = [head, ["---"] * len(head), *lines]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "/") for cell in row) + " |" for row in rows)


def markdown(machine: str, rows: Rows, workloads: dict[str, Workload], ranks: int) -> str:
    parts = [machine]
    head = ["Contender", "Step, ms", "Over the floor", "Peak, MiB", "Set-up, s", "Last loss", "Largest gap in loss"]
    for name, by_contender in rows.items():
        lines = [_line(contender, by_contender) for contender in by_contender]
        parts += [f"## {name} (timed)", _describe(workloads[name], by_contender), table(head, lines)]
    if targets := [*_targets(rows, ranks), *_bubbles(rows, workloads, ranks)]:
        parts += ["## Targets (timed)", table(["Workload", "Measure", "Ratio", "At most", "Met"], targets)]
    return "\n\n".join(parts)


def _describe(work: Workload, rows: dict[str, Row]) -> str:
    facts = [f"{row['parameters'] / 1e6:,.1f}M parameters" for row in rows.values() if "parameters" in row][:1]
    if work.task != "adam":
        facts += [f"{work.layers} layers of width {work.width}", f"{work.rows} x {work.length} tokens a rank"]
    return f"{work.about[0].upper()}{work.about[1:]}: {', '.join([*facts, 'bf16' if work.bf16 else 'fp32'])}."


def _line(name: str, rows: dict[str, Row]) -> list[str]:
    row, floor = rows[name], rows.get("floor", {}).get("ms")
    if "failed" in row:
        return [name, "failed", "", "", "", "", row["failed"]]
    if "reference" not in row:
        verdict = "" if name == "floor" else "nothing to compare with"
    elif row["reference"] == name:
        verdict = "the reference"
    else:
        verdict = f"{row['loss_gap']:.1e}" + ("" if row["loss_equal"] else " **differs**")
    ratio, loss = f"{row['ms'] / floor:.2f}" if floor else "", f"{row['losses'][-1]:.4f}" if verdict else ""
    return [name, f"{row['ms']:.1f}", ratio, f"{row['peak_mib']:,.0f}", f"{row['setup_s']:.2f}", loss, verdict]


def _targets(rows: Rows, ranks: int) -> Iterator[list[Any]]:
    """Only those whose two sides ran, with equal losses."""
    for workload, contender, base, figure, most in TARGETS:
        sound = {name: row for name, row in rows.get(workload, {}).items() if is_sound(row)}
        if contender not in sound:
            continue
        sound["16 bytes a parameter, shared"] = {"peak_mib": 16 * sound[contender]["parameters"] / ranks / 2**20}
        if base in sound:
            ratio = sound[contender][figure] / sound[base][figure]
            measure = f"{'time' if figure == 'ms' else 'peak memory'} of {contender} over {base}"
            yield [workload, measure, f"{ratio:.2f}", most, "yes" if ratio <= most else "**no**"]


def _bubbles(rows: Rows, workloads: dict[str, Workload], ranks: int) -> Iterator[list[Any]]:
    """The aim is within 10 points of the schedule's own."""
    for workload, by_contender in rows.items():
        most = (ranks - 1) / (workloads[workload].rows + ranks - 1) + 0.1
        for contender, row in by_contender.items():
            if is_sound(row) and (bubble := row.get("bubble")) is not None:
                met = "yes" if bubble <= most else "**no**"
                yield [workload, f"idle share of {contender}", f"{bubble:.3f}", f"{most:.3f}", met]


def chart(machine: str, rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(by_contender) + 2 for by_contender in rows.values()]
    figure = Figure(figsize=(10, 0.8 + 0.24 * sum(heights)), layout="constrained")
    figure.suptitle(machine, fontsize=9, wrap=True)
    grid = figure.subplots(len(rows), 2, squeeze=False, sharey="row", height_ratios=heights)
    for pair, (workload, by_contender) in zip(grid, rows.items(), strict=True):
        colours = [{"ours": "tab:blue", "upst": "tab:orange"}.get(name[:4], "darkgray") for name in by_contender]
        notes = ["failed" if "failed" in r else "" if is_sound(r) else " (loss differs)" for r in by_contender.values()]
        for axes, key, title in zip(pair, ("ms", "peak_mib"), ("step, ms", "peak memory of a rank, MiB"), strict=True):
            values = [row.get(key, 0) for row in by_contender.values()]
            labels = [(f"{value:,.0f}" if value else "") + note for value, note in zip(values, notes, strict=True)]
            axes.bar_label(axes.barh(list(by_contender), values, color=colours), labels, padding=3, fontsize=8)
            axes.set_title(f"{workload}: {title}", fontsize=10, loc="left")
            axes.set_xticks([])
            axes.margins(x=0.12)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        pair[0].invert_yaxis()
    figure.savefig(path, dpi=110)
