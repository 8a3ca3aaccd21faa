"""An engine that alternates training with generation.

There is one model and one set of weights, so generation cannot see stale ones. Below stage 3 that is all it takes.
At stage 3 the weights are borrowed for the length of a `generate`, in which the model runs as a plain one.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from deepspeed._sharding.loans import check_loaded
from deepspeed._sharding.model import ShardedModel
from deepspeed._sharding.slot import slots_of
from deepspeed._sharding.stage3 import Stage3Model
from deepspeed._utils.logging import warn_once
from deepspeed.accelerator import get_accelerator

from .engine import DeepSpeedEngine


@contextlib.contextmanager
def _whole(model: Stage3Model) -> Iterator[None]:
    """Unlike `GatheredParameters` it ends with no meeting, so a rank that is done need not wait for the others."""
    schedule, hooked = model.schedule, bool(model.hooks)
    slots = [slot for slot in slots_of(model.module.parameters()) if slot.whole is None and slot.schedule is schedule]
    slots = [slot for slot in slots if not (slot.loan and slot.loan.pins)]
    check_loaded(slots)
    if slots:
        schedule.residency.stale = True  # What earlier passes left gathered would be a second copy.
    schedule.loans.borrow(slots)
    model.detach()
    try:
        yield
    finally:
        schedule.loans.unpin(slots, final=True)
        for slot in slots:
            schedule.loans.close_if_unchanged(slot)  # The next vote stores any other.
        if hooked:
            model.attach()


class _Generate:
    """Takes the place of a module's `generate`, since clients call that as well as the engine's."""

    __wrapped__: Callable[..., Any]

    def __init__(self, generate: Callable[..., Any], model: ShardedModel) -> None:
        functools.update_wrapper(self, generate)
        self._model, self._section = model, model.config.hybrid_engine
        self._can_sync = "synced_gpus" in inspect.signature(generate).parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        model.resume()
        if model.retired or model.schedule.depth:  # A forward that generates stays within its pass.
            return self.__wrapped__(*args, **kwargs)
        model.parking.before_forward()
        with contextlib.ExitStack() as stack:
            if self._section.release_inference_cache:
                stack.callback(get_accelerator().empty_cache)
                stack.callback(model.schedule.transport.pool.clear)
            if isinstance(model, Stage3Model) and self._section.pin_parameters:
                stack.enter_context(_whole(model))
                if self._can_sync:  # transformers would run every rank until the last is done, voting on each token.
                    kwargs["synced_gpus"] = False
            return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the module is a plain module."""
        return functools.partial, (self.__wrapped__,)


class DeepSpeedHybridEngine(DeepSpeedEngine):
    """Made by `deepspeed.initialize` when `hybrid_engine.enabled` is set."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        section = self._config.hybrid_engine
        if section.inference_tp_size > 1 and section.pin_parameters and isinstance(self.sharding, Stage3Model):
            warn_once(
                "hybrid_engine.inference_tp_size has no effect: each rank generates with all of the model. "
                "If that does not fit, set hybrid_engine.pin_parameters to false"
            )
        for module in self.module.modules():  # Wrappers such as PEFT's have the model that generates inside.
            if inspect.isfunction(getattr(type(module), "generate", None)) or callable(vars(module).get("generate")):
                generate: Any = module.generate
                plain = generate.__wrapped__ if isinstance(generate, _Generate) else generate
                vars(module)["generate"] = _Generate(plain, self.sharding)

    def generate(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module.generate(*inputs, **kwargs)  # type: ignore[operator]
