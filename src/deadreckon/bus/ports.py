"""The interfaces behind which the real world sits, so that a simulator can drive the real services."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol, TypeVar

from deadreckon.errors import Unavailable
from deadreckon.log.marks import Marks
from deadreckon.schemas.values import Clock

T = TypeVar("T")


class NoResponders(Unavailable):
    """Nobody listens on the subject."""


class NoAnswer(Unavailable):
    """The request was sent, and may yet be acted on."""


class Conflict(Exception):
    """The append was not stored by this call, because the task's last message is not the expected one."""


class LogRefused(Unavailable):
    """The server is up but stores nothing, as when its disk is full."""


class Message(NamedTuple):
    subject: str
    data: bytes
    reply: str = ""
    headers: Mapping[str, str] = {}


class Bus(Protocol):
    @property
    def connected(self) -> bool: ...

    @property
    def reconnections(self) -> int:
        """After each, the server may have less than it had."""

    async def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        """At most once. While the connection is down the message is dropped."""

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes: ...

    async def poll(self, subject: str, data: bytes, seconds: float) -> list[Message]:
        """Ask everyone who listens, and take the answers that come in this time."""

    def subscribe(self, subject: str, queue: str = "") -> AbstractAsyncContextManager[AsyncIterator[Message]]: ...


class Stored(NamedTuple):
    task: str
    seq: int
    data: bytes
    previous: int | None = None
    """In a delivery, the stream sequence of the task's message before this one."""


class Stream(Protocol):
    """The event stream. Where `task` is None, all tasks are meant."""

    marks: Marks | None
    """This home's own record of how far the stream has come. None for a process that may not append."""

    @property
    def shows_all(self) -> bool:
        """False for a token that sees only its own tasks."""

    async def append(self, task: str, data: bytes, event_type: str, expected: int) -> int:
        """Store durably if the task's last message has sequence `expected` (0 for none). Returns the new one."""

    async def read(self, task: str | None, after: int, limit: int = 4096) -> list[Stored]:
        """The next page, in order. It may come from a replica that lags."""

    async def last(self, task: str | None) -> Stored | None:
        """The newest message, as the leader knows it."""

    async def lasts(self, tasks: Sequence[str]) -> list[Stored]:
        """The newest message of each of up to 1,000 tasks, oldest first. None is older than what the leader had."""

    async def tasks(self, only: str | None = None) -> dict[str, int]:
        """How many messages each has, as the leader knows it."""

    async def gaps(self) -> int:
        """How many sequences up to the newest have no message. Only an erasure or a loss changes that."""

    async def remove(self, seq: int, *, overwrite: bool = True) -> None:
        """For the janitor alone. Harmless if the message is gone."""

    async def replicas(self) -> tuple[int, int]:
        """How many copies are up to date, and how many there should be."""

    def deliveries(self, task: str | None) -> AbstractAsyncContextManager[AsyncIterator[Stored]]:
        """Messages as they are stored. Any may be lost, repeated or late."""


class Machine(Protocol):
    """Time of day, chance and threads. Sleeps and timeouts go through the event loop."""

    def now(self) -> float: ...

    def monotonic(self) -> float:
        """For durations. Any thread may ask."""

    def clock(self) -> Clock: ...

    def random_bytes(self, count: int) -> bytes: ...

    async def in_thread(self, function: Callable[[], T]) -> T:
        """If the caller is cancelled, the function runs on and its result is dropped."""

    def has_children_since(self, moment: float) -> bool:
        """Whether a process that a tool may have started or used since then still lives."""

    async def has_processes(self, owner: str) -> bool:
        """Whether something that carries this tag still lives."""

    async def end_processes(self, owner: str) -> None:
        """End what carries this tag, with its descendants."""

    async def in_tool_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        """Like `in_thread`, for a user's coroutine. It ends only when the threads that it started have."""
