"""Checkpoints across `ep_size`.

fixtures/version1-experts must open in every release. `save_fixture` made it on two ranks; never save it again.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from moe.kit import compare, engine_for, expert, model_of, one_pass, own_share, real_moe, recipe_for
from oracle import WIDTH, assert_same, whole_weights
from ranks import run_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import deepspeed
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.reading import open_checkpoint
from deepspeed.checkpoint.state import Reader
from deepspeed.checkpoint.upstream.export import to_upstream
from deepspeed.moe.utils import configure_moe_param_groups
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint, load_state_dict_from_zero_checkpoint

FIXTURE = Path(__file__).parents[1] / "checkpoint/fixtures/version1-experts"


def shifted():
    """An expert with a frozen weight, and a buffer that its results depend on."""
    made = expert()
    made[0].bias.requires_grad_(False)
    made.register_buffer("shift", torch.randn(WIDTH))
    made.register_forward_hook(lambda module, _, output: output + module.shift)
    return made


OPTIONS = {"k": 2, "make": shifted}
RECIPE = recipe_for(**OPTIONS).but(
    micro=lambda net, backward, turn: one_pass(net, backward, turn._replace(rank=0)),  # One oracle for any ranks.
    optimizer=lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3),
    zero={"gather_16bit_weights_on_model_save": True},
)


def blank(mode, ep_sizes, recipe=RECIPE):
    engine = engine_for(recipe, mode, ep_sizes, OPTIONS)
    engine.module.load_state_dict(
        {k: torch.ones_like(v) for k, v in own_share(recipe.model().state_dict(), engine.module).items()}
    )
    return engine


def test_a_run_goes_on_through_any_layouts(tmp_path):
    layouts = [(4, "0", (2, 4)), (4, "3 tight", (4, 2)), (1, "1", (1, 1)), (4, "2", (2, 2)), (2, "0", (2, 1))]

    def leg(step, mode, ep_sizes):
        engine = blank(mode, ep_sizes) if step else engine_for(RECIPE, mode, ep_sizes, OPTIONS)
        engine.load_checkpoint(tmp_path)
        RECIPE.train(engine, [step]).save_checkpoint(tmp_path)
        engine.save_16bit_model(tmp_path, "whole.bin")
        compare(engine, plain := RECIPE.plain(1).train(range(step + 1)))
        assert_same(torch.load(tmp_path / "whole.bin"), plain.module.state_dict(), atol=2e-5)
        assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path), plain.module.state_dict(), atol=2e-5)

    for step, (world, *layout) in enumerate(layouts):
        run_ranks(leg, step, *layout, world=world)
    ds_checkpoint(["verify", str(tmp_path)])


def test_split_groups_and_their_schedule_resume(tmp_path):
    schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": [0.01, 0.03], "warmup_num_steps": 5}}
    recipe = RECIPE.but(trained=lambda net: configure_moe_param_groups(net.parameters()))

    def rank():
        engine = recipe.train(engine_for(recipe, "2", (2, 2), OPTIONS, scheduler=schedule), range(2))
        engine.save_checkpoint(tmp_path)
        resumed = engine_for(recipe, "1", (1, 1), OPTIONS, scheduler=schedule)
        resumed.load_checkpoint(tmp_path)
        expected = own_share(recipe.train(resumed, [2, 3]).module.state_dict(), engine.module)
        assert_same(recipe.train(engine, [2, 3]).module.state_dict(), expected, atol=2e-5)

    run_ranks(rank)


def test_each_rank_takes_its_experts_from_whole_weights(tmp_path):
    def rank():
        state = RECIPE.model().state_dict()
        torch.save(state, path := tmp_path / f"{dist.get_rank()}.bin")
        deepspeed.zero.load_pretrained(engine := blank("3", (2, 2)), path)
        mine = own_share(state, engine.module)
        assert_same(found := whole_weights(engine), {name: mine[name] for name in found})
        torch.save({**state, "a.deepspeed_moe.experts.deepspeed_experts.4.0.weight": torch.ones(1)}, path)
        with pytest.raises(CheckpointError, match=r"Unexpected keys: a\.\S*\.4\.0\.weight\."):
            deepspeed.zero.load_pretrained(engine, path)

    run_ranks(rank)


def test_experts_inside_a_wrapper_that_hides_its_name(tmp_path):
    def wrapped(module):
        module.a = checkpoint_wrapper(module.a)
        return module

    def rank():
        state, module = RECIPE.model().state_dict(), model_of(*(real_moe(2, **OPTIONS) for _ in "ab"))
        expected = own_share(state, blank("0", (2, 2)).module)
        engine = RECIPE.engine("2", wrapped(module))
        module.load_state_dict(state)
        assert_same(module.state_dict(), expected)
        engine.save_checkpoint(tmp_path)
        assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path), state)
        (other := blank("1", (2, 2))).load_checkpoint(tmp_path)
        assert_same(other.module.state_dict(), expected)
        assert_same(load_state_dict_from_zero_checkpoint(blank("0", (2, 2)).module, tmp_path).state_dict(), expected)

    run_ranks(rank)
    with pytest.raises(CheckpointError, match="has experts"):
        to_upstream(open_checkpoint(tmp_path / "global_step0", Reader()), tmp_path / "out")


def save_fixture():
    RECIPE.train(engine_for(RECIPE, "2", (2, 2), OPTIONS), range(2)).save_checkpoint(FIXTURE)


@pytest.mark.parametrize("world, mode", [(1, "0"), (4, "3")])
def test_the_saved_fixture_resumes(world, mode):
    def rank():
        engine, plain = blank(mode, (world, world)), RECIPE.plain(1)
        engine.load_checkpoint(FIXTURE)
        compare(RECIPE.train(engine, [2]), plain.train(range(3)))

    run_ranks(rank, world=world)
