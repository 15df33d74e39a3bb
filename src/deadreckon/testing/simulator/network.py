"""The bus and the stream in memory. They pass the same contract suite as NATS."""

import asyncio
import itertools
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import lru_cache
from typing import Any, Literal

import anyio

from deadreckon.bus.ports import Conflict, Message, NoAnswer, NoResponders, Stored
from deadreckon.concurrency.waiting import Mailbox
from deadreckon.errors import Unavailable
from deadreckon.log.marks import Marks
from deadreckon.schemas import subjects

_HOP_SECONDS = 0.0005

AppendHook = Callable[[Literal["before", "after"], str], None]


class Subscription(Mailbox[Any]):
    def __init__(self, connection: "Connection", subject: str, queue: str) -> None:
        super().__init__()
        self.connection, self.subject, self.queue = connection, subject, queue


@lru_cache(maxsize=4096)
def _fits(wildcard: str, subject: str) -> bool:
    pattern, tokens = wildcard.split("."), subject.split(".")
    long_enough = len(tokens) >= len(pattern) if pattern[-1] == ">" else len(tokens) == len(pattern)
    return long_enough and all(wanted in ("*", ">", token) for wanted, token in zip(pattern, tokens, strict=False))


class Network:
    """What a NATS server holds."""

    def __init__(self) -> None:
        self.messages: dict[str | None, list[Stored]] = {None: []}
        self.literal: dict[str, list[Subscription]] = {}
        self.wild: list[Subscription] = []
        self.loses_deliveries = False
        self.last_seq = 0
        self.numbers = itertools.count()
        self.restarts = 0

    def lose(self, first: int, last: int | None = None) -> None:
        """The server starts again without these sequences. If they were its newest, it gives them out anew."""
        for messages in self.messages.values():
            messages[:] = [stored for stored in messages if not first <= stored.seq <= (last or self.last_seq)]
        self.last_seq = self.messages[None][-1].seq if self.messages[None] else 0
        self.restarts += 1

    def route(self, subject: str, item: object) -> int:
        """Returns how many got it."""
        receivers: list[Subscription] = []
        groups: dict[str, list[Subscription]] = {}
        for each in (*self.literal.get(subject, ()), *(w for w in self.wild if _fits(w.subject, subject))):
            if each.connection.up:
                (groups.setdefault(each.queue, []) if each.queue else receivers).append(each)
        receivers += [group[next(self.numbers) % len(group)] for group in groups.values()]
        for receiver in receivers:
            self.deliver(receiver, item)
        return len(receivers)

    def deliver(self, receiver: Subscription, item: object) -> None:
        receiver.put(item)

    def connect(self) -> "Connection":
        return Connection(self)

    def store(self, task: str, data: bytes) -> int:
        """Unguarded, as anyone with the right to publish could."""
        own = self.messages.setdefault(task, [])
        self.last_seq += 1
        stored = Stored(task, self.last_seq, data)
        if not self.loses_deliveries:
            self.route(subjects.committed(task), stored._replace(previous=own[-1].seq if own else 0))
        own.append(stored)
        self.messages[None].append(stored)
        return stored.seq


class Connection:
    """One process's bus and stream."""

    shows_all = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self.up = True
        self.marks: Marks | None = None
        self.on_append: list[AppendHook] = []
        """A hook may take the connection down, or raise, to lose a request or its acknowledgement."""

    @property
    def connected(self) -> bool:
        return self.up

    @property
    def reconnections(self) -> int:
        return self._network.restarts

    def _check(self) -> None:
        if not self.up:
            raise Unavailable("the connection is down")

    async def _hop(self) -> None:
        await asyncio.sleep(_HOP_SECONDS)
        self._check()

    @contextmanager
    def _listen(self, subject: str, queue: str = "") -> Iterator[Subscription]:
        network, subscription = self._network, Subscription(self, subject, queue)
        peers = network.wild if "*" in subject or ">" in subject else network.literal.setdefault(subject, [])
        peers.append(subscription)
        try:
            yield subscription
        finally:
            peers.remove(subscription)
            if not peers:
                network.literal.pop(subject, None)

    async def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        await asyncio.sleep(0)
        if self.up:
            self._network.route(subject, Message(subject, data, headers=headers or {}))

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes:
        await self._hop()
        inbox = f"{subjects.INBOX_PREFIX}{next(self._network.numbers)}"
        with self._listen(inbox) as replies:
            if not self._network.route(subject, Message(subject, data, inbox)):
                raise NoResponders(f"nothing serves {subject}")
            timer = asyncio.get_running_loop().call_later(timeout, replies.put, None)
            try:
                if (reply := await anext(replies)) is not None:
                    return bytes(reply.data)
            finally:
                timer.cancel()
        self._check()
        raise NoAnswer(f"{subject} gave no answer")

    async def poll(self, subject: str, data: bytes, seconds: float) -> list[Message]:
        await self._hop()
        inbox = f"{subjects.INBOX_PREFIX}{next(self._network.numbers)}"
        answers: list[Message] = []
        with self._listen(inbox) as replies, anyio.move_on_after(seconds):
            while answers or self._network.route(subject, Message(subject, data, inbox)):
                answers.append(await anext(replies))
        return answers

    @asynccontextmanager
    async def subscribe(self, subject: str, queue: str = "") -> AsyncIterator[AsyncIterator[Message]]:
        with self._listen(subject, queue) as messages:
            yield messages

    @asynccontextmanager
    async def deliveries(self, task: str | None) -> AsyncIterator[AsyncIterator[Stored]]:
        with self._listen(subjects.committed(task or subjects.EVERY)) as stored:
            yield stored

    def _pass(self, moment: Literal["before", "after"], event_type: str) -> None:
        for hook in list(self.on_append):
            hook(moment, event_type)
        self._check()

    def _store(self, task: str, data: bytes, expected: int) -> int:
        own = self._network.messages.get(task)
        if expected != (own[-1].seq if own else 0):
            raise Conflict
        return self._network.store(task, data)

    async def append(self, task: str, data: bytes, event_type: str, expected: int) -> int:
        restarts = self._network.restarts
        await self._hop()
        if restarts != self._network.restarts:
            raise Unavailable("the connection is down")
        self._pass("before", event_type)
        seq = self._store(task, data, expected)
        self._pass("after", event_type)
        await self._hop()
        return seq

    async def read(self, task: str | None, after: int, limit: int = 4096) -> list[Stored]:
        await self._hop()
        messages = self._network.messages.get(task, [])
        start = bisect_right(messages, after, key=lambda stored: stored.seq)
        return messages[start : start + limit]

    async def last(self, task: str | None) -> Stored | None:
        await self._hop()
        return next(reversed(self._network.messages.get(task, [])), None)

    async def lasts(self, tasks: Sequence[str]) -> list[Stored]:
        await self._hop()
        found = (own[-1] for task in tasks if (own := self._network.messages.get(task)))
        return sorted(found, key=lambda stored: stored.seq)

    async def tasks(self, only: str | None = None) -> dict[str, int]:
        await self._hop()
        messages = self._network.messages if only is None else {only: self._network.messages.get(only, [])}
        return {task: len(own) for task, own in messages.items() if task and own and (subjects.is_name(task) or only)}

    async def gaps(self) -> int:
        await self._hop()
        return self._network.last_seq - len(self._network.messages[None])

    async def remove(self, seq: int, *, overwrite: bool = True) -> None:
        await self._hop()
        for messages in self._network.messages.values():
            messages[:] = [stored for stored in messages if stored.seq != seq]

    async def replicas(self) -> tuple[int, int]:
        return 1, 1
