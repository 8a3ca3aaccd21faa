"""Writes the public surface of the `deepspeed` that this Python finds, as JSON. It runs on upstream and on ours.

Public, unless a name starts with an underscore, are:

- every module;
- what a package exports from among the modules of `deepspeed`, and what a plain module defines;
- the members of those classes, and the instance attributes of the classes that `deepspeed` itself exports;
- the arguments of those functions and methods, and the values of the constants;
- the keys of the training and inference configs, the installed commands, and the flags of those in `COMMANDS`.

What is only reachable, such as an import or a method of torch's, is written too, with `public` false: it can stand for
a name that is public on the other side.
"""

import argparse
import ast
import enum
import functools
import importlib
import importlib.metadata
import inspect
import json
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

sys.path.append(str(Path(__file__).parent))  # Python's -I leaves it out.

from config_keys import UNKNOWN, config_keys, model_keys

PACKAGE = "deepspeed"
# What parses a command line: a module to run, or a function in it.
COMMANDS = {
    "deepspeed": "launcher.runner",
    "ds_report": "env_report:cli_main",
    "zero_to_fp32": "utils.zero_to_fp32",
    "ds_to_universal": "checkpoint.ds_to_universal",
    "add_config_arguments": ":add_config_arguments",
    "add_tuning_arguments": "runtime.lr_schedules:add_tuning_arguments",
}

Entry = dict[str, Any]


def spell(value: Any) -> str:
    """A value as one word, which is the same in every process and for 5e8 as for 500000000."""
    if isinstance(value, enum.Enum):
        return spell(value.value)
    if not isinstance(value, bool) and isinstance(value, (int, float)) and value % 1 == 0:
        return str(int(value))
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{spell(key)}:{spell(item)}" for key, item in value.items())) + "}"
    if isinstance(value, (set, frozenset)):
        return f"[{','.join(sorted(map(spell, value)))}]"
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(spell, value))}]"
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    text = str(value)
    return f"<{type(value).__name__}>" if " at 0x" in text else "".join(text.split()) or "''"


def _inside(module: Any) -> bool:
    return f"{module}.".startswith(f"{PACKAGE}.")


