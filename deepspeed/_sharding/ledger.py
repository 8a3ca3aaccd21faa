"""What all parameters, groups and models on one process group share."""

import itertools
import weakref
from typing import Any, Protocol

import torch

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._comm.streams import Pending
from deepspeed._comm.transport import Transport


class Builder(Protocol):
    """An open `zero.Init` block."""

    def adopt_copy(self, param: torch.nn.Parameter, name: str) -> None: ...


class Ledger:
    """The lower layers write here what the coordinator has to know, so that none of them needs to call it."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.device = transport.device
        # The number of nested passes that are open on this rank.
        self.depth = 0
        # The parameter group that this rank's pass reached last. Its gathered weights are ready to read.
        self.current: Any = None
        self.builders: list[Builder] = []
        # This rank has written to a shard, so the next agreement makes all ranks drop their gathered copies.
        self.stale = False
        # The keys of the parameters that this rank has set outside any explicit gather. All ranks must set them.
        self.loaded: list[int] = []
        # How often a parameter has left its buffer by changing its shape or dtype.
        self.reshaped = 0
        # The records whose alias was not in its module when it was unlinked, and may come back there.
        self.displaced: list[Any] = []
        # Gathers of updated weights that stages 1 and 2 have left to overlap with the next forward.
        self.arriving: list[Pending] = []
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._keys = itertools.count()

    def register(self, thing: object) -> int:
        """Return a key that means the same on all ranks, because they all build the same things in the same order."""
        key = next(self._keys)
        if thing is not None:
            self._known[key] = thing
        return key

    def lookup(self, key: int) -> Any:
        thing = self._known.get(key)
        if thing is None:
            raise RanksOutOfStep("another rank uses a parameter that this one lacks; all must build the same model")
        return thing

    def wait_for_weights(self) -> None:
        """Wait for the gathers that followed an update."""
        while self.arriving:
            self.arriving.pop().wait()
