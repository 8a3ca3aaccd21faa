"""Code that reads or writes a weight without asking its class or moving its version: kernels, scripts, collectives."""

import ctypes
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from offload import delayed
from offload.kit import needs_cpu
from oracle import STAGE_3, WIDTH, Net, Recipe, assert_same, config_for, each_mode, labelled, linear, noise, sgd
from ranks import run_ranks
from storages import live_bytes
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import deepspeed
from deepspeed.zero import GatheredParameters


def around(kind):
    """A layer of this class between two ordinary ones."""
    return Recipe(lambda: Net(lambda m, x: m.c(m.b(m.a(x))), a=linear(), b=kind(WIDTH, WIDTH), c=linear()))


def scripted_linear(*inputs):
    return torch.jit.CompilationUnit("def f(x, w, b):\n  return torch.addmm(b, x, w.t())\n").f(*inputs)


class KernelLinear(torch.autograd.Function):
    """It reads its weight as a C++ extension does, without asking its class."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        with torch._C.DisableTorchFunction():
            return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x, grad.sum(0)


PAST_TORCH = {"script": scripted_linear, "kernel": KernelLinear.apply}


# Edits that move no version.


def all_reduce(param):
    if hasattr(param, "ds_id"):
        dist.all_reduce(param)
    else:
        param.mul_(dist.get_world_size())


def fused_optimizer(param):
    param.grad = torch.ones(WIDTH, WIDTH, device=param.device)
    torch.optim.SGD([param], lr=0.1, fused=True).step()
    param.grad = None


def halve_a_row(param):
    param[1].data.mul_(0.5)


def halve_through_numpy(param):
    param.chunk(2)[0].detach().numpy()[:] *= 0.5


def write_unseen(param):
    """Only one rank's range changes."""
    with torch._C.DisableTorchFunction():
        param.data[0, 0] = 0.25


def check_edit(edit, gathers):
    def before_step(module, optimizer, step):
        with GatheredParameters(module[0].weight, enabled=gathers), torch.no_grad():
            edit(module[0].weight)

    run_ranks(Recipe(before_step=before_step).check, "3")


@pytest.mark.parametrize("gathers", [True, False], ids=["gathered", "placeholder"])
@pytest.mark.parametrize("edit", [all_reduce, fused_optimizer])
def test_an_edit_that_moves_no_version_is_kept(edit, gathers):
    check_edit(edit, gathers)


@needs_cpu
@pytest.mark.parametrize("edit", [halve_a_row, halve_through_numpy, write_unseen])
def test_an_edit_through_a_view_is_kept_the_second_time_too(edit):
    check_edit(edit, gathers=True)


# An alias that the model keeps.


@pytest.mark.parametrize("call", PAST_TORCH)
def test_weights_cached_in_the_first_forward_are_current_in_a_kernel(call):
    class Caches(nn.Linear):
        @functools.cached_property
        def weights(self):
            return list(self.parameters())

        def forward(self, x):
            return PAST_TORCH[call](x, *self.weights)

    run_ranks(around(Caches).check, "3 tight")


# The compiler.


class AsksInForward(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if self.weight.requires_grad else 1)


