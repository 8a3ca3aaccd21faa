"""bitsandbytes' 4- and 8-bit layers. Their packed weight is a parameter like any other, but its scales lie beside it.

The scales are small, so every rank keeps them whole.
"""

from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._comm.transport import Transport

from .parameter import record_of


def adopt_layers(root: nn.Module, device: torch.device, shards: bool) -> None:
    """Prepare the layers in a model for packing."""
    for module in root.modules():
        weight: Any = module._parameters.get("weight")
        if weight is None or weight.requires_grad or record_of(weight):
            continue
        if hasattr(weight, "bnb_quantized"):
            _adopt_4_bits(module, weight, device, shards)
        elif _is_8_bits(module):
            _adopt_8_bits(module, weight, device)


def _adopt_4_bits(module: Any, weight: Any, device: torch.device, shards: bool) -> None:
    if not weight.bnb_quantized:
        weight.to(device)  # This quantizes it in place.
    weight.quant_state.to(device)
    if shards:  # For evaluation on a CPU, the layer would put a weight of another shape in place of its own.
        module.support_avx512bf16_for_cpu = False
    if not any(getattr(hook, "hook", None) is _load_scales for hook in module._load_state_dict_pre_hooks.values()):
        module.register_load_state_dict_pre_hook(_load_scales)


def _adopt_8_bits(module: Any, weight: Any, device: torch.device) -> None:
    if weight.dtype is not torch.int8:
        weight.to(device)  # This quantizes it in place.
    scales = module.state.SCB if weight.SCB is None else weight.SCB
    module.state.SCB = weight.SCB = scales.to(device)
    module.state.CB = weight.CB = None


def _is_8_bits(module: Any) -> bool:
    weight = module._parameters.get("weight")
    return hasattr(weight, "SCB") and hasattr(module, "state") and not weight.has_fp16_weights


def reconnect_layers(root: nn.Module) -> None:
    """After packing. An 8-bit layer computes with `state.CB`, which must not be a whole copy of a sharded weight."""
    modules: Any = root.modules()
    for module in filter(_is_8_bits, modules):
        module.state.CB = module.weight.detach()


def share_scales(weight: Any, holders: Transport) -> None:
    """Collective. All ranks start from the first rank's weight, so they need its scales too."""
    scales: list[Tensor | None] = [vars(weight).get("SCB")]
    state = vars(weight).get("quant_state")
    while hasattr(state, "absmax"):
        scales += [state.absmax, state.offset]
        state = state.state2
    for scale in scales:
        if torch.is_tensor(scale) and holders.size > 1:
            holders.broadcast(scale.view(-1), 0).wait()


def _load_scales(module: Any, entries: dict, prefix: str, *_: Any) -> None:
    """A 4-bit layer lists its scales in its state dict, but does not load them."""
    keys = [key for key in entries if key.startswith(f"{prefix}weight.")]
    if keys:
        weight = module.weight
        scales = {key.removeprefix(f"{prefix}weight."): entries.pop(key) for key in keys}
        module.quant_state = weight.quant_state = type(weight.quant_state).from_dict(scales, weight.device)
