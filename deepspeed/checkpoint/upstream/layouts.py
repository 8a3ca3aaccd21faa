"""Finds each parameter's master and optimizer state in upstream's four layouts.

Stages 1, 2   A group's parameters are joined, and the whole is cut into one slice for each rank.
Stage 3       Each parameter is cut into one piece for each rank, and a rank joins its pieces, sub-group by sub-group.
Stage 0       The optimizer's own state dict, which knows parameters only by position.
Universal     A folder for each parameter, and in it a file for each kind of state.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from deepspeed.checkpoint.errors import CheckpointError, missing
from deepspeed.checkpoint.filesystem import names_in
from deepspeed.checkpoint.state import SavedParameterState
from deepspeed.checkpoint.stored import StoredTensor, joined
from deepspeed.checkpoint.torchfile import Opaque, TorchFile, plain
from deepspeed.checkpoint.upstream.names import MASTER, UNIVERSAL_OPTIMIZER

Shapes = list[dict[str, Sequence[int]]]
Cut = Callable[[list[StoredTensor]], StoredTensor]  # This cuts one parameter out of the ranks' flat tensors.


class Misfit(CheckpointError):
    """An optimizer that was saved by position does not have the parameters that it was taken to have."""


class Flat(NamedTuple):
    """A flat parameter at stages 1 and 2: its group, its members, and the files that have its slices."""

    group: int
    shapes: dict[str, Sequence[int]]
    files: list[TorchFile]


@dataclass
class Trained:
    """The master weights and the optimizer state that were found, by parameter name."""

    options: Callable[[], list[dict[str, Any]]]  # The optimizer's param_groups.
    scaler: dict[str, Any]
    masters: dict[str, StoredTensor] = field(default_factory=dict)
    state: dict[str, SavedParameterState] = field(default_factory=dict)
    group_of: dict[str, int] = field(default_factory=dict)

    def add(self, name: str, group: int, masters: list[StoredTensor], states: list[dict], cut: Cut) -> None:
        """Take one parameter out of a flat one, given each rank's flat master and optimizer state."""
        self.masters[name] = cut(masters)
        self.group_of[name] = group
        if states[0]:
            entry = self.state[name] = SavedParameterState()
            for key, value in states[0].items():
                if key != "step" and isinstance(value, StoredTensor) and value.shape:
                    entry.elementwise[key] = cut([state[key] for state in states])
                else:
                    entry.values[key] = plain(value)

    def joined(self, other: "Trained") -> "Trained":
        """With the parameters that only the optimizer of another rank has."""
        found = (other.masters | self.masters, other.state | self.state, other.group_of | self.group_of)
        return Trained(self.options, self.scaler, *found)

    def name_again(self, prefix: str, new_prefix: str) -> None:
        """Offer the parameters whose names begin with `prefix` under a second name."""
        tables: list[dict[str, Any]] = [self.masters, self.state, self.group_of]
        for table in tables:
            table |= {new_prefix + key[len(prefix) :]: item for key, item in table.items() if key.startswith(prefix)}


def _scaler(record: dict[str, Any]) -> dict[str, Any]:
    """The loss scaler's state, in our scaler's terms."""
    if not record.get("dynamic_loss_scale"):
        return {"dynamic": False}
    scaler = record.get("loss_scaler")
    values = scaler.state if isinstance(scaler, Opaque) else record
    return {
        "dynamic": True,
        "cur_scale": float(values["cur_scale"]),
        "overflows": values.get("delayed_shift", 0) and values["delayed_shift"] - values["cur_hysteresis"],
        "clean_steps": (values["cur_iter"] - values["last_overflow_iter"] - 1) % values["scale_window"],
    }


def _slice_at(offset: int, shape: Sequence[int]) -> Cut:
    return lambda flats: joined(flats).cut(offset, shape)


