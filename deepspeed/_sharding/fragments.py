"""Read and write a parameter's fp32 master, gradient and optimizer state, wherever they are sharded.

The `full` functions are collective. The `local` ones cover the range that this rank owns, flattened. Gradients exist
between `backward` and `step`; they are the mean over ranks, without the loss scale and before clipping.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from deepspeed._utils.torch_internals import get_data

from .coordinator import coordinator_of
from .facade import trainer_of
from .optim.update import Updater
from .optim.whole_masters import joined_slices, own_slice
from .parameter import ShardedParameter, State, record_of


def _updater(record: ShardedParameter | None) -> Updater | None:
    trainer = trainer_of(record.param) if record else None
    return trainer.updater if trainer else None


def _flushed(param: Tensor, place: str) -> ShardedParameter | None:
    """Collective. The parameter's record, once its shards hold every edit and its gradients have been reduced."""
    record = record_of(param)
    if record and (trainer := trainer_of(param)):
        trainer.reduce_one(record, place)
    elif record:
        coordinator_of(record.ledger).flush(place)
    return record


def holds_gradient(param: Tensor) -> bool:
    """Whether the parameter's reduced gradient goes to a bucket, and not back to its `.grad`."""
    record = record_of(param)
    updater = _updater(record)
    return bool(record and updater and not updater.reducer.bucket_of[record].in_place)


def _join(record: ShardedParameter, part: Tensor | None) -> Tensor:
    """The whole fp32 tensor from each rank's range."""
    whole = torch.zeros(
        record.numel, dtype=torch.promote_types(record.dtype, torch.float32), device=record.ledger.device
    )
    if part is not None:
        whole[record.start : record.stop] = part.detach().reshape(-1)
    if record.buffer.layout.ranks > 1:
        record.buffer.transport.merge(whole).wait()
    return whole.view(record.shape)


def _range(record: ShardedParameter, value: Tensor) -> Tensor:
    if value.numel() != record.numel:
        raise ValueError(f"{record.name} has shape {tuple(record.shape)}, but the value has {tuple(value.shape)}")
    return value.detach().reshape(-1)[record.start : record.stop]


def _write(target: Tensor, value: Tensor, record: ShardedParameter) -> None:
    if value.numel() != target.numel():
        raise ValueError(f"this rank owns {target.numel()} elements of {record.name}; the value has {value.numel()}")
    get_data(target).copy_(value.detach().reshape(target.shape))


def _managed(param: Tensor) -> ShardedParameter:
    record = record_of(param)
    if record is None:
        raise ValueError("this parameter is not sharded or trained by any engine")
    record.buffer.arrival.wait()
    record.ledger.transport.streams.finish()
    return record


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    """A flat copy of this rank's range of a parameter, in fp32. It is None if no engine manages it.

    Args:
        param: One of the model's parameters.
    """
    record = record_of(param)
    if record is None:
        return None
    updater = _updater(_managed(param))
    if updater is None or record not in updater.masters:
        return record.shard.to(torch.promote_types(record.dtype, torch.float32), copy=True)
    master = updater.masters[record].detach().reshape(-1)
    master = master.to(record.shard.device, torch.promote_types(master.dtype, torch.float32))
    return torch.where(record.shard == master.to(record.dtype), master, record.shard)  # An edited weight is the newer.


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Replace this rank's range of a parameter and of its master.

    Below stage 3 and for small parameters, the other ranks see the change after the next update.

    Args:
        param: One of the model's parameters.
        value: The new values of this rank's range, flattened.
    """
    record = _managed(param)
    coordinator_of(record.ledger).before_writing()
    if (updater := _updater(record)) and record in updater.masters:
        _write(updater.masters[record], value, record)
    _write(record.shard, value, record)
    record.mark_written()


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """Collective. A copy of the whole parameter, in fp32. It is None if no engine manages it.

    Args:
        param: One of the model's parameters.
    """
    record = _flushed(param, "safe_get_full_fp32_param()")
    return _join(record, safe_get_local_fp32_param(param)) if record else None


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Collective. Replace a parameter and its master.

    Args:
        param: One of the model's parameters.
        value: The new values of the whole tensor, the same on every rank.
    """
    record = _flushed(param, "safe_set_full_fp32_param()")
    if record is None:
        param.detach().copy_(value)
        return
    safe_set_local_fp32_param(param, _range(record, value))
    record.keep(value.detach())
    if record.full is None and record.state is not State.SHARDED:
        record.values().copy_(value.detach().view(record.shape))


