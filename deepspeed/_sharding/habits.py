"""What PyTorch programs do to `param.grad`, carried out on the gradients that have moved from there into buckets.

A reduced gradient is not in `param.grad`, so torch's own functions would find None and do nothing. Each replacement
here is exactly torch's for parameters that no engine trains.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import counts_in_norm
from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import get_grad, in_backward, replace_inner_function, set_grad

from .optim.intercepts import Call, StepWarning, intercepts_of
from .parameter import ShardedParameter, record_of

# For each facade, its parameters that have a gradient: this rank's range, and the factor by which that is too large.
_Held = dict[Any, dict[ShardedParameter, tuple[Tensor, float]]]
_updaters: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch(updater: Any) -> None:
    _updaters.add(updater)
    _install()


@functools.cache
def _install() -> None:
    notice_reads_of_grad(False)
    zero_grad = nn.Module.zero_grad

    @functools.wraps(zero_grad)
    def zero_all_grads(module: nn.Module, set_to_none: bool = True) -> None:
        zero_grad(module, set_to_none)
        for param in module.parameters():
            _drop(param, set_to_none)

    nn.Module.zero_grad = zero_all_grads  # type: ignore[assignment,method-assign]
    zero_own_grads = torch.optim.Optimizer.zero_grad

    @functools.wraps(zero_own_grads)
    def zero_groups_grads(optimizer: torch.optim.Optimizer, set_to_none: bool = True) -> None:
        zero_own_grads(optimizer, set_to_none)
        if not intercepts_of(optimizer):  # An engine's optimizer has a quicker way.
            for group in optimizer.param_groups:
                for param in group["params"]:
                    _drop(param, set_to_none)

    torch.optim.Optimizer.zero_grad = zero_groups_grads  # type: ignore[assignment,method-assign]
    replace_inner_function(clip_grad.clip_grad_norm_, _clip_grad_norm)
    replace_inner_function(clip_grad.clip_grad_value_, _clip_grad_value)
    replace_inner_function(nn.utils.clip_grads_with_norm_, _clip_with_norm)
    replace_inner_function(nn.utils.get_total_norm, _total_norm)


def notice_reads_of_grad(is_on: bool) -> None:
    """That costs a call for each read, so it is on only from the end of a backward until the next one or the update."""
    nn.Parameter.grad = _NOTICING_GRAD if is_on else _GRAD  # type: ignore[assignment]


def _read_grad(param: Tensor) -> Tensor | None:
    """A loop such as `if p.grad is not None: p.grad.mul_(x)` does nothing here, as upstream, but not in silence."""
    grad = get_grad(param)
    record = _record_for(param) if grad is None else None
    trainer: Any = record and record.trainer
    if trainer and _is_called_by_the_program():
        bucket = trainer.reducer.bucket_of.get(record)
        if bucket and bucket.gradient(record) is not None:
            warn_once(
                "the program has read a `.grad` that is None because ZeRO has moved the gradient. To read or change "
                "it, use safe_get_full_grad() and safe_set_full_grad() of deepspeed.utils; to drop it, zero_grad()"
            )
    return grad


def _is_called_by_the_program() -> bool:
    """This decides only whether to warn. torch's functions that matter have replacements here."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith(("torch.", "deepspeed."))


def _assign_grad(param: Tensor, value: Tensor | None) -> None:
    is_new = value is not None and value is not get_grad(param)
    set_grad(param, value)
    if "_ds_record" not in param.__dict__ and param.__class__ is nn.Parameter:
        return
    if value is None:
        _drop(param)
    elif is_new and (record := _record_for(param)) and _is_called_by_the_program():
        _check_assignment(param, record)


def _check_assignment(param: Tensor, record: ShardedParameter) -> None:
    trainer: Any = record.trainer
    if not trainer or trainer.updater.call or record not in trainer.updater.masters or in_backward():
        return
    if not record_of(param):
        warn_once(
            "the program has assigned `.grad` of a tensor in the optimizer's groups, which the next step replaces. "
            "Assign it on the model's own parameter, or use safe_set_full_grad() of deepspeed.utils"
        )
    elif trainer.window.scaler.cur_scale != 1:
        # Nothing tells whether the value was computed from a scaled loss, or from a `.grad` that had the scale.
        warn_once(
            "the program has assigned a `.grad` in fp16, and the update divides every gradient by the loss scale. "
            "Unless the value already has that factor, compute it from engine.scale(loss)"
        )
    bucket = trainer.reducer.bucket_of[record]
    if record_of(param) and not bucket.in_place and bucket.gradient(record) is not None:
        warn_once(
            "the program has assigned a `.grad` after ZeRO had moved that parameter's gradient, so the two are added. "
            "To replace the gradient, assign None first, or use safe_set_full_grad() of deepspeed.utils"
        )


