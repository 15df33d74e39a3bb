"""Follows the stream into the projection, and answers queries over it."""

import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from functools import partial

import anyio
from anyio.abc import TaskStatus

from deadreckon.bus.ports import Message, Stored
from deadreckon.bus.rpc import RpcService
from deadreckon.bus.service import Metric
from deadreckon.concurrency import collector
from deadreckon.concurrency.groups import task_group
from deadreckon.host import traces
from deadreckon.log import catalog
from deadreckon.log.marks import mark_of
from deadreckon.log.saved_folds import SavedFolds
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import listing, tables
from deadreckon.runtime.context import Context
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas.work import Query, Reproject, Reprojected, Rows
from deadreckon.services.projector import metrics
from deadreckon.services.projector.segments import Segments, folder_for

logger = logging.getLogger(__name__)

_GATHER_SECONDS = 2.0
_MEASURE_SECONDS = 2.0
_EVENTS_PER_COMMIT = 32_000
_BYTES_PER_COMMIT = 64 * 1024 * 1024
_DELIVERED_BYTES = 16 * 1024 * 1024
# A folded task takes far more memory than its events.
_TASKS_PER_COMMIT = 512
_TASKS_KEPT = 256
NEW_EVENTS = 500
"""Fewer are read about as soon as a file is."""
# A save takes longer as its task grows, so there is a rest of this many times as long after it.
_REST = 20


class FoldSaver:
    """Decides when a long task's fold is saved."""

    def __init__(self, folds: SavedFolds) -> None:
        self._folds = folds
        self._saved_at: dict[str, int] = {}
        self._rested_at = 0.0

    def rest_left(self) -> float:
        return self._rested_at - time.monotonic()

    def due(self, tasks: Iterable[Task]) -> Task | None:
        """The one that has gone longest without."""
        wanting = [task for task in tasks if task.readable and self._unsaved(task) >= NEW_EVENTS]
        return max(wanting, key=self._unsaved, default=None)

    def _unsaved(self, task: Task) -> int:
        saved_at = self._saved_at.get(task.id, 0)
        is_gone = 0 < saved_at < task.chain.n and not self._folds.has(task.id)
        return task.chain.n if is_gone else task.chain.n - saved_at

    def save(self, task: Task) -> None:
        began, self._saved_at[task.id] = time.monotonic(), task.chain.n
        try:
            self._folds.save(task)
        except (OSError, RecursionError) as error:
            logger.warning("%s: its fold was not saved, so it resumes from the stream alone: %s", task.id, error)
        self._rested_at = time.monotonic() + _REST * (time.monotonic() - began)


