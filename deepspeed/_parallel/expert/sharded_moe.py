"""Takes tokens to their experts and back. Only routed tokens travel, so memory is linear in their number."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed._comm import collectives as comm
from deepspeed._comm.experts import fences
from deepspeed._comm.grid import Group
from deepspeed._comm.splits import all_to_all
from deepspeed._paths import pickled_as
from deepspeed._utils.torch_internals import without_dynamo

from .experts import Experts
from .gating import TopKGate


@pickled_as("deepspeed.moe.sharded_moe")
class MOELayer(nn.Module):
    """A gate and its experts. `l_aux` and `exp_counts` hold the results of the last forward."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `l_aux`, since a tensor inside an autograd graph cannot be copied."""
        return {**super().__getstate__(), "l_aux": None}

    def __init__(self, gate: TopKGate, experts: Experts) -> None:
        super().__init__()
        self.gate = gate
        self.experts = experts

    def forward(self, hidden: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        tokens = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
        routing = self.gate(tokens, used_token)
        length = len(tokens)
        k = self.gate.k
        self.l_aux = routing.aux_loss
        self.exp_counts = routing.wanted
        rows = tokens.index_select(0, routing.routes % max(length, 1))
        if groups := self.experts.deepspeed_experts.groups:
            rows = self._through_ranks(rows, routing.kept, groups.parallel)
        else:
            rows = torch.cat(self.experts(rows.split(routing.kept.tolist())))
        rows = rows * routing.weights.to(rows.dtype)[:, None]
        # Each route has a row of its own. Adding into shared rows would round differently from run to run on a GPU.
        output = rows.new_zeros(k * length, rows.shape[-1]).index_copy_(0, routing.routes, rows)
        output = output.view(k, *hidden.shape[:-1], rows.shape[-1])
        output = output.sum(0, dtype=output.dtype) if k > 1 else output.squeeze(0)
        return output, routing.aux_loss, routing.wanted

    @without_dynamo
    def _through_ranks(self, rows: Tensor, counts: Tensor, group: Group) -> Tensor:
        """Send each row to the rank that holds its expert, run the experts there, and bring the outputs back."""
        local = self.experts.num_local_experts
        # Each rank is told how many rows its experts get from this one, and whether those rows need gradients.
        outgoing = F.pad(counts.view(group.size(), local), (0, 1), value=rows.requires_grad)
        incoming = torch.empty_like(outgoing)
        comm.all_to_all_single(incoming, outgoing, group=group)
        told, heard = torch.stack([outgoing, incoming]).tolist()
        # Backward exchanges gradients collectively, so if any rank needs them, all ranks must take part.
        if any(of_rank[-1] for of_rank in heard) and not rows.requires_grad:
            rows.requires_grad_()
        table = [of_rank[:-1] for of_rank in heard]  # The rows that arrive, by source rank and then by expert.
        sent = [sum(of_rank[:-1]) for of_rank in told]
        received = [sum(of_rank) for of_rank in table]
        rows = self._exchange(rows, sent, received, group)
        if local == 1:
            [rows] = self.experts([rows])
        else:
            pieces = rows.split([count for of_rank in table for count in of_rank])
            outputs = self.experts([torch.cat(pieces[expert::local]) for expert in range(local)])
            by_expert = [each.split(sizes) for each, sizes in zip(outputs, zip(*table, strict=True), strict=True)]
            rows = torch.cat([piece for of_rank in zip(*by_expert, strict=True) for piece in of_rank])
        return self._exchange(rows, received, sent, group)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
        rows = all_to_all(rows, sent, received, group)
        if rows.requires_grad:
            rows.register_hook(self._fence)
        return rows

    def _fence(self, _: Tensor) -> None:
        if (method := fences.get(self.experts.deepspeed_experts)) and (fence := method()):
            fence()
