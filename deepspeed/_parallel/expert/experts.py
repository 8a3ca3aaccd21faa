"""One rank's experts."""

import copy
from collections.abc import Sequence
from typing import Any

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
    def __init__(self, expert: nn.Module, num_local_experts: int = 1, *, ep_size: int = 1) -> None:
        super().__init__()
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

    def forward(self, batches: Sequence[Tensor]) -> list[Tensor]:
        """Run each expert on its batch.

        An expert runs even if it has no tokens, so that all ranks issue the same gathers and reductions between the
        layer's two exchanges.
        """
        return [first_output(expert(batch)) for expert, batch in zip(self.deepspeed_experts, batches, strict=True)]
