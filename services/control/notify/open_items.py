"""The whole inbox, kept up to date from the log."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from deadreckon.bus.ports import Stored
from deadreckon.log import catalog
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import listing
from deadreckon.projections.views.inbox import Item
from deadreckon.projections.views.listing import TaskBrief
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects

# A task has no worker for a moment after each `run`, `resume` and `approve --resume`.
GRACE_SECONDS = 15.0
_MAY_PASS = ("unattended", "unmade", "schedule")
_AGAIN_SECONDS = 10.0

ScheduleItems = Callable[[], Awaitable[dict[str, Item]]]


class OpenItem(NamedTuple):
    item: Item
    asked_at: float
    due: float
    """By our own clock, since a worker's may be wrong."""


class OpenItems:
    def __init__(self, context: Context, of_schedules: ScheduleItems) -> None:
        self._context, self._of_schedules = context, of_schedules
        self.by_id: dict[str, OpenItem] = {}
        self._ids: dict[str, list[str]] = {}
        self._timers: dict[str, float] = {}
        self._running: set[str] = set()
        self._changed: set[str] | None = None
        """None until every task has been read."""

    @property
    def may_grow(self) -> bool:
        """Whether an item may come with nobody doing anything: a worker may be dead, or a timer may run out."""
        return bool(self._running or self._changed or self._timers.keys() - {subjects.SCHEDULES})

    @contextmanager
    def following(self) -> Iterator[None]:
        self._context.log.on_event.append(self._hear)
        try:
            yield
        finally:
            self._context.log.on_event.remove(self._hear)

    def _hear(self, stored: Stored) -> None:
        if self._changed is not None and subjects.is_name(stored.task):
            self._changed.add(stored.task)

    async def hear_the_rest(self) -> None:
        """What no delivery has announced yet."""
        async for page in self._context.log.history(None, self._context.log.heard):
            for stored in page:
                self._hear(stored)

    def forget(self) -> None:
        self._changed = None
        for each in (self.by_id, self._ids, self._timers, self._running):
            each.clear()

    async def update(self) -> None:
        context = self._context
        if self._changed is None:
            self._changed = {subjects.SCHEDULES}
            try:
                for brief in (await catalog.current(context.log, catalog.path_for(context.settings))).values():
                    self._take(brief)
            except BaseException:
                self._changed = None
                raise
        now = context.machine.now()
        self._changed |= {task for task, at in self._timers.items() if at <= now}
        for task_id in list(self._changed):
            self._changed.discard(task_id)
            self._timers[task_id] = now + _AGAIN_SECONDS  # in case this fails, or is cut off
            await self._read(task_id, fresh=False)

    async def confirm(self, its_id: str) -> OpenItem | None:
        """As the stream's leader has it, so that nothing goes out that was decided meanwhile."""
        if (known := self.by_id.get(its_id)) is not None:
            await self._read(subjects.SCHEDULES if known.item.kind == "schedule" else known.item.task, fresh=True)
        return self.by_id.get(its_id)

    async def _read(self, task_id: str, *, fresh: bool) -> None:
        now = self._context.machine.now
        if task_id == subjects.SCHEDULES:
            items = await self._of_schedules()
            self._replace(task_id, {its_id: (now() - item.age_seconds, item) for its_id, item in items.items()})
            self._timers[task_id] = now() + _AGAIN_SECONDS
            return
        async with self._context.log.open(task_id, must_exist=False, fresh=fresh) as task:
            self._take_task(task.state)

    def _take_task(self, task: Task) -> None:
        if task.exists:
            self._take(listing.entry(task, self._context.machine.now()))
        else:
            self._replace(task.id, {})

    def _take(self, brief: TaskBrief) -> None:
        self._replace(brief.id, brief.items_by_id(self._context.machine.now()))
        if brief.until is not None:
            self._timers[brief.id] = brief.until
        if brief.status == "running":
            self._running.add(brief.id)

    def _replace(self, task_id: str, items: dict[str, tuple[float, Item]]) -> None:
        now = self._context.machine.now()
        self._timers.pop(task_id, None)
        self._running.discard(task_id)
        due = {its_id: self.by_id.pop(its_id).due for its_id in self._ids.pop(task_id, ())}
        for its_id, (asked_at, item) in items.items():
            grace = GRACE_SECONDS if item.kind in _MAY_PASS else 0.0
            self.by_id[its_id] = OpenItem(item, asked_at, due.get(its_id, now + grace))
            self._ids.setdefault(task_id, []).append(its_id)