_GRAD = property(get_grad, _assign_grad, functools.partial(_assign_grad, value=None))
_NOTICING_GRAD = _GRAD.getter(_read_grad)


def _drop(param: Tensor, set_to_none: bool = True) -> None:
    if (record := _record_for(param)) and record.trainer:
        record.trainer.drop_gradient(record, set_to_none)


def _record_for(param: Tensor) -> ShardedParameter | None:
    """The record of a parameter or, between steps, of the one for which a master stands."""
    return record_of(param) or getattr(param, "_ds_stands_for", None)


def _record_behind(master: Tensor) -> ShardedParameter | None:
    """The optimizer's groups hold masters in place of the parameters."""
    return next(filter(None, (record_of(updater.original_of(master)) for updater in _updaters)), None)


def _sort_out(parameters: Tensor | Iterable[Tensor], place: str) -> tuple[_Held, list[Tensor]]:
    """Collective, if an engine holds any of the gradients. Return those, and the parameters that torch can handle."""
    trained: dict[Any, list[ShardedParameter]] = {}
    plain = []
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if updater := _stepping():
        return _sort_out_in_step(updater, parameters, place)
    for param in parameters:
        record = record_of(param) or _record_behind(param)
        trainer: Any = record and record.trainer
        if (
            record
            and trainer
            and not (trainer.reducer.bucket_of[record].in_place and trainer.reducer.scale_of(record) == 1)
        ):
            trained.setdefault(trainer, []).append(record)
        else:
            plain.append(record.param if record else param)
    if not trained and not plain:
        _warn_of_no_gradients(place)
    held: _Held = {}
    for trainer, records in trained.items():
        trainer.reduce(place)
        reducer = trainer.reducer
        grads = {record: reducer.bucket_of[record].gradient(record) for record in records}
        held[trainer] = {record: (grad, reducer.scale_of(record)) for record, grad in grads.items() if grad is not None}
    return held, plain


def _stepping() -> Any:
    """The updater that is calling its optimizer, if there is one."""
    return next((updater for updater in _updaters if updater.call), None)


def _sort_out_in_step(updater: Any, parameters: list[Tensor], place: str) -> tuple[_Held, list[Tensor]]:
    """The optimizer or a hook is the caller. The gradients are then on the masters, with no factor."""
    ranges = {}
    plain = []
    has_range = False
    for param in parameters:
        record = record_of(param) or record_of(updater.original_of(param))
        master = updater.optimized.get(record, param)
        if updater.call is Call.RANGES and record in updater.masters:
            has_range = True
            if record and master.grad is not None:
                ranges[record] = (master.grad, 1.0)
        else:
            plain.append(master)
    is_divided = updater.call is Call.KEPT and updater.facade.coordinator.transport.size > 1
    if updater.call is Call.PIECES or (is_divided and len(plain) > 1 and place != "clip_grad_value_()"):
        _warn_of_a_part(place)
    return {updater.facade: ranges} if has_range else {}, plain


def _warn_of_a_part(place: str) -> None:
    warn_once(
        f"{place} was called during the optimizer's step, where it sees only a part of the gradients. Call it between "
        "engine.backward() and engine.step(), or set gradient_clipping"
    )


def _warn_of_no_gradients(place: str) -> None:
    """The program has probably chosen the parameters whose `.grad` is not None."""
    if any(updater.reducer.unread for updater in _updaters):
        warn_once(
            f"{place} got no gradients, since ZeRO has moved them out of `.grad`. Give all the parameters to "
            "clip_grad_norm_(), or set gradient_clipping; engine.get_global_grad_norm() gives the norm"
        )


