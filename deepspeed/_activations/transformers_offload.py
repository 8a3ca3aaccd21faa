"""Keeps the hidden states that transformers' gradient checkpointing saves on the host, with overlapped copies."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from deepspeed._comm.streams import streams_for
from deepspeed._utils.torch_internals import has_storage

from .offload import HostQueue, SavedInput, is_dense


@dataclasses.dataclass
class CheckpointActivationOffloadStats:
    """What a context has done since it was entered.

    Args:
        saved_tensors_seen: All that autograd saved outside the checkpoints.
        marked_tensors: Those that were marked, by a layer or by the program.
        offloaded_tensors, offloaded_bytes: What went to the host.
        restored_tensors, restored_bytes: What of that backward has taken.
        skipped_marked_tensors: Those that were too small, not dense, or in the host's memory already.
        kept_last_tensors: Those that backward took before their turn to leave had come.
    """

    saved_tensors_seen: int = 0
    marked_tensors: int = 0
    offloaded_tensors: int = 0
    restored_tensors: int = 0
    skipped_marked_tensors: int = 0
    kept_last_tensors: int = 0
    offloaded_bytes: int = 0
    restored_bytes: int = 0


class _Innermost(threading.local):
    context: "CheckpointHiddenStatesOffload | None" = None


_innermost = _Innermost()


class _LayerPatch:
    """While it has a user, a call of a checkpointed layer marks its hidden states.

    A module hook would not do: some versions of transformers run a layer's hooks inside its checkpoint.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo: Callable[[], None] = lambda: None

    def acquire(self) -> None:
        from transformers.modeling_layers import GradientCheckpointingLayer

        layer: Any = GradientCheckpointingLayer
        with self._lock:
            if not self._users:
                if "__call__" in vars(layer):
                    self._undo = functools.partial(setattr, layer, "__call__", layer.__call__)
                else:
                    self._undo = functools.partial(delattr, layer, "__call__")
                layer.__call__ = _marking(layer.__call__)
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo()


def _marking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        is_checkpointed = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
        if is_checkpointed and args and not torch.compiler.is_compiling() and _innermost.context:
            _innermost.context.mark(args[0])
        return original(layer, *args, **kwargs)

    return call


_layer_patch = _LayerPatch()


def patch_gradient_checkpointing_layer_marker() -> None:
    """Leave the wrapper around transformers' layers in place for good. A context needs no such call."""
    _layer_patch.acquire()


