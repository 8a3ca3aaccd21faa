"""A stand-in for `torch.cuda` and NCCL under the real `DeviceStreams`, which makes a missing wait visible on a CPU.

Every copy and collective *claims* the memory that it reads and writes. Until an observer (the compute stream, a side
stream or the host) has waited for it, what it writes is NaN to that observer. It is a *fault* to change claimed
memory, or to let go of a claimed device buffer, which is then filled with NaN for good. New buffers are NaN as well.

The work itself is done at once, and only its result is held back, so ranks need not wait in the same order.
"""

import contextlib
import ctypes
import functools
import os
import sys
import types
import weakref

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from deepspeed._comm import streams, transport
from deepspeed._sharding.offload import swap
from deepspeed._utils.torch_internals import tensors_on

NAN = 0xFF  # In every floating-point type.


class Claim:
    def __init__(self, tensor, writes, on_host, seen_by):
        self.storage = tensor.untyped_storage()  # Not a tensor, so the buffer still counts as released.
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.memory = (ctypes.c_char * (extent * tensor.itemsize)).from_address(tensor.data_ptr())
        self.writes, self.on_host, self.seen_by = writes, on_host, seen_by
        self.result = self.shown = None


class Stream:
    def __init__(self, device):
        self.device, self.ordered = device, False

    def wait_stream(self, other):
        if self.device.waits():
            self.ordered = True
            self.device.show(other.seen(), self)

    def wait_event(self, event):
        if self.device.waits():
            self.device.show(event.claims, self)

    def record_event(self):
        return Event(self.device, self.seen())

    def seen(self):
        return [claim for claim in self.device.claims if self in claim.seen_by]


class Event:
    def __init__(self, device, claims):
        self.device, self.claims = device, claims

    def synchronize(self):
        if self.device.waits():
            self.device.host_waits += 1
            self.device.show(self.claims, self.device.compute, "host")


