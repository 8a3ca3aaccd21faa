"""Imports run one way. Those for annotations count too, but not the names that packages load on first use."""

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


def imports_of(node, package, modules, for_checkers=False):
    """Yields each imported module, and whether the import stands under `if TYPE_CHECKING:`."""
    if isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        for each in node.names:
            if for_checkers and each.asname == each.name:  # This declares a lazy name; see test_lazy_names.py.
                continue
            submodule = f"{base}.{each.name}"
            yield (submodule if submodule in modules else base), for_checkers
    elif isinstance(node, ast.Import):
        for each in node.names:
            yield each.name, for_checkers
    else:
        guards = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child, package, modules, for_checkers or (guards and child in node.body))


def layer_of(module):
    name = module.removeprefix("deepspeed.")
    if name == "deepspeed":  # It holds only lazy names.
        return 0
    return next(index for index, layer in enumerate(LAYERS) if any(fnmatch(name, each) for each in layer.split()))


def import_graph():
    paths = {path.relative_to(ROOT).with_suffix("").parts: path for path in (ROOT / "deepspeed").rglob("*.py")}
    names = {parts: ".".join(parts).removesuffix(".__init__") for parts in paths}
    modules = set(names.values())
    graph = {module: set() for module in modules}
    for parts, path in paths.items():
        for imported, _ in imports_of(ast.parse(path.read_text()), ".".join(parts[:-1]), modules):
            if imported in modules:
                graph[names[parts]].add(imported)
    return graph


def test_imports_run_one_way():
    graph = import_graph()
    assert "deepspeed._engine.engine" in graph["deepspeed._engine.initialize"]
    assert [(one, other) for one in graph for other in graph[one] if layer_of(other) > layer_of(one)] == []
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.


def test_the_rest_of_the_product_imports_only_the_facade_of_the_core():
    """The planner replays the core's packing, and upstream's paths name what they stand for."""
    users = {
        importer
        for importer, imported in import_graph().items()
        if fnmatch(importer, "deepspeed._*") or fnmatch(importer, "deepspeed.checkpoint*")
        if not fnmatch(importer, "deepspeed._sharding*")
        if any(fnmatch(each, "deepspeed._sharding.*") for each in imported)
    }
    assert users == {"deepspeed._planning.peak", "deepspeed._planning.replay"}


def test_an_import_for_an_annotation_is_counted():
    source = "if TYPE_CHECKING:\n    from .a import A\n    from .b import B as B\nelse:\n    import c"
    assert list(imports_of(ast.parse(source), "top", set())) == [("top.a", True), ("c", False)]
