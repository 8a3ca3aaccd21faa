"""`param.ds_tensor`, this rank's range of a stage-3 parameter."""

import copy
import pickle
import time
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from oracle import STAGE_3, WIDTH, Recipe, assert_same, config_for, each_mode, mlp, noise, on_ranks, whole_weights
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor

import deepspeed


def assign_data(param):
    param.ds_tensor.data = 2 * param.ds_tensor.data


def assign(param):
    param.ds_tensor = 2 * param.ds_tensor


def in_place(param):
    param.ds_tensor.data.mul_(2)


@pytest.mark.parametrize("threshold", [0, WIDTH, 1000], ids=["sharded", "mixed", "persistent"])
def test_a_write_reaches_the_forward_a_gather_and_the_update_on_all_ranks(threshold):
    def check():
        for write in (assign_data, in_place, assign)[: 2 if threshold else 3]:

            def double(module, optimizer, step, write=write):
                for param in module.parameters():
                    write(param) if hasattr(param, "ds_id") else param.data.mul_(2)

            recipe = Recipe(before_step=double, steps=2, zero={"param_persistence_threshold": threshold})
            engine, plain = recipe.train(recipe.engine("3")), recipe.plain().train()
            for module in (engine.module, plain.module):
                double(module, None, 0)
            recipe.compare(engine, plain)

    on_ranks(check)


def test_a_look_on_one_rank_changes_nothing():
    def look(module, optimizer, step):
        if dist.get_rank() == 1:
            assert all(param.ds_tensor.norm() >= 0 for param in module.parameters() if hasattr(param, "ds_id"))

    on_ranks(Recipe(before_step=look).check, "3 mixed")


def test_a_shard_of_another_size_is_refused():
    def check():
        weight = Recipe().engine("3").module[2].weight
        with pytest.raises(ValueError, match=r"ds_tensor of 2\.weight .* cannot be given 99"):
            weight.ds_tensor.data = torch.zeros(99)

    on_ranks(check)


def partly_frozen():
    model = mlp()
    model[2].requires_grad_(False)
    return model


@pytest.mark.parametrize("order", ["before", "after", "in an engine", "frozen, in an engine"])
@each_mode(STAGE_3[1:])
def test_a_copy_is_cut_like_the_trained_model(mode, order):
    def check():
        recipe = Recipe(partly_frozen)

        def build_average():
            with deepspeed.zero.Init(config_dict_or_path=config_for(mode)):
                return recipe.model()

        average = build_average() if order == "before" else None
        engine = recipe.engine(mode)
        average = average or build_average()
        if order == "frozen, in an engine":
            average.requires_grad_(False)
        if order.endswith("in an engine"):
            average = deepspeed.initialize(model=average, config=config_for(mode))[0]
        expected = recipe.model()
        for step in range(2):
            recipe.train(engine, [step])
            for slow, fast in zip(average.parameters(), engine.parameters(), strict=True):
                slow.ds_tensor.lerp_(fast.ds_tensor, 0.5)
            for slow, fast in zip(expected.parameters(), whole_weights(engine).values(), strict=True):
                slow.data.lerp_(fast, 0.5)
        with torch.no_grad():
            assert_same(average(noise(2, WIDTH)), expected(noise(2, WIDTH)), atol=1e-6)
        assert_same(whole_weights(average), whole_weights(expected), atol=1e-6)

    on_ranks(check, world=3)


def test_a_copy_that_was_cut_again_still_loads_and_trains():
    def check():
        recipe = Recipe(under_init=True)
        first = recipe.engine("3 mixed")
        with deepspeed.zero.Init(config_dict_or_path=config_for("3 mixed")):
            second = mlp()
        for param in second.parameters():
            with deepspeed.zero.GatheredParameters(param, modifier_rank=0):
                if dist.get_rank() == 0:
                    param.data.fill_(1)
        assert all(bool((values == 1).all()) for values in whole_weights(second).values())
        second.load_state_dict(copy.deepcopy(first.module).state_dict())
        recipe.compare(recipe.train(recipe.engine("3 mixed", second)))

    on_ranks(check)


def test_a_gathered_parameter_has_a_handle_that_can_be_pickled():
    def check():
        weight = Recipe().engine("3").module[0].weight
        with deepspeed.zero.GatheredParameters(weight), torch.no_grad():
            rebuild, arguments = pickle.loads(ForkingPickler.dumps(reduce_tensor(weight)))
            shared = rebuild(*arguments)
            assert type(shared) is nn.Parameter
            assert_same(shared, Recipe().model()[0].weight)

    on_ranks(check)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot spare old data")
@each_mode(["3", "3 mixed"])
def test_shards_can_be_swapped_out_and_back_and_written_through_views_that_are_kept(mode):
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        before = whole_weights(engine)
        old = [param.ds_tensor.data for param in engine.parameters()]
        for param in engine.parameters():
            param.ds_tensor.data = torch.zeros_like(param.ds_tensor)
        assert not engine(noise(2, WIDTH)).any()
        for param, values in zip(engine.parameters(), old, strict=True):
            param.ds_tensor.data = values
        assert_same(whole_weights(engine), before)

        views = [param.ds_tensor.data for param in engine.parameters()]
        assert recipe.train(engine, [1])(noise(2, WIDTH)).any()
        for view in views:
            view.zero_()
        assert not engine(noise(2, WIDTH)).any()

    on_ranks(check)


def test_one_rank_can_still_read_alone_after_all_have_logged_their_shards(tmp_path):
    def check():
        recipe = Recipe()
        engine = recipe.engine("3")
        assert sum(param.ds_tensor.norm() for param in engine.parameters()) > 0
        if dist.get_rank() == 0:
            assert_same(copy.deepcopy(engine.module.state_dict()), recipe.model().state_dict())
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.01)

    on_ranks(check)


@each_mode(STAGE_3)
def test_assigning_ds_tensor_itself_takes_effect_for_small_parameters_too(mode):
    def halve(module, optimizer, step):
        for param in module.parameters():
            if hasattr(param, "ds_tensor"):
                param.ds_tensor = param.ds_tensor * 0.5
            else:
                param.data.mul_(0.5)

    on_ranks(Recipe(before_step=halve).check, mode)
