"""Turns a model on the meta device into one rank's part of it, with stand-ins for its collectives."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._comm.streams import Pending
from deepspeed._config.tensor_parallel import TensorParallelConfig
from deepspeed._parallel.expert.stacked import Dispatch, stacked_modules
from deepspeed._parallel.tensor.autotp import resize_attributes
from deepspeed._parallel.tensor.layout import Layout
from deepspeed._parallel.tensor.rules import CannotSplit, rules_for
from deepspeed._utils.slices import take

from .trace import exchanged


def _replace(parts: dict[Tensor, Tensor]) -> None:
    for param, part in parts.items():
        param.data = torch.empty_like(part, memory_format=torch.contiguous_format)


def _taking(spans: Any, _module: nn.Module, _args: tuple, output: Tensor) -> Tensor:
    return take(output, -1, spans)


def split_tensors(model: nn.Module, size: int) -> None:
    """As `autotp_size` does. Raises CannotSplit where that would, or where it would split no activations."""
    layout = Layout(model, rules_for(model, TensorParallelConfig()), size)
    if not layout.regions:
        raise CannotSplit("", "it has no pair of a column and a row layer")
    # Layers outside all regions are counted whole, which errs on the safe side.
    alone = {param for layer in layout.loners for param in layer.module.parameters()}
    cuts = {param: cut for param, cut in layout.cuts.items() if param not in alone}
    _replace({param: take(param.data, dim, shares[0]) for param, (dim, shares) in cuts.items()})
    for region in layout.regions:
        resize_attributes(region, rank=0)
        for layer in region.columns:
            if layer.overlaps:
                layer.module.register_forward_hook(functools.partial(_taking, layer.shares[0]))
    # An output is summed in the forward, and the gradient of the input, which is as large, in backward.
    for module in (*(region.row.module for region in layout.regions), *layout.blocks):
        module.register_forward_hook(lambda _module, _args, output: exchanged(output, 2 * (size - 1) / size))


class _EvenExchange:
    """As many rows arrive as leave."""

    def __init__(self, counts: Tensor, size: int) -> None:
        self.arriving = counts.view(size, -1)
        self.there = self.back = functools.partial(exchanged, sent=(size - 1) / size)

    def tracked(self, tensor: Tensor) -> Tensor:
        return tensor

    def start_there(self, rows: Tensor) -> tuple[Tensor, Pending]:
        return self.there(rows), Pending()


class _Dispatch(Dispatch):
    def __init__(self, module: nn.Module, size: int) -> None:
        self.size = size
        self._module = module
        self._earlier = None

    def _exchange(self, counts: Tensor, needs_gradients: bool) -> Any:
        return _EvenExchange(counts, self.size)


def expert_counts(model: nn.Module) -> set[int]:
    """How many experts each layer has, if `expert_parallel` can divide them."""
    return {vars(module)["num_experts"] for _, module in stacked_modules(model)}


def split_experts(model: nn.Module, size: int) -> set[Tensor]:
    """As `autoep_size` does, if the router is even. Returns the experts' parameters."""
    parts: dict[Tensor, Tensor] = {}
    for _, module in stacked_modules(model):
        count = vars(module)["num_experts"]
        stacks = [param for param in module.parameters() if param.dim() > 1 and len(param) == count]
        parts |= {param: param.data[: count // size] for param in stacks}
        vars(module)["forward"] = _Dispatch(module, size)
    _replace(parts)
    return set(parts)
