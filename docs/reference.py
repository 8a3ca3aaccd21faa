"""Finds the package's public functions and classes, for the site's API pages and for the test of their docstrings.

    python docs/reference.py    # lists what lacks a docstring

A name is public if a public module exports it or defines it. A module is public unless its path has a leading
underscore or it lies in one of `MIXED`.
"""

import ast
import collections
import functools
import importlib
import inspect
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from deepspeed._absent import ABSENT

ROOT = Path(__file__).resolve().parents[1]
# These hold their own workings beside the names for users. Those names are what the packages in them export, and what
# a release has offered.
MIXED = tuple(f"deepspeed.{name}." for name in ("accelerator", "checkpoint", "env_report", "launcher", "ops"))
PROPERTY = property | functools.cached_property
MOST_MEMBERS = 40  # A class with more gets a page of its own.
RELEASED = ROOT / "tests" / "released_surface.txt"


class Public(NamedTuple):
    """A function or class, and all paths under which it is public. The shortest with its own name comes first."""

    value: Any
    paths: list[str]


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("deepspeed", "op_builder")


def _exports(file: Path) -> Iterator[str]:
    """They are read from the source, since some modules replace themselves with a private one when imported."""
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            yield from (each.value for each in node.value.elts if isinstance(each, ast.Constant))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        else:  # An import of the form `name as name` is a re-export.
            yield from (
                each.name for each in ast.walk(node) if isinstance(each, ast.alias) and each.asname == each.name
            )


