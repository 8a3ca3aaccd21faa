"""A timeout that stands for "never" works, and a long wait is made of short ones."""

import datetime
import os
import time

import pytest
import torch.distributed as dist
from checkpoint import kit
from ranks import run_ranks

import deepspeed
from deepspeed._comm import sockets
from deepspeed._utils import timeouts


def train_with_a_late_rank():
    engine = kit.make_engine(2)
    for step in 1, 2:
        time.sleep(0.2 * dist.get_rank())
        kit.train(engine, step)
    return kit.weights(engine)


@pytest.mark.parametrize("days", [999_999_999, "inf"])
def test_a_long_timeout(transport, days):
    def body():
        if days == "inf":
            os.environ["DEEPSPEED_TIMEOUT"] = "inf"
            deepspeed.init_distributed("gloo")
        else:
            deepspeed.init_distributed("gloo", timeout=datetime.timedelta(days=days))
        return train_with_a_late_rank()

    first, second = run_ranks(body, start=False)
    kit.assert_same(first, second)


@pytest.mark.parametrize("variable", ["DEEPSPEED_TIMEOUT", "DEEPSPEED_STALL_SECONDS"])
@pytest.mark.parametrize("value", ["5m", "-1", "nan"])
def test_a_time_that_is_no_number_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}={value} is not a number of"):
        timeouts.stall_seconds(timeouts.default_timeout())


def test_a_wait_outlasts_the_longest_that_the_system_takes(monkeypatch):
    def body():
        kit.make_engine(2)  # This connects the sockets.
        monkeypatch.setattr(sockets, "LONGEST_WAIT_SECONDS", 0.01)
        return train_with_a_late_rank()

    first, second = run_ranks(body)
    kit.assert_same(first, second)
