"""Command-line flags for the learning-rate schedules, and their way into a config."""

import argparse
from collections.abc import Mapping
from typing import Any

from .lr_schedules import (
    COS_MIN_RATIO,
    CYCLE_FIRST_STAIR_COUNT,
    CYCLE_FIRST_STEP_SIZE,
    CYCLE_MAX_LR,
    CYCLE_MAX_MOM,
    CYCLE_MIN_LR,
    CYCLE_MIN_MOM,
    CYCLE_SECOND_STAIR_COUNT,
    CYCLE_SECOND_STEP_SIZE,
    DECAY_LR_RATE,
    DECAY_MOM_RATE,
    DECAY_STEP_SIZE,
    LR_RANGE_TEST,
    LR_RANGE_TEST_MIN_LR,
    LR_RANGE_TEST_STAIRCASE,
    LR_RANGE_TEST_STEP_RATE,
    LR_RANGE_TEST_STEP_SIZE,
    LR_SCHEDULE,
    ONE_CYCLE,
    SCHEDULES,
    VALID_LR_SCHEDULES,
    WARMUP_DECAY_LR,
    WARMUP_LOG_RATE,
    WARMUP_LR,
    WARMUP_MAX_LR,
    WARMUP_MIN_LR,
    WARMUP_MIN_RATIO,
    WARMUP_NUM_STEPS,
    WARMUP_TYPE,
    LRRangeTest,
    OneCycle,
    WarmupCosineLR,
    WarmupLR,
    parameters_of,
)

# These defaults are upstream's, and differ from those of the classes. A step size or count of -1 means "not given".
_FLAGS: dict[str, Any] = {
    LR_RANGE_TEST_MIN_LR: 0.001,
    LR_RANGE_TEST_STEP_RATE: 1.0,
    LR_RANGE_TEST_STEP_SIZE: 1000,
    LR_RANGE_TEST_STAIRCASE: False,
    CYCLE_FIRST_STEP_SIZE: 1000,
    CYCLE_FIRST_STAIR_COUNT: -1,
    CYCLE_SECOND_STEP_SIZE: -1,
    CYCLE_SECOND_STAIR_COUNT: -1,
    DECAY_STEP_SIZE: 1000,
    CYCLE_MIN_LR: 0.01,
    CYCLE_MAX_LR: 0.1,
    DECAY_LR_RATE: 0.0,
    "cycle_momentum": False,
    CYCLE_MIN_MOM: 0.8,
    CYCLE_MAX_MOM: 0.9,
    DECAY_MOM_RATE: 0.0,
    WARMUP_MIN_LR: 0.0,
    WARMUP_MAX_LR: 0.001,
    WARMUP_NUM_STEPS: 1000,
    WARMUP_TYPE: WARMUP_LOG_RATE,
    WARMUP_MIN_RATIO: 0.01,
    COS_MIN_RATIO: 0.01,
}


def add_tuning_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add a flag for each parameter of the schedules. `get_config_from_args` makes a config section of them.

    Args:
        parser: The script's parser, which is returned.
    """
    group = parser.add_argument_group("Learning-rate schedule")
    group.add_argument(f"--{LR_SCHEDULE}", help=f"one of {', '.join(VALID_LR_SCHEDULES)}")
    for flag, default in _FLAGS.items():
        users = ", ".join(name for name, kind in SCHEDULES.items() if flag in parameters_of(kind))
        how: dict[str, Any] = {"action": "store_true"} if default is False else {"type": type(default)}
        group.add_argument(f"--{flag}", default=default, help=f"for {users} (default: %(default)s)", **how)
    return parser


def get_config_from_args(args: argparse.Namespace) -> tuple[dict[str, Any] | None, str | None]:
    """Returns (the config's scheduler section for those flags, None), or (None, the reason why there is none).

    Args:
        args: The parsed flags of `add_tuning_arguments`.
    """
    name = getattr(args, LR_SCHEDULE, None)
    if name not in SCHEDULES:
        return None, f"--{LR_SCHEDULE} must be one of {', '.join(VALID_LR_SCHEDULES)}, not {name!r}"
    given = {key: getattr(args, key, None) for key in parameters_of(SCHEDULES[name])}
    return {"type": name, "params": {key: value for key, value in given.items() if value not in (None, -1)}}, None


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """The flags of `add_tuning_arguments` in this process's command line, and the words that are left."""
    return add_tuning_arguments(argparse.ArgumentParser()).parse_known_args()


def _override(kind: type, args: argparse.Namespace, params: dict[str, Any]) -> None:
    given = {key: getattr(args, key, None) for key in parameters_of(kind) if key in _FLAGS}
    params.update({key: value for key, value in given.items() if value is not None})


def override_lr_range_test_params(args: argparse.Namespace, params: dict[str, Any]) -> None:
    """Copy the flags of `LRRangeTest` from `args` into `params`.

    Args:
        args: The parsed flags of `add_tuning_arguments`.
        params: A scheduler's `params`, which are changed in place.
    """
    _override(LRRangeTest, args, params)


def override_1cycle_params(args: argparse.Namespace, params: dict[str, Any]) -> None:
    """Copy the flags of `OneCycle` from `args` into `params`. Whether momentum cycles is left to `params`.

    Args:
        args: The parsed flags of `add_tuning_arguments`.
        params: A scheduler's `params`, which are changed in place.
    """
    _override(OneCycle, argparse.Namespace(**{**vars(args), "cycle_momentum": None}), params)


def override_warmupLR_params(args: argparse.Namespace, params: dict[str, Any]) -> None:
    """Copy the flags of `WarmupLR` from `args` into `params`.

    Args:
        args: The parsed flags of `add_tuning_arguments`.
        params: A scheduler's `params`, which are changed in place.
    """
    _override(WarmupLR, args, params)


def override_warmupCosineLR_params(args: argparse.Namespace, params: dict[str, Any]) -> None:
    """Copy the flags of `WarmupCosineLR` from `args` into `params`.

    Args:
        args: The parsed flags of `add_tuning_arguments`.
        params: A scheduler's `params`, which are changed in place.
    """
    _override(WarmupCosineLR, args, params)


def override_params(args: argparse.Namespace, params: dict[str, Any]) -> None:
    """Copy the flags of every schedule from `args` into `params`.

    Args:
        args: The parsed flags of `add_tuning_arguments`.
        params: A scheduler's `params`, which are changed in place.
    """
    override_lr_range_test_params(args, params)
    override_1cycle_params(args, params)
    override_warmupLR_params(args, params)
    override_warmupCosineLR_params(args, params)


_RATE_KEYS = {
    LR_RANGE_TEST: LR_RANGE_TEST_MIN_LR,
    ONE_CYCLE: CYCLE_MAX_LR,
    WARMUP_LR: WARMUP_MAX_LR,
    WARMUP_DECAY_LR: WARMUP_MAX_LR,
}


def get_lr_from_config(config: Mapping[str, Any]) -> tuple[Any, str]:
    """Returns (the rate that a scheduler section names, ""), or (None, the reason why it names none).

    Args:
        config: The config's `scheduler` section, as a dict.
    """
    key = _RATE_KEYS.get(config.get("type", ""))
    if key is None:
        return None, f"only {', '.join(_RATE_KEYS)} name a learning rate, and the type is {config.get('type')!r}"
    if key not in config.get("params", ()):
        return None, f"the scheduler's params have no {key}"
    return config["params"][key], ""
