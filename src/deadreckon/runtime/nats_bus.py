"""The bus over nats-py, which no other module imports.

Reconnecting is done here and not by the library: it would send buffered publishes late, give up after
sixty tries, and never learn that the embedded server came back on another port.
"""

import logging
import math
import random
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from string import whitespace
from typing import Any
from urllib.parse import urlsplit

import anyio
import nats.errors
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from deadreckon.errors import Forbidden, Unauthenticated, Unavailable, UsageError
from deadreckon.runtime.logins import Login
from deadreckon.runtime.ports import Message, NoAnswer, NoResponders

logger = logging.getLogger(__name__)
# nats-py starts TLS in a way that draws this warning at every close.
logging.getLogger("asyncio").addFilter(lambda record: "from eof_received()" not in str(record.msg))

_HEADER_ALLOWANCE_BYTES = 1024
_BACKLOG_MESSAGES = 16_384
_VIOLATION = re.compile(r'permissions violation for publish to "([^"]+)"', re.I)
_OPTIONS: dict[str, Any] = {
    "allow_reconnect": False,
    "max_reconnect_attempts": 1,
    "reconnect_time_wait": 0,
    # A node that hangs must be left well within a lease time.
    "ping_interval": 1,
    "max_outstanding_pings": 3,
}


def redacted(urls: str) -> str:
    return ",".join(url.rpartition("@")[2] for url in urls.split(","))


def check_url(urls: str) -> None:
    for url in map(str.strip, urls.split(",")):
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"nats://{url}")
            if parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0 and " " not in url:
                continue
        raise UsageError(
            f"nats_url ({redacted(url)}) is not a NATS address. Write it as nats://USER:PASSWORD@HOST:PORT."
        )


def _message(raw: Msg) -> Message:
    return Message(raw.subject, raw.data, raw.reply, raw.headers or {})


class _Client(Client):
    """Left to itself, the library flushes into a broken connection, fails or hangs there, and never calls back."""

    def __init__(self) -> None:
        super().__init__()
        self.lost = anyio.Event()

    async def _process_op_err(self, e: Exception) -> None:
        self._pending, self._pending_data_size = [], 0
        self.lost.set()
        await super()._process_op_err(e)

    @staticmethod
    def _parse_header_lines(raw: bytes) -> dict[str, str]:
        """The library's own looks at each character of each name, which slows a long read of the stream."""
        lines = [line.partition(":") for line in raw.decode(errors="replace").split("\r\n")]
        return {name.strip(whitespace): value.strip(whitespace) for name, colon, value in lines if colon}


@dataclass(eq=False)
class _Listener:
    subject: str
    queue: str
    sink: MemoryObjectSendStream[Message]
    subscription: Subscription | None = None

    async def attach(self, client: Client) -> None:
        self.subscription = await client.subscribe(self.subject, self.queue, cb=self._deliver)

    async def _deliver(self, raw: Msg) -> None:
        # Dropping is safe: a delivery only wakes, and a request is sent again.
        with suppress(anyio.WouldBlock, anyio.BrokenResourceError, anyio.ClosedResourceError):
            self.sink.send_nowait(_message(raw))


