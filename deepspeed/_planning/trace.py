"""Runs one forward and backward on the meta device, and counts the bytes that its tensors would hold.

So the figures follow the model's own code: its logits and loss, its experts, and what checkpointing recomputes.
"""

import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Arrival(NamedTuple):
    """A parameter's gradient is complete. It counts in `live`, and no longer afterwards."""

    param: Tensor
    peak: int  # Since the arrival before, or the start.
    live: int


class _Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.arrivals: list[Arrival] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype == torch.bool:
            return True  # Models ask whether all tokens are real, or all belong to one document.
        if func.name() == "aten::_grouped_mm":  # Its meta kernel knows only bf16. Older torch lacks it.
            left, right = (operand.to(torch.bfloat16) for operand in args[:2])
            result = func(left, right, *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for tensor in tree_leaves((args, kwargs)) if torch.is_tensor(tensor)}
        for storage in {t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t) and t.is_meta} - given:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self.live += nbytes
        self.peak = max(self.peak, self.live)

    def arrived(self, param: Tensor) -> None:
        self.arrivals.append(Arrival(param, self.peak, self.live))
        param.grad = None
        self.peak = self.live


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Keeps what a fused kernel does. On the meta device torch would keep every score."""
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype)
    return _Attention.apply(query, key, value, attn_mask)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        *batch, heads, length, _ = query.shape
        output = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)


def _inputs(model: Any, micro_batch: int, seq_len: int) -> dict[str, Any]:
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    ids = torch.zeros(micro_batch, seq_len, dtype=torch.long, device="meta")
    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted else {}
    if model.main_input_name == "input_ids":
        inputs["input_ids"] = ids
    elif model.main_input_name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        shape = (micro_batch, getattr(config, "num_channels", 3), side, side)
        inputs["pixel_values"] = torch.zeros(shape, dtype=model.dtype, device="meta")
    else:
        raise ValueError(f"the config does not tell the shape of {model.main_input_name}")
    if "labels" in accepted and model.get_output_embeddings() is not None:
        inputs["labels"] = ids
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return inputs


def _loss(output: Any) -> Tensor:
    """The outputs are let go before backward, as Trainer does."""
    first = next(each for each in tree_leaves(output) if torch.is_tensor(each) and each.requires_grad)
    return first.sum() if first.dim() else first


def trace(model: Any, micro_batch: int, seq_len: int) -> list[Arrival]:
    """For a batch without padding."""
    ledger = _Ledger()
    functional = torch.nn.functional
    hooks = [p.register_post_accumulate_grad_hook(ledger.arrived) for p in model.parameters() if p.requires_grad]
    # A function mode would be off while checkpointing recomputes.
    attention = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = _fused_attention
    try:
        with ledger, torch.enable_grad():
            _loss(model.train()(**_inputs(model, micro_batch, seq_len))).backward()
    finally:
        functional.scaled_dot_product_attention = attention
        for hook in hooks:
            hook.remove()
    return ledger.arrivals


def assume(model: Any, nbytes: int) -> list[Arrival]:
    """In place of a trace: activations of a given size, which last through backward."""
    params = [param for param in model.parameters() if param.requires_grad]
    return [Arrival(param, nbytes + param.nbytes, nbytes + param.nbytes) for param in reversed(params)]
