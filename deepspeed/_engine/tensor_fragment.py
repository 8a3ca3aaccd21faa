"""Read and write a parameter's fp32 master, gradient and optimizer state, wherever they are sharded.

The `full` functions are collective. The `local` ones cover the range that this rank owns, flattened. Gradients exist
between `backward` and `step`; they are the mean over ranks, without the loss scale and before clipping.
"""

from collections.abc import Callable, Sequence

import torch

from deepspeed._sharding.slot import Slot, slot_of
from deepspeed._sharding.update import Updater

Tensor = torch.Tensor


def _updater(slot: Slot | None) -> Updater | None:
    return slot.bucket.model.updater if slot and slot.bucket else None


def _settled(param: Tensor, place: str) -> Slot | None:
    slot = slot_of(param)
    if updater := _updater(slot):
        updater.settle(place)
    elif slot:
        slot.schedule.settle(place)
    return slot


def _join(slot: Slot, part: Tensor | None) -> Tensor:
    """The whole fp32 tensor from each rank's range."""
    whole = torch.zeros(slot.numel, dtype=torch.promote_types(slot.dtype, torch.float32), device=slot.schedule.device)
    if part is not None:
        whole[slot.start : slot.stop] = part.detach().reshape(-1)
    if slot.flat.layout.ranks > 1:
        slot.transport.merge(whole).wait()
    return whole.view(slot.shape)


def _range(slot: Slot, value: Tensor) -> Tensor:
    if value.numel() != slot.numel:
        raise ValueError(f"{slot.name} has shape {tuple(slot.shape)}, but the value has {tuple(value.shape)}")
    return value.detach().reshape(-1)[slot.start : slot.stop]


def _write(target: Tensor, value: Tensor, slot: Slot) -> None:
    if value.numel() != target.numel():
        raise ValueError(f"this rank owns {target.numel()} elements of {slot.name}; the value has {value.numel()}")
    target.detach().copy_(value.detach().reshape(target.shape))


def _managed(param: Tensor) -> Slot:
    slot = slot_of(param)
    if slot is None:
        raise ValueError("this parameter is not sharded or trained by any engine")
    slot.schedule.transport.streams.finish()
    return slot


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    slot = slot_of(param)
    if slot is None:
        return None
    updater = _updater(_managed(param))
    if updater is None or slot not in updater.masters:
        return slot.shard.to(torch.promote_types(slot.dtype, torch.float32), copy=True)
    master = updater.masters[slot].detach().reshape(-1).to(slot.shard.device)
    return torch.where(slot.shard == master.to(slot.dtype), master, slot.shard)  # An edited weight is the newer.


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Below stage 3 and for small parameters, the other ranks see the change after the next update."""
    slot = _managed(param)
    if (updater := _updater(slot)) and slot in updater.masters:
        _write(updater.masters[slot], value, slot)
    _write(slot.shard, value, slot)
    slot.mark_written()


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    slot = _settled(param, "safe_get_full_fp32_param()")
    return _join(slot, safe_get_local_fp32_param(param)) if slot else None


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    slot = _settled(param, "safe_set_full_fp32_param()")
    if slot is None:
        param.detach().copy_(value)
        return
    safe_set_local_fp32_param(param, _range(slot, value))
    slot.keep(value.detach())
    if slot.bound and slot.whole is None:
        slot.values().copy_(value.detach().view(slot.shape))


def _gradient(slot: Slot) -> tuple[Tensor | None, float]:
    """The live range, and the loss scale that it still carries."""
    if slot.bucket is None:
        return None, 1.0
    return slot.bucket.gradient(slot), slot.bucket.model.window.scaler.cur_scale


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """Only what has been reduced so far: below stage 2, that is nothing until the window's last backward."""
    grad, scale = _gradient(_managed(param))
    return None if grad is None else grad.reshape(-1).float() / scale


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    slot = _managed(param)
    grad, scale = _gradient(slot)
    if grad is None:
        raise ValueError(f"{slot.name} has no gradient to replace; set it between backward() and step()")
    _write(grad, value * scale, slot)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    slot = _settled(param, "safe_get_full_grad()")
    if slot is None:
        return param.grad
    grad, scale = _gradient(slot)
    return None if grad is None else _join(slot, grad) / scale


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _settled(param, "safe_set_full_grad()")
    safe_set_local_grad(param, _range(_managed(param), value))


def safe_update_full_grad_vectorized(
    param_list: Sequence[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replace each gradient by `update_func(gradient, param)`."""
    for param in param_list:
        if (grad := safe_get_full_grad(param)) is not None:
            safe_set_local_grad(param, _range(_managed(param), update_func(grad, param)))


def _state(slot: Slot | None, key: str) -> Tensor | None:
    updater = _updater(slot)
    if slot is None or updater is None or slot not in updater.masters:
        return None
    master = updater.masters[slot]
    state = updater.optimizer.state.get(master, {})
    if not master.numel():
        return master.detach()
    return state[key] if torch.is_tensor(state.get(key)) and state[key].shape == master.shape else None


def _no_state(slot: Slot, key: str) -> ValueError:
    return ValueError(f"the optimizer has no element-wise state {key!r} for {slot.name}; it appears at the first step")


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    state = _state(_managed(param) if slot_of(param) else None, optim_state_key)
    return None if state is None else state.reshape(-1).clone()


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    slot = _managed(param)
    if (state := _state(slot, optim_state_key)) is None:
        raise _no_state(slot, optim_state_key)
    _write(state, value, slot)


def _all_have_state(slot: Slot, key: str) -> bool:
    return all(slot.schedule.transport.host.exchange(_state(slot, key) is not None))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    slot = _settled(param, "safe_get_full_optimizer_state()")
    return _join(slot, _state(slot, optim_state_key)) if slot and _all_have_state(slot, optim_state_key) else None


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _settled(param, "safe_set_full_optimizer_state()")
    slot = _managed(param)
    if not _all_have_state(slot, optim_state_key):
        raise _no_state(slot, optim_state_key)
    safe_set_local_optimizer_state(param, _range(slot, value), optim_state_key)
