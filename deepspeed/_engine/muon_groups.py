"""Divides a model's parameters between Muon and its Adam, as the config's "Muon" asks."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._config.training import DeepSpeedConfigError
from deepspeed._sharding import shape_of
from deepspeed.ops.muon import ADAM_DEFAULTS, MUON_DEFAULTS, MuonWithAuxAdam
from deepspeed.ops.whole import Group

MUON_KEYS = [*MUON_DEFAULTS, *ADAM_DEFAULTS, "muon_lr", "adam_lr", "adam_w_mode", "torch_adam", "per_head_muon"]
_HALVES = (("muon", MUON_DEFAULTS), ("adam", ADAM_DEFAULTS))


def build_muon(params: Iterable[Any], module: nn.Module | None, options: Group) -> MuonWithAuxAdam:
    module = nn.Module() if module is None else module
    for name, param in module.named_parameters():
        # A tied parameter is judged by its shared name, so that all stages of a pipeline choose alike.
        name = vars(param).get("ds_tied_as", name)
        hidden = "embed" not in name.lower() and "lm_head" not in name.lower()
        vars(param).setdefault("use_muon", hidden and len(shape_of(param)) > 1)
    if options.get("per_head_muon"):
        _mark_heads(module)
    entries = list(params)
    given = [entry for entry in entries if isinstance(entry, dict)]
    if loose := [entry for entry in entries if not isinstance(entry, dict)]:
        given.append({"params": loose})
    groups: list[Group] = []
    for index, group in enumerate(given):
        name = group.get("name") or (f"group{index}" if len(given) > 1 else "")
        groups += _halves(group, name and f"{name}-", options)
    groups = groups or [{"params": [], "use_muon": False}]  # A stage of a pipeline may have nothing to train.
    decoupled = options.get("adam_w_mode", True)
    adam = None
    if options.get("torch_adam"):
        adam = torch.optim.AdamW if decoupled else torch.optim.Adam
    return MuonWithAuxAdam(groups, adam, adam_w_mode=decoupled)


def _halves(group: Group, prefix: str, options: Group) -> Iterable[Group]:
    """Split one group into a group for Muon and a group for Adam. An empty one is left out."""
    params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    marks = [group.get("use_muon", getattr(param, "use_muon", None)) for param in params]
    if None in marks:
        raise DeepSpeedConfigError(
            f"Muon chooses its parameters by name, but {marks.count(None)} of model_parameters have none in the model. "
            "Set `param.use_muon` to True or False on them."
        )
    foreign = {key: value for key, value in group.items() if key not in MUON_DEFAULTS | ADAM_DEFAULTS}
    for half, keys in _HALVES:
        settings = dict(options)
        if f"{half}_lr" in options:
            settings["lr"] = options[f"{half}_lr"]
        settings.update(group)
        if chosen := [param for param, mark in zip(params, marks, strict=True) if bool(mark) == (half == "muon")]:
            own = {key: settings[key] for key in keys if key in settings}
            yield {**foreign, **own, "params": chosen, "use_muon": half == "muon", "name": f"{prefix}{half}-params"}


def _mark_heads(module: nn.Module) -> None:
    """Mark the projections that Muon treats head by head: those whose name and rows fit the model's config."""
    config = getattr(module, "config", None)
    config = getattr(config, "text_config", config)
    marked = False
    for path, layer in module.named_modules():
        holder, _, name = path.rpartition(".")
        for param in layer.parameters(recurse=False):
            if vars(param)["use_muon"] and len(shape := shape_of(param)) == 2:
                layouts = _head_layouts(name.lower(), module.get_submodule(holder), config)
                if heads := next((count for count, width in layouts if count * width == shape[0]), None):
                    vars(param)["muon_num_heads"] = heads
                    marked = True
    if not marked:
        raise DeepSpeedConfigError(
            "optimizer.params.per_head_muon found no separate projection of queries, keys or values that fits the "
            "head counts in `model.config`. Leave it out, and set `param.muon_num_heads` where it should apply."
        )


def _number(holder: Any, names: str) -> int:
    """The first of the space-separated attributes that is an integer, or 0."""
    return next((value for name in names.split() if type(value := getattr(holder, name, None)) is int), 0)


def _head_layouts(name: str, attention: nn.Module, config: Any) -> list[tuple[int, int]]:
    """The numbers of heads, with their widths, that a layer of this name may have."""
    queries = name.startswith(("q_proj", "q_b_proj", "query", "wq")) and not name.startswith(("query_key", "wqkv"))
    keys = name.startswith(("k_proj", "key", "wk"))
    values = name.startswith(("v_proj", "value", "wv"))
    if type(attention).__name__ == "KimiDeltaAttention":  # The config describes the model's other kind of attention.
        counts = "num_v_heads " * values + "num_k_heads " * (keys or values) + "num_heads"
        width = _number(attention, f"head_{'v' if values else 'k'}_dim head_dim")
        return [(_number(attention, counts), width)] if queries or keys or values else []
    read = functools.partial(_number, config)
    heads = read("num_attention_heads num_heads n_head n_heads attention_heads")
    width = read("head_dim") or read("hidden_size") // max(heads, 1)
    latent = read("qk_nope_head_dim")
    if queries:
        return [(heads, width), (heads, latent + read("qk_rope_head_dim"))]
    if keys or values:
        return [(read("num_key_value_heads num_kv_heads n_kv_heads n_head_kv") or heads, width)]
    return [(heads, latent + read("v_head_dim"))] if name.startswith("kv_b_proj") else []
