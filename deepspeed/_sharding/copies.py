"""Cuts a model that no engine has in the same places as an engine's copy of it.

`zero.Init` cuts each parameter evenly, and an engine cuts whole buffers. But a program may blend one model's
`ds_tensor` into the other's, to keep a moving average with no communication.
"""

import torch
from torch import Tensor, nn

from .buffer import FlatBuffer
from .ledger import Ledger
from .mesh import STAGES
from .parameter import ShardedParameter, State, full_values, record_of, shape_of


def cut_copies_alike(ledger: Ledger) -> None:
    """Collective, after a flush."""
    if not ledger.built or not ledger.packed:
        return
    built = {
        key: root for key in ledger.built if (root := ledger.find(key)) is not None and _has_no_engine(root, ledger)
    }
    packed = {key: root for key in ledger.packed if (root := ledger.find(key)) is not None}
    pairs = [
        (key, other)
        for key in built
        for other in packed
        if _names_and_shapes(built[key]) == _names_and_shapes(packed[other])
    ]
    # A model that the program has dropped may have been collected on only some of the ranks.
    shared = set.intersection(*(set(theirs) for theirs in ledger.transport.host.exchange(pairs)))
    with torch.inference_mode(False), torch.no_grad():
        for key, other in dict(sorted(shared)).items():
            _cut_like(built[key], packed[other])


def originals_of(copy: nn.Module, ledger: Ledger) -> dict[Tensor, Tensor]:
    """Collective. For each parameter, that of the first other model of its form that an engine has packed."""
    form = _names_and_shapes(copy)
    packed = {key: root for key in ledger.packed if (root := ledger.find(key)) is not None and root is not copy}
    alike = [key for key, root in packed.items() if _names_and_shapes(root) == form]
    shared = set.intersection(*map(set, ledger.transport.host.exchange(alike)))
    return dict(zip(copy.parameters(), packed[min(shared)].parameters(), strict=True)) if shared else {}


def _has_no_engine(root: nn.Module, ledger: Ledger) -> bool:
    records = [record_of(param) for param in root.parameters()]
    return all(record.ledger is ledger and not record.buffer.packed for record in records if record)


def _names_and_shapes(root: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, shape_of(param)) for name, param in root.named_parameters()]


def _cut_like(copy: nn.Module, original: nn.Module) -> None:
    buffers: dict[tuple[FlatBuffer, torch.dtype], FlatBuffer] = {}
    for record, other in zip(map(record_of, copy.parameters()), map(record_of, original.parameters()), strict=True):
        if not (record and other and _can_follow(record, other)):
            continue
        like = other.buffer
        if (like, record.dtype) not in buffers:
            buffers[like, record.dtype] = FlatBuffer(
                like.layout, record.dtype, like.mesh, STAGES[3], record.buffer.offload, packed=False
            )
        values = [] if record.unloaded else full_values([record.param])
        record.place(buffers[like, record.dtype], other.index)
        record.expose()
        for each in values:
            record.keep(each)


def _can_follow(record: ShardedParameter, other: ShardedParameter) -> bool:
    """Whether `other` is cut among the same ranks, and `record` can be cut like it now but is not yet."""
    like = other.buffer
    is_cut = not like.replicated and like.holders is record.ledger.transport
    return is_cut and record.state is State.SHARDED and record.buffer.layout is not like.layout
