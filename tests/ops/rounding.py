"""Checks of the 16-bit conversions, for every build of the kernels."""

import torch

from deepspeed.ops.adam import DeepSpeedCPUAdam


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
