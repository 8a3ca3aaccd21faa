"""`wall_clock_breakdown` on virtual clocks, against timelines that are worked out by hand."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from virtual_time import Gpu, RankClocks

import deepspeed
from deepspeed._comm import streams
from deepspeed._comm.host import HostGroup
from deepspeed._config.training import DeepSpeedConfig, parse_config
from deepspeed._engine.advice import advise
from deepspeed._engine.breakdown import Account, Breakdown

NOTHING = dict.fromkeys(["compute", "gathers", "reductions", "offload", "slowest rank", "outside the engine"], 0)
# Each of the four layers is gathered for its forward and for its backward, and is reduced by itself.
BY_LAYER = {
    "stage": 3,
    "stage3_param_persistence_threshold": 0,
    "stage3_prefetch_bucket_size": 64,
    "stage3_max_reuse_distance": 0,
    "reduce_bucket_size": 64,
}


@pytest.fixture(autouse=True)
def on_cpu_ranks(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.delenv("DS_TRANSPORT", raising=False)


class Product(torch.autograd.Function):
    """Once it has its weight, its forward takes 10 ms and its backward 20."""

    @staticmethod
    def forward(ctx, x, weight, spend):
        ctx.save_for_backward(x, weight)
        ctx.spend = spend
        spend(10)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.spend(20)
        return grad @ weight.T, x.T @ grad, None


class Layer(nn.Linear):
    def __init__(self, spend):
        super().__init__(8, 8, bias=False)
        self.spend = spend

    def forward(self, x):
        return Product.apply(x, self.weight, self.spend)


def make_engine(spend, zero, measures=True):
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD"}, "zero_optimization": zero}
    model = nn.Sequential(*[Layer(spend) for _ in range(4)])
    return deepspeed.initialize(model=model, config={**config, "wall_clock_breakdown": measures})[0]


def train(engine, before=lambda step: None, steps=5):
    for step in range(steps):
        before(step)
        engine.backward(engine(torch.ones(1, 8)).sum())
        engine.step()
    return engine._reports.breakdown and engine._reports.breakdown.times


@pytest.mark.parametrize(
    "gather_ms, reduction_ms, zero, waits",
    [
        (4, 0, {**BY_LAYER, "stage3_prefetch_bucket_size": 0}, {"gathers": 8 * 4}),
        (4, 0, BY_LAYER, {"gathers": 2 * 4}),  # Only the first gather of each pass has nothing to hide behind.
        (15, 0, BY_LAYER, {"gathers": 15 + 3 * 5 + 15}),
        (0, 7, {"stage": 2, "reduce_bucket_size": 64}, {"reductions": 7}),
        (30, 0, {"stage": 1}, {"gathers": 30}),  # This one is issued in one update, and waited for in the next.
        (4, 0, {**BY_LAYER, "offload_param": {"device": "cpu", "pin_memory": False}}, {"offload": 2 * 4}),
    ],
)
def test_on_a_gpu_only_what_holds_up_the_compute_stream_counts(gather_ms, reduction_ms, zero, waits):
    def body():
        gpu = Gpu(gather_ms, reduction_ms)
        return train(make_engine(gpu.run, zero), steps=3)

    assert run_ranks(body) == [pytest.approx({**NOTHING, "compute": 120, **waits}, abs=1e-6)] * 2


def test_a_late_rank_is_told_from_a_slow_link(capfd):
    clocks = RankClocks(3)

    def body():
        clocks.install()
        clocks.transfer_ms = 1
        rank = dist.get_rank()
        zero = {"stage": 2, "reduce_bucket_size": 64}
        return [
            train(make_engine(clocks.advance, zero)),
            train(make_engine(lambda ms: clocks.advance(ms * (2 if rank == 1 else 1)), zero)),
            train(make_engine(clocks.advance, zero), lambda step: clocks.advance(90 if rank == 2 else 5)),
            train(make_engine(clocks.advance, zero), lambda step: clocks.advance(90 * (rank == step % 3))),
            train(make_engine(clocks.advance, zero), lambda step: clocks.advance(90)),
        ]

    first, *others = run_ranks(body, world=3)
    assert others == [first] * 2
    # Four buckets are reduced and gathered, and the all-reduce of the norm has two rounds.
    usual = {**NOTHING, "compute": 120, "gathers": 4, "reductions": 4 + 2}
    changes = [
        {},
        {"slowest rank": 120},
        {"slowest rank": 85, "outside the engine": 5},
        {"slowest rank": 90},
        {"outside the engine": 90},
    ]
    assert first == [pytest.approx(usual | change, abs=1e-6) for change in changes]
    advice = re.findall(r"^step 5 advice \| (.*)", capfd.readouterr().out, re.MULTILINE)
    patterns = [
        "No wait takes more",
        r"48% .* slowest rank\. It is rank 1 on \S+, which computes for longer",
        r"39% .* slowest rank\. It is rank 2 on \S+, which is late from outside",
        r"41% .* slowest rank\. The ranks take turns to be late",
        r"41% of the time passes outside the engine\. Raise the data loader's",
    ]
    for line, pattern in zip(advice, patterns, strict=True):
        assert re.match(pattern, line)


def test_ranks_that_differ_are_compared_by_their_totals():
    clocks = RankClocks(2)

    def body():
        clocks.install()
        clocks.transfer_ms = 1
        engine = make_engine(clocks.advance, BY_LAYER)
        alike = train(engine, steps=3)

        def evaluate_alone(step):
            """Rank 0 joins these gathers from inside its timed backward."""
            if dist.get_rank() == 1:
                with torch.no_grad():
                    engine(torch.ones(1, 8))

        return alike, train(engine, evaluate_alone, steps=3)

    for alike, unlike in run_ranks(body):
        # Rank 0 has run its forward first, and then waits through both of rank 1, with their gathers.
        assert unlike == pytest.approx({**alike, "slowest rank": 2 * 4 * (10 + 1)})


def test_switched_off_it_reads_no_clock_and_sends_nothing(capfd):
    def body():
        streams.Streams.mark = None
        for measures in (False, dist.get_rank() == 0):
            engine = make_engine(lambda ms: None, BY_LAYER, measures)
            train(engine, steps=2)
            with mock.patch.object(HostGroup, "_send", side_effect=AssertionError):
                assert train(engine, steps=1) is None

    run_ranks(body)
    assert capfd.readouterr().out.count("time (ms)") == 3


def test_the_peak_is_that_of_the_fullest_rank():
    def body():
        engine = make_engine(lambda ms: None, {"stage": 1})
        before = deepspeed.get_accelerator().memory_allocated()
        train(engine, lambda step: torch.ones(dist.get_rank() << 26), steps=1)
        return engine._reports.breakdown.fullest, before

    (fullest, _), (_, before) = run_ranks(body)
    assert fullest.rank == 1 and fullest.peak > before + (240 << 20)


def advice_for(cause, spare_gigabytes, nodes, zero, **settings):
    """For a model of 8 billion parameters in bf16, on nodes of eight ranks."""
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero, **settings}
    account = Account(0, "node0", 0, 0, 0, peak=85e9 - spare_gigabytes * 1e9, capacity=100e9)
    times = {**NOTHING, "compute": 100}
    phases = {"fwd": 30, "bwd": 60, "step": 0}
    (phases if cause == "step" else times)[cause] = 50
    update = Breakdown(times, phases, account, account, account, [f"node{rank // 8}" for rank in range(8 * nodes)])
    model = nn.Linear(80_000, 100_000, bias=False, device="meta", dtype=torch.bfloat16)
    return advise([update] * 5, DeepSpeedConfig(parse_config(config), world_size=8 * nodes), model).remedy


ON_HOST = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
SMALL = {"reduce_bucket_size": 1000}


@pytest.mark.parametrize(
    "cause, spare, nodes, zero, settings, expected",
    [
        ("gathers", 0, 1, {"stage": 2, "overlap_comm": False}, {}, 'Remove "overlap_comm"'),
        ("gathers", 0, 1, {"stage": 2}, {}, 'Raise "gradient_accumulation_steps"'),
        ("gathers", 0, 1, {"stage": 3, "stage3_prefetch_bucket_size": 0}, {}, 'Remove "stage3_prefetch_bucket_size"'),
        ("gathers", 17, 4, {"stage": 3}, {}, '"stage3_max_reuse_distance": 16000000000'),
        ("gathers", 13, 4, {"stage": 3}, {}, '"shard_size": 8'),  # It takes 128 GB x (1/8 - 1/32).
        ("gathers", 11, 4, {"stage": 3}, {}, '"zero_hpz_partition_size": 8'),
        ("gathers", 1, 4, {"stage": 3}, {}, '"zero_quantized_weights"'),
        ("gathers", 13, 4, {"stage": 3, "shard_size": 8}, {}, '"zero_quantized_weights"'),
        ("reductions", 0, 1, {"stage": 2, **SMALL}, {}, '"reduce_bucket_size": 25000000,'),
        ("reductions", 0, 1, {"stage": 2, "reduce_bucket_size": 4e9}, {}, '"reduce_bucket_size": 250000000,'),
        ("reductions", 17, 1, {"stage": 2}, {"gradient_accumulation_steps": 2}, '"stage": 1'),
        ("reductions", 15, 1, {"stage": 2}, {"gradient_accumulation_steps": 2}, '"zero_quantized_gradients"'),
        ("reductions", 0, 1, {"stage": 2}, {"communication_data_type": "fp32"}, '"communication_data_type": "bf16"'),
        ("reductions", 80, 4, {"stage": 0}, {}, 'Raise "gradient_accumulation_steps"'),
        ("offload", 0, 1, {**ON_HOST, "offload_param": {"device": "cpu", "pin_memory": False}}, {}, '"pin_memory"'),
        ("offload", 3, 1, ON_HOST, {}, 'Remove "offload_param"'),
        ("offload", 0, 1, {**ON_HOST, "offload_param": {"device": "nvme", "nvme_path": "x"}}, {}, '"device": "cpu"'),
        ("step", 15, 1, ON_HOST, {}, 'Remove "offload_optimizer"'),
        ("step", 13, 1, ON_HOST, {}, 'Raise "gradient_accumulation_steps"'),
    ],
)
def test_the_advice_is_the_best_remedy_that_fits(cause, spare, nodes, zero, settings, expected):
    assert expected in advice_for(cause, spare, nodes, zero, **settings)
