"""What a check finds, and how that is printed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_NINJA_ECHO = re.compile(r"^FAILED: |^ninja: build stopped| -o (\d+\.o|library\.so)$")
_MOST_LINES = 10


class Problem(NamedTuple):
    """Something that is wrong, and what the user should do about it."""

    what: str
    remedy: str


Findings = Iterator[tuple[str, str] | Problem]  # A pair is a label and its value.


def print_section(title: str, findings: Iterable[tuple[str, str] | Problem]) -> list[Problem]:
    """Print the labels and values as they come, and return the problems."""
    print(title, flush=True)
    problems = []
    for found in findings:
        if isinstance(found, Problem):
            problems.append(found)
        else:
            print(f"  {found[0]:<21} {found[1]}", flush=True)
    return problems


def print_problems(problems: Sequence[Problem]) -> None:
    """Print each problem once, with its remedy."""
    print("Problems" if problems else "No problems found.", flush=True)
    for what, remedy in dict.fromkeys(problems):
        lines = [line for line in dict.fromkeys(what.splitlines()) if not _NINJA_ECHO.search(line)]
        print("  - " + "\n    ".join([*lines[:_MOST_LINES], f"Remedy: {remedy}"]), flush=True)
