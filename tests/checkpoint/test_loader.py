"""The engine's loader: a resumed run goes on in the data, and a look at it on one rank changes nothing."""

import itertools

import pytest
import torch
import torch.distributed as dist
from oracle import logged
from ranks import run_ranks
from torch import nn
from torch.utils.data import DistributedSampler

import deepspeed
from deepspeed.pipe import PipelineModule
from deepspeed.utils import RepeatingLoader

SIZE = 23  # On two ranks an epoch has six batches of two, and one sample comes twice.
BATCHES = 6


def start(size=SIZE, batch=2, stage=2, **config):
    model = nn.Linear(1, 1)
    config |= {"train_micro_batch_size_per_gpu": batch, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, training_data=list(range(size)), config=config
    )
    return engine, loader


def backward(engine, batch):
    engine.backward(engine(batch.float().view(-1, 1).to(engine.device)).mean())


def train(engine, batches, count=None):
    seen = []
    for batch in itertools.islice(batches, count):
        backward(engine, batch)
        engine.step()
        seen.append(batch.tolist())
    return seen


def unbroken(epochs=4):
    """This rank's batches, by torch's own sampler."""
    sampler = DistributedSampler(range(SIZE))
    batches = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        batches += [batch.tolist() for batch in torch.tensor(list(sampler)).split(2)]
    return batches


def save_after(folder, count, **config):
    engine, loader = start(**config)
    seen = train(engine, RepeatingLoader(loader), count)
    engine.save_checkpoint(folder)
    return seen


def resumed(folder, **options):
    engine, loader = start(**options)
    engine.load_checkpoint(folder)
    return engine, loader


