"""LR schedules against values worked out from their definitions, and against upstream's."""

import argparse
import inspect
import json
import math
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from deepspeed.runtime import lr_schedules

PEER = Path(__file__).parents[1] / ".venv-peer/bin/python"
CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 5, "cycle_first_step_size": 4}
LINEAR = {"warmup_num_steps": 4, "warmup_type": "linear"}
RANGE = {"lr_range_test_min_lr": 2, "lr_range_test_step_size": 2, "lr_range_test_step_rate": 3}
DECAY = {"decay_step_size": 2, "decay_lr_rate": 2, "decay_mom_rate": 0.01}

# The rate in force during each update, for an optimizer that starts at 8.
EXPECTED = [
    ("LRRangeTest", RANGE, [2, 5, 8, 11, 14]),
    ("LRRangeTest", RANGE | {"lr_range_test_staircase": True}, [2, 2, 8, 8, 14]),
    ("OneCycle", CYCLE, [1, 2, 3, 4, 5, 4, 3, 2, 1, 1, 1]),
    ("OneCycle", CYCLE | DECAY | {"cycle_second_step_size": 2}, [1, 2, 3, 4, 5, 3, 1, 1 / 2, 1 / 3, 1 / 4]),
    ("OneCycle", CYCLE | {"cycle_first_stair_count": 2}, [1, 1, 3, 3, 5, 3, 3, 1, 1]),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 0}, [1, 2, 3, 4, 1, 1]),
    ("WarmupLR", LINEAR, [0, 0, 2, 4, 6, 8, 8]),
    ("WarmupLR", {"warmup_min_lr": 1, "warmup_max_lr": 3, "warmup_num_steps": 4}, [1, 1, 2, 1 + math.log2(3), 3, 3]),
    ("WarmupLR", {"warmup_num_steps": 1}, [0, 0, 8, 8]),
    (
        "WarmupDecayLR",
        LINEAR | {"total_num_steps": 6, "warmup_min_lr": 1, "warmup_max_lr": 5},
        [1, 1, 2, 3, 4, 5, 3, 1, 1],
    ),
    (
        "WarmupCosineLR",
        LINEAR | {"total_num_steps": 7, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.5},
        [0, 4, 5, 6, 7, 7, 5, 4, 4],
    ),
]
RUNS = [(name, params) for name, params, _ in EXPECTED] + [
    ("LRRangeTest", {"lr_range_test_min_lr": [0.1, 0.2]}),
    ("OneCycle", {"cycle_min_lr": [0.1, 0.2], "cycle_max_lr": 0.7, "cycle_first_step_size": 11} | DECAY),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 13, "cycle_second_stair_count": 3, "cycle_min_mom": [0.5, 0.6]}),
    ("OneCycle", CYCLE | {"cycle_momentum": False, "cycle_first_stair_count": 3, "last_batch_iteration": 2}),
    ("WarmupLR", {"warmup_num_steps": 17, "last_batch_iteration": 5}),
    ("WarmupDecayLR", {"total_num_steps": 31, "warmup_num_steps": 7}),
    ("WarmupDecayLR", {"total_num_steps": 3, "warmup_num_steps": 7}),
    ("WarmupCosineLR", {"total_num_steps": 31, "warmup_num_steps": 7}),
    ("WarmupCosineLR", {"total_num_steps": 1, "warmup_num_steps": 1}),
]


def adam(rate=8.0):
    return torch.optim.Adam([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 0.5}], lr=rate)


def trace(scheduler, steps):
    """Rate and betas of each group during each update."""
    rows = []
    for _ in range(steps):
        rows.append([float(x) for group in scheduler.optimizer.param_groups for x in (group["lr"], *group["betas"])])
        scheduler.step()
    return rows


@pytest.mark.parametrize("name, params, rates", EXPECTED)
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_rates(name, params, rates, kind):
    optimizer = adam(first := kind(8.0))
    scheduler = lr_schedules.build_scheduler(name, optimizer, params)
    assert [row[0] for row in trace(scheduler, len(rates))] == pytest.approx(rates)
    assert scheduler.get_last_lr() == pytest.approx([float(group["lr"]) for group in optimizer.param_groups])
    assert kind is float or optimizer.param_groups[0]["lr"] is first


def test_momentum_moves_against_the_rate():
    rows = trace(lr_schedules.OneCycle(adam(), **CYCLE, **DECAY, cycle_min_mom=0.5), 11)
    assert [row[1] for row in rows] == pytest.approx([0.5, 0.8, 0.7, 0.6, 0.5, 0.6, 0.7, 0.8, 0.9, 0.9045, 0.909])
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1)
    assert lr_schedules.OneCycle(sgd, **CYCLE).get_mom() is None and "betas" not in sgd.param_groups[0]


