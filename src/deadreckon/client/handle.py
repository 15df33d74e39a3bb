"""A task as a program steers and watches it."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
from msgspec import Struct

from deadreckon.client import audit, files, history, inventories, recorded, reports, runs, tasks
from deadreckon.client.bridge import Blocking, Held, blocked_on, blocking
from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine
from deadreckon.client.program import recording
from deadreckon.client.workers import HANDOVER_SECONDS, POLL_SECONDS, has_halted
from deadreckon.concurrency.waiting import awaited
from deadreckon.errors import DeadreckonError, NoResult, Unavailable, UsageError
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.audit import verification
from deadreckon.projections.decide import status
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.inventory import Inventory
from deadreckon.projections.views.report.assembly import Report
from deadreckon.projections.views.summary import Summary
from deadreckon.runtime.context import Context
from deadreckon.schemas import commands as cmd
from deadreckon.schemas.values import Verdict
from deadreckon.schemas.wording import noted
from deadreckon.tools import results

T = TypeVar("T")
P = ParamSpec("P")
PathLike = str | os.PathLike[str]

_LAST = 2**53


class Event(Struct, frozen=True):
    task: str
    n: int
    type: str
    time: datetime
    actor: str
    body: Any


class Cursor:
    """Reads a task's events in order, with no gaps."""

    def __init__(self, context: Context, live: TaskLog) -> None:
        self._context, self._live, self._replayed = context, live, Task(live.state.id)

    async def more(self, after: int) -> list[Event]:
        """Empty once the task has ended or needs a person, or has had no worker for the setting `wait`."""
        context, replayed, live = self._context, self._replayed, self._live
        while True:
            events = []
            async for page in context.log.history(replayed.id, replayed.chain.seq):
                accepted = (chain.accept(replayed, stored.seq, stored.data) for stored in page)
                heads = [event.envelope for event in accepted if event is not None and event.envelope.n > after]
                events += [Event(e.task, e.n, e.type, e.time, e.actor, msgspec.json.decode(e.body)) for e in heads]
                if events:
                    return events
            while live.state.chain.seq <= replayed.chain.seq:
                now = context.machine.now()
                unserved = replayed.leases.current is None and status.is_busy(replayed, now)
                patience = max(HANDOVER_SECONDS, context.settings.wait)
                if has_halted(replayed, now) or (unserved and now - replayed.updated_at > patience):
                    return []
                await live.changed(replayed.chain.seq, POLL_SECONDS)


async def _bring_files_back(engine: Engine, task_id: str) -> None:
    async with engine.workers(task_id) as workers:
        await workers.until_rest(engine.client.notify)
        are_back = not workers.task.state.leases.recovery_wanted
    if not are_back:
        raise Unavailable(f"{task_id} has gone back, but its files may not be back yet. See: deadreckon show {task_id}")


