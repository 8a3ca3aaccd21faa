"""Which tensors of a 16-bit model are cast."""

import copy
import functools
import os
import subprocess
import sys

import numpy
import pytest
import torch
from oracle import (
    STAGES,
    WIDTH,
    Net,
    Plain,
    Recipe,
    assert_same,
    config_for,
    each_mode,
    linear,
    noise,
    on_ranks,
    whole_weights,
)
from ranks import free_port
from torch import nn

import deepspeed

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def routed():
    """Its names are those of transformers' models."""

    def forward(self, x):
        hidden = self.first(x)
        scores = self.router(hidden.to(self.router.weight.dtype)) + self.routing_bias
        return self.last(hidden * scores.sigmoid().to(x.dtype))

    model = Net(forward, first=linear(), router=linear(), last=linear(), norm=nn.BatchNorm1d(WIDTH))
    model.register_buffer("routing_bias", torch.full((WIDTH,), 1.001))
    model.register_buffer("table", torch.rand(WIDTH))
    model.register_buffer("count", torch.tensor(1))
    model._keep_in_fp32_modules_strict = ["rout*"]
    model._keep_in_fp32_modules = ["norm"]
    return nn.Sequential(model)


def in_fp32(module):
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name.split(".")[1] for name, tensor in tensors if tensor.dtype == FP32}


@each_mode(STAGES)
def test_what_a_model_names_trains_in_fp32_and_is_saved_so(mode, tmp_path):
    def check():
        recipe = Recipe(
            routed, dtype=BF16, under_init=True, gas=2, clip=0.1, zero={"gather_16bit_weights_on_model_save": True}
        )
        plain = Plain(recipe, 2)
        for param, exact in zip(
            plain.module[0].router.parameters(), recipe.model()[0].router.parameters(), strict=True
        ):
            plain.masters[param].data = exact.data.clone()
            param.data = exact.data
        engine = recipe.train(recipe.engine(mode))
        recipe.compare(engine, plain.train())
        assert_same(engine.module[0].routing_bias, torch.full((WIDTH,), 1.001))
        engine.save_16bit_model(tmp_path)
        saved = torch.load(tmp_path / "pytorch_model.bin")
        assert (saved["0.router.weight"].dtype, saved["0.first.weight"].dtype) == (FP32, BF16)

    on_ranks(check)


@pytest.mark.parametrize(
    "dtype, section, expected",
    [
        (BF16, {"keep_in_fp32_modules": "auto"}, {"router", "routing_bias", "table"}),
        (FP16, {}, {"router", "routing_bias", "table", "norm"}),
        (BF16, {"buffer_dtype": "bf16"}, {"router", "routing_bias"}),
        (BF16, {"buffer_dtype": "bf16", "keep_in_fp32_modules": []}, set()),
        (BF16, {"buffer_dtype": "bf16", "keep_in_fp32_modules": ["0.n*m", "table"]}, {"norm", "table"}),
    ],
)
def test_the_config_chooses(dtype, section, expected):
    def check():
        for under_init in (False, True):
            recipe = Recipe(routed, dtype=dtype, under_init=under_init, config={"data_types": section})
            module = recipe.engine("3").module
            assert in_fp32(module) == expected
            assert module[0].count.dtype == torch.int64

    on_ranks(check, world=1)


