"""`client.task(...)`: memory, workspace and ledger for a loop of your own."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from functools import partial, wraps
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from deadreckon.client.bridge import InProgram, to_the_end
from deadreckon.client.program.batches import Batch, checked_branches, checked_items, close_unbegun
from deadreckon.client.program.branches import Unloading
from deadreckon.client.program.checks import (
    as_message,
    checked_child,
    checked_function,
    checked_name,
    checked_tool,
    checked_wait,
)
from deadreckon.client.program.children import Child
from deadreckon.client.program.steps import StepKind
from deadreckon.client.program.task_base import TaskBase, Tokens, enclosing
from deadreckon.concurrency.waiting import awaited
from deadreckon.errors import UsageError
from deadreckon.projections.decide.wants import Wait
from deadreckon.projections.views.summary import OperationSummary
from deadreckon.schemas import events as ev
from deadreckon.schemas.limits import CALLS_AT_ONCE
from deadreckon.services.executor.program import Offer
from deadreckon.tools.definition import Tool

TURN_POLL_SECONDS = 0.05

P = ParamSpec("P")
R = TypeVar("R")


def _paced(
    method: Callable[Concatenate["Task", P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["Task", P], Coroutine[Any, Any, R]]:
    """For a method that a run which is over may refuse with no pause."""

    @wraps(method)
    async def paced(task: "Task", /, *arguments: P.args, **options: P.kwargs) -> R:
        try:
            return await method(task, *arguments, **options)
        except Unloading as error:
            if pause := task._pause_after(error):
                await asyncio.sleep(pause)
            raise

    return paced


class Task(TaskBase):
    """A run of your own loop. Whatever it gives back has been through JSON, in the first run as in later ones."""

    async def __aenter__(self) -> Self:
        held = self._hold(InProgram(self, asyncio.get_running_loop()))
        with held.entering():
            await awaited(held.entered)
            self.workspace = held.value.lease.folder
        self._enclose(self)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        enclosing.set(self._outer)
        try:
            await to_the_end(self._start_end(error))
        except Exception:
            if error is None:
                raise
        finally:
            await to_the_end(self._entered.leave())

    def __enter__(self) -> None:
        raise UsageError("write `async with client.task(...)`, or get a blocking client by `with deadreckon.connect()`")

    def __exit__(self, *_: object) -> None:
        pass

    async def call(self, name: str, tool: Tool[..., Any], /, **arguments: Any) -> Any:
        """The receipt of this named action, which is carried out only if no earlier run did that."""
        receipt = await self._perform(name, tool, arguments)
        return receipt if tool.contract.starts_child else self._typed(receipt, tool.function, name)

    async def perform(
        self,
        name: str,
        tool: Tool[..., Any],
        arguments: Mapping[str, Any],
        *,
        guard_repeats: bool = False,
        repeat_of: str | None = None,
    ) -> Any:
        """`call`, for one that a model chose: `guard_repeats` refuses an action that was done under another name."""
        return await self._perform(name, tool, arguments, guard_repeats, repeat_of)

    @_paced
    async def _perform(
        self,
        name: str,
        tool: Tool[..., Any],
        arguments: Mapping[str, Any],
        guarded: bool = False,
        repeat_of: str | None = None,
        batch: str | None = None,
    ) -> Any:
        running, caller = self._running, InProgram(self, asyncio.get_running_loop())
        start = partial(self._start_call, name, tool, arguments, caller, guarded, repeat_of, batch)
        if (earlier := running.path.earlier_failure(checked_name(name))) is not None:
            if (op := running.state.program.calls.get(name)) is not None and op.attempts:
                start()  # so that an attempt that was cut off can be settled
            await self._time_out_again(earlier)
        awaiting = running.path.begin(name)
        try:
            receipt = await self._waiting_for(start())
        except asyncio.CancelledError:
            running.path.note_cancellation(awaiting)
            raise
        running.path.note_success(name)
        await running.order.turn_of(name)
        return receipt

    async def _waiting_for(self, future: Future[Any]) -> Any:
        if future.done():
            return future.result()
        with self._running.branches.task_waits():
            return await awaited(future)

    async def sleep(self, name: str, seconds: float) -> None:
        """The time counts from the first run that came here, and survives restarts."""
        await self._wait(Wait(name, seconds))

    async def receive(
        self, name: str, topic: str | None = None, *, timeout: float | None = None, returns: Any = Any
    ) -> Any:
        """The oldest message on the topic that no other name has received. Raises WaitTimeout, a TimeoutError."""
        return as_message(await self._wait(Wait(name, timeout, topic or "")), returns, name)

    @_paced
    async def _wait(self, wanted: Wait) -> Any:
        wanted, running = checked_wait(wanted), self._running
        with self._once_a_run(wanted.name) as earlier:
            await self._time_out_again(earlier)
            awaiting = running.path.begin(wanted.name)
            running.path.note_success(wanted.name)
            try:
                given = running.order.count
                value, error = await self._waiting_for(self._start_wait(wanted))
                await running.order.let_earlier_be_heard(given)
                await running.order.turn_of(wanted.name)
            except asyncio.CancelledError:  # what it has taken, if anything, goes back
                running.path.note_cancellation(awaiting)
                raise
        if error is not None:
            raise error
        return value

    async def spawn(self, name: str, program: Tool[..., Any], /, **arguments: Any) -> Child:
        """Start a registered program, or `deadreckon.agent`, as a task of its own under this one."""
        return await self._spawn(name, program, arguments)

    async def _spawn(self, name: str, program: Any, arguments: Mapping[str, Any], batch: str | None = None) -> Child:
        async def result(wanted: Wait) -> Any:
            return self._result_of(program, await self._wait(wanted), wanted.name)

        return Child(name, await self._perform(name, checked_child(name, program), arguments, batch=batch), result)

    async def gather(self, *branches: Awaitable[Any], return_exceptions: bool = False) -> list[Any]:
        """Their results, once all have ended. Raises BatchFailed if some failed."""
        checked_branches(branches, inspect.isawaitable, 'task.call("a", tool)')
        batch = Batch("a gather", len(branches), return_exceptions=return_exceptions)
        try:
            with self._side_by_side(CALLS_AT_ONCE):
                return await batch.on_loop(branches.__getitem__, len(branches))
        finally:
            close_unbegun(branches)

    @_paced
    async def map(
        self,
        name: str,
        work: Callable[..., Any],
        items: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = CALLS_AT_ONCE,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """A call, a child or a step for each dict of arguments, named `name[index]`. Results come as from `gather`."""
        listed = checked_items(checked_name(name), items, concurrency)

        async def item(index: int) -> Any:
            named = f"{name}[{index}]"
            if not isinstance(work, Tool):
                return await self.step(named, work, **listed[index])
            if work.contract.starts_child:
                return await (await self._spawn(named, work, listed[index], name)).result()
            return self._typed(await self._perform(named, work, listed[index], batch=name), work.function, named)

        await awaited(self._start_map(name, work, listed))
        with self._side_by_side(concurrency):
            return await Batch(repr(name), len(listed), return_exceptions=return_exceptions).on_loop(item, concurrency)

    async def _time_out_again(self, earlier: ev.StepFailed | None) -> None:
        """What was cancelled in an earlier run waits until it is cancelled again."""
        if earlier is not None and earlier.cancelled_after is not None:
            self._reach(earlier.name)
            await asyncio.sleep(earlier.cancelled_after + 1)
            reason = f"{earlier.name!r} was not cancelled, where an earlier run gave up on it and went on"
            await awaited(self._run(lambda running: running.tenure.leave_path(reason)))

    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What the function returned the first time that it finished. The workspace is committed with it."""
        return self._typed(await self._once(name, "step", function, args, kwargs), function, name)

    async def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A step that asks a model. It counts as a turn, with its tokens, and takes no snapshot."""
        return self._typed(await self._once(name, "turn", function, args, kwargs), function, name)

    @_paced
    async def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        checked_function(function, kind)
        with self._once_a_run(name) as earlier:
            await self._time_out_again(earlier)
            while kind == "turn" and not self._may_take_turn(name):
                await asyncio.sleep(TURN_POLL_SECONDS)
            known, value = await awaited(self._start_recall(name, kind))
            if known:
                await self._running.order.turn_of(name)
                return value
            with self._attempting(name, earlier) as step:
                await awaited(self._start_step(step, kind))
                with self._journalling(name, kind):
                    value = function(*args, **kwargs)
                    value = await value if inspect.isawaitable(value) else value
                return await awaited(self._finish_step(step, kind, value, earlier))

    @_paced
    async def record(self, name: str, value: object, *, kind: StepKind = "state", tokens: Tokens = (0, 0)) -> Any:
        """Keep a value under a name. The first one stands, and is returned."""
        return await awaited(self._start_record(name, value, kind, tokens))

    @_paced
    async def recall(self, name: str, default: Any = None, *, kind: StepKind | None = None) -> Any:
        """With the kind "turn", this raises if the name is not recorded and a limit allows no further turn."""
        known, value = await awaited(self._start_recall(name, kind))
        return value if known else default

    async def publish(self, name: str, text: str) -> None:
        """Show `handle.live(name)` a part of what will be recorded under this name. It is not stored."""
        await awaited(self._start_publish(name, text))

    async def names(self, prefix: str = "") -> list[str]:
        """Of the recorded values, oldest first."""
        return await awaited(self._start_names(prefix))

    async def unsettled(self) -> list[OperationSummary]:
        """The operations that are intended, under way or in doubt, and those whose receipt has come late."""
        return await awaited(self._run(lambda running: running.calls.unsettled()))

    async def offer(self, *tools: Tool[..., Any]) -> None:
        """As the option `tools`, for those that are known only now."""
        offers = [Offer(checked_tool(tool), InProgram(self, asyncio.get_running_loop())) for tool in tools]
        await awaited(self._run(lambda running: running.calls.offer(offers)))

    async def receipt(self, op: str) -> Any:
        """Of a confirmed operation, such as the one that `CallFailed.repeats` names."""
        return await awaited(self._run(lambda running: running.calls.receipt(op)))
