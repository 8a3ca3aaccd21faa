"""Takes tokens to their experts and back. Only routed tokens travel, so memory is linear in their number."""

import torch
from torch import Tensor, nn

from deepspeed import comm
from deepspeed.comm.experts import fences
from deepspeed.comm.grid import Group
from deepspeed.comm.splits import all_to_all

from .experts import Experts
from .gating import TopKGate


class MOELayer(nn.Module):
    def __init__(self, gate: TopKGate, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = gate, experts

    def forward(self, hidden: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        tokens = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
        routing, length, k = self.gate(tokens, used_token), len(tokens), self.gate.k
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

    def _through_ranks(self, rows: Tensor, counts: Tensor, group: Group) -> Tensor:
        ranks, local = group.size(), self.experts.num_local_experts
        comm.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
        leaving, table = torch.stack([counts, arriving]).view(2, ranks, local).tolist()  # By rank, then by expert.
        sent, received = list(map(sum, leaving)), list(map(sum, table))
        rows = all_to_all(rows, sent, received, group)
        if local == 1:
            [rows] = self.experts([rows])
        else:
            pieces = rows.split([count for of_rank in table for count in of_rank])
            outputs = self.experts([torch.cat(pieces[expert::local]) for expert in range(local)])
            by_expert = [each.split(sizes) for each, sizes in zip(outputs, zip(*table, strict=True), strict=True)]
            rows = torch.cat([piece for of_rank in zip(*by_expert, strict=True) for piece in of_rank])
        rows = all_to_all(rows, received, sent, group)
        if rows.requires_grad:
            rows.register_hook(self._fence)
        return rows

    def _fence(self, _: Tensor) -> None:
        if (method := fences.get(self.experts.deepspeed_experts)) and (fence := method()):
            fence()
