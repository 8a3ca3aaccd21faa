"""Decides which parameters communicate together, from the module tree and sizes alone.

A *block* is a repeated layer, with all that is in it. Stage 3 gathers a block as one, so that a step issues a few large
collectives, and a compiled block has no gather in its middle.
"""

import collections
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from deepspeed._utils.wrappers import plain_parameters

from .layout import runs

_LISTS = (nn.ModuleList, nn.ModuleDict)  # These are never called, so they cannot be blocks themselves.
_CONTAINERS = (*_LISTS, nn.Sequential)
# A repeated module that has repeated layers of its own, and more than this share of the model, is a stack of blocks,
# as T5's encoder and a vision model's stages are. With a smaller share it is a block, as a layer of experts is.
_LARGEST_SHARE = 1 / 3


def find_blocks(root: nn.Module, sizes: Mapping[torch.Tensor, int], limit: int) -> set[nn.Module]:
    """The outermost repeated layers that have at most `limit` of the elements in `sizes`.

    A module whose class sets `gathers_in_parts` is never inside a block.
    """
    total = sum(sizes.values())
    blocks: set[nn.Module] = set()

    def is_block(module: nn.Module) -> bool:
        size = sum(sizes.get(param, 0) for param in plain_parameters(module))
        if isinstance(module, _LISTS) or size > limit:
            return False
        if any(getattr(type(inner), "gathers_in_parts", False) for inner in module.modules()):
            return False
        is_stack = size > _LARGEST_SHARE * total and any(len(_repeated(inner)) > 1 for inner in module.modules())
        return not is_stack

    def visit(module: nn.Module) -> None:
        repeated = _repeated(module)
        for child in module.children():
            if child in repeated and is_block(child):
                blocks.add(child)
            else:
                visit(child)

    visit(root)
    return blocks


def block_limit(device_memory: int, dtype: torch.dtype) -> int:
    """The default for the largest block. Some five buffers of its size are alive at once, beside the model's state."""
    return device_memory // 16 // dtype.itemsize


def merged_size(bucket: int, prefetch: int, live: int) -> int:
    """The size up to which small blocks are gathered together.

    One group is in use while the next arrives, and a whole number of groups fills a bucket.
    """
    most = min(bucket, prefetch, live // 2)
    return bucket // -(-bucket // most) if most else 0


def _repeated(module: nn.Module) -> set[nn.Module]:
    """The children that are layers: those of a container, or else those with parts and a sibling of their class."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    if isinstance(module, _CONTAINERS):
        return set(children)
    composite = [child for child in children if next(child.children(), None) is not None]
    counts = collections.Counter(map(type, composite))
    return {child for child in composite if counts[type(child)] > 1}


def group_by_module(
    root: nn.Module, sizes: Mapping[torch.Tensor, int], limit: int, is_whole: Callable[[nn.Module], bool]
) -> list[list[torch.Tensor]]:
    """Split the parameters in `sizes` into groups of at most `limit` elements, in the order of the tree.

    A subtree that fits stays in one group. A module's own parameters, and the subtree of one that `is_whole`, are never
    split, whatever their size.
    """
    left = dict(sizes)

    def pieces(module: nn.Module) -> Iterator[tuple[list[torch.Tensor], int]]:
        below: list[torch.Tensor] = [param for param in plain_parameters(module) if param in left]
        if sum(left[param] for param in below) <= limit or is_whole(module):
            yield below, sum(left.pop(param) for param in below)
            return
        own: list[torch.Tensor] = [param for param in plain_parameters(module, recurse=False) if param in left]
        inner = [(own, sum(left.pop(param) for param in own))]
        for child in module.children():
            inner += pieces(child)
        for run in runs((piece for piece in inner if piece[0]), limit):
            # The run is reported as too large, so that nothing joins it further up the tree.
            yield [param for piece in run for param in piece], limit + 1

    groups = [params for params, _ in pieces(root) if params]
    outside_the_module = runs(left.items(), limit)
    return [*groups, *outside_the_module]