def _gradient(record: ShardedParameter) -> tuple[Tensor | None, float]:
    """The live range, and the factor by which it still exceeds the mean gradient."""
    updater = _updater(record)
    if updater is None:
        return None, 1.0
    return updater.reducer.bucket_of[record].gradient(record), updater.reducer.scale_of(record)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """A flat copy of this rank's range of a gradient, in fp32, or None if there is none.

    It has only what has been reduced so far: below stage 2, that is nothing until the window's last backward.

    Args:
        param: One of the model's parameters.
    """
    grad, scale = _gradient(_managed(param))
    return None if grad is None else grad.to_dense().reshape(-1).float() / scale


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    """Replace this rank's range of a gradient, between `backward` and `step`.

    Args:
        param: One of the model's parameters.
        value: The new values of this rank's range, flattened.
    """
    record = _managed(param)
    grad, scale = _gradient(record)
    if grad is None:
        raise ValueError(f"{record.name} has no gradient to replace; set it between backward() and step()")
    if grad.is_sparse:
        grad.copy_((value.detach() * scale).reshape(grad.shape).to(grad.dtype).to_sparse(grad.sparse_dim()))
    else:
        _write(grad, value * scale, record)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Collective. A parameter's whole gradient, or None if there is none.

    Gradients exist between `backward` and `step`. They are the mean over ranks, without the loss scale and before
    clipping.

    Args:
        param: One of the model's parameters.
    """
    record = _flushed(param, "safe_get_full_grad()")
    if record is None:
        return param.grad
    grad, scale = _gradient(record)
    return None if grad is None else _join(record, grad.to_dense()) / scale


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Collective. Replace a gradient, between `backward` and `step`.

    Args:
        param: One of the model's parameters.
        value: The new values of the whole tensor, the same on every rank.
    """
    _flushed(param, "safe_set_full_grad()")
    safe_set_local_grad(param, _range(_managed(param), value))


def safe_update_full_grad_vectorized(
    param_list: Sequence[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Collective. Replace several gradients, between `backward` and `step`.

    Args:
        param_list: Their parameters. Those with no gradient are passed over.
        update_func: It takes a whole gradient and its parameter, and returns the new gradient.
    """
    for param in param_list:
        if (grad := safe_get_full_grad(param)) is not None:
            safe_set_local_grad(param, _range(_managed(param), update_func(grad, param)))


def _state(record: ShardedParameter | None, key: str) -> Tensor | None:
    updater = _updater(record)
    if record is None or updater is None or record not in updater.masters:
        return None
    master = updater.optimized[record]
    state = updater.optimizer.state.get(master, {})
    if not master.numel():
        return master.detach()
    return state[key] if torch.is_tensor(state.get(key)) and state[key].shape == master.shape else None


def _no_state(record: ShardedParameter, key: str) -> ValueError:
    return ValueError(
        f"the optimizer has no element-wise state {key!r} for {record.name}; it appears at the first step"
    )


def _is_kept_whole(record: ShardedParameter | None) -> bool:
    """Whether one rank has all of the parameter's optimizer state, in place of each rank its range."""
    updater = _updater(record)
    return bool(updater and updater.wholes)


def _check_has_ranges(param: Tensor) -> None:
    if _is_kept_whole(record_of(param)):
        raise ValueError(
            "this optimizer needs whole tensors, so no rank has a range of its state; "
            "use safe_get_full_optimizer_state() or safe_set_full_optimizer_state()"
        )


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """A flat copy of this rank's range of a parameter's optimizer state, or None if there is none yet.

    Args:
        param: One of the model's parameters.
        optim_state_key: A key of the optimizer's state for it, such as "exp_avg".
    """
    _check_has_ranges(param)
    state = _state(_managed(param) if record_of(param) else None, optim_state_key)
    return None if state is None else state.reshape(-1).clone()


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Replace this rank's range of a parameter's optimizer state.

    Args:
        param: One of the model's parameters.
        value: The new values of this rank's range, flattened.
        optim_state_key: A key of the optimizer's state for it, such as "exp_avg".
    """
    _check_has_ranges(param)
    record = _managed(param)
    if (state := _state(record, optim_state_key)) is None:
        raise _no_state(record, optim_state_key)
    _write(state, value, record)


def _all_have_state(record: ShardedParameter, key: str) -> bool:
    return all(record.ledger.transport.host.exchange(_state(record, key) is not None))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Collective. A copy of a parameter's whole optimizer state, or None if there is none yet.

    Args:
        param: One of the model's parameters.
        optim_state_key: A key of the optimizer's state for it, such as "exp_avg".
    """
    record = _flushed(param, "safe_get_full_optimizer_state()")
    if record is None or not _all_have_state(record, optim_state_key):
        return None
    state = _state(record, optim_state_key)
    if state is None or not _is_kept_whole(record):
        return _join(record, state)
    whole = _join(record, None)
    if state.numel():
        whole.copy_(own_slice(record, state))
    if record.buffer.layout.ranks > 1:
        record.buffer.transport.merge(whole.view(-1)).wait()
    return whole


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Collective. Replace a parameter's optimizer state.

    Args:
        param: One of the model's parameters.
        value: The new values of the whole tensor, the same on every rank.
        optim_state_key: A key of the optimizer's state for it, such as "exp_avg".
    """
    _flushed(param, "safe_set_full_optimizer_state()")
    record = _managed(param)
    if not _all_have_state(record, optim_state_key):
        raise _no_state(record, optim_state_key)
    own_range = _range(record, value)
    if not _is_kept_whole(record):
        safe_set_local_optimizer_state(param, own_range, optim_state_key)
    elif (state := _state(record, optim_state_key)) is not None and state.numel():
        state.copy_(joined_slices(record, value.detach().reshape(record.shape)))
