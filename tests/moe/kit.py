"""A mixture of experts written token by token, with the names of the real one, and recipes that compare the two."""

import math
import re

import torch
from oracle import WIDTH, Net, Recipe, assert_same, linear, whole_weights
from torch import nn

import deepspeed
from deepspeed.moe.layer import MoE

EXPERTS = 4
NO_CHANCE = {"use_rts": False, "top2_2nd_expert_sampling": False}


def expert():
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


class PlainMoE(nn.Module):
    def __init__(self, k=1, capacity_factor=1.0, min_capacity=4, drop_tokens=True, use_residual=False, make=expert):
        super().__init__()
        self.k, self.capacity = k, lambda tokens: max(math.ceil(tokens * k * capacity_factor / EXPERTS), min_capacity)
        self.drops, self.residual = drop_tokens, use_residual
        experts = Net(None, deepspeed_experts=nn.ModuleList(make() for _ in range(EXPERTS)))
        self.deepspeed_moe = Net(None, gate=Net(None, wg=nn.Linear(WIDTH, EXPERTS, bias=False)), experts=experts)
        if use_residual:
            self.mlp, self.coefficient = make(), nn.Linear(WIDTH, 2)

    def forward(self, x, used=None):
        experts, tokens = self.deepspeed_moe.experts.deepspeed_experts, range(len(x))
        scores = (x.float() @ self.deepspeed_moe.gate.wg.weight.float().T).softmax(1)
        best = scores.argsort(descending=True).tolist()
        routes = [(t, best[t][choice]) for choice in range(self.k) for t in tokens if used is None or used[t]]
        counts = torch.tensor([sum(e == each for _, e in routes) for each in range(EXPERTS)])
        counted = [(t, e) for t, e in routes if self.k != 2 or e == best[t][0]]
        aux = sum((scores[:, e].mean() for _, e in counted), scores.sum() * 0) * EXPERTS / max(len(x), 1)
        queue = sorted(routes, key=lambda route: -scores[route].item()) if self.k > 2 else routes
        room = self.capacity(len(x)) if self.drops else None
        kept = [route for each in range(EXPERTS) for route in [r for r in queue if r[1] == each][:room]]
        output = sum(each(x[:0]).sum() for each in experts) + torch.zeros_like(x)  # An idle expert's gradient is zero.
        for t, e in kept:
            weight = scores[t, e] / (sum(scores[r] for r in kept if r[0] == t) if self.k > 1 else 1)
            output = output.index_add(
                0, torch.tensor([t], device=x.device), weight.to(x.dtype) * experts[e](x[t, None])
            )
        if self.residual:
            mix = self.coefficient(x).softmax(-1)
            output = output * mix[:, :1] + self.mlp(x) * mix[:, 1:]
        return output, aux / (self.k if self.k > 2 else 1), counts


def real_moe(ep_size, make=expert, **options):
    return MoE(WIDTH, make(), EXPERTS, ep_size, **NO_CHANCE, **options)


def _two_layers(net, x):
    x, first, _ = net.a(net.inner(x))
    y, second, _ = net.b(x)
    return (net.outer(x + y).float() - 0.5).square().sum() / (4 * WIDTH), first + second


def model_of(a, b):
    return Net(_two_layers, inner=linear(), a=a, b=b, outer=linear())


def one_pass(net, backward, turn):
    loss, aux = net(turn.x)
    backward(loss + 0.1 * aux)


def own_share(state, module):
    """The entries of a whole model's state that a rank has, under the names that it has for them."""
    firsts = {name: each.first for name, each in module.named_modules() if name.endswith("deepspeed_experts")}

    def whole_name(key):
        return re.sub(r"(.*deepspeed_experts)\.(\d+)", lambda m: f"{m[1]}.{int(m[2]) + firsts[m[1]]}", key)

    return {key: state[whole_name(key)] for key in module.state_dict()}


def recipe_for(**options):
    return Recipe(build=lambda: model_of(PlainMoE(**options), PlainMoE(**options)), micro=one_pass, clip=0.3)


def engine_for(recipe, mode, ep_sizes, options=(), arguments=(), **config):
    """It starts from the weights of the recipe's plain model."""
    recipe, start = recipe.but(config={**recipe.config, **config}), recipe.model().state_dict()
    with deepspeed.zero.Init(enabled=recipe.under_init and mode.startswith("3")):
        module = model_of(*(real_moe(size, **dict(options)) for size in ep_sizes))
    engine = recipe.engine(mode, module, **dict(arguments))
    module.load_state_dict(own_share(start, module))
    return engine


def compare(engine, plain, tolerance=2e-5):
    expected = plain.module.state_dict()
    assert any((expected[name] - old).abs().max() > 10 * tolerance for name, old in plain.start.items())
    found, mine = whole_weights(engine), own_share(expected, engine.module)
    assert_same(found, {name: mine[name] for name in found}, atol=tolerance)
    assert_same(engine.get_global_grad_norm(), plain.norms[-1], rtol=10 * tolerance)
