"""Runs a service's handler for each task that may need it."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from deadreckon.errors import DeadreckonError
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.log import Log, TaskLog
from deadreckon.runtime.ports import Stored
from deadreckon.schemas import envelope
from deadreckon.schemas.events import CleanupFinished, LeaseReleased

logger = logging.getLogger(__name__)


class Supervisor:
    """Calls `handle`, once at a time for a task, at the start and after each new event. It returns when idle."""

    def __init__(
        self,
        log: Log,
        handle: Callable[[TaskLog], Awaitable[None]],
        *,
        is_ours: Callable[[str], bool] = lambda _: True,
        wakes: Callable[[Stored], bool] = lambda _: True,
    ) -> None:
        self._log, self._handle, self._is_ours, self._wakes = log, handle, is_ours, wakes
        self._woken: dict[str, bool] = {}
        self._rescan = anyio.Event()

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
            try:
                while True:
                    self._rescan = anyio.Event()
                    for task_id in [log.scope] if log.scope else await log.patiently(log.stream.tasks):
                        if self._is_ours(task_id) and (log.scope or not await self._is_dormant(task_id)):
                            self._wake(group, task_id)
                    await self._rescan.wait()
            finally:
                log.on_event.remove(on_event)

    async def _is_dormant(self, task: str) -> bool:
        last = await self._log.patiently(lambda: self._log.stream.last(task))
        with suppress(envelope.Unreadable):
            body = envelope.decode(last.data).body if last else None
            return isinstance(body, LeaseReleased | CleanupFinished) and body.dormant
        return False

    def _wake(self, group: TaskGroup, task_id: str) -> None:
        if task_id not in self._woken:
            group.start_soon(self._attend, task_id)
        self._woken[task_id] = True

    async def _attend(self, task_id: str) -> None:
        delay = 0.5
        while self._woken[task_id]:
            self._woken[task_id] = False
            try:
                async with self._log.open(task_id, must_exist=False, fresh=False) as task:
                    await self._handle(task)
            except Exception as error:
                if self._log.scope is not None:
                    raise
                # One task's trouble must not stop the others.
                unexpected = None if isinstance(error, DeadreckonError | OSError) else error
                logger.warning("%s: %s", task_id, error, exc_info=unexpected, extra={"task": task_id})
                self._woken[task_id] = True
                await anyio.sleep(delay)
                delay = min(2 * delay, 60.0)
        del self._woken[task_id]
