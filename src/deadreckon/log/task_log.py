"""A task folded from the stream, and the one function that appends to it."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

import anyio
import msgspec

from deadreckon.bus.ports import Conflict, Stored
from deadreckon.concurrency import collector
from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.waiting import Latch
from deadreckon.errors import Damaged, NotFound, Refused, Unavailable, UsageError
from deadreckon.log.witness import Witness
from deadreckon.projections.state import chain, clocks
from deadreckon.projections.state.objections import objection
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import notices
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.events import Body, ChainRepaired, TaskErased

if TYPE_CHECKING:
    from deadreckon.log.stream_view import Log

logger = logging.getLogger(__name__)

_ACTOR = "janitor"
_ROUTINE = ev.ModelReplied, ev.AttemptStarted, ev.OperationConfirmed, ev.ToolsLoaded, ev.StepOrdered

Decide = Callable[[Task], Body | None]


def check_id(task: str) -> str:
    if not subjects.is_name(task):
        raise UsageError(f"{task!r} is not a valid id. Use 1 to 64 of A-Z, a-z, 0-9, _ and -.")
    return task


def no_task(task_id: str) -> NotFound:
    return NotFound(f"there is no task {task_id}. See which there are with: deadreckon list")


def lost_meanwhile(task_id: str) -> Damaged:
    return Damaged(f"{task_id}: the server has lost events that it acknowledged. See what is gone: deadreckon doctor")


class TaskLog:
    def __init__(self, log: "Log", task_id: str) -> None:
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
                    raise lost_meanwhile(self.state.id)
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
            raise lost_meanwhile(self.state.id)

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
