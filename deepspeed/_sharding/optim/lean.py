"""Lean state: masters and moments of fewer than 32 bits, which are rounded stochastically (ops/rounding.py).

A lean master is the 16-bit weight itself. The one-pass kernels read and write such state as it lies. Any other
optimizer is shown fp32 copies for the length of one call, and its results are rounded back.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed._config.training import DeepSpeedConfig
from deepspeed.ops.moments import IS_SIGNED, QuantizedMoment, store_rounded
from deepspeed.ops.rounding import counter_at, draws_for

# The draws change with each step, so this key counts the steps of an optimizer that does not.
_ROUNDING_STEP = "rounding_step"


@dataclass(frozen=True)
class StateForm:
    """How masters and element-wise state are held. Each field is the config key that asks for it, or else empty."""

    narrow_masters: str = ""
    bf16_moments: str = ""
    quantized_moments: str = ""

    @classmethod
    def of(cls, config: DeepSpeedConfig) -> "StateForm":
        """The form that a config asks for."""
        return cls(*config.lean_keys)

    @property
    def narrow_moments(self) -> str:
        """The key that gives the moments fewer than 32 bits, if there is one."""
        return self.quantized_moments or self.bf16_moments

    @property
    def is_lean(self) -> bool:
        """Whether a step rounds anything stochastically."""
        return bool(self.narrow_masters or self.narrow_moments)

    def master_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The dtype of the masters of such weights."""
        return weights if self.narrow_masters else widened_dtype(weights)

    def state_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that stands for `dtype` in element-wise state. Moments in 8 bits count as bf16."""
        return torch.bfloat16 if self.narrow_moments and dtype is torch.float32 else dtype

    def empty_state(
        self, key: str, dtype: torch.dtype, numel: int, empty: Callable[[int, torch.dtype], Tensor]
    ) -> Tensor:
        """Room for the flat state `key`, in memory from `empty(length, dtype)`."""
        dtype = self.state_dtype(dtype)
        if self.quantized_moments and dtype is torch.bfloat16 and key in IS_SIGNED:
            return QuantizedMoment.zeros(numel, key, empty)
        return empty(numel, dtype)

    def state_for(self, master: Tensor, key: str, present: Any) -> Tensor:
        """`present` if that has this form. Otherwise new room for the state `key`, beside the master."""
        dtype = self.state_dtype(widened_dtype(master.dtype))
        is_quantized = bool(self.quantized_moments) and dtype is torch.bfloat16 and key in IS_SIGNED
        if present is not None and present.dtype is dtype and isinstance(present, QuantizedMoment) == is_quantized:
            return present
        return self.empty_state(key, dtype, len(master), lambda length, dtype: master.new_empty(length, dtype=dtype))


class Rounding(NamedTuple):
    """What one call of the optimizer needs to know of lean state."""

    form: StateForm
    counters: Mapping[Tensor, int]  # For each master, that of its first element.


def widened_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are updated."""
    return torch.promote_types(dtype, torch.float32)


def counter_of(name: str) -> int:
    """The counter of a parameter's first element. A name is the same at every stage, and on any number of ranks."""
    return zlib.crc32(name.encode())


def prepare_state(optimizer: Any, keys: Iterable[str], stepped: Mapping[Tensor, Tensor], form: StateForm) -> None:
    """Give the state of the masters in `stepped` its form, before a kernel makes it in the master's dtype."""
    for group in optimizer.param_groups:
        for master in filter(stepped.__contains__, group["params"]):
            state = optimizer.state[master]
            for key in keys:
                present = state.get(key)
                if present is None and state.get("step", 0):
                    continue  # The optimizer reports the loss of its state.
                home = form.state_for(master, key, present)
                if present is None:
                    state[key] = _filled(home, group.get("initial_accumulator_value", 0) if key == "sum" else 0)
                elif home is not present:
                    state[key] = home.copy_(present)


def _filled(state: Tensor, value: float) -> Tensor:
    return state if isinstance(state, QuantizedMoment) and not value else state.fill_(value)


@contextlib.contextmanager
def widened(optimizer: torch.optim.Optimizer, masters: Iterable[Tensor], rounding: Rounding) -> Iterator[None]:
    """Inside, these masters and their state are in fp32. Afterwards the results are rounded into their places."""
    with contextlib.ExitStack() as stack:
        for master in masters:
            stack.enter_context(_widened(optimizer, master, rounding.form, rounding.counters[master]))
        yield


@contextlib.contextmanager
def _widened(optimizer: torch.optim.Optimizer, master: Tensor, form: StateForm, counter: int) -> Iterator[None]:
    state = optimizer.state.get(master, {})
    taken = state.pop(_ROUNDING_STEP, 0)  # Optimizers take an empty state for the sign of a first step.
    place = master.data
    homes = _moments(state, master) if form.narrow_moments else {}
    state.update({key: home.to(widened_dtype(home.dtype)) for key, home in homes.items()})
    master.data = place.to(widened_dtype(place.dtype))
    try:
        yield
    finally:
        result = master.data
        master.data = place
        state = optimizer.state[master]
        if "step" not in state:
            state[_ROUNDING_STEP] = taken + 1
        counter = counter_at(counter, int(state.get("step", taken + 1)))
        if result.dtype is not place.dtype:
            store_rounded(place, result, draws_for(result, counter))
        for key, values in _moments(state, master).items() if form.narrow_moments else ():
            if values.dtype is torch.float32:
                state[key] = form.state_for(master, key, homes.get(key))
                store_rounded(state[key], values, draws_for(values, counter + counter_of(key)))


def _moments(state: dict[str, Any], master: Tensor) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if torch.is_tensor(value) and value.shape == master.shape}
