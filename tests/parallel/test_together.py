"""Several kinds of parallelism together, against one process."""

import pytest
import torch.distributed as dist
from oracle import Recipe, assert_same, labelled, on_ranks
from parallel.kit import check, language_model, language_recipe, next_token_loss, split
from parallel.test_sequence import LAYOUTS, register, sequence_recipe
from ranks import run_ranks


def members(group):
    return dist.get_process_group_ranks(group)


def train_through(layouts, recipe, folder, make_engine):
    """Takes a step in each layout, a mode and a shard_size, from the checkpoint of the one before.

    Returns the last engine, and the number of ranks among which the first shards its weights.
    """
    engines = []
    for step, (mode, shard_size) in enumerate(layouts):
        with labelled((mode, shard_size)):
            engine = make_engine(recipe.but(zero={"shard_size": shard_size}), mode)
            engines.append(engine)
            if step == 0:
                plain = recipe.plain(engine.dp_world_size)
                plain.module.set_attn_implementation("eager")
            engine.load_checkpoint(folder)
            check(recipe, mode, recipe.train(engine, [step]), plain.train([step]))
            engine.save_checkpoint(folder)
    params = list(engines[0].parameters())
    return engine, round(sum(param.ds_numel for param in params) / sum(param.ds_tensor.numel() for param in params))


def with_ulysses(size, **options):
    def make_engine(recipe, mode):
        model = recipe.model()
        return recipe.engine(mode, model, mpu=register(model, size, **options))

    return make_engine


def test_tensor_parallelism_combines_with_hybrid_sharding(tmp_path):
    def main():
        recipe = split(language_recipe("llama", gas=2, under_init=True), 2)
        _, sharers = train_through([("3 tight", 2), ("1", 2)], recipe, tmp_path, Recipe.engine)
        assert sharers == 2
        with pytest.raises(ValueError, match="shard_size is 3, which does not divide the 4"):
            recipe.but(zero={"shard_size": 3}).engine("2")

    run_ranks(main, world=8)


def test_sequence_parallelism_combines_with_hybrid_sharding(tmp_path):
    def main():
        # A sequence's four ranks are first two runs of shards, and then one.
        recipe = sequence_recipe("llama", LAYOUTS["packed"], gas=2)
        _, sharers = train_through([("3 tight", 2), ("2", 4)], recipe, tmp_path, with_ulysses(4))
        assert sharers == 2

    run_ranks(main, world=8)


def test_both_combine_with_each_other_and_with_hybrid_sharding(tmp_path):
    def main():
        # Llama's three key-value heads divide unevenly both times.
        recipe = split(sequence_recipe("llama", LAYOUTS["packed"]), 2)
        layouts = [("3 tight", 2), ("2", -1), ("0", -1)]
        engine, sharers = train_through(layouts, recipe, tmp_path, with_ulysses(2, tensor_parallel_size=2))
        assert sharers == 2
        grid = engine.grid
        return [members(group) for group in (grid.model, grid.sequence, grid.data, grid.replicas)]

    assert run_ranks(main, world=8)[5] == [[4, 5], [5, 7], [1, 5], [1, 3, 5, 7]]


def test_experts_on_eight_ranks_with_split_sequences_and_hybrid_sharding(tmp_path):
    def build():
        return language_model("mixtral", num_local_experts=4, num_hidden_layers=1)

    def main():
        recipe = sequence_recipe("mixtral", LAYOUTS["packed"], gas=2).but(build=build)
        plain = recipe.plain(4)
        plain.module.set_attn_implementation("eager")
        # Each has the number of ranks that shard an expert. The others that hold it replicate it.
        layouts = [("3 tight", 2, 4, 2), ("2", 4, 4, 1), ("3 mixed", 4, 2, 1), ("1", 2, -1, 4)]
        for step, (mode, size, shard_size, sharers) in enumerate(layouts):
            with labelled(mode):
                section = {"expert_parallel": {"enabled": True, "autoep_size": size}}
                model = recipe.model()
                mixed = recipe.but(config=section, zero={"shard_size": shard_size})
                engine = mixed.engine(mode, model, mpu=register(model, 2))
                engine.load_checkpoint(tmp_path)
                recipe.train(engine, [step]).save_checkpoint(tmp_path)
                expected = plain.train([step]).module.state_dict()
                assert_same(engine.get_global_grad_norm(), plain.norms[-1], rtol=1e-4)
                assert_same({key: value.clone() for key, value in model.state_dict().items()}, expected, atol=1e-5)
                stack = model.model.layers[0].mlp.experts.down_proj
                assert stack._ds_record.buffer.transport.size == sharers

    on_ranks(main, world=8)


def test_the_config_alone_makes_the_groups_and_misfits_are_refused():
    def main():
        def micro(net, backward, turn):
            backward(next_token_loss(net, turn) / getattr(net, "sequence_parallel_size", 1))

        recipe = language_recipe("qwen3", micro=micro)
        engine = check(split(recipe.but(config={"sequence_parallel_size": 2}), 2), "1")
        assert (engine.dp_world_size, engine.sequence_parallel_size, engine.mp_world_size) == (1, 2, 2)
        model = recipe.model()
        with pytest.raises(ValueError, match="Pass tensor_parallel_size=2"):
            split(recipe, 2).engine("1", model, mpu=register(model, 2))
        with pytest.raises(ValueError, match="autotp_size is not set"):
            recipe.engine("1", model, mpu=register(model, 2, tensor_parallel_size=2))
        with pytest.raises(ValueError, match="cannot be divided"):
            register(language_model("llama", num_attention_heads=3), 2, tensor_parallel_size=2)

    run_ranks(main, world=4)
