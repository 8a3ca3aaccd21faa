"""Learning-rate schedules. Each is a function of one counter, `last_batch_iteration`, which is all of its state.

The counter is -1 during the first update, and `step()` follows each update.
"""

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from deepspeed._paths import pickled_as
from deepspeed._utils.logging import warn_once
from deepspeed._utils.spelling import closest, did_you_mean

LR_SCHEDULE = "lr_schedule"
LR_RANGE_TEST = "LRRangeTest"
ONE_CYCLE = "OneCycle"
WARMUP_LR = "WarmupLR"
WARMUP_DECAY_LR = "WarmupDecayLR"
WARMUP_COSINE_LR = "WarmupCosineLR"
VALID_LR_SCHEDULES = [LR_RANGE_TEST, ONE_CYCLE, WARMUP_LR, WARMUP_DECAY_LR, WARMUP_COSINE_LR]

# Keys of scheduler.params, in alphabetical order.
COS_MIN_RATIO = "cos_min_ratio"
CYCLE_FIRST_STAIR_COUNT = "cycle_first_stair_count"
CYCLE_FIRST_STEP_SIZE = "cycle_first_step_size"
CYCLE_MAX_LR = "cycle_max_lr"
CYCLE_MAX_MOM = "cycle_max_mom"
CYCLE_MIN_LR = "cycle_min_lr"
CYCLE_MIN_MOM = "cycle_min_mom"
CYCLE_SECOND_STAIR_COUNT = "cycle_second_stair_count"
CYCLE_SECOND_STEP_SIZE = "cycle_second_step_size"
DECAY_LR_RATE = "decay_lr_rate"
DECAY_MOM_RATE = "decay_mom_rate"
DECAY_STEP_SIZE = "decay_step_size"
EDGE_VALUE = "edge_value"
LR_RANGE_TEST_MIN_LR = "lr_range_test_min_lr"
LR_RANGE_TEST_STAIRCASE = "lr_range_test_staircase"
LR_RANGE_TEST_STEP_RATE = "lr_range_test_step_rate"
LR_RANGE_TEST_STEP_SIZE = "lr_range_test_step_size"
MID_VALUE = "mid_value"
TOTAL_NUM_STEPS = "total_num_steps"
WARMUP_MAX_LR = "warmup_max_lr"
WARMUP_MIN_LR = "warmup_min_lr"
WARMUP_MIN_RATIO = "warmup_min_ratio"
WARMUP_NUM_STEPS = "warmup_num_steps"
WARMUP_TYPE = "warmup_type"

WARMUP_LINEAR_RATE = "linear"
WARMUP_LOG_RATE = "log"

PerGroup = float | Sequence[float]


def _innermost(optimizer: Any) -> Any:
    """The torch optimizer inside any wrappers, or else the last of them that has parameter groups."""
    while not isinstance(optimizer, torch.optim.Optimizer) and getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"A schedule needs an optimizer or a wrapper of one, not {type(optimizer).__name__}")
    return optimizer


def _checked(name: str, value: Any, least: float = 0) -> Any:
    if isinstance(value, (bool, str)) or value is None or not least <= value < math.inf:
        raise ValueError(f"{name} must be a number of at least {least}, not {value!r}")
    return value


