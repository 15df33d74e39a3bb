"""What the async and the blocking form of `client.task(...)` share."""

import asyncio
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from deadreckon.client import setups
from deadreckon.client.bridge import Held, InProgram, inside_tool, settled
from deadreckon.client.engine import Engine
from deadreckon.client.program import recording, run
from deadreckon.client.program.branches import Unloading
from deadreckon.client.program.calls import NamedCall
from deadreckon.client.program.checks import checked_function, checked_name, checked_tool
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.path import Failure, Step
from deadreckon.client.program.run import Run
from deadreckon.client.program.steps import StepKind
from deadreckon.errors import CallFailed, DeadreckonError, NeedsDecision, UsageError, describe
from deadreckon.projections.decide import wants
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.limits import LIVE_CHARS
from deadreckon.schemas.signals import Live
from deadreckon.schemas.values import Usage, shorten
from deadreckon.services.executor.footprint import step_footprint
from deadreckon.services.executor.program import Offer
from deadreckon.tools import results
from deadreckon.tools.arguments import canonical_json
from deadreckon.tools.definition import Tool
from deadreckon.tools.programs import with_companions

if TYPE_CHECKING:
    from deadreckon.client.program.task import Task

logger = logging.getLogger(__name__)

_UNLOADINGS_AT_ONCE = 100

T = TypeVar("T")
Tokens = tuple[int, int]
"""Input and output."""

enclosing: "ContextVar[Task | None]" = ContextVar("enclosing", default=None)
"""The task whose block this code is in, for an adapter that is set up before there is one. Always the async form."""


