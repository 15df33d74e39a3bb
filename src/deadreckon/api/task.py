"""`client.task(...)`: memory, workspace and ledger for a loop of your own."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import msgspec

from deadreckon.api import bridge, run
from deadreckon.api.bridge import Caller, Held, blocked_on, settled, to_the_end
from deadreckon.api.engine import Engine
from deadreckon.api.run import Entry, Intent, Run, StepKind
from deadreckon.dynamic_tools import DynamicTool
from deadreckon.errors import CallFailed, NeedsDecision, UsageError
from deadreckon.projections.summary import OperationSummary, of_operation
from deadreckon.runtime.waiting import awaited
from deadreckon.schemas import limits
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Usage
from deadreckon.services.executor.program import Offer
from deadreckon.storage.jsonable import problem_with
from deadreckon.tools import InvalidArguments, Tool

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


def _plain(value: object) -> Any:
    if hasattr(value, "model_dump"):  # pydantic, without importing it
        return value.model_dump(mode="json")
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _as_json(value: object, what: str) -> Any:
    """Unlike a receipt, this can still be refused, and is not recorded in some other shape."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
        problem = problem_with(plain)
    except (TypeError, RecursionError, UnicodeError) as error:
        problem = str(error)
    if problem is not None:
        raise UsageError(f"{what} cannot be recorded: {problem}. Use JSON types, dataclasses or pydantic models.")
    return msgspec.json.decode(msgspec.json.encode(plain))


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
        self._steps_under_way: set[str] = set()

    @contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        if _checked_name(name) in self._steps_under_way:
            raise UsageError(f"{self.id}: {name!r} is under way already. Give each step or turn a name of its own.")
        self._steps_under_way.add(name)
        try:
            yield
        finally:
            self._steps_under_way.discard(name)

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
        arguments = _as_json(dict(given), f"the arguments of {name!r}")
        try:
            canonical = tool.validate(arguments)[1]
        except InvalidArguments as error:
            takes = ", ".join(map(str, tool.signature.parameters.values()))
            raise UsageError(f"the arguments of {name!r} do not fit {tool.name}({takes}): {error}") from None
        terms = guarded, repeat_of, isinstance(tool, DynamicTool)
        intent = Intent(name, Offer(tool, caller), arguments, digest(canonical)[:32], *terms)
        if (running := self._held and self._held.value) and (receipt := running.receipt_at_hand(intent)):
            return settled(receipt.value)

        async def call(running: Run) -> Any:
            try:
                return await running.call(intent)
            except (CallFailed, NeedsDecision) as error:
                raise error from caller.error

        return self._run(call)

    def _start_recall(self, name: str) -> Future[tuple[bool, Any]]:
        name = _checked_name(name)
        if (running := self._held and self._held.value) and (recalled := running.recall_at_hand(name)):
            return settled(recalled)
        return self._run(lambda running: running.recall(name))

    def _start_record(self, name: str, value: object, kind: StepKind, tokens: Tokens = (0, 0)) -> Future[Any]:
        name, plain, usage = _checked_name(name), _as_json(value, f"the value of {name!r}"), Usage(*map(int, tokens))
        if kind == "step":
            self._refuse_inside_tool("a step")
        return self._run(lambda running: running.record(name, kind, plain, usage, with_files=kind == "step"))

    def _start_names(self, prefix: str) -> Future[list[str]]:
        async def names(running: Run) -> list[str]:
            return [name for name in running.state.steps if name.startswith(prefix)]

        return self._run(names)

    def _start_end(self, error: BaseException | None) -> Future[None]:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        return self._run(lambda running: running.end(error, self.answer))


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
        caller = Caller(self).on_this_loop()
        return await awaited(self._start_call(name, tool, arguments, caller, guard_repeats, repeat_of))

    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What the function returned the first time that it finished. The workspace is committed with it."""
        return await self._once(name, "step", function, args, kwargs)

    async def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A step that asks a model. It counts as a turn, with its tokens, and takes no snapshot."""
        return await self._once(name, "turn", function, args, kwargs)

    async def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _checked_function(function, kind)
        known, value = await awaited(self._start_recall(name))
        if known:
            return value
        with self._alone(name):
            value = function(*args, **kwargs)
            value = _as_json(await value if inspect.isawaitable(value) else value, f"the value of {name!r}")
            return await self.record(name, value, kind=kind, tokens=_tokens_in(value) if kind == "turn" else (0, 0))

    async def record(self, name: str, value: object, *, kind: StepKind = "state", tokens: Tokens = (0, 0)) -> Any:
        """Keep a value under a name. The first one stands, and is returned."""
        return await awaited(self._start_record(name, value, kind, tokens))

    async def recall(self, name: str, default: Any = None) -> Any:
        known, value = await awaited(self._start_recall(name))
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
        return blocked_on(self._start_call(name, tool, arguments, Caller(self), guard_repeats, repeat_of))

    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._once(name, "step", function, args, kwargs)

    def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._once(name, "turn", function, args, kwargs)

    def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _checked_function(function, kind)
        if inspect.iscoroutinefunction(function):
            raise UsageError(f"{name!r} is async, so it needs the async client: async with deadreckon.connect()")
        known, value = blocked_on(self._start_recall(name))
        if known:
            return value
        with self._alone(name):
            value = _as_json(function(*args, **kwargs), f"the value of {name!r}")
            return self.record(name, value, kind=kind, tokens=_tokens_in(value) if kind == "turn" else (0, 0))

    def record(self, name: str, value: object, *, kind: StepKind = "state", tokens: Tokens = (0, 0)) -> Any:
        return blocked_on(self._start_record(name, value, kind, tokens))

    def recall(self, name: str, default: Any = None) -> Any:
        known, value = blocked_on(self._start_recall(name))
        return value if known else default

    def names(self, prefix: str = "") -> list[str]:
        return blocked_on(self._start_names(prefix))
