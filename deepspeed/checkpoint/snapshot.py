"""What one rank contributes to a checkpoint: the ranges that it writes, and its share of the manifest."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xxhash

from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.inventory import Inventory, LiveParameter
from deepspeed.checkpoint.stored import blocks_of, checksum
from deepspeed.checkpoint.tensorfile import write_tensors
from deepspeed.checkpoint.values import dtype_name, encode, is_dense
from deepspeed.runtime.zero.flat import Placement

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine


class Share(NamedTuple):
    """This rank's place among the data-parallel ranks that write to its file system. They divide what all hold."""

    position: int
    among: int

    def of(self, numel: int) -> tuple[int, int]:
        return numel * self.position // self.among, numel * (self.position + 1) // self.among


class Snapshot:
    """It holds views of the live tensors: write it, or replace `tensors` by copies, before training goes on."""

    def __init__(self, engine: "DeepSpeedEngine", share: Share, exclude_frozen: bool) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._records: dict[str, tuple[schema.Tensor, int]] = {}
        self._share, self._inventory = share, Inventory(engine.module)
        self._masters = engine.updater.masters if engine.updater else {}
        everything = self._inventory.parameters
        kept = [each for each in everything if not exclude_frozen or each.param.requires_grad]
        unlisted = self._inventory.unlisted(self._masters, engine.sharding.names)
        if unloaded := [each.name for each in kept if each.slot and each.slot.unloaded]:
            raise CheckpointError(f"Made under zero.Init(skip_init=True) and never loaded: {listed(unloaded)}")
        excluded = dict.fromkeys(key for each in set(everything) - set(kept) for key in each.keys)
        scheduler = engine.lr_scheduler
        self._extra = {key: encode(value) for key, value in self._inventory.extra.items()}
        self.part = schema.Part(
            keys=[key for key in self._inventory.entries if key not in excluded],
            parameters={each.name: self._parameter(each, "weight") for each in kept},
            aliases={key: each.name for each in kept for key in each.keys[1:]},
            unlisted={each.name: self._parameter(each, "unlisted") for each in unlisted},
            excluded=sorted(excluded),
            replicas=[],
            ranks=[],
            optimizer=self._optimizer(engine.updater, everything + unlisted) if engine.updater else None,
            scheduler=encode(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None,
        )

    def replica_digest(self) -> str:
        """Equal on ranks whose buffers and extra state are equal."""
        digest = xxhash.xxh3_128(repr(self._extra).encode())
        for key, buffer in self._inventory.buffers.items():
            digest.update(repr((key, buffer.shape, buffer.dtype)).encode())
            for block in blocks_of(buffer):
                digest.update(block)
        return digest.hexdigest()

    def include_replica(self) -> None:
        buffers = {key: self._add(f"buffer/{key}", b.shape, b, 0) for key, b in self._inventory.buffers.items()}
        self.part.replicas.append(schema.Replica(buffers=buffers, extra=self._extra))

    def write(self, path: Path) -> schema.File:
        """Write the tensors, and enter their places in `part`."""
        written = write_tensors(path, self.tensors)
        for key, (offset, checksums) in written.places.items():
            record, start = self._records[key]
            record.pieces.append(schema.Piece(start, start + self.tensors[key].numel(), path.name, offset, checksums))
        return schema.File(size=written.size, head=len(written.header), checksum=checksum(written.header))

    def _add(self, key: str, shape: Sequence[int], values: torch.Tensor, start: int) -> schema.Tensor:
        record = schema.Tensor(shape=list(shape), dtype=dtype_name(values.dtype))
        if values.numel():
            self.tensors[key], self._records[key] = values.detach(), (record, start)
        return record

    def _add_range(self, key: str, parameter: LiveParameter, values: torch.Tensor) -> schema.Tensor:
        values, start = values.detach().reshape(-1), parameter.span[0]
        if _is_replicated(parameter):
            start, stop = self._share.of(len(values))
            values = values[start:stop]
        return self._add(key, parameter.shape, values, start)

    def _parameter(self, parameter: LiveParameter, role: str) -> schema.Parameter:
        values = self._masters.get(parameter.slot, parameter.owned) if parameter.slot else parameter.owned
        return schema.Parameter(
            kind="trained" if parameter.param.requires_grad else "frozen",
            dtype=dtype_name(parameter.dtype),
            tensor=self._add_range(f"{role}/{parameter.name}", parameter, values),
        )

    def _optimizer(self, updater: Any, parameters: list[LiveParameter]) -> schema.Optimizer:
        optimizer = updater.optimizer
        owners = owners_of_masters(updater, parameters)
        groups = [
            schema.Group(names=names, options=encode({key: value for key, value in group.items() if key != "params"}))
            for names, group in zip(group_names(updater, parameters), optimizer.param_groups, strict=True)
        ]
        # An empty range is never updated, so any step count that it has is wrong.
        states = {
            master: optimizer.state[master] for master in owners if master.numel() and optimizer.state.get(master)
        }
        # The moments of a 0-d parameter look like scalars. The other parameters show which keys really are.
        scalars = {"step"} | {
            key for master, state in states.items() for key, value in state.items() if master.dim() and _is_0d(value)
        }
        return schema.Optimizer(
            type=type(optimizer).__name__,
            groups=groups,
            state={owners[m].name: self._state(owners[m], m, state, scalars) for m, state in states.items()},
            values=encode({key: value for key, value in optimizer.state.items() if not torch.is_tensor(key)}),
            scaler=encode(updater.scaler.state_dict()),
        )

    def _state(
        self, parameter: LiveParameter, master: torch.Tensor, state: dict[str, Any], scalars: set[str]
    ) -> schema.ParameterState:
        entry = schema.ParameterState()
        for key, value in state.items():
            label = f"optimizer/{key}/{parameter.name}"
            if key in scalars or not isinstance(value, torch.Tensor) or not is_dense(value):
                entry.values[key] = encode(value)
            elif value.shape == master.shape:
                entry.elementwise[key] = self._add_range(label, parameter, value)
            elif master.numel() != torch.Size(parameter.shape).numel():
                raise CheckpointError(
                    f"The optimizer's {key!r} for {parameter.name} is neither a scalar nor one value for each element, "
                    "and the parameter is split among ranks, so it cannot be saved. Use this optimizer at stage 0"
                )
            elif not _is_replicated(parameter) or self._share.position == 0:
                entry.whole[key] = self._add(label, value.shape, value, 0)
        return entry


def owners_of_masters(updater: Any, parameters: list[LiveParameter]) -> dict[torch.Tensor, LiveParameter]:
    return {updater.masters[each.slot]: each for each in parameters if each.slot in updater.masters}


def group_names(updater: Any, parameters: list[LiveParameter]) -> list[list[str]]:
    """A group holds the masters of trained parameters, and frozen ones as they are."""
    owners = {each.param: each for each in parameters} | owners_of_masters(updater, parameters)
    groups = updater.optimizer.param_groups
    return [[owners[tensor].name if tensor in owners else "" for tensor in group["params"]] for group in groups]


def _is_replicated(parameter: LiveParameter) -> bool:
    return parameter.slot is None or parameter.slot.flat.placement is Placement.REPLICATED


def _is_0d(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.dim()


def only_pieces(part: schema.Part) -> schema.Part:
    """Without what the first rank of the group says too. Every rank receives every other's part."""
    parameters = {name: parameter for name, parameter in part.parameters.items() if parameter.tensor.pieces}
    optimizer = part.optimizer and part.optimizer.model_copy(update={"groups": []})
    return part.model_copy(update={"keys": [], "excluded": [], "parameters": parameters, "optimizer": optimizer})


def merge(parts: Sequence[schema.Part]) -> schema.Part:
    """One data-parallel group's part of the manifest, from its ranks' shares."""
    whole = parts[0].model_copy(deep=True)
    for part in parts[1:]:
        whole.replicas += part.replicas
        whole.ranks += part.ranks
        for known, more in (whole.parameters, part.parameters), (whole.unlisted, part.unlisted):
            for name, parameter in more.items():
                if name not in known or known[name].tensor.shape != parameter.tensor.shape:
                    raise CheckpointError(f"The ranks of a data-parallel group disagree about the parameter {name}")
                known[name].tensor.pieces += parameter.tensor.pieces
        if whole.optimizer and part.optimizer:
            for name, state in part.optimizer.state.items():
                _merge_state(whole.optimizer.state.setdefault(name, schema.ParameterState(values=state.values)), state)
    return whole


def _merge_state(whole: schema.ParameterState, state: schema.ParameterState) -> None:
    for known, more in (whole.elementwise, state.elementwise), (whole.whole, state.whole):
        for key, tensor in more.items():
            known.setdefault(key, schema.Tensor(shape=tensor.shape, dtype=tensor.dtype)).pieces += tensor.pieces
