"""Where an engine's states are, and how to move those of a plain torch optimizer."""

from collections.abc import Iterable
from typing import Any

import torch

from deepspeed._config.offload import OffloadStateTypeEnum
from deepspeed._sharding import sharding_of


def get_state_devices(model: Any, state: OffloadStateTypeEnum) -> set[torch.device]:
    """The devices on which an engine has one kind of state now.

    Args:
        model: The engine.
        state: The kind of state.
    """
    return model._sharding.devices_of(state)


def _move(optimizer: Any, device: Any, pin_memory: bool, non_blocking: bool, keys: Iterable[str] | None) -> None:
    if sharding_of(getattr(optimizer, "optimizer", optimizer)):
        raise ValueError("an engine holds this optimizer's state; call its offload_states() and reload_states()")
    pin_memory = pin_memory and torch.device(device).type == "cpu" and torch.cuda.is_available()
    for state in optimizer.state.values():
        for key in state.keys() & set(keys or state):
            value = state[key]
            # torch's optimizers choose the device of their step counters themselves.
            if torch.is_tensor(value) and key != "step":
                moved = torch.empty_like(value, device=device, pin_memory=pin_memory)
                state[key] = moved.copy_(value, non_blocking=non_blocking)


def offload_optimizer_states(optimizer: Any, device: Any, pin_memory: bool = False, non_blocking: bool = False) -> None:
    """Move the optimizer's state to `device`.

    Args:
        optimizer: A torch optimizer that no engine holds.
        device: Where the state goes.
        pin_memory: Use pinned host memory.
        non_blocking: Do not wait for the copies.
    """
    _move(optimizer, device, pin_memory, non_blocking, None)


def reload_optimizer_states(optimizer: Any, device: Any, non_blocking: bool = False) -> None:
    """Move the optimizer's state back to `device`.

    Args:
        optimizer: A torch optimizer that no engine holds.
        device: Where the state goes.
        non_blocking: Do not wait for the copies.
    """
    _move(optimizer, device, False, non_blocking, None)


def offload_adam_states(optimizer: Any, device: Any, pin_memory: bool = False, non_blocking: bool = False) -> None:
    """Move Adam's two moments to `device`.

    Args:
        optimizer: A torch optimizer that no engine holds.
        device: Where the state goes.
        pin_memory: Use pinned host memory.
        non_blocking: Do not wait for the copies.
    """
    _move(optimizer, device, pin_memory, non_blocking, ("exp_avg", "exp_avg_sq"))


def reload_adam_states(optimizer: Any, device: Any, non_blocking: bool = False) -> None:
    """Move Adam's two moments back to `device`.

    Args:
        optimizer: A torch optimizer that no engine holds.
        device: Where the state goes.
        non_blocking: Do not wait for the copies.
    """
    _move(optimizer, device, False, non_blocking, ("exp_avg", "exp_avg_sq"))
