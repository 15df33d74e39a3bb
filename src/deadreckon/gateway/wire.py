"""A socket, with or without TLS, on which every wait can be called off."""

import os
import select
import socket
import ssl
import struct
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO

PIECE_BYTES = 256 * 1024
_RECORD_BYTES = 16 * 1024
_HUNG_UP = getattr(select, "POLLRDHUP", 0) | select.POLLHUP


class CalledOff(OSError):
    """Nobody waits for this any more."""


def wait(events: Iterable[tuple[socket.socket, int]], stop: int, deadline: float | None = None) -> set[int]:
    """The descriptors that are ready: none at the deadline. `stop` ends the wait by becoming readable."""
    poll = select.poll()
    poll.register(stop, select.POLLIN)
    for each, mask in events:
        if mask:
            poll.register(each, mask)
    ready = {fd for fd, _ in poll.poll(None if deadline is None else max(0, deadline - time.monotonic()) * 1000)}
    if ready == {stop}:
        raise CalledOff
    return ready - {stop}


class Wire:
    def __init__(self, connected: socket.socket, stop: int) -> None:
        connected.setblocking(False)
        with suppress(OSError):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.stop = connected, stop
        self.tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._unread = b""
        self._backlog: IO[bytes] | None = None
        self._unsent = bytearray()
        self._has_ended = False
        self.bytes_sent = 0

    def start_tls(self, wrap: Callable[[ssl.MemoryBIO, ssl.MemoryBIO], ssl.SSLObject]) -> ssl.SSLObject:
        tls = wrap(self._incoming, self._outgoing)
        while True:
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                self.send(self._outgoing.read())
            if not (received := self.receive()):
                raise ssl.SSLEOFError("it closed the connection during the TLS handshake")
            self._incoming.write(received)
        self.send(self._outgoing.read())
        self.tls = tls
        return tls

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    def take(self) -> bytes | None:
        """What has arrived: None if nothing has yet, and empty at the end."""
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        if self._backlog is not None:
            if data := self._backlog.read(PIECE_BYTES):
                return data
            self._backlog.close()
            self._backlog = None
        return self._take_new()

    def _take_new(self) -> bytes | None:
        while not (data := self._decrypted()) and not self._has_ended:
            try:
                data = self.socket.recv(PIECE_BYTES)
            except BlockingIOError:
                return None
            if not data or self.tls is None:
                break
            self._incoming.write(data)
        return data

    def _decrypted(self) -> bytes:
        records = []
        with suppress(ssl.SSLWantReadError):
            while self.tls and self._incoming.pending and not self._has_ended:
                try:
                    records.append(self.tls.read(_RECORD_BYTES))
                except ssl.SSLZeroReturnError:
                    records.append(b"")
                self._has_ended = not records[-1]
        return b"".join(records)

    def peek(self) -> bytes | None:
        data = self.take()
        self.unread(data or b"")
        return data

    def set_aside(self) -> bytes | None:
        """Keeps what has arrived for later, however much it is. Returns the start of all that, or None at the end."""
        if self._backlog is None:
            self._backlog = tempfile.SpooledTemporaryFile(PIECE_BYTES)  # noqa: SIM115
        try:
            self._backlog.seek(0, os.SEEK_END)
            while data := self._take_new():
                self._backlog.write(data)
            self._backlog.seek(0)
            return self._backlog.read(_RECORD_BYTES) if data is None else None
        finally:
            self._backlog.seek(0)

    def receive(self, deadline: float | None = None, on_behalf_of: "Wire | None" = None) -> bytes | None:
        """None at the deadline."""
        watched = [(on_behalf_of.socket, _HUNG_UP)] if on_behalf_of else []
        while (data := self.take()) is None:
            ready = wait([(self.socket, select.POLLIN), *watched], self.stop, deadline)
            if not ready:
                return None
            if self.socket.fileno() not in ready:
                raise CalledOff
        return data

    def look_ahead(self, is_enough: Callable[[bytes], object], deadline: float | None = None) -> bytes:
        """Leaves it unread. It is less than enough at the end or the deadline."""
        data = b""
        while not is_enough(data) and (more := self.receive(deadline)):
            data += more
        self.unread(data)
        return data

    def skip(self, count: int) -> None:
        """Drops the start of what was looked at."""
        self._unread = self._unread[count:]

    def queue(self, data: bytes) -> None:
        if self.tls and data:
            self.tls.write(data)
            data = self._outgoing.read()
        self._unsent += data

    def flush(self) -> bool:
        """Sends what it can without waiting, and says whether that was all."""
        with suppress(BlockingIOError):
            while self._unsent:
                count = self.socket.send(self._unsent)
                self.bytes_sent += count
                del self._unsent[:count]
        return not self._unsent

    def send(self, data: bytes) -> None:
        self.queue(data)
        while not self.flush():
            wait([(self.socket, select.POLLOUT)], self.stop)

    def is_quiet(self) -> bool:
        """It is open, and has said nothing."""
        try:
            return self.peek() is None
        except OSError:
            return False

    def has_hung_up(self) -> bool:
        """Any thread may ask. Sending would not tell: the first send to a closed socket succeeds."""
        poll = select.poll()
        try:
            poll.register(self.socket, _HUNG_UP)
        except ValueError:
            return True
        return bool(poll.poll(0))

    def end(self) -> None:
        """Says that no more will be sent."""
        with suppress(OSError):
            if self.tls:
                with suppress(ssl.SSLError):
                    self.tls.unwrap()
                self._unsent += self._outgoing.read()
                self.send(b"")
            self.socket.shutdown(socket.SHUT_WR)

    def reset(self) -> None:
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self) -> None:
        self.socket.close()
        if self._backlog is not None:
            self._backlog.close()


def first_to_speak(*wires: Wire) -> Wire:
    """Closing counts as speaking."""
    while True:
        for wire in wires:
            if wire.peek() is not None:
                return wire
        wait([(wire.socket, select.POLLIN) for wire in wires], wires[0].stop)


def splice(client: Wire, server: Wire, is_new_request: Callable[[bytes], object] = lambda _: False) -> bool:
    """Passes bytes both ways until both have ended, or (True) until the client follows a reply with a new request."""
    sinks = {server: client, client: server}
    has_replied = False
    while sinks:
        masks = dict.fromkeys((client, server), 0)
        is_idle = True
        for source, sink in list(sinks.items()):
            try:
                is_flushed = sink.flush()
            except OSError:
                if sink is client:
                    raise
                del sinks[source]  # the server's last words may still be on their way
                continue
            data = source.take() if is_flushed else None
            if data is None:
                masks[source if is_flushed else sink] |= select.POLLIN if is_flushed else select.POLLOUT
                continue
            is_idle = False
            if not data:
                sink.end()
                del sinks[source]
            elif source is client and has_replied and is_new_request(data):
                client.unread(data)
                return server in sinks
            else:
                has_replied |= source is server
                sink.queue(data)
        if is_idle and sinks:
            wait([(wire.socket, mask) for wire, mask in masks.items()], client.stop)
    return False
