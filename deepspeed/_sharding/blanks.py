"""Blanks: what lies under a placeholder, for code that never asks a tensor's class, such as C++ or `torch.tensor`.

A blank is one NaN in the parameter's shape, since autograd checks the shape of a gradient. It is marked so that torch's
operators come back to Python before they read it, and get the true values there (torch_patches.py). Asking for its
address raises, but for `const_data_ptr` on a torch without CUDA, which finds the NaN.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from deepspeed._utils.torch_internals import making_aliases, mark_unreadable, no_torch_function, plain_tensor_ops


class _Blank(Tensor):
    """Programs that look at all plain tensors in the process pass this class by."""

    __torch_function__ = no_torch_function


def make_blank(record: Any) -> Tensor:
    """`record` is the parameter's `ShardedParameter`."""
    value = torch.nan if record.dtype.is_floating_point else 0
    with making_aliases():
        blank = torch.full((), value, dtype=record.dtype, device=record.ledger.device).expand(record.shape)
    storage = blank.untyped_storage()
    address = storage.data_ptr()
    # Programs that add up memory tell storages apart by their addresses, so Python can still have that one.
    vars(storage).update(ds_record=weakref.ref(record), data_ptr=lambda: address)
    mark_unreadable(
        blank,
        f"A kernel asked for the address of {record.name}, which is partitioned across ranks by ZeRO-3. Call "
        "deepspeed.zero.register_external_parameter(module, param) for the module whose forward does that, or use "
        "deepspeed.zero.GatheredParameters.",
    )
    blank.__class__ = _Blank
    return blank


def record_under(value: object) -> Any:
    """The record whose blank a tensor lies on, or None."""
    if not isinstance(value, Tensor):
        return None
    with plain_tensor_ops():
        reference = vars(value.untyped_storage()).get("ds_record") if value.is_neg() else None
    return reference and reference()