def test_a_resume_goes_on_from_any_batch(tmp_path):
    def body():
        for done in 0, 1, 5, 6, 7, 12, 14:
            save_after(tmp_path, done)
            engine, loader = resumed(tmp_path)
            engine.save_checkpoint(tmp_path)  # A job that is stopped again at once keeps the position.
            engine, loader = resumed(tmp_path)
            if dist.get_rank() == 0:
                next(iter(loader))
            end = (done // BATCHES + 2) * BATCHES
            assert train(engine, loader) + train(engine, loader) == unbroken()[done:end]

    run_ranks(body)


def test_a_look_after_a_load_may_keep_its_iterator(tmp_path):
    def body():
        save_after(tmp_path, 2)
        engine, loader = resumed(tmp_path)
        kept = iter(loader)
        if dist.get_rank() == 0:
            next(kept)
        assert train(engine, loader) + train(engine, loader) == unbroken(2)[2:]

    run_ranks(body)


def test_a_cycle_over_a_resumed_pass_has_the_whole_epoch(tmp_path):
    def body():
        save_after(tmp_path, 4)
        engine, loader = resumed(tmp_path)
        assert train(engine, itertools.cycle(loader), 3) == (unbroken(1) * 2)[4:7]
        engine.save_checkpoint(tmp_path)
        engine, loader = resumed(tmp_path)
        assert train(engine, itertools.cycle(loader), 17) == (unbroken(1) * 4)[7:]

    run_ranks(body)


def test_a_run_that_is_stopped_after_every_step_with_its_iterator_made_before_the_load(tmp_path):
    def body():
        seen = []
        for _ in range(14):
            engine, loader = start()
            batches = RepeatingLoader(loader)
            engine.load_checkpoint(tmp_path)
            seen += train(engine, batches, 1)
            next(batches)  # No step has used it, so the next run gets it again.
            engine.save_checkpoint(tmp_path)
        assert seen == unbroken()[:14]

    run_ranks(body)


@pytest.mark.parametrize("world, batch", [(1, 4), (3, 1)])
def test_other_ranks_finish_the_epoch(tmp_path, world, batch):
    def finish():
        engine, loader = resumed(tmp_path, batch=batch)
        return train(engine, loader)

    before = [seen[BATCHES:] for seen in run_ranks(save_after, tmp_path, BATCHES + 2)]
    after = run_ranks(finish, world=world)
    assert sorted(item for seen in before + after for items in seen for item in items) == list(range(SIZE))


def test_an_open_window_gets_its_batches_again(tmp_path):
    def body():
        save_after(tmp_path, 3, gradient_accumulation_steps=2)
        assert train(*resumed(tmp_path, gradient_accumulation_steps=2)) == unbroken()[2:BATCHES]

    run_ranks(body)


def test_a_program_that_takes_a_windows_batches_at_once(tmp_path):
    def windows(engine, loader, count):
        batches = RepeatingLoader(loader)
        return [seen for _ in range(count) for seen in train(engine, [next(batches) for _ in range(4)])]

    def body():
        engine, loader = start(gradient_accumulation_steps=4)
        windows(engine, loader, 1)
        engine.save_checkpoint(tmp_path)
        assert windows(*resumed(tmp_path, gradient_accumulation_steps=4), 3) == unbroken()[4:16]

    run_ranks(body)


def test_programs_that_find_their_own_place_skip_nothing_twice(tmp_path):
    def by_epoch(loader, done):
        for epoch in range(done // BATCHES, 4):
            loader.data_sampler.set_epoch(epoch)
            yield from (batch for index, batch in enumerate(loader) if epoch * BATCHES + index >= done)

    def by_count(loader, done):
        return itertools.islice((batch for _ in range(4) for batch in loader), done, None)

    def by_repeating(loader, done):
        return itertools.islice(RepeatingLoader(loader), done, 4 * BATCHES)

    def body():
        for done in 1, 5, 6, 8:
            save_after(tmp_path, done)
            for skip in by_epoch, by_count, by_repeating:
                engine, loader = resumed(tmp_path)
                assert train(engine, skip(loader, done), 1) == unbroken()[done : done + 1]
                engine.save_checkpoint(tmp_path / "again")
                engine, loader = resumed(tmp_path / "again")
                assert train(engine, skip(loader, done + 1)) == unbroken()[done + 1 :]

    run_ranks(body)


def test_where_the_saved_position_does_not_apply(tmp_path):
    def body():
        save_after(tmp_path, 8)
        engine, loader = start()
        engine.load_checkpoint(tmp_path, load_module_only=True)
        assert train(engine, loader) == unbroken(1)
        assert len(train(*resumed(tmp_path, size=40))) == 10

        engine, loader = resumed(tmp_path)
        with torch.no_grad():
            assert [batch.tolist() for batch in loader] == unbroken(1)
        assert train(engine, loader) == unbroken()[8:12]

        engine, loader = start()  # A program that rolls back from inside its loop wants new data.
        batches = iter(loader)
        train(engine, batches, 3)
        engine.load_checkpoint(tmp_path)
        assert train(engine, batches) == unbroken(1)[3:]

        engine, loader = start()
        train(engine, loader, 1)
        engine.training_dataloader = None
        engine.save_checkpoint(tmp_path, "no position")
        assert train(*resumed(tmp_path)) == unbroken(1)

    run_ranks(body)


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_one_rank_may_look_at_the_data_at_any_time(sets_epoch):
    def body():
        engine, loader = start()
        seen = []
        random_state = torch.get_rng_state()

        def peek():
            if dist.get_rank() == 0:
                next(iter(loader))
                with torch.no_grad():
                    list(loader)

        for epoch in range(3):
            if sets_epoch:
                loader.data_sampler.set_epoch(epoch)
            peek()
            for batch in loader:
                peek()
                seen += train(engine, [batch])
                peek()
        assert seen == unbroken(3) and torch.equal(torch.get_rng_state(), random_state)

    run_ranks(body)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("stepper", ["engine", "optimizer"])
def test_a_short_pass_that_was_trained_on_moves_the_epoch_on(stage, stepper):
    def body():
        engine, loader = start(stage=stage)
        seen = []
        for _ in range(4):
            batch = next(iter(loader))
            backward(engine, batch)
            (engine if stepper == "engine" else engine.optimizer).step()
            engine.zero_grad()
            seen.append(batch.tolist())
        assert seen == unbroken()[::BATCHES]

    run_ranks(body)


def test_the_loader_is_an_iterator_too_and_may_have_workers():
    def body():
        engine, _ = start()
        loader = engine.deepspeed_io(list(range(SIZE)), num_local_io_workers=1)
        assert train(engine, (next(loader) for _ in range(BATCHES))) == unbroken(1)
        assert next(loader, None) is None
        iter(loader)
        assert train(engine, [next(loader)]) == [unbroken()[BATCHES]]
        pairs = [each.tolist() for batch in loader for each in (batch, next(loader))]
        assert pairs == unbroken(3)[2 * BATCHES :]

    run_ranks(body)


def test_a_pipeline_goes_on_in_its_data(tmp_path):
    def run(batches):
        seen = []
        data = [(torch.full((1,), float(index)), torch.zeros(1)) for index in range(5)]
        model = PipelineModule([nn.Linear(1, 1), nn.Linear(1, 1)], 2, loss_fn=nn.functional.mse_loss)
        config = {"train_batch_size": 3, "gradient_accumulation_steps": 3, "optimizer": {"type": "Adam"}}
        engine = deepspeed.initialize(model=model, training_data=data, config=config)[0]
        engine.set_batch_fn(lambda item: (seen.append(int(item[0])), item)[1])
        engine.load_checkpoint(tmp_path)
        for _ in range(batches):
            engine.train_batch()
        engine.save_checkpoint(tmp_path)
        return seen

    assert run_ranks(lambda: run(1) + run(2) + run(1)) == [[index % 5 for index in range(12)]] * 2


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_step_warns_if_a_whole_pass_has_moved_one_ranks_epoch(has_gradients):
    def body():
        engine, loader = start()
        with logged() as messages:
            for _ in range(2):
                if dist.get_rank() == 0:
                    with torch.set_grad_enabled(has_gradients):
                        list(loader)
                train(engine, loader)
        return any("different epochs" in message for message in messages)

    assert run_ranks(body)[0] == has_gradients
