"""Waits on asyncio's own futures, for the paths that every turn takes. anyio's cost several times as much."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class Latch:
    """An event that one task waits for."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[None] = self._loop.create_future()

    @property
    def is_over(self) -> bool:
        """It is open, or its waiter was cancelled."""
        return self._future.done()

    def open(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    def open_from_thread(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self.open)

    async def wait(self, timeout: float | None = None) -> None:
        """Returns at the timeout too."""
        timer = None if timeout is None else self._loop.call_later(timeout, self.open)
        try:
            await self._future
        finally:
            if timer is not None:
                timer.cancel()


class Mailbox(Generic[T]):
    """A queue that one task reads. What comes while it is full is dropped."""

    def __init__(self, capacity: float = float("inf")) -> None:
        self._items: deque[T] = deque()
        self._capacity = capacity
        self._arrival: Latch | None = None

    def put(self, item: T) -> None:
        if len(self._items) < self._capacity:
            self._items.append(item)
        if self._arrival is not None:
            self._arrival.open()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            self._arrival = Latch()
            await self._arrival.wait()
        return self._items.popleft()


async def awaited(future: Future[T]) -> T:
    """If we are cancelled, so is the future."""
    if not future.done():
        done = Latch()
        future.add_done_callback(lambda _: done.open_from_thread())
        try:
            await done.wait()
        finally:
            future.cancel()
    return future.result()


_running_elsewhere: set["asyncio.Task[Any]"] = set()


async def on_loop(
    loop: asyncio.AbstractEventLoop, function: Callable[[], Coroutine[Any, Any, T]], context: Context
) -> "asyncio.Task[T]":
    """Run it on another thread's loop, and give its task once that is done. If we are cancelled, it runs on."""
    done, ended = Latch(), []

    def start() -> None:
        _running_elsewhere.add(task := loop.create_task(function()))
        task.add_done_callback(tell)

    def tell(task: "asyncio.Task[T]") -> None:
        _running_elsewhere.discard(task)
        ended.append(task)
        done.open_from_thread()

    loop.call_soon_threadsafe(start, context=context)
    await done.wait()
    return ended.pop()
