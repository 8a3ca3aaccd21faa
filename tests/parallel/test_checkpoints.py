"""Checkpoints across tensor- and sequence-parallel sizes.

fixtures/version1-split must open in every release. `save_fixture` made it on two ranks; never save it again.
"""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import WIDTH, Recipe, assert_same, loss_of, whole_weights
from parallel.kit import check, language_recipe, next_token_loss, split
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

FIXTURE = Path(__file__).parents[1] / "checkpoint/fixtures/version1-split"


def adam(params):
    return torch.optim.AdamW(params, lr=0.01, eps=1e-3)


def on_one_batch(name):
    """All ranks see the same data, so that one oracle serves every layout."""

    def micro(net, backward, turn):
        backward(next_token_loss(net, turn._replace(rank=0)) / getattr(net, "sequence_parallel_size", 1))

    return language_recipe(
        name, micro=micro, optimizer=adam, steps=6, zero={"gather_16bit_weights_on_model_save": True}
    )


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_a_run_goes_on_through_any_sizes(name, tmp_path):
    whole = on_one_batch(name)
    layouts = [
        (split(whole, 2), "3 tight"),
        (split(whole, 4), "1"),
        (whole.but(config={"sequence_parallel_size": 2}), "2"),
        (split(whole, 2, vocab_parallel_lm_head=name == "gpt2"), "0"),
        (split(whole, 2), "2"),
        (split(whole, 2), "3"),
    ]

    def main():
        plain = whole.plain(1)
        for step, (recipe, mode) in enumerate(layouts):
            engine = recipe.engine(mode)
            assert (engine.load_checkpoint(tmp_path)[0] is not None, engine.global_steps) == (step > 0, step)
            check(recipe, mode, recipe.train(engine, [step]), plain.train([step]))
            engine.save_checkpoint(tmp_path)
        assert engine.save_16bit_model(tmp_path)
        expected = plain.module.state_dict()
        assert_same(torch.load(tmp_path / "pytorch_model.bin"), expected, atol=1e-5)
        assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path), expected, atol=1e-5)
        with deepspeed.zero.Init(skip_init=True):
            empty = type(plain.module)(plain.module.config)
        engine = split(whole, 2).engine("3", empty)
        deepspeed.zero.load_pretrained(engine, tmp_path)
        check(whole, "3", whole.train(engine, [0]), restarted(plain).train([0]))

    def restarted(plain):
        plain.optimizer.state.clear()
        return plain

    run_ranks(main, world=4)


def fixed_model():
    model = nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))
    for index, param in enumerate(model.parameters()):
        param.data = (torch.arange(param.numel()) + index).sin().view(param.shape)
    return model


def fixed_pass(net, backward, turn):
    backward(loss_of(net((torch.arange(4.0 * WIDTH) + turn.step).cos().view(4, WIDTH).to(turn.x.device))))


FIXED = Recipe(build=fixed_model, micro=fixed_pass, optimizer=adam, steps=4)
SPECS = {"layer_specs": [{"patterns": ["0"]}, {"patterns": ["2"], "partition_type": "row"}]}


def save_fixture(folder):
    FIXED.train(split(FIXED, 2, partition_config=SPECS).engine("1"), range(2)).save_checkpoint(folder)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_fixture_opens(size):
    def main():
        engine = split(FIXED, size, partition_config=SPECS).engine("2")
        engine.load_checkpoint(FIXTURE)
        check(FIXED, "2", FIXED.train(engine, range(2, 4)))
        ds_checkpoint(["verify", str(FIXTURE)])

    run_ranks(main, world=size)


def test_damage_to_any_slice_is_found_before_a_weight_changes(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    [file] = folder.glob("*/rank00001-*")
    data = bytearray(file.read_bytes())
    data[-60] ^= 1  # In the second moment of the row layer's weight.
    file.write_bytes(data)

    def main():
        engine = FIXED.engine("1")
        with pytest.raises(CheckpointError, match=file.name):
            engine.load_checkpoint(folder)
        assert_same(whole_weights(engine), whole_weights(FIXED.model()))
        return dist.get_rank()

    assert run_ranks(main) == [0, 1]
