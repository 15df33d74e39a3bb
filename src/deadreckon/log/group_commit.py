"""Lets appends of different tasks share an fsync, when enough of them wait for the disk."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from deadreckon.concurrency.waiting import Latch
from deadreckon.errors import Unavailable

# The server stages a batch on disk, which costs about as much as this many single appends.
SMALLEST_BATCH = 12
_LARGEST_BATCH = 256
_BATCH_BYTES = 4 * 1024 * 1024
# Enough to keep the disk busy. More would only wait in the server, where they cannot be gathered.
_IN_FLIGHT = 4


class Append(NamedTuple):
    task: str
    data: bytes
    event_type: str
    expected: int


StoreOne = Callable[[Append], Awaitable[int]]
StoreAll = Callable[[Sequence[Append]], Awaitable[int | None]]
"""Stores all or none, and returns the sequence of the first, or None if the server said that it stored none."""


@dataclass(eq=False)
class _Waiter:
    append: Append
    turn: Latch = field(default_factory=Latch)
    has_slot: bool = False
    seq: int | None = None
    error: Unavailable | None = None


class GroupCommit:
    def __init__(self, store_one: StoreOne, store_all: StoreAll) -> None:
        self._store_one, self._store_all = store_one, store_all
        self._waiting: deque[_Waiter] = deque()
        self._in_flight = 0
        self._batch: asyncio.Task[None] | None = None

    async def append(self, append: Append) -> int:
        if self._in_flight < _IN_FLIGHT and self._batch is None and not self._waiting:
            self._in_flight += 1
        elif (waiter := await self._wait(append)).error is not None:
            raise waiter.error
        elif waiter.seq is not None:
            return waiter.seq
        try:
            return await self._store_one(append)
        finally:
            self._free_slot()

    async def _wait(self, append: Append) -> _Waiter:
        self._waiting.append(waiter := _Waiter(append))
        try:
            await waiter.turn.wait()
        except BaseException:
            if waiter.has_slot:
                self._free_slot()
            elif waiter in self._waiting:
                self._waiting.remove(waiter)
            raise
        return waiter

    def _free_slot(self) -> None:
        self._in_flight -= 1
        self._advance()

    def _admit(self, waiter: _Waiter) -> None:
        if not waiter.turn.is_over:  # else its caller was cancelled, and would never free the slot
            waiter.has_slot, self._in_flight = True, self._in_flight + 1
            waiter.turn.open()

    def _advance(self) -> None:
        while self._waiting and self._batch is None:
            if len(self._waiting) >= SMALLEST_BATCH:
                # A task of its own, since the caller that would send it may be cancelled.
                self._batch = asyncio.create_task(self._commit())
            elif self._in_flight < _IN_FLIGHT:
                self._admit(self._waiting.popleft())
            else:
                return

    def _gather(self) -> list[_Waiter]:
        """One append a task, so that each has its guard checked against what is stored."""
        gathered: dict[str, _Waiter] = {}
        size = 0
        while self._waiting and len(gathered) < _LARGEST_BATCH and size < _BATCH_BYTES:
            waiter = self._waiting.popleft()
            size += len(waiter.append.data)
            if gathered.setdefault(waiter.append.task, waiter) is not waiter:
                self._admit(waiter)
        return list(gathered.values())

    async def _commit(self) -> None:
        waiters = self._gather()
        try:
            if waiters and (first := await self._store_all([waiter.append for waiter in waiters])) is not None:
                for seq, waiter in enumerate(waiters, first):
                    waiter.seq = seq
        except Unavailable as error:
            for waiter in waiters:
                waiter.error = error
        finally:
            for waiter in waiters:
                # One stale guard turns the whole batch down, and the server does not say which.
                self._admit(waiter) if waiter.seq is None and waiter.error is None else waiter.turn.open()
            self._batch = None
            self._advance()
