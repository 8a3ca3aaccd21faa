"""Guesses which key of the config an unknown key was meant to be."""

from collections.abc import Mapping
from typing import Any

from deepspeed._utils.spelling import closest

from .base import EverydaySection, Section, Status, key_of


def _distinctive_names(section: type[Section]) -> set[str]:
    """The keys of a section that, when found elsewhere, suggest that they were meant for this section."""
    if issubclass(section, EverydaySection):
        return section.spellings().keys() & {"enabled", "stages"}
    # Idle keys have everyday names (group, mode, debug) that say nothing of where they were meant to go.
    fields = section.model_fields
    return {each for each, name in section.spellings().items() if key_of(fields[name]).status is not Status.IDLE}


def meant(root: type[Section], path: tuple[Any, ...], value: Any) -> list[str]:
    """Dotted names of the keys that the unknown key at `path` probably stands for; none if it resembles nothing."""
    sections = dict(root.sections())
    where = path[:-1]
    typed = path[-1]
    distinctive = {place: _distinctive_names(section) for place, section in sections.items()}

    def homes(name: str) -> list[str]:
        """The keys of that name. Those below the section in which it was written are preferred."""
        found = [(*place, name) for place, names in distinctive.items() if name in names]
        below = [each for each in found if each[: len(where)] == where]
        return [".".join(each) for each in below or found]

    if misplaced := homes(typed):
        return misplaced
    siblings = sections[where].spellings()
    if not where and isinstance(value, str) and (str(typed).rpartition("_")[0],) in sections:
        return []  # This is a client's own setting, such as checkpoint_dir.
    # Clients keep their own keys at the top level, so a guess there needs a closer match.
    if names := closest(typed, siblings, 0.7 if where else 0.82):
        return [".".join((*where, name)) for name in names]
    if "params" in siblings:
        return [".".join((*where, "params", str(typed)))]
    if isinstance(value, Mapping) and value:  # A section under another name is recognised by its contents.
        fitting = [place for place, names in distinctive.items() if place and names.issuperset(value)]
        if len(fitting) == 1:
            return [".".join(fitting[0])]
    return [home for name in closest(typed, set().union(*distinctive.values()), 0.88) for home in homes(name)]
