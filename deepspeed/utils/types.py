"""The kinds of activation and of norm that clients name in their descriptions of a model."""

import enum


class ActivationFuncType(enum.IntEnum):
    """The activation of a feed-forward block."""

    UNKNOWN = 0
    GELU = 1
    ReLU = 2
    GATED_GELU = 3
    GATED_SILU = 4


class NormType(enum.IntEnum):
    """The normalization of a layer."""

    UNKNOWN = 0
    LayerNorm = 1
    GroupNorm = 2
    RMSNorm = 3


GATED_ACTIVATION_TYPES = [ActivationFuncType.GATED_GELU, ActivationFuncType.GATED_SILU]
