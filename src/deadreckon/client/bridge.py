"""Our services run on a loop of their own, so that a program that blocks its loop loses no lease."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import cache, wraps
from os import getpid
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import anyio
from anyio.abc import TaskGroup

from deadreckon.concurrency import loops
from deadreckon.concurrency.groups import background_tasks
from deadreckon.concurrency.waiting import Mailbox, on_loop
from deadreckon.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_IDLE_TASKS = 4

_Job = tuple[Callable[[Any], Awaitable[Any]], Future[Any]]

inside_tool: contextvars.ContextVar[object] = contextvars.ContextVar("inside_tool", default=None)
"""The task whose tool is running, if this code was called by one."""


@cache
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    loop = loops.new_event_loop()
    threading.Thread(target=loop.run_forever, name="deadreckon", daemon=True).start()
    return loop


def _settle(future: Future[Any], value: object = None, error: BaseException | None = None) -> None:
    if not future.done() and future.set_running_or_notify_cancel():
        future.set_result(value) if error is None else future.set_exception(error)


class Held(Generic[T]):
    """An async context manager, held open on our loop. Any thread may use what it yields."""

    def __init__(
        self,
        manager: Callable[[], AbstractAsyncContextManager[T]],
        closed: str | BaseException,
        group: TaskGroup | None = None,
    ) -> None:
        """With `group`, it is held there, on the caller's loop."""
        self._process, self.group = getpid(), group
        self._loop = _loop(self._process) if group is None else asyncio.get_running_loop()
        self._closed = UsageError(closed) if isinstance(closed, str) else closed
        self._value: T | None = None
        self._jobs = Mailbox[_Job | None]()
        self._idle: list[Mailbox[_Job]] = []
        """Of the tasks that wait for another job, which is quicker than starting one."""
        self._ending: BaseException | None = None
        self._pending: set[Future[Any]] = set()
        self.entered: Future[None] = Future()
        self._left: Future[None] = Future()
        if group is not None:
            group.start_soon(self._hold, manager)
            return
        # An empty context: the caller's own may say that another async library is running.
        contextvars.Context().run(asyncio.run_coroutine_threadsafe, self._hold(manager), self._loop)

    async def _hold(self, manager: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        try:
            async with manager() as value, background_tasks() as group:
                self._value = value
                _settle(self.entered)
                while not self.entered.cancelled() and (job := await anext(self._jobs)):
                    group.start_soon(self._serve, value, job)
        except asyncio.CancelledError:
            pass
        except BaseException as error:
            self._ending = error
        self._value, self._ending = None, self._ending or self._closed
        for future in (self.entered, *self._pending):
            _settle(future, error=self._ending)
        _settle(self._left)

    async def _serve(self, value: T, first: _Job) -> None:
        await self._work(value, *first)
        jobs = Mailbox[_Job]()
        while len(self._idle) < _IDLE_TASKS:
            self._idle.append(jobs)
            await self._work(value, *await anext(jobs))

    async def _work(self, value: T, function: Callable[[T], Awaitable[Any]], future: Future[Any]) -> None:
        with anyio.CancelScope() as scope:
            future.add_done_callback(lambda done: done.cancelled() and self._loop.call_soon_threadsafe(scope.cancel))
            try:
                _settle(future, await function(value))
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                _settle(future, error=error)
        self._pending.discard(future)

    def run(self, function: Callable[[T], Awaitable[R]]) -> Future[R]:
        """Cancelling the future cancels the work."""
        if self.is_inherited:
            raise UsageError("a forked process cannot use its parent's client or task. Make the call in the parent.")
        future: Future[R] = Future()

        def enqueue() -> None:
            if self._ending is not None:
                return _settle(future, error=self._ending)
            self._pending.add(future)
            return self._idle.pop().put((function, future)) if self._idle else self._jobs.put((function, future))

        self._loop.call_soon_threadsafe(enqueue)
        return future

    @property
    def value(self) -> T:
        """Other threads may only look at it."""
        if self._value is None or self.is_inherited:
            blocked_on(self.run(lambda _: anyio.sleep(0)))  # which says why not
        assert self._value is not None
        return self._value

    @property
    def is_inherited(self) -> bool:
        """A forked child has a copy of this, and not the thread that runs its loop."""
        return getpid() != self._process

    def leave(self) -> Future[None]:
        if self.is_inherited:
            return settled(None)
        self._loop.call_soon_threadsafe(self._jobs.put, None)
        return self._left

    @contextmanager
    def entering(self) -> Iterator[None]:
        """No exit follows an entry that was interrupted, though on our loop it may have succeeded."""
        try:
            yield
        except BaseException:
            self.leave()
            raise


def settled(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


async def to_the_end(future: Future[T]) -> T:
    """For leaving a block: a cancellation waits until that is done."""
    with anyio.CancelScope(shield=True):
        return await asyncio.shield(asyncio.wrap_future(future))
    raise AssertionError


def blocked_on(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


class Blocking(Generic[T]):
    """The twin of an async object, for a program with no event loop."""

    def __init__(self, held: Held[Any], twin: T) -> None:
        self._held, self._twin = held, twin


def blocking(method: Callable[Concatenate[T, P], Awaitable[R]]) -> Callable[Concatenate[Any, P], R]:
    """The twin's method, run on our loop."""

    @wraps(method)
    def call(self: Blocking[T], /, *arguments: P.args, **options: P.kwargs) -> R:
        return blocked_on(self._held.run(lambda _: method(self._twin, *arguments, **options)))

    return call


class InProgram:
    """Runs a tool's functions as the program would have: with its context variables, and on its loop."""

    def __init__(self, task: object, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._context, self._task, self._loop = contextvars.copy_context(), task, loop
        self.error: BaseException | None = None

    def __call__(self, function: Callable[[], Any]) -> Any:
        try:
            return self._context.copy().run(self._run, function)
        except BaseException as error:
            self.error = error
            raise

    @property
    def has_loop(self) -> bool:
        return self._loop is not None and not self._loop.is_closed()

    async def on_its_loop(self, function: Callable[[], Awaitable[T]]) -> "asyncio.Task[T]":
        async def run() -> T:
            inside_tool.set(self._task)
            try:
                return await function()
            except BaseException as error:
                self.error = error
                raise

        assert self._loop is not None
        return await on_loop(self._loop, run, self._context.copy())

    def _run(self, function: Callable[[], Any]) -> Any:
        inside_tool.set(self._task)
        if not inspect.isawaitable(value := function()):
            return value
        if self._loop is None or self._loop.is_closed():
            return asyncio.run(_result_of(value))
        return asyncio.run_coroutine_threadsafe(_result_of(value), self._loop).result()


async def _result_of(awaitable: Awaitable[T]) -> T:
    return await awaitable
