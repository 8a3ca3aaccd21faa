"""The engine's manners as a module, what `initialize` accepts, its data loader, and its errors."""

import argparse
import copy
import inspect
import json

import pytest
import torch
import torch.distributed as dist
from oracle import (
    STAGES,
    Net,
    Recipe,
    assert_same,
    config_for,
    device,
    each_mode,
    linear,
    loss_of,
    mlp,
    on_ranks,
    sgd,
    whole_weights,
)
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.utils import is_zero_param


@each_mode(["0", "3"])
def test_train_and_eval_return_the_engine_and_reach_the_model(mode):
    def check():
        engine = Recipe().engine(mode)
        assert isinstance(engine, nn.Module)
        assert engine.eval() is engine and not engine.module[0].training and not engine.training
        assert engine.train() is engine and engine.module[0].training
        assert engine.train(False) is engine and not engine.module.training
        assert "Linear" in repr(engine)

    on_ranks(check)


@each_mode(["0", "3"])
def test_unknown_attributes_are_the_models_but_config_is_the_clients_dict(mode):
    def check():
        module, config = Net(None, layer=linear(), config="the model's", flavour="plum"), config_for(mode)
        engine = deepspeed.initialize(model=module, config=config)[0]
        assert engine.module is module and engine.layer is module.layer and engine.flavour == "plum"
        assert engine.config is config
        assert not hasattr(engine, "colour")

    on_ranks(check)


@each_mode()
def test_parameters_keep_their_identity_and_attributes(mode):
    def check():
        module = mlp()
        params = list(module.parameters())
        params[0].foreign = "kept"
        engine = Recipe().train(Recipe().engine(mode, module))
        assert all(a is b and isinstance(a, nn.Parameter) for a, b in zip(params, engine.parameters(), strict=True))
        assert params[0].foreign == "kept"
        assert hasattr(params[0], "ds_id") == mode.startswith("3")

    on_ranks(check)


@each_mode()
def test_every_rank_starts_from_the_first_ranks_weights(mode, transport):
    def check():
        def build():
            module = mlp()
            module[2].requires_grad_(False)
            return module

        recipe = Recipe(build)
        recipe.compare(recipe.train(recipe.engine(mode, build() if dist.get_rank() else recipe.model())))

    on_ranks(check, world=3)


@each_mode(STAGES)
def test_the_engine_draws_no_random_numbers(mode):
    def check():
        module = Recipe().model()
        state = torch.get_rng_state()
        Recipe().train(Recipe().engine(mode, module))
        assert_same(torch.get_rng_state(), state)

    on_ranks(check)


@each_mode(["1"])
def test_global_steps_can_be_written(mode):
    def check():
        engine = Recipe().engine(mode)
        engine.global_steps = 40
        assert Recipe(steps=2).train(engine).global_steps == 42

    on_ranks(check, world=1)


@each_mode(["2", "3 tight"])
def test_a_compiled_model_trains(mode):
    def check():
        engine = Recipe().engine(mode)
        engine.compile(backend="aot_eager")
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


@each_mode(["3 tight"])
def test_a_compiled_loop_may_use_its_layers_weights(mode):
    def forward(self, x):
        for layer in self.layers:
            x = x @ layer.weight.t()
        return x

    def check():
        recipe = Recipe(lambda: Net(forward, layers=nn.ModuleList(linear() for _ in range(8))), steps=2)
        engine = recipe.engine(mode)
        engine.compile(backend="eager")
        recipe.compare(recipe.train(engine))

    on_ranks(check, world=1)


@each_mode(["0", "3"])
def test_the_engine_tells_what_it_was_given(mode):
    def check():
        def schedule(optimizer):
            return torch.optim.lr_scheduler.StepLR(optimizer, 1)

        data = [torch.ones(1)] * 8
        engine = Recipe().engine(mode, optimizer=sgd, lr_scheduler=schedule, training_data=data)
        assert (engine.client_optimizer, engine.client_lr_scheduler) == (sgd, schedule) and engine.training_data is data
        assert engine.pipeline_parallelism is engine.has_moe_layers is False
        assert is_zero_param(engine.module[0].weight) == (mode == "3") and not is_zero_param(None)
        if mode == "0":
            assert Recipe().engine(mode, MoE(4, nn.Linear(4, 4), num_experts=2)).has_moe_layers
            stages = deepspeed.PipelineModule([linear(), linear()], num_stages=1)
            assert Recipe().engine(mode, stages).pipeline_parallelism

    on_ranks(check)


