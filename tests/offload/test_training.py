"""Offloaded runs against plain PyTorch."""

import dataclasses
import itertools

import pytest
import torch
from offload.kit import ON_GPU, OPTIMIZERS, PLACES, Job, Model, Plain, batch, build, on
from ranks import run_ranks

import deepspeed
from deepspeed import utils

BF16, FP16 = torch.bfloat16, torch.float16
pytestmark = pytest.mark.parametrize("place, world", PLACES)


def compare(jobs, folder):
    for job in jobs:
        engine = job.engine(folder)
        assert all(master.isfinite().all() for master in engine.updater.masters.values())
        job.train(engine, range(3))
        Plain(job).train(range(3)).check(engine)
        engine.destroy()


def share_of(jobs, place):
    """A CPU with no stand-in copies nothing between memories, which leaves it few paths of its own."""
    return jobs[1::3] if place == "device" and not ON_GPU else jobs


def test_every_placement(place, world, tmp_path):
    jobs = [Job(3, *where) for where in itertools.product(["none", "cpu", "nvme"], repeat=2)]
    jobs += [Job(stage, state) for stage in (1, 2) for state in ("cpu", "nvme")]
    jobs = [job for job in jobs if job != Job(3, "none", "none")]
    jobs += [dataclasses.replace(job, dtype=BF16, bucket=10**6) for job in jobs if job.stage > 1]
    jobs += [
        Job(0, "cpu", "cpu"),
        Job(2, "cpu", dtype=FP16, pinned=False, accumulation=1),
        Job(3, "nvme", "nvme", dtype=FP16),
    ]
    run_ranks(on, place, compare, share_of(jobs, place), tmp_path, world=world)


def test_every_optimizer(place, world, tmp_path):
    jobs = [Job(2, state, optimizer=name) for name in OPTIMIZERS for state in ("cpu", "nvme")]
    jobs += [Job(3, state, state, dtype=BF16, optimizer="torch adam") for state in ("cpu", "nvme")]
    run_ranks(on, place, compare, share_of(jobs, place), tmp_path, world=world)


def split_by_ratio(folder):
    jobs = [Job(1, "cpu", ratio=0), Job(2, "cpu", ratio=0.5, bucket=10**6, dtype=BF16), Job(2, "nvme", ratio=0.7)]
    jobs += [Job(3, "cpu", "cpu", 0.3, optimizer="torch adam"), Job(3, "nvme", "nvme", 0.6, BF16)]
    for job in jobs:
        engine = job.train(job.engine(folder), range(3))
        Plain(job).train(range(3)).check(engine)
        sizes = {True: 0, False: 0}
        for chunk in engine.updater.chunks:
            assert chunk.master.device == (torch.device("cpu") if chunk.offload else engine.device)
            sizes[bool(chunk.offload)] += len(chunk.master)
        largest = max(len(master) for master in engine.updater.masters.values())
        assert abs(sizes[True] - job.ratio * sum(sizes.values())) <= largest / 2 + 16


def test_ratio(place, world, tmp_path):
    run_ranks(on, place, split_by_ratio, tmp_path, world=world)


def edit_between_steps(folder):
    def edit(model):
        with deepspeed.zero.GatheredParameters(model.layers[1].weight, modifier_rank=0), torch.no_grad():
            model.layers[1].weight.fill_(2**-7)

    jobs = [Job(2, "cpu"), Job(2, "cpu", dtype=BF16), Job(1, "nvme", dtype=BF16, optimizer="torch adam")]
    for job in [*jobs, Job(3, "cpu", dtype=BF16), Job(3, "none", "cpu"), Job(3, "nvme", "nvme", dtype=BF16)]:
        engine, plain = job.train(job.engine(folder), [0]), Plain(job).train([0])
        for model in (engine.module, plain.model):
            if job.stage == 3:
                edit(model)
            else:  # Nothing tells the engine of this one.
                model.layers[1].weight.data.fill_(2**-7)
        plain.train([1]).check(job.train(engine, [1]))

        weight, twin = engine.module.layers[0].weight, plain.model.layers[0].weight
        average = utils.safe_get_full_optimizer_state(weight, "exp_avg")
        torch.testing.assert_close(average, plain.optimizer.state[twin]["exp_avg"], atol=1e-4, rtol=0)
        utils.safe_set_full_optimizer_state(weight, torch.full_like(average, 0.01), "exp_avg")
        utils.safe_set_full_fp32_param(weight, torch.full_like(average, 0.003))
        plain.optimizer.state[twin]["exp_avg"].fill_(0.01)
        twin.data.fill_(0.003)
        plain.train([2]).check(job.train(engine, [2]))


