"""The two all-to-alls that take rows to the ranks of their experts, and the results back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import Group
from deepspeed._comm.splits import all_to_all
from deepspeed._comm.streams import Pending


class Exchange:
    """One layer's exchange in one forward. Making it is collective, and is the layer's one wait for the device.

    Args:
        counts: The number of this rank's rows for each expert of all ranks.
        needs_gradients: Whether those rows do.
        group: The ranks among which the experts are divided.

    Attributes:
        table: The number of rows that arrive, by their source rank and then by this rank's expert.
        arriving: The same on the device.
    """

    def __init__(self, counts: Tensor, needs_gradients: bool, group: Group) -> None:
        outgoing = F.pad(counts.view(group.size(), -1), (0, 1), value=needs_gradients)
        incoming = torch.empty_like(outgoing)
        comm.all_to_all_single(incoming, outgoing, group=group)
        told, heard = torch.stack([outgoing, incoming]).tolist()
        self.table = [of_rank[:-1] for of_rank in heard]
        self.arriving = incoming[:, :-1]
        self._group = group
        self._sent = [sum(of_rank[:-1]) for of_rank in told]
        self._received = [sum(of_rank) for of_rank in self.table]
        self._any_needs_gradients = any(of_rank[-1] for of_rank in heard)

    def tracked(self, tensor: Tensor) -> Tensor:
        """Backward exchanges gradients collectively, so if any rank needs them, all ranks must take part."""
        if self._any_needs_gradients and not tensor.requires_grad:
            return tensor.detach().requires_grad_()
        return tensor

    def there(self, rows: Tensor) -> Tensor:
        """Collective. Send rows that are sorted by expert, and return those that arrive, in the order of `table`."""
        return all_to_all(self.tracked(rows), self._sent, self._received, self._group)

    def start_there(self, rows: Tensor) -> tuple[Tensor, Pending]:
        """Collective. This is `there` outside autograd. The result has its values once it has been waited for."""
        arriving = rows.new_empty(sum(self._received), *rows.shape[1:])
        work = comm.all_to_all_single(arriving, rows, self._received, self._sent, self._group, async_op=True)
        return arriving, Pending(work.wait, kept=rows)

    def back(self, rows: Tensor) -> Tensor:
        """Collective. Return the result for each row that arrived to the rank that it came from."""
        return all_to_all(rows, self._received, self._sent, self._group)
