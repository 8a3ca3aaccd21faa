"""Finds the optimizers inside an optimizer, such as the one under Lookahead or the links of a chain.

An inner optimizer is named by its *path*, the attributes and positions that lead to it: "optimizers.0".
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from deepspeed.ops.whole import WholeTensorOptimizer


def is_optimizer(value: object) -> bool:
    """Many wrappers do not derive from torch's class."""
    return not isinstance(value, type | nn.Module) and hasattr(value, "param_groups") and hasattr(value, "step")


def family_of(optimizer: Any) -> dict[str, Any]:
    """The optimizer itself, whose path is empty, and all those inside it."""
    family: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(path: str, value: Any) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if is_optimizer(value):
            family[path] = value
        for name, part in _parts(value):
            visit(f"{path}.{name}" if path else name, part)

    visit("", optimizer)
    return family


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        yield from ((str(index), item) for index, item in enumerate(value))
    elif isinstance(value, dict):
        yield from ((str(key), item) for key, item in value.items() if isinstance(key, str | int))
    elif is_optimizer(value):
        for name, item in getattr(value, "__dict__", {}).items():
            # This package's Muon lends its own groups and state to its auxiliary optimizer.
            is_lent = name == "aux_optimizer" and isinstance(value, WholeTensorOptimizer)
            if not is_lent and name not in ("state", "param_groups"):
                yield name, item


def state_tables(optimizer: Any) -> dict[str, Any]:
    """Each distinct `state` in the family, under the path of the outermost optimizer that has it."""
    tables: dict[str, Any] = {}
    for path, member in family_of(optimizer).items():
        table = getattr(member, "state", None)
        if table is not None and all(table is not other for other in tables.values()):
            tables[path] = table
    return tables
