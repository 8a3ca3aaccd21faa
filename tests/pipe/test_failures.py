"""A failure on some ranks of a pipeline raises on all, and the run goes on as if the batch had never been."""

import contextlib
import itertools
import signal

import pytest
import torch
import torch.distributed as dist
from pipe.kit import Pipeline, tied
from pipe.test_layouts import compare, engine_at, layers
from ranks import run_ranks
from torch import nn

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._parallel.pipeline import failures
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.runtime.pipe.module import PipelineError


def at_call(number, action):
    calls = itertools.count()

    def hook(*_):
        if next(calls) == number:
            return action()

    return hook


def raising(kind):
    def action():
        raise kind("bad luck")

    return action


def first_layer(engine):
    return next(layer for layer in engine.module.modules() if isinstance(layer, nn.Linear | nn.LayerNorm))


@contextlib.contextmanager
def fault(engine, where, number, action):
    """Run `action` in that micro-batch of the next batch."""
    hook = at_call(number, action)
    if where == "data":
        engine.set_batch_fn(lambda item: hook() or item)
        yield
        engine.set_batch_fn(None)
    elif where == "backward":
        with first_layer(engine).weight.register_hook(hook):
            yield
    else:
        with engine.module.register_forward_hook(hook):
            yield


def fail_batch(run, engine, culprits, where, number, kind=KeyError, action=None):
    guilty = dist.get_rank() in culprits
    planted = fault(engine, where, number, action or raising(kind)) if guilty else contextlib.nullcontext()
    with planted, pytest.raises(kind if guilty else PipelineError, match=None if guilty else kind.__name__):
        run()


@pytest.mark.parametrize("mode, stages, world", [("2", 2, 4), ("1", 3, 3), ("0", 1, 2)])
def test_all_ranks_raise_and_go_on(mode, stages, world):
    def rank():
        pipeline = Pipeline(layers=tied)
        engine = pipeline.engine(mode, stages)
        last = world - 1
        faults = [(0, "data", 1), (last, "data", 0), (0, "forward", 2), (1, "forward", 0), (last, "forward", 1)]
        faults += [(0, "backward", 2), (1, "backward", 0), (last, "backward", 1)]
        # One iterator serves all batches, so inputs and labels would part if a stage took too few items.
        engine.set_dataiterator(pipeline.batches(engine, [9] * (len(faults) + 1) + [0, 1, 2]))
        for culprit, where, number in faults:
            fail_batch(engine.train_batch, engine, [culprit], where, number)
        fail_batch(engine.train_batch, engine, [0], "forward", 1, KeyboardInterrupt)
        evaluate = lambda: engine.eval_batch(pipeline.batches(engine, [9]))
        fail_batch(evaluate, engine, [1], "forward", 1, torch.OutOfMemoryError)
        if stages > 1:
            fail_batch(evaluate, engine, [0], "forward", 1, TypeError, action=lambda: lambda: "does not pickle")
        engine.losses = {step: engine.train_batch().item() for step in range(3)}
        pipeline.compare(engine)
        assert (engine.global_steps, engine.micro_steps) == (3, 9)

    run_ranks(rank, world=world)


def test_a_signal_waits_for_the_batch_and_a_failed_update_for_a_load(tmp_path):
    def rank():
        pipeline = Pipeline(layers=tied)
        engine = pipeline.engine("1", 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt = fault(engine, "forward", dist.get_rank(), lambda: signal.raise_signal(signal.SIGINT))
        with interrupt, pytest.raises(KeyboardInterrupt):
            pipeline.train(engine, [0])
        engine.save_checkpoint(tmp_path)

        if engine.is_last_stage():
            engine.basic_optimizer.register_step_post_hook(at_call(0, raising(KeyError)))
        with pytest.raises((KeyError, PipelineError), match="bad luck"):
            pipeline.train(engine, [1])
        with pytest.raises(CheckpointError, match="half done"):
            engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        pipeline.compare(pipeline.train(engine, [1, 2]))

    run_ranks(rank)


def test_tensor_parallel_ranks_go_on_only_if_they_fail_alike(monkeypatch):
    def rank():
        pipeline = Pipeline(layers=layers)
        engine = engine_at("0", 2, 2, pipeline)
        run = lambda: pipeline.train(engine, [9])
        fail_batch(run, engine, [0, 1], "forward", 1)
        compare(pipeline, pipeline.train(engine))

        # Rank 2 fails alone, after the last collective of its layers, so no rank is left waiting inside one.
        monkeypatch.setattr(failures, "_PATIENCE_SECONDS", 0.5)
        planted = fault(engine, "forward", 2, raising(KeyError)) if dist.get_rank() == 2 else contextlib.nullcontext()
        with planted, pytest.raises((KeyError, RanksOutOfStep), match="bad luck"):
            engine.eval_batch(pipeline.batches(engine, [9]))
        with pytest.raises(PipelineError, match="out of step"):
            run()

    run_ranks(rank, world=4)
