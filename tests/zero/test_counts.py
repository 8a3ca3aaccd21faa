"""What a step costs in the steady state: collectives, bytes, votes and allocations. Never times."""

import collections
import contextlib
import os
from unittest import mock

import pytest
import torch
from ranks import run_ranks
from torch import nn

import deepspeed
from benchmarks.counting import Counter

LAYERS, WIDTH = 8, 128
LAYER = 4 * WIDTH * WIDTH  # In four weights, so that a collective for each parameter would show.
MODEL = LAYERS * LAYER
BUCKETS = LAYERS // 2
KEEP = {"stage3_max_live_parameters": 10 * MODEL, "stage3_max_reuse_distance": 10 * MODEL}
Step = collections.namedtuple("Step", "calls bytes allocations host_reads held peak votes exchanges")


def make_engine(stage, accumulation=1, bf16=False, frozen=0, **limits):
    layers = [nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))) for _ in range(LAYERS)]
    model = nn.Sequential(*layers)
    model[LAYERS - frozen :].requires_grad_(False)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "bf16": {"enabled": bf16},
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 2 * LAYER,
            "allgather_bucket_size": 2 * LAYER,
            "stage3_prefetch_bucket_size": LAYER,
            "stage3_max_live_parameters": 2 * LAYER,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
            **limits,
        },
    }
    return deepspeed.initialize(model=model, config=config)[0]


def steady_step(stage, accumulation=1, bf16=False, generate=False, count_from_start=False, **options):
    counter = Counter()
    with contextlib.ExitStack() as stack:
        if count_from_start:
            stack.enter_context(counter)
        engine = make_engine(stage, accumulation, bf16, **options)
        x = torch.ones(1, WIDTH, device=engine.device, dtype=torch.bfloat16 if bf16 else torch.float32)

        def step():
            counter.reset()
            for _ in range(accumulation):
                with torch.set_grad_enabled(not generate):
                    loss = engine(x).sum()
                if not generate:
                    engine.backward(loss)
                    engine.step()

        for _ in range(3):
            step()
        if not count_from_start:
            stack.enter_context(counter)
        transport = engine.sharding.coordinator.transport
        votes = stack.enter_context(mock.patch.object(transport, "unanimous", wraps=transport.unanimous))
        exchanges = stack.enter_context(mock.patch.object(transport.host, "exchange", wraps=transport.host.exchange))
        step()
    counts = counter.calls, counter.bytes, counter.allocations, counter.host_reads, counter.held, counter.peak
    engine.destroy()
    return Step(*counts, votes.call_count, exchanges.call_count)


def measure(cases, world=2):
    """Each case's counts on every rank."""
    results = run_ranks(lambda: [steady_step(**case) for case in cases], world=world)
    return [(case, step) for steps in results for case, step in zip(cases, steps, strict=True)]


@pytest.fixture
def collectives(monkeypatch):
    """The path that NCCL takes."""
    monkeypatch.setenv("DS_TRANSPORT", "collectives")


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("stage", range(4))
def test_collectives_follow_the_zero_arithmetic(stage, collectives, world):
    cases = [dict(stage=stage, accumulation=world // 2, bf16=world > 2)]
    for case, step in measure(cases, world):
        micro, layer = case["accumulation"], LAYER * (2 if case["bf16"] else 4)
        if stage == 0:
            assert (step.calls, step.bytes) == ({"all_reduce": BUCKETS}, {"all_reduce": LAYERS * layer}), case
            continue
        reductions = micro if stage > 1 else 1
        assert step.calls.keys() == {"all_gather", "reduce_scatter", "all_reduce"}, case
        assert (step.calls["all_reduce"], step.bytes["all_reduce"]) == (1, 8), case  # The norm.
        assert step.calls["reduce_scatter"] == reductions * BUCKETS, case
        assert step.bytes["reduce_scatter"] == reductions * LAYERS * layer, case
        if stage < 3:
            assert (step.calls["all_gather"], step.bytes["all_gather"]) == (BUCKETS, LAYERS * layer), case
        else:  # Each layer twice, except perhaps the last, which backward needs at once.
            assert micro * (2 * LAYERS - 1) <= step.calls["all_gather"] <= micro * 2 * LAYERS, case
            assert step.bytes["all_gather"] == step.calls["all_gather"] * layer, case


def test_stage_3_moves_only_what_it_must(collectives):
    cases = [dict(stage=3, **KEEP), dict(stage=3, generate=True, **KEEP), dict(stage=3, frozen=LAYERS - 2)]
    kept, generating, frozen = (step for _, step in measure(cases)[:3])
    assert kept.bytes["all_gather"] == 4 * MODEL
    assert not generating.calls
    assert (frozen.calls["reduce_scatter"], frozen.bytes["reduce_scatter"]) == (1, 4 * 2 * LAYER)


@pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="only CPU ranks send and receive into place")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gloo_sends_each_byte_once(stage, monkeypatch):
    monkeypatch.setenv("DS_TRANSPORT", "torch")
    for case, step in measure([dict(stage=stage)]):
        rounds = 3 if stage == 3 else 2
        assert step.calls.keys() == {"send", "recv", "all_reduce"}, case
        assert step.calls["send"] <= BUCKETS + (2 * LAYERS if stage == 3 else BUCKETS), case
        assert 4 * (rounds * MODEL - LAYER) // 2 <= step.bytes["send"] <= 4 * rounds * MODEL // 2, case


@pytest.mark.parametrize("stage", range(4))
def test_the_host_votes_little_and_waits_for_the_device_once(stage, transport):
    for case, step in measure([dict(stage=stage)]):
        assert 0 < step.votes <= (5 if stage == 3 else 3), case  # Two for each pass, and one for the update.
        assert step.exchanges == 0, case
        assert step.host_reads <= 1, case


@pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="on a GPU, torch's allocator reuses the buffers")
@pytest.mark.parametrize("stage", range(4))
def test_only_autograd_allocates(stage, transport):
    cases = [dict(stage=stage, bf16=stage % 2 == 1, count_from_start=True)]
    for case, step in measure(cases):
        gradient = WIDTH * WIDTH * (2 if case["bf16"] else 4)
        assert [size for size in step.allocations if size > 4 * WIDTH] == [gradient] * 4 * LAYERS, case


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_memory_is_shared_as_each_stage_promises(stage, collectives):
    world = 4
    for case, step in measure([dict(stage=stage, bf16=True, count_from_start=True)], world):
        states = MODEL * (16 / world if stage == 3 else 2 + 14 / world)
        # In 16 bits: three buckets (being filled, issued, in flight), and at stage 3 the live parameters.
        buffers = 2 * (3 * 2 * LAYER + (2 * LAYER if stage == 3 else 0))
        assert states <= step.held <= step.peak, case
        assert step.peak <= states + buffers + 2 * (MODEL if stage == 1 else LAYER), case
