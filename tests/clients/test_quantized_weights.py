"""Weights that are not plain tensors, from torchao and bitsandbytes, against the same model in one process."""

import copy
import io

import bitsandbytes
import pytest
import torch
import torch.distributed as dist
from oracle import STAGES, Net, Recipe, assert_same, config_for, device, each_mode, loss_of, noise, on_ranks
from storages import live_bytes
from torch import nn
from torch.utils._pytree import tree_map_only
from torchao import quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import deepspeed
from deepspeed._comm.transport import Transport
from deepspeed.checkpoint import inventory

SIDE = 64


def stack(layers=2):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(SIDE, SIDE, bias=False), nn.Tanh())))


def batch(turn):
    return noise(16, SIDE, seed=1 + turn.step * 100 + turn.micro * 10 + turn.rank).to(turn.dtype)


def one_pass(net, backward, turn):
    backward(loss_of(net(batch(turn))))


def float8(hooks=True, layers=2):
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=hooks)
    return convert_to_float8_training(stack(layers), config=config)


def check_resume(recipe, mode, folder, then="3"):
    """Train, and go on at another stage in a model that began with other weights. Return both and the oracle."""
    engine = recipe.train(recipe.engine(mode), range(2))
    engine.save_checkpoint(folder)
    torch.manual_seed(1)
    resumed = recipe.engine(then, recipe.build())
    resumed.load_checkpoint(folder, load_client_state=False)
    return recipe.train(engine, [2]), recipe.train(resumed, [2])


@each_mode([*STAGES, "3"])
def test_float8_trains_and_resumes(mode, tmp_path):
    def check():
        recipe = Recipe(float8, one_pass, gas=2, tolerance=0.02)  # A last bit can tip the rounding to 8 bits.
        plain = recipe.but(build=lambda: float8(hooks=False)).plain().train()
        for engine in check_resume(recipe, mode, tmp_path, then="1" if mode == "3" else "3"):
            recipe.compare(engine, plain)

    on_ranks(check)


def test_float8_is_gathered_in_8_bits_and_gives_the_same_bits(monkeypatch):
    def check():
        recipe = Recipe(float8, one_pass, dtype=torch.bfloat16, zero={"max_reuse_distance": 0})
        engine = recipe.engine("3")
        gathered = []
        for kind in {Transport, type(engine.sharding.mesh.shard)}:

            def counted(self, buffer, *args, real=kind.all_gather):
                gathered.append(buffer.nbytes)
                return real(self, buffer, *args)

            monkeypatch.setattr(kind, "all_gather", counted)
        x = noise(16, SIDE).bfloat16()
        output = engine(x)
        engine.backward(loss_of(output))
        assert gathered and all(2 * SIDE**2 <= nbytes < 2.1 * SIDE**2 for nbytes in gathered)
        plain = recipe.but(build=lambda: float8(hooks=False)).model().bfloat16()
        assert_same(output, plain(x))
        with torch.no_grad():  # Outside its module the weight is exact.
            assert_same(engine.module[0].weight + 0, plain[0].weight)

    on_ranks(check, world=3)  # One rank owns no part of each weight.


def with_torchao(config):
    def quantize(base):
        quantization.quantize_(base, config)
        return base

    return quantize


def with_nf4(base):
    for layer in base[::2]:
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight, 32, 16), requires_grad=False)
    return base


def with_bitsandbytes(kind, **options):
    def quantize(base):
        for index, layer in list(enumerate(base))[::2]:
            base[index] = kind(SIDE, SIDE, bias=False, **options)
            base[index].load_state_dict(layer.state_dict())
        return base.to(device())

    return quantize


BASES = {
    "int8": with_torchao(quantization.Int8WeightOnlyConfig()),
    "float8": with_torchao(quantization.Float8WeightOnlyConfig()),
    "nf4": with_nf4,
    "bnb4": with_bitsandbytes(bitsandbytes.nn.Linear4bit, quant_type="nf4"),
    "bnb8": with_bitsandbytes(bitsandbytes.nn.Linear8bitLt, has_fp16_weights=False),
}


def adapted(base, layers=2):
    def forward(self, x):
        x = x + self.before(x)
        return self.base(x) + self.after(x)

    def build():
        frozen = BASES[base](stack(layers).requires_grad_(False))
        return Net(forward, before=nn.Linear(SIDE, SIDE), base=frozen, after=nn.Linear(SIDE, SIDE))

    return Recipe(build, one_pass)


