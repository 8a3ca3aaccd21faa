"""Unix sockets between every two ranks of one host. A wait on them sleeps, and fails at once if the peer dies."""

import contextlib
import os
import secrets
import select
import socket
import struct
import time
import weakref
from collections.abc import Sequence

from .endpoint import LONGEST_WAIT_SECONDS, not_inherited
from .host import HostGroup

# A wait polls for this long before it sleeps. A peer is usually a moment behind, and waking up takes longer than that.
_SPIN_SECONDS = 0.003
_LONGEST_MESSAGE = 4096


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Sockets:
    """One rank's connections to all other ranks of its group, by their rank in the group."""

    def __init__(self, host: HostGroup, links: dict[int, socket.socket]) -> None:
        self._host = host
        self._links = dict(sorted(links.items()))
        self._polls = {peer: select.poll() for peer in links}
        for peer, link in links.items():
            link.setblocking(True)
            self._polls[peer].register(link, select.POLLIN)
            not_inherited(link)
            weakref.finalize(self, link.close)

    @classmethod
    def connect(cls, host: HostGroup) -> "Sockets | None":
        """Collective. Returns None unless every rank can reach every other, which proves that they share a host."""
        links: dict[int, socket.socket] = {}
        with _socket() as listener:
            address = f"\0deepspeed-{secrets.token_hex(16)}"  # An abstract name leaves nothing on disk.
            listener.bind(address)
            listener.listen(host.size)
            listener.settimeout(min(host.timeout.total_seconds(), LONGEST_WAIT_SECONDS))
            addresses = host.exchange((address, os.getuid()))
            with contextlib.suppress(OSError):
                for peer in range(host.rank):
                    link = _socket()
                    link.connect(addresses[peer][0])
                    link.send(struct.pack("q", host.rank))
                    links[peer] = link
            if not all(host.exchange(len(links) == host.rank and addresses[0][1] == os.getuid())):
                return None
            while len(links) < host.size - 1:
                link, _ = listener.accept()
                _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user == os.getuid():
                    links[struct.unpack("q", link.recv(8))[0]] = link
        return cls(host, links)

    def swap(self, message: bytes, files: Sequence[int] = ()) -> dict[int, tuple[bytes, list[int]]]:
        """Send a message and open files to every peer, and return each peer's."""
        if self._host.failure:
            raise self._host.failure
        try:
            for link in self._links.values():
                if files:
                    socket.send_fds(link, [message], files)
                else:
                    link.send(message)
            return {peer: self._receive(peer) for peer in self._links}
        except OSError as error:
            self.close()  # The peers that wait for this rank then answer the roll call.
            raise self._host.roll_call(error) from error
        except BaseException:
            # A signal's handler has raised between the sends and the receives, so later messages would be misread.
            self.close()
            self._host.note_interrupt()
            raise

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _receive(self, peer: int) -> tuple[bytes, list[int]]:
        poll = self._polls[peer].poll
        start = time.monotonic()
        while not poll(0):
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()
                continue
            left = self._host.timeout.total_seconds() - waited
            if left <= 0:
                raise TimeoutError(f"nothing came from rank {self._host.ranks[peer]}")
            poll(1000 * min(left, LONGEST_WAIT_SECONDS))
        message, files, _, _ = socket.recv_fds(self._links[peer], _LONGEST_MESSAGE, 1)
        if not message:
            raise ConnectionResetError(f"rank {self._host.ranks[peer]} closed its connection")
        return message, files
