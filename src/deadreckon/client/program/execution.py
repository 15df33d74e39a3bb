"""A registered program's function at work: a coroutine on the programs' loop, or a plain one on a thread."""

import asyncio
import contextvars
import inspect
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from deadreckon import errors
from deadreckon.client.bridge import Held, inside_tool
from deadreckon.client.program import recording
from deadreckon.client.program.blocking_task import BlockingTask
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.run import Run
from deadreckon.client.program.task import Task
from deadreckon.client.program.task_base import enclosing
from deadreckon.concurrency.waiting import Latch, awaited
from deadreckon.tools.programs import Program

_ANSWER_SECONDS = 1.0


class Execution:
    def __init__(self, run: Run, program: Program[..., Any], loop: asyncio.AbstractEventLoop | None) -> None:
        self._run, self._program, self._loop = run, program, loop
        self._root: asyncio.Task[None] | None = None
        self.is_over, self.answer, self.news = False, None, Latch()
        self.error: BaseException | None = None

    def start(self, held: Held[Run], entry: RunOptions, arguments: dict[str, Any], group: TaskGroup) -> None:
        task = (BlockingTask if self._loop is None else Task)(None, entry, ())
        task._held, task.workspace = held, self._run.lease.folder
        task._own_module = self._program.body.__module__
        self._task, context = task, contextvars.copy_context()
        context.run(enclosing.set, task._twin() if isinstance(task, BlockingTask) else task)

        def plain() -> None:
            with self:
                self._answer(self._program.body(task, **arguments))

        async def coroutine() -> None:
            with self:
                self._answer(await self._program.body(task, **arguments))

        def create(loop: asyncio.AbstractEventLoop) -> None:
            self._root = loop.create_task(coroutine(), name=f"deadreckon {task.id}")

        if self._loop is None:
            group.start_soon(self._run.lease.context.machine.in_thread, lambda: context.run(plain))
        else:
            self._loop.call_soon_threadsafe(create, self._loop, context=context)

    def _answer(self, value: object) -> None:
        if inspect.isawaitable(value):
            raise errors.UsageError(
                f"{self._program.name} returned an awaitable. Make it an async function, and await."
            )
        self.answer = recording.as_json((self._task.answer or None) if value is None else value, "its result")

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1 and not hasattr(error, "results"):
            error = error.exceptions[0]
        # Ctrl-C reaches only the main thread. Elsewhere this is the program's own error.
        is_ctrl_c = isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()
        if is_ctrl_c:
            self._run.branches.closed = True
        self.error, self.is_over = None if isinstance(error, SystemExit) and not error.code else error, True
        self.news.open_from_thread()
        return not is_ctrl_c

    async def pause(self, seconds: float) -> None:
        self.news = Latch()
        if not self.is_over:
            await self.news.wait(seconds)

    def cancel(self) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(lambda: self._root and self._root.cancel())

    async def only_waits(self) -> bool:
        branches = self._run.branches
        if self._loop is None:
            return branches.threads_only_wait
        verdict: Future[bool] = Future()

        def is_its_own(context: contextvars.Context) -> bool:
            return context.get(enclosing) is self._task and context.get(inside_tool) is None

        def look() -> None:
            if verdict.set_running_or_notify_cancel():
                verdict.set_result(branches.tasks_only_wait(is_its_own))

        self._loop.call_soon_threadsafe(look)
        with anyio.move_on_after(_ANSWER_SECONDS):  # something may block its loop
            return await awaited(verdict)
        return False