class TaskBase:
    """Each method here starts its work on our loop."""

    def __init__(self, engine: Held[Engine] | None, entry: RunOptions, tools: Iterable[Tool[..., Any]]) -> None:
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
        self._stays_open = False
        self._own_module: str | None = None
        self._unloadings = 0
        self._for_children: list[Tool[..., Any]] = list(self._tools)

    def leave_open(self) -> None:
        """When the block ends, the workspace is committed and the task waits for a later block, as a chat does."""
        if self._engine is None:
            raise UsageError("a registered program has no later block. To go on later, wait with task.receive.")
        self._stays_open = True

    @property
    def _entered(self) -> Held[Run]:
        if self._held is None:
            raise UsageError(f"enter the task first: async with client.task({self.id!r}) as task: ...")
        return self._held

    @property
    def _running(self) -> Run:
        """For what any thread may look at."""
        return self._entered.value

    def _pause_after(self, error: Unloading) -> float:
        """A loop with `except BaseException` asks again at once, for ever, which would starve other programs."""
        error.__traceback__ = error.__context__ = None  # one error serves the whole run, and would grow
        self._unloadings += 1
        if self._unloadings == _UNLOADINGS_AT_ONCE:
            logger.warning("%s: a run that is over goes on, since its program catches CancelledError", self.id)
        return 0.0 if self._unloadings < _UNLOADINGS_AT_ONCE else 1.0

    def _typed(self, value: Any, function: Callable[..., Any], name: str) -> Any:
        return results.as_type(value, results.returned_by(function), name) if self._entry.typed else value

    def _result_of(self, child: Tool[..., Any], value: Any, name: str) -> Any:
        return results.as_type(value, results.returned_by(child.function), name)

    def _start_map(self, name: str, work: object, items: Sequence[Mapping[str, Any]]) -> Future[None]:
        """Checks every item before the first is carried out: a list that has shifted could repeat an action."""
        program, changed = self._running.state.program, []
        if not isinstance(work, Tool):
            checked_function(work, "step")
        for index, each in enumerate(items):
            named = checked_name(f"{name}[{index}]")
            intent = self._intent(named, work, each, InProgram(self)) if isinstance(work, Tool) else None
            if (
                intent
                and (op := program.calls.get(named))
                and (op.tool, op.digest) != (intent.offer.tool.name, intent.digest)
            ):
                changed.append(intent)
            for recorded in (named, f"{named}.result"):  # so that one that is tried anew need not wait for later ones
                if recorded in program.calls or recorded in program.steps:
                    self._reach(recorded)

        async def compare(running: Run) -> None:
            for intent in changed:
                await running.calls.record(intent)

        return self._run(compare) if changed else settled(None)

    def _intent(self, name: str, tool: Tool[..., Any], given: Mapping[str, Any], caller: InProgram) -> NamedCall:
        arguments = recording.arguments_for(checked_tool(tool), given, name)
        return NamedCall(name, Offer(tool, caller), arguments, digest(canonical_json(arguments))[:32])

    def _offer_to_children(self, target: Tool[..., Any]) -> None:
        """A block's children run in this process, which alone has what they need."""
        with self._lock:
            if self._engine is not None and not (target in self._for_children and self._running.program.child_tools):
                self._for_children = with_companions([*self._for_children, target])
                self._running.program.child_tools = setups.tool_references(self.id, self._for_children)

    @contextmanager
    def _side_by_side(self, concurrency: int) -> Iterator[None]:
        widths, self._running.steps.take_turns = self._running.program.widths, True
        widths.append(concurrency)
        try:
            yield
        finally:
            widths.remove(concurrency)

    def _start_wait(self, wanted: wants.Wait) -> Future[tuple[Any, DeadreckonError | None]]:
        self._refuse_inside_tool("a wait")
        return self._run(lambda running: running.waits.wait(wanted))

    def _reach(self, name: str) -> None:
        self._running.branches.check()
        self._running.path.reach(name, has_context=enclosing.get() is not None)

    @contextmanager
    def _once_a_run(self, name: str) -> Iterator[ev.StepFailed | None]:
        """Gives what an earlier run met at this point, if that was a failure. After one, the name is free again."""
        if checked_name(name) in self._steps_begun:
            raise UsageError(
                f"{self.id}: this run has used the name {name!r} already, and would only get that value again. "
                f'Give each step or turn a name of its own, as in f"{name}-{{count}}".'
            )
        self._steps_begun.add(name)
        try:
            self._reach(name)
            earlier = self._running.path.earlier_failure(name)
            described = earlier.error if earlier else None
            if described and (error := recording.error_from_json(described.value, self._own_module)):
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
                    described = recording.error_as_json(error, self._own_module)
                    path.note_failure(Failure(step, shorten(describe(error)), described, None))
                raise
            finally:
                if self.workspace is not None:
                    self._run(lambda running: running.steps.end_turn(step))

    def _may_take_turn(self, name: str) -> bool:
        """Not while the turns that are under way may use up the limit."""
        state = self._running.state
        with self._lock:
            room = (state.setup.max_turns or math.inf) - state.memory.turns - len(self._turns_under_way)
            if may := room > 0 or not self._turns_under_way or name in state.program.steps:
                self._turns_under_way.add(name)
            return may

    def _start_step(self, step: Step, kind: StepKind) -> Future[None]:
        if kind == "step":
            self._refuse_inside_tool("a step")
        with_files = kind == "step" and self.workspace is not None
        return self._run(lambda running: running.steps.begin_in_turn(step)) if with_files else settled(None)

    def _journalling(self, name: str, kind: StepKind) -> AbstractContextManager[None]:
        return step_footprint(self._running.lease, name) if kind == "step" else nullcontext()

    def _finish_step(self, step: Step, kind: StepKind, value: object, earlier: ev.StepFailed | None) -> Future[Any]:
        if earlier is not None:
            reason = f"{step.name!r} has succeeded, where an earlier run caught {earlier.reason} and went on"
            return self._run(lambda running: running.tenure.leave_path(reason))
        value = recording.as_json(value, f"the value of {step.name!r}", escaping=kind != "step")
        return self._start_record(step.name, value, kind, _tokens_in(value) if kind == "turn" else (0, 0), step)

    def _enclose(self, task: "Task") -> None:
        self._outer = enclosing.get()
        enclosing.set(task)

    def _hold(self, caller: InProgram) -> Held[Run]:
        if self._held is not None:
            raise UsageError(f"this run of {self.id} has been entered before. Call client.task({self.id!r}) again.")
        assert self._engine is not None
        entry = replace(self._entry, tools=[Offer(tool, caller) for tool in self._tools])
        closed = f"the block of client.task({self.id!r}) has ended. Make its calls inside the block."
        self._held = Held(partial(run.running, self._engine.value, entry), closed, self._engine.group)
        return self._held

    def _run(self, function: Callable[[Run], Awaitable[T]]) -> Future[T]:
        return self._entered.run(function)

    def _refuse_inside_tool(self, what: str) -> None:
        if isinstance(owner := inside_tool.get(), TaskBase) and owner._entry is self._entry:
            raise UsageError(
                f"a tool of {self.id} cannot make {what} on the same task, which waits for that tool. "
                "Move it out of the tool, or give it a task of its own."
            )

    def _start_call(
        self,
        name: str,
        tool: Tool[..., Any],
        given: Mapping[str, Any],
        caller: InProgram,
        guarded: bool,
        repeat_of: str | None,
        batch: str | None = None,
    ) -> Future[Any]:
        intent = self._intent(checked_name(name), tool, given, caller)
        intent = intent._replace(guarded=guarded, repeat_of=repeat_of, batch=batch)
        self._refuse_inside_tool("a call")
        if tool.contract.starts_child:
            self._offer_to_children(tool)
        self._reach(name)
        if receipt := self._running.calls.receipt_at_hand(intent):
            return settled(receipt.copied())

        async def call(running: Run) -> Any:
            try:
                return await running.calls.call(intent)
            except (CallFailed, NeedsDecision) as error:
                raise error from caller.error

        return self._run(call)

    def _start_recall(self, name: str, kind: StepKind | None = None) -> Future[tuple[bool, Any]]:
        name, running = checked_name(name), self._running
        if kind is None:
            running.path.resume_from(name)
        elif kind == "turn":
            running.branches.check()
        if recalled := running.steps.recall_at_hand(name, kind):
            return settled(recalled)
        return self._run(lambda running: running.steps.recall(name, kind))

    def _start_record(
        self, name: str, value: object, kind: StepKind, tokens: Tokens = (0, 0), step: Step | None = None
    ) -> Future[Any]:
        name, usage = checked_name(name), Usage(*map(int, tokens))
        plain = recording.as_json(value, f"the value of {name!r}", escaping=kind != "step")
        if kind == "step" and step is None:
            self._refuse_inside_tool("a step")
            self._reach(name)
        return self._run(lambda running: running.steps.record(name, kind, plain, usage, step))

    def _start_publish(self, name: str, text: str) -> Future[None]:
        if not isinstance(text, str):
            raise UsageError(f"publish takes text, and not {text!r:.60}")
        name, text = checked_name(name), recording.as_json(text, "the text", escaping=True)

        async def publish(running: Run) -> None:
            context = running.lease.context
            masked = context.log.mask.value(text)
            for start in range(0, len(masked), LIVE_CHARS):
                await context.show_live(self.id, Live(1, "text", masked[start : start + LIVE_CHARS], name=name))

        return self._run(publish)

    def _start_names(self, prefix: str) -> Future[list[str]]:
        async def names(running: Run) -> list[str]:
            found = [name for name in running.state.program.steps if name.startswith(prefix)]
            running.path.resume_from(found[-1] if found else "")
            return found

        return self._run(names)

    def _start_end(self, error: BaseException | None) -> Future[None]:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        ending = None if isinstance(error, SystemExit) and not error.code else error
        if self._entered.is_inherited:  # the parent ends the run
            return settled(None)
        return self._run(lambda running: running.end(ending, self.answer, leave_open=self._stays_open))


def _tokens_in(reply: object) -> Tokens:
    """As OpenAI's and Anthropic's replies give them."""
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not isinstance(usage, dict):
        return 0, 0
    read = usage.get("input_tokens", usage.get("prompt_tokens"))
    written = usage.get("output_tokens", usage.get("completion_tokens"))
    return (read, written) if isinstance(read, int) and isinstance(written, int) else (0, 0)
