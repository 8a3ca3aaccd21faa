"""One process's end of the host channel: a TCP port, and connections that are made on first use.

A connection carries frames one way, from the rank that made it. The first bytes are the receiver's secret, which only
this job's ranks can have read in torch's store. A thread reads each incoming connection, so a sender never waits for
the receiver's program, and a *question* gets its answer whatever the receiver's main thread is doing.
"""

import collections
import contextlib
import hmac
import os
import queue
import secrets
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from . import wire
from .addresses import STORE_HOST, own_address, store_host

CONNECT_SECONDS = 20.0
# The system takes a wait in 32-bit milliseconds, which is under 25 days. A longer one is made of several.
LONGEST_WAIT_SECONDS = 86_400.0
_SECRET_BYTES = 16
# A frame begins with its channel's number, the sender's rank there, and the length of what follows.
_HEADER = struct.Struct("<qqq")
# These take the place of the sender's rank. A notice is a question that gets no answer.
_QUESTION = -1
NOTICE = -2
_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_child() -> None:
    for link in list(_open):
        if link.fileno() >= 0:
            os.close(link.detach())


os.register_at_fork(after_in_child=_close_in_child)


def not_inherited(link: socket.socket) -> socket.socket:
    """A forked child, such as a data loader's worker, would keep a socket open and so hide its parent's death."""
    _open.add(link)
    return link


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Refusal(RuntimeError):
    """Another rank could not answer a question."""


class Channel:
    """Where the frames of one host group arrive."""

    def __init__(self) -> None:
        self.inboxes: dict[int, queue.SimpleQueue[bytes]] = collections.defaultdict(queue.SimpleQueue)
        self.arriving: set[int] = set()  # The ranks from which a part of a frame has come.
        self.answers: dict[str, Callable[..., Any]] = {}  # What answers each topic of question.
        self.lock = threading.Lock()

    def inbox(self, source: int) -> "queue.SimpleQueue[bytes]":
        with self.lock:
            return self.inboxes[source]


class _Server:
    """The threads hold this and not the `Endpoint`, so that they end when the last user drops that."""

    def __init__(self, host: str) -> None:
        if host == STORE_HOST and socket.has_dualstack_ipv6():
            listener = socket.create_server((host, 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family, backlog=4096)
        listener.settimeout(None)
        self.address = Address(host, listener.getsockname()[1], secrets.token_bytes(_SECRET_BYTES))
        self.channels: weakref.WeakValueDictionary[int, Channel] = weakref.WeakValueDictionary()
        self.outgoing: dict[Address, socket.socket] = {}
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._start(self._accept, listener)

    def close(self) -> None:
        for link in self.outgoing.values():
            link.close()
        for link, thread in list(self._readers.items()):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # This wakes the thread, which closes the socket.
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join(1.0)

    def _start(self, work: Callable[[socket.socket], None], link: socket.socket) -> None:
        def run() -> None:
            with link, contextlib.suppress(OSError, EOFError):
                work(link)
            del self._readers[link]

        self._readers[not_inherited(link)] = threading.Thread(target=run, name="deepspeed-host", daemon=True)
        self._readers[link].start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(ConnectionAbortedError):
                self._start(self._read, listener.accept()[0])

    def _read(self, link: socket.socket) -> None:
        with link.makefile("rb") as stream:
            link.settimeout(CONNECT_SECONDS)
            if not hmac.compare_digest(stream.read(_SECRET_BYTES), self.address.secret):
                return
            link.settimeout(None)
            while True:
                self._take_frame(link, stream)

    def _take_frame(self, link: socket.socket, stream: BinaryIO) -> None:
        number, source, length = _HEADER.unpack(_read_exactly(stream, _HEADER.size))
        channel = self.channels.get(number)
        if channel is None and source == _QUESTION:
            raise EOFError  # The group is gone, which the rank that asks learns as it would a death.
        if channel is None:
            _read_exactly(stream, length)
            return
        if source == _QUESTION:
            answer = _answer(channel, _read_exactly(stream, length))
            link.sendall(_HEADER.pack(number, source, len(answer)) + answer)
            return
        if source == NOTICE:
            _answer(channel, _read_exactly(stream, length))
            return
        channel.arriving.add(source)
        try:
            channel.inbox(source).put(_read_exactly(stream, length))
        finally:
            channel.arriving.discard(source)


def _read_exactly(stream: BinaryIO, length: int) -> bytes:
    data = stream.read(length)
    if len(data) < length:
        raise EOFError("the connection was closed")
    return data


def _answer(channel: Channel, question: bytes) -> bytes:
    try:
        topic, *arguments = wire.decode(question)
        return wire.encode((channel.answers[topic](*arguments), None))
    except Exception as error:
        return wire.encode((None, str(error)))


class Endpoint:
    """Its methods raise OSError if the other rank cannot be reached."""

    def __init__(self) -> None:
        self._store_host = store_host()
        self._server = _Server(own_address())
        self._sending: dict[Address, threading.Lock] = {}
        self.address = self._server.address
        # At exit it stays open for as long as the process, since another rank may still have questions.
        weakref.finalize(self, self._server.close).atexit = False

    def open_channel(self, number: int) -> Channel:
        """The channel receives for as long as the caller keeps it."""
        channel = self._server.channels[number] = Channel()
        return channel

    def send(self, to: Address, number: int, source: int, message: bytes, seconds: float) -> None:
        links = self._server.outgoing
        with self._sending.setdefault(to, threading.Lock()):
            # A connection that an error has left in the middle of a frame is not put back.
            link = links.pop(to, None) or self._connect(to, CONNECT_SECONDS)
            try:
                link.settimeout(min(seconds, LONGEST_WAIT_SECONDS))
                link.sendall(_HEADER.pack(number, source, len(message)) + message)
            except BaseException:
                link.close()
                raise
            links[to] = link

    def ask(self, to: Address, number: int, question: tuple[Any, ...], seconds: float) -> Any:
        """A question has a connection of its own, so a rank that asks all others keeps no descriptor for that."""
        message = wire.encode(question)
        with self._connect(to, min(seconds, CONNECT_SECONDS)) as link, link.makefile("rb") as stream:
            link.settimeout(min(seconds, LONGEST_WAIT_SECONDS))
            link.sendall(_HEADER.pack(number, _QUESTION, len(message)) + message)
            try:
                length = _HEADER.unpack(_read_exactly(stream, _HEADER.size))[-1]
                answer, refusal = wire.decode(_read_exactly(stream, length))
            except EOFError as error:
                raise ConnectionResetError(str(error)) from None
        if refusal is not None:
            raise Refusal(refusal)
        return answer

    def locate(self, address: Address) -> tuple[str, int]:
        return address.host or self._store_host or "localhost", address.port

    def _connect(self, to: Address, seconds: float) -> socket.socket:
        link = not_inherited(socket.create_connection(self.locate(to), seconds))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(to.secret)
        return link
