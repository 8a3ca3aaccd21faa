"""The text of a profile."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from .units import duration_to_string, flops_to_string, macs_to_string, number_to_string, params_to_string


class Node(NamedTuple):
    """A module's figures, which include its children's."""

    name: str
    kind: str
    params: int
    flops: int
    seconds: float
    children: "list[Node]"


_MEASURES = {
    "params": (lambda node: node.params, params_to_string),
    "MACs": (lambda node: node.flops // 2, macs_to_string),
    "fwd latency": (lambda node: node.seconds, duration_to_string),
}


def _walk(node: Node, depth: int = 0) -> Iterator[tuple[int, Node]]:
    yield depth, node
    for child in node.children:
        yield from _walk(child, depth + 1)


def _speed(flops: float, seconds: float) -> str:
    return flops_to_string(flops / seconds if seconds else 0)


def _table(title: str, rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def totals(root: Node, step: int, engine: Any, recomputed: float) -> str:
    """Backward is taken to cost twice the forward, and what it recomputes."""
    rows = {
        "params per GPU": params_to_string(root.params),
        "fwd MACs per GPU": macs_to_string(root.flops // 2),
        "fwd flops per GPU": number_to_string(root.flops),
        "fwd latency": duration_to_string(root.seconds),
        "fwd FLOPS per GPU": _speed(root.flops, root.seconds),
    }
    if engine is not None:
        rows["world size"] = str(engine.world_size)
        rows["data parallel size"] = str(engine.dp_world_size)
        rows["model parallel size"] = str(engine.mp_world_size)
        rows["batch size per GPU"] = (
            f"{engine.train_micro_batch_size_per_gpu()} x {engine.gradient_accumulation_steps()}"
        )
        seconds = {phase: time / 1000 for phase, time in engine.get_wall_clock_timers().items()}
        if whole := sum(seconds.values()):
            rows["bwd latency"] = duration_to_string(seconds["bwd"])
            rows["bwd FLOPS per GPU"] = _speed((2 + recomputed) * root.flops, seconds["bwd"])
            rows["step latency"] = duration_to_string(seconds["step"])
            rows["iter latency"] = duration_to_string(whole)
            rows["FLOPS per GPU"] = _speed((3 + recomputed) * root.flops, whole)
            rows["samples/second"] = f"{engine.train_batch_size() / whole:.2f}"
    return _table(f"DeepSpeed Flops Profiler, step {step}", [[f"{name}:", value] for name, value in rows.items()])


def costliest(root: Node, deepest: int, count: int) -> str:
    levels = collections.defaultdict(list)
    for depth, node in _walk(root):
        if deepest < 0 or depth <= deepest:
            levels[depth].append(node)
    rows = [["depth", *_MEASURES]]
    for depth, nodes in levels.items():
        rows.append([str(depth)])
        for measure, in_words in _MEASURES.values():
            sums: collections.Counter[str] = collections.Counter()
            for node in nodes:
                sums[node.kind] += measure(node)
            rows[-1].append(", ".join(f"{kind} {in_words(total)}" for kind, total in sums.most_common(count)))
    return _table("The costliest classes", rows)


def modules(root: Node) -> str:
    rows = [["module", *_MEASURES, "fwd FLOPS"]]
    for depth, node in _walk(root):
        shares = [f"{words(of(node))} ({of(node) / (of(root) or 1):.1%})" for of, words in _MEASURES.values()]
        rows.append([f"{'  ' * depth}{node.name}: {node.kind}", *shares, _speed(node.flops, node.seconds)])
    return _table("Each module, with all below it", rows)
