"""The accumulation window: which backward reduces, which `step()` updates, and what multiplies the loss."""

import contextlib
from collections.abc import Iterator

from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.torch_internals import after_backward

from .ledger import Ledger
from .optim.loss_scaler import make_scaler


class Window:
    def __init__(self, config: DeepSpeedConfig, ledger: Ledger) -> None:
        self._config = config
        self._ledger = ledger
        self._failures = ledger.failures  # The count at the last step().
        self.scaler = make_scaler(config)
        self.micro_steps = 0  # The number of calls of step().
        self.boundary: bool | None = None  # The client's word, which overrides the count until it is set again.
        self.loss_was_scaled = False  # The running backward has come through the result of engine.scale().
        self.holding = 0
        self.reduces_in_backward = True
        self.is_open = False  # The last step() did not update.
        self.fresh_gradients = False  # A backward has run since then.

    @property
    def size(self) -> int:
        return self._config.gradient_accumulation_steps

    @property
    def loss_factor(self) -> float:
        """Reductions average over all replicas, but the ranks that share a sequence each have a part of one sum."""
        return self.scaler.cur_scale * max(self._config.sequence_parallel_size, 1)

    @property
    def gradient_factor(self) -> int:
        """Multiplies each gradient as it arrives, so that the mean over the data-parallel ranks is their sum."""
        return self._config.world_size if self._config.gradient_allreduce_op == "sum" else 1

    @property
    def may_be_cleared(self) -> bool:
        return self.fresh_gradients or not self.is_open

    @property
    def has_failed(self) -> bool:
        """Whether a pass or an update has raised since the last step(), here or on a rank that has said so."""
        return self._ledger.has_failed or self._ledger.failures > self._failures

    def restart(self) -> None:
        """Make the next micro-batch the first of its window."""
        self.micro_steps -= self.micro_steps % self.size
        self.is_open = False
        self.fresh_gradients = False

    def at_boundary(self) -> bool:
        if self.boundary is not None:
            return self.boundary
        return self._config.managed_gradient_accumulation and (self.micro_steps + 1) % self.size == 0

    def advance(self, updated: bool) -> None:
        self.micro_steps += 1
        self.is_open = not updated
        self.fresh_gradients = False
        self.loss_was_scaled = False
        self._ledger.has_failed = False
        self._failures = self._ledger.failures

    def note_scaled_backward(self, _: object) -> None:
        """A hook on a scaled loss. Another backward of the same micro-batch may start from a loss that is not."""
        self.loss_was_scaled = True
        after_backward(self._end_scaled_backward)

    def _end_scaled_backward(self) -> None:
        self.loss_was_scaled = False

    def reduces_now(self, every_backward: bool) -> bool:
        return self.reduces_in_backward and not self.holding and (every_backward or self.at_boundary())

    def plain_backward_factor(self) -> float:
        return (1.0 if self.loss_was_scaled else self.loss_factor) / self.size

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        self.holding += 1
        try:
            yield
        finally:
            self.holding -= 1
