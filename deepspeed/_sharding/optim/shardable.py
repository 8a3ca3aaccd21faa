"""Which optimizers can work on flat ranges of the parameters, which need whole ones, and which cannot be sharded."""

import inspect

import torch

from deepspeed._utils.logging import log_dist, warn_once
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.ops.whole import WholeTensorOptimizer

from .lean import StateForm
from .masters import is_known, is_one_pass
from .trial import TrialFailed, Verdict, try_splitting

# A client that adds a class here vouches for it, as `zero_allow_untested_optimizer` does for all.
ZERO_SUPPORTED_OPTIMIZERS: list[type] = [
    torch.optim.Adam,
    torch.optim.AdamW,
    torch.optim.Adagrad,
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    FusedAdam,
    FusedLion,
]


class ZeRORuntimeException(RuntimeError):
    """ZeRO cannot give this optimizer, or this setting, the result that one process would give."""


def is_zero_param(parameter: object) -> bool:
    """Whether stage 3 or `zero.Init` manages a parameter.

    Args:
        parameter: Any object.
    """
    return isinstance(parameter, torch.Tensor) and hasattr(parameter, "ds_id")


def check_form(optimizer: torch.optim.Optimizer, form: StateForm) -> None:
    """Refuse lean state for an optimizer whose result it could spoil."""
    name = type(optimizer).__name__
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if form.quantized_moments and not (is_adam or is_one_pass(optimizer)):
        raise ZeRORuntimeException(
            f"{form.quantized_moments} is for torch's Adam and AdamW, and for the Adam, Lion and Adagrad of "
            f"deepspeed.ops, but the optimizer is {name}. Switch the key off, or use one of those."
        )
    stepping = [optimizer, getattr(optimizer, "aux_optimizer", optimizer)]
    if form.bf16_moments and not all(is_known(each) or is_one_pass(each) for each in stepping):
        raise ZeRORuntimeException(
            f"{form.bf16_moments} is for the element-wise optimizers of torch.optim and those of deepspeed.ops. What "
            f"{name} keeps in its state may need more bits than bf16 has, so switch the key off."
        )
    if form.narrow_masters and all(callable(getattr(optimizer, method, None)) for method in ("train", "eval")):
        raise ZeRORuntimeException(
            f"{name} moves the weights in train() and eval(), and with {form.narrow_masters} they would not come "
            "back to where they were. Switch the key off."
        )


def needs_whole_tensors(
    optimizer: torch.optim.Optimizer, device: torch.device, allow_untested: bool, is_alone: bool
) -> bool:
    """Whether flat ranges would change the optimizer's result. Raises if whole tensors on some rank would too.

    is_alone: this rank has all parameters, since there is no other.
    """
    name = type(optimizer).__name__
    if is_known(optimizer):
        # LAMB and Muon ask the other ranks for the rest of a parameter, but hand their ranges on to Adam as they are.
        auxiliary = getattr(optimizer, "aux_optimizer", None) if isinstance(optimizer, WholeTensorOptimizer) else None
        return auxiliary is not None and needs_whole_tensors(auxiliary, device, allow_untested, is_alone)
    arguments = inspect.signature(optimizer.step).parameters
    if "closure" in arguments and arguments["closure"].default is inspect.Parameter.empty:
        raise ZeRORuntimeException(f"{name} needs a closure that evaluates the model again; engine.step() has none")
    try:
        verdict = try_splitting(optimizer, device)
    except TrialFailed as failure:
        finding = f"{name} is untested with ZeRO, and in a trial on scratch tensors it {failure}"
        if not allow_untested and type(optimizer) not in ZERO_SUPPORTED_OPTIMIZERS:
            raise ZeRORuntimeException(
                f"{finding}. If its update of a parameter depends on no other parameter, set "
                '"zero_allow_untested_optimizer": true in the config.'
            ) from failure
        warn_once(f"{finding}. Each rank gives it some whole parameters, so a sum over all of them would be wrong")
        return True
    if verdict is Verdict.EVERYTHING and not is_alone:
        raise ZeRORuntimeException(
            f"{name} computes a sum over all parameters, or communicates by itself. ZeRO stages 1 to 3 and tensor "
            "parallelism give each rank's optimizer only a part of the model, so its result would be wrong. Use stage "
            "0 alone, or an optimizer that updates each parameter by itself, such as AdamW, Adafactor or Muon."
        )
    if verdict is not Verdict.ELEMENT:
        log_dist(f"{name} computes on whole tensors, so each parameter is updated whole on one rank", [0])
    return verdict is not Verdict.ELEMENT