class _Schedule:
    def __init__(self, optimizer: Any, last_batch_iteration: int) -> None:
        self.optimizer = _innermost(optimizer)
        self.last_batch_iteration = last_batch_iteration

    def get_lr(self) -> list[float]:
        """The rate of each parameter group at the present count."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that the schedule last gave to the optimizer."""
        if not hasattr(self, "_last_lr"):
            raise AssertionError("need to call step() first")  # transformers looks for this type and these words.
        return self._last_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Count one update, and set the optimizer's rates.

        Args:
            last_batch_iteration: The count to jump to.
        """
        following = self.last_batch_iteration + 1
        self.last_batch_iteration = following if last_batch_iteration is None else last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        """The count, which is all of the state."""
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: Mapping[str, Any]) -> None:
        """Take up the saved count. The next update has the right rate even if the optimizer is not restored.

        Args:
            sd: What `state_dict` returned.
        """
        self.last_batch_iteration = sd["last_batch_iteration"]
        self._apply()

    def _start(self) -> None:
        # Any other count means that the client is resuming, and the optimizer already holds the rates.
        if self.last_batch_iteration == -1:
            self._apply()

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        # A group added after the schedule was made keeps its own rate.
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)  # Compiled and captured steps hold on to the tensor.
            else:
                group["lr"] = rate

    def _per_group(self, name: str, value: PerGroup) -> list[float]:
        groups = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, (list, tuple)) else [value] * groups
        if len(values) != groups:
            raise ValueError(f"{name} has {len(values)} values, but the optimizer has {groups} parameter groups")
        return [float(_checked(name, each)) for each in values]

    def _optimizer_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]


@pickled_as("deepspeed.runtime.lr_schedules")
class LRRangeTest(_Schedule):
    """Grows the rate without end, by `step_rate` times its first value every `step_size` updates.

    Args:
        optimizer: A torch optimizer, or a wrapper of one.
        lr_range_test_min_lr: The first rate, or one for each group.
        lr_range_test_step_size: The updates in one interval.
        lr_range_test_step_rate: Each interval adds this multiple of the first rate.
        lr_range_test_staircase: Add it at once, at the interval's end.
        last_batch_iteration: The count to start from. It is -1 for a new run.
    """

    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lr = self._per_group(LR_RANGE_TEST_MIN_LR, lr_range_test_min_lr)
        self.step_size = _checked(LR_RANGE_TEST_STEP_SIZE, lr_range_test_step_size, 1)
        self.step_rate = _checked(LR_RANGE_TEST_STEP_RATE, lr_range_test_step_rate, -math.inf)
        self.staircase = lr_range_test_staircase
        self._start()

    def get_lr(self) -> list[float]:
        done = self.last_batch_iteration + 1
        intervals = done // self.step_size if self.staircase else done / self.step_size
        return [first * (1 + self.step_rate * intervals) for first in self.min_lr]

    def step(self, batch_iteration: int | None = None) -> None:
        """Count one update, and set the optimizer's rates.

        Args:
            batch_iteration: The count to jump to.
        """
        super().step(batch_iteration)


@pickled_as("deepspeed.runtime.lr_schedules")
class OneCycle(_Schedule):
    """Takes the rate up and down once, and Adam's first beta down and up; then lets the rate decay.

    Args:
        optimizer: A torch optimizer, or a wrapper of one.
        cycle_min_lr, cycle_max_lr: The rate at the ends and at the peak. Either may have a value for each group.
        decay_lr_rate: After the cycle the rate is divided by 1 plus this, times the number of decay intervals.
        cycle_first_step_size: The updates that the rise takes.
        cycle_second_step_size: The updates that the fall takes. By default they are as many.
        cycle_first_stair_count: Rise in so many stairs, or smoothly if it is 0.
        cycle_second_stair_count: The same for the fall. By default it is as for the rise.
        decay_step_size: The updates in one decay interval, or 0 for no decay.
        cycle_momentum: Cycle the first beta too.
        cycle_min_mom, cycle_max_mom: That beta at the peak and at the ends.
        decay_mom_rate: After the cycle that beta is multiplied by 1 plus this, times the number of decay intervals.
        last_batch_iteration: The count to start from. It is -1 for a new run.
    """

    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lrs = self._per_group(CYCLE_MIN_LR, cycle_min_lr)
        self.max_lrs = self._per_group(CYCLE_MAX_LR, cycle_max_lr)
        self.first_step_size = _checked(CYCLE_FIRST_STEP_SIZE, cycle_first_step_size, 1)
        descent = cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size
        self.second_step_size = _checked(CYCLE_SECOND_STEP_SIZE, descent)
        self.total_size = self.first_step_size + self.second_step_size
        self.first_stair_count = self.second_stair_count = cycle_first_stair_count
        if cycle_second_stair_count is not None:
            self.second_stair_count = cycle_second_stair_count
        self.decay_step_size = _checked(DECAY_STEP_SIZE, decay_step_size)
        self.decay_lr_rate = _checked(DECAY_LR_RATE, decay_lr_rate, -math.inf)
        self.decay_mom_rate = _checked(DECAY_MOM_RATE, decay_mom_rate, -math.inf)
        self.cycle_momentum = cycle_momentum and all("betas" in group for group in self.optimizer.param_groups)
        if self.cycle_momentum:
            lows = self._per_group(CYCLE_MIN_MOM, cycle_min_mom)
            highs = self._per_group(CYCLE_MAX_MOM, cycle_max_mom)
            self._momenta = list(zip(lows, highs, strict=True))
        elif cycle_momentum:
            warn_once(f"OneCycle leaves momentum alone: {type(self.optimizer).__name__} has no betas")
        self._start()

    def _height(self) -> float:
        """How far up the cycle is: 0 at both ends and ever after, 1 at the peak."""
        done = self.last_batch_iteration + 1
        if done >= self.total_size:
            return 0.0
        if done <= self.first_step_size:
            distance = done
            length = self.first_step_size
            stairs = self.first_stair_count
        else:
            distance = self.total_size - done
            length = self.second_step_size
            stairs = self.second_stair_count
        return distance * stairs // length / stairs if stairs > 0 else distance / length

    def _decay(self, rate: float) -> float:
        beyond = self.last_batch_iteration + 1 - self.total_size
        return 1 + rate * (beyond / self.decay_step_size) if beyond > 0 and self.decay_step_size else 1.0

    def get_lr(self) -> list[float]:
        height = self._height()
        decay = self._decay(self.decay_lr_rate)
        return [(low + (high - low) * height) / decay for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """The betas of each group. As upstream, the second is always 0.99."""
        if not self.cycle_momentum:
            return None
        height = self._height()
        growth = self._decay(self.decay_mom_rate)
        return [((high - (high - low) * height) * growth, 0.99) for low, high in self._momenta]

    def step(self, batch_iteration: int | None = None) -> None:
        """Count one update, and set the optimizer's rates and betas.

        Args:
            batch_iteration: The count to jump to.
        """
        super().step(batch_iteration)

    def _apply(self) -> None:
        super()._apply()
        if betas := self.get_mom():
            if self.last_batch_iteration == -1:  # Upstream's first update runs at the low momentum.
                betas = [(low, 0.99) for low, _ in self._momenta]
            for group, pair in zip(self.optimizer.param_groups, betas, strict=False):
                group["betas"] = pair


class _Warmup(_Schedule):
    def __init__(self, optimizer: Any, steps: int, kind: str, last_batch_iteration: int) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if kind not in (WARMUP_LOG_RATE, WARMUP_LINEAR_RATE):
            raise ValueError(f'warmup_type must be "log" or "linear", not {kind!r}')
        self.warmup_type = kind
        self.warmup_num_steps = max(2, _checked(WARMUP_NUM_STEPS, steps))  # The warm-up divides by its logarithm.

    def _warmth(self) -> float:
        """How far the warm-up has come, from 0 to 1."""
        count = max(self.last_batch_iteration, 0)
        steps = self.warmup_num_steps
        if count >= steps:
            return 1.0
        return math.log(count + 1) / math.log(steps) if self.warmup_type == WARMUP_LOG_RATE else count / steps

    def _end_at(self, total_num_steps: int) -> None:
        self.total_num_steps = _checked(TOTAL_NUM_STEPS, total_num_steps)
        self._decay_steps = max(1, total_num_steps - self.warmup_num_steps)
        if total_num_steps < self.warmup_num_steps:
            warn_once(f"total_num_steps ({total_num_steps}) ends within warmup_num_steps ({self.warmup_num_steps})")


@pickled_as("deepspeed.runtime.lr_schedules")
class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr`, by default the optimizer's own rate, and stays there.

    Args:
        optimizer: A torch optimizer, or a wrapper of one.
        warmup_min_lr: The first rate, or one for each group.
        warmup_max_lr: The peak rate, or one for each group. By default it is the optimizer's own.
        warmup_num_steps: The updates that the rise takes.
        warmup_type: The shape of the rise: "log" or "linear".
        last_batch_iteration: The count to start from. It is -1 for a new run.
    """

    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = WARMUP_LOG_RATE,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        peak = self._optimizer_rates() if warmup_max_lr is None else warmup_max_lr
        self.min_lrs = self._per_group(WARMUP_MIN_LR, warmup_min_lr)
        self.max_lrs = self._per_group(WARMUP_MAX_LR, peak)
        self._start()

    def _get_gamma(self) -> float:
        """Where the rate lies between its bounds. Users' subclasses override this name."""
        return self._warmth()

    def get_lr(self) -> list[float]:
        height = self._get_gamma() if self.last_batch_iteration >= 0 else 0.0
        return [low + (high - low) * height for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]


