"""Which experts get which tokens. A *route* is one of a token's k choices; route r is choice r // T of token r % T."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed._paths import pickled_as

_JITTER = 0.01


class Routing(NamedTuple):
    routes: Tensor  # The routes that are kept, sorted by expert.
    weights: Tensor  # The weight of each kept route.
    kept: Tensor  # The number of kept routes for each expert.
    wanted: Tensor  # The number of routes for each expert before any was dropped.
    aux_loss: Tensor


def _with_gumbel_noise(logits: Tensor) -> Tensor:
    """With this noise added, the argmax of a row is a sample from the row's softmax."""
    return logits - torch.empty_like(logits).exponential_().clamp_(min=torch.finfo(logits.dtype).tiny).log_()


def _count(experts: Tensor, bins: int) -> Tensor:
    """Count the routes to each expert. Unlike bincount, this does not wait for the device."""
    return experts.new_zeros(bins).scatter_add_(0, experts, torch.ones_like(experts))


@pickled_as("deepspeed.moe.sharded_moe")
class TopKGate(nn.Module):
    """Chooses `k` experts for each token. It computes in fp32, since rounding would tie scores that differ."""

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
        *,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if not 1 <= k <= num_experts:
            raise ValueError(f"k is {k}, but must be from 1 to num_experts ({num_experts})")
        if noisy_gate_policy not in (None, "None", "Jitter", "RSample"):
            raise ValueError(f'noisy_gate_policy is {noisy_gate_policy!r}, but must be "Jitter", "RSample" or None')
        self.k = k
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

    def forward(self, tokens: Tensor, used_token: Tensor | None = None) -> Routing:
        length = len(tokens)
        experts = self.num_experts
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
            if self.training and self.noisy_gate_policy == "Jitter":
                tokens = tokens * torch.empty_like(tokens).uniform_(1 - _JITTER, 1 + _JITTER)
            logits = F.linear(tokens, self.wg.weight.to(tokens.dtype))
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
        if self.k > 1:  # A token's weights add up to one, over the routes that are kept.
            weights = weights * weights.new_zeros(weights.numel()).index_fill_(0, routes, 1).view_as(weights)
            weights = weights / weights.sum(0).clamp(min=torch.finfo(weights.dtype).eps)
        # With two choices the load counts only the first, as in GShard's loss. Otherwise all choices count.
        load = wanted / self.k if self.k != 2 else _count(choices[0], experts + 1)[:experts]
        aux_loss = (scores.sum(0) * load).sum() * (experts / max(length, 1) ** 2)
        return Routing(routes, weights.flatten()[routes], kept, wanted, aux_loss)

    def _choose(self, logits: Tensor) -> Tensor:
        """The experts of each token, best first, as k rows."""
        ranked = _with_gumbel_noise(logits) if self.training and self.noisy_gate_policy == "RSample" else logits
        if self.k > 2:
            return ranked.topk(self.k).indices.t()
        first = ranked.argmax(1)
        if self.k == 1:
            return first[None]
        ranked = _with_gumbel_noise(logits) if self.top2_2nd_expert_sampling else ranked
        return torch.stack([first, ranked.scatter(1, first[:, None], -math.inf).argmax(1)])

    def _admit(self, choices: Tensor, scores: Tensor, wanted: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The routes that fit their experts' capacity, sorted by expert, and how many each expert keeps."""
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        capacity = max(math.ceil(round(length * self.k * factor / self.num_experts, 6)), self.min_capacity)
        kept = wanted.clamp(max=capacity) if self.drop_tokens else wanted
        # An expert takes routes in the order of this queue. By default that is first choices, then second ones.
        queue = torch.arange(len(choices), device=choices.device)
        places = queue
        if self.drop_tokens and self.k > 2:
            queue = scores.argsort(descending=True, stable=True)
        elif self.drop_tokens and self.k == 1 and self.use_rts:
            queue = torch.randperm(length, device=choices.device)
        experts, order = choices[queue].sort(stable=True)
        ends = F.pad(wanted.cumsum(0) - wanted + kept, (0, 1))
        return queue[order][places < ends[experts]], kept
