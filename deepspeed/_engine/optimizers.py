"""Builds the optimizer that a config names, and the view of it that `initialize` returns."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from deepspeed._config.training import DeepSpeedConfig, DeepSpeedConfigError
from deepspeed._sharding import Sharding
from deepspeed._utils.spelling import closest, did_you_mean
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.ops.optimizer import OnePassOptimizer

from .muon_groups import MUON_KEYS, build_muon
from .optimizer_wrappers import (
    BF16_Optimizer,
    DeepSpeedZeRoOffload,
    DeepSpeedZeroOptimizer,
    DeepSpeedZeroOptimizer_Stage3,
    FP16_Optimizer,
    FP16_UnfusedOptimizer,
)

_TORCH = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__ if name[0].isupper()}
del _TORCH["optimizer"]


def build_optimizer(
    config: DeepSpeedConfig, params: Any, on_host: bool, module: torch.nn.Module | None = None
) -> torch.optim.Optimizer:
    assert config.optimizer is not None
    kind = config.optimizer.type.lower()
    options = dict(config.optimizer.params)
    if "max_grad_norm" in options:
        raise DeepSpeedConfigError('optimizer.params.max_grad_norm is not supported; set "gradient_clipping" instead')
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    if kind == "muon":  # This means upstream's Muon, whose algorithm differs from that of torch.optim.Muon.
        _check_keys(options, MUON_KEYS, "Muon")
        return build_muon(params, module, options)
    cls: Callable[..., torch.optim.Optimizer]
    if kind in ("adam", "adamw"):
        decoupled = options.pop("adam_w_mode", True) or kind == "adamw"
        if options.pop("torch_adam", False):
            cls = torch.optim.AdamW if decoupled else torch.optim.Adam
        else:
            cls = DeepSpeedCPUAdam if on_host else FusedAdam
            options["adamw_mode" if on_host else "adam_w_mode"] = decoupled
    elif kind == "lamb":
        cls = FusedLamb
    elif kind == "lion":
        cls = DeepSpeedCPULion if on_host else FusedLion
    elif kind == "adagrad" and on_host and options.keys() <= inspect.signature(DeepSpeedCPUAdagrad).parameters.keys():
        cls = DeepSpeedCPUAdagrad
    elif kind in _TORCH:
        cls = _TORCH[kind]
    else:
        guesses = closest(kind, [*_TORCH, "lamb", "lion", "muon"], 0.6)
        raise DeepSpeedConfigError(
            f"optimizer.type {config.optimizer.type!r} is not supported{did_you_mean(guesses) or '.'} Use Adam, AdamW, "
            "Adagrad, Lamb, Lion, Muon or a class of torch.optim, or pass an optimizer to initialize()."
        )
    _check_keys(options, list(inspect.signature(cls).parameters)[1:], cls.__name__)
    return cls(params, **options)


def _check_keys(options: dict[str, Any], known: list[str], name: str) -> None:
    for key in options.keys() - set(known):
        suggestion = did_you_mean(closest(key, known, 0.6))
        raise DeepSpeedConfigError(f"optimizer.params.{key} is no argument of {name}{suggestion}")


def client_view(sharding: Sharding, config: DeepSpeedConfig) -> Any:
    """The optimizer that `initialize` returns. Its class matters, because clients tell the stages apart by it."""
    updater = sharding.updater
    if updater is None:
        return DeepSpeedZeRoOffload(sharding) if sharding.stage == 3 else None
    optimizer = updater.optimizer
    if sharding.stage == 3:
        return DeepSpeedZeroOptimizer_Stage3(updater, sharding)
    if sharding.stage:
        return DeepSpeedZeroOptimizer(updater)
    if config.fp16.enabled:
        fused = isinstance(optimizer, OnePassOptimizer)
        return FP16_Optimizer(updater) if fused else FP16_UnfusedOptimizer(updater)
    return BF16_Optimizer(updater) if config.bf16.enabled else optimizer