@each_mode(STAGES)
def test_the_bucket_size_of_allreduce_gradients_changes_nothing(mode):
    def micro(net, backward, turn):
        backward(loss_of(net(turn.x)))
        if isinstance(net, deepspeed.DeepSpeedEngine):
            net.allreduce_gradients(bucket_size=3)

    on_ranks(Recipe(micro=micro, gas=2).check, mode)


@each_mode([*STAGES, "3 mixed"], dtype=[torch.float32, torch.bfloat16])
def test_load_module_state_dict_sets_the_weights_that_training_goes_on_from(mode, dtype):
    def copy(src, dst):
        for name, param in dst.named_parameters():
            param.data.copy_(src[name].view(param.shape))

    def check():
        recipe = Recipe(dtype=dtype, steps=1)
        weights, expected = recipe.model().state_dict(), whole_weights(recipe.train(recipe.engine(mode)))
        for options in ({}, {"custom_load_fn": copy}, {"fetch_z3_params": True}):
            engine = recipe.engine(mode, mlp())
            ignored = "fetch_z3_params" in options and mode.startswith("3") and dist.get_rank()
            engine.load_module_state_dict({"module": mlp().state_dict() if ignored else weights}, **options)
            assert_same(whole_weights(engine), {name: value.to(dtype) for name, value in weights.items()})
            assert_same(whole_weights(recipe.train(engine)), expected, atol=0.0 if dtype is torch.float32 else 4e-3)
        engine.load_module_state_dict({"module": {}}, strict=False)
        with pytest.raises(RuntimeError, match="Missing key"):
            engine.load_module_state_dict({"module": {}})

    on_ranks(check)


def test_clients_find_exclude_frozen_parameters_in_the_signatures():
    for name in ("save_checkpoint", "save_16bit_model", "_zero3_consolidated_16bit_state_dict"):
        assert "exclude_frozen_parameters" in inspect.signature(getattr(deepspeed.DeepSpeedEngine, name)).parameters


def test_the_config_may_come_in_any_of_its_ways(tmp_path):
    path, config = tmp_path / "config.json", config_for("2")
    path.write_text(json.dumps(config))
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    ways = [
        {"config": str(path)},
        {"config": path, "args": argparse.Namespace(device_rank=None)},
        {"config_params": config, "args": {"unrelated": 1}},
        {"args": parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])},
    ]
    stages = lambda: [deepspeed.initialize(model=mlp(), **way)[0].zero_optimization_stage() for way in ways]
    assert run_ranks(stages, world=1) == [[2] * 4]


@each_mode(["1", "3"])
def test_a_config_as_clients_send_it_trains(mode):
    dirty = {"steps_per_print": float("inf"), "zero_optimization.reduce_bucket_size": 1, "train_batch_size": "auto"}
    zero = {
        "reduce_bucket_size": 5e8,
        "sub_group_size": 0,
        "stage3_module_granularity_threshold": "auto",
        "offload_param": {"device": "none", "nvme_path": None},
    }
    on_ranks(Recipe(config=dirty, zero=zero).check, mode)


def test_initialize_names_what_is_wrong():
    def main():
        config = config_for("1")
        engine = deepspeed.initialize(model=mlp(), config=config)[0]
        twice = mlp()
        optimizer = sgd(twice.parameters())
        optimizer.param_groups[0]["params"].append(twice[0].bias)
        for error, words, arguments in [
            (TypeError, "torch.nn.Module", {"model": mlp, "config": config}),
            (TypeError, "already an engine", {"model": engine, "config": config}),
            (DeepSpeedConfigError, "no config", {"model": mlp()}),
            (DeepSpeedConfigError, "only one", {"model": mlp(), "config": config, "config_params": config_for("2")}),
            (ValueError, "mesh_param", {"model": mlp(), "config": config, "mesh_param": 2}),
            (ValueError, "0.weight has no values", {"model": mlp().to("meta"), "config": config}),
            (ValueError, "weight has no values", {"model": nn.LazyLinear(3), "config": config}),
            (ValueError, "0.bias .* more than once", {"model": twice, "optimizer": optimizer, "config": config}),
        ]:
            with pytest.raises(error, match=words):
                deepspeed.initialize(**arguments)

    run_ranks(main, world=1)


@each_mode(STAGES)
def test_casting_the_model_after_initialize_is_an_error_that_names_a_parameter(mode):
    def check():
        engine = Recipe().engine(mode)
        with pytest.raises(RuntimeError, match=r"\d\.(weight|bias) .* after initialize"):
            engine.module.double()
            engine.backward(loss_of(engine(Recipe().turn(engine, 0).x.double())))
            engine.step()

    on_ranks(check)


