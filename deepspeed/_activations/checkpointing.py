"""`deepspeed.checkpointing`: the non-reentrant checkpoint of torch, with named random streams and smaller inputs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from deepspeed._comm import groups
from deepspeed._comm.streams import streams_for
from deepspeed._utils.logging import print_dist
from deepspeed._utils.timer import SynchronizedWallClockTimer
from deepspeed._utils.torch_internals import active_saved_tensor_hooks, is_checkpoint_hook
from deepspeed.accelerator import get_accelerator

from .offload import HostQueue, SavedInput, is_dense
from .partition import Division, tensor_parallel_group
from .rng import MODEL_PARALLEL_STREAM, CudaRNGStatesTracker

# Megatron's distance from the default seed to that of tensor-parallel rank 0; runs repeat only with the same one.
_SEED_OFFSET = 2718


@dataclasses.dataclass
class _Settings:
    configured: bool = False
    in_cpu: bool = False
    partition: bool = False
    profile: bool = False
    mpu: Any = None


_settings = _Settings()
_tracker = CudaRNGStatesTracker()
_queue = HostQueue()


def configure(
    mpu_: Any,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Set up checkpointing for this process. An argument that is given overrides `deepspeed_config`.

    Args:
        mpu_: Gives the tensor-parallel group. With None, an earlier call's holds, or else the latest engine's.
        deepspeed_config: A config or its path, whose `activation_checkpointing` section is read.
        partition_activations: Each tensor-parallel rank keeps only its share of a call's inputs. All ranks of the
            group must then make the same calls.
        contiguous_checkpointing, num_checkpoints, synchronize: Hints without effect, as their keys in the config are.
        checkpoint_in_cpu: Keep the inputs, or the shares, on the host.
        profile: Print the time of each call and of its recomputation.
    """
    if deepspeed_config is not None:
        from deepspeed._config.training import parse_config  # Loads pydantic, which most callers can do without.

        section = parse_config(deepspeed_config).activation_checkpointing
        checkpoint_in_cpu = section.cpu_checkpointing if checkpoint_in_cpu is None else checkpoint_in_cpu
        profile = section.profile if profile is None else profile
        if partition_activations is None:
            partition_activations = section.partition_activations
    _settings.configured = True
    _settings.in_cpu = bool(checkpoint_in_cpu)
    _settings.partition = bool(partition_activations)
    _settings.profile = bool(profile)
    if mpu_ is not None:
        _settings.mpu = mpu_


def is_configured() -> bool:
    """Whether `configure` has been called. Checkpointing works without it."""
    return _settings.configured


def reset() -> None:
    """Free what checkpoints hold between passes. That is nothing here: all they save belongs to the autograd graph."""


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, keep only its inputs, and call it again in backward.

    As upstream, a list of results comes back as a tuple, and a tuple or list of one as that one result.

    Args:
        function: What to compute. It draws the same random numbers in both calls.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.
    """
    result = non_reentrant_checkpoint(function, *args, **kwargs)
    if type(result) in (list, tuple):
        return result[0] if len(result) == 1 else tuple(result)
    return result


def non_reentrant_checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Like `checkpoint`, but the result is passed on as it is.

    Args:
        function: What to compute. It draws the same random numbers in both calls.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    saves_inputs = (_settings.in_cpu or _settings.partition) and not _is_nested()
    with _saving([*args, *kwargs.values()]) if saves_inputs else contextlib.nullcontext():
        call = _RepeatableCall(function, len(args), tuple(kwargs))
        # torch restores the random state only of devices that it finds among the arguments.
        device = torch.empty(0, device=get_accelerator().current_device_name())
        return torch.utils.checkpoint.checkpoint(call, device, *args, *kwargs.values(), use_reentrant=False)


def _is_nested() -> bool:
    """A checkpoint further out keeps nothing of this one's inputs, which is less than any share."""
    try:
        hooks = active_saved_tensor_hooks()
    except LookupError:
        return False
    return hooks is not None and is_checkpoint_hook(hooks[0])


