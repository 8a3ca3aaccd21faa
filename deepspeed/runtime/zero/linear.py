"""Upstream's linear layer for stage 3. torch's own serves here, since autograd never keeps a gathered weight."""

from torch import nn
from torch.nn.functional import linear as zero3_linear_wrap

__all__ = ["LinearFunctionForZeroStage3", "LinearModuleForZeroStage3", "zero3_linear_wrap"]


class LinearModuleForZeroStage3(nn.Linear):
    """`torch.nn.Linear`."""


class LinearFunctionForZeroStage3:
    """`torch.nn.functional.linear`, in the form of an autograd function."""

    apply = staticmethod(zero3_linear_wrap)
