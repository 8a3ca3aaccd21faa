"""Lists what upstream has in public and this package lacks or has otherwise, apart from the recorded differences.

surface.py says what is public, and differences.txt how a difference is spelt. What only this package has is no drift.
The exit status is 1 if a difference is not recorded, and 2 if the comparison could not be made.
"""

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surface import PACKAGE, list_modules

HERE = Path(__file__).resolve().parent
PARTS = ("[deliberate]", "[missing]")

Entry = dict[str, Any]
Differences = Iterator[tuple[str, str]]  # The word that the record must match, and an explanation.


class DriftError(Exception):
    """The comparison cannot be made."""


@dataclasses.dataclass(frozen=True)
class Recorded:
    pattern: str
    part: str
    line: int

    def covered(self, words: list[str]) -> set[str]:
        return set(filter(re.compile(re.escape(self.pattern).replace(r"\*", ".*")).fullmatch, words))


def read_record(path: Path) -> list[Recorded]:
    record, part, prefix, has_reason = [], "", "", False
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if line.startswith("#"):
            continue
        if not line.strip() or line in PARTS:
            part, prefix, has_reason = line.strip() or part, "", False
        elif not line[0].isspace():
            has_reason = True
        else:
            for word in line.split():
                if word.endswith(":"):
                    prefix = word.removesuffix(":")
                elif part and has_reason and prefix:
                    record.append(Recorded(f"{prefix}.{word}", part, number))
                else:
                    lack = "a part above it" if not part else "a reason" if not has_reason else "a 'prefix:' before it"
                    raise DriftError(f"{path}:{number}: {word} needs {lack}")
    return record


def _arguments(name: str, theirs: list[Entry], ours: list[Entry]) -> Differences:
    by_name = {argument["name"]: argument for argument in ours}
    for argument in theirs:
        word, own = f"{name}({argument['name'].lstrip('*')})", by_name.pop(argument["name"], None)
        if own is None:
            yield word, "no such argument here" + (", but for **kwargs" if any(map(_is_kwargs, ours)) else "")
            continue
        if argument["position"] not in (None, own["position"]):
            here = "keyword-only" if own["position"] is None else f"at position {own['position']}"
            yield f"{word}@{argument['position']}", f"{here} here"
        if argument["default"] not in (None, own["default"]):
            yield f"{word}={argument['default']}", f"{own['default'] or 'required'} here"
    places = {argument["position"] for argument in theirs if argument["default"] is None}
    for own in by_name.values():  # One that only has another name is reported above.
        if own["default"] is None and own["name"][0] != "*" and own["position"] not in places - {None}:
            yield f"{name}({own['name']})!", "required here, and unknown to upstream"


def _is_kwargs(argument: Entry) -> bool:
    return argument["name"] == "**kwargs"


def _entry(name: str, theirs: Entry, ours: Entry | None) -> Differences:
    if ours is None:
        yield name, f"no such {theirs['kind']} here"
    elif {theirs["kind"], ours["kind"]} in ({"function", "property"}, {"function", "attribute"}):
        yield f"{name}/{theirs['kind']}", f"{ours['kind']} here"
    elif theirs["kind"] == ours["kind"] == "constant" and theirs["value"] != ours["value"]:
        yield f"{name}={theirs['value']}", f"{ours['value']} here"
    elif theirs.get("arguments") is not None and ours.get("arguments") is not None:
        yield from _arguments(name.removesuffix(".__init__"), theirs["arguments"], ours["arguments"])


def _names(theirs: Entry, ours: Entry) -> Differences:
    """What differs within a function or class is reported once: for the base class, and under the shortest name."""
    seen = set()
    public = {name: entry for name, entry in theirs["names"].items() if entry["public"]}
    for name in sorted(public, key=lambda name: (public[name].get("depth", 0), name.count("."), name)):
        entry, own = public[name], ours["names"].get(name)
        if own is None:
            if name not in ours["modules"] and name.rpartition(".")[0] not in ours["broken"]:
                yield from _entry(name, entry, None)
            continue
        pairs = [(name, entry.get("origin", name), entry, own)]
        for member, inner in entry.get("members", {}).items() if "members" in own else ():
            if inner["public"]:
                pairs.append((f"{name}.{member}", f"{inner['origin']}.{member}", inner, own["members"].get(member)))
        for path, origin, *pair in pairs:
            for word, text in _entry(path, *pair):
                if (key := (origin, word.removeprefix(name), text)) not in seen:
                    seen.add(key)
                    yield word, text