# The dtypes are those that upstream 0.20.3 gives.
TABLES = [
    (lambda: torch.zeros(3), BF16),
    (lambda: torch.full((3,), 0.1).unsqueeze(0) * torch.arange(3), BF16),
    (lambda: torch.tensor([0.1]) * torch.rand(()), BF16),
    (lambda: torch.arange(5000.0).sin(), BF16),
    (lambda: torch.linspace(0, 1, 3).type_as(torch.zeros(1)), BF16),
    (lambda: torch.tensor(numpy.sin(numpy.arange(3.0))) / 2, BF16),
    (lambda: torch.Tensor([0.48, 0.45]).view(-1, 1), BF16),
    (lambda: copy.deepcopy({"a": torch.rand(3), "b": torch.eye(3)})["b"], BF16),
    (lambda: sum(torch.meshgrid(torch.arange(3.0), torch.arange(3.0), indexing="ij")), BF16),
    (lambda: torch.randn(4, 3).chunk(2)[1].max(0).values, BF16),
    (lambda: torch.zeros(3).type(torch.FloatTensor), FP32),
    (lambda: torch.zeros(3).double() + 1, torch.float64),
    (lambda: torch.FloatTensor([0.48]), FP32),
    (lambda: torch.zeros(3).to(torch.rand(1)), FP32),
    (lambda: torch.ones(3, dtype=FP32), FP32),
    (lambda: torch.ones(3).float() / 3, FP32),
    (lambda: 1 / 10000 ** (torch.arange(0, 8, 2).float() / 8), FP32),
    (lambda: torch.arange(3) / 2, FP32),
    (lambda: torch.zeros(3) + torch.rand(3), FP32),
    (lambda: torch.linspace(0, 1, 3), FP32),
]


@pytest.mark.parametrize("has_config", [True, False])
def test_tables_get_the_dtype_of_init_but_are_computed_in_fp32(has_config):
    def build():
        torch.manual_seed(0)
        modules = nn.ModuleList(nn.Module() for _ in TABLES)
        for module, (make, _) in zip(modules, TABLES, strict=True):
            module.register_buffer("buffer", make())
            module.attribute = make()
        return modules

    def check():
        with deepspeed.zero.Init(config_dict_or_path=config_for("3", BF16) if has_config else None):
            built = build()
            outside_the_model = noise(3)
        if not has_config:
            deepspeed.initialize(model=built, config=config_for("3", BF16))
        assert "__init__" not in vars(torch.Tensor)
        assert outside_the_model.dtype == FP32
        for module, plain, (_, dtype) in zip(built, build(), TABLES, strict=True):
            assert_same((module.buffer, module.attribute), (plain.buffer.to(dtype), plain.attribute.to(dtype)))

    on_ranks(check, world=1)


def test_a_table_from_arange_stays_in_fp32_where_transformers_asks_for_that():
    integration = pytest.importorskip("transformers.integrations.deepspeed")

    def check():
        with integration.prevent_arange_dtype_change(), deepspeed.zero.Init(config_dict_or_path=config_for("3", BF16)):
            module = nn.Module()
            module.rates = 1 / 10000 ** (torch.arange(0.0, 8, 2) / 8)
            module.register_buffer("mask", torch.ones(3))
        assert (module.rates.dtype, module.mask.dtype) == (FP32, BF16)

    on_ranks(check, world=1)


@each_mode(["0", "2", "3 tight"])
def test_a_layer_that_is_kept_in_fp32_takes_16_bit_input(mode):
    def build(casts):
        def forward(self, x):
            hidden = self.first(x)
            return self.last(self.gate(hidden.float()).to(x.dtype) if casts else self.gate(hidden))

        model = Net(forward, first=linear(), gate=linear(), last=linear())
        model._keep_in_fp32_modules_strict = ["gate"]
        return model

    def check():
        recipes = [Recipe(functools.partial(build, casts), dtype=BF16) for casts in (True, False)]
        careful, careless = [whole_weights(recipe.train(recipe.engine(mode))) for recipe in recipes]
        assert careless["gate.weight"].dtype == FP32
        assert_same(careless, careful)
        gate = recipes[1].engine("2").module.gate
        compiled = torch.compile(gate, backend="eager", fullgraph=True)
        assert_same(compiled(noise(2, WIDTH).to(BF16)), gate(noise(2, WIDTH).to(BF16)))

    on_ranks(check)


def test_a_constructor_may_be_the_first_to_import_the_compiler():
    """The ranks of other tests have imported it already."""
    program = """
import sys, torch, deepspeed
with deepspeed.zero.Init(dtype=torch.bfloat16):
    assert "torch._dynamo" not in sys.modules
    import torch._dynamo
    module = torch.nn.Linear(2, 2)
    module.table = torch.Tensor([0.5])
assert module.table.dtype == torch.bfloat16
"""
    job = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    subprocess.run([sys.executable, "-c", program], env=os.environ | job, check=True, timeout=120)
