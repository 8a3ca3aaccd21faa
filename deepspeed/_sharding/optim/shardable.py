"""Which optimizers can work on flat ranges of the parameters, which need whole ones, and which cannot be sharded."""

import enum
import inspect
from collections.abc import Collection

import torch

from deepspeed._utils.logging import log_dist, warn_once
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.ops.whole import WholeTensorOptimizer

from .lean import StateForm
from .masters import is_known, is_one_pass
from .trial import TrialFailed, Verdict, skips_missing_gradients, try_splitting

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


class Needs(enum.Enum):
    """What an optimizer must find in its groups."""

    RANGES = enum.auto()
    WHOLE_TENSORS = enum.auto()  # A parameter that another rank keeps is empty here, and has no gradient.
    ONLY_WHOLE_TENSORS = enum.auto()  # It would stumble over those empty ones.


def needs_of(optimizer: torch.optim.Optimizer, device: torch.device, allow_untested: bool, is_alone: bool) -> Needs:
    """Whether flat ranges would change the optimizer's result. Raises if whole tensors on some rank would too.

    is_alone: this rank has all parameters, since there is no other.
    """
    name = type(optimizer).__name__
    if is_known(optimizer):
        # LAMB and Muon ask the other ranks for the rest of a parameter, but hand their ranges on to Adam as they are.
        auxiliary = getattr(optimizer, "aux_optimizer", None) if isinstance(optimizer, WholeTensorOptimizer) else None
        if auxiliary is None or needs_of(auxiliary, device, allow_untested, is_alone) is Needs.RANGES:
            return Needs.RANGES
        return Needs.WHOLE_TENSORS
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
        return Needs.WHOLE_TENSORS
    if verdict is Verdict.ELEMENT:
        return Needs.RANGES
    if verdict is Verdict.EVERYTHING and not is_alone:
        raise _sums_over_all(name)
    log_dist(f"{name} computes on whole tensors, so each parameter is updated whole on one rank", [0])
    return Needs.WHOLE_TENSORS if skips_missing_gradients(optimizer, device) else Needs.ONLY_WHOLE_TENSORS


def _sums_over_all(name: str) -> ZeRORuntimeException:
    return ZeRORuntimeException(
        f"{name} computes a sum over all parameters, or communicates by itself. ZeRO stages 1 to 3, pipelines, and "
        "tensor and expert parallelism give each rank's optimizer only a part of the model, so its result would be "
        "wrong. Use stage 0 alone, or an optimizer that updates each parameter by itself, such as AdamW, Adafactor or "
        'Muon. To clip by the total norm, set "gradient_clipping".'
    )


def check_part(
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    params: Collection[torch.Tensor],
    has_ranges: bool,
    is_alone: bool,
) -> None:
    """Try an optimizer on parameters whose form is already settled, and raise if it needs more.

    That is so at stage 0, where a rank has whole parameters but perhaps not all, and for a group that is added late.
    """
    if is_known(optimizer) or not params or (is_alone and not has_ranges):
        return
    name = type(optimizer).__name__
    try:
        # One that communicates was written for a divided model, as Megatron's are.
        verdict = try_splitting(optimizer, device, params, may_communicate=not has_ranges)
    except TrialFailed as failure:
        part = "flat ranges of the parameters" if has_ranges else "some of the parameters"
        warn_once(
            f"{name} is untested, and in a trial on scratch tensors it {failure}. Each rank gives it only {part}, "
            "so a result that depends on the rest would be wrong"
        )
        return
    if verdict is Verdict.EVERYTHING and not is_alone:
        raise _sums_over_all(name)
    if verdict is not Verdict.ELEMENT and has_ranges:
        raise ZeRORuntimeException(
            f"{name} computes on whole tensors in a group that was added after initialize(), where it had been given "
            "flat ranges for good. Add the group before that call; its parameters may stay frozen until later."
        )
