"""Multiplies the loss so that small fp16 gradients do not vanish."""

from typing import Any

import torch

from deepspeed._config.sections import FP16Config
from deepspeed._config.training import ParsedConfig
from deepspeed._paths import pickled_as
from deepspeed.accelerator import get_accelerator


@pickled_as("deepspeed.runtime.fp16.loss_scaler")
class LossScaler:
    """A fixed scale. It ignores a saved one, since the config decides it.

    Args:
        scale: The factor by which the loss is multiplied.
    """

    dynamic = False

    def __init__(self, scale: float = 1.0) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        """The present scale."""
        return self.cur_scale

    def update_scale(self, overflow: bool) -> None:
        """Note how a step ended. Only a dynamic scale changes.

        Args:
            overflow: Whether its gradients were not finite.
        """

    def state_dict(self) -> dict[str, Any]:
        """The scale, and all else that a resumed run needs."""
        return {"cur_scale": self.cur_scale, "dynamic": self.dynamic}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state. Only a dynamic scale changes.

        Args:
            state: What `state_dict` returned.
        """


@pickled_as("deepspeed.runtime.fp16.loss_scaler")
class DynamicLossScaler(LossScaler):
    """A scale that halves after overflows, and doubles after a run of clean updates.

    Args:
        settings: The config's `fp16` section, which gives the next four too, or else the first scale.
        scale_window: The number of clean updates after which it doubles.
        min_scale: The lowest scale.
        delayed_shift: The number of overflows after which it halves.
        consecutive_hysteresis: Count only overflows in a row.
        raise_error_at_min_scale: Raise at an overflow that `min_scale` cannot cure.
        dtype: It has no effect.
        init_scale: The first scale, by name.
    """

    dynamic = True
    _raises = True

    def __init__(
        self,
        settings: FP16Config | float = 2.0**32,
        scale_window: int = 1000,
        min_scale: float = 1,
        delayed_shift: int = 1,
        consecutive_hysteresis: bool = False,
        raise_error_at_min_scale: bool = True,
        dtype: torch.dtype = torch.float16,
        *,
        init_scale: float | None = None,
    ) -> None:
        if isinstance(settings, FP16Config):
            super().__init__(2.0**settings.initial_scale_power)
            self._settings = settings
        else:
            super().__init__(init_scale or settings)
            self._settings = FP16Config(
                loss_scale_window=scale_window,
                min_loss_scale=min_scale,
                hysteresis=delayed_shift,
                consecutive_hysteresis=consecutive_hysteresis,
            )
        self._raises = raise_error_at_min_scale
        self.overflows = 0
        self.clean_steps = 0

    def update_scale(self, overflow: bool) -> None:
        if not self.dynamic:  # The program has fixed the scale.
            return
        settings = self._settings
        if overflow:
            self.overflows = self.overflows + 1
            self.clean_steps = 0
            if self.overflows >= settings.hysteresis:
                if self.cur_scale <= settings.min_loss_scale and self._raises:
                    raise FloatingPointError(
                        f"gradients are still not finite with the loss scale already at minimum ({self.cur_scale:g}): "
                        "the model overflows fp16, or its loss is not finite. Try bf16, or a lower learning rate."
                    )
                self.cur_scale = max(self.cur_scale / 2, settings.min_loss_scale)
            return
        self.clean_steps += 1
        if settings.consecutive_hysteresis:
            self.overflows = 0
        if self.clean_steps >= settings.loss_scale_window:
            self.cur_scale = 2 * self.cur_scale
            self.overflows = 0
            self.clean_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "overflows": self.overflows, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("dynamic", True):  # The scale 1 of a bf16 run says nothing about fp16.
            self.cur_scale = float(state["cur_scale"])
            self.overflows = state.get("overflows", 0)
            self.clean_steps = state.get("clean_steps", 0)


def CreateLossScaler(
    dtype: torch.dtype, static_loss_scale: float, dynamic_scaling: bool, dynamic_loss_args: dict[str, Any] | None
) -> LossScaler:
    """A scaler for a program's own loop.

    Args:
        dtype: Only fp16 needs a scaler, so any other dtype gets the scale 1.
        static_loss_scale: The scale, if it is fixed.
        dynamic_scaling: Make a `DynamicLossScaler`.
        dynamic_loss_args: Its arguments.
    """
    if dtype is not torch.float16:
        return LossScaler()
    if dynamic_scaling:
        return DynamicLossScaler(**dynamic_loss_args or {})
    return LossScaler(static_loss_scale)


def autocast_dtype(config: ParsedConfig) -> torch.dtype | None:
    section = config.torch_autocast
    return (section.dtype or torch.get_autocast_dtype(get_accelerator().device_name())) if section.enabled else None


def make_scaler(config: ParsedConfig) -> LossScaler:
    if not config.fp16.enabled and autocast_dtype(config) is not torch.float16:
        return LossScaler()
    return LossScaler(config.fp16.loss_scale) if config.fp16.loss_scale else DynamicLossScaler(config.fp16)
