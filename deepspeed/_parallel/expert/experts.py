"""One rank's experts."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._comm.experts import ExpertList, group_name
from deepspeed._paths import pickled_as
from deepspeed._sharding import GatheredParameters, Init

# Megatron's marks on the parameters that it has split. A copy of a parameter has none of the original's attributes.
_MARKS = ("model_parallel", "tensor_model_parallel", "partition_dim", "partition_stride", "sequence_parallel")


def first_output(output: Any) -> Tensor:
    """An expert's output. Megatron's layers return a tuple of the output and their bias."""
    return output[0] if isinstance(output, tuple) else output


@pickled_as("deepspeed.moe.experts")
class Experts(nn.Module):
    """This rank's experts of one layer.

    Args:
        expert: The module of which each expert is a copy.
        num_local_experts: The number of copies.
        expert_group_name: A name such as "ep_size_4", which stands for that `ep_size`.
        ep_size: The number of ranks among which the layer's experts are divided.
    """

    def __init__(
        self, expert: nn.Module, num_local_experts: int = 1, expert_group_name: str | None = None, *, ep_size: int = 1
    ) -> None:
        super().__init__()
        if expert_group_name is not None:
            if not (named := re.fullmatch(r"ep_size_([1-9][0-9]*)", expert_group_name)):
                raise ValueError(f'expert_group_name is {expert_group_name!r}, but must be "ep_size_" and the size')
            ep_size = int(named[1])
        # zero.Init would shard the copies among ranks that must hold different experts. A copy of a gathered
        # parameter is an ordinary one, and so escapes that.
        with GatheredParameters(expert.parameters(), enabled=ep_size > 1):
            copies = [copy.deepcopy(expert) for _ in range(num_local_experts)]
        if ep_size > 1:
            for each in copies:
                for param in each.parameters():
                    param.data = param.data.to(Init.dtype_for(param.dtype))
        self.deepspeed_experts = ExpertList(copies)
        self.num_local_experts = num_local_experts
        self.deepspeed_experts.ep_size = ep_size
        for each in copies:
            for param, original in zip(each.parameters(), expert.parameters(), strict=True):
                marks = {name: value for name, value in vars(original).items() if name in _MARKS}
                vars(param).update(marks, allreduce=False, group_name=group_name(ep_size))

    def forward(self, batches: Sequence[Tensor] | Tensor) -> Any:
        """Run each expert on its batch.

        An expert runs even if it has no tokens, so that all ranks issue the same gathers and reductions between the
        layer's two exchanges.

        Args:
            batches: One for each expert. A single tensor is cut among them along dimension 1, and the results are
                joined again.
        """
        if isinstance(batches, Tensor):
            return torch.cat(self.forward(batches.tensor_split(self.num_local_experts, 1)), 1)
        return [first_output(expert(batch)) for expert, batch in zip(self.deepspeed_experts, batches, strict=True)]
