"""Which parameter groups this rank's running modules use. Nothing here communicates, and the ranks may differ."""

from collections.abc import Sequence

from deepspeed._utils.torch_internals import unrecorded

from .group import ParameterGroup
from .ledger import Ledger


class Usage:
    """A group is unsharded at its first use, and resharded once it is neither gathered nor in use."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.running: list[Sequence[ParameterGroup]] = []  # The groups of each module call that is in progress.
        self._unsharded: set[ParameterGroup] = set()
        self._overdue: set[ParameterGroup] = set()  # These were dropped while they were in use.

    def unshard(self, group: ParameterGroup) -> None:
        self._unsharded.add(group)
        group.unshard()

    def is_running(self, group: ParameterGroup) -> bool:
        return any([group in groups for groups in self.running])

    def extend_innermost(self, group: ParameterGroup) -> None:
        """Keep the group unsharded, once it is, until the innermost running module returns."""
        if self.running:
            self.running[-1] = [*self.running[-1], group]

    def pop(self) -> None:
        """End the innermost use."""
        self.running.pop()
        for group in list(self._overdue):
            self.reshard(group)

    def reshard(self, group: ParameterGroup) -> None:
        """Reshard the group now, or as soon as its use has ended."""
        if group not in self._unsharded:
            return
        if self.is_running(group) or (self._ledger.depth and group.may_yet_be_edited()):
            self._overdue.add(group)
        else:
            self._overdue.discard(group)
            self._unsharded.discard(group)
            _reshard(group)

    def reshard_all(self) -> None:
        self._ledger.current = None
        for group in list(self._unsharded):
            self.reshard(group)
        while self._ledger.displaced:
            self._ledger.displaced.pop().restore_places()


_reshard = unrecorded(ParameterGroup.reshard)