@contextlib.contextmanager
def _saving(arguments: Sequence[Any]) -> Iterator[None]:
    """Around a checkpoint. Its own hooks cover the call itself, so these see only its inputs."""
    # Only activations are freed by a move. Masks and weights live on.
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    activations = {id(each): each for each in tensors if each.grad_fn is not None and each.numel() and is_dense(each)}
    group = tensor_parallel_group(_settings.mpu or groups.mpu) if _settings.partition else None
    division = Division(list(activations.values()), group) if group else None
    saved: list[tuple[int, SavedInput]] = []

    def offload(each: SavedInput) -> None:
        if _settings.in_cpu and each.values is not None and streams_for(each.values.device).apart:
            _queue.add(each)

    def pack(tensor: torch.Tensor) -> SavedInput:
        each = SavedInput(tensor)
        if id(tensor) in activations:
            saved.append((id(tensor), each))
            if not division:
                offload(each)
        return each

    _queue.begin_call()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, SavedInput.take):
            yield
        _queue.flush()
        if division:  # The shares are known only now, so they leave during the next call.
            division.finish(saved)
            for _, each in saved:
                offload(each)
    finally:  # The graph keeps `pack`, and with it whatever these hold.
        activations.clear()
        saved.clear()
        division = None


class _RepeatableCall:
    """Gives every call the named streams that the first one found; torch restores the default stream.

    It takes keyword arguments by position, so that torch saves their tensors and mistakes none for its own options.
    """

    def __init__(self, function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> None:
        self._function = function
        self._positional = positional
        self._keywords = keywords
        self._streams: dict[str, torch.Tensor] | None = None

    def __call__(self, _device: torch.Tensor, *inputs: Any) -> Any:
        args = inputs[: self._positional]
        kwargs = dict(zip(self._keywords, inputs[self._positional :], strict=True))
        present = _tracker.get_states()
        if self._streams is None:
            self._streams = present
            with self._timed("forward"):
                return self._function(*args, **kwargs)
        _tracker.set_states(self._streams)
        try:
            with self._timed("recomputation"):
                return self._function(*args, **kwargs)
        finally:  # torch ends a recomputation early by raising.
            _tracker.set_states(present)

    def _timed(self, phase: str) -> contextlib.AbstractContextManager:
        return _printing_time(self._function, phase) if _settings.profile else contextlib.nullcontext()


@contextlib.contextmanager
def _printing_time(function: Callable[..., Any], phase: str) -> Iterator[None]:
    timer = SynchronizedWallClockTimer.Timer(phase)
    timer.start()
    try:
        yield
    finally:
        name = getattr(function, "__name__", type(function).__name__)
        print_dist(f"checkpoint of {name} time (ms) | {phase}: {timer.elapsed():.2f}", [0])


class CheckpointFunction:
    """`checkpoint`, in the form of upstream's autograd function."""

    @staticmethod
    def apply(run_function: Callable[..., Any], all_outputs: list[Any], *args: Any) -> Any:
        """Add the results of `run_function(*args)` to `all_outputs`, and return the tensors among them.

        Args:
            run_function: What to compute now, and again in backward.
            all_outputs: The list that receives every result, tensor or not.
            *args: Its positional arguments.
        """
        result = non_reentrant_checkpoint(run_function, *args)
        if torch.is_tensor(result):
            all_outputs.append(result)
            return result
        all_outputs.extend(result)
        return tuple(filter(torch.is_tensor, result))


def partition_activations_in_checkpoint(partition_activation: bool) -> None:
    """Switch `partition_activations` of `configure` on or off.

    Args:
        partition_activation: The new setting.
    """
    _settings.partition = bool(partition_activation)


def set_num_layers(nlayers: int) -> None:
    """A hint without effect, as `num_checkpoints` is in `configure`.

    Args:
        nlayers: It is not used.
    """


# GPT-NeoX imports these three.
_CUDA_RNG_STATE_TRACKER = _tracker
_MODEL_PARALLEL_RNG_TRACKER_NAME = MODEL_PARALLEL_STREAM


def _set_cuda_rng_state(new_state: torch.Tensor, device: Any = -1) -> None:
    get_accelerator().set_rng_state(new_state, None if device == -1 else device)


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    """The process's named random streams, which a checkpoint restores for its recomputation."""
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the device's default stream alike on all tensor-parallel ranks, and the tracker's stream apart.

    Args:
        seed: The same number on every rank of a tensor-parallel group.
    """
    get_accelerator().manual_seed(seed)
    _tracker.reset()
    _tracker.add(MODEL_PARALLEL_STREAM, _own_seed(seed))


def model_parallel_reconfigure_tp_seed(seed: int) -> None:
    """Seed only the tracker's stream anew.

    Args:
        seed: The same number on every rank of a tensor-parallel group.
    """
    with _tracker.fork():
        get_accelerator().manual_seed(_own_seed(seed))


def _own_seed(seed: int) -> int:
    for name in ("get_tensor_model_parallel_rank", "get_slice_parallel_rank", "get_model_parallel_rank"):
        if hasattr(_settings.mpu, name):
            return seed + _SEED_OFFSET + getattr(_settings.mpu, name)()
    return seed + _SEED_OFFSET
