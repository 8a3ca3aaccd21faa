"""Splits a model in place. Parameters stay the same objects, so an optimizer that was made earlier still fits."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepspeed._comm import collectives as comm
from deepspeed._comm.experts import stacks
from deepspeed._comm.grid import Grid
from deepspeed._comm.host import RanksOutOfStep, host_group
from deepspeed._comm.splits import Split, splits
from deepspeed._comm.transport import as_bytes
from deepspeed._config.tensor_parallel import TensorParallelConfig
from deepspeed._config.training import DeepSpeedConfigError, parse_config
from deepspeed._sharding import flush_parameters, made_plain, record_of, shape_of
from deepspeed._utils.module_utils import Overlay
from deepspeed._utils.slices import width
from deepspeed._utils.torch_internals import hook_entry, set_data
from deepspeed.checkpoint.pretrained import give_memory

from .batches import Watch
from .hooks import Hooks
from .layout import HEAD_COUNTS, Layer, Layout, Region
from .rules import rules_for

_KV_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_WIDTHS = ("split_size", "all_head_size", "inner_dim", "hidden_size", "embed_dim")
_Change = tuple[Any, str, Any]  # An object, the name of an attribute, and a value.
_requests: "weakref.WeakKeyDictionary[nn.Module, TensorParallelConfig]" = weakref.WeakKeyDictionary()


def tp_model_init(
    model: nn.Module,
    tp_size: int,
    dtype: torch.dtype | None = None,
    config: Any = None,
    *,
    tp_group: dist.ProcessGroup | None = None,
    mpu: Any = None,
) -> nn.Module:
    """Have `initialize` split this model's layers among ranks. Returns the model.

    Args:
        model: It stays whole until then.
        tp_size: The number of ranks.
        dtype: A hint: the config decides the precision.
        config: A config or its path, whose `tensor_parallel` section is read.
        tp_group: Split among the ranks of this process group, and not among neighbours.
        mpu: Take the groups from this object.
    """
    if type(tp_size) is not int or tp_size < 1:
        raise ValueError(f"tp_size must be a whole number above 0, not {tp_size!r}")
    section = TensorParallelConfig() if config is None else parse_config(config).tensor_parallel
    _check_sizes(section.autotp_size, tp_size)
    section.autotp_size = tp_size
    section.tp.tp_group = tp_group or section.tp.tp_group
    section.tp.mpu = mpu or section.tp.mpu
    _requests[model] = section
    return model


def _check_sizes(configured: int, asked: int) -> None:
    if configured > 1 and configured != asked:
        raise DeepSpeedConfigError(f"tensor_parallel.autotp_size is {configured}, but the model is split {asked} ways")


def wanted_for(model: nn.Module, section: TensorParallelConfig) -> TensorParallelConfig:
    """The config's section, completed by what `tp_model_init` or an earlier engine has settled."""
    request = next((_requests[module] for module in model.modules() if module in _requests), None)
    split = (param for param in model.parameters() if param in splits and param not in stacks)
    if earlier := next((splits[param].group for param in split), None):
        request = TensorParallelConfig.model_validate({"autotp_size": earlier.size(), "tp": {"tp_group": earlier}})
    if request is None:
        return section
    _check_sizes(section.autotp_size, request.autotp_size)
    given = {key: getattr(section, key) for key in section.model_fields_set - {"autotp_size"}}
    return request.model_copy(update=given)


def split_model(
    model: nn.Module,
    config: TensorParallelConfig,
    grid: Grid,
    device: torch.device,
    optimizer: Any = None,
    allocate: bool = False,
) -> None:
    """Collective. Every rank ends with slices of its group's first rank's values.

    allocate: meta parameters get memory on the host, for a load to fill.
    """
    group = grid.get_tensor_model_parallel_group()
    params = list(model.parameters())
    if any(param in splits for param in params):
        return
    described = [(name, tuple(shape_of(param))) for name, param in model.named_parameters()]
    if any(other != described for other in host_group(group).exchange(described)):
        raise RanksOutOfStep("the ranks of a tensor-parallel group must build the same model, but they differ")
    layout = Layout(model, rules_for(model, config), group.size())
    flush_parameters(params)
    states = getattr(optimizer, "state", {})
    with torch.no_grad():
        for order, param in enumerate(params):
            split = Split(group, *layout.cuts[param], order) if param in layout.cuts else None
            blank = allocate and param.is_meta
            _cut(param, split, grid, device, states.get(param, {}))
            if blank:
                splits.pop(param, None)  # torch cannot move a tensor off the meta device while it is weakly referenced.
                give_memory(param)
                splits.update({param: split} if split else {})
        for buffer in model.buffers():
            if not buffer.is_meta and buffer.layout is torch.strided:
                buffer.copy_(_from_first_rank(buffer, group, device))
    _attach(model, layout, Hooks(group, device))


