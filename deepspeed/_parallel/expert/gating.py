"""Which experts get which tokens. A *route* is one of a token's k choices; route r is choice r // T of token r % T."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import Group
from deepspeed._paths import pickled_as

_JITTER = 0.01


class Routing(NamedTuple):
    """The routes of one rank's tokens."""

    routes: Tensor  # The routes that are kept, sorted by expert.
    weights: Tensor  # The weight of each kept route.
    kept: Tensor  # The number of kept routes for each expert.
    wanted: Tensor  # The number of routes for each expert before any was dropped.
    aux_loss: Tensor
    k: int

    @classmethod
    def from_masks(cls, aux_loss: Tensor, weights: Tensor, mask: Tensor, wanted: Tensor) -> "Routing":
        """From upstream's form, whose weights and mask are (tokens, experts, capacity). Choice e is then expert e."""
        chosen = mask.bool().any(-1).t()
        routes = chosen.flatten().nonzero().squeeze(1)
        return cls(routes, weights.sum(-1).t().flatten()[routes], chosen.sum(1), wanted, aux_loss, len(chosen))


def _with_gumbel_noise(logits: Tensor) -> Tensor:
    """With this noise added, the argmax of a row is a sample from the row's softmax."""
    return logits - torch.empty_like(logits).exponential_().clamp_(min=torch.finfo(logits.dtype).tiny).log_()


def _count(experts: Tensor, bins: int) -> Tensor:
    """Count the routes to each expert. Unlike bincount, this does not wait for the device."""
    return experts.new_zeros(bins).scatter_add_(0, experts, torch.ones_like(experts))