def list_modules(root: Path) -> list[str]:
    """From the files, since importing all of upstream needs many other packages."""
    found = set()
    for folder, _, files in os.walk(root, followlinks=True):
        for file in (file for file in files if file.endswith(".py")):
            parts = [PACKAGE, *Path(folder).relative_to(root).parts, file.removesuffix(".py")]
            found |= {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
    return sorted(name for name in found if "._" not in name)


@functools.cache
def _syntax(module: str) -> ast.Module:
    file = getattr(sys.modules.get(module), "__file__", None)
    return ast.parse(Path(file).read_bytes() if file else "")


def _assigned(node: ast.AST) -> Iterator[str]:
    """The global names that are assigned to below this node."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.For, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


@functools.cache
def _instance_attributes(cls: type) -> set[str]:
    # A class that pickles under another module's name is still defined where its methods are.
    modules = {cls.__module__, *(each.__module__ for each in vars(cls).values() if inspect.isfunction(each))}
    classes = (node for module in modules for node in ast.walk(_syntax(module)) if isinstance(node, ast.ClassDef))
    return {
        node.attr
        for definition in classes
        if definition.name == cls.__name__
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }


def _undecorated(name: str, function: Any, depth: int = 3) -> Any:
    """Upstream's decorators do not use functools.wraps, so the real arguments are those of a function in a closure."""
    if depth and inspect.isfunction(function) and function.__name__ != name and not function.__code__.co_argcount:
        for inner in inspect.getclosurevars(function).nonlocals.values():
            if inspect.isfunction(found := _undecorated(name, inner, depth - 1)) and found.__name__ == name:
                return found
    return function


def _arguments(function: Any, bound: bool) -> list[Entry] | None:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Written in C.
        return None
    if bound and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    stars: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*args", inspect.Parameter.VAR_KEYWORD: "**kwargs"}
    return [
        {
            "name": stars.get(each.kind, each.name),
            "position": index if each.kind <= each.POSITIONAL_OR_KEYWORD else None,
            "default": None if each.default is each.empty else spell(each.default),
        }
        for index, each in enumerate(parameters)
    ]


def _describe(name: str, value: Any, bound: bool = False) -> Entry:
    if isinstance(value, (staticmethod, classmethod)):
        value, bound = value.__func__, isinstance(value, classmethod)
    if isinstance(value, (property, functools.cached_property)):
        return {"kind": "property"}
    if callable(value) and not inspect.isclass(value):
        return {"kind": "function", "arguments": _arguments(_undecorated(name, value), bound)}
    if name.isupper() or isinstance(value, enum.Enum):
        return {"kind": "constant", "value": spell(value)}
    return {"kind": "attribute"}


def _members(cls: type, with_attributes: bool) -> dict[str, Entry]:
    members: dict[str, Entry] = {}
    for base in reversed(cls.__mro__):
        inside = _inside(base.__module__)
        origin = f"{base.__module__}.{base.__qualname__}"
        for name in {*inspect.get_annotations(base), *(_instance_attributes(base) if inside else ())} - set(members):
            members[name] = {"kind": "attribute", "public": inside and with_attributes, "origin": origin}
        for name, value in {**vars(base), **vars(base).get("_member_map_", {})}.items():
            if not name.startswith("_") or name in ("__init__", "__call__"):
                members[name] = _describe(name, value, bound=True) | {"public": inside, "origin": origin}
    return {name: entry for name, entry in members.items() if name[0] != "_" or name in ("__init__", "__call__")}


def _names(module: ModuleType, wanted: set[str]) -> Iterator[tuple[str, Entry]]:
    """`wanted` are tried too, since dir() does not show what a module's `__getattr__` gives."""
    assigned = set(_assigned(_syntax(module.__name__)))
    is_package = hasattr(module, "__path__")
    for name in sorted({*dir(module), *vars(module).get("__all__", ()), *wanted}):
        if name.startswith("_") or not hasattr(module, name):
            continue
        value = getattr(module, name)
        if inspect.ismodule(value):  # Public only as an alias, as `deepspeed.zero` is.
            alias = is_package and _inside(value.__name__) and value.__name__ != f"{module.__name__}.{name}"
            yield name, {"kind": "attribute", "public": alias}
            continue
        value = _undecorated(name, value)
        home = getattr(value, "__module__", None)
        defined = inspect.isclass(value) or inspect.isroutine(value)
        exported = is_package and (home is None or _inside(home))
        entry: Entry = {"public": exported or name in assigned or (defined and home == module.__name__)}
        if defined:
            entry["origin"] = f"{home}.{value.__name__}"
        if inspect.isclass(value):
            members = _members(value, with_attributes=module.__name__ == PACKAGE)
            yield name, entry | {"kind": "class", "depth": len(value.__mro__), "members": members}
        else:
            yield name, entry | _describe(name, value)


class _Parsing(BaseException):
    """Stops a command when it is about to read its command line."""


def _parser(module: str, function: str) -> argparse.ArgumentParser | None:
    def stop(parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        raise _Parsing(parser)

    as_script = functools.partial(runpy.run_module, sys.modules[module].__name__, run_name="__main__")
    if not (run := getattr(sys.modules[module], function, None) if function else as_script):
        return None
    if "parser" in inspect.signature(run).parameters:
        run(parser := argparse.ArgumentParser())
        return parser
    try:
        with mock.patch("argparse.ArgumentParser.parse_known_args", stop), mock.patch("sys.argv", [module, "--help"]):
            run()
    except _Parsing as stopped:
        return stopped.args[0]
    raise RuntimeError(f"{module} does not use argparse, so its flags are unknown; see COMMANDS in {__file__}")


def _flags() -> Iterator[tuple[str, str | None]]:
    for command, place in COMMANDS.items():
        path, _, function = place.partition(":")
        module = f"{PACKAGE}.{path}".rstrip(".")
        if module in sys.modules and (parser := _parser(module, function)):
            yield command, None
            for action in parser._actions:
                for index, flag in enumerate(sorted(action.option_strings, key=len, reverse=True) or [action.dest]):
                    yield f"{command}.{flag}", None if index else spell(action.default)
                    yield from ((f"{command}.{flag}.{spell(choice)}", None) for choice in action.choices or ())


def _commands() -> set[str]:
    names = set()
    for installed in importlib.metadata.distributions(name=PACKAGE):
        names |= set(installed.entry_points.select(group="console_scripts").names)
        names |= {file.name for file in installed.files or () if file.parts[0] == ".." and file.parent.name == "bin"}
    return names


def surface(other: Entry) -> Entry:
    """`other` may hold the `modules` and `names` of the other side. Modules that it lacks are listed, not opened."""
    package = importlib.import_module(PACKAGE)
    modules, broken = list_modules(Path(package.__path__[0])), {}
    names: dict[str, Entry] = {}
    public = [name.rpartition(".") for name, entry in other.get("names", {}).items() if entry["public"]]
    for module in sorted(set(modules).intersection(other.get("modules", modules))):
        wanted = {name for home, _, name in public if home == module}
        try:
            names |= {f"{module}.{name}": entry for name, entry in _names(importlib.import_module(module), wanted)}
        except Exception as error:
            broken[module] = repr(error)
    keys = {f"config.{key}": default for key, default in config_keys(package.DeepSpeedConfig).items()}
    keys |= model_keys(package.DeepSpeedInferenceConfig, "inference_config.")
    settings = {key: None if default is UNKNOWN else spell(default) for key, default in keys.items()}
    settings |= {f"flags.{flag}": default for flag, default in _flags()}
    settings |= {f"commands.{name}": None for name in _commands()}
    where = {"version": package.__version__, "folder": os.path.realpath(package.__path__[0])}
    return where | {"modules": modules, "broken": broken, "names": names, "settings": settings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--checkout", help="look for the package in this folder first")
    parser.add_argument("--other", type=Path, help="the other side's output, or just its modules")
    options = parser.parse_args()
    if options.checkout:
        sys.path.insert(0, options.checkout)
    other = json.loads(options.other.read_text()) if options.other else {}
    options.output.write_text(json.dumps(surface(other)))


if __name__ == "__main__":
    main()
