"""`Task`, for a program with no event loop."""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import wraps
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from deadreckon.client.bridge import InProgram, blocked_on
from deadreckon.client.program.batches import Batch, checked_branches, checked_items
from deadreckon.client.program.branches import Unloading
from deadreckon.client.program.checks import as_message, checked_child, checked_function, checked_name, checked_wait
from deadreckon.client.program.children import BlockingChild
from deadreckon.client.program.steps import StepKind
from deadreckon.client.program.task import TURN_POLL_SECONDS, Task
from deadreckon.client.program.task_base import TaskBase, Tokens, enclosing
from deadreckon.errors import UsageError
from deadreckon.projections.decide.wants import Wait
from deadreckon.schemas.limits import CALLS_AT_ONCE
from deadreckon.tools.definition import Tool

P = ParamSpec("P")
R = TypeVar("R")


def _paced(method: Callable[Concatenate["BlockingTask", P], R]) -> Callable[Concatenate["BlockingTask", P], R]:
    @wraps(method)
    def paced(task: "BlockingTask", /, *arguments: P.args, **options: P.kwargs) -> R:
        try:
            return method(task, *arguments, **options)
        except Unloading as error:
            time.sleep(task._pause_after(error))
            raise

    return paced


class BlockingTask(TaskBase):
    def __enter__(self) -> Self:
        held = self._hold(InProgram(self))
        with held.entering():
            blocked_on(held.entered)
            self.workspace = held.value.lease.folder
        self._enclose(self._twin())
        return self

    def _twin(self) -> Task:
        twin = Task(self._engine, self._entry, self._tools)
        twin._held, twin.workspace = self._held, self.workspace
        twin._own_module = self._own_module
        return twin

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
        receipt = self._perform(name, tool, arguments)
        return receipt if tool.contract.starts_child else self._typed(receipt, tool.function, name)

    def perform(
        self,
        name: str,
        tool: Tool[..., Any],
        arguments: Mapping[str, Any],
        *,
        guard_repeats: bool = False,
        repeat_of: str | None = None,
    ) -> Any:
        return self._perform(name, tool, arguments, guard_repeats, repeat_of)

    @_paced
    def _perform(
        self,
        name: str,
        tool: Tool[..., Any],
        arguments: Mapping[str, Any],
        guarded: bool = False,
        repeat_of: str | None = None,
        batch: str | None = None,
    ) -> Any:
        receipt = self._waiting_for(self._start_call(name, tool, arguments, InProgram(self), guarded, repeat_of, batch))
        self._running.order.block_until_turn_of(name)
        return receipt

    def _waiting_for(self, future: Future[Any]) -> Any:
        with self._running.branches.thread_waits(is_ours=enclosing.get() is not None):
            return blocked_on(future)

    def sleep(self, name: str, seconds: float) -> None:
        self._wait(Wait(name, seconds))

    def receive(self, name: str, topic: str | None = None, *, timeout: float | None = None, returns: Any = Any) -> Any:
        return as_message(self._wait(Wait(name, timeout, topic or "")), returns, name)

    @_paced
    def _wait(self, wanted: Wait) -> Any:
        wanted = checked_wait(wanted)
        with self._once_a_run(wanted.name):
            value, error = self._waiting_for(self._start_wait(wanted))
            self._running.order.block_until_turn_of(wanted.name)
        if error is not None:
            raise error
        return value

    def spawn(self, name: str, program: Tool[..., Any], /, **arguments: Any) -> BlockingChild:
        return self._spawn(name, program, arguments)

    def _spawn(self, name: str, program: Any, arguments: Mapping[str, Any], batch: str | None = None) -> BlockingChild:
        child = self._perform(name, checked_child(name, program), arguments, batch=batch)
        return BlockingChild(name, child, lambda wanted: self._result_of(program, self._wait(wanted), wanted.name))

    @_paced
    def gather(self, *branches: Callable[[], Any], return_exceptions: bool = False) -> list[Any]:
        """Each branch is a function, and gets a thread."""
        checked_branches(branches, callable, 'lambda: task.call("a", tool)')
        batch = Batch("a gather", len(branches), return_exceptions=return_exceptions)
        with self._side_by_side(CALLS_AT_ONCE):
            return batch.on_threads(lambda index: branches[index](), len(branches), self._running.branches)

    @_paced
    def map(
        self,
        name: str,
        work: Callable[..., Any],
        items: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = CALLS_AT_ONCE,
        return_exceptions: bool = False,
    ) -> list[Any]:
        listed = checked_items(checked_name(name), items, concurrency)

        def item(index: int) -> Any:
            named = f"{name}[{index}]"
            if not isinstance(work, Tool):
                return self.step(named, work, **listed[index])
            if work.contract.starts_child:
                return self._spawn(named, work, listed[index], name).result()
            return self._typed(self._perform(named, work, listed[index], batch=name), work.function, named)

        blocked_on(self._start_map(name, work, listed))
        batch = Batch(repr(name), len(listed), return_exceptions=return_exceptions)
        with self._side_by_side(concurrency):
            return batch.on_threads(item, concurrency, self._running.branches)

    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._typed(self._once(name, "step", function, args, kwargs), function, name)

    def turn(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._typed(self._once(name, "turn", function, args, kwargs), function, name)

    @_paced
    def _once(self, name: str, kind: StepKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        checked_function(function, kind)
        if inspect.iscoroutinefunction(function):
            raise UsageError(f"{name!r} is async, so it needs the async client: async with deadreckon.connect()")
        with self._once_a_run(name) as earlier:
            while kind == "turn" and not self._may_take_turn(name):
                time.sleep(TURN_POLL_SECONDS)
            known, value = blocked_on(self._start_recall(name, kind))
            if known:
                self._running.order.block_until_turn_of(name)
                return value
            with self._attempting(name, earlier) as step:
                blocked_on(self._start_step(step, kind))
                with self._journalling(name, kind):
                    value = function(*args, **kwargs)
                return blocked_on(self._finish_step(step, kind, value, earlier))

    @_paced
    def record(self, name: str, value: object, *, kind: StepKind = "state", tokens: Tokens = (0, 0)) -> Any:
        return blocked_on(self._start_record(name, value, kind, tokens))

    @_paced
    def recall(self, name: str, default: Any = None, *, kind: StepKind | None = None) -> Any:
        known, value = blocked_on(self._start_recall(name, kind))
        return value if known else default

    @_paced
    def publish(self, name: str, text: str) -> None:
        blocked_on(self._start_publish(name, text))

    @_paced
    def names(self, prefix: str = "") -> list[str]:
        return blocked_on(self._start_names(prefix))
