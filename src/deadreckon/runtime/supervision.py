"""Runs a service's handler for each task that may need it."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from deadreckon.errors import DeadreckonError
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.log import Log, TaskLog
from deadreckon.schemas import envelope
from deadreckon.schemas.events import CleanupFinished, LeaseReleased

logger = logging.getLogger(__name__)


async def _is_dormant(log: Log, task: str) -> bool:
    last = await log.patiently(lambda: log.stream.last(task))
    with suppress(envelope.Unreadable):
        body = envelope.decode(last.data).body if last else None
        return isinstance(body, LeaseReleased | CleanupFinished) and body.dormant
    return False


async def for_each_task(log: Log, handle: Callable[[TaskLog], Awaitable[None]]) -> None:
    """Call `handle`, once at a time for a task, at the start and after each new event. It returns when idle."""
    woken: dict[str, bool] = {}

    async def attend(task_id: str) -> None:
        delay = 0.5
        while woken[task_id]:
            woken[task_id] = False
            try:
                async with log.open(task_id, must_exist=False, fresh=False) as task:
                    await handle(task)
            except Exception as error:
                if log.scope is not None:
                    raise
                # One task's trouble must not stop the others.
                expected = isinstance(error, DeadreckonError | OSError)
                logger.warning("%s: %s", task_id, error, exc_info=None if expected else error)
                woken[task_id] = True
                await anyio.sleep(delay)
                delay = min(2 * delay, 60.0)
        del woken[task_id]

    async with task_group() as group:

        def wake(task_id: str) -> None:
            if task_id not in woken:
                group.start_soon(attend, task_id)
            woken[task_id] = True

        log.on_event.append(wake)
        try:
            for task_id in [log.scope] if log.scope else await log.patiently(log.stream.tasks):
                if log.scope or not await _is_dormant(log, task_id):
                    wake(task_id)
            await anyio.sleep_forever()
        finally:
            log.on_event.remove(wake)
