"""What a transformers model does besides plain attention, and whether Ulysses can do the same."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._utils.logging import warn_once


def check_config(config: Any) -> None:
    for key in ("is_encoder_decoder", "attention_chunk_size", "alibi"):
        if getattr(config, key, None):
            raise NotImplementedError(f"Ulysses does not support a model with `{key}`")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        warn_once(
            f"Ulysses joins the ranks' tokens only in attention. The layers {sorted(others)} see each share alone"
        )


def check_rotary(config: Any, reaches: list[int]) -> None:
    """Refuse lengths at which the ranks would compute different rotary tables.

    Some tables depend on the largest position, and each rank's model sees only the positions of its own share.
    """
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    kind = rope.get("rope_type")
    if kind == "longrope":
        limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        differ = min(reaches) <= limit < max(reaches)
    elif kind == "dynamic":
        limit = config.max_position_embeddings
        differ = max(reaches) > limit and len(set(reaches)) > 1
    if kind in ("longrope", "dynamic") and differ:
        raise NotImplementedError(
            f"Beyond {limit} positions, the rope_type {kind!r} would give Ulysses' ranks different rotary tables. "
            "Use shorter sequences, or a rope_type that does not depend on the length"
        )


@functools.cache
def _declares_window(config_class: type) -> bool:
    return "sliding_window" in inspect.signature(config_class).parameters


def window_of(module: nn.Module, options: dict[str, Any]) -> int | None:
    """The layer's sliding window, or None.

    Most models pass it to the attention function. Some put it only in their mask, which covers just this rank's share,
    so then it is read from the config.
    """
    config: Any = getattr(module, "config", None)
    if "sliding_window" in options or config is None or not _declares_window(config.__class__):
        return options.get("sliding_window")
    kinds = getattr(config, "layer_types", None)
    index = getattr(module, "layer_idx", None)
    slides = not kinds or index is None or kinds[index] == "sliding_attention"
    return config.sliding_window if slides and config.sliding_window else None


def in_windows(attend: Callable[..., Tensor], inputs: list[Tensor], window: int, causal: bool) -> Tensor:
    """Attend one block of queries at a time, so that no mask grows with the length. Tokens are dimension 1."""
    (query, key, value) = inputs
    outputs = []
    for start in range(0, query.shape[1], window):
        block = query[:, start : start + window]
        first = max(start - window + 1, 0)
        seen = slice(first, start + (window if causal else 2 * window - 1))
        mask = torch.ones(block.shape[1], key[:, seen].shape[1], dtype=torch.bool, device=query.device)
        mask.triu_(start - first - window + 1).tril_(start - first + (0 if causal else window - 1))
        outputs.append(attend(block, key[:, seen], value[:, seen], mask[None, None]))
    return torch.cat(outputs, 1)
