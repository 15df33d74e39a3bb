"""Runs a service's handler for each task that may need it."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup

from deadreckon.bus.ports import Stored
from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import task_group
from deadreckon.errors import DeadreckonError
from deadreckon.host import traces
from deadreckon.host.home import Home
from deadreckon.log.stream_view import Log
from deadreckon.log.task_log import TaskLog
from deadreckon.schemas import envelope
from deadreckon.schemas.events import Body, CleanupFinished, LeaseReleased, LookupFinished, TaskErased

logger = logging.getLogger(__name__)

_TASKS_A_PAGE = 250
_FOLDS_AT_ONCE = 4
_CLEARING_SECONDS = 1.0
# Sleeps stand still while a laptop's lid is shut; the time of day does not.
_LONGEST_SLEEP_SECONDS = 60.0


def says_dormant(last: Body | None) -> bool:
    is_idle = isinstance(last, LeaseReleased | CleanupFinished | LookupFinished) and last.dormant
    return is_idle or isinstance(last, TaskErased)


class Supervisor:
    """Calls `handle`, once at a time for a task, at the start and after each new event.

    `handle` returns when idle, and may name a time of day at which to be called again. The task need not stay in
    memory until then.
    """

    def __init__(
        self,
        log: Log,
        handle: Callable[[TaskLog], Awaitable[float | None]],
        *,
        is_ours: Callable[[str], bool] = lambda _: True,
        wakes: Callable[[Stored], bool] = lambda _: True,
        skips: Callable[[Body | None], bool] = says_dormant,
        clears: Home | None = None,
    ) -> None:
        """At the start it `skips` a task by its last event. It `clears` a home of what erased tasks have left."""
        self._skips, self._clears = skips, clears
        self._erased: set[str] = set()
        self._more_erased = anyio.Event()
        self._log, self._handle, self._is_ours, self._wakes = log, handle, is_ours, wakes
        self._woken: dict[str, bool] = {}
        self._alarms: dict[str, float] = {}
        self._next_alarm = math.inf
        self._rescan, self._earlier_alarm = anyio.Event(), anyio.Event()
        self._folding = anyio.Semaphore(_FOLDS_AT_ONCE)

    def rescan(self) -> None:
        """Other tasks may have become ours."""
        self._rescan.set()

    async def run(self) -> None:
        log = self._log
        async with task_group() as group:

            def on_event(stored: Stored) -> None:
                if self._is_ours(stored.task) and self._wakes(stored):
                    self._wake(group, stored.task)

            log.on_event.append(on_event)
            group.start_soon(self._ring_alarms, group)
            if self._clears is not None:
                group.start_soon(self._clear, self._clears)
            try:
                while True:
                    self._rescan = anyio.Event()
                    if log.scope is None:
                        await self._wake_in_turn(group, await self._not_dormant())
                    elif self._is_ours(log.scope):
                        self._wake(group, log.scope)
                    await self._rescan.wait()
            finally:
                log.on_event.remove(on_event)

    async def _not_dormant(self) -> list[str]:
        """The latest first, since one that was at work is more urgent than one that has long slept."""
        log, found = self._log, []
        ours = [task for task in await log.until_answered(log.stream.tasks) if self._is_ours(task)]
        for start in range(0, len(ours), _TASKS_A_PAGE):
            lasts = await log.until_answered(partial(log.stream.lasts, ours[start : start + _TASKS_A_PAGE]))
            found += [(last.seq, last.task) for last in lasts if not self._is_skipped(last)]
        return [task for _, task in sorted(found, reverse=True)]

    def _is_skipped(self, last: Stored) -> bool:
        with suppress(envelope.Unreadable):
            if isinstance(body := envelope.decode(last.data).body, TaskErased):
                self._note_erased(last.task)
            return self._skips(body)
        return False

    def _note_erased(self, task_id: str) -> None:
        if self._clears is not None:
            self._erased.add(task_id)
            self._more_erased.set()

    async def _clear(self, home: Home) -> None:
        """Many at a time, since a prune erases thousands, and each pass lists the home."""
        while True:
            await self._more_erased.wait()
            tasks, self._erased, self._more_erased = self._erased, set(), anyio.Event()
            try:
                await self._log.machine.in_thread(partial(traces.erase, home, tasks))
            except OSError as error:
                logger.warning("what erased tasks have left in %s stays until the next start: %s", home.path, error)
            await anyio.sleep(_CLEARING_SECONDS)

    async def _wake_in_turn(self, group: TaskGroup, task_ids: list[str]) -> None:
        """Thousands of reads at once would time out, and crowd out new work."""

        async def fold(task_id: str) -> None:
            with suppress(Exception):  # it comes again in `_attend`, which reports it
                async with self._log.open(task_id, must_exist=False, fresh=False):
                    pass
            self._folding.release()
            self._wake(group, task_id)

        for task_id in task_ids:
            await self._folding.acquire()
            group.start_soon(fold, task_id)

    async def _ring_alarms(self, group: TaskGroup) -> None:
        now = self._log.machine.now
        while True:
            self._earlier_alarm = anyio.Event()
            self._next_alarm = min(self._alarms.values(), default=math.inf)
            with anyio.move_on_after(min(self._next_alarm - now(), _LONGEST_SLEEP_SECONDS) if self._alarms else None):
                await self._earlier_alarm.wait()
            moment = now()
            due = [task_id for task_id, at in self._alarms.items() if at <= moment]
            for task_id in due:
                del self._alarms[task_id]
            await self._wake_in_turn(group, due)

    def _set_alarm(self, task_id: str, at: float | None) -> None:
        if at is None:
            self._alarms.pop(task_id, None)
            return
        self._alarms[task_id] = at
        if at < self._next_alarm:
            self._earlier_alarm.set()

    def _wake(self, group: TaskGroup, task_id: str) -> None:
        if task_id not in self._woken:
            group.start_soon(self._attend, task_id)
        self._woken[task_id] = True

    async def _attend(self, task_id: str) -> None:
        backoff = Backoff(0.5, 60.0)
        while self._woken[task_id]:
            self._woken[task_id] = False
            try:
                async with self._log.open(task_id, must_exist=False, fresh=False) as task:
                    self._set_alarm(task_id, await self._handle(task))
                    if task.state.life.erasure is not None:
                        self._note_erased(task_id)
            except Exception as error:
                if self._log.scope is not None:
                    raise
                # One task's trouble must not stop the others.
                unexpected = None if isinstance(error, DeadreckonError | OSError) else error
                logger.warning("%s: %s", task_id, error, exc_info=unexpected, extra={"task": task_id})
                self._woken[task_id] = True
                await backoff.sleep()
        del self._woken[task_id]
