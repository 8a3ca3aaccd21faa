"""An engine that alternates training with generation.

There is one model and one set of weights, so generation cannot see stale ones. Below stage 3 that is all it takes.
At stage 3 the weights are gathered for the length of a `generate`, in which the model runs as a plain one.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from deepspeed._sharding import GatheredParameters, Sharding
from deepspeed._utils.logging import warn_once
from deepspeed._utils.turns import in_turn
from deepspeed.accelerator import get_accelerator

from .engine import DeepSpeedEngine


class _Generate:
    """Takes the place of a module's `generate`, since clients call that as well as the engine's."""

    __wrapped__: Callable[..., Any]

    def __init__(self, generate: Callable[..., Any], sharding: Sharding, section: Any) -> None:
        functools.update_wrapper(self, generate)
        self._sharding = sharding
        self._section = section
        self._can_sync = "synced_gpus" in inspect.signature(generate).parameters

    @in_turn
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self._section.release_inference_cache:
                stack.callback(get_accelerator().empty_cache)
                stack.callback(self._sharding.free_idle_buffers)
            gathered = stack.enter_context(self._sharding.generating(self._section.pin_parameters))
            if gathered and self._can_sync:
                # transformers would run every rank until the last is done, with a collective for each token.
                kwargs["synced_gpus"] = False
            if self._sharding.model.packer.experts and self._can_sync:  # A rank that is done still runs its experts.
                kwargs["synced_gpus"] = True
            return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the module is a plain module."""
        return functools.partial, (self.__wrapped__,)


class DeepSpeedHybridEngine(DeepSpeedEngine):
    """An engine whose model generates quickly between updates. `initialize` makes it if `hybrid_engine.enabled` is set.

    Args:
        *args, **kwargs: Those of `DeepSpeedEngine`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        section = self._config.hybrid_engine
        if section.inference_tp_size > 1 and section.pin_parameters and self._sharding.stage == 3:
            warn_once(
                "hybrid_engine.inference_tp_size has no effect: each rank generates with all of the model. "
                "If that does not fit, set hybrid_engine.pin_parameters to false"
            )
        for module in self.module.modules():  # Wrappers such as PEFT's have the model that generates inside.
            if inspect.isfunction(getattr(type(module), "generate", None)) or callable(vars(module).get("generate")):
                generate: Any = module.generate
                plain = generate.__wrapped__ if isinstance(generate, _Generate) else generate
                vars(module)["generate"] = _Generate(plain, self._sharding, section)

    def generate(self, *inputs: Any, **kwargs: Any) -> Any:
        """The model's own `generate`.

        Args:
            *inputs, **kwargs: Its arguments.
        """
        return self.module.generate(*inputs, **kwargs)  # type: ignore[operator]

    def fuse_lora_weight(self) -> None:
        """Collective. Call the method of this name on each layer that has it, as DeepSpeed-Chat's LoRA layers do."""
        self._on_lora_layers("fuse_lora_weight")

    def unfuse_lora_weight(self) -> None:
        """Collective. Undo `fuse_lora_weight`, through each layer's method of this name."""
        self._on_lora_layers("unfuse_lora_weight")

    @in_turn
    def _on_lora_layers(self, method: str) -> None:
        for layer in self.module.modules():
            if hasattr(type(layer), method):
                with GatheredParameters(layer.parameters()):
                    getattr(layer, method)()
