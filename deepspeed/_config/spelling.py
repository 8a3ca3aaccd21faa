"""Guesses what an unknown name was meant to be."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .base import EverydaySection, Section, Status, key_of


def _likeness(typed: str, name: str) -> float:
    typed, name = (re.sub(r"\W+", "_", text.lower()).strip("_") for text in (typed, name))
    ratio = difflib.SequenceMatcher(None, typed, name).ratio()
    # One slip costs a short name such as bf16 much of its ratio.
    one_wrong = len(typed) == len(name) > 3 and sum(a != b for a, b in zip(typed, name, strict=True)) == 1
    return max(ratio, 0.85) if one_wrong or sorted(typed) == sorted(name) else ratio


def closest(typed: Any, names: Iterable[str], cutoff: float = 0.82) -> str | None:
    """The name that `typed` is a slip for. At the default cutoff, another word of like spelling is no slip."""
    likeness, name = max(((_likeness(str(typed)[:100], name), name) for name in names), default=(0, ""))
    return name if likeness >= cutoff else None


def _live_names(section: type[Section]) -> set[str]:
    if issubclass(section, EverydaySection):
        return section.spellings().keys() & {"enabled", "stages"}
    # Idle keys have everyday names (group, mode, debug) that say nothing of where they were meant to go.
    fields = section.model_fields
    return {each for each, name in section.spellings().items() if key_of(fields[name]).status is not Status.IDLE}


def meant(root: type[Section], path: tuple[Any, ...], value: Any) -> list[str]:
    """Dotted names of the keys that the unknown key at `path` probably stands for; none if it resembles nothing."""
    sections, where, typed = dict(root.sections()), path[:-1], path[-1]
    live = {place: _live_names(section) for place, section in sections.items()}

    def homes(name: str | None) -> list[str]:
        found = [(*place, name) for place, names in live.items() if name in names]
        below = [each for each in found if each[: len(where)] == where]
        return [".".join(each) for each in below or found]

    if misplaced := homes(typed):
        return misplaced
    siblings = sections[where].spellings()
    if not where and isinstance(value, str) and (str(typed).rpartition("_")[0],) in sections:
        return []  # A client's own setting, such as checkpoint_dir.
    if name := closest(typed, siblings, 0.7 if where else 0.82):
        return [".".join((*where, name))]
    if "params" in siblings:
        return [".".join((*where, "params", str(typed)))]
    if isinstance(value, Mapping) and value:  # A section under another name is known by its contents.
        fitting = [place for place, names in live.items() if place and names.issuperset(value)]
        if len(fitting) == 1:
            return [".".join(fitting[0])]
    return homes(closest(typed, set().union(*live.values()), 0.88))
