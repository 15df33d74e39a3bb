"""Tasks folded from the stream, and the one function that appends to it."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple, TypeVar

import anyio
import msgspec

from deadreckon.bus.ports import Bus, Conflict, LogRefused, Machine, Stored, Stream
from deadreckon.concurrency import collector
from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import background_tasks
from deadreckon.concurrency.waiting import Latch
from deadreckon.errors import Damaged, NotFound, Refused, Unavailable, UsageError
from deadreckon.log.marks import Mark, mark_of
from deadreckon.log.masking import Mask
from deadreckon.log.saved_folds import SavedFolds
from deadreckon.log.witness import Witness
from deadreckon.projections.state import chain, clocks
from deadreckon.projections.state.objections import objection
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import notices
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.events import Body, ChainRepaired, TaskErased

logger = logging.getLogger(__name__)
T = TypeVar("T")

SWEEP_SECONDS = 2.0
_IDLE_TASKS_KEPT = 256
_COUNTS = 5
_ACTOR = "janitor"

_ROUTINE = ev.ModelReplied, ev.AttemptStarted, ev.OperationConfirmed, ev.ToolsLoaded, ev.StepOrdered

Decide = Callable[[Task], Body | None]


class Trouble(NamedTuple):
    since: float
    error: Unavailable
    appending: bool
    """Then a read that succeeds does not end it."""


def check_id(task: str) -> str:
    if not subjects.is_name(task):
        raise UsageError(f"{task!r} is not a valid id. Use 1 to 64 of A-Z, a-z, 0-9, _ and -.")
    return task


def no_task(task_id: str) -> NotFound:
    return NotFound(f"there is no task {task_id}. See which there are with: deadreckon list")


def _lost_meanwhile(task_id: str) -> Damaged:
    return Damaged(f"{task_id}: the server has lost events that it acknowledged. See what is gone: deadreckon doctor")


class Log:
    """One process's view of the stream. Every call waits out an outage; callers that cannot, set a deadline."""

    def __init__(
        self, stream: Stream, bus: Bus, machine: Machine, mask: Mask | None = None, folds: SavedFolds | None = None
    ) -> None:
        self.folds, self.marks = folds, stream.marks
        self.stream, self.bus, self.machine, self.mask = stream, bus, machine, mask or Mask()
        self.restore_begun, self.reconnected = anyio.Event(), anyio.Event()
        self.scope: str | None = None
        self.trouble: Trouble | None = None
        self.on_event: list[Callable[[Stored], None]] = []
        self._tasks: dict[str, TaskLog] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._cursor = 0
        self._swept = 0
        """The bus's count of reconnections when we last took stock."""
        self._anchor: Stored | None = None
        """The last message that the cursor reached before any further one."""
        self.heard = 0
        """The highest stream sequence that has been announced."""

    def folded(self) -> list[Task]:
        """The tasks that this process has in memory."""
        return [task.state for task in self._tasks.values() if task.state.exists]

    def note_trouble(self, error: Unavailable, *, appending: bool = False) -> None:
        earlier = self.trouble
        if earlier is None:
            logger.info("%s; trying again", error)
            self.trouble = Trouble(anyio.current_time(), error, appending)
        elif not isinstance(earlier.error, LogRefused):
            self.trouble = Trouble(earlier.since, error, appending or earlier.appending)

    async def until_answered(self, call: Callable[[], Awaitable[T]]) -> T:
        backoff = Backoff(0.02, 1.0)
        while True:
            try:
                result = await call()
            except Unavailable as error:
                self.note_trouble(error)
                await backoff.sleep()
            else:
                if self.trouble is not None and not self.trouble.appending:
                    self.trouble = None
                return result

    async def history(self, task: str | None, after: int = 0) -> AsyncIterator[list[Stored]]:
        """Pages of everything stored after this sequence, up to at least what the leader had when we asked."""
        last = await self.until_answered(lambda: self.stream.last(task))
        if task is not None and after > (last.seq if last else 0):
            raise _lost_meanwhile(task)
        while last is not None and after < last.seq:
            if page := await self.until_answered(lambda: self.stream.read(task, after)):  # noqa: B023
                yield page
                after = page[-1].seq
            else:
                await anyio.sleep(0.05)
                last = await self.until_answered(lambda: self.stream.last(task))

    async def has(self, task: str | None, mark: Mark) -> bool:
        """Whether the marked event is still where it was stored."""
        while not (page := await self.until_answered(lambda: self.stream.read(task, mark.seq - 1, 1))):
            last = await self.until_answered(lambda: self.stream.last(task))
            if last is None or last.seq < mark.seq:
                return False
            await anyio.sleep(0.05)  # a replica that lags has answered
        return mark.names(page[0].data)

    async def saved_fold(self, task_id: str) -> tuple[Task, list[Stored]] | None:
        """The task as of some event, and the messages since, if the home has that and the stream bears it out."""
        if self.folds is None or not self.folds.has(task_id):
            return None
        if (saved := await self.machine.in_thread(partial(self.folds.load, task_id))) is None:
            return None
        page = await self.until_answered(lambda: self.stream.read(task_id, saved.chain.seq - 1, 1))
        if not page or (page[0].seq, envelope.digest(page[0].data)) != (saved.chain.seq, saved.chain.hash):
            return None
        since: list[Stored] = []
        for _ in range(_COUNTS):
            # Counted first, so that an append meanwhile cannot make up for a message that is lost.
            count = (await self.until_answered(lambda: self.stream.tasks(task_id))).get(task_id)
            async for page in self.history(task_id, since[-1].seq if since else saved.chain.seq):
                since += page
            if count == saved.chain.messages + len(since):
                return saved, since
        return None

    @asynccontextmanager
    async def following(self, scope: str | None = None) -> AsyncIterator[None]:
        """Meanwhile, wake whoever waits on this task, or on any. A sweep makes up for deliveries that were lost."""
        self.scope = scope
        async with self.stream.deliveries(scope) as deliveries, background_tasks() as group:
            self._swept = self.bus.reconnections
            self._anchor = last = await self.until_answered(lambda: self.stream.last(scope))
            self._cursor = self.heard = last.seq if last else 0
            group.start_soon(self._receive, deliveries)
            group.start_soon(self._sweep)
            yield

    async def _receive(self, deliveries: AsyncIterator[Stored]) -> None:
        async for stored in deliveries:
            if self._cursor == (stored.previous if self.scope else stored.seq - 1):
                self._advance(stored)
            self._announce(stored)

    def _advance(self, stored: Stored) -> None:
        if stored.seq > self._cursor:
            self._cursor = stored.seq
            if self._swept == self.bus.reconnections:
                self._anchor = stored

    async def _sweep(self) -> None:
        while True:
            await anyio.sleep(SWEEP_SECONDS)
            if self._swept != self.bus.reconnections:
                await self._take_stock()
            async for page in self.history(self.scope, self._cursor):
                self._advance(page[-1])
                for stored in page:
                    self._announce(stored)
            for task in [task for task in self._tasks.values() if task.users and task.behind]:
                with suppress(Damaged):  # events were lost while it read, and the next sweep takes stock
                    await task.refresh()

    async def _take_stock(self) -> None:
        """A server that has lost its newest events gives out their sequences anew."""
        self.reconnected.set()
        reconnections = self.bus.reconnections
        for task in [task for task in self._tasks.values() if task.users]:
            with suppress(Damaged):
                await task.refresh()
        last = self._anchor
        if last is None or not await self.has(self.scope, mark_of(0, 0, last.seq, envelope.digest(last.data))):
            self._anchor, self.heard = None, 0
        # That one is announced again, since a task's first event may have been gone and come back as it was.
        self._cursor, self._swept = self._anchor.seq - 1 if self._anchor else 0, reconnections

    def _announce(self, stored: Stored) -> None:
        if stored.task == subjects.SCHEDULES:  # no news for those who follow tasks
            if (schedules := self._tasks.get(stored.task)) is not None and not self.restore_begun.is_set():
                schedules.hear(stored)
            return
        self.heard = max(self.heard, stored.seq)
        if stored.task == subjects.RESTORE_MARK:
            self.restore_begun.set()  # from here on the tasks are half there, and nobody may act on them
        elif subjects.is_name(stored.task) and not self.restore_begun.is_set():
            if (task := self._tasks.get(stored.task)) is not None:
                task.hear(stored)
            for callback in self.on_event:
                callback(stored)

    def open(
        self, task_id: str, *, must_exist: bool = True, fresh: bool = True
    ) -> AbstractAsyncContextManager["TaskLog"]:
        """The task as the leader has it; with `fresh` off, as far as deliveries have brought it."""
        return self._open(check_id(task_id), must_exist, fresh)

    def open_schedules(self) -> AbstractAsyncContextManager["TaskLog"]:
        return self._open(subjects.SCHEDULES, must_exist=False, fresh=True)

    @asynccontextmanager
    async def _open(self, task_id: str, must_exist: bool, fresh: bool) -> AsyncIterator["TaskLog"]:
        task = self._tasks.get(task_id) or self._tasks.setdefault(task_id, TaskLog(self, task_id))
        task.users += 1
        self._idle.pop(task_id, None)
        try:
            if fresh or task.behind or not task.verified or not task.state.exists:
                await task.refresh()
            if must_exist and not task.state.exists:
                raise no_task(task_id)
            yield task
        finally:
            task.users -= 1
            if task.users == 0:
                self._idle[task_id] = None
                while len(self._idle) > _IDLE_TASKS_KEPT:
                    del self._tasks[self._idle.popitem(last=False)[0]]


