"""What all parameters, groups and models on one process group share."""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._comm.streams import Pending
from deepspeed._comm.transport import Transport
from deepspeed._utils.torch_internals import referent, version_of, version_witnesses

# The agreements so far, and since the last of them the writes to all shards and those to one parameter's.
Stamp = tuple[int, int, int]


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
        # Checksums, by key, of the parameters that this rank has set outside any explicit gather or pass (claims.py).
        self.loaded: dict[int, torch.Tensor] = {}
        # For each possible edit in the open pass, the key, and the checksums before, if that is known, and after.
        self.edited: list[tuple[int, torch.Tensor | None, torch.Tensor]] = []
        # How often a parameter has left its buffer by changing its shape or dtype.
        self.reshaped = 0
        # The records whose alias was not in its module when it was unlinked, and may come back there.
        self.displaced: list[Any] = []
        # Gathers of updated weights that stages 1 and 2 have left to overlap with the next forward.
        self.arriving: list[Pending] = []
        # The keys of the parameters whose shard the program has been given since the last agreement, to write to.
        self.being_written: set[int] = set()
        # For each such record, the storages of the views that the program got, until they have been seen to be gone.
        self.shard_views: dict[Any, list[weakref.ref[torch.UntypedStorage]]] = {}
        # The keys of persistent parameters of which the other ranks may have an old copy of this rank's range.
        self.unpublished: set[int] = set()
        # The keys of the models that `zero.Init` has built, and of those that an engine has packed (copies.py).
        self.built: list[int] = []
        self.packed: list[int] = []
        self.has_read_alone = False  # It has done so since the last agreement.
        self.has_failed_update = False  # This rank's optimizer has raised, and the others have not been told.
        self.has_failed = False  # The same for any forward, backward or update. The next agreement tells them.
        self.failures = 0  # The number of agreements at which some rank has said so.
        self.is_rewriting = False
        # An entry for each group that the open forward has resharded. It has the records, tensors that share their
        # aliases' version counters, and the versions at that moment.
        self._ended: list[tuple[Sequence[Any], list[torch.Tensor], list[int]]] = []
        self._agreements = 0
        self._rewrites = 0
        self._writes: collections.Counter[int] = collections.Counter()
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._keys = itertools.count()

    def register(self, thing: object) -> int:
        """Return a key that means the same on all ranks, because they all build the same things in the same order."""
        key = next(self._keys)
        if thing is not None:
            self._known[key] = thing
        return key

    def find(self, key: int) -> Any:
        return self._known.get(key)

    def lookup(self, key: int) -> Any:
        thing = self._known.get(key)
        if thing is None:
            raise RanksOutOfStep("another rank uses a parameter that this one lacks; all must build the same model")
        return thing

    # Two ranks' shards of a parameter belong together if their stamps are equal. See lone_reads.py.

    def stamp(self, key: int) -> Stamp:
        return self._agreements, self._rewrites, self._writes[key]

    def note_agreement(self) -> None:
        self.being_written = set()
        self.has_read_alone = False
        self._rewrites = 0
        self._writes = collections.Counter()
        self._agreements += 1  # This comes last, since another thread reads the stamp.

    def note_write(self, key: int) -> None:
        self.transport.streams.mark_writes()
        self._writes[key] += 1

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[None]:
        """The context of work that changes or moves the shards wholesale, such as an update."""
        outer = self.is_rewriting
        self.is_rewriting = True
        try:
            yield
        finally:
            self.transport.streams.mark_writes()
            self._rewrites += 1
            self.is_rewriting = outer

    def note_shard_views(self) -> None:
        """The program may have written through its views of shards since the last call."""
        views = self.shard_views
        self.shard_views = {}
        for record, references in views.items():
            self.stale = True
            if record.full is not None:
                self.unpublished.add(record.key)
            if alive := [reference for reference in references if referent(reference) is not None]:
                self.shard_views[record] = alive

    def watch_for_late_edits(self, records: Sequence[Any]) -> None:
        """Their aliases are about to end, while the forward may still have views. Call under plain operations."""
        witnesses = version_witnesses([record.alias for record in records])
        self._ended.append((records, witnesses, list(map(version_of, witnesses))))

    def take_late_edits(self) -> list[str]:
        """The names of the parameters that were edited through such a view, which has reached no shard."""
        ended = self._ended
        self._ended = []
        names = []
        for records, witnesses, versions in ended:
            if (now := list(map(version_of, witnesses))) != versions:
                names += [record.name for record, old, new in zip(records, versions, now, strict=True) if old != new]
        return names

    def wait_for_weights(self) -> None:
        """Wait for the gathers that followed an update."""
        while self.arriving:
            self.arriving.pop().wait()
