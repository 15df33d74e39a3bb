"""Whether a program only waits for us, in all of its branches. Only then can it leave memory and lose nothing.

What we cannot account for counts as work, so such a program just stays loaded.
"""

import asyncio
import gc
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import anyio


class Unloading(asyncio.CancelledError):
    """Ends a run that will be made again. It is a cancellation, so `except Exception` lets it pass."""


def _awaiting(task: "asyncio.Task[Any]") -> Iterator[Any]:
    coroutine: Any = task.get_coro()
    while hasattr(coroutine, "cr_await"):
        yield coroutine
        coroutine = coroutine.cr_await


def _has_timeout(task: "asyncio.Task[Any]") -> bool:
    """An `async with` leaves its manager's `__aexit__` on the frame."""
    managers = (getattr(each, "__self__", None) for frame in _awaiting(task) for each in gc.get_referents(frame))
    return any(isinstance(each, asyncio.Timeout) and each.when() is not None for each in managers)


def _only_joins(task: "asyncio.Task[Any]", others: "set[asyncio.Task[Any]]") -> bool:
    innermost, waiter = [None, *_awaiting(task)][-1], getattr(task, "_fut_waiter", None)
    if innermost is None or waiter is None or waiter.done():
        return False
    if innermost.__qualname__ == "TaskGroup.__aexit__":
        return True
    joined = getattr(waiter, "_children", [waiter])  # of asyncio.gather
    if innermost.__qualname__ == "_wait" and innermost.cr_frame.f_locals.get("timeout", 0) is None:  # asyncio.wait
        joined = innermost.cr_frame.f_locals["fs"]
    return all(each in others or each.done() for each in joined)


def _context_of(task: "asyncio.Task[Any]") -> Context:
    """`Task.get_context` needs Python 3.12."""
    return next((each for each in gc.get_referents(task) if isinstance(each, Context)), Context())


class Branches:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.Lock()
        self._tasks: list[asyncio.Task[Any] | None] = []
        self._threads_at_work = 1
        self.waiting = 0
        """How many calls and waits it is in."""
        self.turns: set[object] = set()
        """Those that an adapter has under way. One that is cut off is paid for twice."""

    def check(self) -> None:
        if self.closed:
            raise Unloading

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        self.turns.add(turn := object())
        try:
            yield
        finally:
            self.turns.discard(turn)

    @contextmanager
    def task_waits(self) -> Iterator[None]:
        task = asyncio.current_task() if anyio.current_effective_deadline() == math.inf else None
        with self._counted():
            self._tasks.append(task)
            try:
                yield
            finally:
                self._tasks.remove(task)

    @contextmanager
    def thread_waits(self, *, is_ours: bool) -> Iterator[None]:
        with self._counted():
            self.add_threads(-is_ours)
            try:
                yield
            finally:
                self.add_threads(is_ours)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        with self._lock:
            self.waiting += 1
        try:
            yield
        finally:
            with self._lock:
                self.waiting -= 1

    def add_threads(self, count: int) -> None:
        with self._lock:
            self._threads_at_work += count

    @property
    def threads_only_wait(self) -> bool:
        return self._threads_at_work == 0

    def tasks_only_wait(self, is_its_own: Callable[[Context], bool]) -> bool:
        """On the program's loop."""
        tasks = {task for task in asyncio.all_tasks() if is_its_own(_context_of(task))}
        waiting = set(self._tasks)
        return all((task in waiting or _only_joins(task, tasks)) and not _has_timeout(task) for task in tasks)