class ClampsItsData(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class AskingFunction(KernelLinear):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        ctx.trains = weight.requires_grad
        return F.linear(x, weight, bias)


class AsksInFunction(nn.Linear):
    def forward(self, x):
        return AskingFunction.apply(x, self.weight, self.bias)


@pytest.mark.parametrize("kind", [AsksInForward, AsksInFunction, ClampsItsData])
def test_compiled_code_can_read_requires_grad_and_data(kind):
    def check():
        recipe = around(kind)
        engine = recipe.engine("3 tight")
        engine.compile("aot_eager")
        recipe.compare(recipe.train(engine))

    run_ranks(check)


# The gather that is left in flight after an update.


@needs_cpu
@pytest.mark.parametrize("call", PAST_TORCH)
def test_a_kernel_that_is_given_self_parameters_waits_for_them(call):
    class Unpacks(nn.Linear):
        def forward(self, x):
            return PAST_TORCH[call](x, *self.parameters())

    def check():
        delayed.install()
        around(Unpacks).but(zero={"reduce_bucket_size": 50}).check("2")

    run_ranks(check)


READS = {
    "Parameter": nn.Parameter,
    "tensor": torch.tensor,
    "asarray": functools.partial(torch.asarray, copy=True),
    "new_tensor": lambda param: torch.zeros(1).new_tensor(param),
    "as_subclass": lambda param: param.as_subclass(torch.Tensor),
}


@needs_cpu
@pytest.mark.parametrize("name", READS)
def test_parameters_can_be_copied_straight_after_a_step(name):
    def check():
        delayed.install()
        recipe = Recipe()
        engine = recipe.train(recipe.engine("2"), [0])
        found = READS[name](next(engine.module.parameters())).detach().clone()
        assert_same(found, recipe.plain().train([0]).module[0].weight.detach(), atol=1e-6)

    run_ranks(check)


# Memory.


def read_from_the_parent(net, x):
    for layer in net.layers:
        x = F.linear(x, layer.weight)
    return x


@pytest.mark.parametrize("trains", [True, False], ids=["policy", "reference"])
@pytest.mark.parametrize("gathers", [True, False], ids=["gathered", "forward"])
def test_no_grad_under_saved_tensor_hooks_leaves_nothing_gathered(gathers, trains):
    def check():
        net = Net(read_from_the_parent, layers=nn.ModuleList(nn.Linear(256, 256) for _ in range(8)))
        optimizer = sgd(net.parameters()) if trains else None
        engine = deepspeed.initialize(model=net, config=config_for("3 tight"), optimizer=optimizer)[0]
        engine.empty_partition_cache()
        before = live_bytes()
        hooks = saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
        with hooks, torch.no_grad(), GatheredParameters(net.parameters(), enabled=gathers):
            engine(noise(1, 256))
        engine.empty_partition_cache()
        assert live_bytes() < 1.1 * before

    run_ranks(check)


# Identity.


class DecaysById(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.decayed = {id(self.weight)}

    def forward(self, x):
        return super().forward(x) + sum(p.square().mean() for p in self.parameters() if id(p) in self.decayed)


class HooksItsAccumulator(nn.Linear):
    node = None

    def forward(self, x):
        if self.node is None:
            self.node = torch.autograd.graph.get_gradient_edge(self.weight).node
            self.node.register_prehook(lambda grads: (3 * grads[0],))
        return super().forward(x)


@pytest.mark.parametrize("kind", [DecaysById, HooksItsAccumulator])
def test_a_forward_sees_the_parameters_identity(kind):
    run_ranks(around(kind).check, "3 tight")


class Stack(list):
    """torch takes any list, and its pytrees take only their own types."""


def test_gathered_parameters_can_be_passed_in_a_subclass_of_list():
    def check():
        module = Recipe().engine("3").module
        with GatheredParameters(module.parameters()):
            assert torch.cat(Stack([module[0].bias, module[2].bias])).shape == (WIDTH + 7,)

    run_ranks(check)


@needs_cpu
def test_the_addresses_of_several_weights_stay_valid_together():
    side = 160  # Buffers of this size are reused, so a stale address would show another weight.

    def at(address):
        return torch.frombuffer((ctypes.c_float * side**2).from_address(address), dtype=torch.float32).view(side, side)

    def forward(self, x):
        addresses = [layer.weight.data_ptr() for layer in self.layers]
        return sum(x @ at(address) for address in addresses)

    def check():
        recipe = Recipe(lambda: Net(forward, layers=nn.ModuleList(nn.Linear(side, side, False) for _ in range(5))))
        engine, x = recipe.engine("3 tight"), noise(2, side)
        with torch.no_grad():
            for _ in range(3):
                assert_same(engine(x), recipe.model()(x), atol=1e-5)

    run_ranks(check)


# Code that meets a placeholder without asking its class.


def unasked(function):
    """As C++ calls torch's operators."""

    def call(*args):
        with torch._C.DisableTorchFunction():
            return function(*args)

    return call


UNASKED_READS = {
    **READS,
    "as_tensor": functools.partial(torch.as_tensor, dtype=torch.float64),
    "Tensor": torch.Tensor,
    "Variable": torch.autograd.Variable,
    "a sum": unasked(lambda param: param + 0),
    "a transposed view": unasked(lambda param: param.t().contiguous().t()),
    "a subclass": lambda param: torch.Tensor._make_subclass(nn.Parameter, param),
    "reshaped": unasked(lambda param: param.flatten().flip(0).flip(0).unflatten(0, (WIDTH, WIDTH))),
    "halves": unasked(lambda param: torch.cat([param[:2], param[2:]])),
    "negated twice": unasked(lambda param: -torch._neg_view(param)),
    "rows": unasked(lambda param: torch.stack(param.unbind())),
    "a copy": unasked(lambda param: torch.empty(WIDTH, WIDTH, device=param.device).copy_(param)),
}


@needs_cpu
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_one_rank_can_hand_a_weight_to_any_function_between_passes(context):
    def check():
        warnings.simplefilter("ignore")
        recipe = Recipe()
        engine = recipe.train(recipe.engine("3 tight"), [0])
        expected = recipe.plain().train([0]).module[0].weight.detach()
        for name, read in UNASKED_READS.items() if dist.get_rank() == 0 else ():
            with labelled(name), context():
                assert_same(read(engine.module[0].weight).detach().float() + 0, expected, atol=1e-6)
        recipe.compare(recipe.train(engine, [1, 2]))

    run_ranks(check)


def by_address(tensor):
    with torch._C.DisableTorchFunction():
        memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
        return torch.frombuffer(memory, dtype=torch.float32).view(tensor.shape).clone()


class ByAddress(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, one, other):
        ctx.save_for_backward(x, one, other)
        return x @ (by_address(one) + by_address(other))

    @staticmethod
    def backward(ctx, grad):
        x, one, other = ctx.saved_tensors
        return grad @ (by_address(one) + by_address(other)).t(), x.t() @ grad, x.t() @ grad


@needs_cpu
@each_mode(STAGE_3)
def test_kernels_get_the_weights_of_other_blocks_even_after_compiling(mode):
    forwards = {
        "operators": unasked(lambda x, one, other: F.linear(x, one) @ other[:, :WIDTH].double().float()),
        "as_tensor": lambda x, one, other: (x.double() @ torch.as_tensor(one, dtype=torch.float64)).float() @ other,
        "addresses": lambda *args: ByAddress.apply(*args),
    }
    if torch.__version__ < "2.14":
        forwards["taken before the engine was made"] = ByAddress.apply

    def check():
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        for name, call in forwards.items():

            def forward(self, x, call=call):
                return self.c(call(self.c(x), self.a.weight, self.b.weight))

            with labelled(name):
                Recipe(lambda forward=forward: Net(forward, a=linear(), b=linear(), c=linear())).check(mode)

    run_ranks(check)


def test_a_kernel_cannot_write_to_a_placeholder_or_have_its_address():
    def check():
        recipe = Recipe()
        engine = recipe.engine("3")
        weight = engine.module[0].weight
        with pytest.raises(RuntimeError, match=r"0.weight .* cannot be written by a kernel"), torch.no_grad():
            unasked(torch.Tensor.mul_)(weight, 2)
        with pytest.raises(RuntimeError, match=r"0.weight .* cannot be read by its strides"):
            unasked(lambda weight: weight.as_strided(weight.shape, weight.stride()))(weight)
        with pytest.raises(RuntimeError, match="address of 0.weight|Cannot access data pointer"):
            by_address(weight)
        recipe.compare(recipe.train(engine))

    run_ranks(check)


def test_a_tensor_that_is_truly_negated_works_as_ever():
    def outcomes():
        number = torch.tensor([[1 + 2j, 3 - 4j]], requires_grad=True)
        negated = number.conj().imag
        assert negated.is_neg()
        (negated.t() @ negated.clone()).sum().backward()
        with torch.no_grad():
            target = torch.zeros(2, dtype=torch.cfloat).conj().imag.copy_(negated[0]).neg_()
            filled = torch.zeros(2, dtype=torch.cfloat).conj().imag.copy_(2.0).clone()
        return (
            negated.detach().resolve_neg(),
            nn.Parameter(negated).reshape(2).tolist(),
            number.grad,
            target.clone(),
            filled,
        )

    def check():
        expected = outcomes()
        Recipe().engine("3")
        assert_same(outcomes(), expected)

    run_ranks(check)


class Recomputed(torch.autograd.Function):
    """It keeps the parameters that it is given on its context, as the checkpointing of diffusion models does."""

    @staticmethod
    def forward(ctx, layer, x, *params):
        ctx.kept = layer, x, params
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        layer, x, params = ctx.kept
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return None, *torch.autograd.grad(layer(x), (x, *params), grad)


def test_a_function_that_keeps_its_parameters_keeps_no_values():
    def forward(self, x):
        for layer in self.layers:
            x = Recomputed.apply(layer, x, *layer.parameters())
        return x

    def check():
        Recipe(lambda: Net(forward, layers=nn.ModuleList(linear() for _ in range(3)))).check("3 tight")
        wide = Recipe(lambda: Net(forward, layers=nn.ModuleList(nn.Linear(256, 256) for _ in range(12))))
        engine = wide.engine("3 tight")
        before = live_bytes()
        output = engine(noise(1, 256))
        assert output.requires_grad and live_bytes() - before < 3 * 4 * 256**2

    run_ranks(check)
