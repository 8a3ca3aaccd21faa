"""What an optimizer that needs whole parameters must pass in an engine."""

import os

import pytest
import torch
from offload import delayed
from oracle import MODES, WIDTH, Net, Recipe, case_name, device, linear, on_ranks, one_pass, pass_with_turn
from torch import nn

from deepspeed._sharding.offload.swap import is_swapped
from deepspeed.module_inject.layers import GatherReplacedLayerParams


def build():
    """Tall, wide and stacked matrices, one that a single rank sometimes uses, one that thaws, and one never used."""

    def forward(self, x, turn):
        x = self.down(self.up(x + self.embed.weight[:4]).tanh()) @ self.stack[0] @ self.stack[1]
        x = self.late(self.conv(x.view(2, 2, 2, 3)).view_as(x))
        return self.gain * (self.rare(x) if turn.step != 1 and turn.rank == 0 else x)

    layers = dict(embed=nn.Embedding(5, WIDTH), up=nn.Linear(WIDTH, 11), down=nn.Linear(11, WIDTH))
    layers |= dict(conv=nn.Conv2d(2, 2, (1, 3), padding=(0, 1)), rare=linear(), never=linear())
    loose = dict(stack=nn.Parameter(0.5 * torch.randn(2, WIDTH, WIDTH)), gain=nn.Parameter(torch.tensor(1.5)))
    return Net(forward, late=linear().requires_grad_(False), **layers, **loose)


def thaw(module, optimizer, step):
    module.late.requires_grad_(step > 0)


def recipe_for(**settings):
    # A GPU orthogonalizes in 16 bits.
    tolerance = None if device().type == "cpu" else 0.1
    return Recipe(build, pass_with_turn, thaw, clip=0.05, tolerance=tolerance, **settings)


VARIANTS = [*MODES, "zero.Init", "bf16 replicas", "bf16", "fp16", "nvme", "partly offloaded"]
needs_cpu = pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="the late copies stand in for a GPU's")
each_variant = pytest.mark.parametrize(
    "variant, late_copies",
    [pytest.param(name, False, id=case_name(name) if name in MODES else name) for name in VARIANTS]
    + [
        pytest.param(name, True, id=f"{name}, late copies", marks=needs_cpu)
        for name in ("bf16", "nvme", "partly offloaded")
    ],
)


def check_variant(name, late_copies, recipe, in_16_bits, folder):
    cpu, nvme = {"device": "cpu"}, {"device": "nvme", "nvme_path": str(folder)}
    partly = recipe.but(zero={"offload_optimizer": {**cpu, "ratio": 0.5}})
    swapped = recipe.but(zero={"offload_optimizer": nvme, "offload_param": nvme})
    variants = {mode: (recipe, mode) for mode in MODES} | {
        "zero.Init": (recipe.but(under_init=True, gas=2), "3 mixed"),
        "bf16 replicas": (in_16_bits.but(dtype=torch.bfloat16), "0"),
        "bf16": (in_16_bits.but(dtype=torch.bfloat16, zero={"offload_optimizer": cpu}), "3"),
        "fp16": (in_16_bits.but(dtype=torch.float16, gas=2), "2"),
        "nvme": (swapped, "3 mixed"),
        "partly offloaded": (partly, "3 tight"),
    }
    variant, mode = variants[name]

    def check():
        engine = variant.train(variant.engine(mode))
        variant.compare(engine)
        if variant is swapped:
            state = [value for each in engine.optimizer.state.values() for value in each.values()]
            assert {is_swapped(value) for value in state if torch.is_tensor(value) and value.numel()} == {True}

    def check_with_late_copies():
        stand_in = delayed.install()
        check()
        assert not stand_in.faults

    if late_copies:
        on_ranks(check_with_late_copies)
    else:
        on_ranks(check, world=3)


def check_resuming(recipe, mode, folder):
    """All ranks get the same batches, so their number does not matter."""
    recipe = recipe.but(
        micro=lambda net, backward, turn: pass_with_turn(net, backward, turn._replace(rank=0)),
        before_step=lambda *_: None,
    )

    def resume():
        engine = recipe.engine(mode)
        engine.load_checkpoint(folder)
        recipe.compare(recipe.train(engine, [2]))

    on_ranks(lambda: recipe.train(recipe.engine("3 tight"), [0, 1]).save_checkpoint(folder), world=3)
    on_ranks(resume)


def check_tensor_parallel(recipe, mode):
    """Two by two ranks. The hidden width is odd, so the two data-parallel groups are cut differently."""

    def block():
        layers = dict(up_proj=nn.Linear(WIDTH, 11), down_proj=nn.Linear(11, WIDTH))
        return nn.Sequential(linear(), Net(lambda self, x: self.down_proj(self.up_proj(x).tanh()), **layers))

    specs = [
        {"patterns": [f".*{name}_proj.weight"], "partition_type": kind}
        for name, kind in (("up", "column"), ("down", "row"))
    ]
    section = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
    recipe = recipe.but(build=block, micro=one_pass, before_step=lambda *_: None)
    recipe = recipe.but(config={**recipe.config, "tensor_parallel": section})

    def check():
        engine = recipe.train(recipe.engine(mode))
        assert engine.module[1].up_proj.weight.tensor_model_parallel
        with GatherReplacedLayerParams(engine.module.parameters(), engine.module):
            recipe.compare(engine)

    on_ranks(check, world=4)