class Recorder(TorchDispatchMode):
    """Notes what a job on a side stream reads and writes, apart from its own temporaries."""

    def __init__(self):
        super().__init__()
        self.touched, self.own = [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and "empty" not in operation.__name__ and "set_" not in operation.__name__:
            values = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | (kwargs or {})
            for argument in operation._schema.arguments:
                writes = bool(argument.alias_info and argument.alias_info.is_write)
                self.touched += [(t, writes) for t in tree_leaves(values.get(argument.name)) if torch.is_tensor(t)]
        if torch.is_tensor(result) and not operation._schema.returns[0].alias_info:
            self.own.add(result.untyped_storage())
        return result


class Device:
    def __init__(self):
        self.compute = self.current = Stream(self)
        self.Stream = lambda _: Stream(self)
        self.host_memory = weakref.WeakSet()
        self.reset()

    def reset(self, without=None):
        """`without` is a place, as `sites` names it, whose waits do nothing from now on."""
        self.claims, self.faults, self.sites, self.without = [], [], set(), without
        self.host_waits = self.most_bytes_claimed = 0

    def waits(self):
        frame = sys._getframe(2)
        if f"{os.sep}deepspeed{os.sep}" not in frame.f_code.co_filename:
            return True
        site = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}:{frame.f_lineno}"
        self.sites.add(site)
        return site != self.without

    def current_stream(self, _=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        if not stream.ordered:
            self.faults.append("a side stream began before the compute stream's work was over")
        stream.ordered = False
        with self.changing():
            self.current = stream
        with Recorder() as recorder:
            yield
        with self.changing():
            self.current = self.compute
            for tensor, writes in recorder.touched:
                if tensor.untyped_storage() not in recorder.own:
                    self.claim(tensor, writes, {stream})
            recorder.touched.clear()

    def claim(self, tensor, writes, seen_by):
        on_host = tensor.untyped_storage() in self.host_memory or swap.is_swapped(tensor)
        if tensor.numel():
            self.claims.append(Claim(tensor, writes, on_host, seen_by))

    def show(self, claims, *observers):
        with self.changing():
            for claim in claims:
                claim.seen_by.update(observers)

    @contextlib.contextmanager
    def changing(self):
        """Inside, memory holds the true results. Afterwards it holds what the current observer may see."""
        hidden = [claim for claim in self.claims if claim.shown is not None]
        for claim in hidden:
            if claim.memory.raw != claim.shown:
                self.faults.append("memory was changed while an operation was using it")
            if not claim.on_host and not tensors_on(claim.storage):
                self.faults.append("a buffer was released while an operation was using it")
                claim.result = bytes([NAN]) * len(claim.memory)
        for claim in hidden:
            if claim.result is not None:
                claim.memory.raw = claim.result
            claim.result = claim.shown = None
        yield
        self.claims = [c for c in self.claims if ("host" if c.on_host else self.compute) not in c.seen_by]
        self.most_bytes_claimed = max(self.most_bytes_claimed, self.bytes_claimed())
        hidden = [c for c in self.claims if self.current is self.compute or self.current not in c.seen_by]
        written = [claim for claim in hidden if claim.writes]
        for claim in written:
            claim.result = claim.memory.raw
        for claim in written:
            ctypes.memset(claim.memory, NAN, len(claim.memory))
        for claim in hidden:
            claim.shown = claim.memory.raw

    def bytes_claimed(self):
        return sum(storage.nbytes() for storage in {claim.storage for claim in self.claims if not claim.on_host})

    def collective(self, function, *args, async_op, **kwargs):
        """Its first tensor is the output."""
        if "reduce_scatter" in function.__name__ and args[0].is_complex():
            raise TypeError("NCCL has no complex types")
        with _disable_current_modes():
            function(*args, **kwargs)
        with self.changing():
            before = len(self.claims)
            for index, tensor in enumerate(filter(torch.is_tensor, args)):
                self.claim(tensor, index == 0, set())
            made = self.claims[before:]
        scratch = torch.zeros(1)  # The backend's own, which it reads on the stream that waits.

        def wait():
            if self.waits():
                self.show(made, self.current)
                if self.current is not issuer:
                    with self.changing():
                        self.claim(scratch, False, {self.current})

        issuer = self.current
        return types.SimpleNamespace(wait=wait)


class Streams(streams.DeviceStreams):
    def _on_host(self, tensor):
        self._cuda.host_memory.add(tensor.untyped_storage())
        return poisoned(tensor)

    def host_empty(self, numel, dtype, pinned):
        return self._on_host(super().host_empty(numel, dtype, pinned=False))

    def passing(self, like):
        return self._on_host(super().passing(like))

    def pages(self, nbytes, pinned):
        return self._on_host(super().pages(nbytes, pinned=False))


def poisoned(tensor):
    with _disable_current_modes():
        tensor.untyped_storage().fill_(NAN)
    return tensor


def install():
    """In a rank, before its first engine. Returns the device."""
    device, cpu = Device(), torch.device("cpu")
    streams._by_device[cpu] = Streams(cpu, device)
    os.environ["DS_TRANSPORT"] = "collectives"

    def delayed(module, *names):
        wrapped = {name: functools.partial(device.collective, getattr(module, name)) for name in names}
        return types.SimpleNamespace(**{**vars(module), **wrapped})

    transport.dist = delayed(dist, transport.ALL_GATHER, transport.REDUCE_SCATTER, "all_reduce", "broadcast")
    transport.Transport.empty = lambda self, numel, dtype: poisoned(torch.empty(numel, dtype=dtype))

    def removable(method, has_work):
        return lambda self: method(self) if not has_work(self) or device.waits() else None

    streams.Pending.wait = removable(streams.Pending.wait, lambda pending: pending._finish)
    Streams.finish = removable(Streams.finish, lambda streams: streams._last)
    return device
