"""Follows the stream into the projection, and answers queries over it."""

import logging
from collections import OrderedDict
from functools import partial

import anyio
from anyio.abc import TaskStatus

from deadreckon.host.background import server_label
from deadreckon.projections import chain, tables
from deadreckon.projections.tables import Row
from deadreckon.projections.task import Task
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.ports import Message, Stored
from deadreckon.runtime.service import Endpoint, Metric, Service
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas.events import TaskErased
from deadreckon.schemas.work import Query, Rows
from deadreckon.services.projector import metrics
from deadreckon.services.projector.segments import Manifest, Segments

logger = logging.getLogger(__name__)

_GATHER_SECONDS = 2.0
_MEASURE_SECONDS = 2.0
_EVENTS_PER_COMMIT = 50_000
_BYTES_PER_COMMIT = 64 * 1024 * 1024
_TASKS_KEPT = 256


class Projector(Service):
    """One at a time may work on a home's projection; the caller holds the lock for that."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._segments = Segments(context.home.projections / f"stream{server_label(context.settings)}")
        self._tasks: OrderedDict[str, Task] = OrderedDict()
        self._lock = anyio.Lock()
        self._news = anyio.Event()
        self._behind_since: float | None = None
        self._measured: list[Metric] = []
        self._server = context.server("projector", [subjects.SHARED], Query, self._query)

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
                except Exception as error:  # a projection is a cache; its trouble must stop no other service
                    logger.warning("the projection is behind: %s", error)
                await self._news.wait()

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._server.endpoint]

    def _hear(self, _: Stored) -> None:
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

    async def _query(self, request: Query, _: Message) -> Rows:
        """Sees every event that was acknowledged before it was asked."""
        async with self._lock:
            await self._catch_up()
            return await self._context.machine.in_thread(partial(_run_query, self._segments, request.sql))

    async def _is_current_stream(self) -> bool:
        log, manifest = self._context.log, self._segments.manifest
        while not (page := await log.patiently(lambda: log.stream.read(None, manifest.seq - 1, 1))):
            last = await log.patiently(lambda: log.stream.last(None))
            if last is None or last.seq < manifest.seq:
                return False
            await anyio.sleep(0.05)  # a replica that lags has answered
        return envelope.digest(page[0].data) == manifest.digest

    async def _catch_up(self) -> None:
        segments = self._segments
        if segments.manifest.seq and not (segments.intact() and await self._is_current_stream()):
            segments.manifest = Manifest()
            self._tasks.clear()
        batch: list[Stored] = []
        began = anyio.current_time()
        try:
            async for page in self._context.log.history(None, segments.manifest.seq):
                batch += page
                if len(batch) >= _EVENTS_PER_COMMIT or sum(len(stored.data) for stored in batch) > _BYTES_PER_COMMIT:
                    await self._project(batch)
                    batch = []
            if batch:
                await self._project(batch)
            self._behind_since = began if self._context.log.heard > segments.manifest.seq else None
        except BaseException:
            self._tasks.clear()  # they are ahead of the manifest
            raise

    async def _state(self, task_id: str) -> Task:
        """The task as of the manifest."""
        if task_id not in self._tasks:
            task, position = Task(task_id), self._segments.manifest.seq
            if position:
                async for page in self._context.log.history(task_id):
                    for stored in page:
                        if stored.seq <= position:
                            chain.accept(task, stored.seq, stored.data)
            self._tasks[task_id] = task
        self._tasks.move_to_end(task_id)
        return self._tasks[task_id]

    async def _project(self, batch: list[Stored]) -> None:
        named = [stored for stored in batch if subjects.is_name(stored.task)]
        states = {task_id: await self._state(task_id) for task_id in {stored.task: None for stored in named}}

        def commit() -> None:
            rows, digest = _rows(states, named), envelope.digest(batch[-1].data)
            erased = [row["task"] for row in rows["events"] if row["type"] == TaskErased.TYPE]
            self._segments.commit(rows, batch[-1].seq, digest, erased)

        await self._context.machine.in_thread(commit)
        while len(self._tasks) > _TASKS_KEPT:
            self._tasks.popitem(last=False)


def _rows(states: dict[str, Task], batch: list[Stored]) -> dict[str, list[Row]]:
    events = []
    touched: dict[tuple[str, str], None] = {}
    for stored in batch:
        task = states[stored.task]
        if (event := chain.accept(task, stored.seq, stored.data)) is not None:
            events.append(tables.event_row(stored.seq, event))
            touched |= dict.fromkeys((task.id, op) for op in tables.touched_operations(task, event))
    erased = {task.id: task.n for task in states.values() if task.erasure is not None}
    events = [row for row in events if row["n"] >= erased.get(row["task"], 0)]
    operations = [(states[task_id], states[task_id].operations[op]) for task_id, op in touched if task_id not in erased]
    return {
        "events": events,
        "tasks": [tables.task_row(task) for task in states.values()],
        "operations": [tables.operation_row(task, op) for task, op in operations],
        "attempts": [row for task, op in operations for row in tables.attempt_rows(task, op)],
    }


def _run_query(segments: Segments, sql: str) -> Rows:
    from deadreckon.services.projector import query  # imports DuckDB

    return query.run(segments, sql)
