"""Whichever way a loop ends its accumulation window, the update is that of the whole batch."""

import pytest
import torch
from oracle import (
    STAGES,
    Recipe,
    Turn,
    assert_same,
    each_mode,
    loss_of,
    on_ranks,
    one_pass,
    whole_weights,
)


def plain_windows(recipe, lengths, world=2):
    plain = recipe.plain(world)
    for step, length in enumerate(lengths):
        for micro in range(length):
            for rank in range(world):
                one_pass(plain.module, plain.backward, Turn(step, micro, rank))
        plain.step()
    return plain


@pytest.mark.parametrize("world", [1, 3])
@each_mode()
def test_the_engine_counts_calls_of_step(mode, world, transport):
    def check():
        recipe = Recipe(gas=3, steps=2)
        engine, seen = recipe.engine(mode), []
        for index in range(6):
            one_pass(engine, engine.backward, recipe.turn(engine, *divmod(index, 3)))
            expected = engine.is_gradient_accumulation_boundary()
            engine.step()
            assert engine.was_step_applied() == expected
            seen.append(expected)
        assert seen == [False, False, True] * 2
        assert (engine.micro_steps, engine.global_steps, engine.global_samples) == (6, 2, 6 * 4 * world)
        recipe.compare(engine)

    on_ranks(check, world=world)


@each_mode(client_divides=[False, True])
def test_the_client_marks_the_boundary_after_the_forward_and_cuts_a_window_short(mode, client_divides):
    def check():
        recipe, lengths = Recipe(gas=3), [3, 1, 2, 3]
        engine = recipe.engine(mode)
        for step, length in enumerate(lengths):
            for micro in range(length):
                loss = loss_of(engine(recipe.turn(engine, step, micro).x))
                engine.set_gradient_accumulation_boundary(is_boundary=micro == length - 1)
                engine.backward(loss / 3 if client_divides else loss, scale_wrt_gas=not client_divides)
            engine.step()
        assert engine.micro_steps == engine.global_steps == 4
        recipe.compare(engine, plain_windows(recipe, lengths))

    on_ranks(check)


@each_mode(STAGES)
def test_the_boundary_may_be_marked_after_the_last_backward(mode):
    def check():
        recipe = Recipe(gas=4)
        engine = recipe.engine(mode)
        for step in range(2):
            engine.set_gradient_accumulation_boundary(False)
            for micro in range(2):
                one_pass(engine, engine.backward, recipe.turn(engine, step, micro))
            engine.set_gradient_accumulation_boundary(True)
            engine.step()
        recipe.compare(engine, plain_windows(recipe, [2, 2]))

    on_ranks(check)


@each_mode()
def test_any_number_of_backwards_add_up_before_one_step_and_ranks_may_differ_in_it(mode, transport):
    def micro(net, backward, turn):
        for extra in range([[1, 1], [3, 1], [2, 2], [0, 2]][turn.step][turn.rank]):
            one_pass(net, backward, turn._replace(micro=extra))

    on_ranks(Recipe(micro=micro, steps=4).check, mode)


@each_mode(["0", "3"])
def test_backward_returns_the_divided_loss_without_the_loss_scale(mode):
    def check():
        recipe = Recipe(gas=4, dtype=torch.float16)
        engine = recipe.engine(mode)
        for divides in (True, False):
            loss = loss_of(engine(recipe.turn(engine, 0).x))
            assert_same(engine.backward(loss, scale_wrt_gas=divides), loss / 4 if divides else loss)

    on_ranks(check)


@each_mode()
def test_plain_backward_is_divided_and_scaled_like_the_engines(mode):
    def check():
        for dtype, scaled in [(torch.float32, False), (torch.float16, False), (torch.float16, True)]:

            def micro(engine, _, turn, scaled=scaled):
                loss = loss_of(engine(turn.x))
                (engine.scale(loss) if scaled else loss).backward()

            recipe = Recipe(gas=2, dtype=dtype)
            recipe.compare(recipe.but(micro=micro).train(recipe.engine(mode)))

    on_ranks(check)


@pytest.mark.parametrize("block", ["no_sync", "coalesce_grad_reduction"])
@each_mode()
def test_gradients_that_are_held_back_still_count(mode, block, transport):
    def check():
        recipe = Recipe()
        engine = recipe.engine(mode)
        for step, length in enumerate([3, 2, 3]):
            with getattr(engine, block)():
                for micro in range(2):
                    one_pass(engine, engine.backward, recipe.turn(engine, step, micro))
            if length == 3:
                one_pass(engine, engine.backward, recipe.turn(engine, step, 2))
            engine.step()
        recipe.compare(engine, plain_windows(recipe, [3, 2, 3]))

    on_ranks(check)


@each_mode(STAGES)
def test_no_sync_keeps_this_ranks_own_gradient_on_the_parameter(mode):
    def check():
        recipe = Recipe()
        engine, plain = recipe.engine(mode), recipe.model()
        with engine.no_sync():
            one_pass(engine, engine.backward, recipe.turn(engine, 0))
        one_pass(plain, torch.Tensor.backward, recipe.turn(engine, 0))
        assert_same([p.grad for p in engine.parameters()], [p.grad for p in plain.parameters()], atol=1e-7)

    on_ranks(check)


@each_mode(STAGES)
def test_set_train_batch_size_changes_the_window(mode):
    def check():
        recipe, plain = Recipe(), Recipe().plain()
        engine = recipe.engine(mode)
        for step, gas in enumerate([1, 3, 2]):
            engine.set_train_batch_size(gas * 4 * 2)
            plain.recipe = recipe.but(gas=gas)
            plain.recipe.train(engine, [step])
            plain.train([step])
        recipe.compare(engine, plain)
        with pytest.raises(ValueError, match="no multiple"):
            engine.set_train_batch_size(12)

    on_ranks(check)


@each_mode()
def test_a_step_without_gradients_changes_nothing(mode):
    def check():
        engine = Recipe(steps=1).train(Recipe().engine(mode))
        before = whole_weights(engine)
        engine.step()
        assert_same(whole_weights(engine), before)

    on_ranks(check)
