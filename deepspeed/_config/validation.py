"""Checks the values of a training or an inference config, and words each problem for the config's author."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from deepspeed._utils.logging import warn_once
from deepspeed._utils.spelling import did_you_mean

from .base import Section, Status
from .spelling import meant

# Guessing what a key was meant to be takes milliseconds, and nobody reads thousands of guesses.
MOST_EXPLAINED = 50


def validate_into(config: Section, values: Mapping[str, Any], advice: str = "") -> list[str]:
    """Initialise `config` from `values`. Returns a message for each bad key, bad value or refused feature.

    `advice` ends the message about an unknown key that resembles no known one.
    """
    try:
        Section.__init__(config, **values)
    except ValidationError as error:
        findings = error.errors()
        problems = [_explain(type(config), finding, advice) for finding in findings[:MOST_EXPLAINED]]
        if len(findings) > MOST_EXPLAINED:
            problems.append(f"and {len(findings) - MOST_EXPLAINED:,} more bad keys or values")
        return problems
    for name, _, text in config.switched_on(Status.SPEEDUP):
        warn_once(f"{name} has no effect, and the plain path runs. This implementation does not have: {text}")
    return [
        f"{name} is {value!r:.80}, which asks for something unsupported: {text}"
        for name, value, text in config.switched_on(Status.REFUSED)
    ]


def unknown_key(root: type[Section], path: tuple[Any, ...], value: Any, advice: str = "") -> str:
    # The items of a list all have one type of section, so their indices do not matter to the guess.
    section = [part for part in path[:-1] if not isinstance(part, int)]
    guesses = meant(root, (*section, path[-1]), value)
    return f"{_dotted(path)} is not a key{did_you_mean(guesses, advice)}"


def _explain(root: type[Section], finding: Mapping[str, Any], advice: str) -> str:
    """Reword one of pydantic's findings in the terms of the config."""
    path = finding["loc"]
    given = finding["input"]
    if finding["type"] == "extra_forbidden":
        return unknown_key(root, path, given, advice)
    if finding["type"] == "value_error":
        text = str(finding["ctx"]["error"])
    elif finding["type"] == "model_type":
        text = f"must be a section, {{...}}, not {given!r:.80}"
    else:
        rule = re.sub(", (got|unable) .*", "", finding["msg"]).replace("Input should", "must")
        text = f"{rule}, not {given!r:.80}"
    return f"{_dotted(path)}: {text}" if path else text


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
