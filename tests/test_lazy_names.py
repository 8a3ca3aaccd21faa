"""Editors and type checkers see the same names as a program does in the packages that load them on first use."""

import ast
import importlib
import importlib.util
from pathlib import Path

import pytest

import deepspeed
from deepspeed._absent import ABSENT

PACKAGE = Path(deepspeed.__file__).parent
# Programs reach this package as `deepspeed.zero`, so that is where its names are declared.
DECLARED_IN = {"runtime/zero/__init__.py": "zero.py"}
# These have no source that a checker could read.
ABSENT_NAMES = {name for each in ABSENT for names in each.names.values() for name in names.split()}


def syntax(file):
    return ast.parse((PACKAGE / file).read_text(encoding="utf-8"))


def lazy_names_in(file):
    """Each name that the package loads on first use, with the module that it comes from."""
    if file == "ops/__init__.py":
        return dict.fromkeys(deepspeed.ops._PARTS, "deepspeed.ops")
    calls = [node for node in ast.walk(syntax(file)) if isinstance(node, ast.Call)]
    tables = [ast.literal_eval(call.args[1]) for call in calls if ast.unparse(call.func) == "lazy_names"]
    return {name: source for table in tables for source, names in table.items() for name in names.split()}


def declared_in(file):
    """Each name that the file re-exports under `if TYPE_CHECKING:`, with the module that it comes from."""
    declared = {}
    for block in syntax(file).body:
        if isinstance(block, ast.If) and ast.unparse(block.test) == "TYPE_CHECKING":
            for statement in block.body:
                declared |= {each.name: statement.module for each in statement.names if each.asname == each.name}
    return declared


INIT_FILES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("__init__.py"))
LAZY_FILES = [file for file in INIT_FILES if lazy_names_in(file) or declared_in(file)]


def test_the_lazy_packages_are_found():
    assert {"__init__.py", "runtime/zero/__init__.py", "utils/__init__.py"} <= set(LAZY_FILES)


@pytest.mark.parametrize("file", LAZY_FILES)
def test_the_declared_names_are_the_lazy_ones(file):
    package = importlib.import_module(".".join(["deepspeed", *Path(file).parent.parts]))
    declared = declared_in(DECLARED_IN.get(file, file))
    lazy = lazy_names_in(file)
    assert lazy.keys() - ABSENT_NAMES <= declared.keys()
    for name, source in declared.items():
        if source == package.__name__:  # A submodule needs no entry in the table.
            assert getattr(package, name) is importlib.import_module(f"{source}.{name}")
        else:
            assert source == importlib.util.resolve_name(lazy[name], package.__name__)
            assert hasattr(package, name)


@pytest.mark.parametrize("file", sorted(set(LAZY_FILES) - {"ops/__init__.py"}))
def test_a_star_import_has_the_lazy_names(file):
    package = ".".join(["deepspeed", *Path(file).parent.parts])
    public = {name for name in lazy_names_in(file) if not name.startswith("_")}
    assert public <= set(importlib.import_module(package).__all__)
    imported = {}
    exec(f"from {package} import *", imported)
    assert public <= imported.keys()


def test_the_package_says_that_it_has_types():
    assert (PACKAGE / "py.typed").is_file()
