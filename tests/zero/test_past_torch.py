"""Code that reads or writes a weight without asking its class or moving its version: kernels, scripts, collectives."""

import ctypes
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from offload import delayed
from offload.kit import needs_cpu
from oracle import WIDTH, Net, Recipe, assert_same, config_for, linear, noise, sgd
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
