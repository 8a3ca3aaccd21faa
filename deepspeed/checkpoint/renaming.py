"""Gives the weights that a checkpoint knows by their paths in the module tree the keys of the reader's state dict.

Upstream names masters, moments and frozen weights by path. A wrapper or a `state_dict` of the model's own gives the
same weights other keys, under which the model file has only a rounded copy or a placeholder.
"""

import dataclasses
from collections.abc import Mapping

from deepspeed.checkpoint.state import SavedOptimizer, SavedState


def under_keys(state: SavedState, keys_by_path: Mapping[str, list[str]]) -> SavedState:
    """keys_by_path: the keys of each of the reader's parameters. One that its state dict omits has none."""
    if not keys_by_path:
        return state
    parameters = dict(state.parameters)
    unlisted = dict(state.unlisted)
    aliases = dict(state.aliases)
    saved_keys = dict.fromkeys(state.keys)
    # A listed weight is concerned too if it is tied to a path that is no key.
    tied = [name for alias, name in aliases.items() if alias not in saved_keys]
    by_path = {_unwrapped(name): name for name in (*unlisted, *tied)}
    new_names = {}
    for path, keys in keys_by_path.items():
        name = by_path.pop(_unwrapped(path), None)
        if name is None or not (name in state.unlisted or name in keys):
            continue
        saved = unlisted.pop(name, None) or state.parameters[name]
        listed = [key for key in keys if key in saved_keys or key in state.placeholders]
        new_name = new_names[name] = (listed or keys or [path])[0]
        if not listed:
            unlisted[new_name] = saved
            continue
        dtype = state.parameters.get(new_name, saved).dtype
        for key in listed:
            parameters.pop(key, None)
            aliases.pop(key, None)
        parameters[new_name] = dataclasses.replace(saved, dtype=dtype)
        aliases |= dict.fromkeys(listed[1:], new_name)
        saved_keys |= dict.fromkeys(listed)

    def renamed(name: str) -> str:
        return new_names.get(name, name)

    def optimizer() -> SavedOptimizer | None:
        if (saved := state.optimizer()) is None:
            return None
        groups = [(list(map(renamed, names)), options) for names, options in saved.groups]
        entries = {renamed(name): entry for name, entry in saved.state.items()}
        return dataclasses.replace(saved, groups=groups, state=entries)

    return dataclasses.replace(
        state,
        keys=list(saved_keys),
        parameters=parameters,
        unlisted=unlisted,
        aliases=aliases,
        slices={renamed(name): each for name, each in state.slices.items()},
        optimizer=optimizer,
        copies=set,  # Each key now has the master itself.
    )


def _unwrapped(path: str) -> str:
    """Activation checkpointing may be switched on or off between a save and its load."""
    return path.replace("_checkpoint_wrapped_module.", "")
