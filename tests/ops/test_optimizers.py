"""The optimizers against torch's own, used as any torch optimizer is."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion


class PlainLion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), weight_decay=0):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                momentum = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
                direction = torch.lerp(param.grad, momentum, group["betas"][0]).sign()
                param -= group["lr"] * (direction + group["weight_decay"] * param)
                momentum.lerp_(param.grad, 1 - group["betas"][1])


PAIRS = {
    "cpu adamw": (DeepSpeedCPUAdam, torch.optim.AdamW),
    "cpu adam": (partial(DeepSpeedCPUAdam, adamw_mode=False), torch.optim.Adam),
    "fused adamw": (
        partial(FusedAdam, betas=(0.3, 0.8), eps=0.1),
        partial(torch.optim.AdamW, betas=(0.3, 0.8), eps=0.1),
    ),
    "fused adam": (partial(FusedAdam, adam_w_mode=False), torch.optim.Adam),
    "adagrad": (DeepSpeedCPUAdagrad, torch.optim.Adagrad),
    "cpu lion": (DeepSpeedCPULion, PlainLion),
    "fused lion": (partial(FusedLion, betas=(0.5, 0.7)), partial(PlainLion, betas=(0.5, 0.7))),
}
CLASSES = [DeepSpeedCPUAdam, FusedAdam, DeepSpeedCPUAdagrad, DeepSpeedCPULion, FusedLion]


def make_params():
    """Ordinary parameters beside each kind that the kernel cannot take."""
    tensors = [torch.randn(shape) for shape in [(33, 7), (), (0,), (1,), (64,), (1000,)]]
    tensors += [torch.randn(5, 9).t(), torch.randn(20, dtype=torch.float64)]
    tensors += [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    return [torch.nn.Parameter(tensor) for tensor in tensors]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train_alike(ours, theirs, steps=5):
    for step in range(steps):
        for index, (left, right) in enumerate(zip(params_of(ours), params_of(theirs), strict=True)):
            left.grad = None if (index + step) % 4 == 0 else torch.randn_like(left)
            right.grad = copy.deepcopy(left.grad)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
    for left, right in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(left, right, rtol=1e-5, atol=1e-6)
        for key, value in theirs.state[right].items():
            if key == "step":
                assert ours.state[left][key] == value
            else:
                assert_close(ours.state[left][key], value, rtol=1e-5, atol=1e-6)


def compare(name):
    def groups(params):
        return [{"params": params[::2]}, {"params": params[1::2], "lr": 0.03, "weight_decay": 0.0}]

    params = make_params()
    copies = copy.deepcopy(params)
    ours, theirs = PAIRS[name]
    train_alike(ours(groups(params), lr=0.1, weight_decay=0.2), theirs(groups(copies), lr=0.1, weight_decay=0.2))


@pytest.mark.parametrize("name", PAIRS)
def test_equals_torch(name, path):
    compare(name)


@pytest.mark.parametrize("path", ["fallback"], indirect=True, ids=["path=fallback"])
@pytest.mark.parametrize("name", ["fused adamw", "fused adam"])
def test_the_fused_operation_used_on_cuda_equals_torch(name, path, monkeypatch):
    monkeypatch.setattr(FusedAdam, "_update", FusedAdam._fused_update)
    compare(name)


def test_without_bias_correction(path):
    param = torch.ones(3)
    param.grad = torch.full((3,), 2.0)
    FusedAdam([param], lr=0.1, betas=(0.5, 0.75), eps=1.0, bias_correction=False).step()
    assert_close(param, torch.full((3,), 1 - 0.1 * 1.0 / (1.0 + 1.0)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (DeepSpeedCPUAdam, partial(torch.optim.AdamW, betas=(0.6, 0.7), maximize=True)),
        pytest.param(
            partial(DeepSpeedCPUAdam, adamw_mode=False),
            partial(torch.optim.Adam, decoupled_weight_decay=True),
            marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch's Adam lacks the option"),
        ),
        (DeepSpeedCPUAdagrad, partial(torch.optim.Adagrad, lr_decay=0.5, initial_accumulator_value=2.0)),
    ],
)
def test_takes_over_the_groups_of_a_torch_optimizer(ours, theirs, path):
    params = make_params()
    reference = theirs(copy.deepcopy(params), lr=0.1, weight_decay=0.3)
    old = theirs([{"params": params, "name": "all"}], lr=0.1, weight_decay=0.3)
    new = ours(old.param_groups)
    assert new.param_groups[0] is old.param_groups[0] and new.param_groups[0]["name"] == "all"
    train_alike(new, reference)


@pytest.mark.parametrize("name", ["cpu adamw", "adagrad"])
def test_resumes_from_torchs_state_dict(name):
    params = make_params()
    ours, theirs = PAIRS[name][0](params), PAIRS[name][1](copy.deepcopy(params), weight_decay=0.1)
    for param in params_of(theirs):
        param.grad = torch.randn_like(param)
    theirs.step()
    for left, right in zip(params, params_of(theirs), strict=True):
        left.data.copy_(right)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train_alike(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_keep_fp32_state_through_a_load(dtype, path):
    param = torch.randn(100).to(dtype)
    param.grad = torch.randn_like(param)
    wide = param.float()
    wide.grad = param.grad.float()
    ours, theirs = DeepSpeedCPUAdam([param], lr=0.1), torch.optim.Adam([wide], lr=0.1)
    ours.step(), theirs.step()
    assert_close(param, wide.to(dtype))
    resumed = DeepSpeedCPUAdam([param])
    resumed.load_state_dict(ours.state_dict())
    # torch's fused CUDA step rounds beta2 before it takes 1 - beta2. State that went through 16 bits is far worse.
    assert_close(resumed.state[param]["exp_avg_sq"], theirs.state[wide]["exp_avg_sq"], rtol=3e-5, atol=0)
    narrow = DeepSpeedCPUAdam([param], fp32_optimizer_states=False)
    narrow.step()
    assert narrow.state[param]["exp_avg"].dtype == dtype


def test_a_copy_keeps_its_options():
    ours = DeepSpeedCPUAdam(make_params(), lr=0.1, weight_decay=0.5, adamw_mode=False)
    train_alike(copy.deepcopy(ours), torch.optim.Adam(params_of(ours), lr=0.1, weight_decay=0.5))


def test_parameters_and_state_may_be_replaced_between_steps(path):
    params = make_params()
    ours, theirs = FusedAdam(params, lr=0.1), torch.optim.Adam(copy.deepcopy(params), lr=0.1)
    train_alike(ours, theirs, steps=2)
    ours.param_groups[0]["params"] = replacements = copy.deepcopy(params)
    for old, new in zip(params, replacements, strict=True):
        state = ours.state[new] = ours.state.pop(old)
        state["exp_avg"].data = state["exp_avg"].clone()
        state["exp_avg_sq"] = state["exp_avg_sq"].clone()
    train_alike(ours, theirs)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(path):
    embedding = torch.nn.Embedding(10, 3, sparse=True)
    reference = copy.deepcopy(embedding)
    for module, optimizer in [(embedding, DeepSpeedCPUAdagrad), (reference, torch.optim.Adagrad)]:
        module(torch.tensor([1, 4, 1])).square().sum().backward()
        optimizer(module.parameters()).step()
    assert_close(embedding.weight, reference.weight)
    with pytest.raises(TypeError, match="sparse"):
        FusedAdam(embedding.parameters()).step()


def test_closure_and_zero_grad():
    param = torch.nn.Parameter(torch.ones(2))
    optimizer = FusedLion([param], lr=0.25, set_grad_none=False)
    assert optimizer.step(lambda: param.sum().backward() or "loss") == "loss"
    assert param.tolist() == [0.75, 0.75]
    optimizer.zero_grad()
    assert param.grad.tolist() == [0, 0]
    optimizer.zero_grad(set_to_none=True)
    assert param.grad is None


def test_autograd_notices_a_step_between_forward_and_backward(path):
    param = torch.nn.Parameter(torch.ones(2))
    loss = param.square().sum()
    FusedAdam([param]).step(grads={param: torch.ones(2)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("optimizer", CLASSES)
def test_construction_leaves_parameter_data_alone(optimizer):
    calls = []

    class Watched(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(getattr(function, "__self__", function).__name__)
            return super().__torch_function__(function, types, args, kwargs or {})

    assert not optimizer([Watched(torch.ones(2))]).state
    assert set(calls) <= {"is_leaf", "retains_grad", "__hash__"}


@pytest.mark.parametrize("option", ["amsgrad", "capturable", "differentiable"])
def test_missing_options_are_refused_by_name(option):
    with pytest.raises(ValueError, match=option):
        DeepSpeedCPUAdam([{"params": make_params(), option: True}])
    optimizer = FusedAdam(make_params())
    optimizer.param_groups[0][option] = True
    with pytest.raises(ValueError, match=option):
        optimizer.step()


@pytest.mark.parametrize(
    ("key", "value"),
    [("amsgrad", True), ("lr", -1), ("lr", "auto"), ("eps", float("nan")), ("betas", (0.9, 1.0)), ("betas", "auto")],
)
def test_bad_arguments_are_named(key, value):
    with pytest.raises(ValueError, match=key):
        FusedAdam(make_params(), **{key: value})
