"""Fits a saved optimizer to a live one, which may own other ranges, have other groups or be of another class."""

import re
from collections.abc import Container
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from deepspeed._sharding import family_of, state_tables
from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.inventory import LiveParameter
from deepspeed.checkpoint.snapshot import owners_of_masters, span_of
from deepspeed.checkpoint.state import SavedOptimizer, SavedParameterState
from deepspeed.checkpoint.wrapped_optimizers import ExtraLoad, joined_state, split_key

# These choose an implementation, and the saved choice may not exist on this device.
_LOCAL_OPTIONS = frozenset({"params", "param_names", "fused", "foreach", "capturable", "differentiable"})
# The state without which each family cannot go on from a step count.
_NEEDED = {
    r"(Fused|DeepSpeedCPU)?AdamW?": {"exp_avg", "exp_avg_sq"},
    r"(Fused|DeepSpeedCPU)?Lion": {"exp_avg"},
    r"FusedLamb": {"exp_avg", "exp_avg_sq"},
    r"MuonWithAuxAdam": {"momentum_buffer"},
    r"(DeepSpeedCPU)?Adagrad": {"sum"},
    r"SGD": {"momentum_buffer"},
    r"RMSprop": {"square_avg"},
}
_WITHOUT = "pass load_optimizer_states=False"


def _family(name: str | None) -> str | None:
    return next((pattern for pattern in _NEEDED if re.fullmatch(pattern, name or "")), None)


def needed_state(optimizer_class: str) -> set[str]:
    """The element-wise state of a class. Empty if it is not a known one."""
    return _NEEDED.get(_family(optimizer_class) or "", set())