def test_edits_reach_offloaded_state(place, world, tmp_path):
    run_ranks(on, place, edit_between_steps, tmp_path, world=world)


def swap_two_rows():
    weights = []
    for offload in ({}, {"offload_optimizer": {"device": "cpu"}}):
        torch.manual_seed(0)
        model = torch.nn.Embedding(4096, 2)
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, **offload}}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
        for _ in range(2):
            model.weight.data[[0, 509]] = model.weight.data[[509, 0]]
            engine.backward(engine(torch.tensor([1], device=engine.device)).sum())
            engine.step()
        weights.append(model.weight.detach())
    torch.testing.assert_close(*weights)


def test_an_edit_that_only_moves_values_is_noticed(place, world):
    run_ranks(on, place, swap_two_rows, world=world)


def read_gradients(folder):
    found = []
    for job in (Job(2), Job(2, "cpu"), Job(3, "nvme", "cpu", ratio=0.5)):
        engine = job.engine(folder)
        engine.backward(engine(batch(0, 0, torch.distributed.get_rank(), job.dtype), 1))
        trained = [param for param in engine.module.parameters() if param.requires_grad]
        assert all(utils.safe_get_local_grad(param).isfinite().all() for param in trained)
        found.append([utils.safe_get_full_grad(param) for param in trained])
        torch.testing.assert_close(found[-1], found[0])


def test_gradients_can_be_read_before_the_step(place, world, tmp_path):
    run_ranks(on, place, read_gradients, tmp_path, world=world)


def skip_a_step(folder):
    for job in (Job(2, "cpu", dtype=FP16), Job(3, "nvme", "nvme", 0.5, BF16)):
        engine = job.train(job.engine(folder), [0])
        for micro in range(job.accumulation):
            engine.backward(engine(batch(9, micro, 0, job.dtype), 1) * torch.inf)
            engine.step()
        assert engine.skipped_steps == 1
        Plain(job).train([0, 1]).check(job.train(engine, [1]))


def test_an_overflow_changes_nothing(place, world, tmp_path):
    run_ranks(on, place, skip_a_step, tmp_path, world=world)


def resume_elsewhere(folder):
    for dtype, optimizer in ((BF16, "adam"), (torch.float32, "torch adam")):
        places = [(0,), (3, "nvme", "nvme"), (2, "cpu", "none", 0.5), (1, "nvme"), (3, "cpu", "cpu"), (2,)]
        jobs = [Job(*where, dtype=dtype, optimizer=optimizer) for where in places]
        plain = Plain(jobs[0])
        for step, job in enumerate(jobs):
            engine = job.engine(folder / "swap")
            if step % 2:
                job.train(engine, [7])  # The checkpoint must replace state as well as make it.
            if step:
                engine.load_checkpoint(folder / "saved")
            job.train(engine, [step]).save_checkpoint(folder / "saved", f"{optimizer[0]}{step}")
            plain.train([step])
        plain.check(engine)
        counts = {int(state["step"]) for state in engine.optimizer.state.values()}
        assert counts <= {3, 6} and 6 in counts


def test_checkpoints_move_between_offloaded_and_plain_runs(place, world, tmp_path):
    run_ranks(on, place, resume_elsewhere, tmp_path, world=world)


def build_offloaded(folder):
    for where in ("cpu", "nvme"):
        job = Job(3, where, where, dtype=BF16)
        with deepspeed.zero.Init(config_dict_or_path=job.config(folder), remote_device=where):
            model = Model()
        assert model.layers[0].weight.ds_tensor.is_cpu
        with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=0):
            model.load_state_dict(build().state_dict())
        Plain(job).train(range(2)).check(job.train(job.engine(folder, model), range(2)))

        config = job.config(folder)
        evaluator, x = deepspeed.initialize(model=build(), config=config)[0], batch(0, 0, 0, BF16)
        with torch.no_grad():
            for _ in range(3):
                torch.testing.assert_close(evaluator(x, 1), build().to(BF16)(x, 1))


def test_zero_init_and_evaluation(place, world, tmp_path):
    run_ranks(on, place, build_offloaded, tmp_path, world=world)
