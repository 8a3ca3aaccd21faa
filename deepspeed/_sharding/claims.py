"""Finds out whether ranks have set a parameter to different values, where each has kept only its own range of them.

A rank that sets a parameter with no explicit gather makes a *claim*: a checksum of the full values that it had. Equal
claims from all ranks need nothing more. Checksums only raise the alarm, and never decide whether an edit is stored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deepspeed._utils.logging import warn_once

from .ledger import Ledger

Claims = tuple[tuple[int, int], ...]  # Pairs of a parameter's key and a checksum.
_ROW = 256
_WORDS = {1: torch.uint8, 2: torch.int16}


def checksum(values: Tensor) -> Tensor:
    """One pass over the values, and no wait for the device."""
    words = values.detach().reshape(-1).view(_WORDS.get(values.itemsize, torch.int32))
    whole = len(words) // _ROW * _ROW
    sums = torch.cat([words[:whole].view(-1, _ROW).sum(1, dtype=words.dtype), words[whole:]])
    return (sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum()


def claims_of_loads(ledger: Ledger) -> Claims:
    return tuple([(key, int(after)) for key, after in sorted(ledger.loaded.items())])


def claims_of_forward(ledger: Ledger) -> Claims:
    """A forward often takes `.data` only to read it, which is no claim."""
    changes = {key: int(after) for key, before, after in ledger.edited if before is None or int(before) != int(after)}
    return tuple(sorted(changes.items()))


def check(ledger: Ledger, reported: Sequence[Claims], what: str, remedy: str) -> None:
    """Collective. `reported` has each rank's claims, or those of one that stands for all."""
    if len(set(reported)) == 1:
        return
    by_rank = list(map(dict, reported))
    ranks = ledger.transport.host.ranks
    for key in sorted({key for claims in by_rank for key in claims}):
        record = ledger.lookup(key)
        holders = [ranks.index(rank) for rank in record.buffer.holders.host.ranks]
        claimed = {rank: by_rank[rank][key] for rank in holders if key in by_rank[rank]}
        is_unanimous = len(claimed) == len(holders) and len(set(claimed.values())) == 1
        if claimed and not is_unanimous and not _holds(record, set(claimed.values())):
            who = (
                "differently on different ranks" if len(claimed) == len(holders) else f"only on rank(s) {list(claimed)}"
            )
            if not record.buffer.replicated:
                raise RuntimeError(
                    f"{what} {record.name} {who}, each of which keeps just its own part under ZeRO. {remedy}"
                )
            # Each rank can keep its own values, as under DDP and upstream, and a program may rely on that.
            warn_once(f"{what} {record.name} {who}, so the ranks now train different weights. {remedy}")


def _holds(record: Any, claimed: set[int]) -> bool:
    """Collective. Whether the parameter has, on all ranks, the values that were claimed."""
    holders = record.buffer.holders
    if record.full is not None:  # The program may have sent it to the other ranks by itself.
        record.ledger.wait_for_weights()
        return holders.all_alike(record.full)
    [values] = record.buffer.read([record.index])
    return all(holders.flags(claimed == {int(checksum(values))}))