@pytest.mark.parametrize("name, params", RUNS)
def test_a_resumed_schedule_goes_on_at_once(name, params):
    first, second = (lr_schedules.build_scheduler(name, adam(), params) for _ in range(2))
    trace(first, 3)
    second.load_state_dict(first.state_dict())
    assert trace(second, 9) == trace(first, 9)


def test_wrappers_are_seen_through():
    inner = adam()
    twice = types.SimpleNamespace(optimizer=types.SimpleNamespace(optimizer=inner))
    assert lr_schedules.build_scheduler("StepLR", twice, {"step_size": 1}).optimizer is inner
    lr_schedules.WarmupLR(types.SimpleNamespace(param_groups=inner.param_groups), **LINEAR).step(3)
    assert inner.param_groups[0]["lr"] == 6
    with pytest.raises(TypeError, match="NoneType"):
        lr_schedules.WarmupLR(None)


def test_the_error_that_transformers_tolerates():
    with pytest.raises(AssertionError, match="need to call step"):
        lr_schedules.WarmupLR(adam(), last_batch_iteration=4).get_last_lr()


@pytest.mark.parametrize(
    "name, params, words",
    [
        ("warmuplr", {}, "did you mean WarmupLR"),
        ("CosineAnealingLR", {}, "did you mean CosineAnnealingLR"),
        ("WarmupLR", {"warmup_steps": 3}, "warmup_steps .* did you mean warmup_num_steps"),
        ("WarmupDecayLR", {}, "total_num_steps"),
        ("WarmupLR", {"warmup_type": "liner"}, "warmup_type"),
        ("WarmupLR", {"warmup_num_steps": -1}, "warmup_num_steps"),
        ("WarmupLR", {"warmup_max_lr": math.nan}, "warmup_max_lr"),
        ("WarmupLR", {"warmup_max_lr": [1, 2, 3]}, "3 values.* 2 parameter groups"),
    ],
)
def test_faults_are_named(name, params, words):
    with pytest.raises(ValueError, match=words):
        lr_schedules.build_scheduler(name, adam(), params)


def test_flags_make_a_schedule():
    parser = lr_schedules.add_tuning_arguments(argparse.ArgumentParser())
    flags = ["--lr_schedule", "OneCycle", "--cycle_min_lr", "1", "--cycle_max_lr", "5", "--cycle_first_step_size", "2"]
    section, _ = lr_schedules.get_config_from_args(parser.parse_args(flags))
    rows = trace(lr_schedules.build_scheduler(section["type"], adam(), section["params"]), 5)
    assert [row[0] for row in rows] == [1, 3, 5, 3, 1]
    assert lr_schedules.get_config_from_args(parser.parse_args([]))[0] is None


def facts():
    """What both packages must agree on."""
    kinds = {name: getattr(lr_schedules, name) for name in lr_schedules.VALID_LR_SCHEDULES}
    schedulers = [kinds[name](adam(), **params) for name, params in RUNS]
    return {
        "traces": [trace(scheduler, 40) for scheduler in schedulers],
        "states": [scheduler.state_dict() for scheduler in schedulers],
        "constants": {name: value for name, value in vars(lr_schedules).items() if name.isupper() and name[0] != "_"},
        "flags": vars(lr_schedules.add_tuning_arguments(argparse.ArgumentParser()).parse_args([])),
        "signatures": [
            [[p.name, repr(p.default)] for p in inspect.signature(function).parameters.values()]
            for kind in kinds.values()
            for function in (kind, kind.step, kind.load_state_dict)
        ],
    }


@pytest.mark.peer
@pytest.mark.skipif(not PEER.exists(), reason="upstream is not in .venv-peer")
def test_upstream_agrees_step_for_step(tmp_path):
    # Upstream's environment has no pytest, and this file needs it there only for its decorators.
    stand_in = "import sys, runpy, unittest.mock as m; sys.modules['pytest'] = m.MagicMock()"
    program = f"import deepspeed; {stand_in}; runpy.run_path({__file__!r}, run_name='__main__')"
    subprocess.run([PEER, "-I", "-c", program, "facts.json"], cwd=tmp_path, check=True, capture_output=True)
    theirs, ours = json.loads((tmp_path / "facts.json").read_text()), facts()
    for run, mine, other in zip(RUNS, ours.pop("traces"), theirs.pop("traces"), strict=True):
        assert sum(mine, []) == pytest.approx(sum(other, []), rel=1e-12, abs=1e-15), run
    assert ours == theirs


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(facts()))
