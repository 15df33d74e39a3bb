"""Virtual time: when every task sleeps, the clock jumps to the first that is due."""

import asyncio
import copy
import itertools
import random
import selectors
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

import anyio

from deadreckon.schemas.values import Clock

T = TypeVar("T")

EPOCH = 1_800_000_000.0


class _JumpingSelector(selectors.DefaultSelector):
    elapsed = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        self.elapsed += timeout
        return []


class Switch:
    """Stops every task that was started under it, as SIGSTOP does a process. Time goes on."""

    def __init__(self) -> None:
        self.parked: list[asyncio.Handle] | None = None
        self.detached: dict[asyncio.Task[Any], None] = {}
        """Programs and their tools. They would run on another thread's loop, so no cancel scope reaches them."""

    def govern(self) -> None:
        _switch.set(self)

    def turn_on(self) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, _VirtualLoop)
        parked, self.parked = self.parked or [], None
        loop._ready.extend(parked)

    @contextmanager
    def off(self) -> Iterator[None]:
        self.parked = []
        try:
            yield
        finally:
            self.turn_on()


_switch: ContextVar[Switch] = ContextVar("switch")
_task_number: ContextVar[int] = ContextVar("task_number")


class _VirtualLoop(asyncio.SelectorEventLoop):
    _ready: deque[asyncio.Handle]

    def __init__(self) -> None:
        self._jumping, self._numbers = _JumpingSelector(), itertools.count(1)
        super().__init__(self._jumping)

    def time(self) -> float:
        return self._jumping.elapsed

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        handle = asyncio.Handle(callback, args, self, context)
        switch = _switch.get(None) if context is None else context.get(_switch)
        (self._ready if switch is None or switch.parked is None else switch.parked).append(handle)
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def create_task(self, coro: Any, *, context: Context | None = None, **options: Any) -> "asyncio.Task[Any]":
        context = copy_context() if context is None else context.copy()
        context.run(_task_number.set, next(self._numbers))
        task, maker, switch = (
            super().create_task(coro, context=context, **options),
            asyncio.current_task(self),
            context.get(_switch),
        )
        if switch is not None and (maker is None or maker in switch.detached):
            switch.detached[task] = None
            task.add_done_callback(switch.detached.pop)
        return task

    def _process_events(self, _: object) -> None:
        """Before each round. A cancellation wakes tasks in the order of their addresses, which no seed decides."""
        if len(self._ready) > 1:
            self._ready = deque(sorted(self._ready, key=lambda handle: handle._context.get(_task_number, 0)))  # type: ignore[attr-defined]


def run(main: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    return anyio.run(main, *arguments, backend_options={"loop_factory": _VirtualLoop})


class SimulatedMachine:
    """Seeded chance, and no threads: blocking work takes no virtual time."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._skipped = self._suspended = 0.0
        self.boot = "boot"
        self.jobs: dict[str, anyio.CancelScope] = {}
        """By their tags, on all hosts."""

    def skip(self, seconds: float) -> None:
        """Move the time of day alone."""
        self._skipped += seconds

    def suspend(self, seconds: float) -> None:
        """Let time pass on every clock while nothing runs, as a shut lid does."""
        self._suspended += seconds

    def skewed(self, seconds: float) -> "SimulatedMachine":
        """Another host's view, with the same source of chance."""
        other = copy.copy(self)
        other.skip(seconds)
        other.boot = f"{self.boot}{seconds:+g}" if seconds else self.boot
        return other

    def has_children_since(self, moment: float) -> bool:
        return False

    async def has_processes(self, owner: str) -> bool:
        return owner in self.jobs

    async def end_processes(self, owner: str) -> None:
        """Only a job outlives a simulated worker."""
        if owner in self.jobs:
            self.jobs.pop(owner).cancel()

    def now(self) -> float:
        return EPOCH + self._skipped + self._suspended + asyncio.get_running_loop().time()

    def monotonic(self) -> float:
        return asyncio.get_running_loop().time()

    def clock(self) -> Clock:
        return Clock(self.boot, EPOCH + self._skipped)

    def random_bytes(self, count: int) -> bytes:
        return self._random.randbytes(count)

    async def in_thread(self, function: Callable[[], T]) -> T:
        await asyncio.sleep(0)
        return function()

    async def in_tool_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        return await function()