class TaskHandle:
    def __init__(self, engine: Held[Engine], task_id: str, *, hosts: bool, returns: Any = Any) -> None:
        self.id = task_id
        self._engine, self._hosts, self._returns = engine, hosts, returns

    async def _use(
        self, use_case: Callable[Concatenate[ControlClient, str, P], Awaitable[T]], *given: P.args, **named: P.kwargs
    ) -> T:
        return await awaited(self._engine.run(lambda engine: use_case(engine.client, self.id, *given, **named)))

    async def _host(self) -> None:
        if self._hosts:
            await awaited(self._engine.run(lambda engine: engine.host(self.id)))

    def _command(self, kind: type[cmd.Command], **fields: Any) -> Awaitable[None]:
        """It is sent at once, whenever it is awaited."""

        async def send(engine: Engine) -> None:
            await engine.client.command(kind, self.id, **fields)
            if self._hosts:
                await engine.host(self.id)

        return awaited(self._engine.run(send))

    def send(self, text: object, topic: str | None = None, *, id: str | None = None) -> Awaitable[None]:
        """Text or JSON, to steer it, continue it, or be received. A second with this id and topic is dropped."""
        if text is None:
            raise UsageError("a message is text or JSON, and not None")
        content = text if isinstance(text, str) else recording.as_json(text, "the message")
        return self._command(cmd.Send, text=content, topic=topic, once_for=None if id is None else str(id))

    def approve(self, op: str, note: str = "") -> Awaitable[None]:
        return self._command(cmd.Approve, op=op, note=note)

    def deny(self, op: str, note: str = "") -> Awaitable[None]:
        return self._command(cmd.Deny, op=op, note=note)

    def accept(self, note: str = "") -> Awaitable[None]:
        """Accept a looser policy or contract, or a program's new path."""
        return self._command(cmd.Accept, note=note)

    def resolve(
        self,
        op: str,
        verdict: Verdict,
        note: str,
        *,
        retry: bool = False,
        receipt: Any = None,
        items: Iterable[int] = (),
        attempt: int | None = None,
    ) -> Awaitable[None]:
        """With "partly", `items` are those of a batch that happened, counted from 1.

        `attempt` is the one that you checked. After a retry, a verdict that it did not happen must name it.
        """
        terms = {"retry": retry, "receipt": receipt, "items": tuple(items), "attempt": attempt}
        return self._command(cmd.Resolve, op=op, verdict=verdict, note=note, **terms)

    def undo(self, op: str, note: str = "", *, by_hand: bool = False) -> Awaitable[None]:
        """With `by_hand` nothing runs, and the note records how you reversed it yourself."""
        return self._command(cmd.UndoByHand if by_hand else cmd.Undo, op=op, note=note)

    def stop(self, note: str = "", *, everything: bool = False) -> Awaitable[None]:
        return self._command(cmd.Stop, scope="all" if everything else "exchange", note=note)

    async def resume(self) -> None:
        """Have it go on, as after a rewind or a fork. With no pool, this process works on it."""
        await self._use(runs.resume, {})
        self._hosts = True
        await self._host()

    async def rewind(self, to: int, note: str = "") -> list[history.OutsideAction]:
        """Take its memory and files back to this event. Returns what it did outside since, which still stands."""
        await awaited(self._engine.run(lambda engine: engine.let_go(self.id)))
        try:
            standing = await self._use(history.rewind, to, note)
        except DeadreckonError:
            await self._host()
            raise
        await awaited(self._engine.run(lambda engine: _bring_files_back(engine, self.id)))
        return standing

    async def fork(
        self,
        *,
        id: str,
        at: int | None = None,
        workspace: PathLike | None = None,
        model: str | None = None,
        note: str = "",
    ) -> "TaskHandle":
        """A new task with this one's memory and files at an event, and its ledger as it is now."""
        await self._use(history.fork, id, at, None if workspace is None else os.fspath(workspace), model, note)
        await awaited(self._engine.run(lambda engine: _bring_files_back(engine, id)))
        return TaskHandle(self._engine, id, hosts=self._hosts)

    async def restore(self, to: PathLike, at: int | None = None) -> files.Restored:
        """Write its files, as of an event, to a new or empty folder, or to a .tar or .tar.gz file."""
        return await self._use(files.restore, os.fspath(to), at)

    async def diff(
        self, start: int | None = None, end: int | None = None, *, patch: bool = False
    ) -> list[files.FileChange]:
        """The paths that differ between two events: by default, the first snapshot that is kept and the last."""
        task = await self._use(ControlClient.task)
        return (await self._use(lambda client, _: files.diff(client, task, start, end, patch)))[0]

    async def report(self) -> Report:
        """Which files returned, which remote changes remain, which access was withdrawn, and what needs a person."""
        return await self._use(reports.report)

    async def inventory(self) -> Inventory:
        """Every connection of its that leaves the recovery boundary."""
        return await self._use(inventories.of_task)

    async def export_audit(self, to: PathLike) -> verification.Verdict:
        """Write its record to a new, signed file. Returns what a check of that file says."""
        return await self._use(audit.export, os.fspath(to))

    async def show(self) -> Summary:
        """What `deadreckon show --json` prints."""
        return await self._use(tasks.show)

    async def recall(self, name: str, default: Any = None) -> Any:
        """What its program has recorded under this name, as JSON."""
        return await self._use(recorded.value, name, default)

    async def values(self, prefix: str = "") -> dict[str, Any]:
        """All that it has recorded under names that begin so, oldest first."""
        return await self._use(recorded.values, prefix)

    def _live(self, name: str) -> Held[recorded.Parts]:
        engine = self._engine.value
        return Held(lambda: recorded.live(engine, self.id, name), "read the live text inside its `with` block")

    @asynccontextmanager
    async def live(self, name: str) -> AsyncIterator[AsyncIterator[str]]:
        """The text that its program publishes from now on, until the name is recorded, or it ends or needs a person."""

        async def parts() -> AsyncIterator[str]:
            while (part := await awaited(held.run(anext))) is not None:
                yield part

        held = self._live(name)
        try:
            await awaited(held.entered)
            yield parts()
        finally:
            held.leave()

    def _cursor(self) -> Held[Cursor]:
        engine = self._engine.value

        @asynccontextmanager
        async def reading() -> AsyncIterator[Cursor]:
            async with engine.following(self.id) as (_, live):
                yield Cursor(engine.context, live)

        return Held(reading, f"the events of {self.id} are no longer being read")

    async def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Those past this position, as they come, until the task ends or needs a person."""
        cursor = self._cursor()
        try:
            await awaited(cursor.entered)
            while events := await awaited(cursor.run(lambda reader: reader.more(after))):
                for event in events:
                    yield event
        finally:
            cursor.leave()

    async def wait(self) -> Summary:
        """Until the task ends or needs a person."""
        async for _ in self.events(_LAST):
            pass
        return await self.show()

    async def result(self, returns: Any = None) -> Any:
        """Its program's result, or its answer, however long that takes. Raises NoResult if it fails or is stopped."""

        async def ended(engine: Engine) -> Any:
            async with engine.following(self.id) as (context, task):
                state, now = task.state, context.machine.now
                await task.until(
                    lambda _: (
                        (state.life.is_over or not state.readable)
                        and status.standing(state, now()).status in status.FINISHED
                    )
                )
                if state.life.answer is None or state.life.stopped or state.life.failure:
                    standing = status.standing(state, now())
                    raise NoResult(noted(f"{self.id} is {standing.status}", standing.reason))
                return await engine.context.unpack(self.id, state.life.answer, "read")

        return results.as_type(await awaited(self._engine.run(ended)), returns or self._returns, self.id)


