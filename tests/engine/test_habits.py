"""Ways in which programs written for upstream drive an engine, each against one process of plain PyTorch."""

import copy
import inspect
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.testing import assert_close

import deepspeed

STAGES = (0, 1, 2, 3)


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))

    def forward(self, x):
        x = x.to(self[0].weight.device, self[0].weight.dtype)
        return (super().forward(x) - x).square().mean()


def batch(number, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(3, 5, generator=torch.Generator().manual_seed(10 * number + rank))


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def make(stage, model=None, scheduler=None, **config):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0, "zero_optimization": zero, **config}
    return deepspeed.initialize(model=model or Net(), optimizer=sgd, lr_scheduler=scheduler, config=config)[0]


def train(engine, numbers):
    for number in numbers:
        engine.backward(engine(batch(number)))
        engine.step()


def weights(engine):
    with deepspeed.zero.GatheredParameters(engine.parameters()):
        return [param.detach().cpu().clone() for param in engine.parameters()]


def expected(windows, factor):
    """The weights after an update for each window of batches, in which each rank's loss has the weight `factor`."""
    model = Net()
    optimizer = sgd(model.parameters())
    for window in windows:
        (factor * sum(model(batch(number, rank)) for number in window for rank in (0, 1))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [param.detach() for param in model.parameters()]


def test_the_program_decides_when_and_how_gradients_are_joined():
    def rank():
        windows = [(0, 1, 2), (3,), (4, 5, 6, 7, 8)]
        for stage in STAGES:
            engine = make(stage, managed_gradient_accumulation=False, gradient_accumulation_steps=2)
            for window in windows:
                for number in window:
                    assert not engine.is_gradient_accumulation_boundary()
                    engine.backward(engine(batch(number)))
                engine.step()
            assert_close(weights(engine), expected(windows, 1 / 4))
            assert (engine.global_steps, engine.global_samples) == (3, 9 * 6)

            engine = make(stage, gradient_allreduce_op="sum", gradient_accumulation_steps=2)
            train(engine, range(3))
            engine(batch(3)).backward()
            engine.step()
            assert_close(weights(engine), expected([(0, 1), (2, 3)], 1 / 2))

            engine = make(stage)
            engine.enable_backward_allreduce = False
            (engine.optimizer if stage else engine).backward(engine(batch(0)))
            assert engine.module[0].weight.grad is not None
            with pytest.raises(RuntimeError, match="between a backward and its update"):
                engine.communication_data_type = torch.half
            engine.step()
            engine.communication_data_type = torch.half
            train(engine, [1])
            errors = [(a - b).abs().max() for a, b in zip(weights(engine), expected([[0], [1]], 1 / 2), strict=True)]
            assert 1e-7 < max(errors) < 1e-4

    run_ranks(rank)


def test_the_optimizer_by_hand():
    def rank():
        for stage in STAGES:
            first = make(stage, bf16={"enabled": True})
            train(first, (0, 1))
            states = [None, None]
            dist.all_gather_object(states, copy.deepcopy(first.optimizer.state_dict()))
            second = make(stage, bf16={"enabled": True})
            second.optimizer.load_state_dict(state_dict_list=states, load_from_fp32_weights=True)
            with pytest.raises(ValueError, match="load_checkpoint"):
                second.optimizer.load_state_dict(states * 2)
            second.optimizer.override_loss_scale(4)
            for engine in (first, second):
                train(engine, (2, 3))
            assert_close(weights(second), weights(first), atol=0, rtol=0)
            optimizer = second.optimizer
            assert optimizer.loss_scale == 4 and optimizer._global_grad_norm == first.get_global_grad_norm()
            assert list(map(id, optimizer.bit16_groups[0])) == list(map(id, second.parameters()))
            [flat] = optimizer.fp32_partitioned_groups_flat
            assert torch.equal(flat, torch.cat([each.flatten() for each in optimizer.param_groups[0]["params"]]))
            with pytest.raises(RuntimeError, match="inference tensor"):
                flat.zero_()

    run_ranks(rank)


def test_schedulers_that_need_an_argument():
    class BySamples:
        seen = 0

        def step(self, increment):
            self.seen += increment

    def rank():
        engine = make(0, scheduler=BySamples(), gradient_accumulation_steps=2)
        train(engine, range(4))
        assert engine.lr_scheduler.seen == 12
        engine = make(0, scheduler=lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
        train(engine, range(3))
        assert engine.get_lr() == [0.1]  # The batch size is no metric.

    run_ranks(rank, world=1)


def test_the_engine_hides_no_attribute_of_the_model_and_documents_its_own():
    def rank():
        model = Net()
        model.grid = model.sharding = model.updater = "the model's"
        engine = make(3, model)
        train(engine, [0])
        assert engine.grid == engine.sharding == engine.updater == "the model's"

    run_ranks(rank, world=1)
    for engine in (deepspeed.DeepSpeedEngine, deepspeed.PipelineEngine, deepspeed.DeepSpeedHybridEngine):
        for name in set(dir(engine)) - set(dir(nn.Module)) | {"forward", "zero_grad", "compile"}:
            member = inspect.getattr_static(engine, name)
            if name[0] != "_" and (callable(member) or isinstance(member, property)):
                assert member.__doc__ and getattr(member, "__name__", "") != "<lambda>", name


def test_threads_that_bypass_the_engine_take_turns_at_stage_3():
    def rank():
        engine = make(3)
        sys.setswitchinterval(1e-5)
        finite = []

        @torch.no_grad()
        def evaluate():
            finite.extend(bool(engine.module(batch(99)).isfinite()) for _ in range(30))

        thread = threading.Thread(target=evaluate)
        thread.start()
        for number in range(12):
            engine.module(batch(number)).backward()
            engine.step()
        thread.join()
        assert finite == [True] * 30
        assert_close(weights(engine), expected([[number] for number in range(12)], 1 / 2))

    run_ranks(rank)


def test_threads_take_turns(monkeypatch):
    def rank():
        for stage in (2, 3):
            engine = make(stage)
            errors = []

            def evaluate(engine=engine, errors=errors):
                try:
                    for _ in range(12):
                        with torch.no_grad():
                            assert engine(batch(99)).isfinite()
                except BaseException as error:
                    errors.append(error)

            thread = threading.Thread(target=evaluate)
            thread.start()
            train(engine, range(6))
            thread.join()
            assert errors == []
            assert_close(weights(engine), expected([[number] for number in range(6)], 1 / 2))

        monkeypatch.setenv("DEEPSPEED_TIMEOUT", "0.001")
        thread = threading.Thread(target=evaluate)
        engine.module.register_forward_hook(lambda *_: thread.start() or thread.join())
        engine(batch(0))
        assert "one thread at a time" in str(errors[0])

    run_ranks(rank)
