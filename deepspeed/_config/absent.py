"""Sections of features that this package does not have. Clients send them switched off, and then they load."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from deepspeed._utils.spelling import closest, did_you_mean

from .base import is_auto, lower


def _check_switch_spelling(block: Any) -> None:
    """A misspelt `enabled` would let a config ask for the feature without being refused."""
    if not isinstance(block, Mapping):
        return
    for key, value in block.items():
        if key != "enabled" and (guesses := closest(key, ["enabled"])):
            raise ValueError(f"{key} is not a key{did_you_mean(guesses)}")
        _check_switch_spelling(value)


def _block(value: Any) -> Any:
    if value is not None and not isinstance(value, (Mapping, bool)):
        raise ValueError(f"must be a section, {{...}}, not {value!r:.80}")
    _check_switch_spelling(value)
    return value


# A section of which only the switch matters, so that its other keys are not listed.
Block = Annotated[Any, BeforeValidator(_block)]


def is_enabled(block: Any) -> bool:
    """Whether a block's `enabled` is true. A block without that key is on if any block inside it is."""
    if not isinstance(block, Mapping):
        return block is True
    if "enabled" in block:
        switch = lower(block["enabled"])
        return bool(switch) and not is_auto(switch) and switch not in ("false", "no", "off", "0")
    return any(is_enabled(inner) for inner in block.values() if isinstance(inner, Mapping))