def pieces_at(offset: int, shape: Sequence[int]) -> Cut:
    def cut(flats: list[StoredTensor]) -> StoredTensor:
        piece = -(-math.prod(shape) // len(flats))
        return joined([flat.cut(offset, (piece,)) for flat in flats]).cut(0, shape)

    return cut


def _check_one_save(files: list[TorchFile], optimizers: list[dict[str, Any]]) -> None:
    """Upstream overwrites its files one by one, so an interrupted save leaves some from the save before."""
    steps = [[float(plain(state.get("step", 0))) for state in each["state"].values()] for each in optimizers]
    for file, own in zip(files, steps, strict=True):
        if max(own, default=0) != max(steps[0], default=0):
            raise CheckpointError(f"{file.path} and {files[0].path} are from different saves: their steps differ")


def _refuse_muon() -> NoReturn:
    """At these stages upstream keeps a rank's momentum for whole parameters, so it does not match the slices."""
    raise CheckpointError("Upstream's state of Muon at stages 1 and 2 cannot be read: pass load_optimizer_states=False")


def from_slices(flats: list[Flat]) -> Trained:
    files = list(dict.fromkeys(file for flat in flats for file in flat.files))
    first = files[0].content["optimizer_state_dict"]
    if "param_groups" not in first["base_optimizer_state"]:
        raise CheckpointError(f"{files[0].path} was saved with elastic_checkpoint, whose layout is not supported")
    _check_one_save(files, [file.content["optimizer_state_dict"]["base_optimizer_state"] for file in files])
    trained = Trained(
        lambda: files[0].value("optimizer_state_dict", "base_optimizer_state", "param_groups"), _scaler(first)
    )
    has_muon = any(group.get("use_muon") for group in first["base_optimizer_state"]["param_groups"])
    if has_muon:
        trained.options = _refuse_muon
    gaps = first.get("param_alignment_paddings")
    for group, members, holders in flats:
        records = [file.content["optimizer_state_dict"] for file in holders]
        masters = [record["single_partition_of_fp32_groups"][group] for record in records]
        inner = [record["base_optimizer_state"]["state"] for record in records]
        states: list[dict] = [{} if has_muon else each.get(group, {}) for each in inner]
        counts = first.get("partition_count")
        if isinstance(counts, list) and counts[group] != len(holders):
            raise CheckpointError(f"{holders[0].path} has group {group} in {counts[group]} slices, not {len(holders)}")
        offset = 0
        for index, (name, shape) in enumerate(members.items()):
            trained.add(name, group, masters, states, _slice_at(offset, shape))
            offset += math.prod(shape) + (gaps[group][index] if gaps else 0)
    return trained


def _sub_groups(record: dict[str, Any], shapes: Shapes, world: int) -> list[tuple[str, Sequence[int], int, int, int]]:
    """For each parameter at stage 3: its name, shape, group, sub-group and offset in that."""
    sizes = [flat.numel for flat in record["fp32_flat_groups"]]
    groups = record["optimizer_state_dict"]["param_groups"]
    group_of = {sub_group: index for index, group in enumerate(groups) for sub_group in group["params"]}
    places = []
    sub_group = 0
    offset = 0
    for name, shape in (item for members in shapes for item in members.items()):
        piece = -(-math.prod(shape) // world)
        while offset + piece > sizes[sub_group]:
            sub_group += 1
            offset = 0
        places.append((name, shape, group_of[sub_group], sub_group, offset))
        offset += piece
    return places


def from_pieces(files: list[TorchFile], shapes: Shapes) -> Trained:
    records = [file.content["optimizer_state_dict"] for file in files]
    _check_one_save(files, [record["optimizer_state_dict"] for record in records])
    trained = Trained(
        lambda: files[0].value("optimizer_state_dict", "optimizer_state_dict", "param_groups"), _scaler(records[0])
    )
    for name, shape, group, sub_group, offset in _sub_groups(records[0], shapes, len(files)):
        masters = [record["fp32_flat_groups"][sub_group] for record in records]
        states = [record["optimizer_state_dict"]["state"].get(sub_group, {}) for record in records]
        trained.add(name, group, masters, states, pieces_at(offset, shape))
    return trained


def from_universal(folder: Path, shapes: Shapes, world: int, open_file: Callable[[Path], TorchFile]) -> Trained:
    file = open_file(folder / UNIVERSAL_OPTIMIZER)
    record = file.content
    present = set(names_in(folder))
    trained = Trained(lambda: file.value("param_groups"), _scaler(record))
    places = [(name, shape, group, 0, 0) for group, members in enumerate(shapes) for name, shape in members.items()]
    if "fp32_flat_groups" in record:
        places = _sub_groups(record, shapes, world)
    for name, shape, group, sub_group, _ in places:
        if name not in present or not (folder / name / f"{MASTER}.pt").exists():
            raise missing(folder / name / f"{MASTER}.pt")
        contents = {path.stem: open_file(path).content for path in sorted((folder / name).glob("*.pt"))}
        entry = SavedParameterState()
        for key, content in contents.items():
            if isinstance(content, dict):
                entry.elementwise[key] = content["param"]
            elif key != "step" and isinstance(content, StoredTensor) and content.shape:
                entry.elementwise[key] = content.cut(0, shape)
            else:
                entry.values[key] = plain(content)
        trained.masters[name] = entry.elementwise.pop(MASTER)
        trained.group_of[name] = group
        shared = record.get("optimizer_state_dict", {}).get("state", {}).get(sub_group, {})
        if entry.elementwise and "step" in shared:
            entry.values.setdefault("step", plain(shared["step"]))
        if entry.elementwise or entry.values:
            trained.state[name] = entry
    return trained


class GroupByPosition(NamedTuple):
    """What is known of a group of an optimizer at stage 0."""

    ep_size: int | None  # Only the groups that upstream's helpers make for experts are named after it.
    size: int
    is_flat: bool  # Its size is in elements, and not in parameters.


def groups_by_position(file: TorchFile) -> list[GroupByPosition]:
    record = file.content["optimizer"]
    flats = record.get("fp32_groups_flat")
    groups = []
    for index, group in enumerate(record.get("optimizer_state_dict", record)["param_groups"]):
        label = re.fullmatch(r"ep_size_(\d+)", str(group.get("name")))
        size = flats[index].numel if flats else len(group["params"])
        groups.append(GroupByPosition(int(label[1]) if label else None, size, bool(flats)))
    return groups


def from_positions(file: TorchFile, module: dict[str, StoredTensor], groups: list[list[str]]) -> Trained:
    record = file.content["optimizer"]
    path = ("optimizer", "optimizer_state_dict") if "optimizer_state_dict" in record else ("optimizer",)
    inner = record.get("optimizer_state_dict", record)
    trained = Trained(lambda: file.value(*path, "param_groups"), _scaler(record))
    misfit = Misfit(
        f"The optimizer in {file.path} knows its parameters only by position, and its groups do not match this "
        "optimizer's. Build the optimizer as it was, or pass load_optimizer_states=False"
    )
    if len(groups) > len(inner["param_groups"]):  # Upstream drops the groups that are empty.
        groups = [names for names in groups if names]
    if len(groups) != len(inner["param_groups"]) or any(name not in module for names in groups for name in names):
        raise misfit
    for group, (names, saved) in enumerate(zip(groups, inner["param_groups"], strict=True)):
        if "fp32_groups_flat" in record:
            flat = record["fp32_groups_flat"][group]
            offset = 0
            if flat.numel != sum(module[name].numel for name in names):
                raise misfit
            for name in names:
                trained.add(name, group, [flat], [inner["state"].get(group, {})], _slice_at(offset, module[name].shape))
                offset += module[name].numel
            continue
        positions = list(enumerate(saved["params"]))
        if len(positions) != len(names):  # Frozen parameters may have been in the group.
            positions = [(place, index) for place, index in positions if index in inner["state"]]
        if len(positions) != len(names):
            raise misfit
        for name, (place, index) in zip(names, positions, strict=True):
            master = record["fp32_groups"][group][place] if "fp32_groups" in record else module[name]
            trained.add(name, group, [master], [inner["state"].get(index, {})], lambda tensors: tensors[0])
            if any(t.shape != module[name].shape for t in (master, *_tensors(trained.state.get(name)))):
                raise misfit
        _share_step([trained.state[name] for name in names if name in trained.state])
    return trained


def _share_step(group: list[SavedParameterState]) -> None:
    """Give the group's step count to each parameter that has moments but a count of 0.

    Upstream's FusedAdam counts a group's steps on its last parameter alone, and moments exist only after a step.
    """
    counted = [entry.values for entry in group if "exp_avg" in entry.elementwise and "step" in entry.values]
    for values in counted:
        values["step"] = values["step"] or max(each["step"] for each in counted)


def _tensors(entry: SavedParameterState | None) -> list[StoredTensor]:
    return list(entry.elementwise.values()) if entry else []
