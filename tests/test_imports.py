"""Imports run one way. Annotations do not count, nor do the names that packages load on first use."""

import ast
import graphlib
import importlib.util
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# From the bottom up. A module is in the first layer that has a pattern for it, and imports nothing from a later one.
LAYERS = [
    "_absent _lazy _paths _version _utils* accelerator*",
    "_comm*",
    "ops* _config*",
    "_sharding*",
    "checkpoint checkpoint.* _parallel.expert* _monitor* _profiling* _activations*",
    "_parallel*",
    "_*",
    "*",
]


def imports_of(node, package, modules):
    if isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (name if (name := f"{base}.{each.name}") in modules else base for each in node.names)
    elif isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child, package, modules)


def layer_of(module):
    name = module.removeprefix("deepspeed.")
    if name == "deepspeed":  # It holds only lazy names.
        return 0
    return next(index for index, layer in enumerate(LAYERS) if any(fnmatch(name, each) for each in layer.split()))


def test_imports_run_one_way():
    paths = {path.relative_to(ROOT).with_suffix("").parts: path for path in (ROOT / "deepspeed").rglob("*.py")}
    names = {parts: ".".join(parts).removesuffix(".__init__") for parts in paths}
    modules = set(names.values())
    graph = {
        names[parts]: modules.intersection(imports_of(ast.parse(path.read_text()), ".".join(parts[:-1]), modules))
        for parts, path in paths.items()
    }
    assert "deepspeed._engine.engine" in graph["deepspeed._engine.initialize"]
    assert [(one, other) for one in graph for other in graph[one] if layer_of(other) > layer_of(one)] == []
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.
