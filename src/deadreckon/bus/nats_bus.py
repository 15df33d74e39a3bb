"""The bus over NATS: requests, subscriptions, and getting both back after the connection is lost.

Reconnecting is done here and not by the library: it would send buffered publishes late, give up after
sixty tries, and never learn that the embedded server came back on another port.
"""

import os
import random
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import anyio

from deadreckon.bus.logins import Login
from deadreckon.bus.nats_link import FAILURES, NatsLink, Receiver
from deadreckon.bus.ports import Message, NoAnswer, NoResponders
from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.waiting import Latch, Mailbox
from deadreckon.errors import Forbidden, Unauthenticated, Unavailable, UsageError
from deadreckon.schemas import subjects

_HEADER_ALLOWANCE_BYTES = 1024
_BACKLOG_MESSAGES = 16_384
_NO_RESPONDERS = "503"
# An executor asks these in each turn, and prefers those of its own process. Neither asks the server who is calling.
_TAKEN_DIRECTLY = subjects.work("agent", ""), subjects.work("snapshotter", "")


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


@dataclass(eq=False)
class _Listener:
    subject: str
    queue: str
    receiver: Receiver
    subscription: Any = None

    async def attach(self, link: NatsLink) -> None:
        self.subscription = await link.listen(self.subject, self.queue, self.receiver)


class _Request(Latch):
    def __init__(self, subject: str, is_last: Callable[[Message], bool] = lambda _: True) -> None:
        super().__init__()
        self.subject, self._is_last = subject, is_last
        self.replies: list[Message] = []
        self.complete = False
        self.error: Exception | None = None

    def receive(self, reply: Message) -> None:
        if not self.complete:
            self.replies.append(reply)
            self.complete = self._is_last(reply)
        if self.complete:
            self.open()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.open()


class NatsBus:
    def __init__(self, locate: Callable[[], Awaitable[str]], login: Login | None = None) -> None:
        self._locate, self._login = locate, login or Login()
        self._link: NatsLink | None = None
        self._listeners: list[_Listener] = []
        self._direct: dict[str, Receiver] = {}
        """By subject: our own listeners that need not hear us through the server."""
        self._requests: dict[str, _Request] = {}
        """By the subject that their replies come to."""
        self._inbox = self._address = self._cause = ""
        self.server_version = ""
        self.reconnections = -1
        self.feeds: str | None = None
        """For a token that sees only its own tasks: the prefix under which control repeats what is said of them."""

    @property
    def connected(self) -> bool:
        return self._link is not None and self._link.is_connected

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
        link = NatsLink(self._forbid)
        try:
            with anyio.fail_after(10):
                await link.open(url, self._login.options)
                inbox = link.new_inbox()
                await link.listen(f"{inbox}.*", "", self._hand_over)
                for listener in self._listeners:
                    await listener.attach(link)
        except FAILURES as error:
            return link.error or error
        version = link.connected_server_version
        self.server_version = f"{version.major}.{version.minor}.{version.patch}"
        self._link, self._inbox, self._cause = link, inbox, ""
        self.reconnections += 1
        return None

    def _hand_over(self, reply: Message) -> None:
        if (request := self._requests.get(reply.subject)) is not None:
            request.receive(reply)

    def _forbid(self, subject: str) -> None:
        for request in self._requests.values():
            if request.subject.lower() == subject.lower():
                request.fail(Forbidden(f"the NATS server does not let this login publish to {request.subject}"))

    async def stay_connected(self) -> None:
        while True:
            if self._link is not None:
                await self._link.lost.wait()
            self._link = None
            for listener in self._listeners:
                listener.subscription = None
            for request in self._requests.values():
                request.fail(self.down())
            backoff = Backoff(0.02, 0.5)
            while self._link is None:
                await backoff.sleep()
                try:
                    await self.connect()
                except (Unavailable, Unauthenticated) as error:
                    self._cause = f": {error}" if isinstance(error, Unauthenticated) else ""

    async def close(self) -> None:
        if self._link is not None:
            with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
                await self._link.close()

    def down(self) -> Unavailable:
        return Unavailable(f"the connection to the NATS server at {self._address} is down{self._cause}")

    def check(self, size: int = 0) -> NatsLink:
        """Raises unless a message of this size can be sent now."""
        if self._link is None or not self._link.is_connected:
            raise self.down()
        # The library counts only the body, and the server answers an excess by dropping the connection.
        if size + _HEADER_ALLOWANCE_BYTES > self._link.max_payload:
            raise UsageError(f"a message of {size} bytes is past the server's limit of {self._link.max_payload}")
        return self._link

    def send(self, subject: str, data: bytes, headers: dict[str, str] | None = None, reply: str = "") -> None:
        link = self.check(len(data))
        if (receiver := self._hand_over if subject in self._requests else self._direct.get(subject)) is not None:
            return receiver(Message(subject, data, reply, headers or {}))
        try:
            return link.send(subject, data, reply, headers)
        except FAILURES:
            raise self.down() from None

    async def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        with suppress(Unavailable):
            self.send(subject, data, headers)

    async def request(self, subject: str, data: bytes, timeout: float, headers: dict[str, str] | None = None) -> bytes:
        request = _Request(subject)
        await self._ask(request, data, timeout, headers)
        if not request.complete:
            raise request.error or NoAnswer(f"{subject} at {self._address} gave no answer in {timeout:g} s")
        if request.replies[0].headers.get("Status") == _NO_RESPONDERS:
            raise NoResponders(f"nothing serves {subject} at {self._address}")
        return request.replies[0].data

    async def gather(
        self, subject: str, data: bytes, timeout: float, is_last: Callable[[Message], bool]
    ) -> list[Message]:
        """A request that has many replies."""
        request = _Request(subject, is_last)
        await self._ask(request, data, timeout)
        if not request.complete:
            raise request.error or NoAnswer(f"{subject} at {self._address} did not finish its answer")
        return request.replies

    async def poll(self, subject: str, data: bytes, seconds: float) -> list[Message]:
        request = _Request(subject, lambda reply: reply.headers.get("Status") == _NO_RESPONDERS)
        await self._ask(request, data, seconds)
        if isinstance(request.error, Forbidden):
            raise request.error
        return [reply for reply in request.replies if reply.data]

    async def _ask(self, request: _Request, data: bytes, timeout: float, headers: dict[str, str] | None = None) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        inbox = f"{self._inbox}.{os.urandom(8).hex()}"  # who answers one request cannot guess the next
        self._requests[inbox] = request
        try:
            self.send(request.subject, data, headers, inbox)
            await request.wait(timeout)
        finally:
            del self._requests[inbox]

    @asynccontextmanager
    async def subscribe(self, subject: str, queue: str = "") -> AsyncIterator[AsyncIterator[Message]]:
        # Dropping is safe: a delivery only wakes, and a request is sent again.
        messages = Mailbox[Message](_BACKLOG_MESSAGES)
        listener = _Listener(subjects.under(self.feeds, subject) if self.feeds else subject, queue, messages.put)
        self._listeners.append(listener)
        if queue and subject.startswith(_TAKEN_DIRECTLY):
            self._direct.setdefault(listener.subject, listener.receiver)
        try:
            with suppress(Unavailable, *FAILURES):
                await listener.attach(self.check())
                await self.check().flush(5)  # from here on, other connections reach it too
            yield messages
        finally:
            self._listeners.remove(listener)
            if self._direct.get(listener.subject) is listener.receiver:
                del self._direct[listener.subject]
            if self._link is not None and listener.subscription is not None:
                await self._link.leave(listener.subscription)
