"""Lets the separate launchers of a --no_ssh job tell each other of a failure.

The other nodes keep greeting node 0, which so learns where they are and passes a failure on to all. They use UDP on
the master port's number, which takes no further port from other jobs. Nothing depends on delivery: where a firewall
drops the datagrams, the ranks learn of the failure from their collectives.
"""

import contextlib
import dataclasses
import ipaddress
import json
import socket
from typing import Any

from deepspeed._utils.logging import logger

from .job import Job
from .reports import Failure


class Peers:
    def __init__(self, job: Job, node_rank: int) -> None:
        self._job = job
        self._node_rank = node_rank
        self._key = f"deepspeed {job.world_size} {len(job.nodes)}"
        self._repeats = 5  # A node that is slow to stop must not bring down the job's next attempt.
        self._addresses: dict[int, Any] = {}
        self._socket: socket.socket | None = None
        self._open()

    def _open(self) -> None:
        try:
            family, kind, _, _, master = socket.getaddrinfo(
                self._job.master_addr, self._job.master_port, type=socket.SOCK_DGRAM
            )[0]
            link = socket.socket(family, kind)
            link.setblocking(False)
            if self._node_rank == 0:
                link.bind(master if is_loopback(self._job.master_addr) else ("", self._job.master_port))
            else:
                self._addresses[0] = master
            self._socket = link
        except OSError as error:  # Under Kubernetes, node 0's name may not resolve until it is up.
            logger.debug(f"no link to the other nodes' launchers yet: {error}")

    def _send(self, failure: Failure | None) -> None:
        news = failure and dataclasses.astuple(failure)
        for address in self._addresses.values():
            with contextlib.suppress(OSError):
                if self._socket:
                    self._socket.sendto(json.dumps([self._key, self._node_rank, news]).encode(), address)

    def exchange(self, failure: Failure | None) -> Failure | None:
        """Tell the others of `failure`, or else greet node 0. Returns a failure on another node, if one is known."""
        if not self._socket and not failure:
            self._open()
        heard = self._receive()
        if failure and self._repeats:
            self._repeats -= 1
            self._send(failure)
        elif not failure and self._node_rank:
            self._send(None)
        return heard

    def _receive(self) -> Failure | None:
        heard = None
        while self._socket:
            try:
                data, address = self._socket.recvfrom(8192)
            except OSError:
                break
            with contextlib.suppress(ValueError, TypeError):
                key, sender, news = json.loads(data)
                if key == self._key and sender in range(len(self._job.nodes)):
                    if sender not in self._addresses:
                        logger.debug(f"heard from node {sender}'s launcher at {address[0]}")
                    self._addresses[sender] = address
                    if news and not heard:
                        status, message, requested, delivered = news
                        status = status if status in range(1, 256) else 1
                        heard = Failure(status, str(message), bool(requested), bool(delivered))
        return heard


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
