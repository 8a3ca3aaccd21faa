"""Tensor and sequence parallelism together, against one process."""

import pytest
import torch.distributed as dist
from oracle import labelled
from parallel.kit import check, language_model, language_recipe, next_token_loss, split
from parallel.test_sequence import LAYOUTS, register, sequence_recipe
from ranks import run_ranks


def members(group):
    return dist.get_process_group_ranks(group)


def test_eight_ranks_train_and_resume_as_one_process_does(tmp_path):
    def main():
        # Llama's three key-value heads divide unevenly both times.
        recipe = split(sequence_recipe("llama", LAYOUTS["packed"], steps=3), 2)
        plain = recipe.plain(2)
        plain.module.set_attn_implementation("eager")
        for step, mode in enumerate(["3 tight", "2", "0"]):
            with labelled(mode):
                model = recipe.model()
                engine = recipe.engine(mode, model, mpu=register(model, 2, tensor_parallel_size=2))
                engine.load_checkpoint(tmp_path)
                check(recipe, mode, recipe.train(engine, [step]), plain.train([step]))
                engine.save_checkpoint(tmp_path)
        grid = engine.grid
        return [members(group) for group in (grid.model, grid.sequence, grid.data, grid.replicas)]

    assert run_ranks(main, world=8)[5] == [[4, 5], [5, 7], [1, 5], [1, 3, 5, 7]]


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
