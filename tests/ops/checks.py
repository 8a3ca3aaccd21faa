"""What every build of the kernels is put through."""

import itertools

import torch

from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.moments import QuantizedMoment

EDGE_SIZES = [0, 1, 3, 100_003, 0, *(2**power + more for power in range(5, 14) for more in (-1, 0, 1))]
LEAN_SIZE = 6003
# The dtypes of a parameter and of its state.
LEAN_FORMS = [
    (torch.float32, torch.uint8),
    (torch.float16, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.uint8),
]


def many_sizes():
    return [0] * 200 + (torch.rand(3000) ** 4 * 9000).int().tolist() + [0] * 200


def check_conversions(half):
    """Every 16-bit value is read exactly, and floats at and beside each tie are rounded as torch rounds them."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)
    finite = values[values.isfinite()]
    ordered = finite.float().unique()
    ties = torch.cat([ordered[:-1] / 2 + ordered[1:] / 2, torch.tensor([65520.0, -1e30, 3.4e38])])
    floats = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
    rounded, adopted, overflowed = floats.clone(), torch.ones(len(finite)), torch.ones(70)
    weights = {rounded: floats.to(half), adopted: finite.clone(), overflowed: overflowed.to(half)}
    grads = {master: torch.zeros_like(master) for master in weights}
    grads[overflowed] = torch.tensor([torch.nan, torch.inf] * 35, dtype=half)
    DeepSpeedCPUAdam(list(weights)).step(grads=grads, weights=weights)
    assert torch.equal(rounded, floats) and torch.equal(weights[rounded], floats.to(half))
    assert torch.equal(adopted, finite.float()) and torch.equal(weights[adopted], finite)
    assert weights[overflowed].isnan().all()


def check_smallest_edits(half):
    """A lone edit of one step up or down is seen, even where the master lies halfway between the two values."""
    lower = torch.tensor([1.0, -3.0, 0.0]).to(half).view(torch.int16)
    lower = torch.cat([lower, lower + 1])
    ties = (lower.view(half).float() + (lower + 1).view(half).float()) / 2
    master = ties.repeat_interleave(256)
    weight, expected = master.to(half), master.clone()
    nearest = ties.to(half).view(torch.int16)
    weight[::256] = torch.where(nearest == lower, lower + 1, lower).view(half)
    expected[::256] = weight[::256]
    DeepSpeedCPUAdam([master]).step(grads={master: torch.zeros_like(master)}, weights={master: weight})
    assert torch.equal(master, expected)


def stepped_in_buffers(optimizer, device, sizes, grad_dtype, half):
    """Steps tensors that lie in flat buffers, each at another offset, with a gap after every tensor."""
    generator = torch.Generator().manual_seed(1)
    starts = list(itertools.accumulate((size + 1 for size in sizes), initial=0))

    def buffer(offset, dtype):
        return torch.randn(offset + starts[-1], generator=generator).to(dtype).to(device)[offset:]

    def cut(flat):
        return [flat[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    master, weight = buffer(1, torch.float32), buffer(2, half or torch.float32).zero_()
    weight.copy_(master)
    params = cut(master)
    instance = optimizer(params, lr=0.1, weight_decay=0.1)
    for _ in range(2):
        weight[::97] *= 2
        grads, weights = (dict(zip(params, cut(flat), strict=True)) for flat in (buffer(3, grad_dtype), weight))
        instance.step(grads=grads, weights=weights if half else None, grad_factor=0.7)
    states = [instance.state[param][key] for key in optimizer.STATES for param in params]
    return torch.cat([master, weight.float(), *states]).cpu()


def lean_state(key, size, dtype, device=None):
    """Zeros. `torch.uint8` stands for a moment in 8 bits."""
    if dtype is torch.uint8:
        return QuantizedMoment.zeros(size, key, lambda length, dtype: torch.empty(length, dtype=dtype, device=device))
    return torch.zeros(size, dtype=dtype, device=device)


def stepped_lean(optimizer, device, dtype, moments, cuts=(8, 64, 72, 2048, 2248)):
    """The bits of one tensor and its state after steps with stochastic rounding, taken on its pieces."""
    generator = torch.Generator().manual_seed(2)
    size = LEAN_SIZE

    def noise(dtype):
        """Of many magnitudes, fp16's subnormals among them, with zeros, and at an odd address."""
        values = torch.randn(size + 1, generator=generator) * torch.rand(size + 1, generator=generator) ** 12
        values[::13] = 0
        return values.to(dtype).to(device)[1:]

    whole = noise(dtype)
    weight = whole.bfloat16()
    states = {key: lean_state(key, size, moments, device) for key in optimizer.STATES}
    spans = [slice(start, stop) for start, stop in itertools.pairwise([0, *cuts, size])]
    pieces = {whole[span]: span for span in spans}
    instance = optimizer(list(pieces), lr=1e-3, weight_decay=0.1)
    for piece, span in pieces.items():
        instance.state[piece] = {key: state[span] for key, state in states.items()}
    for _ in range(3):
        weight[::97] *= 2
        grad = noise(torch.bfloat16 if dtype is torch.float32 else dtype)
        instance.step(
            grads={piece: grad[span] for piece, span in pieces.items()},
            weights={piece: weight[span] for piece, span in pieces.items()} if dtype is torch.float32 else None,
            grad_factor=0.7,
            counters={piece: 2**32 - 3000 + span.start for piece, span in pieces.items()},
        )
    return torch.cat([each.float() for each in (whole, weight, *states.values())]).cpu().view(torch.int32)