class TaskLog:
    def __init__(self, log: Log, task_id: str) -> None:
        self.state = Task(task_id)
        self.witness = Witness(log, self.state)
        self.users = 0
        self.on_event: list[Callable[[Event], None]] = []
        self._log = log
        self._heard = 0
        self._replay_seconds = 0.0
        self._watchers: list[Callable[[], None]] = []
        self._appending = asyncio.Lock()
        self._pending: Event | None = None
        self._verified_at: int | None = None
        """The bus's count of reconnections when the log was last found to have all that we know of."""
        self._borne_out_at: int | None = None
        """The same for what this process has folded, leaving the marks aside."""
        self._verifying = asyncio.Lock()
        self._setbacks = 0

    @property
    def verified(self) -> bool:
        return self._verified_at == self._log.bus.reconnections

    @property
    def behind(self) -> bool:
        return self._heard > self.state.chain.seq

    def _wake(self) -> None:
        for watcher in self._watchers:
            watcher()

    def _fold(self, seq: int, data: bytes) -> None:
        if seq <= self.state.chain.seq:
            return
        message: bytes | Event = data
        if self._pending is not None and self._pending.data == data:
            message, self._pending = self._pending, None
        event = chain.accept(self.state, seq, message)
        if event is not None and (event is message or self.state.life.erasure is not None):
            self.witness.note(event if event is message else None)
        self._wake()
        if event is not None:
            for callback in self.on_event:
                callback(event)

    def hear(self, stored: Stored) -> None:
        if stored.previous == self.state.chain.seq and self._borne_out_at == self._log.bus.reconnections:
            self._fold(stored.seq, stored.data)
        elif stored.seq > max(self._heard, self.state.chain.seq):
            self._heard = stored.seq
            self._wake()

    def take_replay_seconds(self) -> float:
        """The time spent reading and folding since this was last asked."""
        seconds, self._replay_seconds = self._replay_seconds, 0.0
        return seconds

    async def refresh(self) -> None:
        """What was read across a reconnection may come from two different logs, so it is checked anew."""
        reconnections = None
        while reconnections != (reconnections := self._log.bus.reconnections):
            await self._refresh_once()

    async def _refresh_once(self) -> None:
        if self.verified:
            with suppress(Damaged):
                await self._catch_up()
                return
            self._borne_out_at = self._verified_at = None
        await self.verify()

    async def verify(self) -> None:
        """Catch up, and hold the task if its log lacks what this process or its home knows it to have had."""
        log, state, seal = self._log, self.state, partial(self._seal, actor=_ACTOR, request=None)
        async with self._verifying:
            reconnections, was_borne_out = log.bus.reconnections, self._borne_out_at
            self._borne_out_at = self._verified_at = None
            if state.exists and was_borne_out != reconnections and not await self.witness.is_borne_out():
                await self._fold_anew()
            while True:
                self.witness.recall()
                await self._catch_up()
                if log.restore_begun.is_set() or (event := await self.witness.remedy(seal)) is None:
                    break
                if log.bus.reconnections != reconnections:
                    break  # what we have folded may be lost too, and another event may have its sequence
                with suppress(Conflict):
                    await log.until_answered(partial(self._append_remedy, event, state.chain.seq, reconnections))
                    await self._catch_up()
                    await self._announce(event)
            self._borne_out_at = reconnections
            if state.exists and not state.chain.strays:  # else it cannot be held yet
                self._verified_at = reconnections
                self.witness.note_if_new()

    async def _append_remedy(self, event: Event, expected: int, reconnections: int) -> None:
        if self._log.bus.reconnections != reconnections:
            raise Conflict
        await self._log.stream.append(self.state.id, event.data, event.envelope.type, expected)

    async def _fold_anew(self) -> None:
        self.witness.note()  # what we have heard from other homes counts too
        anew = Task(self.state.id)
        async for page in self._log.history(anew.id):
            for stored in page:
                chain.accept(anew, stored.seq, stored.data)
        self.state.become(anew)
        self._heard, self._setbacks = 0, self._setbacks + 1
        self._wake()

    async def _catch_up(self) -> None:
        started = anyio.current_time()
        state = self.state
        found = None if state.exists else await self._log.saved_fold(state.id)
        if found and found[0].chain.seq > state.chain.seq:
            state.become(found[0])
            self._wake()
            self._fold_all(found[1])
        async for page in self._log.history(state.id, state.chain.seq):
            self._fold_all(page)
        self._replay_seconds += anyio.current_time() - started

    def _fold_all(self, messages: list[Stored]) -> None:
        with collector.paused():
            for stored in messages:
                self._fold(stored.seq, stored.data)

    async def changed(
        self,
        since: int,
        timeout: float | None = None,
        matters: Callable[[Task], bool] | None = None,
        sooner: Latch | None = None,
    ) -> None:
        """Return once the state is past this stream sequence, or the timeout is over, or `sooner` is open.

        If it has to wait, it sleeps through the states of which `matters` is false.
        """
        latch = sooner or Latch()
        if self.state.chain.seq > since or self.behind or latch.is_over:
            await anyio.lowlevel.checkpoint_if_cancelled()
        else:

            def watcher() -> None:
                if self.behind or (self.state.chain.seq > since and (matters is None or matters(self.state))):
                    latch.open()

            self._watchers.append(watcher)
            try:
                await latch.wait(timeout)
            finally:
                self._watchers.remove(watcher)
        if self.behind:
            await self.refresh()

    async def until(self, condition: Callable[[Task], bool]) -> None:
        while not condition(self.state):
            await self.changed(self.state.chain.seq)

    @contextmanager
    def interrupted_when(self, condition: Callable[[Task], bool]) -> Iterator[None]:
        """The block is cancelled by the first event that makes this true."""
        with anyio.CancelScope() as scope:

            def watcher() -> None:
                if condition(self.state):
                    scope.cancel()

            self._watchers.append(watcher)
            try:
                yield
            finally:
                self._watchers.remove(watcher)

    async def append(self, actor: str, decide: Decide, request: str | None = None) -> Event | None:
        """Append what `decide` makes of the state, if anything. When another writer was first, decide again.

        The guard on the append is the fence: no event is stored after a state that its writer did not see.
        """
        async with self._appending:
            while True:
                if self.behind or not self.verified:
                    await self._refresh_for_writer()
                if (body := decide(self.state)) is None:
                    return None
                if self._setbacks and not self.state.exists and not isinstance(body, ev.TaskSubmitted):
                    raise _lost_meanwhile(self.state.id)
                event = self._seal(body, actor, request)
                if await self._store(event):
                    break
        if isinstance(event.body, ev.AttemptStarted):
            await self.witness.note_claim(event.body.op)
        await self._announce(event)
        if isinstance(event.body, ChainRepaired):
            await self.verify()
        return event

    async def _refresh_for_writer(self) -> None:
        """A writer may know of operations that the log has just lost, so it cannot simply decide again."""
        before, was_readable = self._setbacks, self.state.readable
        await self.refresh()
        self._refuse_after_loss(before, was_readable)

    def _refuse_after_loss(self, setbacks: int, was_readable: bool) -> None:
        if self._setbacks != setbacks and was_readable and self.state.life.erasure is None:
            raise _lost_meanwhile(self.state.id)

    async def _announce(self, event: Event) -> None:
        actor = event.envelope.actor
        if logger.isEnabledFor(logging.INFO) and self._log.scope is None and not isinstance(event.body, _ROUTINE):
            # No content: an erasure cannot reach a log file.
            facts = {"task": self.state.id, "event": event.envelope.type, "n": event.envelope.n, "actor": actor}
            logger.info("%(task)s: %(event)s by %(actor)s", facts, extra=facts)
        for notice in list(notices.notices_for(self.state, event)):
            await self._log.bus.publish(subjects.notice(notice.kind, notice.task), msgspec.json.encode(notice))

    def _seal(self, body: Body, actor: str, request: str | None) -> Event:
        state, machine = self.state, self._log.machine
        # An event appended after a stray would bridge it, and so hide whatever the stray stands for.
        if state.life.erasure is not None:
            raise Refused(f"{state.id} was {state.life.removal}. Its id cannot be used again.")
        if not isinstance(body, TaskErased) and (
            state.chain.foreign or (state.chain.strays and not isinstance(body, ChainRepaired))
        ):
            raise Damaged(f"{state.id} cannot be changed until it is mended. See: deadreckon show {state.id}")
        if (reason := objection(state, body)) is not None:
            raise AssertionError(f"{state.id}: refusing to append {body.TYPE}: {reason}")
        return envelope.seal(
            self._log.mask.body(body),
            task=state.id,
            n=chain.next_position(state),
            event_id=machine.random_bytes(12).hex(),
            time=datetime.fromtimestamp(machine.now(), UTC),
            actor=actor,
            prev=state.chain.hash,
            request=request,
            clock=machine.clock() if clocks.is_stamped(body) else None,
        )

    async def _store(self, event: Event) -> bool:
        """True if the event is in the log, False if it never can be."""
        log, expected, backoff = self._log, self.state.chain.seq, Backoff(0.02, 1.0, first_at_once=True)
        self._pending, setbacks, was_readable = event, self._setbacks, self.state.readable
        while self.state.chain.seq == expected and self._setbacks == setbacks:
            try:
                reconnections = log.bus.reconnections
                seq = await log.stream.append(self.state.id, event.data, event.envelope.type, expected)
                if reconnections == log.bus.reconnections:
                    self._fold(seq, event.data)
                else:  # the server that acknowledged it may have lost it since
                    await self._refresh_for_writer()
            except (Conflict, Unavailable) as error:
                # Neither says that it was not stored: an earlier try may have landed. The leader knows.
                if isinstance(error, Unavailable):
                    log.note_trouble(error, appending=True)
                await backoff.sleep()
                await self._refresh_for_writer()
        log.trouble = None  # something was stored
        landed, self._pending = self._pending is None, None
        if landed:  # and it may be gone again, if another part of this process has found a loss since
            self._refuse_after_loss(setbacks, was_readable)
        return landed
