"""Virtual time: when every task sleeps, the clock jumps to the first that is due."""

import asyncio
import random
import selectors
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

EPOCH = 1_800_000_000.0


class _JumpingSelector(selectors.DefaultSelector):
    elapsed = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        self.elapsed += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self) -> float:
        return self._jumping.elapsed


def run(main: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    return anyio.run(main, *arguments, backend_options={"loop_factory": _VirtualLoop})


class SimulatedMachine:
    """Seeded chance, and no threads: blocking work takes no virtual time."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._skipped = 0.0

    def skip(self, seconds: float) -> None:
        """Move the time of day alone, as a shut lid does."""
        self._skipped += seconds

    def now(self) -> float:
        return EPOCH + self._skipped + anyio.current_time()

    def random_bytes(self, count: int) -> bytes:
        return self._random.randbytes(count)

    async def in_thread(self, function: Callable[[], T]) -> T:
        await anyio.lowlevel.checkpoint()
        return function()

    async def in_tool_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        return await function()