def _topmost(theirs: Any, ours: Any) -> list[str]:
    """The dotted names that we lack, less those below another of them."""
    lacking = set(theirs) - set(ours)
    return [name for name in lacking if name.rpartition(".")[0] not in lacking]


def differences(theirs: Entry, ours: Entry) -> dict[str, str]:
    found = dict.fromkeys(_topmost(theirs["modules"], ours["modules"]), "no such module here")
    for side, surface in (("upstream", theirs), ("here", ours)):
        found |= {f"{name}/import": f"fails {side}: {error}" for name, error in surface["broken"].items()}
    found.update(_names(theirs, ours))
    found |= dict.fromkeys(_topmost(theirs["settings"], ours["settings"]), "unknown here")
    for key, default in theirs["settings"].items():
        if default is not None and (own := ours["settings"].get(key)) not in (None, default):
            found[f"{key}={default}"] = f"{own} here"
    return dict(sorted(found.items()))


def _surface(python: str, output: Path, *options: str | Path) -> Entry:
    """-I and a folder of its own keep this checkout off the path. The CPU gives the same surface on every machine."""
    command = [os.path.abspath(python), "-I", HERE / "surface.py", output, *options]
    environment = os.environ | {"DS_ACCELERATOR": "cpu"}
    done = subprocess.run(command, cwd=output.parent, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise DriftError(f"{python} could not describe its deepspeed:\n{done.stderr[-3000:]}")
    return json.loads(output.read_text())


def surfaces(python: str, checkout: Path) -> tuple[Entry, Entry]:
    if not (checkout / PACKAGE / "__init__.py").exists():
        raise DriftError(f"{checkout} has no {PACKAGE} package")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ours.json").write_text(json.dumps({"modules": list_modules(checkout / PACKAGE)}))
        theirs = _surface(python, Path(folder, "theirs.json"), "--other", "ours.json")
        ours = _surface(sys.executable, Path(folder, "ours.json"), "--other", "theirs.json", "--checkout", checkout)
    # The label after the "+" of our version gives away an installed copy of any release of ours.
    label = ours["version"].partition("+")[2].partition(".")[0]
    if theirs["folder"] == ours["folder"] or (label and f"+{label}" in theirs["version"]):
        raise DriftError(f"{python} imports this package, from {theirs['folder']}, and not upstream")
    return theirs, ours


def report(theirs: Entry, ours: Entry, record: list[Recorded]) -> int:
    """Print the findings, and return the number that are not recorded."""
    found = differences(theirs, ours)
    covered = {entry: entry.covered(list(found)) for entry in record}
    deliberate, missing = ({word for each in record if each.part == part for word in covered[each]} for part in PARTS)
    new = [word for word in found if word not in deliberate and word not in missing]
    print(f"Upstream {theirs['version']} in {theirs['folder']}, against {ours['version']}")
    for word in new:
        print(f"drift  {word}  {found[word]}")
    for entry in record:
        if not covered[entry]:
            print(f"stale  {entry.pattern}  on line {entry.line} of the record, matches nothing")
    print(f"{len(new)} not recorded, {len(missing)} recorded as missing, {len(deliberate - missing)} as deliberate")
    return len(new)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the Python of an environment that has upstream")
    parser.add_argument("--checkout", type=Path, default=HERE.parents[1], help="the folder that holds our package")
    parser.add_argument("--record", type=Path, default=HERE / "differences.txt", help="the known differences")
    options = parser.parse_args()
    try:
        record = read_record(options.record)
        return 1 if report(*surfaces(options.python, options.checkout.resolve()), record) else 0
    except (DriftError, OSError) as error:
        parser.exit(2, f"drift: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
