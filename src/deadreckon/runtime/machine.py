"""The real clock, randomness and threads."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

_offloaded: ContextVar[list[Future[Any]]] = ContextVar("offloaded")


def _in_daemon_thread(function: Callable[[], T]) -> Future[T]:
    """Not a pool: a tool that hangs must neither starve other work nor block our exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return result


class _TrackingExecutor(ThreadPoolExecutor):
    """Cancelling `asyncio.to_thread` leaves its thread running, and that thread may still send."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = _in_daemon_thread(lambda: fn(*args, **kwargs))
        _offloaded.get([]).append(future)
        return future


class RealMachine:
    def now(self) -> float:
        return time.time()

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    async def in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(_in_daemon_thread(function))

    @cached_property
    def _tool_loop(self) -> asyncio.AbstractEventLoop:
        """A loop of its own, so that a coroutine that blocks cannot silence our heartbeat."""
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_TrackingExecutor())
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    async def in_tool_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            threads: list[Future[Any]] = []
            _offloaded.set(threads)
            try:
                return await function()
            finally:
                await asyncio.gather(*map(asyncio.wrap_future, threads), return_exceptions=True)

        return await asyncio.shield(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._tool_loop)))
