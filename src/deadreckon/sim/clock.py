"""Virtual time: when every task sleeps, the clock jumps to the first that is due."""

import asyncio
import copy
import heapq
import itertools
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

EPOCH = 1_800_000_000.0
_TICK_SECONDS = 1e-9


class Switch:
    """Stops every task that was started under it, as SIGSTOP does a process. Time goes on."""

    def __init__(self) -> None:
        self.parked: list[_Step] | None = None

    def govern(self) -> None:
        _switch.set(self)

    def turn_on(self) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, _VirtualLoop)
        parked, self.parked = self.parked or [], None
        loop.resume(parked)

    @contextmanager
    def off(self) -> Iterator[None]:
        self.parked = []
        try:
            yield
        finally:
            self.turn_on()


_switch: ContextVar[Switch] = ContextVar("switch")
_task_number: ContextVar[int] = ContextVar("task_number")


class _Step:
    """What `call_soon` returns. asyncio's own handles, with their hooks for debugging, take a tenth of a run."""

    __slots__ = ("_args", "_callback", "_cancelled", "_context")

    def __init__(self, callback: Callable[..., object], args: tuple[Any, ...], context: Context) -> None:
        self._callback, self._args, self._context, self._cancelled = callback, args, context, False

    def cancel(self) -> None:
        self._cancelled = True


def _turn(step: _Step) -> int:
    return step._context.get(_task_number, 0)


class _VirtualLoop(asyncio.SelectorEventLoop):
    _ready: deque[Any]
    _scheduled: list[Any]
    get_debug = staticmethod(bool)  # type: ignore[assignment]  # False, with no call into Python

    def __init__(self) -> None:
        self._elapsed, self._numbers = 0.0, itertools.count(1)
        super().__init__()

    def time(self) -> float:
        return self._elapsed

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        step = _Step(callback, args, context := copy_context() if context is None else context)
        switch = context.get(_switch)
        (self._ready if switch is None or switch.parked is None else switch.parked).append(step)
        return step

    def create_task(self, coro: Any, *, context: Context | None = None, **options: Any) -> "asyncio.Task[Any]":
        context = copy_context() if context is None else context.copy()
        context.run(_task_number.set, next(self._numbers))
        return super().create_task(coro, context=context, **options)

    def _run_once(self) -> None:
        # A cancellation wakes tasks in the order of their addresses, which no seed decides.
        steps, timers = sorted(self._ready, key=_turn), self._scheduled
        self._ready.clear()
        while timers and timers[0]._cancelled:
            heapq.heappop(timers)
        if not steps and not self._stopping:  # type: ignore[attr-defined]
            if not timers:
                raise RuntimeError("every task waits, and no timer is set")
            self._elapsed += max(0.0, timers[0]._when - self._elapsed)
        while timers and timers[0]._when < self._elapsed + _TICK_SECONDS:
            steps.append(heapq.heappop(timers))
        for step in steps:
            if not step._cancelled:
                step._context.run(step._callback, *step._args)

    def resume(self, steps: list[_Step]) -> None:
        self._ready.extend(steps)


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

    def skewed(self, seconds: float) -> "SimulatedMachine":
        """Another host's view, with the same source of chance."""
        other = copy.copy(self)
        other.skip(seconds)
        return other

    async def end_processes(self, owner: str) -> None:
        """A simulated worker starts none."""

    def now(self) -> float:
        return EPOCH + self._skipped + asyncio.get_running_loop().time()

    def random_bytes(self, count: int) -> bytes:
        return self._random.randbytes(count)

    async def in_thread(self, function: Callable[[], T]) -> T:
        await asyncio.sleep(0)
        return function()

    async def in_tool_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        return await function()
