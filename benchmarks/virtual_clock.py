"""A model of one H100 in a node of eight, which tells how long a step would take and how much communication it hides.

The real code runs on a CPU, as one rank of torch's fake process group. Nothing is timed. Instead, each stream has a
time at which all its work so far is over, and these rules move it:

- An operator runs on the current stream, for as long as its full-size counterpart needs on an H100.
- A collective starts when its link, NVLink or the network, is free and the current stream has reached it. It holds
  up no stream until one waits for it, as with NCCL.
- Events and waits carry times from one stream to another, as with CUDA.
- The host takes no time, but nothing starts before the host's last wait for the device has ended.

So all ranks are taken to be in step, and a collective is taken to slow no kernel that runs beside it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from launches import Watcher, tensors_of

RANKS = 8
# These are rates that an H100 SXM sustains, and so are below those of its data sheet.
FLOPS = 650e12
ATTENTION_FLOPS = FLOPS / 2
MEMORY_BYTES_PER_SECOND = 2.5e12
LINK_BYTES_PER_SECOND = 320e9
LINK_LATENCY = 20e-6
# The ranks of a node share one card of 100 Gb Ethernet.
NETWORK_BYTES_PER_SECOND = 11e9
NETWORK_LATENCY = 100e-6

# The place of the left matrix among the arguments of each product.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
# These write their first argument without reading it.
_OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")


class Event:
    """A point in time, with the methods of a CUDA event."""

    def __init__(self, clock: "VirtualClock", *args: Any, **options: Any) -> None:
        self._clock = clock
        self.time = 0.0

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or torch.cpu.current_stream()
        self.time = max(stream.time, self._clock.host_time)

    def wait(self, stream: "Stream | None" = None) -> None:
        stream = stream or torch.cpu.current_stream()
        stream.wait_until(self.time)

    def query(self) -> bool:
        return self.time <= self._clock.host_time

    def synchronize(self) -> None:
        self._clock.block_host(self.time)


class Stream:
    """A queue of work that is over at `time`, with the methods of a CUDA stream."""

    def __init__(self, clock: "VirtualClock", *args: Any, **options: Any) -> None:
        self._clock = clock
        self.time = 0.0
        clock.streams.append(self)

    def run(self, seconds: float) -> None:
        self.time = max(self.time, self._clock.host_time) + seconds

    def wait_until(self, time: float) -> None:
        self.time = max(self.time, time)

    def wait_event(self, event: Event) -> None:
        self.wait_until(event.time)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_until(other.time)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._clock)
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._clock.block_host(self.time)


class VirtualClock(Watcher):
    """Inside `installed()`, streams and waits are this clock's. Time passes inside `with clock:`.

    shrink: how many times smaller each dimension is, tokens included, than in the job that is modelled.
    """

    def __init__(self, shrink: int = 1) -> None:
        super().__init__()
        self._shrink = shrink
        self.streams: list[Stream] = []
        self.default_stream = Stream(self)
        self.host_time = 0.0
        self.link_seconds = 0.0  # How long NVLink has been busy.
        self.own_kernel_seconds = 0.0
        self.collectives = 0
        self._free_at = {"nvlink": 0.0, "network": 0.0}
        self._ends: dict[dist.Work, float] = {}

    def now(self) -> float:
        """When every stream is idle. A collective that nothing has waited for may still be under way."""
        return max(stream.time for stream in self.streams)

    def block_host(self, until: float) -> None:
        self.host_time = max(self.host_time, until)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the streams and events of `torch.cpu`, which FSDP2 uses as it does CUDA's, and the wait for work."""

        def wait(work: dist.Work, *args: Any, **options: Any) -> bool:
            torch.cpu.current_stream().wait_until(self._ends.get(work, 0.0))
            return True

        devices = {
            "Stream": type("Stream", (Stream,), {"__init__": functools.partialmethod(Stream.__init__, self)}),
            "Event": type("Event", (Event,), {"__init__": functools.partialmethod(Event.__init__, self)}),
            "synchronize": lambda device=None: self.block_host(self.now()),
            "_current_stream": self.default_stream,
            "_default_cpu_stream": self.default_stream,
        }
        with (
            mock.patch.multiple(torch.cpu, **devices),
            mock.patch.object(dist.Work, "wait", wait),
            mock.patch.object(torch._C._distributed_c10d.FakeWork, "wait", wait),
        ):
            yield

    def on_own_kernel(self, nbytes: int) -> None:
        seconds = self._memory_seconds(nbytes)
        self.own_kernel_seconds += seconds
        torch.cpu.current_stream().run(seconds)

    def on_host_read(self) -> None:
        torch.cpu.current_stream().synchronize()

    def on_launch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = operator._opname
        if name in _PRODUCTS:
            left = args[_PRODUCTS[name]]
            right = args[_PRODUCTS[name] + 1]
            seconds = 2 * left.numel() * right.shape[-1] * self._shrink**3 / FLOPS
        elif "scaled_dot_product" in name:
            # Forward has two matrix products and backward five. The causal mask saves half of each.
            products = 5 if "backward" in name else 2
            tokens = args[0].shape[-2]
            seconds = products * args[0].numel() * tokens * self._shrink**3 / ATTENTION_FLOPS
        else:
            seconds = self._memory_seconds(_bytes_moved(operator, args, kwargs, result))
        torch.cpu.current_stream().run(seconds)

    def _memory_seconds(self, nbytes: int) -> float:
        return nbytes * self._shrink**2 / MEMORY_BYTES_PER_SECOND

    def on_collective(self, operator: Any, args: tuple[Any, ...], result: Any) -> None:
        stream = torch.cpu.current_stream()
        ranks = _ranks_of(args)
        sent = _bytes_sent(operator, args) * self._shrink**2
        near = sum(rank < RANKS for rank in ranks)
        if near == len(ranks):
            link = "nvlink"
            seconds = LINK_LATENCY + sent / LINK_BYTES_PER_SECOND
            self.link_seconds += seconds
        else:  # The node's other ranks are in collectives like this one, and take their share of the card.
            link = "network"
            seconds = NETWORK_LATENCY + sent / (NETWORK_BYTES_PER_SECOND * near / RANKS)
        end = self._free_at[link] = max(self._free_at[link], stream.time, self.host_time) + seconds
        self.collectives += 1
        if operator.namespace == "c10d":
            work = result[-1] if isinstance(result, tuple) else result
            self._ends[dist.Work.unbox(work)] = end
        else:  # DTensor's collectives return no handle. FSDP2 uses one for the norm, which it needs at once.
            stream.wait_until(end)