def _from_first_rank(values: Tensor, group: dist.ProcessGroup, device: torch.device) -> Tensor:
    moved = values.to(device).contiguous()
    if moved.numel():
        comm.broadcast(as_bytes(moved), dist.get_global_rank(group, 0), group)
    return moved.to(values.device)


def _cut(param: Tensor, split: Split | None, grid: Grid, device: torch.device, state: dict) -> None:
    """What `zero.Init` had sharded among all ranks is sharded anew among the replicas, one parameter at a time."""
    record = record_of(param)
    has_values = not (record.unloaded if record else param.is_meta)
    with made_plain(param, grid.replicas, device):
        values = param.data
        if has_values:
            values = _from_first_rank(values, grid.get_tensor_model_parallel_group(), device)
        if split is None:
            set_data(param, values)
            return
        splits[param] = split
        vars(param)["tensor_model_parallel"] = True  # This is Megatron's mark, by which the gradient norm counts it.
        state |= {key: split.take(v) for key, v in state.items() if torch.is_tensor(v) and v.shape == values.shape}
        grad = param.grad
        param.grad = None
        set_data(param, split.take(values))
        param.grad = None if grad is None else split.take(grad)


def _attach(model: nn.Module, layout: Layout, hooks: Hooks) -> None:
    rank = hooks.group.rank()
    Watch(model, hooks.group, hooks.device)
    for region in layout.regions:
        hooks.add_region(region)
        resize_attributes(region, rank)
    for layer in layout.loners:
        hooks.add_layer(layer)
        _change(_feature_counts(layer, rank, outside=True))
    for block in layout.blocks:
        hooks.add_block(block)
    for param in layout.summed:
        hooks.sum_gradient(param)
    for module in model.modules():
        if any(param in splits for param in module.parameters(recurse=False)):
            entries, key = hook_entry(module.register_load_state_dict_pre_hook(_take_slices))
            entries.move_to_end(key, last=False)  # type: ignore[attr-defined]  # Ahead of ZeRO's, which shards them.


def resize_attributes(region: Region, rank: int) -> None:
    """Make the counts of heads and features that a region's modules keep those of one rank."""
    region.originals += _change(_head_counts(region, rank))
    for layer in region.layers:
        region.originals += _change(_feature_counts(layer, rank, outside=False))


def _take_slices(module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    """`load_state_dict` accepts whole weights as well as this rank's slices."""
    for name, param in module.named_parameters(recurse=False):
        split = splits.get(param)
        values = state.get(prefix + name)
        if split and torch.is_tensor(values) and values.shape == split.whole_shape(shape_of(param)):
            state[prefix + name] = split.take(values)


def _change(changes: Iterable[_Change]) -> list[_Change]:
    """Returns what would undo them."""
    undo = []
    for holder, name, value in changes:
        undo.append((holder, name, holder.__dict__[name]))
        holder.__dict__[name] = value
    return undo


def _feature_counts(layer: Layer, rank: int, outside: bool) -> Iterator[_Change]:
    """A layer outside all regions still takes and gives whole activations, so only what it computes with changes."""
    base = layer.base
    own = layer.shares[rank]
    column = layer.rule.kind == "column"
    names = ["nf"] if column else []
    if not outside:
        names.append("out_features" if column else "in_features")
    yield from ((base, name, width(own)) for name in names if name in vars(base) and not layer.overlaps)
    if layer.embeds and not column and base.padding_idx is not None:
        [(low, high)] = own
        yield base, "padding_idx", base.padding_idx - low if low <= base.padding_idx < high else None


def _head_counts(region: Region, rank: int) -> Iterator[_Change]:
    """Attention modules reshape by the numbers that they keep, so those become this rank's."""
    if not region.heads:
        return
    heads, kv_heads = ((runs[-1][1], width([runs[rank]])) for runs in (region.heads, region.kv_heads))  # Old and new.
    changes = dict.fromkeys(HEAD_COUNTS, heads) | dict.fromkeys(_KV_COUNTS, kv_heads)
    changes |= dict.fromkeys(_WIDTHS, (region.row.shares[-1][-1][1], width(region.row.shares[rank])))
    changes["num_key_value_groups"] = heads[0] // kv_heads[0], heads[1] // kv_heads[1]
    for holder in region.holders:
        yield from ((holder, name, new) for name, (old, new) in changes.items() if vars(holder).get(name) == old)
        if "config" in vars(holder) and any(len(layer.shares[rank]) > 1 for layer in region.columns):
            counts = {"num_attention_heads": heads[1], "num_key_value_heads": kv_heads[1]}
            yield holder, "config", Overlay(holder.config, **counts)
