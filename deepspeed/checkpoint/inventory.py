"""A live module's state, sorted by how it is saved: parameters by range, buffers whole, and the rest as values."""

import inspect
import math
import re
from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from deepspeed._comm.experts import ExpertList, divided_experts, stacks
from deepspeed._comm.splits import slice_of
from deepspeed._sharding import AllExperts, ShardedParameter, came_late, record_of, standing_for
from deepspeed._utils.slices import Slice
from deepspeed._utils.wrappers import Form, is_wrapper, named_parts
from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.values import is_dense


@dataclass(eq=False)
class LiveParameter:
    param: torch.Tensor
    record: ShardedParameter | None  # None for a plain tensor, which every rank has whole.
    keys: list[str]  # Several if it is tied; none if the state dict does not list it.
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.record or self.param).shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return (self.record or self.param).dtype

    @property
    def span(self) -> tuple[int, int]:
        """The elements that this rank owns."""
        return (self.record.start, self.record.stop) if self.record else (0, self.param.numel())

    @property
    def slice(self) -> Slice | None:
        return slice_of(self.param, self.shape)

    @property
    def saved_shape(self) -> tuple[int, ...]:
        """A checkpoint holds a stack of experts whole, where this rank has a run of it."""
        if self.param not in stacks:
            return self.shape
        own, *rest = self.shape or (1,)
        return own * stacks[self.param].parallel.size(), *rest

    @property
    def saved_offset(self) -> int:
        """The place of this parameter's first element in a tensor of `saved_shape`."""
        return self.numel * stacks[self.param].parallel.rank() if self.param in stacks else 0

    @property
    def owned(self) -> torch.Tensor:
        return self.record.shard if self.record else self.param.detach()

    @property
    def is_whole(self) -> bool:
        return self.record is None or self.record.full is not None

    @property
    def is_remade(self) -> bool:
        """Whether it is frozen and came after `initialize`, as a table does that a forward has made anew."""
        return self.record is None and not self.param.requires_grad and came_late(self.param)


