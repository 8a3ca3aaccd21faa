"""Fits a saved optimizer to a live one, which may own other ranges, have other groups or be of another class."""

import re
from typing import Any

import torch

from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.inventory import LiveParameter
from deepspeed.checkpoint.snapshot import owners_of_masters
from deepspeed.checkpoint.state import SavedOptimizer, SavedParameterState
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.utils.logging import warn_once

# These choose an implementation, and the saved choice may not exist on this device.
_LOCAL_OPTIONS = frozenset({"params", "param_names", "fused", "foreach", "capturable", "differentiable"})
# The state without which each family cannot go on from a step count.
_NEEDED = {
    r"(Fused|DeepSpeedCPU|N|R)?AdamW?": {"exp_avg", "exp_avg_sq"},
    r"(Fused|DeepSpeedCPU)?Lion": {"exp_avg"},
    r"(DeepSpeedCPU)?Adagrad": {"sum"},
    r"SGD": {"momentum_buffer"},
    r"RMSprop": {"square_avg"},
}


class OptimizerLoad:
    """Making one checks and verifies everything; `write` then changes the optimizer, in place.

    Its `load_state_dict` would not do: that replaces the group dicts, which schedulers and clients hold on to.
    """

    def __init__(self, updater: Any, saved: SavedOptimizer, saved_names: dict[LiveParameter, str]) -> None:
        self.updater, self.optimizer, self.saved = updater, updater.optimizer, saved
        self.same_class = saved.type == type(self.optimizer).__name__
        group_of = {name: index for index, (names, _) in enumerate(saved.groups) for name in names}
        owners = owners_of_masters(updater, list(saved_names))
        self.names = {master: saved_names[each] for master, each in owners.items() if saved_names[each] in group_of}
        self.options = [self._options(index, group_of) for index in range(len(self.optimizer.param_groups))]
        if frozen := [
            name for each, name in saved_names.items() if name in saved.state and each.slot not in updater.masters
        ]:
            warn_once(f"Not being trained now, so their optimizer state is not loaded: {listed(frozen)}")
        self.entries: dict[torch.Tensor, tuple[int, SavedParameterState]] = {}
        for master, name in self.names.items():
            if name in saved.state:
                entry = self._fitted(saved.state[name], name, owners[master], master)
                if master.numel():
                    self.entries[master] = (owners[master].span[0], entry)

    def _options(self, index: int, group_of: dict[str, int]) -> dict[str, Any]:
        """Those of the saved group that held this group's parameters."""
        groups = self.optimizer.param_groups
        sources = {group_of[self.names[master]] for master in groups[index]["params"] if master in self.names}
        if len(sources) > 1:
            raise CheckpointError(
                f"The parameters of the optimizer's group {index} were saved in the groups {sorted(sources)}, whose "
                "options may differ. Build the groups as they were, or pass load_optimizer_states=False"
            )
        if not sources and len(groups) != len(self.saved.groups):
            return {}
        options = self.saved.groups[sources.pop() if sources else index][1]
        return {key: value for key, value in options.items() if key not in _LOCAL_OPTIONS}

    def _fitted(
        self, entry: SavedParameterState, name: str, parameter: LiveParameter, master: torch.Tensor
    ) -> SavedParameterState:
        kind = type(self.optimizer).__name__
        needed = next((keys for pattern, keys in _NEEDED.items() if re.fullmatch(pattern, kind)), set())
        if needed == {"sum"} and entry.elementwise.keys() == {"exp_avg_sq"}:  # As upstream's CPU Adagrad calls it.
            entry = SavedParameterState({"sum": entry.elementwise["exp_avg_sq"]}, entry.whole, entry.values)
        if not self.same_class and (entry.elementwise or entry.whole) and needed - entry.elementwise.keys():
            raise CheckpointError(
                f"{kind} needs {listed(sorted(needed))} for {name}, but {self.saved.type or 'the saved optimizer'} "
                f"kept {listed([*entry.elementwise, *entry.whole])}. Pass load_optimizer_states=False"
            )
        if entry.whole and master.numel() not in (0, torch.Size(parameter.shape).numel()):
            raise CheckpointError(f"The optimizer's {listed(entry.whole)} for {name} cannot be split among ranks")
        for key, tensor in entry.elementwise.items():
            if tensor.shape != parameter.shape:
                raise CheckpointError(f"The optimizer's {key} for {name} has the shape {list(tensor.shape)}")
            tensor.verify(*parameter.span)
        for tensor in entry.whole.values() if master.numel() else ():
            tensor.verify()
        return entry

    def write(self) -> None:
        optimizer = self.optimizer
        for group, options in zip(optimizer.param_groups, self.options, strict=True):
            group.update(options)
            on_device = bool(group.get("fused") or group.get("capturable"))
            for master in filter(self.names.__contains__, group["params"]):
                old = optimizer.state.pop(master, {})
                if master in self.entries:
                    optimizer.state[master] = self._state(master, old, on_device)
        optimizer.state.update(self.saved.values)
        if isinstance(optimizer, torch.optim.Optimizer):  # Each class's chance to adapt, as after load_state_dict.
            optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
        self.updater.scaler.load_state_dict({**self.updater.scaler.state_dict(), **self.saved.scaler})

    def _state(self, master: torch.Tensor, old: dict[str, Any], on_device: bool) -> dict[str, Any]:
        start, entry = self.entries[master]
        state: dict[str, Any] = {}
        for key, value in entry.values.items():
            if isinstance(value, torch.Tensor):
                value = value.to(master.device if on_device else "cpu", copy=True)
            # Every class takes a number, and those that want a tensor make one in `__setstate__`.
            state[key] = int(value) if key == "step" and not self.same_class else value
        for key, tensor in entry.elementwise.items():
            state[key] = self._room(old.get(key), tensor, master)
            tensor.read_into(state[key], start)
        return state | {key: tensor.read().to(master.device) for key, tensor in entry.whole.items()}

    def _room(self, old: Any, source: StoredTensor, master: torch.Tensor) -> torch.Tensor:
        if isinstance(old, torch.Tensor) and old.shape == master.shape:
            return old
        dtype = master.dtype if source.dtype.is_floating_point and not self.same_class else source.dtype
        with torch.inference_mode(False):
            return torch.empty(master.shape, dtype=dtype, device=master.device)