def epochs(loader, count):
    return [[item for batch in loader for item in batch.tolist()] for _ in range(count)]


def test_the_loader_shares_out_the_data_and_shuffles_each_epoch():
    def main():
        _, _, loader, _ = deepspeed.initialize(model=mlp(), training_data=list(range(20)), config=config_for("0"))
        assert [len(batch) for batch in loader] == [4, 4, 2] and len(loader) == 3
        return epochs(loader, 2)

    first, second = run_ranks(main)
    assert all(sorted(mine + yours) == list(range(20)) for mine, yours in zip(first, second, strict=True))
    assert first[0] != first[1]


def test_the_loader_takes_a_collate_function_drops_the_last_batch_and_keeps_order_for_evaluation():
    def main():
        config, collate = config_for("0", dataloader_drop_last=True), lambda items: -torch.tensor(items)
        engine = deepspeed.initialize(model=mlp(), collate_fn=collate, config=config)[0]
        return epochs(engine.deepspeed_io(list(range(10)), route="eval"), 1)[0]

    assert run_ranks(main) == [[0, -2, -4, -6], [-1, -3, -5, -7]]


def test_the_norm_is_a_plain_float_under_each_of_its_names():
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine("2"))
        expected = pytest.approx(recipe.plain().train().norms[-1])
        for norm in (engine.get_global_grad_norm(), engine._global_grad_norm, engine.optimizer._global_grad_norm):
            assert type(norm) is float and norm == expected

    on_ranks(check, world=1)


@each_mode(["0", "2", "3 tight"])
def test_the_first_rank_alone_may_write_a_model_file(mode, tmp_path):
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode))
        expected = whole_weights(engine)
        if dist.get_rank() == 0:
            engine._create_checkpoint_file(tmp_path, "3", False)
            engine._save_checkpoint(tmp_path, "3", client_state={"iteration": 7})
        dist.barrier()
        saved = torch.load(tmp_path / "3" / "mp_rank_00_model_states.pt")
        assert (saved["iteration"], saved["global_steps"]) == (7, 3)
        assert_same(dict(saved["module"]), expected)
        fresh = recipe.engine(mode)
        assert fresh.load_checkpoint(tmp_path, "3", load_module_only=True)[1]["iteration"] == 7
        assert_same(whole_weights(fresh), expected)

    on_ranks(check)


def test_the_helpers_of_programs_with_their_own_router():
    from deepspeed.moe.sharded_moe import _AllToAll
    from deepspeed.utils import groups

    def check():
        groups._create_expert_and_data_parallel(1)
        groups._create_expert_and_data_parallel(2)
        assert groups._get_max_expert_size_name() == "ep_size_2"
        rank = dist.get_rank()
        rows = (torch.arange(2.0, device=device()) + 10 * rank).requires_grad_()
        received = _AllToAll.apply(groups._get_max_expert_parallel_group(), rows)
        (received.sum() * (rank + 1)).backward()
        assert (received.tolist(), rows.grad.tolist()) == ([rank, rank + 10], [1, 2])
        assert groups._clone_world_group().size() == 2

    on_ranks(check)


@pytest.mark.parametrize("mode, form", [("0", "moments"), ("0", "no moments"), ("3 tight", "by rank")])
def test_further_forms_of_the_optimizers_load_state_dict(mode, form):
    def check():
        recipe = Recipe(dtype=torch.bfloat16)
        first = recipe.train(recipe.engine(mode), [0])
        state = copy.deepcopy(first.optimizer.state_dict())
        second = recipe.engine(mode)
        second.module.load_state_dict(whole_weights(first))
        arguments = [{dist.get_rank(): state}] if form == "by rank" else [state, form == "moments"]
        second.optimizer.load_state_dict(*arguments)
        if form == "no moments":
            first.optimizer.state.clear()
        assert_same(*[whole_weights(recipe.train(engine, [1])) for engine in (first, second)])

    on_ranks(check)


def test_the_loss_scale_may_be_assigned_and_stays_dynamic():
    def check():
        recipe = Recipe(dtype=torch.float16)
        engine = recipe.engine("2")
        engine.optimizer.overflow = False
        engine.optimizer.cur_scale = 32
        assert (engine.optimizer.loss_scale, engine.dynamic_loss_scale()) == (32, True)
        recipe.compare(recipe.train(engine))

    on_ranks(check)