class Inventory:
    """Its keys are the whole model's: an expert has its global number, where the module has this rank's own.

    by_tree: name the entries by their paths in the module tree, whatever `state_dict` renames or leaves out.
    whole: the keys under which a quantized weight stays one value. Otherwise each tensor in it is a parameter.
    """

    def __init__(self, module: torch.nn.Module, by_tree: bool = False, whole: Container[str] = ()) -> None:
        self.module = module
        self._experts = {f"{name}.": experts for name, experts, _ in divided_experts(module)}
        # Clients replace `state_dict`, and not always with one that takes arguments.
        accepted = inspect.signature(module.state_dict).parameters.values()
        keeps = any(argument.name == "keep_vars" or argument.kind is argument.VAR_KEYWORD for argument in accepted)
        self.entries = module.state_dict(keep_vars=True) if keeps else module.state_dict()
        self._metadata = getattr(self.entries, "_metadata", None)
        if by_tree:
            self.entries = _entries_of_tree(module, self.entries)
        if self._experts:
            self._find_experts_in_keys()
            self.entries = OrderedDict((self._renumbered(key, 1), value) for key, value in self.entries.items())
        self.whole_entries = self.entries
        self._wrappers = {key: value for key, value in self.entries.items() if _is_split(value) and key not in whole}
        parts = self._split_wrappers()
        self.buffers: dict[str, torch.Tensor] = {}
        self.extra: dict[str, Any] = {}
        found: dict[int, LiveParameter] = {}
        by_memory = {_memory(param): param for param in module.parameters() if _memory(param)}
        for key, value in self.entries.items():
            param = value if key in parts else _parameter_behind(value, by_memory)
            if param is not None:
                found.setdefault(id(param), LiveParameter(param, record_of(param), [], key)).keys.append(key)
            elif isinstance(value, torch.Tensor) and is_dense(value):
                self.buffers[key] = value.detach()
            else:
                self.extra[key] = value
        self.parameters = list(found.values())

    def _split_wrappers(self) -> set[str]:
        """Put their parts in the entries, and return the keys of those."""
        parts = {name: part for key, value in self._wrappers.items() for name, part in named_parts(key, value)}
        if parts:
            self.entries = OrderedDict((key, value) for key, value in self.entries.items() if key not in self._wrappers)
            self.entries.update(parts)
        return set(parts)

    def as_state_dict(self, values: Mapping[str, Any]) -> Any:
        """Values for some of the entries, as the module would list them."""
        result: Any = OrderedDict()
        for key in self.whole_entries:
            wrapper = self._wrappers.get(key)
            names = [key] if wrapper is None else [name for name, _ in named_parts(key, wrapper)]
            if all(name in values for name in names):
                result[key] = values[key] if wrapper is None else Form.of(wrapper).build(map(values.__getitem__, names))
        return result

    def _find_experts_in_keys(self) -> None:
        """Wrappers take their own names out of the keys, which then differ from the paths of the modules."""
        owners = {id(tensor): each for each in self._experts.values() for tensor in each.parameters()}
        by_memory = {_memory(param): param for param in self.module.parameters() if _memory(param)}
        for key, value in self.entries.items():
            if (experts := owners.get(id(_parameter_behind(value, by_memory)))) is not None:
                if not (found := re.match(r"(.*deepspeed_experts\.)\d+\.", key)):
                    raise CheckpointError(f"The state dict has an expert's parameter as {key}, without its number")
                self._experts[found[1]] = experts

    def _expert_of(self, key: str) -> tuple[str, ExpertList, int, str] | None:
        for prefix, experts in self._experts.items():
            number, dot, rest = key.removeprefix(prefix).partition(".")
            if key.startswith(prefix) and number.isdigit():
                return prefix, experts, int(number), dot + rest
        return None

    def _renumbered(self, key: str, direction: int) -> str:
        if found := self._expert_of(key):
            prefix, experts, number, rest = found
            return f"{prefix}{number + direction * experts.first}{rest}"
        return key

    def is_elsewhere(self, key: str) -> bool:
        """Whether it is of an expert that other ranks have."""
        if found := self._expert_of(key):
            _, experts, number, _ = found
            return 0 <= number < len(experts) * experts.ep_size and not 0 <= number - experts.first < len(experts)
        return False

    def holders_of(self, key: str) -> list[int] | None:
        """The ranks that have the same expert as this one under a key. None if all data-parallel ranks have it."""
        found = self._expert_of(key)
        return dist.get_process_group_ranks(found[1].groups.replicas) if found and found[1].groups else None

    def for_module(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's entries, under the module's own keys."""
        mine = (key for key in values if not self.is_elsewhere(key))
        return OrderedDict((self._renumbered(key, -1), values[key]) for key in mine)

    def omitted_frozen(self, trained: Container[ShardedParameter | None]) -> list[LiveParameter]:
        """The frozen parameters that the state dict lacks, but for those that the optimizer has."""
        listed_ids = {id(each.param) for each in self.parameters} | set(map(id, self.whole_entries.values()))
        omitted = []
        for own_path, param in self.module.named_parameters():
            path = self._renumbered(own_path, 1)
            if param.requires_grad or id(param) in listed_ids or path in self.whole_entries:
                continue
            for name, part in named_parts(path, param):
                record = record_of(part)
                if record not in trained and (record or is_dense(part)):
                    omitted.append(LiveParameter(part, record, [], name))
        return omitted

    def unlisted(
        self, trained: Iterable[ShardedParameter], names: Mapping[ShardedParameter, str]
    ) -> list[LiveParameter]:
        """Those of the optimizer's parameters that the state dict lacks, or holds only in some derived form.

        One with no name has been replaced in the module, and is no part of the run any more.
        """
        known = {parameter.record for parameter in self.parameters}
        others = (record for record in trained if record in names and record not in known)
        return [LiveParameter(record.param, record, [], self._renumbered(names[record], 1)) for record in others]

    def slices(self) -> dict[str, Slice]:
        return {key: part for each in self.parameters if (part := each.slice) for key in each.keys}

    def keys_by_path(self) -> dict[str, list[str]]:
        """The keys of each parameter, by the name that `named_parameters` gives it."""
        keys = {id(each.param): each.keys for each in self.parameters}
        return {self._renumbered(path, 1): keys.get(id(param), []) for path, param in self.module.named_parameters()}

    def frozen_keys(self) -> set[str]:
        frozen = {key for each in self.parameters if not each.param.requires_grad for key in each.keys}
        quantized = {
            key: value for key, value in (self.extra | self._wrappers).items() if isinstance(value, torch.nn.Parameter)
        }
        return frozen | {key for key, param in quantized.items() if not param.requires_grad}

    def gathered(self) -> list[str]:
        """The parameters that are inside `GatheredParameters`."""
        return [each.name for each in self.parameters if each.record and each.record.pins]

    def check_writable(self) -> None:
        """The end of a gather would store the gathered values over what was loaded."""
        if gathered := self.gathered():
            raise CheckpointError(f"Load outside GatheredParameters, which now holds {listed(gathered, 4)}")

    def misshapen(self, sources: Mapping[str, StoredTensor]) -> list[str]:
        shapes = {key: parameter.shape for parameter in self.parameters for key in parameter.keys}
        shapes |= {key: tuple(buffer.shape) for key, buffer in self.buffers.items() if self._has_fixed_shape(key)}
        return [
            f"{key} (saved {list(sources[key].shape)}, here {list(shape)})"
            for key, shape in shapes.items()
            if key in sources and sources[key].shape != shape
        ]

    def load_rest(self, values: dict[str, Any]) -> None:
        """Hand buffers and extra state to the module's own loader, so that its hooks run."""
        # A module's loader may look its parameters up. Given themselves, they stay as they are.
        whole = {key: each.param.detach() for each in self.parameters if each.is_whole for key in each.keys}
        state: Any = self.for_module(whole | values)
        state._metadata = self._metadata
        self.module.load_state_dict(state, strict=False)

    def _has_fixed_shape(self, key: str) -> bool:
        """Modules with a loader of their own may resize a buffer to fit, as quantization observers do."""
        path, _, name = self._renumbered(key, -1).rpartition(".")
        try:
            owner = self.module.get_submodule(path)
        except AttributeError:
            return False
        loader = type(owner)._load_from_state_dict
        plain = loader.__module__.startswith("torch.nn.modules.") and not torch.nn.parameter.is_lazy(self.entries[key])
        return plain and name in dict(owner.named_buffers(recurse=False))


def _entries_of_tree(root: torch.nn.Module, listed_entries: Mapping[str, Any]) -> Any:
    entries: Any = OrderedDict()
    entries._metadata = OrderedDict()
    for path, module in root.named_modules(remove_duplicate=False):
        # torch's wrapper for activation checkpointing loads only keys that lack its name.
        prefix = "".join(f"{step}." for step in path.split(".") if step not in ("", "_checkpoint_wrapped_module"))
        entries._metadata[prefix[:-1]] = {"version": module._version}
        module._save_to_state_dict(entries, prefix, keep_vars=True)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            entries.setdefault(prefix + name, param)
    # A model may train and list a parameter that it has not registered.
    in_tree = {record_of(param) for param in root.parameters()}
    for key, value in listed_entries.items():
        if (record := standing_for(value) or record_of(value)) and record not in in_tree:
            entries.setdefault(key, value)
    return entries


def _is_split(value: Any) -> bool:
    return is_wrapper(value) and isinstance(value, torch.nn.Parameter)


def _memory(tensor: torch.Tensor) -> tuple | None:
    if not is_dense(tensor) or not tensor.numel() or not tensor.data_ptr():
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _parameter_behind(value: Any, by_memory: Mapping[Any, torch.Tensor]) -> torch.Tensor | None:
    if isinstance(value, AllExperts):
        return value.param
    if record := standing_for(value) or record_of(value):
        return record.param
    if not isinstance(value, torch.Tensor) or not is_dense(value):
        return None
    return value if isinstance(value, torch.nn.Parameter) else by_memory.get(_memory(value))
