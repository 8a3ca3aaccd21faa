"""Which optimizers can be sharded, and which parameters are."""

import torch

from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.ops.whole import WholeTensorOptimizer

# By class name, since most come from libraries that need not be installed.
_ELEMENTWISE = {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
_NEED_WHOLE_TENSORS = ("adafactor", "galore", "lamb", "lars", "lbfgs", "muon", "novograd", "shampoo", "soap")


class ZeRORuntimeException(RuntimeError):
    pass


def is_zero_param(parameter: object) -> bool:
    """Whether stage 3 or `zero.Init` manages it."""
    return isinstance(parameter, torch.Tensor) and hasattr(parameter, "ds_id")


def check_shardable(optimizer: torch.optim.Optimizer, allow_untested: bool) -> None:
    """A rank's optimizer sees flat ranges, which gives the right result only if it treats each element alone."""
    if isinstance(optimizer, WholeTensorOptimizer):  # Or if it asks the other ranks for the rest; see whole_tensors.py.
        if auxiliary := getattr(optimizer, "aux_optimizer", None):
            check_shardable(auxiliary, allow_untested)
        return
    name, lineage = type(optimizer).__name__, [cls.__name__ for cls in type(optimizer).__mro__]
    if any(word in ancestor.lower() for ancestor in lineage for word in _NEED_WHOLE_TENSORS):
        raise ZeRORuntimeException(
            f"{name} computes on whole matrices, and ZeRO stages 1 to 3 and tensor parallelism give it pieces of them, "
            "so its result would be wrong. Use stage 0 alone, an element-wise optimizer such as AdamW, or the "
            'optimizer.type "Lamb" or "Muon" of the config.'
        )
    if not (allow_untested or isinstance(optimizer, OnePassOptimizer) or _ELEMENTWISE.intersection(lineage)):
        raise ZeRORuntimeException(
            f"{name} is untested with ZeRO, which gives it flat pieces of the parameters. If it updates each element "
            'independently, set "zero_allow_untested_optimizer": true in the config.'
        )
