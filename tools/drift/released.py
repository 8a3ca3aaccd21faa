"""Keeps the list of the import paths, names and signatures that our releases have offered.

A release offers what its documents name, and what it has under one of upstream's names. `add` appends a release's
offer to the list and never changes a line. `check` prints the lines that a checkout no longer honours.
"""

import argparse
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import compare
import surface

ROOT = Path(__file__).resolve().parents[2]
LIST = ROOT / "tests" / "released_surface.txt"
# Paths that are attributes in upstream and modules here, with upstream's module behind each.
ALIASES = {
    "deepspeed.zero": "deepspeed.runtime.zero",
    "deepspeed.checkpointing": "deepspeed.runtime.activation_checkpointing.checkpointing",
}

Entry = dict[str, Any]


def spell_line(name: str, entry: Entry) -> str:
    """A name and its kind. The kind of a function is its signature, with a lone `*` before keyword-only arguments."""
    if entry["kind"] != "function":
        return f"{name} {'class' if entry['kind'] == 'class' else 'value'}"
    if entry["arguments"] is None or not entry.get("origin", "deepspeed").startswith(("deepspeed", "op_builder")):
        return f"{name} callable"  # Its signature is torch's or Python's, and changes with their versions.
    words: list[str] = []
    for argument in entry["arguments"]:
        if argument["position"] is None and argument["name"][0] != "*" and "*" not in words:
            words.append("*")
        words.append(argument["name"] if argument["default"] is None else f"{argument['name']}={argument['default']}")
    return f"{name} ({' '.join(words)})"


def _parse_signature(text: str) -> list[Entry]:
    arguments = []
    positional = True
    for index, word in enumerate(text[1:-1].split()):
        name, _, default = word.partition("=")
        positional = positional and not name.startswith("*")
        if name != "*":
            arguments.append({"name": name, "position": index if positional else None, "default": default or None})
    return arguments


def _walk(dotted: str) -> Any:
    """Follow attributes from the top package, as a program does after a bare `import deepspeed`."""
    value = importlib.import_module("deepspeed")
    for part in dotted.split(".")[1:]:
        value = getattr(value, part)
    return value


def describe(dotted: str) -> Entry:
    """What a name is in the imported package. It raises AttributeError if there is no such name."""
    owner_name, _, name = dotted.rpartition(".")
    owner = _walk(owner_name)
    if inspect.isclass(owner):
        members = surface._members(owner, with_attributes=True)
        if name in members:
            return members[name]
        return surface._describe(name, inspect.getattr_static(owner, name), bound=True)
    value = getattr(owner, name)
    if inspect.isclass(value):
        return {"kind": "class"}
    return surface._describe(name, value) | {"origin": getattr(value, "__module__", None) or ""}


def faults(name: str, kind: str) -> Iterator[str]:
    """The ways in which the imported package falls short of one line of the list."""
    if kind == "module":
        if _walk(name) is not importlib.import_module(name):
            yield "the attribute is not the module"
        return
    entry = describe(name)
    if kind == "class" and entry["kind"] != "class":
        yield "it is no longer a class"
    elif kind == "value" and entry["kind"] == "function":
        yield "it has become a function"
    elif kind not in ("class", "value") and entry["kind"] not in ("function", "class"):
        yield "it can no longer be called"
    elif kind.startswith("(") and entry.get("arguments") is not None:
        for word, explanation in compare._arguments("", _parse_signature(kind), entry["arguments"]):
            yield f"{word}: {explanation}"


def check(lines: list[str]) -> Iterator[str]:
    # The longest chains go first, while no other import has yet made their attributes.
    for line in sorted(lines, key=lambda line: -line.split()[0].count(".")):
        name, _, kind = line.partition(" ")
        try:
            yield from (f"{line}: {fault}" for fault in faults(name, kind))
        except (AttributeError, ImportError) as error:
            yield f"{line}: {error}"


def offer(checkout: Path, upstream: Entry) -> Iterator[str]:
    """The lines for the imported package, whose documents are in `checkout`."""
    pages = [page for page in (checkout / "docs").glob("*.md") if page.name != "architecture.md"]
    text = "\n".join(page.read_text(encoding="utf-8") for page in [checkout / "README.md", *pages])
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, flags=re.DOTALL))
    documented = set(re.findall(r"\w+", code))
    classes_seen = set()
    for path in sorted(surface.list_modules(checkout / "deepspeed"), key=lambda path: (path.count("."), path)):
        their_path = ALIASES.get(path, path)
        if their_path not in upstream["modules"] and not re.search(rf"{re.escape(path)}\b", code):
            continue
        yield f"{path} module"
        module = importlib.import_module(path)
        wanted = {name.rpartition(".")[2] for name in upstream["names"] if name.rpartition(".")[0] == their_path}
        exported = vars(module).get("__all__", ())
        for name, entry in surface._names(module, wanted):
            theirs = upstream["names"].get(f"{their_path}.{name}")
            own = entry["public"] or name in exported
            offered = (own or theirs["public"]) if theirs else (own and name in documented)
            if not offered or inspect.ismodule(getattr(module, name)):
                continue
            yield spell_line(f"{path}.{name}", entry)
            if entry["kind"] == "class" and entry["origin"] not in classes_seen:
                classes_seen.add(entry["origin"])
                known = documented | set((theirs or {}).get("members", ()))
                yield from _member_lines(f"{path}.{name}", entry["members"], known)


def _member_lines(name: str, members: dict[str, Entry], known: set[str]) -> Iterator[str]:
    for member, entry in members.items():
        is_engine_method = name.endswith("Engine") and entry["kind"] == "function"
        if entry["origin"].startswith("deepspeed") and (member in known or is_engine_method):
            yield spell_line(f"{name}.{member}", entry)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["add", "check"])
    parser.add_argument("--checkout", type=Path, default=ROOT, help="the folder that holds the package")
    parser.add_argument("--peer", default=str(ROOT / ".venv-peer/bin/python"), help="a Python that has upstream")
    parser.add_argument("--list", type=Path, default=LIST)
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    checkout = options.checkout.resolve()
    sys.path.insert(0, str(checkout))
    content = options.list.read_text(encoding="utf-8").splitlines()
    header = [line for line in content if line.startswith("#")]
    lines = [line for line in content if line and not line.startswith("#")]
    if options.action == "check":
        found = list(check(lines))
        print("\n".join(found))
        return 1 if found else 0
    upstream, _ = compare.surfaces(options.peer, checkout)
    merged = sorted({*lines, *offer(checkout, upstream)})
    options.list.write_text("\n".join([*header, *merged, ""]), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
