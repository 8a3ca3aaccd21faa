"""The most memory that tensors take in a loss over a long sequence, forward and backward, by the number of tiles."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

TOKENS, WIDTH, VOCABULARY = 8192, 64, 16384


def summed_loss(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(head(hidden), labels, reduction="sum")


def peak_mib(tiles: int) -> float:
    """From the CPU allocator's own record. With 0 tiles, the plain loss."""
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    hidden, labels = torch.randn(1, TOKENS, WIDTH, requires_grad=True), torch.randint(VOCABULARY, (1, TOKENS))
    with torch.autograd.profiler.profile(profile_memory=True) as record:
        if tiles:
            TiledFusedLogitsLoss.apply(summed_loss, head, hidden, labels, None, tiles, [head.weight], "sum").backward()
        else:
            summed_loss(head, hidden[0], labels[0]).backward()
    changes = sorted((e.start_ns(), e.nbytes()) for e in record.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes)) / 2**20


if __name__ == "__main__":
    for count in (0, 2, 8, 32):
        print(f"{count or 'no':>2} tiles: {peak_mib(count):7.0f} MiB")
