"""Decides which parameters a save holds. The ranks of a part divide the writing, so all need the same list."""

from typing import NamedTuple

import torch

from deepspeed.checkpoint.errors import agree, share
from deepspeed.checkpoint.filesystem import checksum
from deepspeed.checkpoint.inventory import Inventory, LiveParameter
from deepspeed.checkpoint.team import Team
from deepspeed.checkpoint.training_state import TrainingState
from deepspeed.checkpoint.values import pickled, unpickled

# By name, what a rank has of each parameter that its program could have changed: whether it is remade, and its size.
_Tables = dict[str, tuple[bool, int, tuple[int, ...]]]


class Contents(NamedTuple):
    inventory: Inventory
    unlisted: list[LiveParameter]
    remade: list[str]  # The frozen parameters that the program has made or resized since `initialize`, on any rank.


def agree_on_contents(training: TrainingState, team: Team, exclude_frozen: bool) -> Contents:
    """Collective."""

    def look() -> tuple[Inventory, list[LiveParameter]]:
        training.check_whole()
        inventory = Inventory(training.module)
        unlisted = inventory.unlisted(training.masters, training.sharding.model.names)
        # Upstream saves these from stage 2 on. Below it, omitting them is how programs keep checkpoints small.
        if training.config.zero_config.stage >= 2 and not exclude_frozen:
            frozen = inventory.omitted_frozen(training.masters)
            unlisted += [each for each in frozen if not (each.record and each.record.unloaded)]
        return inventory, inventory.parameters + unlisted

    inventory, parameters = agree(team.peers, look)
    # The engine keeps the parameters that have a record alike, and the ranks differ in their experts in any case.
    experts = training.sharding.model.packer.experts
    shared = (each for each in parameters if not (each.param in experts or inventory.holders_of(each.name)))
    plain = {each.name: each for each in shared if not each.record}
    own = {name: (each.is_remade, each.numel, each.shape) for name, each in plain.items()}
    remade = {name for name, each in plain.items() if each.is_remade}
    digests = team.peers.exchange(checksum(ascii(sorted(own.items())).encode()))
    if any(digests[rank] != digests[ranks[0]] for ranks in team.parts for rank in ranks):
        copies = _one_copy_of_each(team, plain, own)
        parameters = [each for each in parameters if each.name not in copies] + list(copies.values())
        inventory.parameters = [each for each in parameters if each.keys]
        remade.update(copies)
    return Contents(inventory, [each for each in parameters if not each.keys], sorted(remade))


def _one_copy_of_each(team: Team, plain: dict[str, LiveParameter], own: _Tables) -> dict[str, LiveParameter]:
    """Collective. Of each parameter in which the ranks of this part differ, give all of them one rank's copy.

    The constructor's is preferred, and then the smallest, since that is the most likely to fit a resumed run.
    """
    tables = team.peers.exchange(own)
    givers = {}
    for name in sorted({name for rank in team.replicas for name in tables[rank]}):
        if len({tables[rank].get(name) for rank in team.replicas}) > 1:
            givers[name] = min((tables[rank][name], rank) for rank in team.replicas if name in tables[rank])[1]

    def give() -> bytes:
        given = (plain[name] for name, rank in givers.items() if rank == team.rank)
        return pickled({each.name: (each.keys, each.param.detach().to("cpu", copy=True)) for each in given})

    messages = share(team.peers, give)
    received = {rank: unpickled(messages[rank]) for rank in set(givers.values())}
    copies = {}
    for name, rank in givers.items():
        keys, values = received[rank][name]
        copies[name] = LiveParameter(torch.nn.Parameter(values, requires_grad=False), None, keys, name)
    return copies