class OptimizerLoad:
    """Making one checks and verifies everything; `write` then changes the optimizer, in place.

    Its `load_state_dict` would not do: that replaces the group dicts, which schedulers and clients hold on to.
    """

    def __init__(self, updater: Any, saved: SavedOptimizer, saved_names: dict[LiveParameter, str]) -> None:
        self.updater = updater
        self.optimizer = updater.optimizer
        self.saved = saved
        self.kind = type(self.optimizer).__name__
        self.same_class = saved.type == self.kind
        if len({_family(saved.type), _family(self.kind)} - {None}) > 1:
            raise CheckpointError(f"{self.kind} cannot go on from the state of {saved.type}: {_WITHOUT}")
        self.extra = ExtraLoad(self.optimizer, saved.extra, self.same_class)
        group_of = {name: index for index, (names, _) in enumerate(saved.groups) for name in names}
        owners = owners_of_masters(updater, list(saved_names))
        self.names = {master: saved_names[each] for master, each in owners.items() if saved_names[each] in group_of}
        self.loaded = {each.record for each in owners.values()}  # Those that take the checkpoint's weights.
        self.sources = self._match_groups(group_of)
        idle = [each for each, name in saved_names.items() if name in saved.state and each.record not in self.loaded]
        grouped = {param for group in self.optimizer.param_groups for param in group["params"]}
        # The program may unfreeze these again. Their state needs masters, which `enrol_frozen` gives them.
        self.frozen = [each.param for each in idle if each.param in grouped and not each.param.requires_grad]
        if absent := [saved_names[each] for each in idle if each.param not in grouped]:
            warn_once(
                f"Not in the optimizer now, so their optimizer state is not loaded: {listed(absent)}. To keep it, "
                "add their group before the load; they may stay frozen"
            )
        stateful = {owners[master]: name for master, name in self.names.items() if name in saved.state}
        # Earlier releases gave ranges to an optimizer that now gets whole tensors. Such state cannot be joined.
        self.needs_ranges = bool(updater.wholes) and any(
            span != (0, each.numel) for each, name in stateful.items() for span in saved.state[name].ranges
        )
        masters = updater.masters if self.needs_ranges else updater.optimized
        self.entries = {
            each.record: (span_of(each, master)[0], self._fitted(saved.state[name], name, each, master))
            for each, name in stateful.items()
            if (master := masters[each.record]).numel()
        }

    @property
    def regrouped(self) -> bool:
        return self.sources != list(range(len(self.saved.groups)))

    def enrol_frozen(self) -> None:
        """Collective. Treat the parameters in `frozen` as if they had trained here too, and had then been frozen."""
        for param in self.frozen:
            param.requires_grad_(True)
        try:
            self.updater.facade.flush("load_checkpoint()")
        finally:
            for param in self.frozen:
                param.requires_grad_(False)

    def _match_groups(self, group_of: dict[str, int]) -> list[int | None]:
        """For each group, the saved one that held its parameters and no other group's."""
        groups = self.optimizer.param_groups
        found = [{group_of[self.names[m]] for m in group["params"] if m in self.names} for group in groups]
        claimed = [index for sources in found for index in sources]
        matches: list[int | None] = []
        for index, sources in enumerate(found):
            if len(sources) == 1 and claimed.count(min(sources)) == 1:
                matches.append(min(sources))
            elif not sources and len(groups) == len(self.saved.groups) and index not in claimed:
                matches.append(index)
            else:
                matches.append(None)
                if sources:
                    warn_once(f"The optimizer's group {index} was not saved as one group, so it keeps its own options")
        return matches

    def _fitted(
        self, entry: SavedParameterState, name: str, parameter: LiveParameter, master: torch.Tensor
    ) -> SavedParameterState:
        """This rank's share of a parameter's state."""
        start, stop = span_of(parameter, master)
        values = entry.values
        if (start, stop) in entry.ranges:
            values = {**values, **entry.ranges[start, stop]()}
        elif any(first < stop and last > start for first, last in entry.ranges):
            raise CheckpointError(
                f"What {self.saved.type} keeps for {name} is not one value for each element, so it cannot be divided "
                f"anew. Load it with the stage, the number of ranks and the bucket sizes that saved it, or {_WITHOUT}"
            )
        tensors = {key: tensor for key, tensor in entry.elementwise.items() if key not in values}
        needed = needed_state(self.kind)
        if needed == {"sum"} and tensors.keys() == {"exp_avg_sq"}:  # As upstream's CPU Adagrad calls it.
            tensors = {"sum": tensors["exp_avg_sq"]}
        if self.kind == "MuonWithAuxAdam" and "exp_avg" in tensors and not self._has_muon(parameter):
            needed = needed_state("Adam")
        if not self.same_class and (tensors or entry.ranges) and needed - tensors.keys():
            raise CheckpointError(
                f"{self.kind} needs {listed(sorted(needed))} for {name}, but "
                f"{self.saved.type or 'the saved optimizer'} kept {listed([*tensors, *values])}: {_WITHOUT}"
            )
        for key, tensor in tensors.items():
            if tensor.shape != parameter.shape or master.numel() != stop - start:
                raise CheckpointError(f"The optimizer's {key} for {name} has the shape {list(tensor.shape)}")
            tensor.verify(start, stop)
        return SavedParameterState(tensors, values)

    def _has_muon(self, parameter: LiveParameter) -> bool:
        master = self.updater.optimized[parameter.record]
        groups = self.optimizer.param_groups
        return any(group["use_muon"] and any(each is master for each in group["params"]) for group in groups)

    def write(self) -> None:
        optimizer = self.optimizer
        if self.needs_ranges:
            warn_once(f"The checkpoint has {self.kind}'s state for flat ranges, so this run goes on with those")
            self.updater.give_ranges()
        records = {master: record for record, master in self.updater.optimized.items() if record in self.loaded}
        self.extra.write(_LOCAL_OPTIONS)
        tables = state_tables(optimizer)
        for group, source in zip(optimizer.param_groups, self.sources, strict=True):
            if source is not None:
                group.update({k: v for k, v in self.saved.groups[source][1].items() if k not in _LOCAL_OPTIONS})
            on_device = bool(group.get("fused") or group.get("capturable"))
            for master in filter(records.__contains__, group["params"]):
                self._replace_state(tables, records[master], master, on_device)
        optimizer.state.update(self.saved.values)
        for member in family_of(optimizer).values():
            # This is each class's chance to adapt, as after load_state_dict. A wrapper leaves that to those inside it.
            if isinstance(member, torch.optim.Optimizer) and len(family_of(member)) == 1:
                member.__setstate__({"state": member.state, "param_groups": member.param_groups})
        self.updater.scaler.load_state_dict({**self.updater.scaler.state_dict(), **self.saved.scaler})

    def _replace_state(self, tables: dict[str, Any], record: Any, master: torch.Tensor, on_device: bool) -> None:
        old = joined_state(tables, master)
        for table in tables.values():
            own = table.pop(master, {})
            if own and (own.get("step") == 0 or not master.numel()):
                # This is what a constructor made, as Adagrad's does. No step would make it again.
                table[master] = own
        if record not in self.entries:
            return
        with torch.inference_mode(False):
            state = self._state(record, master, old, on_device, tables)
        by_path: dict[str, dict[str, Any]] = {}
        for joined, value in state.items():
            path, key = split_key(joined, tables)
            by_path.setdefault(path, {})[key] = value
        for path, own in by_path.items():
            tables[path][master] = own

    def _state(
        self, record: Any, master: torch.Tensor, old: dict[str, Any], on_device: bool, paths: Container[str]
    ) -> dict[str, Any]:
        start, entry = self.entries[record]

        def place(key: str, value: Any) -> Any:  # Where torch's load_state_dict would, which optimizers count on.
            device = master.device if on_device or split_key(key, paths)[1] != "step" else "cpu"
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), value)

        state = {key: place(key, value) for key, value in entry.values.items()}
        if "step" in state and not self.same_class:
            # Those classes that want a tensor have made one already, or make one in `__setstate__`.
            step = int(state["step"])
            state["step"] = torch.full_like(old["step"], step) if torch.is_tensor(old.get("step")) else step
        for key, tensor in entry.elementwise.items():
            state[key] = self._room(master, key, tensor.dtype, old.get(key))
            tensor.read_into(state[key], start)
        return state

    def _room(self, master: torch.Tensor, key: str, dtype: torch.dtype, old: Any) -> torch.Tensor:
        if isinstance(old, torch.Tensor) and old.shape == master.shape:
            return old
        if dtype.is_floating_point and not self.same_class:
            dtype = torch.promote_types(master.dtype, torch.float32)
        return self.updater.empty_state(master, key, dtype)