def _paths() -> Iterator[str]:
    for folder, _, names in os.walk(ROOT / "deepspeed", followlinks=True):
        for file in (Path(folder, name) for name in names if name.endswith(".py")):
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            is_package = file.name == "__init__.py"
            if "._" not in module and (is_package or not f"{module}.".startswith(MIXED)):
                yield from (f"{module}.{name}" for name in _exports(file))
    lines = [line.split() for line in RELEASED.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    modules = {name for name, kind, *_ in lines if kind == "module"}
    yield from (name for name, *_ in lines if name.rpartition(".")[0] in modules)


@functools.cache
def find_public() -> list[Public]:
    """Stand-ins for absent features are left out."""
    found: dict[Any, set[str]] = collections.defaultdict(set)
    absent = {name for each in ABSENT for names in each.names.values() for name in names.split()}
    for path in _paths():
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        is_definition = inspect.isclass(value) or inspect.isfunction(getattr(value, "__wrapped__", value))
        if is_definition and _is_ours(value) and name not in absent and name[0] != "_":
            found[value].add(path)
    return [Public(value, sorted(paths, key=functools.partial(_rank, value))) for value, paths in found.items()]


def _rank(value: Any, path: str) -> tuple[Any, ...]:
    return not path.endswith(f".{value.__name__}"), path.count("."), len(path), path


def find_members(cls: type) -> dict[str, type]:
    """Each public method and property that the class has from this package, with the class that defines it."""
    members = {}
    for base in reversed(cls.__mro__):
        for name, value in list(vars(base).items()):  # A look at a lazy pydantic model adds to it.
            is_public = name == "__call__" or not name.startswith("_")
            function = getattr(value, "__func__", value)
            is_method = inspect.isfunction(function) and name != "model_post_init"  # pydantic adds that one.
            if is_public and _is_ours(base) and (is_method or isinstance(value, PROPERTY)):
                members[name] = base
            else:
                members.pop(name, None)
    return members


def _docstring(cls: type, name: str) -> str:
    """An override may rely on the docstring of what it overrides, if that is in this package."""
    versions = [vars(base)[name] for base in cls.__mro__ if _is_ours(base) and name in vars(base)]
    return next((inspect.cleandoc(each.__doc__) for each in versions if each.__doc__), "")


def _argument_faults(function: Any, text: str, is_bound: bool) -> Iterator[str]:
    arguments = list(inspect.signature(function).parameters)[is_bound:]
    section = re.search(r"^Args:\n((?: +.*\n?)+)", text, flags=re.MULTILINE)
    entries = re.findall(r"^    (\S[^:]*):(?: |\n {8})\S", section[1] if section else "", flags=re.MULTILINE)
    described = [name.strip(" *") for entry in entries for name in entry.split(",")]
    if missing := [name for name in arguments if name not in described and name[0] != "_"]:
        yield f"`Args:` lacks {', '.join(missing)}"
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    if not takes_any and (extra := [name for name in described if name not in arguments]):
        yield f"`Args:` has {', '.join(extra)}, which it does not take"


def _checks(value: Any) -> Iterator[tuple[str, Any, str, bool]]:
    """For a definition and each of its members: a name, the function if any, the docstring, and whether it is bound."""
    if not inspect.isclass(value):
        yield value.__qualname__, value, inspect.cleandoc(value.__doc__ or ""), False
        return
    yield value.__qualname__, None, vars(value).get("__doc__") or "", False
    maker = next(base for base in value.__mro__ if "__init__" in vars(base))
    if _is_ours(maker):
        yield maker.__qualname__, maker.__init__, inspect.cleandoc(maker.__doc__ or ""), True
    for name, owner in find_members(value).items():
        member = vars(owner)[name]
        function = member if inspect.isfunction(member) else getattr(member, "__func__", None)
        yield f"{owner.__qualname__}.{name}", function, _docstring(owner, name), not isinstance(member, staticmethod)


def find_faults(definitions: Iterable[Any]) -> list[str]:
    """One line for each definition or member that has no docstring, or whose `Args:` differ from its arguments."""
    faults = set()
    for value in definitions:
        for name, function, text, is_bound in _checks(value):
            if not text.strip():
                faults.add(f"{name}: no docstring")
            elif function:
                faults |= {f"{name}: {fault}" for fault in _argument_faults(function, text, is_bound)}
    return sorted(faults)


def _own_members(cls: type) -> dict[str, type]:
    """Those that no public base class has. The page links to these bases for the others."""
    inherited = {ancestor for base in _public_bases(cls) for ancestor in base.value.__mro__}
    members = find_members(cls)
    names = sorted((name for name in members if members[name] not in inherited), key=lambda name: name.lower())
    return {name: members[name] for name in names}


def _public_bases(cls: type) -> list[Public]:
    return [each for base in cls.__mro__[1:] for each in find_public() if each.value is base]


def _entry(public: Public) -> str:
    path, *others = public.paths
    lines = [f".. auto{'class' if inspect.isclass(public.value) else 'function'}:: {path}", ""]
    if others:
        lines += [f"   Also at {', '.join(f'`{other}`' for other in others)}.", ""]
    if inspect.isclass(public.value):
        for base in _public_bases(public.value)[:1]:
            lines += [f"   It has the members of :class:`{base.paths[0]}` too.", ""]
        for name, owner in _own_members(public.value).items():
            is_property = isinstance(vars(owner)[name], PROPERTY)
            lines += [f"   .. auto{'property' if is_property else 'method'}:: {name}", ""]
    return "\n".join(lines)


def _page_of(public: Public) -> str:
    *module, name = public.paths[0].split(".")
    if inspect.isclass(public.value) and len(_own_members(public.value)) > MOST_MEMBERS:
        return name
    return ".".join(module[: 3 if module[1:3] in (["runtime", "zero"], ["runtime", "pipe"]) else 2])


def write_pages(folder: Path) -> None:
    """Replace the folder by one with a page of Sphinx's directives for each package."""
    pages: dict[str, list[str]] = collections.defaultdict(list)
    for public in sorted(find_public(), key=lambda each: each.paths[0].lower()):
        pages[_page_of(public)].append(_entry(public))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for title, entries in pages.items():
        (folder / f"{title}.rst").write_text("\n".join([title, "=" * len(title), "", *entries]), encoding="utf-8")


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(each.value for each in find_public())) or 0)