def _ranks_of(args: tuple[Any, ...]) -> list[int]:
    if boxed := [arg for arg in args if isinstance(arg, torch.ScriptObject)]:
        return dist.get_process_group_ranks(dist.ProcessGroup.unbox(boxed[0]))
    if isinstance(args[-1], str):  # DTensor's collectives name their group.
        return dist.get_process_group_ranks(dist.distributed_c10d._resolve_process_group(args[-1]))
    return list(range(dist.get_world_size()))


def _bytes_sent(operator: Any, args: tuple[Any, ...]) -> float:
    """What one rank sends. On a ring that is all shares of the buffer but one, and twice that for an all-reduce."""
    name = operator._opname.replace("_", "")
    buffer = max(sum(tensor.nbytes for tensor in tensors_of(arg)) for arg in args)
    if name in ("send", "broadcast", "reduce"):
        return buffer
    ranks = len(_ranks_of(args))
    rounds = 2 if "allreduce" in name else 1
    return rounds * buffer * (ranks - 1) / ranks


def _bytes_moved(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """What an operator reads plus what it writes. A tensor that is changed in place is both read and written."""
    name = operator._opname
    if name == "all_gather_copy_in":  # FSDP2 passes the whole buffer, of which this fills one rank's share.
        return 2 * sum(tensor.nbytes for tensor in args[0])
    read = []
    written = tensors_of(result)
    for place, argument in enumerate(operator._schema.arguments):
        tensors = tensors_of(args[place] if place < len(args) else kwargs.get(argument.name))
        # A fused optimizer declares that it writes the gradients, but does so only to undo a loss scale.
        if argument.is_write and argument.name != "grads":
            written += tensors
        only_a_pattern = name.endswith("_like") or name.startswith("new_")
        overwritten = argument.name == "out" or (place == 0 and name in _OVERWRITING)
        if not (only_a_pattern or overwritten):
            read += tensors
    return _distinct_bytes(read) + _distinct_bytes(written)


def _distinct_bytes(tensors: list[torch.Tensor]) -> int:
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())
