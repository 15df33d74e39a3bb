"""One process's view of the stream: reading it, following it, and keeping its tasks folded."""

import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import anyio

from deadreckon.bus.ports import Bus, LogRefused, Machine, Stored, Stream
from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import Damaged, Unavailable
from deadreckon.log.marks import Mark, mark_of
from deadreckon.log.masking import Mask
from deadreckon.log.saved_folds import SavedFolds
from deadreckon.log.task_log import TaskLog, check_id, lost_meanwhile, no_task
from deadreckon.projections.state.task import Task
from deadreckon.schemas import envelope, subjects

logger = logging.getLogger(__name__)
T = TypeVar("T")

_SWEEP_SECONDS = 2.0
_IDLE_TASKS_KEPT = 256
_COUNTS = 5


class Trouble(NamedTuple):
    since: float
    error: Unavailable
    appending: bool
    """Then a read that succeeds does not end it."""


class Log:
    """Every call waits out an outage; callers that cannot, set a deadline."""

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
            raise lost_meanwhile(task)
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
            await anyio.sleep(_SWEEP_SECONDS)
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
    ) -> AbstractAsyncContextManager[TaskLog]:
        """The task as the leader has it; with `fresh` off, as far as deliveries have brought it."""
        return self._open(check_id(task_id), must_exist, fresh)

    def open_schedules(self) -> AbstractAsyncContextManager[TaskLog]:
        return self._open(subjects.SCHEDULES, must_exist=False, fresh=True)

    @asynccontextmanager
    async def _open(self, task_id: str, must_exist: bool, fresh: bool) -> AsyncIterator[TaskLog]:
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
