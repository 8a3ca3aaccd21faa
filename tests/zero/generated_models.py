"""Models made of the things that trouble ZeRO. Each layer maps (batch, WIDTH) to the same shape.

`route` is a random generator, seeded by rank and micro-batch, from which a layer decides what to run.
"""

import dataclasses
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

WIDTH = 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


def branch(route):
    """A seed, so that a recomputation takes the path that the forward took."""
    return route.getrandbits(32)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, 11), nn.LayerNorm(11), nn.Linear(11, WIDTH, bias=False))

    def forward(self, x, route):
        return self.net(x)


class Experts(nn.Module):
    """None, some or all of them, in any order, and any number of times."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(linear() for _ in range(3))

    def forward(self, x, route):
        for expert in route.choices(self.experts, k=route.randrange(4)):
            x = expert(x).tanh()
        return x


class Tower(Plain):
    def forward(self, x, route):
        return self.net(x) if route.random() < 0.4 else x


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.ignored = linear(), linear(), linear()

    def forward(self, x, route):
        self.ignored(x)
        return self.used(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.middle, self.head = nn.Embedding(WIDTH, WIDTH), linear(), linear()
        self.head.weight = self.table.weight

    def forward(self, x, route):
        ids = torch.tensor([route.randrange(WIDTH) for _ in x], device=x.device)
        return self.head(self.middle(x + self.table(ids)).tanh())


class ReadByParent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child, self.attention = linear(), nn.MultiheadAttention(WIDTH, 2)

    def forward(self, x, route):
        x = x @ self.child.weight.t() * self.child.bias
        return self.attention(x, x, x)[0] if route.random() < 0.7 else x


class Projector(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 3 for _ in range(2))

    def project(self, x):
        return F.linear(x, self.weights[0]) @ self.weights[1]


class ByMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.projector = Projector()

    def forward(self, x, route):
        return self.projector.project(x)


class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.zeros(0, WIDTH))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.double_bias = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t() / 3)

    def forward(self, x, route):
        x = torch.cat([x, self.empty])[:, self.order] * self.scalar
        return x @ self.transposed + self.double_bias.to(x.dtype)


@dataclasses.dataclass
class Box:
    content: object


class Boxer(nn.Linear):
    def forward(self, x):
        return Box({"out": super().forward(x), "bias": self.bias, "row": self.weight[1]})


class Boxed(nn.Module):
    """Its child returns an object, with a parameter and a view of one inside."""

    def __init__(self):
        super().__init__()
        self.boxer, self.after = Boxer(WIDTH, WIDTH), linear()

    def forward(self, x, route):
        found = self.boxer(x).content
        return self.after(found["out"]) * found["bias"] + x * found["row"]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.t(), x.t() @ grad


class CustomFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)

    def forward(self, x, route):
        return Product.apply(x, self.weight)


class InitialisedByParent(Plain):
    def __init__(self):
        super().__init__()
        nn.init.xavier_uniform_(self.net[0].weight)
        self.net[0].bias.data.fill_(0.25)


LAYERS = {
    kind.__name__: kind
    for kind in (
        *(Plain, Experts, Tower, Unused, Tied, ReadByParent),
        *(ByMethod, OddShapes, Boxed, CustomFunction, InitialisedByParent),
    )
}
WRAPPERS = ("none", "none", "reentrant", "non-reentrant", "saved-tensor hooks")


class Model(nn.Module):
    """`calls` lists (index of a layer, wrapper). A layer may be called many times, or never."""

    def __init__(self, layers, calls):
        super().__init__()
        self.first, self.calls = linear(), calls
        self.layers = nn.ModuleList(LAYERS[name]() for name in layers)
        self.added = nn.ModuleList()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 2) for _ in range(2))

    def forward(self, x, route):
        x = self.first(x)
        for index, wrapper in self.calls:

            def run(x, layer=self.layers[index], seed=branch(route)):  # noqa: B008
                return layer(x, random.Random(seed)).tanh() + x

            if wrapper == "none" or not torch.is_grad_enabled():
                x = run(x)
            elif wrapper == "saved-tensor hooks":  # As in activation offload, which leaves parameters alone.
                with saved_tensors_hooks(lambda t: t if isinstance(t, nn.Parameter) else t.detach(), lambda t: t):
                    x = run(x)
            else:
                x = checkpoint(run, x, use_reentrant=wrapper == "reentrant")
        for module in self.added:
            x = module(x)
        return (self.heads[route.random() < 0.2](x).float() - 1).square().mean()