class CheckpointHiddenStatesOffload(torch.autograd.graph.saved_tensors_hooks):
    """Inside this context, the hidden states that enter transformers' checkpointed layers wait on the host.

    Put it around a forward, or around the whole of training. Everything else that autograd saves stays where it is.

    Args:
        use_pin_memory: Pin the host's memory. Copies overlap compute only if it is pinned.
        use_streams: A hint without effect: the copies always have streams of their own.
        min_offload_bytes: Smaller tensors stay on the device.
        max_fwd_stash_count: At most this many tensors are on their way to the host. One is enough to overlap, so
            larger numbers have the effect of 1.
        max_cpu_buffer_pool_count: A hint without effect: torch's allocator keeps pinned memory for reuse.
        keep_last_count: So many of the newest tensors stay on the device, since backward needs them first.
    """

    def __init__(
        self,
        use_pin_memory: bool = True,
        use_streams: bool = True,
        min_offload_bytes: int = 1024,
        max_fwd_stash_count: int = 2,
        max_cpu_buffer_pool_count: int = 64,
        keep_last_count: int = 1,
    ) -> None:
        counts = {
            "min_offload_bytes": min_offload_bytes,
            "max_fwd_stash_count": max_fwd_stash_count,
            "max_cpu_buffer_pool_count": max_cpu_buffer_pool_count,
            "keep_last_count": keep_last_count,
        }
        for name, count in counts.items():
            if count < 0:
                raise ValueError(f"{name} must be at least 0, not {count}")
        super().__init__(self._pack, self._unpack)
        self.use_pin_memory = use_pin_memory
        self.use_streams = use_streams
        self.min_offload_bytes = min_offload_bytes
        self.max_fwd_stash_count = max_fwd_stash_count
        self.max_cpu_buffer_pool_count = max_cpu_buffer_pool_count
        self.keep_last_count = keep_last_count
        self._exits: contextlib.ExitStack | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the marks and the statistics. What has been saved belongs to its graph, and stays valid."""
        self.stats = CheckpointActivationOffloadStats()
        self._queue = HostQueue(self.use_pin_memory)
        # A layer's hooks may hand its checkpoint a view of what was marked.
        self._marked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def mark(self, tensor: Tensor) -> None:
        """Move this tensor to the host when autograd next saves it.

        Args:
            tensor: An activation. A view of it counts as well.
        """
        if isinstance(tensor, Tensor) and has_storage(tensor):
            self.stats.marked_tensors += 1
            self._marked.add(tensor.untyped_storage())

    def _pack(self, tensor: Tensor) -> tuple[SavedInput, bool]:
        """The flag says whether the tensor was queued."""
        stats = self.stats
        stats.saved_tensors_seen += 1
        saved = SavedInput(tensor)
        if not self._marked or not has_storage(tensor) or tensor.untyped_storage() not in self._marked:
            return saved, False
        self._marked.remove(tensor.untyped_storage())
        if not (streams_for(tensor.device).apart and is_dense(tensor) and tensor.nbytes >= self.min_offload_bytes):
            stats.skipped_marked_tensors += 1
            return saved, False
        self._queue.begin_call()
        for values in self._queue.add(saved, self.keep_last_count):
            stats.offloaded_tensors += 1
            stats.offloaded_bytes += values.nbytes
        self._queue.flush(in_flight=min(self.max_fwd_stash_count, 1))
        return saved, True

    def _unpack(self, packed: tuple[SavedInput, bool]) -> Tensor:
        saved, was_queued = packed
        tensor = saved.take()
        if saved.has_host_copy:
            self.stats.restored_tensors += 1
            self.stats.restored_bytes += tensor.nbytes
        elif was_queued:
            self.stats.kept_last_tensors += 1
        return tensor

    @contextlib.contextmanager
    def _as_innermost(self) -> Iterator[None]:
        outer = _innermost.context
        _innermost.context = self
        try:
            yield
        finally:
            _innermost.context = outer

    def __enter__(self) -> "CheckpointHiddenStatesOffload":  # type: ignore[override]
        if self._exits is not None:
            raise RuntimeError("this CheckpointHiddenStatesOffload has been entered already; nest a second one instead")
        self.reset()
        with contextlib.ExitStack() as exits:
            with contextlib.suppress(ImportError):  # Without transformers, `mark` is still of use.
                _layer_patch.acquire()
                exits.callback(_layer_patch.release)
            exits.enter_context(self._as_innermost())
            super().__enter__()
            exits.callback(super().__exit__)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        exits = self._exits
        self._exits = None
        if exits is not None:
            with exits:
                self._queue.flush()


def get_checkpoint_hidden_states_offloading_ctx_manager(
    use_pin_memory: bool = True,
    use_streams: bool = True,
    min_offload_bytes: int = 1024,
    max_fwd_stash_count: int = 2,
    max_cpu_buffer_pool_count: int = 64,
    keep_last_count: int = 1,
) -> CheckpointHiddenStatesOffload:
    """Make a `CheckpointHiddenStatesOffload`.

    Args:
        use_pin_memory, use_streams, min_offload_bytes, keep_last_count: As for that class.
        max_fwd_stash_count, max_cpu_buffer_pool_count: Likewise.
    """
    return CheckpointHiddenStatesOffload(
        use_pin_memory, use_streams, min_offload_bytes, max_fwd_stash_count, max_cpu_buffer_pool_count, keep_last_count
    )