class BlockingTaskHandle(Blocking[TaskHandle]):
    """`TaskHandle`, for a program with no event loop."""

    send = blocking(TaskHandle.send)
    approve = blocking(TaskHandle.approve)
    deny = blocking(TaskHandle.deny)
    accept = blocking(TaskHandle.accept)
    resolve = blocking(TaskHandle.resolve)
    undo = blocking(TaskHandle.undo)
    stop = blocking(TaskHandle.stop)
    resume = blocking(TaskHandle.resume)
    rewind = blocking(TaskHandle.rewind)
    restore = blocking(TaskHandle.restore)
    diff = blocking(TaskHandle.diff)
    report = blocking(TaskHandle.report)
    inventory = blocking(TaskHandle.inventory)
    export_audit = blocking(TaskHandle.export_audit)
    show = blocking(TaskHandle.show)
    wait = blocking(TaskHandle.wait)
    result = blocking(TaskHandle.result)
    recall = blocking(TaskHandle.recall)
    values = blocking(TaskHandle.values)
    _fork = blocking(TaskHandle.fork)

    @property
    def id(self) -> str:
        return self._twin.id

    def fork(
        self,
        *,
        id: str,
        at: int | None = None,
        workspace: PathLike | None = None,
        model: str | None = None,
        note: str = "",
    ) -> "BlockingTaskHandle":
        return BlockingTaskHandle(self._held, self._fork(id=id, at=at, workspace=workspace, model=model, note=note))

    @contextmanager
    def live(self, name: str) -> Iterator[Iterator[str]]:
        held = self._twin._live(name)
        try:
            blocked_on(held.entered)
            yield iter(lambda: blocked_on(held.run(anext)), None)
        finally:
            held.leave()

    def events(self, after: int = 0) -> Iterator[Event]:
        cursor = self._twin._cursor()
        try:
            blocked_on(cursor.entered)
            while events := blocked_on(cursor.run(lambda reader: reader.more(after))):
                yield from events
        finally:
            cursor.leave()
