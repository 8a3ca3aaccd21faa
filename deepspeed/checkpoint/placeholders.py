"""Lets a module's own loader take a state dict whose parameters are empty, as in upstream's files of stage 3."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def accepting_placeholders(root: torch.nn.Module) -> Iterator[None]:
    """Inside the block, `load_state_dict` leaves a parameter as it is if its entry is an empty tensor."""
    with contextlib.ExitStack() as hooks:
        for module in root.modules():
            if module._parameters:
                handle = hooks.enter_context(module.register_load_state_dict_pre_hook(_offer_own))
                # The hooks of a sharded or split module check shapes, so this one has to run before them.
                table: Any = module._load_state_dict_pre_hooks
                table.move_to_end(handle.id, last=False)
        yield


def _offer_own(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in module._parameters.items():
        entry = state.get(prefix + name)
        if param is not None and isinstance(entry, torch.Tensor) and entry.shape == (0,):
            state[prefix + name] = param