@pickled_as("deepspeed.runtime.lr_schedules")
class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a straight line to `warmup_min_lr` at `total_num_steps`.

    Args:
        optimizer: A torch optimizer, or a wrapper of one.
        total_num_steps: The update at which the fall ends.
        warmup_min_lr: The first rate, or one for each group.
        warmup_max_lr: The peak rate, or one for each group. None takes the optimizer's own.
        warmup_num_steps: The updates that the rise takes.
        warmup_type: The shape of the rise: "log" or "linear".
        last_batch_iteration: The count to start from. It is -1 for a new run.
    """

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = WARMUP_LOG_RATE,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)
        self._end_at(total_num_steps)

    def _get_gamma(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmth()
        return max(0, self.total_num_steps - self.last_batch_iteration) / self._decay_steps


@pickled_as("deepspeed.runtime.lr_schedules")
class WarmupCosineLR(_Warmup):
    """Scales the optimizer's own rates: up from `warmup_min_ratio` to 1, then along a cosine to `cos_min_ratio`.

    Args:
        optimizer: A torch optimizer, or a wrapper of one.
        total_num_steps: The update at which the fall ends.
        warmup_min_ratio: The first rate, as a share of the optimizer's own.
        warmup_num_steps: The updates that the rise takes.
        cos_min_ratio: The last rate, likewise.
        warmup_type: The shape of the rise: "log" or "linear".
        last_batch_iteration: The count to start from. It is -1 for a new run.
    """

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = WARMUP_LOG_RATE,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self._end_at(total_num_steps)
        self.warmup_min_ratio = _checked(WARMUP_MIN_RATIO, warmup_min_ratio)
        self.cos_min_ratio = _checked(COS_MIN_RATIO, cos_min_ratio)
        self.org_lrs = self._optimizer_rates()
        self._start()

    def get_lr_ratio(self) -> float:
        """The present rate, as a share of the peak."""
        if self.last_batch_iteration < 0:
            return 0.0
        past = self.last_batch_iteration + 1 - self.warmup_num_steps
        if past <= 0:
            floor = self.warmup_min_ratio
            height = self._warmth()
        else:
            floor = self.cos_min_ratio
            height = (1 + math.cos(math.pi * min(past / self._decay_steps, 1))) / 2
        return floor + (1 - floor) * height

    def get_lr(self) -> list[float]:
        ratio = self.get_lr_ratio()
        return [peak * ratio for peak in self.org_lrs]


SCHEDULES = {kind.__name__: kind for kind in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)}


def _suggest(typed: str, names: Collection[str]) -> str:
    return did_you_mean(closest(typed, names, 0.7), otherwise=f"choose from {', '.join(names)}")


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    return {name: each for name, each in inspect.signature(kind).parameters.items() if name != "optimizer"}


def build_scheduler(name: str, optimizer: Any, params: Mapping[str, Any] | None = None) -> Any:
    """Make the scheduler that a config names: one of the five here, or one of torch's.

    Args:
        name: The name of its class, as in `scheduler.type`.
        optimizer: The optimizer whose learning rates it sets.
        params: The other arguments of that class, as in `scheduler.params`.
    """
    kinds: dict[str, type] = dict(SCHEDULES)
    kinds.update((each, getattr(torch.optim.lr_scheduler, each)) for each in torch.optim.lr_scheduler.__all__)
    del kinds["LRScheduler"]
    if name not in kinds:
        raise ValueError(f"scheduler.type {name!r} is unknown{_suggest(name, kinds)}")
    params = params or {}
    accepted = parameters_of(kinds[name])
    for key in params:
        if key not in accepted:
            raise ValueError(f"scheduler.params.{key} is not a parameter of {name}{_suggest(key, accepted)}")
    if missing := [key for key, each in accepted.items() if each.default is each.empty and key not in params]:
        raise ValueError(f'{name} needs a value other than "auto" for {", ".join(missing)} in scheduler.params')
    return kinds[name](_innermost(optimizer), **params)


def step_scheduler(scheduler: Any, samples: int, keywords: Mapping[str, Any]) -> None:
    """Advance any scheduler after an update. One that needs an increment, as Megatron's does, gets `samples`."""
    if not keywords and isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        warn_once("the engine does not step ReduceLROnPlateau: call its step(metric), or give engine.step() lr_kwargs")
        return
    try:
        scheduler.step(**keywords)
    except TypeError as error:
        # The signature would not tell, since wrappers pass on `*args`.
        if keywords or "step() missing 1 required positional argument" not in str(error):
            raise
        scheduler.step(samples)
