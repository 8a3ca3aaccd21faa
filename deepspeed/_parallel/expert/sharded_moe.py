"""Takes tokens to their experts and back. Only routed tokens travel, so memory is linear in their number."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._comm.experts import latest_groups
from deepspeed._comm.grid import Group
from deepspeed._comm.splits import all_to_all
from deepspeed._paths import pickled_as
from deepspeed._utils.torch_internals import without_dynamo

from .exchange import Exchange
from .experts import Experts
from .gating import Routing, TopKGate
from .gating import top1gating as top1gating
from .gating import top2gating as top2gating
from .gating import topkgating as topkgating


class _AllToAll:
    """Programs with a router of their own import this, and call only `apply`."""

    @staticmethod
    def apply(group: Group, rows: Tensor) -> Tensor:
        """Send each rank an equal run of the rows. Backward sends the gradients back."""
        counts = [len(rows) // group.size()] * group.size()
        return all_to_all(rows, counts, counts, group)


@pickled_as("deepspeed.moe.sharded_moe")
class MOELayer(nn.Module):
    """A gate and its experts. `l_aux` and `exp_counts` hold the results of the last forward.

    Args:
        gate: A `TopKGate`, or any module that takes the tokens and `used_token`, and returns what `top1gating` does.
        experts: This rank's experts.
        ep_group_name, use_tutel: Hints without effect. The group follows from `ep_size`.
        ep_size: The number of ranks among which the experts are divided, if `experts` has not been told. A layer that
            is given it, as upstream's always is, returns its output alone. Otherwise `l_aux` and `exp_counts` follow
            it.
        num_local_experts: It is checked against `experts`.
    """

    _returns_output_alone = False
    _aux_value: Tensor | None = None
    _aux_in_graph: "weakref.ref[Tensor] | None" = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the auxiliary loss's graph, which cannot be copied."""
        return {**super().__getstate__(), "_aux_in_graph": None}

    def __init__(
        self,
        gate: nn.Module,
        experts: Experts,
        ep_group_name: str | None = None,
        ep_size: int | None = None,
        num_local_experts: int | None = None,
        use_tutel: bool = False,
    ) -> None:
        super().__init__()
        if num_local_experts not in (None, experts.num_local_experts):
            raise ValueError(f"num_local_experts is {num_local_experts}, but there are {experts.num_local_experts}")
        if ep_size is not None:
            experts.deepspeed_experts.ep_size = ep_size
            self._returns_output_alone = True
        self.gate = gate
        self.experts = experts

    @property
    def l_aux(self) -> Tensor | None:
        """The last forward's auxiliary loss. It can be trained on for as long as that forward's output can."""
        in_graph = self._aux_in_graph() if self._aux_in_graph else None
        return self._aux_value if in_graph is None else in_graph

    @l_aux.setter
    def l_aux(self, loss: Tensor | None) -> None:
        self._aux_value = loss
        self._aux_in_graph = None

    @without_dynamo
    def _keep_aux_loss(self, loss: Tensor, output: Tensor) -> None:
        """A graph leads back to the engine and so to this layer, in a cycle that the garbage collector cannot see.

        So the output's graph holds the loss, and the layer does not.
        """
        self.l_aux = loss
        if output.grad_fn is not None:
            output.grad_fn.metadata["l_aux"] = loss  # type: ignore[index]
            self._aux_value = loss.detach()
            self._aux_in_graph = weakref.ref(loss)

    def _set_ep_group(self, ep_group: Group) -> None:
        experts = self.experts.deepspeed_experts
        found = [groups for groups in latest_groups().values() if groups.parallel is ep_group]
        if not found or ep_group.size() != experts.ep_size:
            raise ValueError(f"this is not the group of {experts.ep_size} ranks that deepspeed.utils.groups has made")
        experts.join(found[0])

    def _route(self, tokens: Tensor, used_token: Tensor | None) -> Routing:
        if type(self.gate).forward is TopKGate.forward:
            return self.gate(tokens, used_token, unpadded=True)
        return Routing.from_masks(*self.gate(tokens, used_token))

    def forward(self, hidden: Tensor, used_token: Tensor | None = None) -> Any:
        """Send each token through its experts.

        Args:
            hidden: Any shape, with the features last.
            used_token: One flag for each token. One that is marked 0 gives zeros.
        """
        self.experts.deepspeed_experts.check_joined()
        tokens = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
        routing = self._route(tokens, used_token)
        length = len(tokens)
        k = routing.k
        self.exp_counts = routing.wanted
        rows = tokens.index_select(0, routing.routes % max(length, 1))
        if groups := self.experts.deepspeed_experts.groups:
            rows = self._through_ranks(rows, routing.kept, groups.parallel)
        else:
            rows = torch.cat(self.experts(rows.split(routing.kept.tolist())))
        rows = rows * routing.weights.to(rows.dtype)[:, None]
        self._keep_aux_loss(routing.aux_loss, rows)
        # Each route has a row of its own. Adding into shared rows would round differently from run to run on a GPU.
        output = rows.new_zeros(k * length, rows.shape[-1]).index_copy_(0, routing.routes, rows)
        output = output.view(k, *hidden.shape[:-1], rows.shape[-1])
        output = output.sum(0, dtype=output.dtype) if k > 1 else output.squeeze(0)
        return output if self._returns_output_alone else (output, routing.aux_loss, routing.wanted)

    @without_dynamo
    def _through_ranks(self, rows: Tensor, counts: Tensor, group: Group) -> Tensor:
        """Send each row to the rank that holds its expert, run the experts there, and bring the outputs back."""
        local = self.experts.num_local_experts
        exchange = Exchange(counts, rows.requires_grad, group)
        table = exchange.table
        rows = exchange.there(rows)
        if local == 1:
            [rows] = self.experts([rows])
        else:
            pieces = rows.split([count for of_rank in table for count in of_rank])
            outputs = self.experts([torch.cat(pieces[expert::local]) for expert in range(local)])
            by_expert = [each.split(sizes) for each, sizes in zip(outputs, zip(*table, strict=True), strict=True)]
            rows = torch.cat([piece for of_rank in zip(*by_expert, strict=True) for piece in of_rank])
        return exchange.back(rows)
