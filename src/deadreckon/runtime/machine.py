"""The real clock, randomness and threads."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import cached_property
from typing import Any, TypeVar

from deadreckon.concurrency.waiting import awaited, on_loop
from deadreckon.host import WORK_THREAD, processes, system
from deadreckon.schemas.values import Clock

T = TypeVar("T")

_offloaded: ContextVar[list[Future[Any]]] = ContextVar("offloaded")


def _in_daemon_thread(function: Callable[[], T]) -> Future[T]:
    """Not a pool: a tool must not starve other work, block our exit, or find what another left in its thread."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=run, name=WORK_THREAD, daemon=True).start()
    return result


class _ToolLoop(asyncio.SelectorEventLoop):
    """Cancelling the wait for a thread leaves it running, and it may still send. So each is noted."""

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> "asyncio.Future[T]":  # type: ignore[override]
        future = executor.submit(func, *args) if executor else _in_daemon_thread(lambda: func(*args))
        _offloaded.get([]).append(future)
        return asyncio.wrap_future(future, loop=self)


class RealMachine:
    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def clock(self) -> Clock:
        return system.steady_clock(self.now)

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    async def in_thread(self, function: Callable[[], T]) -> T:
        return await awaited(_in_daemon_thread(function))

    def has_children_since(self, moment: float) -> bool:
        return bool(processes.children_since(moment))

    async def has_processes(self, owner: str) -> bool:
        return bool(await self.in_thread(lambda: processes.owned(owner)))

    async def end_processes(self, owner: str) -> None:
        await self.in_thread(lambda: processes.end(owner))

    @cached_property
    def _tool_loop(self) -> asyncio.AbstractEventLoop:
        """A loop of its own, so that a coroutine that blocks cannot silence our heartbeat."""
        loop = _ToolLoop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    async def in_tool_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            started: list[Future[Any]] = []
            _offloaded.set(started)
            try:
                return await function()
            finally:
                if started:
                    await asyncio.gather(*map(asyncio.wrap_future, started), return_exceptions=True)

        return (await on_loop(self._tool_loop, run, copy_context())).result()
