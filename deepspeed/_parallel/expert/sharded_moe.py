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
    """`l_aux` and `exp_counts` are the last forward's."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy cannot have a part of this one's graph."""
        return {**super().__getstate__(), "l_aux": None}

    def __init__(self, gate: TopKGate, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = gate, experts

    def forward(self, hidden: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        tokens = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
        routing, length, k = self.gate(tokens, used_token), len(tokens), self.gate.k
        self.l_aux, self.exp_counts = routing.aux_loss, routing.wanted
        rows = tokens.index_select(0, routing.routes % max(length, 1))
        if groups := self.experts.deepspeed_experts.groups:
            rows = self._through_ranks(rows, routing.kept, groups.parallel)
        else:
            rows = torch.cat(self.experts(rows.split(routing.kept.tolist())))
        rows = rows * routing.weights.to(rows.dtype)[:, None]
        # Each route has a row of its own. Adding into shared rows would round differently from run to run on a GPU.
        output = rows.new_zeros(k * length, rows.shape[-1]).index_copy_(0, routing.routes, rows)
        output = output.view(k, *hidden.shape[:-1], rows.shape[-1])
        return output.sum(0, dtype=output.dtype) if k > 1 else output.squeeze(0), routing.aux_loss, routing.wanted

    @without_dynamo
    def _through_ranks(self, rows: Tensor, counts: Tensor, group: Group) -> Tensor:
        ranks, local = group.size(), self.experts.num_local_experts
        # A row for each rank: its experts' counts, and whether gradients must come back.
        notes = F.pad(counts.view(ranks, local), (0, 1), value=rows.requires_grad)
        comm.all_to_all_single(answers := torch.empty_like(notes), notes, group=group)
        leaving, table = torch.stack([notes, answers]).tolist()
        if any([of_rank.pop() for of_rank in table]) and not rows.requires_grad:
            rows.requires_grad_()
        sent, received = [sum(of_rank[:-1]) for of_rank in leaving], list(map(sum, table))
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