def train_alone(recipe):
    model = recipe.model()
    optimizer = recipe.optimizer(recipe.trained(model))
    for step in range(recipe.steps):
        for rank in range(dist.get_world_size()):
            x = noise(16, SIDE, seed=1 + step * 100 + rank)
            (loss_of(model(x)) / dist.get_world_size()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("base", BASES)
@each_mode(["0", "2", "3 tight"])
def test_adapters_train_beside_a_quantized_base_and_resume(mode, base, tmp_path):
    def check():
        recipe = adapted(base)
        x = noise(16, SIDE)
        expected = train_alone(recipe)(x)
        assert (expected - recipe.model()(x)).abs().max() > 1e-2
        for engine in check_resume(recipe, mode, tmp_path, then="1" if mode == "3 tight" else "3"):
            assert_same(engine(x), expected, atol=1e-5)

    on_ranks(check)


@pytest.mark.parametrize("base", BASES)
def test_a_quantized_base_is_sharded_from_the_first_rank_and_exported_whole(base, tmp_path):
    def check():
        recipe = adapted(base, layers=8).but(zero={"gather_16bit_weights_on_model_save": True})
        x = noise(16, SIDE)
        expected = recipe.model()(x).detach()
        before = live_bytes()
        torch.manual_seed(dist.get_rank())
        model = recipe.build().requires_grad_(False)
        whole = live_bytes() - before
        engine = deepspeed.initialize(model=model, config=config_for("3 tight", zero=recipe.zero))[0]
        assert_same(engine(x), expected)
        engine.empty_partition_cache()
        assert live_bytes() - before < 0.7 * whole

        engine.save_16bit_model(tmp_path)
        saved = [torch.load(tmp_path / "pytorch_model.bin", weights_only=False)]
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), alone := io.BytesIO())
            saved.append(torch.load(io.BytesIO(alone.getvalue()), weights_only=False))
        for entries in saved:
            assert list(entries) == list(recipe.model().state_dict())
        if not base.startswith("bnb"):  # Its own layers can neither be copied nor load their scales.
            assert_same(copy.deepcopy(model)(x), expected)
            for entries in saved:
                other = recipe.build()
                other.load_state_dict(entries)
                assert_same(other(x), expected)
        torch.manual_seed(2)
        other = recipe.build()
        model.load_state_dict(other.state_dict())
        assert_same(engine(x), other(x))

    on_ranks(check)


@pytest.mark.parametrize("build", [lambda: float8(layers=8), adapted("nf4", layers=8).build], ids=["float8", "nf4"])
def test_autograd_holds_no_gathered_wrapper(build):
    def check():
        engine = Recipe(build, trained=lambda m: [p for p in m.parameters() if p.requires_grad]).engine("3 tight")
        before = live_bytes()
        output = engine(noise(1, SIDE))
        engine.empty_partition_cache()
        assert live_bytes() - before < 4 * SIDE**2
        assert output.requires_grad

    on_ranks(check)


def test_a_quantized_weight_that_is_not_frozen_is_refused_by_name():
    def check():
        model = BASES["int8"](stack())
        model[0].weight.requires_grad_()
        with pytest.raises(ValueError, match=r"0\.weight is a Int8Tensor.*Freeze it"):
            Recipe().engine("2", model)

    on_ranks(check, world=1)


def test_a_checkpoint_that_has_a_quantized_weight_as_one_value_loads(tmp_path, monkeypatch):
    """Format 1 was written so."""

    def check():
        recipe = adapted("int8")
        engine = recipe.train(recipe.engine("2"), [0])
        with monkeypatch.context() as patch:
            patch.setattr(inventory, "_is_split", lambda value: False)
            engine.save_checkpoint(tmp_path)
        for mode in ("2", "3 tight"):
            torch.manual_seed(1)
            resumed = recipe.engine(mode, recipe.build())
            resumed.load_checkpoint(tmp_path)
            assert_same(resumed(noise(2, SIDE)), engine(noise(2, SIDE)))

    on_ranks(check)


class Doubling(torch.Tensor):
    """A wrapper with no hooks, whose products differ from those of the tensor in it."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Doubling(parts["inner"])

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return 2 * result if func is nn.functional.linear else result

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cls(result) if func is torch.ops.aten.detach.default else result


@each_mode(["0", "2", "3", "3 tight"])
def test_any_wrapper_around_one_tensor_trains_and_keeps_its_own_operators(mode):
    def wrapped():
        model = stack()
        model[0].weight = model[2].weight = nn.Parameter(Doubling(model[0].weight.detach()))
        return model

    def plain():
        model = stack()
        model[2].weight = model[0].weight
        for layer in model[::2]:
            layer.register_forward_hook(lambda module, args, output: 2 * output)
        return model

    def check():
        recipe = Recipe(wrapped, one_pass)
        recipe.compare(recipe.train(recipe.engine(mode)), recipe.but(build=plain).plain().train())

    on_ranks(check)


def test_quantized_gathers_leave_packed_bits_alone():
    def check():
        in_floats = with_bitsandbytes(bitsandbytes.nn.Linear4bit, quant_storage=torch.float32)
        torch.manual_seed(0)
        for model in (in_floats(stack()), BASES["int8"](stack().requires_grad_(False))):
            config = config_for("3", zero={"zero_quantized_weights": True})
            expected = model(noise(2, SIDE))
            assert_same(deepspeed.initialize(model=model, config=config)[0](noise(2, SIDE)), expected)

    on_ranks(check)


@each_mode(["2", "3"])
def test_an_nf4_base_stays_quantized_in_a_bf16_engine(mode):
    def check():
        recipe = adapted("nf4").but(dtype=torch.bfloat16)
        engine = recipe.train(recipe.engine(mode))
        assert isinstance(engine.module.base[0].weight, quantization.NF4Tensor)
        assert_same(engine(noise(4, SIDE).bfloat16()).float(), train_alone(recipe)(noise(4, SIDE)), atol=0.1)

    on_ranks(check)


def test_converting_to_float8_under_init_says_what_to_do():
    def check():
        with pytest.raises(ValueError, match="outside zero.Init"):
            Recipe(float8, under_init=True).engine("3")

    on_ranks(check)
