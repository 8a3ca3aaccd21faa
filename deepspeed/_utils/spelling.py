"""Finds the known name that a misspelt one stands for, and words the suggestion."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any


def _likeness(typed: str, name: str) -> float:
    """A score from 0 to 1 that ignores case and punctuation."""
    typed, name = (re.sub(r"\W+", "_", text.lower()).strip("_") for text in (typed, name))
    ratio = difflib.SequenceMatcher(None, typed, name).ratio()
    # One wrong or swapped letter lowers the ratio of a short name such as bf16 too far, so those typos get a floor.
    one_wrong = len(typed) == len(name) > 3 and sum(a != b for a, b in zip(typed, name, strict=True)) == 1
    if one_wrong or sorted(typed) == sorted(name):
        return max(ratio, 0.85)
    return ratio


def closest(typed: Any, names: Iterable[str], cutoff: float = 0.82) -> list[str]:
    """The name that is most like `typed`, as a list of one, or an empty list if none reaches `cutoff`.

    The default cutoff finds typos, and rejects different words that merely look alike. A caller that already knows
    `typed` to be wrong can afford a lower one.
    """
    likeness, name = max(((_likeness(str(typed)[:100], name), name) for name in names), default=(0, ""))
    return [name] if likeness >= cutoff else []


def did_you_mean(guesses: Sequence[str], otherwise: str = "") -> str:
    """The clause that ends a message about an unknown name: the first guesses, or without any the advice given."""
    if guesses:
        return f"; did you mean {' or '.join(guesses[:3])}?"
    return f"; {otherwise}" if otherwise else ""
