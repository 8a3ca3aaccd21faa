"""Which tensors of a 16-bit model stay in fp32, such as the bias that routes DeepSeek's tokens."""

import fnmatch
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


def kept_in_fp32(root: nn.Module, dtype: torch.dtype | None, patterns: Sequence[str] | None = None) -> set[Tensor]:
    """The parameters and buffers that have one of the patterns anywhere in their name. `*` stands for any text.

    Without patterns, each of transformers' models in the tree names its own, as it does for `from_pretrained`.
    """
    if dtype not in (torch.float16, torch.bfloat16):
        return set()
    if patterns is not None:
        return set(_matching(root, patterns))
    lists = ["_keep_in_fp32_modules_strict"]
    if dtype is torch.float16:
        lists.append("_keep_in_fp32_modules")
    kept: set[Tensor] = set()
    for module in root.modules():
        kept.update(_matching(module, [pattern for name in lists for pattern in getattr(module, name, None) or ()]))
    return kept


def is_castable(tensor: Tensor) -> bool:
    """A float of less than 16 bits, or one with a `quant_state`, is quantized. Only its module can interpret it."""
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1 and not hasattr(tensor, "quant_state")


def _matching(module: nn.Module, patterns: Sequence[str]) -> Iterator[Tensor]:
    if not patterns:
        return
    for name, tensor in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
        if is_castable(tensor) and any(fnmatch.fnmatchcase(name, f"*{pattern}*") for pattern in patterns):
            yield tensor
