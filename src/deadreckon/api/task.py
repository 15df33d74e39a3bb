"""`client.task(...)`: memory, workspace and ledger for a loop of your own."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from deadreckon.api import bridge, recording, run
from deadreckon.api.bridge import Caller, Held, blocked_on, settled, to_the_end
from deadreckon.api.engine import Engine
from deadreckon.api.entering import Entry
from deadreckon.api.path import Failure, Step
from deadreckon.api.run import Intent, Run, StepKind
from deadreckon.dynamic_tools import DynamicTool
from deadreckon.errors import CallFailed, DeadreckonError, NeedsDecision, UsageError, describe
from deadreckon.projections.summary import OperationSummary, of_operation
from deadreckon.runtime.waiting import awaited
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Usage, shorten
from deadreckon.services.executor.program import Offer
from deadreckon.storage.jsonable import problem_with
from deadreckon.tool_arguments import canonical_json
from deadreckon.tools import Tool

_TURN_POLL_SECONDS = 0.05

Tokens = tuple[int, int]
"""Input and output."""

enclosing: "ContextVar[Task | None]" = ContextVar("enclosing", default=None)
"""The task whose block this code is in, for an adapter that is set up before there is one. Always the async form."""


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise UsageError('the name comes first, as in task.call("open-ticket", create_ticket, title="...")')
    if not 0 < len(name) <= limits.CALL_NAME_CHARS or problem_with(name):
        raise UsageError(f"a name is valid Unicode of 1 to {limits.CALL_NAME_CHARS} characters, not {name[:60]!a}")
    return name


def checked_tool(tool: object) -> Tool[..., Any]:
    if not isinstance(tool, Tool):
        what = getattr(tool, "__name__", f"a {type(tool).__name__}")
        raise UsageError(f"{what} is not a tool. Put @deadreckon.tool on the function, and pass it without calling it.")
    _ = tool.contract  # refuses a contract that makes no sense
    return tool


class _Task:
    """What the two forms share. Each method here starts its work on our loop."""

    def __init__(self, engine: Held[Engine], entry: Entry, tools: Iterable[Tool[..., Any]]) -> None:
        self.id = entry.task_id
        self.workspace: Path | None = None
        self.answer: object = ""
        """Set this to what `deadreckon show` should give as the task's answer."""
        self._engine, self._entry, self._tools = engine, entry, [checked_tool(tool) for tool in tools]
        self._held: Held[Run] | None = None
        self._outer: Task | None = None
        self._steps_begun: set[str] = set()
        self._turns_under_way: set[str] = set()
        self._lock = threading.Lock()

    @property
    def _running(self) -> Run:
        """For what any thread may look at."""
        if self._held is None or self._held.value is None or self._held.is_inherited:
            blocked_on(self._run(_folder))  # which says why not
        assert self._held is not None and self._held.value is not None
        return self._held.value

    def _reach(self, name: str) -> None:
        self._running.path.reach(name, has_context=enclosing.get() is not None)

    @contextmanager
    def _once_a_run(self, name: str) -> Iterator[ev.StepFailed | None]:
        """Gives what an earlier run met at this point, if that was a failure. After one, the name is free again."""
        if _checked_name(name) in self._steps_begun:
            raise UsageError(
                f"{self.id}: this run has used the name {name!r} already, and would only get that value again. "
                f'Give each step or turn a name of its own, as in f"{name}-{{count}}".'
            )
        self._steps_begun.add(name)
        try:
            self._reach(name)
            earlier = self._running.path.earlier_failure(name)
            if earlier is not None and earlier.error and (error := recording.error_from_json(earlier.error.value)):
                raise error
            yield earlier
        except BaseException:
            self._steps_begun.discard(name)
            raise
        finally:
            self._turns_under_way.discard(name)

    @contextmanager
    def _attempting(self, name: str, earlier: ev.StepFailed | None) -> Iterator[Step]:
        path = self._running.path
        with path.step(name) as step:
            try:
                yield step
            except asyncio.CancelledError:
                path.note_cancellation(step)
                raise
            except Exception as error:
                if earlier is None and not isinstance(error, DeadreckonError):  # ours come again by themselves
                    path.note_failure(Failure(step, shorten(describe(error)), recording.error_as_json(error), None))
                raise

    def _may_take_turn(self, name: str) -> bool:
        """Not while the turns that are under way may use up the limit."""
        state = self._running.state
        with self._lock:
            room = (state.setup.max_turns or math.inf) - state.turns - len(self._turns_under_way)
            if may := room > 0 or not self._turns_under_way or name in state.steps:
                self._turns_under_way.add(name)
            return may

    def _start_step(self, name: str, kind: StepKind) -> Future[None]:
        if kind == "step":
            self._refuse_inside_tool("a step")
        with_files = kind == "step" and self.workspace is not None
        return self._run(lambda running: running.begin_step(name)) if with_files else settled(None)

    def _journalling(self, name: str, kind: StepKind) -> AbstractContextManager[None]:
        return self._running.journalling(name) if kind == "step" else nullcontext()

    def _finish_step(self, step: Step, kind: StepKind, value: object, earlier: ev.StepFailed | None) -> Future[Any]:
        if earlier is not None:
            reason = f"{step.name!r} has succeeded, where an earlier run caught {earlier.reason} and went on"
            return self._run(lambda running: running.leave_path(reason))
        value = recording.as_json(value, f"the value of {step.name!r}", escaping=kind != "step")
        return self._start_record(step.name, value, kind, _tokens_in(value) if kind == "turn" else (0, 0), step)

    def _enclose(self, task: "Task") -> None:
        self._outer = enclosing.get()
        enclosing.set(task)

    def _hold(self, engine: Engine, caller: Caller) -> Held[Run]:
        if self._held is not None:
            raise UsageError(f"this run of {self.id} has been entered before. Call client.task({self.id!r}) again.")
        entry = replace(self._entry, tools=[Offer(tool, caller) for tool in self._tools])
        closed = f"the block of client.task({self.id!r}) has ended. Make its calls inside the block."
        self._held = Held(lambda: run.running(engine, entry), closed)
        return self._held

    def _run(self, function: Callable[[Run], Awaitable[Any]]) -> Future[Any]:
        if self._held is None:
            raise UsageError(f"enter the task first: async with client.task({self.id!r}) as task: ...")
        return self._held.run(function)

    def _refuse_inside_tool(self, what: str) -> None:
        if isinstance(owner := bridge.inside_tool.get(), _Task) and owner._entry is self._entry:
            raise UsageError(
                f"a tool of {self.id} cannot make {what} on the same task, which waits for that tool. "
                "Move it out of the tool, or give it a task of its own."
            )

    def _start_call(
        self,
        name: str,
        tool: Tool[..., Any],
        given: Mapping[str, Any],
        caller: Caller,
        guarded: bool,
        repeat_of: str | None,
    ) -> Future[Any]:
        name, tool = _checked_name(name), checked_tool(tool)
        self._refuse_inside_tool("a call")
        arguments, terms = (
            recording.arguments_for(tool, given, name),
            (guarded, repeat_of, isinstance(tool, DynamicTool)),
        )
        intent = Intent(name, Offer(tool, caller), arguments, digest(canonical_json(arguments))[:32], *terms)
        self._reach(name)
        if receipt := self._running.receipt_at_hand(intent):
            return settled(receipt.value)

        async def call(running: Run) -> Any:
            try:
                return await running.call(intent)
            except (CallFailed, NeedsDecision) as error:
                raise error from caller.error

        return self._run(call)

    def _start_recall(self, name: str, kind: StepKind | None = None) -> Future[tuple[bool, Any]]:
        name, running = _checked_name(name), self._running
        if kind is None:
            running.path.resume_from(name)
        if recalled := running.recall_at_hand(name, kind):
            return settled(recalled)
        return self._run(lambda running: running.recall(name, kind))

    def _start_record(
        self, name: str, value: object, kind: StepKind, tokens: Tokens = (0, 0), step: Step | None = None
    ) -> Future[Any]:
        name, usage = _checked_name(name), Usage(*map(int, tokens))
        plain = recording.as_json(value, f"the value of {name!r}", escaping=kind != "step")
        if kind == "step" and step is None:
            self._refuse_inside_tool("a step")
            self._reach(name)
        return self._run(lambda running: running.record(name, kind, plain, usage, step))

    def _start_names(self, prefix: str) -> Future[list[str]]:
        async def names(running: Run) -> list[str]:
            found = [name for name in running.state.steps if name.startswith(prefix)]
            running.path.resume_from(found[-1] if found else "")
            return found

        return self._run(names)

    def _start_end(self, error: BaseException | None) -> Future[None]:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        ending = None if isinstance(error, SystemExit) and not error.code else error
        if self._held is not None and self._held.is_inherited:  # the parent ends the run
            return settled(None)
        return self._run(lambda running: running.end(ending, self.answer))