class NatsBus:
    def __init__(self, locate: Callable[[], Awaitable[str]], login: Login | None = None) -> None:
        self._locate, self._login = locate, login or Login()
        self._client: Client | None = None
        self._lost = anyio.Event()
        self._listeners: list[_Listener] = []
        self._requests: dict[anyio.CancelScope, str] = {}
        self._forbidden: set[str] = set()
        self._address = self._cause = ""
        self.server_version = ""

    @property
    def connected(self) -> bool:
        return self._client is not None and self._client.is_connected

    async def connect(self) -> None:
        urls = await self._locate()
        self._address, errors = redacted(urls), []
        for url in random.sample(urls.split(","), k=urls.count(",") + 1):
            if (error := await self._try(url.strip())) is None:
                return
            errors.append(error)
        if any("authorization" in str(error).lower() for error in errors):
            raise Unauthenticated(
                f"the NATS server at {self._address} refused our login (Authorization Violation). {self._login.remedy}"
            )
        remedy = "Check that it runs and that DEADRECKON_NATS_URL is right; unset that to use the embedded server."
        if any(isinstance(error, ssl.SSLError) for error in errors):
            remedy = "Set DEADRECKON_NATS_CA to its authority's certificate, and call it by a name that its own has."
        cause = max(map(str, errors), key=len) or "it does not answer"
        raise Unavailable(f"cannot reach the NATS server at {self._address}: {cause}. {remedy}")

    async def _try(self, url: str) -> Exception | None:
        client = _Client()
        lost = client.lost
        errors: list[Exception] = []

        async def on_error(error: Exception) -> None:
            errors[:] = [error]
            logger.debug("NATS: %s", error)
            if match := _VIOLATION.search(str(error)):  # the request itself would only time out
                self._forbidden.add(match[1].lower())
                for scope in [scope for scope, subject in self._requests.items() if self._is_forbidden(subject)]:
                    scope.cancel()

        async def on_closed() -> None:
            lost.set()

        try:
            with anyio.fail_after(10):
                callbacks: dict[str, Any] = {"error_cb": on_error, "closed_cb": on_closed, "disconnected_cb": on_closed}
                await client.connect([url], **(_OPTIONS | callbacks | self._login.options))
                for listener in list(self._listeners):
                    await listener.attach(client)
                for listener in [listener for listener in self._listeners if listener.subscription is None]:
                    await listener.attach(client)
        except (nats.errors.Error, OSError) as error:
            return errors[0] if errors else error
        version = client.connected_server_version
        self.server_version = f"{version.major}.{version.minor}.{version.patch}"
        self._client, self._lost, self._cause, self._forbidden = client, lost, "", set()
        return None

    def _is_forbidden(self, subject: str) -> bool:
        return subject.lower() in self._forbidden

    def _refuse_if_forbidden(self, subject: str) -> None:
        if self._is_forbidden(subject):
            self._forbidden.discard(subject.lower())
            raise Forbidden(f"the NATS server does not let this login publish to {subject}")

    async def stay_connected(self) -> None:
        while True:
            await self._lost.wait()
            self._client = None
            for listener in self._listeners:
                listener.subscription = None
            for scope in self._requests:
                scope.cancel()
            delay = 0.02
            while self._client is None:
                await anyio.sleep(delay)
                delay = min(2 * delay, 0.5)
                try:
                    await self.connect()
                except (Unavailable, Unauthenticated) as error:
                    self._cause = f": {error}" if isinstance(error, Unauthenticated) else ""

    async def close(self) -> None:
        if self._client is not None:
            with anyio.move_on_after(1, shield=True), suppress(nats.errors.Error, OSError):
                await self._client.close()

    def down(self) -> Unavailable:
        return Unavailable(f"the connection to the NATS server at {self._address} is down{self._cause}")

    def _connected(self, size: int = 0) -> Client:
        if self._client is None or not self._client.is_connected:
            raise self.down()
        # The library counts only the body, and the server answers an excess by dropping the connection.
        if size + _HEADER_ALLOWANCE_BYTES > self._client.max_payload:
            raise UsageError(f"a message of {size} bytes is past the server's limit of {self._client.max_payload}")
        return self._client

    async def publish(self, subject: str, data: bytes, reply: str = "") -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()  # the library's publish can swallow a cancellation
        with suppress(Unavailable, nats.errors.Error, OSError):
            await self._connected(len(data)).publish(subject, data, reply)

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes:
        return (await self.exchange(subject, data, timeout)).data

    async def exchange(
        self, subject: str, data: bytes, timeout: float, headers: Mapping[str, str] | None = None
    ) -> Message:
        await anyio.lowlevel.checkpoint_if_cancelled()
        client = self._connected(len(data))
        with anyio.CancelScope() as scope:
            self._requests[scope] = subject
            try:
                return _message(await client.request(subject, data, timeout, headers=dict(headers or {}) or None))
            except nats.errors.NoRespondersError:
                raise NoResponders(f"nothing serves {subject} at {self._address}") from None
            except TimeoutError:
                raise NoAnswer(f"{subject} at {self._address} gave no answer in {timeout:g} s") from None
            except (nats.errors.Error, OSError):
                pass
            finally:
                del self._requests[scope]
        self._refuse_if_forbidden(subject)
        raise self.down()

    async def gather(
        self, subject: str, data: bytes, timeout: float, is_last: Callable[[Message], bool]
    ) -> list[Message]:
        """A request that has many replies."""
        replies = await self._collect(subject, data, timeout, is_last)
        if not replies or not is_last(replies[-1]):
            raise NoAnswer(f"{subject} at {self._address} did not finish its answer")
        return replies

    async def poll(self, subject: str, data: bytes, seconds: float) -> list[Message]:
        replies = await self._collect(subject, data, seconds, lambda reply: reply.headers.get("Status") == "503")
        return [reply for reply in replies if reply.data]

    async def _collect(
        self, subject: str, data: bytes, timeout: float, is_last: Callable[[Message], bool]
    ) -> list[Message]:
        inbox = self._connected().new_inbox()
        replies: list[Message] = []
        with anyio.move_on_after(timeout) as scope:
            self._requests[scope] = subject
            try:
                async with self._listen(inbox, "", math.inf) as messages:
                    await self.publish(subject, data, inbox)
                    while not (replies and is_last(replies[-1])):
                        try:  # a turn of the event loop for each would slow a long read
                            replies.append(messages.receive_nowait())
                        except anyio.WouldBlock:
                            replies.append(await messages.receive())
            finally:
                del self._requests[scope]
        self._refuse_if_forbidden(subject)
        return replies

    @asynccontextmanager
    async def subscribe(self, subject: str, queue: str = "") -> AsyncIterator[AsyncIterator[Message]]:
        async with self._listen(subject, queue, _BACKLOG_MESSAGES) as messages:
            with suppress(Unavailable, nats.errors.Error, OSError):
                await self._connected().flush(5)  # from here on, other connections reach it too
            yield messages

    @asynccontextmanager
    async def _listen(
        self, subject: str, queue: str, backlog: float
    ) -> AsyncIterator[MemoryObjectReceiveStream[Message]]:
        sink, source = anyio.create_memory_object_stream[Message](backlog)
        listener = _Listener(subject, queue, sink)
        self._listeners.append(listener)
        try:
            with suppress(Unavailable, nats.errors.Error, OSError):
                await listener.attach(self._connected())
            yield source
        finally:
            self._listeners.remove(listener)
            sink.close()
            source.close()
            if listener.subscription is not None:
                with anyio.move_on_after(1, shield=True), suppress(nats.errors.Error, OSError):
                    await listener.subscription.unsubscribe()