class Projector(RpcService):
    """One at a time may work on a home's projection; the caller holds the lock for that."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._segments = Segments(folder_for(context.settings))
        self._tasks: OrderedDict[str, Task] = OrderedDict()
        self._known: set[str] | None = None
        """The tasks that have been seen, and so may have a history to fold."""
        self._catalog = catalog.path_for(context.settings)
        self._entries: dict[str, listing.TaskBrief] | None = None
        self._saver = FoldSaver(SavedFolds(context.home))
        self._delivered: list[Stored] = []
        self._delivered_bytes = 0
        self._lock = anyio.Lock()
        self._news = anyio.Event()
        self._behind_since: float | None = None
        self._measured: list[Metric] = []
        self._server = context.server("projector", [subjects.SHARED], Query | Reproject, self._answer)

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        context = self._context
        self._segments.load()
        self._behind_since = anyio.current_time()
        context.log.on_event.append(self._hear)
        async with task_group() as group:
            await group.start(self._server.serve)
            task_status.started()
            while True:
                await anyio.sleep(_GATHER_SECONDS)
                self._news = anyio.Event()
                try:
                    async with self._lock:
                        await self._catch_up()
                        await self._save_a_fold()
                except Exception as error:  # a projection is a cache; its trouble must stop no other service
                    logger.warning("the projection is behind: %s", error)
                with anyio.move_on_after(self._saver.rest_left() if self._saver.due(self._tasks.values()) else None):
                    await self._news.wait()

    async def _save_a_fold(self) -> None:
        if self._saver.rest_left() <= 0 and (task := self._saver.due(self._tasks.values())) is not None:
            with anyio.CancelScope(shield=True):  # nothing may fold into it meanwhile
                await self._context.machine.in_thread(partial(self._saver.save, task))

    def _hear(self, stored: Stored) -> None:
        if self._delivered_bytes < _DELIVERED_BYTES:
            self._delivered.append(stored)
            self._delivered_bytes += len(stored.data)
        self._behind_since = self._behind_since or anyio.current_time()
        self._news.set()

    async def measure(self) -> list[Metric]:
        """From the projection as it stands. If it is busy, the figures of the last time."""
        context = self._context
        with anyio.move_on_after(_MEASURE_SECONDS):
            async with self._lock:
                with anyio.CancelScope(shield=True):  # the segments must stay while the query reads them
                    run = partial(_run_query, self._segments)
                    self._measured = await context.machine.in_thread(partial(metrics.read, run, context.machine.now()))
        events = max(0, context.log.heard - self._segments.manifest.seq)
        seconds = anyio.current_time() - self._behind_since if events and self._behind_since else 0.0
        return [
            Metric("projector_lag_events", "gauge", "Events that the projection lacks", events),
            Metric("projector_lag_seconds", "gauge", "For how long it has been behind", seconds),
            *self._measured,
        ]

    async def _answer(self, request: Query | Reproject, _: Message) -> Rows | Reprojected:
        """Sees every event that was acknowledged before it was asked."""
        async with self._lock:
            if isinstance(request, Reproject):
                began = anyio.current_time()
                self._start_over()
                return Reprojected(await self._catch_up(), anyio.current_time() - began)
            await self._catch_up()
            return await self._context.machine.in_thread(partial(_run_query, self._segments, request))

    def _start_over(self) -> None:
        self._segments.discard()
        self._tasks.clear()
        self._delivered.clear()
        self._known = self._entries = None

    async def _is_current_stream(self) -> bool:
        manifest = self._segments.manifest
        return await self._context.log.has(None, mark_of(0, 0, manifest.seq, manifest.digest))

    async def _catch_up(self) -> int:
        """Returns how many events it projected."""
        segments = self._segments
        if segments.manifest.seq and not (segments.intact() and await self._is_current_stream()):
            self._start_over()
        began, events, runs = anyio.current_time(), 0, self._runs()
        try:
            renewed = await self._renew_entries()
            run = await anext(runs, None)
            while run is not None:
                events += len(run[0].rows["events"])
                async with task_group() as group:  # DuckDB writes on another core while we read and fold the next
                    group.start_soon(self._commit, *run)
                    run = await anext(runs, None)
        except BaseException:
            self._tasks.clear()  # they are ahead of the manifest
            self._entries = None
            raise
        finally:
            collector.freeze(False)
        segments.publish()
        if events or renewed or not self._catalog.exists():
            listed = catalog.Catalog(segments.manifest.seq, segments.manifest.digest, [*(self._entries or {}).values()])
            with anyio.CancelScope(shield=True):  # a late write could bring back what an erasure removed
                await self._context.machine.in_thread(partial(catalog.save, self._catalog, listed))
        self._behind_since = began if self._context.log.heard > segments.manifest.seq else None
        return events

    async def _renew_entries(self) -> bool:
        """Before the runs, so that no entry ends up ahead of the manifest."""
        log, now = self._context.log, self._context.machine.now()
        if self._entries is None:
            self._entries = await catalog.current(log, self._catalog) if self._segments.manifest.seq else {}
            return True
        if lapsed := [each.id for each in self._entries.values() if not each.holds_at(now)]:
            await catalog.fold_each(log, iter(lapsed), self._list)
        return bool(lapsed)

    def _list(self, task: Task) -> None:
        assert self._entries is not None
        self._entries[task.id] = listing.entry(task, self._context.machine.now())

    async def _runs(self) -> AsyncIterator[tuple[tables.Batch, Stored]]:
        """What the projection lacks, in parts that each make one commit, and the last message of each."""
        messages: list[Stored] = []
        seq, size = self._segments.manifest.seq, 0
        for stored in self._delivered:  # as far as they leave no gap, they need not be read again
            if stored.seq == seq + len(messages) + 1:
                messages.append(stored)
        self._delivered, self._delivered_bytes = [], 0
        async for page in self._context.log.history(None, seq + len(messages)):
            messages += page
            size += sum(len(stored.data) for stored in page)
            tasks = len({stored.task for stored in messages})
            if len(messages) >= _EVENTS_PER_COMMIT or size > _BYTES_PER_COMMIT or tasks > _TASKS_PER_COMMIT:
                yield await self._project(messages), messages[-1]
                messages, size = [], 0
        if messages:
            yield await self._project(messages), messages[-1]

    async def _state(self, task_id: str, seq: int) -> Task:
        """The task as it was before this message."""
        if self._known is None:
            self._known = await self._context.machine.in_thread(self._segments.task_ids)
        if task_id not in self._tasks:
            self._tasks[task_id] = await self._fold(task_id, seq) if task_id in self._known else Task(task_id)
            self._known.add(task_id)
        self._tasks.move_to_end(task_id)
        return self._tasks[task_id]

    async def _fold(self, task_id: str, seq: int) -> Task:
        found = await self._context.log.saved_fold(task_id)
        task = found[0] if found is not None and found[0].chain.seq < seq else Task(task_id)
        async for page in self._context.log.history(task_id, task.chain.seq):
            for stored in page:
                if stored.seq >= seq:
                    return task
                chain.accept(task, stored.seq, stored.data)
        return task

    async def _project(self, messages: list[Stored]) -> tables.Batch:
        task_ids = filter(subjects.is_name, dict.fromkeys(stored.task for stored in messages))
        states = {task_id: await self._state(task_id, messages[0].seq) for task_id in task_ids}
        batch = await self._context.machine.in_thread(partial(_fold_into_rows, states, messages))
        for task in states.values():
            self._list(task)
        while len(self._tasks) > max(_TASKS_KEPT, len(states)):
            self._tasks.popitem(last=False)
        return batch

    async def _commit(self, batch: tables.Batch, last: Stored) -> None:
        if batch.erased:
            traces.forget_folds(self._context.home, set(batch.erased))
        commit = partial(self._segments.commit, batch.rows, last.seq, envelope.digest(last.data), batch.erased)
        with anyio.CancelScope(shield=True):  # the lock must outlast the thread
            await self._context.machine.in_thread(commit)


def _fold_into_rows(states: dict[str, Task], messages: list[Stored]) -> tables.Batch:
    batch = tables.Batch()
    with collector.paused():
        for stored in messages:
            if (task := states.get(stored.task)) and (event := chain.accept(task, stored.seq, stored.data)):
                batch.add(task, event)
        batch.finish(states)
        if len(messages) >= _EVENTS_PER_COMMIT:
            collector.freeze(True)  # until we have caught up
    return batch


def _run_query(segments: Segments, request: Query) -> Rows:
    from deadreckon.services.projector import query  # imports DuckDB

    return query.run(segments, request)