def _checked_function(function: object, form: str) -> None:
    if not callable(function) or isinstance(function, Tool):
        if inspect.iscoroutine(function):
            function.close()
        use = "task.call for a tool" if isinstance(function, Tool) else f'task.{form}("name", function, argument)'
        raise UsageError(
            f"a {form} takes a plain function, not yet called, so that a later run can skip it. Write {use}."
        )


def _tokens_in(reply: object) -> Tokens:
    """As OpenAI's and Anthropic's replies give them."""
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not isinstance(usage, dict):
        return 0, 0
    counts = [
        usage.get(f"{a}_tokens", usage.get(f"{b}_tokens")) for a, b in (("input", "prompt"), ("output", "completion"))
    ]
    return (counts[0], counts[1]) if all(isinstance(count, int) for count in counts) else (0, 0)  # type: ignore[return-value]


async def _engine(engine: Engine) -> Engine:
    return engine


async def _folder(running: Run) -> Path | None:
    return Path(running.folder) if running.folder else None


class Task(_Task):
    """A run of your own loop. Whatever it gives back is JSON, the same in the first run as in later ones."""

    async def __aenter__(self) -> Self:
        held = self._hold(await awaited(self._engine.run(_engine)), Caller(self).on_this_loop())
        with held.entering():
            await awaited(held.entered)
            self.workspace = await awaited(held.run(_folder))
        self._enclose(self)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        assert self._held is not None
        enclosing.set(self._outer)
        try:
            await to_the_end(self._start_end(error))
        except Exception:
            if error is None:
                raise
        finally:
            await to_the_end(self._held.leave())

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
        running, caller = self._running, Caller(self).on_this_loop()
        start = partial(self._start_call, name, tool, arguments, caller, guard_repeats, repeat_of)
        if (earlier := running.path.earlier_failure(_checked_name(name))) is not None:
            if (op := running.state.calls.get(name)) is not None and op.attempts:
                start()  # so that an attempt that was cut off can be settled
            await self._time_out_again(earlier)
        awaiting = Step(name, running.state.n)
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
            await awaited(self._run(lambda running: running.leave_path(reason)))

    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What the function returned the first time that it finished. The workspace is committed with it."""
        return await self._once(name, "step", function, args, kwargs)

    async def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A step that asks a model. It counts as a turn, with its tokens, and takes no snapshot."""
        return await self._once(name, "turn", function, args, kwargs)

    async def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _checked_function(function, kind)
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

        async def summaries(running: Run) -> list[OperationSummary]:
            return [of_operation(op) for op in running.unsettled()]

        return list(await awaited(self._run(summaries)))

    async def offer(self, *tools: Tool[..., Any]) -> None:
        """As the option `tools`, for those that are known only now."""
        offers = [Offer(checked_tool(tool), Caller(self).on_this_loop()) for tool in tools]
        await awaited(self._run(lambda running: running.offer(offers)))

    async def receipt(self, op: str) -> Any:
        """Of a confirmed operation, such as the one that `CallFailed.repeats` names."""
        return await awaited(self._run(lambda running: running.receipt(op)))


class BlockingTask(_Task):
    """`Task`, for a program with no event loop."""

    def __enter__(self) -> Self:
        held = self._hold(blocked_on(self._engine.run(_engine)), Caller(self))
        with held.entering():
            blocked_on(held.entered)
            self.workspace = blocked_on(held.run(_folder))
        twin = Task(self._engine, self._entry, ())
        twin._held, twin.workspace = held, self.workspace
        self._enclose(twin)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        assert self._held is not None
        enclosing.set(self._outer)
        try:
            blocked_on(self._start_end(error))
        except Exception:
            if error is None:
                raise
        finally:
            self._held.leave().result()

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
        receipt = blocked_on(self._start_call(name, tool, arguments, Caller(self), guard_repeats, repeat_of))
        self._running.order.block_until_turn_of(name)
        return receipt

    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._once(name, "step", function, args, kwargs)

    def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._once(name, "turn", function, args, kwargs)

    def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _checked_function(function, kind)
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
