"""The sum of a sparse gradient over the ranks. Stage 0 keeps it sparse, since `SparseAdam` moves only its rows."""

import torch
from torch import Tensor

from deepspeed._comm.transport import Transport


def sum_sparse(grad: Tensor | None, shape: torch.Size, dtype: torch.dtype, transport: Transport) -> Tensor:
    """Collective, at a point that all ranks have reached together. At least one of them must have a gradient."""
    if grad is not None:
        grad = grad.coalesce()
    reports = transport.host.exchange(None if grad is None else (grad.sparse_dim(), len(grad.values())))
    sparse_dim = max(report[0] for report in reports if report)
    counts = [report[1] if report else 0 for report in reports]

    # Every rank sends as many rows as the one that has most.
    indices = torch.zeros(transport.size, max(counts), sparse_dim, dtype=torch.int64, device=transport.device)
    values = torch.zeros(transport.size, max(counts), *shape[sparse_dim:], dtype=dtype, device=transport.device)
    if grad is not None:
        indices[transport.rank, : counts[transport.rank]] = grad.indices().T
        values[transport.rank, : counts[transport.rank]] = grad.values()
    joined = []
    for rows in (indices, values):
        if transport.size > 1 and rows.numel():
            transport.all_gather(rows.view(-1)).wait()
        joined.append(torch.cat([sent[:count] for sent, count in zip(rows, counts, strict=True)]))
    return torch.sparse_coo_tensor(joined[0].T, joined[1], shape, check_invariants=False).coalesce()
