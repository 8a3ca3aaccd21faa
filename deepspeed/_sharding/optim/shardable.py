"""Which optimizers can be sharded, and which parameters are."""

import torch

from deepspeed._utils.logging import warn_once
from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.ops.whole import WholeTensorOptimizer

from .trial import Verdict, try_splitting

_ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_TRUSTED = tuple(getattr(torch.optim, name) for name in _ELEMENTWISE)
# Some methods use whole matrices only above a size, or after more steps, than a trial reaches.
_NEED_WHOLE_TENSORS = ("adafactor", "galore", "lamb", "lars", "lbfgs", "muon", "novograd", "shampoo", "soap")


class ZeRORuntimeException(RuntimeError):
    pass


def is_zero_param(parameter: object) -> bool:
    """Whether stage 3 or `zero.Init` manages it."""
    return isinstance(parameter, torch.Tensor) and hasattr(parameter, "ds_id")


def is_known(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its exact class is one of torch's element-wise ones, or one of this package's."""
    kind = type(optimizer)
    return kind in _TRUSTED or kind.__module__.startswith("deepspeed.ops.")


def check_shardable(optimizer: torch.optim.Optimizer, allow_untested: bool) -> None:
    """A rank's optimizer sees flat ranges, which gives the right result only if it treats each element alone."""
    if isinstance(optimizer, WholeTensorOptimizer):  # Or if it asks the other ranks for the rest; see whole_tensors.py.
        if auxiliary := getattr(optimizer, "aux_optimizer", None):
            check_shardable(auxiliary, allow_untested)
        return
    kind = type(optimizer)
    if kind in _TRUSTED or (isinstance(optimizer, OnePassOptimizer) and kind.__module__.startswith("deepspeed.")):
        return
    lineage = [cls.__name__.lower() for cls in kind.__mro__]
    is_known_to_fail = any(word in ancestor for ancestor in lineage for word in _NEED_WHOLE_TENSORS)
    verdict = Verdict.DIFFERENT if is_known_to_fail else try_splitting(optimizer)
    if verdict is Verdict.DIFFERENT and allow_untested and not is_known_to_fail:
        # Optimizers that quantize their state by blocks differ in this way, and train well on pieces.
        warn_once(f"{kind.__name__} treats each tensor as a whole, so ZeRO's flat pieces change its result")
    elif verdict in (Verdict.DIFFERENT, Verdict.COUPLED):
        raise ZeRORuntimeException(
            f"{kind.__name__} computes on whole matrices, or on a sum over all parameters. ZeRO stages 1 to 3 and "
            "tensor parallelism give it flat pieces of them, so its result would be wrong. Use stage 0 alone, an "
            'element-wise optimizer such as AdamW, or the optimizer.type "Lamb" or "Muon" of the config.'
        )
    # Where a trial says nothing, the client's word decides, or else a descent from an element-wise optimizer.
    is_descended = isinstance(optimizer, OnePassOptimizer) or any(name.lower() in lineage for name in _ELEMENTWISE)
    if verdict is Verdict.UNKNOWN and not (allow_untested or is_descended):
        raise ZeRORuntimeException(
            f"{kind.__name__} is untested with ZeRO, which gives it flat pieces of the parameters. If it updates each "
            'element independently, set "zero_allow_untested_optimizer": true in the config.'
        )
