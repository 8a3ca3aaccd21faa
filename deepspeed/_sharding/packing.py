"""Decides which parameters communicate together, from the module tree and sizes alone."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from .layout import runs


def group_by_module(
    root: nn.Module, sizes: Mapping[torch.Tensor, int], limit: int, is_leaf: Callable[[nn.Module], bool]
) -> list[list[torch.Tensor]]:
    """Split the parameters in `sizes` into groups of at most `limit` elements, in the order of the tree.

    A subtree that fits stays in one group, so a transformer block is split only if it must be, and then among groups
    of its own. A module's own parameters and a leaf's subtree are never split.
    """
    left = dict(sizes)

    def pieces(module: nn.Module) -> Iterator[tuple[list[torch.Tensor], int]]:
        below: list[torch.Tensor] = [param for param in module.parameters() if param in left]
        if sum(left[param] for param in below) <= limit or is_leaf(module):
            yield below, sum(left.pop(param) for param in below)
            return
        own: list[torch.Tensor] = [param for param in module.parameters(recurse=False) if param in left]
        inner = [(own, sum(left.pop(param) for param in own))]
        for child in module.children():
            inner += pieces(child)
        for run in runs((piece for piece in inner if piece[0]), limit):
            yield [param for piece in run for param in piece], limit + 1  # Full: nothing joins it further up.

    groups = [params for params, _ in pieces(root) if params]
    return groups + list(runs(left.items(), limit))  # Those that only the optimizer knows.
