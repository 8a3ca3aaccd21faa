"""What is saved of an optimizer beside its `state` and groups: its inner optimizers, and the rest of its state dict.

An inner optimizer's state for a parameter is stored with the outer one's, under keys such as "optimizer::exp_avg". So
it is divided, joined and cut anew like any other. All else goes into the manifest's `extra`.
"""

from collections.abc import Container
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from deepspeed._sharding import family_of, state_tables
from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint.errors import CheckpointError, listed

_SEPARATOR = "::"
_INNER = "inner optimizers"  # The key in `extra` that describes them, by path.
_PARTS = "parts of a container"  # The one key of a dict that stands for a container, of which the rest is elsewhere.
_STANDARD = ("state", "param_groups")
_ELSEWHERE = object()


def joined_state(tables: dict[str, Any], master: torch.Tensor) -> dict[str, Any]:
    """What all optimizers of a family keep for one master."""
    return {
        joined_key(path, key): value for path, table in tables.items() for key, value in table.get(master, {}).items()
    }


def joined_key(path: str, key: str) -> str:
    return f"{path}{_SEPARATOR}{key}" if path else key


def split_key(joined: str, paths: Container[str]) -> tuple[str, str]:
    """The reverse of `joined_key`."""
    path, _, key = str(joined).partition(_SEPARATOR)
    return (path, key) if key and path in paths else ("", joined)


def loose_values(table: Any) -> dict[Any, Any]:
    """The entries of an optimizer's `state` that belong to no parameter."""
    return {key: value for key, value in table.items() if not torch.is_tensor(key)}


def extra_state(optimizer: Any, masters: Container[torch.Tensor]) -> dict[str, Any]:
    """The manifest's `extra`. It is empty for an ordinary optimizer."""
    tables = state_tables(optimizer)
    extra = _own_additions(optimizer, tables)
    inner = {}
    for path, member in family_of(optimizer).items():
        if not path:
            continue
        table = tables.get(path, {})
        options = [{key: group[key] for key in group if key != "params"} for group in _own_groups(member, optimizer)]
        inner[path] = {"type": type(member).__name__, "options": options, "values": loose_values(table)}
        if any(torch.is_tensor(key) and key not in masters and entry for key, entry in table.items()):
            warn_once(
                f"{type(optimizer).__name__}.{path} has state for tensors that the engine does not train, and that is "
                "not saved. Put it in client_state"
            )
    if inner:
        extra[_INNER] = inner
    return extra


def _own_groups(member: Any, outer: Any) -> list[dict[str, Any]]:
    """Most wrappers show the very groups of their inner optimizers, and those are saved already."""
    shown = set(map(id, outer.param_groups))
    return [group for group in member.param_groups if id(group) not in shown]


def _own_additions(optimizer: Any, tables: dict[str, Any]) -> dict[str, Any]:
    """What a class adds to its state dict, such as a counter. A tensor there may describe only this rank's ranges."""
    if getattr(type(optimizer), "state_dict", None) in (None, torch.optim.Optimizer.state_dict):
        return {}
    entries = [entry for table in tables.values() for key, entry in table.items() if torch.is_tensor(key)]
    saved = {id(each) for each in [*entries, *filter(torch.is_tensor, tree_leaves(entries))]}
    state_dict = optimizer.state_dict()
    pruned = {key: _pruned(value, saved) for key, value in state_dict.items() if key not in _STANDARD}
    extra = {key: value for key, value in pruned.items() if value is not _ELSEWHERE}
    lost = [key for key in extra if _has_arrays(extra[key])]
    if not any(entries) and _has_arrays(state_dict.get("state")):  # It comes from an optimizer that no path leads to.
        lost.append("state")
    if lost:
        warn_once(
            f"{type(optimizer).__name__} keeps tensors outside its `state`, and they are not saved: {listed(lost)}. "
            "Put them in client_state"
        )
    return {key: value for key, value in extra.items() if key not in lost}


def _has_arrays(value: Any) -> bool:
    return any(torch.is_tensor(leaf) and leaf.dim() for leaf in tree_leaves(value))


def _pruned(value: Any, saved: set[int]) -> Any:
    """A value of a state dict, without the objects whose ids are in `saved`."""
    if id(value) in saved:
        return _ELSEWHERE
    if not isinstance(value, dict | list | tuple):
        return value
    items = dict(value if isinstance(value, dict) else enumerate(value))
    parts = {key: _pruned(item, saved) for key, item in items.items()}
    if "state" in items and "param_groups" in items:
        parts["param_groups"] = _ELSEWHERE
    if all(parts[key] is items[key] for key in items):
        return value
    rest = {key: part for key, part in parts.items() if part is not _ELSEWHERE}
    return {_PARTS: rest} if rest else _ELSEWHERE


def _completed(saved: Any, live: Any) -> Any:
    """The reverse of `_pruned`, with what the live state dict has in the gaps."""
    if not isinstance(saved, dict) or _PARTS not in saved:
        return saved
    whole: Any = dict(live) if isinstance(live, dict) else list(live)
    for key, part in saved[_PARTS].items():
        whole[key] = _completed(part, whole.get(key) if isinstance(whole, dict) else whole[key])
    return whole


class ExtraLoad:
    """Making one checks that the saved inner optimizers are the live ones; `write` then changes them."""

    def __init__(self, optimizer: Any, extra: dict[str, Any], same_class: bool) -> None:
        self._optimizer = optimizer
        self._family = family_of(optimizer)
        self._inner = extra.get(_INNER, {})
        self._additions = {key: value for key, value in extra.items() if key != _INNER and same_class}
        name = type(optimizer).__name__
        for path, saved in self._inner.items():
            if type(self._family.get(path)).__name__ != saved["type"]:
                raise CheckpointError(
                    f"The saved optimizer had an inner {saved['type']} as `{path}`, and {name} has none there: "
                    "build it as it was, or pass load_optimizer_states=False"
                )
        if absent := [f"{name}.{path}" for path in state_tables(optimizer) if path and path not in self._inner]:
            warn_once(f"The checkpoint has no state for these inner optimizers, so they start afresh: {listed(absent)}")

    def write(self, local_options: Container[str]) -> None:
        """local_options: those that keep their live values."""
        if self._additions:
            self._load_additions()
        for path, saved in self._inner.items():
            member = self._family[path]
            if saved["values"]:
                member.state.update(saved["values"])
            for group, options in zip(_own_groups(member, self._optimizer), saved["options"], strict=False):
                group.update({key: value for key, value in options.items() if key not in local_options})

    def _load_additions(self) -> None:
        """Only the class's own loader knows where they go. It replaces states and groups, so those are put back."""
        members = self._family.values()
        kept = [{key: vars(member)[key] for key in _STANDARD if key in vars(member)} for member in members]
        try:
            self._optimizer.load_state_dict(_completed({_PARTS: self._additions}, self._optimizer.state_dict()))
        finally:
            for member, attributes in zip(members, kept, strict=True):
                vars(member).update(attributes)
