"""ZeRO++: collectives whose values travel as small integers, with one scale for each block. Only the wire is lossy.

A message is a row of records. A record is a block's integers, followed by its largest magnitude in fp32:

    weights     128 values of 8 bits    132 bytes, which is 0.52 of bf16
    gradients   128 values of 6 bits    100 bytes, which is 0.39 of bf16

With 4 bits, a gradient below a fourteenth of its block's largest would round to zero in every step, and Adam would
never move its weight. A NaN or inf spreads to its block, so an overflow is still found.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .streams import Pending
from .transport import Transport, deliver

BLOCK = 128
WEIGHT_BITS = 8
GRADIENT_BITS = 6
_MOST_BLOCKS = 1 << 16  # This many are converted at a time, which bounds the temporaries.


def encode(values: Tensor, bits: int) -> Tensor:
    """The records of a flat tensor, whose length is a multiple of the block."""
    blocks = values.view(-1, BLOCK)
    levels = 2 ** (bits - 1) - 1
    records = torch.empty(len(blocks), BLOCK * bits // 8 + 4, dtype=torch.uint8, device=values.device)
    for part, out in zip(blocks.split(_MOST_BLOCKS), records.split(_MOST_BLOCKS), strict=True):
        largest = torch.linalg.vector_norm(part, torch.inf, dim=1, keepdim=True).float()
        steps = part.div(largest).nan_to_num_(0, 0, 0).mul_(levels).round_().add_(levels).to(torch.uint8)
        out[:, :-4] = steps if bits == 8 else _pack(steps)
        out[:, -4:] = largest.view(torch.uint8)
    return records


def decode(records: Tensor, bits: int, out: Tensor, add: bool = False) -> None:
    levels = 2 ** (bits - 1) - 1
    for part, blocks in zip(records.split(_MOST_BLOCKS), out.view(-1, BLOCK).split(_MOST_BLOCKS), strict=True):
        steps = part[:, :-4] if bits == 8 else _unpack(part[:, :-4])
        centred = steps.sub(levels).view(torch.int8)
        step = part[:, -4:].view(torch.float32) / levels
        if add:
            blocks.addcmul_(centred, step)
        else:
            torch.mul(centred, step, out=blocks)


def _pack(steps: Tensor) -> Tensor:
    """The last quarter of a block goes, two bits at a time, into the spare bits of the other three."""
    *firsts, last = steps.chunk(4, dim=1)
    return torch.cat([first | (last >> 2 * index << 6) for index, first in enumerate(firsts)], dim=1)


def _unpack(packed: Tensor) -> Tensor:
    low, middle, high = (packed >> 6).chunk(3, dim=1)
    return torch.cat([packed & 63, low | middle << 2 | high << 4], dim=1)


def as_received(values: Tensor) -> Tensor:
    """What a gather makes of weights."""
    received = torch.empty_like(values)
    decode(encode(values, WEIGHT_BITS), WEIGHT_BITS, received)
    return received


def all_gather(transport: Transport, full: Tensor, own: Tensor, bits: int = WEIGHT_BITS) -> Pending:
    """A rank's own chunk is rounded too, so that all ranks compute with the same values."""
    sent = encode(own, bits)
    records = transport.empty(transport.size * sent.numel(), torch.uint8)
    pending = transport.all_gather(records, sent.view(-1))

    def finish() -> None:
        pending.wait()
        with torch.inference_mode(False):
            decode(records.view(-1, sent.shape[1]), bits, full)

    return Pending(finish)


class QuantizedSums:
    """Stands in for a transport where gradients are summed. A value is rounded once, however many ranks add to it.

    Every rank sends each other its chunk, and adds up what it gets. Between nodes that would send far more than a ring
    does, so the ranks of a node first sum exactly among themselves.

    across: the ranks that exchange quantized values. within: those of this node, if they come first.
    """

    def __init__(self, across: Transport, within: Transport | None = None) -> None:
        self._across = across
        self._within = within

    def reduce_scatter(self, buffer: Tensor, out: Tensor, add: bool) -> Pending:
        nodes = self._across.size
        width = len(out)
        if self._within:
            by_place = buffer.view(nodes, self._within.size, width).transpose(0, 1).reshape(-1)
            buffer = self._within.empty(nodes * width, buffer.dtype)
            self._within.reduce_scatter(by_place, buffer, add=False).wait()
        rows = buffer.view(nodes, width)
        # This rank's own row does not travel, so it stays exact.
        total = _padded(rows[self._across.rank]).to(torch.float32, copy=True)
        sent = encode(_padded(rows), GRADIENT_BITS)
        received = torch.empty_like(sent)
        pending = self._across.all_to_all(sent, received)

        def finish() -> None:
            pending.wait()
            for rank, records in enumerate(received.chunk(nodes)):
                if rank != self._across.rank:
                    decode(records, GRADIENT_BITS, total, add=True)
            deliver(total[:width], out, add)

        return Pending(finish)

    def all_reduce(self, buffer: Tensor) -> Pending:
        """All ranks end with the same bits. The sums are rounded a second time, on their way back."""
        whole = _padded(buffer, self._across.size * BLOCK)
        own = whole.new_empty(len(whole) // self._across.size)
        pending = self.reduce_scatter(whole, own, add=False)

        def finish() -> None:
            pending.wait()
            all_gather(self._across, whole, own, GRADIENT_BITS).wait()
            buffer.copy_(whole[: len(buffer)])

        return Pending(finish)


def _padded(rows: Tensor, multiple: int = BLOCK) -> Tensor:
    missing = -rows.shape[-1] % multiple
    return functional.pad(rows, (0, missing)) if missing else rows
