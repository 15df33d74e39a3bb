"""One connection to a NATS server, through nats-py, which no other module imports.

The library logs in, pings and parses. Its queues are bypassed: they send late what was meant for a connection that
has broken, and each costs a turn of the event loop.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio
import nats.errors
from nats.aio.client import Client
from nats.aio.subscription import Subscription
from nats.protocol.command import hpub_cmd, pub_cmd

from deadreckon.bus.ports import Message

logger = logging.getLogger(__name__)

FAILURES = nats.errors.Error, OSError
"""What a link raises when it is down."""

Receiver = Callable[[Message], None]

_SUBJECT = re.compile(r"\S+")
_VIOLATION = re.compile(r'permissions violation for publish to "([^"]+)"', re.I)
_OPTIONS: dict[str, Any] = {
    "allow_reconnect": False,
    "max_reconnect_attempts": 1,
    "reconnect_time_wait": 0,
    # A node that hangs must be left well within a lease time.
    "ping_interval": 1,
    "max_outstanding_pings": 3,
}


def _headers(raw: bytes) -> Mapping[str, str]:
    first, *lines = raw.decode(errors="replace").split("\r\n")
    headers = {name: value.strip() for name, colon, value in [line.partition(":") for line in lines] if colon}
    _, *status = first.split(" ", 2)
    return headers | dict(zip(("Status", "Description"), status, strict=False)) if status else headers


class NatsLink(Client):
    def __init__(self, on_forbidden: Callable[[str], None]) -> None:
        super().__init__()
        self.lost = anyio.Event()
        self.error: Exception | None = None
        self._on_forbidden = on_forbidden
        self._outgoing: list[bytes] = []
        self._receivers: dict[int, Receiver] = {}

    async def open(self, url: str, options: Mapping[str, Any]) -> None:
        async def on_error(error: Exception) -> None:
            self.error = error
            logger.debug("NATS: %s", error)
            if match := _VIOLATION.search(str(error)):  # the request itself would only time out
                self._on_forbidden(match[1])

        async def on_closed() -> None:
            self.lost.set()

        callbacks: dict[str, Any] = {"error_cb": on_error, "closed_cb": on_closed, "disconnected_cb": on_closed}
        await self.connect([url], **(_OPTIONS | callbacks | dict(options)))
        # If the server pings before it has judged the login, nats-py returns a link that never works and is never lost.
        if not self.is_connected:
            await self.close()
            raise nats.errors.Error("it did not confirm the login in time")
        # nats-py starts TLS without telling asyncio's reader, which would then log a warning at every close.
        if (writer := getattr(self._transport, "_io_writer", None)) and writer.get_extra_info("ssl_object"):
            writer._protocol._over_ssl = True

    async def listen(self, subject: str, queue: str, receiver: Receiver) -> Subscription:
        """The receiver is called as each message is read, and must neither wait nor raise."""
        subscription = await self.subscribe(subject, queue)
        self._receivers[subscription._id] = receiver
        return subscription

    async def leave(self, subscription: Subscription) -> None:
        self._receivers.pop(subscription._id, None)
        with suppress(*FAILURES):
            await subscription.unsubscribe()

    def send(self, subject: str, data: bytes, reply: str, headers: Mapping[str, str] | None) -> None:
        if not _SUBJECT.fullmatch(subject):  # it could end the line, and begin another command
            raise nats.errors.BadSubjectError
        if not headers:
            return self._write(pub_cmd(subject, reply, data))
        lines = "".join([f"{name}: {' '.join(value.split())}\r\n" for name, value in headers.items()])
        return self._write(hpub_cmd(subject, reply, f"NATS/1.0\r\n{lines}\r\n".encode(), data))

    def _write(self, command: bytes) -> None:
        """What one turn of the loop writes leaves together."""
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._send_outgoing)
        self._outgoing.append(command)

    def _send_outgoing(self) -> None:
        # Nothing piles up in the transport: a server that stops reading misses our pings, and is left.
        data, self._outgoing = b"".join(self._outgoing), []
        if data and self._transport is not None:
            with suppress(RuntimeError):  # how uvloop says that the socket is closed, which the reader will find
                self._transport.write(data)

    async def close(self) -> None:
        self._send_outgoing()
        await super().close()

    async def _send_command(self, cmd: bytes) -> None:
        self._write(cmd)

    async def _flush_pending(self, force_flush: bool = False) -> None:
        self._pending_data_size = 0

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if (receiver := self._receivers.get(sid)) is not None:
            names = subject.decode(errors="replace"), reply.decode(errors="replace")
            receiver(Message(names[0], data, names[1], _headers(headers) if headers else {}))

    async def _process_op_err(self, e: Exception) -> None:
        self.lost.set()  # the library may hang in closing a broken connection, and never call back
        await super()._process_op_err(e)

    async def _send_ping(self, future: Any = None) -> None:
        self._send_outgoing()  # the answer must vouch for all that came before
        with suppress(RuntimeError):
            await super()._send_ping(future)
