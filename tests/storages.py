"""Counts the memory that tensors hold, without asking the package."""

import gc

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from deepspeed._utils.torch_internals import plain_tensor_ops
from deepspeed._utils.wrappers import is_wrapper


def live_bytes():
    """The bytes under all tensors that Python can reach. Storages that overlap count once."""
    gc.collect()
    with plain_tensor_ops():
        tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
        tensors = [each for each in tensors if not isinstance(each, FakeTensor | FunctionalTensor)]  # Left by traces.
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta and not is_wrapper(tensor)]
    total = end = 0
    for start, stop in sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages):
        total, end = total + max(0, stop - max(start, end)), max(end, stop)
    return total
