"""Named random streams beside the device's default one.

Tensor-parallel ranks need dropout that agrees on replicated activations and differs on split ones. The default stream
serves the first; `with tracker.fork():` switches to a stream for the second.
"""

import contextlib
from collections.abc import Iterator

import torch

from deepspeed.accelerator import get_accelerator

MODEL_PARALLEL_STREAM = "model-parallel-rng"


class CudaRNGStatesTracker:
    """Holds the streams of whichever device is in use, despite its name."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all streams."""
        self.states_: dict[str, torch.Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, torch.Tensor]:
        """A snapshot: states are replaced, never changed in place."""
        return dict(self.states_)

    def set_states(self, states: dict[str, torch.Tensor]) -> None:
        """Replace all streams.

        Args:
            states: What `get_states` returned.
        """
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Start a stream.

        Args:
            name: A name that no other stream has.
            seed: A seed that no other stream has.
        """
        if name in self.states_:
            raise ValueError(f"There is already a random stream named {name!r}")
        if seed in self.seeds_:
            raise ValueError(f"Seed {seed} is taken: stream {name!r} would repeat another stream's numbers")
        self.seeds_.add(seed)
        self.states_[name] = get_accelerator().get_rng_state()
        with self.fork(name):
            get_accelerator().manual_seed(seed)

    @contextlib.contextmanager
    def fork(self, name: str = MODEL_PARALLEL_STREAM) -> Iterator[None]:
        """Draw from the named stream, and leave the default one where it was.

        Args:
            name: By default, the stream that differs between tensor-parallel ranks.
        """
        if name not in self.states_:
            raise ValueError(f"There is no random stream {name!r}; call model_parallel_cuda_manual_seed() or add()")
        device = get_accelerator()
        outside = device.get_rng_state()
        device.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = device.get_rng_state()
            device.set_rng_state(outside)
