"""After an exception or a signal, the program's usual remedy gives a clean state, and no torn state is saved."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from oracle import (
    STAGES,
    WIDTH,
    Net,
    Recipe,
    assert_same,
    each_mode,
    labelled,
    linear,
    loss_of,
    noise,
    on_ranks,
    one_pass,
    sgd,
    unwrap,
    whole_weights,
)
from torch import nn

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._utils import signals
from deepspeed.checkpoint.errors import CheckpointError


def out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def layers(self, x, fails_at=None, uses_spare=False):
    for index, layer in enumerate([self.spare, *self.layers] if uses_spare else self.layers):
        x = layer(x).tanh()
        if index == fails_at:
            x.register_hook(out_of_memory)
    return x


DEEP = Recipe(lambda: Net(layers, spare=linear(), layers=nn.ModuleList(linear() for _ in range(6))))


@pytest.mark.parametrize("target", ["module", "optimizer"])
@each_mode(STAGES)
def test_any_zero_grad_drops_a_backward_that_failed(mode, target):
    def check():
        engine = DEEP.train(DEEP.engine(mode), [0])
        with pytest.raises(torch.OutOfMemoryError):
            engine.backward(loss_of(engine(noise(4, WIDTH), 2)))
        getattr(engine, target).zero_grad()
        DEEP.compare(DEEP.train(engine, [1, 2]))

    on_ranks(check)


@each_mode(STAGES)
def test_an_update_that_failed_leaves_no_gradient_behind(mode):
    def check():
        engine = DEEP.engine(mode)
        engine.backward(loss_of(engine(noise(4, WIDTH), None, True)))
        with engine.client_optimizer.register_step_pre_hook(out_of_memory), pytest.raises(torch.OutOfMemoryError):
            engine.step()
        engine.zero_grad()
        DEEP.compare(DEEP.train(engine))

    on_ranks(check)


@each_mode(STAGES)
def test_a_new_engine_trains_after_the_ranks_failed_in_different_layers(mode):
    def check():
        engine = DEEP.engine(mode)
        module = engine.module
        with pytest.raises(torch.OutOfMemoryError):
            engine.backward(loss_of(engine(noise(4, WIDTH), 1 + 3 * dist.get_rank())))
        engine.destroy()
        del engine
        gc.collect()
        DEEP.compare(DEEP.train(DEEP.engine(mode, module)))

    on_ranks(check)


def fail_in(engine, phase):
    """Run one micro-batch and its step, of which the named phase raises. With no phase, the step is left out."""
    hooks = {
        "forward": engine.module.layers[3].register_forward_pre_hook,
        "update": engine.client_optimizer.register_step_pre_hook,
    }
    with contextlib.ExitStack() as stack:
        if phase in hooks:
            stack.enter_context(hooks[phase](out_of_memory))
        if phase:
            stack.enter_context(pytest.raises(torch.OutOfMemoryError))
        engine.backward(loss_of(engine(noise(4, WIDTH), 2 if phase == "backward" else None)))
        if phase:
            engine.step()


@each_mode(STAGES)
def test_zero_grad_of_all_ranks_starts_a_window_again_in_which_any_has_failed(mode):
    def check():
        recipe = DEEP.but(gas=2, steps=2)
        cases = [("forward",) * 2, ("backward",) * 2, ("update",) * 2, ("forward", None), (None, "backward")]
        for phases, target in zip(cases, itertools.cycle(["module", "optimizer"])):
            with labelled(phases):
                engine = recipe.engine(mode)
                engine.backward(loss_of(engine(noise(4, WIDTH))))
                engine.step()
                fail_in(engine, phases[dist.get_rank()])
                dist.barrier()
                getattr(engine, target).zero_grad()
                recipe.compare(recipe.train(engine))

    on_ranks(check)


@each_mode(["1", "2", "3 tight"])
def test_one_rank_alone_may_call_zero_grad_and_try_a_forward_again_inside_a_window(mode):
    def micro(net, backward, turn):
        if net is not unwrap(net) and (turn.rank, turn.micro) == (0, 1):
            fail_in(net, "forward")
            net.zero_grad()
        one_pass(net, backward, turn)

    on_ranks(DEEP.but(gas=3, steps=2, micro=micro).check, mode)


@each_mode(["0", "2", "3 tight"])
def test_a_load_of_the_module_alone_drops_a_backward_that_failed(mode, tmp_path):
    def check():
        recipe = DEEP.but(gas=2)
        engine = recipe.engine(mode)
        engine.save_checkpoint(tmp_path)
        engine.backward(loss_of(engine(noise(4, WIDTH))))
        engine.step()
        fail_in(engine, "backward" if dist.get_rank() else None)
        engine.load_checkpoint(tmp_path, load_module_only=True)
        recipe.compare(recipe.train(engine))

    on_ranks(check)


@each_mode(STAGES)
def test_a_new_engine_trains_after_one_rank_failed_in_forward_and_the_other_in_backward(mode):
    def check():
        engine = DEEP.engine(mode)
        fail_in(engine, ("forward", "backward")[dist.get_rank()])
        engine.destroy()
        engine = DEEP.engine(mode, engine.module)
        fail_in(engine, ("forward", "backward")[dist.get_rank()])
        DEEP.compare(DEEP.train(DEEP.engine(mode, engine.module, optimizer=engine.client_optimizer)))

    on_ranks(check)


def test_a_handler_that_cannot_wait_gets_an_error_if_it_calls_the_engine(tmp_path):
    def check():
        engine = DEEP.engine("2")
        if dist.get_rank() == 1:
            signals._ALARM_SECONDS = 0.1
            signal.signal(signal.SIGALRM, lambda *_: engine.save_checkpoint(tmp_path))
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(RanksOutOfStep, match=r"a signal handler .* still waiting at step"):
                engine.step()  # The other rank never comes.

    on_ranks(check)


@pytest.mark.parametrize("error, through_engine", [(KeyboardInterrupt, False), (SystemExit, True)])
@each_mode(["3", "3 tight"])
def test_a_load_after_an_interrupted_forward_takes_effect(mode, error, through_engine, tmp_path):
    def stop(*_):
        raise error

    def check():
        engine, x = DEEP.engine(mode), noise(4, WIDTH)
        engine.save_checkpoint(tmp_path)
        DEEP.train(engine)
        with torch.no_grad():
            with engine.module.layers[3].register_forward_pre_hook(stop), pytest.raises(error):
                (engine if through_engine else engine.module)(x)
            engine.load_checkpoint(tmp_path)
            assert_same(engine(x), DEEP.model()(x), atol=1e-6)

    on_ranks(check)


@each_mode(["0", "2", "3 tight"], number=[signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGHUP])
def test_a_signal_in_the_update_is_handled_once_the_update_is_counted(mode, number):
    def check():
        recipe = DEEP.but(steps=1)
        engine = recipe.engine(mode)
        signal.signal(number, signal.default_int_handler)
        engine.client_optimizer.register_step_pre_hook(lambda *_: os.kill(os.getpid(), number))
        with pytest.raises(KeyboardInterrupt):
            recipe.train(engine)
        assert (engine.global_steps, engine.micro_steps) == (1, 1)
        assert signal.getsignal(number) is signal.default_int_handler
        assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
        recipe.compare(engine)

    on_ranks(check)


@each_mode(["0", "2", "3 tight"])
def test_a_half_finished_update_is_not_saved_over_a_good_checkpoint(mode, tmp_path):
    def check():
        engine = DEEP.train(DEEP.engine(mode), [0])
        engine.save_checkpoint(tmp_path, tag="last")
        good = whole_weights(engine)
        with engine.client_optimizer.register_step_post_hook(out_of_memory), pytest.raises(torch.OutOfMemoryError):
            DEEP.train(engine, [1])
        with pytest.raises(CheckpointError, match="half done"):
            engine.save_checkpoint(tmp_path, tag="last")
        engine.load_checkpoint(tmp_path)
        assert_same(whole_weights(engine), good)
        engine.save_checkpoint(tmp_path, tag="last")
        DEEP.compare(DEEP.train(engine, [1, 2]))

    on_ranks(check)


@pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="only a wait on shared memory can be interrupted")
def test_a_save_after_an_interrupted_wait_raises_on_all_ranks(tmp_path):
    def check():
        engine = DEEP.engine("3 tight")
        if dist.get_rank() == 1:
            signals._ALARM_SECONDS = 0.1
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 1)
            with pytest.raises(KeyboardInterrupt):
                engine(noise(4, WIDTH))  # The other rank never comes.
            (tmp_path / "interrupted").touch()
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.05)
        with pytest.raises(RanksOutOfStep, match="interrupted while waiting at the start of forward"):
            engine.save_checkpoint(tmp_path)
        dist.barrier()

    on_ranks(check)


@pytest.mark.parametrize("from_handler", [False, True])
@pytest.mark.parametrize(
    ("mode", "waits_in"), [("0", "backward"), ("3 tight", "forward"), ("2", "step"), ("2", "barrier")]
)
def test_a_signal_saves_while_one_rank_loads_data_and_the_other_waits_for_it(mode, waits_in, from_handler, tmp_path):
    def check():
        recipe = DEEP.but(steps=1)
        engine = recipe.train(recipe.engine(mode))

        def save(*_):
            engine.save_checkpoint(tmp_path)
            sys.exit()

        signal.signal(signal.SIGTERM, save if from_handler else signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
        with pytest.raises(SystemExit):
            try:
                if dist.get_rank() == 1:
                    wait = {"step": engine.step, "barrier": dist.barrier}.get(waits_in)
                    wait() if wait else engine.backward(loss_of(engine(noise(4, WIDTH))))
                time.sleep(60)
            except KeyboardInterrupt:
                save()
        engine.load_checkpoint(tmp_path)
        assert engine.global_steps == 1
        DEEP.compare(DEEP.train(engine, range(1, DEEP.steps)))

    on_ranks(check)


@each_mode(["0", "2", "3 tight"])
def test_a_scaled_and_a_plain_backward_both_count_in_full(mode):
    def micro(net, backward, turn):
        first, second = loss_of(net(turn.x)), loss_of(net(-turn.x))
        if hasattr(net, "scale"):
            net.scale(first).backward()
            second.backward()
        else:
            backward(first + second)

    on_ranks(Recipe(micro=micro, optimizer=sgd, dtype=torch.float16).check, mode)


@pytest.mark.parametrize("optimizer", [sgd, torch.optim.Adafactor], ids=["ranges", "whole"])
@each_mode(["1", "2", "3 mixed"])
def test_an_update_that_fails_on_one_rank_raises_on_all_unless_they_load(mode, optimizer, tmp_path):
    def fail_once(engine, recipe):
        def fail(*_):
            handle.remove()
            if dist.get_rank():
                raise torch.OutOfMemoryError

        handle = engine.client_optimizer.register_step_pre_hook(fail)
        with pytest.raises(torch.OutOfMemoryError) if dist.get_rank() else contextlib.nullcontext():
            recipe.train(engine, [7])

    def check():
        recipe = Recipe(optimizer=optimizer)
        engine = recipe.train(recipe.engine(mode), [0])
        engine.save_checkpoint(tmp_path)
        fail_once(engine, recipe)
        with pytest.raises(RuntimeError, match=r"raised on rank\(s\) \[1\] only"):
            recipe.train(engine, [8])
        engine.load_checkpoint(tmp_path)
        fail_once(engine, recipe)
        dist.barrier()
        engine.load_checkpoint(tmp_path)
        recipe.compare(recipe.train(engine, [1, 2]))

    on_ranks(check)