def _total_norm(original: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    if (updater := _stepping()) and updater.call is Call.RANGES:
        _warn_of_a_part("get_total_norm()")
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not tensors:
        _warn_of_no_gradients("get_total_norm()")
    return original(tensors, *args, **kwargs)


def _clip_with_norm(
    original: Callable[..., None], parameters: Any, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    held, plain = _sort_out(parameters, "clip_grads_with_norm_()")
    original(plain, max_norm, total_norm, foreach)
    if held and (factor := float(max_norm) / (float(total_norm) + 1e-6)) < 1:
        for ranges in held.values():
            for grad, _ in ranges.values():
                grad.mul_(factor)


def _clip_grad_norm(
    original: Callable[..., Tensor],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    held, plain = _sort_out(parameters, "clip_grad_norm_()")
    if not held:
        return original(plain, max_norm, norm_type, error_if_nonfinite, foreach)
    order = float(norm_type)
    grads = [param.grad for param in plain if param.grad is not None]
    norms = [_norm_across_ranks(trainer, ranges, order) for trainer, ranges in held.items()]
    norm = _combine([*norms, *(_norm(grad, order) for grad in grads)], order)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"the gradients' total norm of order {order} is non-finite, so it cannot be clipped")
    factor = float(max_norm) / (norm + 1e-6)
    if factor < 1 and math.isfinite(norm):  # The update finds what is not finite, and is then skipped.
        for grad in [*grads, *(grad for ranges in held.values() for grad, _ in ranges.values())]:
            grad.mul_(factor)
    return torch.tensor(norm, device=next(iter(held)).coordinator.ledger.device)


def _norm(grad: Tensor, order: float) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    exact = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values if values.numel() else values.new_zeros(1), order, dtype=exact)


def _combine(norms: Iterable[Tensor | float], order: float) -> float:
    return torch.linalg.vector_norm(
        torch.tensor([0, *map(float, norms)], dtype=torch.float64, device="cpu"), order
    ).item()


def _norm_across_ranks(trainer: Any, ranges: dict[ShardedParameter, tuple[Tensor, float]], order: float) -> float:
    mpu = trainer.mpu
    norms = [
        _norm(grad, order) / scale
        for record, (grad, scale) in ranges.items()
        if record.buffer.is_first_copy and (mpu is None or counts_in_norm(record.param, mpu))
    ]
    norm = _combine(trainer.coordinator.transport.host.exchange(_combine(norms, order)), order)
    if mpu is None:
        return norm
    group = mpu.get_model_parallel_group()
    parts = torch.zeros(group.size(), dtype=torch.float64, device=trainer.coordinator.ledger.device)
    parts[group.rank()] = norm
    comm.all_reduce(parts, group=group)
    return _combine(parts.tolist(), order)


def _clip_grad_value(
    original: Callable[..., None], parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    held, plain = _sort_out(parameters, "clip_grad_value_()")
    if not held or any(param.grad is not None for param in plain):
        original(plain, clip_value, foreach)
    for ranges in held.values():
        for grad, scale in ranges.values():
            # An overflow must stay one, or the loss scale would never come down.
            limit = min(float(clip_value) * scale, torch.finfo(grad.dtype).max)
            grad.copy_(torch.where(grad.isfinite(), grad.clamp(-limit, limit), grad))


class _SideOptimizerCheck(StepWarning):
    """A hook on all optimizers, for one that is no engine's and would find a gradient sharded or scaled."""

    def __init__(self) -> None:
        pass

    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if intercepts_of(optimizer):
            return
        for group in optimizer.param_groups:
            for record in filter(None, map(record_of, group["params"])):
                if record.trainer and record.full is None and record.requires_grad:
                    raise RuntimeError(
                        f"{record.name} is partitioned by ZeRO-3, so only an engine's optimizer can update it. Give "
                        "this optimizer to an initialize() of its own, or keep the parameter whole by raising "
                        f"stage3_param_persistence_threshold to {record.numel}."
                    )
                trainer: Any = record.trainer
                if trainer and trainer.window.scaler.cur_scale != 1 and get_grad(record.param) is not None:
                    warn_once(
                        "an optimizer beside the engine's gets gradients that are multiplied by fp16's loss scale. "
                        "Divide them by engine.optimizer.cur_scale, and skip the step if they are not finite"
                    )


@functools.cache
def check_side_optimizers() -> None:
    register_optimizer_step_pre_hook(_SideOptimizerCheck())