@dataclasses.dataclass(frozen=True)
class _Rule:
    """How logits become routes."""

    k: int
    capacity_factor: float
    min_capacity: int
    drop_tokens: bool
    # Which routes a full expert keeps: the earliest "choices", earliest "tokens", highest "scores" or "random" ones.
    keeps: str
    samples_all: bool = False
    samples_second: bool = False
    # The forms of GShard and Switch: one choice keeps its score as its weight, and of two only the first is a load.
    is_classic: bool = True

    def capacity(self, length: int, experts: int) -> int:
        return max(math.ceil(round(length * self.k * self.capacity_factor / experts, 6)), self.min_capacity)

    def route(self, logits: Tensor, used_token: Tensor | None = None) -> Routing:
        length, experts = logits.shape
        with torch.autocast(logits.device.type, enabled=False):
            scores = logits.softmax(1)
        choices = self._choose(logits.detach())
        weights = scores.t().gather(0, choices)
        if used_token is not None:
            if used_token.numel() != length:
                raise ValueError(f"used_token has {used_token.numel()} entries for {length} tokens")
            # An unused token is routed to the number after the last expert, which stands for none.
            choices = choices.masked_fill(used_token.reshape(-1) == 0, experts)
        wanted = _count(choices.flatten(), experts + 1)[:experts]
        routes, kept = self._admit(choices.flatten(), weights.detach().flatten(), wanted, length)
        if self.k > 1 or not self.is_classic:  # A token's weights add up to one, over the routes that are kept.
            weights = weights * weights.new_zeros(weights.numel()).index_fill_(0, routes, 1).view_as(weights)
            weights = weights / weights.sum(0).clamp(min=torch.finfo(weights.dtype).eps)
        load = _count(choices[0], experts + 1)[:experts] if self.k == 2 and self.is_classic else wanted / self.k
        aux_loss = (scores.sum(0) * load).sum() * (experts / max(length, 1) ** 2)
        return Routing(routes, weights.flatten()[routes], kept, wanted, aux_loss, self.k)

    def _choose(self, logits: Tensor) -> Tensor:
        """The experts of each token, best first, as k rows."""
        ranked = _with_gumbel_noise(logits) if self.samples_all else logits
        if self.k > 2:
            return ranked.topk(self.k).indices.t()
        first = ranked.argmax(1)
        if self.k == 1:
            return first[None]
        ranked = _with_gumbel_noise(logits) if self.samples_second else ranked
        return torch.stack([first, ranked.scatter(1, first[:, None], -math.inf).argmax(1)])

    def _admit(self, choices: Tensor, scores: Tensor, wanted: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The routes that fit their experts' capacity, sorted by expert, and how many each expert keeps."""
        kept = wanted.clamp(max=self.capacity(length, len(wanted))) if self.drop_tokens else wanted
        # An expert takes routes in the order of this queue. By default that is first choices, then second ones.
        queue = torch.arange(len(choices), device=choices.device)
        places = queue
        if self.drop_tokens and self.keeps == "scores":
            queue = scores.argsort(descending=True, stable=True)
        elif self.drop_tokens and self.keeps == "random":
            queue = torch.randperm(length, device=choices.device)
        elif self.drop_tokens and self.keeps == "tokens":
            queue = queue.view(self.k, length).t().flatten()
        experts, order = choices[queue].sort(stable=True)
        ends = F.pad(wanted.cumsum(0) - wanted + kept, (0, 1))
        return queue[order][places < ends[experts]], kept

    def padded(self, logits: Tensor, used_token: Tensor | None, group: Group | None, sparse: bool) -> tuple[Any, ...]:
        """The routes in upstream's forms, in which every expert has room for the same number of tokens."""
        length, count = logits.shape
        routing = self.route(logits, used_token)
        capacity = self.capacity(length, count)
        if not self.drop_tokens:
            most = routing.kept.max()
            if group is not None:
                comm.all_reduce(most, dist.ReduceOp.MAX, group)
            capacity = int(most)
        experts = torch.repeat_interleave(routing.kept)
        tokens = routing.routes % max(length, 1)
        # Within an expert, routes lie in the order of their tokens. GShard puts the first choices first.
        within = routing.routes if self.k == 2 and self.is_classic else tokens
        order = (experts * self.k * length + within).argsort()
        places = order.argsort() - (routing.kept.cumsum(0) - routing.kept)[experts]
        if not sparse:
            weights = routing.weights.new_zeros(length, count, capacity)
            weights = weights.index_put((tokens, experts, places), routing.weights)
            return routing.aux_loss, weights, weights.bool(), routing.wanted

        def by_route(values: Tensor, dropped: int) -> Tensor:
            return (
                values.new_full((self.k * length,), dropped).index_put((routing.routes,), values).view(self.k, length)
            )

        rows = by_route(experts.int(), -1), by_route(places.int(), 0), by_route(routing.weights, 0)
        return routing.aux_loss, torch.tensor(capacity), count, *rows, routing.wanted


def top1gating(
    logits: Tensor,
    capacity_factor: float,
    min_capacity: int,
    used_token: Tensor | None = None,
    noisy_gate_policy: str | None = None,
    drop_tokens: bool = True,
    use_rts: bool = True,
    ep_group: Group | None = None,
    sparse_routes: bool = False,
    use_tutel: bool = False,
) -> tuple[Any, ...]:
    """Route each token to one expert, for a program with a router of its own.

    Returns the auxiliary loss, the weights and the mask, which are both (tokens, experts, capacity), and the number of
    tokens that chose each expert. With `sparse_routes`, the second and third give way to the capacity, the number of
    experts, and each route's expert (-1 if dropped), place and weight, as (k, tokens).

    Args:
        logits: The gate's scores before the softmax, as (tokens, experts).
        capacity_factor: An expert takes at most this multiple of its even share of a rank's routes.
        min_capacity: The least capacity of an expert, in tokens.
        used_token: One flag for each token. Those marked 0 go to no expert.
        noisy_gate_policy: "RSample" samples the expert by the scores.
        drop_tokens: If false, the capacity is the largest load on any rank of `ep_group`, so that no token is dropped.
        use_rts: With one expert a token, a full expert keeps a random choice of tokens, and not the first.
        ep_group: The ranks among which the experts are divided.
        sparse_routes: Return a list of routes in place of the padded weights and mask.
        use_tutel: The same as `sparse_routes`.
    """
    keeps = "random" if use_rts else "choices"
    rule = _Rule(1, capacity_factor, min_capacity, drop_tokens, keeps, samples_all=noisy_gate_policy == "RSample")
    return rule.padded(logits, used_token, ep_group, sparse_routes or use_tutel)


def top2gating(
    logits: Tensor,
    capacity_factor: float,
    min_capacity: int,
    drop_tokens: bool = True,
    ep_group: Group | None = None,
    top2_2nd_expert_sampling: bool = True,
    sparse_routes: bool = False,
) -> tuple[Any, ...]:
    """`top1gating`, for two experts a token.

    Args:
        logits: The gate's scores before the softmax, as (tokens, experts).
        capacity_factor: An expert takes at most this multiple of its even share of a rank's routes.
        min_capacity: The least capacity of an expert, in tokens.
        drop_tokens: If false, the capacity is the largest load on any rank of `ep_group`, so that no token is dropped.
        ep_group: The ranks among which the experts are divided.
        top2_2nd_expert_sampling: With two experts a token, sample the second by its score.
        sparse_routes: Return a list of routes in place of the padded weights and mask.
    """
    rule = _Rule(2, capacity_factor, min_capacity, drop_tokens, "choices", samples_second=top2_2nd_expert_sampling)
    return rule.padded(logits, None, ep_group, sparse_routes)


def topkgating(
    logits: Tensor,
    k: int,
    capacity_factor: float,
    min_capacity: int,
    drop_tokens: bool = True,
    ep_group: Group | None = None,
    drop_policy: str = "probs",
    sparse_routes: bool = False,
) -> tuple[Any, ...]:
    """`top1gating`, for `k` experts a token.

    Args:
        logits: The gate's scores before the softmax, as (tokens, experts).
        k: How many experts each token goes to.
        capacity_factor: An expert takes at most this multiple of its even share of a rank's routes.
        min_capacity: The least capacity of an expert, in tokens.
        drop_tokens: If false, the capacity is the largest load on any rank of `ep_group`, so that no token is dropped.
        ep_group: The ranks among which the experts are divided.
        drop_policy: A full expert keeps the tokens with the highest "probs", or the earliest by "position".
        sparse_routes: Return a list of routes in place of the padded weights and mask.
    """
    if drop_policy not in ("probs", "position"):
        raise ValueError(f'drop_policy is {drop_policy!r}, but must be "probs" or "position"')
    keeps = "scores" if drop_policy == "probs" else "tokens"
    rule = _Rule(k, capacity_factor, min_capacity, drop_tokens, keeps, is_classic=False)
    return rule.padded(logits, None, ep_group, sparse_routes)


@pickled_as("deepspeed.moe.sharded_moe")
class TopKGate(nn.Module):
    """Chooses `k` experts for each token. It computes in fp32, since rounding would tie scores that differ.

    Args:
        model_dim: The number of features of a token.
        num_experts: The number of experts on all ranks together.
        k: How many experts each token goes to.
        capacity_factor: An expert takes at most this multiple of its even share of a rank's routes.
        eval_capacity_factor: The same, in evaluation.
        min_capacity: The least capacity of an expert, in tokens.
        noisy_gate_policy: In training, "Jitter" scales the input by up to 1%, and "RSample" samples the experts.
        drop_tokens: If false, the capacity is the largest load on any rank of `ep_group`, so that no token is dropped.
        use_rts: With one expert a token, a full expert keeps a random choice of tokens, and not the first.
        ep_group: The ranks among which the experts are divided.
        top2_2nd_expert_sampling: With two experts a token, sample the second by its score.
    """

    ep_group: Group | None = None

    def __init__(
        self,
        model_dim: int,
        num_experts: int,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 8,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        ep_group: Group | None = None,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if not 1 <= k <= num_experts:
            raise ValueError(f"k is {k}, but must be from 1 to num_experts ({num_experts})")
        if noisy_gate_policy not in (None, "None", "Jitter", "RSample"):
            raise ValueError(f'noisy_gate_policy is {noisy_gate_policy!r}, but must be "Jitter", "RSample" or None')
        self.k = k
        self.ep_group = ep_group
        self.num_experts = num_experts
        self.noisy_gate_policy = noisy_gate_policy
        self.capacity_factor = capacity_factor
        self.eval_capacity_factor = eval_capacity_factor
        self.min_capacity = min_capacity
        self.drop_tokens = drop_tokens
        self.use_rts = use_rts
        self.top2_2nd_expert_sampling = top2_2nd_expert_sampling
        for name in ("capacity_factor", "eval_capacity_factor", "min_capacity"):
            if not 0 <= vars(self)[name] < math.inf:
                raise ValueError(f"{name} is {vars(self)[name]}; give 0 or more, or set drop_tokens=False")
        self.wg = nn.Linear(model_dim, num_experts, bias=False)

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be copied."""
        return {**super().__getstate__(), "ep_group": None}

    def _set_ep_group(self, ep_group: Group) -> None:
        self.ep_group = ep_group

    def forward(
        self,
        tokens: Tensor,
        used_token: Tensor | None = None,
        sparse_routes: bool = False,
        use_tutel: bool = False,
        *,
        unpadded: bool = False,
    ) -> Any:
        """Route the tokens, and return what `top1gating` does.

        Args:
            tokens: A matrix with a row for each.
            used_token: One flag for each token. Those marked 0 go to no expert.
            sparse_routes: Return a list of routes in place of the padded weights and mask.
            use_tutel: The same as `sparse_routes`.
            unpadded: Return a `Routing`, whose size is linear in the tokens.
        """
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
            if self.training and self.noisy_gate_policy == "Jitter":
                tokens = tokens * torch.empty_like(tokens).uniform_(1 - _JITTER, 1 + _JITTER)
            logits = F.linear(tokens, self.wg.weight.to(tokens.dtype))
        keeps = "scores" if self.k > 2 else "choices"
        rule = _Rule(
            self.k,
            self.capacity_factor if self.training else self.eval_capacity_factor,
            self.min_capacity,
            self.drop_tokens,
            "random" if self.k == 1 and self.use_rts else keeps,
            samples_all=self.training and self.noisy_gate_policy == "RSample",
            samples_second=self.top2_2nd_expert_sampling,
        )
        if unpadded:
            return rule.route(logits, used_token)
        return rule.padded(logits, used_token, self.ep_group, sparse_routes or use_tutel)
