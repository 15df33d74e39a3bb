"""`client.task(...)`: memory, workspace and ledger for a loop of your own."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self

from deadreckon.client.bridge import InProgram, blocked_on, to_the_end
from deadreckon.client.program.path import Step
from deadreckon.client.program.steps import StepKind
from deadreckon.client.program.task_base import (
    TaskBase,
    Tokens,
    checked_function,
    checked_name,
    checked_tool,
    enclosing,
)
from deadreckon.concurrency.waiting import awaited
from deadreckon.errors import UsageError
from deadreckon.projections.views.summary import OperationSummary
from deadreckon.schemas import events as ev
from deadreckon.services.executor.program import Offer
from deadreckon.tools.definition import Tool

_TURN_POLL_SECONDS = 0.05


class Task(TaskBase):
    """A run of your own loop. Whatever it gives back is JSON, the same in the first run as in later ones."""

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
        return await self.perform(name, tool, arguments)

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
        running, caller = self._running, InProgram(self, asyncio.get_running_loop())
        start = partial(self._start_call, name, tool, arguments, caller, guard_repeats, repeat_of)
        if (earlier := running.path.earlier_failure(checked_name(name))) is not None:
            if (op := running.state.program.calls.get(name)) is not None and op.attempts:
                start()  # so that an attempt that was cut off can be settled
            await self._time_out_again(earlier)
        awaiting = Step(name, running.state.chain.n)
        try:
            receipt = await awaited(start())
        except asyncio.CancelledError:
            running.path.note_cancellation(awaiting)
            raise
        running.path.note_success(name)
        await running.order.turn_of(name)
        return receipt

    async def _time_out_again(self, earlier: ev.StepFailed | None) -> None:
        """What was cancelled in an earlier run waits until it is cancelled again."""
        if earlier is not None and earlier.cancelled_after is not None:
            self._reach(earlier.name)
            await asyncio.sleep(earlier.cancelled_after + 1)
            reason = f"{earlier.name!r} was not cancelled, where an earlier run gave up on it and went on"
            await awaited(self._run(lambda running: running.tenure.leave_path(reason)))

    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What the function returned the first time that it finished. The workspace is committed with it."""
        return await self._once(name, "step", function, args, kwargs)

    async def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A step that asks a model. It counts as a turn, with its tokens, and takes no snapshot."""
        return await self._once(name, "turn", function, args, kwargs)

    async def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        checked_function(function, kind)
        with self._once_a_run(name) as earlier:
            await self._time_out_again(earlier)
            while kind == "turn" and not self._may_take_turn(name):
                await asyncio.sleep(_TURN_POLL_SECONDS)
            known, value = await awaited(self._start_recall(name, kind))
            if known:
                await self._running.order.turn_of(name)
                return value
            with self._attempting(name, earlier) as step:
                await awaited(self._start_step(name, kind))
                with self._journalling(name, kind):
                    value = function(*args, **kwargs)
                    value = await value if inspect.isawaitable(value) else value
                return await awaited(self._finish_step(step, kind, value, earlier))

    async def record(self, name: str, value: object, *, kind: StepKind = "state", tokens: Tokens = (0, 0)) -> Any:
        """Keep a value under a name. The first one stands, and is returned."""
        return await awaited(self._start_record(name, value, kind, tokens))

    async def recall(self, name: str, default: Any = None, *, kind: StepKind | None = None) -> Any:
        """With the kind "turn", this raises if the name is not recorded and a limit allows no further turn."""
        known, value = await awaited(self._start_recall(name, kind))
        return value if known else default

    async def names(self, prefix: str = "") -> list[str]:
        """Of the recorded values, oldest first."""
        return await awaited(self._start_names(prefix))

    async def unsettled(self) -> list[OperationSummary]:
        """The operations that are intended, under way or in doubt, or that are watched for a late twin."""
        return await awaited(self._run(lambda running: running.calls.unsettled()))

    async def offer(self, *tools: Tool[..., Any]) -> None:
        """As the option `tools`, for those that are known only now."""
        offers = [Offer(checked_tool(tool), InProgram(self, asyncio.get_running_loop())) for tool in tools]
        await awaited(self._run(lambda running: running.calls.offer(offers)))

    async def receipt(self, op: str) -> Any:
        """Of a confirmed operation, such as the one that `CallFailed.repeats` names."""
        return await awaited(self._run(lambda running: running.calls.receipt(op)))


class BlockingTask(TaskBase):
    """`Task`, for a program with no event loop."""

    def __enter__(self) -> Self:
        held = self._hold(InProgram(self))
        with held.entering():
            blocked_on(held.entered)
            self.workspace = held.value.lease.folder
        twin = Task(self._engine, self._entry, ())
        twin._held, twin.workspace = held, self.workspace
        self._enclose(twin)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        enclosing.set(self._outer)
        try:
            blocked_on(self._start_end(error))
        except Exception:
            if error is None:
                raise
        finally:
            self._entered.leave().result()

    def call(self, name: str, tool: Tool[..., Any], /, **arguments: Any) -> Any:
        return self.perform(name, tool, arguments)

    def perform(
        self,
        name: str,
        tool: Tool[..., Any],
        arguments: Mapping[str, Any],
        *,
        guard_repeats: bool = False,
        repeat_of: str | None = None,
    ) -> Any:
        receipt = blocked_on(self._start_call(name, tool, arguments, InProgram(self), guard_repeats, repeat_of))
        self._running.order.block_until_turn_of(name)
        return receipt

    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._once(name, "step", function, args, kwargs)

    def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._once(name, "turn", function, args, kwargs)

    def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        checked_function(function, kind)
        if inspect.iscoroutinefunction(function):
            raise UsageError(f"{name!r} is async, so it needs the async client: async with deadreckon.connect()")
        with self._once_a_run(name) as earlier:
            while kind == "turn" and not self._may_take_turn(name):
                time.sleep(_TURN_POLL_SECONDS)
            known, value = blocked_on(self._start_recall(name, kind))
            if known:
                self._running.order.block_until_turn_of(name)
                return value
            with self._attempting(name, earlier) as step:
                blocked_on(self._start_step(name, kind))
                with self._journalling(name, kind):
                    value = function(*args, **kwargs)
                return blocked_on(self._finish_step(step, kind, value, earlier))

    def record(self, name: str, value: object, *, kind: StepKind = "state", tokens: Tokens = (0, 0)) -> Any:
        return blocked_on(self._start_record(name, value, kind, tokens))

    def recall(self, name: str, default: Any = None, *, kind: StepKind | None = None) -> Any:
        known, value = blocked_on(self._start_recall(name, kind))
        return value if known else default

    def names(self, prefix: str = "") -> list[str]:
        return blocked_on(self._start_names(prefix))
