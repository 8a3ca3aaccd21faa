"""How the ranks of `ds_report --cluster` talk. They need only torch's store, so all else may be broken."""

import datetime
import json
import os
import socket
import time
from typing import Any

import torch.distributed as dist

_PAUSE = 0.05
_MARGIN = 10.0  # A rank reports an attempt that has run out of time within this many further seconds.


class Meeting:
    """All ranks make the same calls in the same order. Values are whatever JSON can hold.

    `seconds` limits each attempt of a rank. The constructor raises OSError if the store cannot be reached in that time.
    """

    def __init__(self, seconds: float) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.seconds = seconds
        self._calls = 0
        self._silent: set[int] = set()
        self._master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # Under torchrun, the agent has the store already.
        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if not serves:
            _await_server(*self._master, seconds)
        self._store = self.open_store(serves)

    def open_store(self, serves: bool = False) -> dist.Store:
        """A new connection. A probe needs its own, since one that hangs in a wait would block the meeting's."""
        # The others wait for the first rank while that waits for the slowest.
        timeout = datetime.timedelta(seconds=2 * (self.seconds + _MARGIN))
        # `multi_tenant` lets init_distributed come to the same port later.
        store = dist.TCPStore(*self._master, None, serves, timeout, wait_for_workers=False, multi_tenant=True)
        return dist.PrefixStore("ds_report", store)

    def collect(self, value: Any) -> list[Any]:
        """On the first rank, every rank's `value`, with None for a rank that is silent. On the others, no values."""
        self._calls += 1
        self._store.set(f"{self._calls}/{self.rank}", json.dumps(value))
        if self.rank:
            return []
        deadline = time.monotonic() + self.seconds + _MARGIN
        values = []
        for rank in range(self.size):
            key = f"{self._calls}/{rank}"
            while rank not in self._silent and not self._store.check([key]):
                if time.monotonic() > deadline:
                    self._silent.add(rank)
                time.sleep(_PAUSE)
            values.append(None if rank in self._silent else json.loads(self._store.get(key)))
        return values

    def announce(self, value: Any) -> Any:
        """The first rank's `value`, on every rank."""
        self._calls += 1
        if self.rank == 0:
            self._store.set(str(self._calls), json.dumps(value))
        return json.loads(self._store.get(str(self._calls)))

    def close(self) -> None:
        """The store ends with the first rank, which therefore leaves last."""
        self.announce(None)
        self.collect(True)


def _await_server(host: str, port: int, seconds: float) -> None:
    """torch's client would retry as well, but it buries the cause under pages of its own stack."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((host, port), max(1.0, deadline - time.monotonic())).close()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(10 * _PAUSE)
