"""Holds the live tasks of a copied home. The original may have gone on with them since."""

from datetime import UTC, datetime
from functools import partial

import anyio

from deadreckon.host import copies
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects

_ACTOR = "janitor"


def hold_if_live(task: Task, now: float, since: datetime | None = None) -> ev.TaskHeld | None:
    """For a task whose log is a copy, from a backup or with its home."""
    if not task.exists or not task.readable or task.chain.hold is not None:
        return None
    at_rest = status.standing(task, now).status in ("completed", "completed_with_doubts", "stopped")
    if at_rest and not (status.is_busy(task, now) or task.leases.current or task.ledger.running_jobs):
        return None
    # Folders on the workers remember the lost leases, and no task has taken one a second since 1970.
    return ev.TaskHeld(
        since or datetime.fromtimestamp(task.updated_at, UTC), epoch=max(int(now), task.leases.epoch + 1)
    )


async def hold_live_tasks(context: Context) -> None:
    """Once, before any work. On someone else's server there is one log, and the copy is just another host."""
    home, log = context.home, context.log
    if context.settings.nats_url or (copied := copies.read(home)) is None or copied.tasks_held:
        return
    with home.lock("holding") as lock:
        while not lock.acquire():
            await anyio.sleep(0.02)
        if (copied := copies.read(home)) is None or copied.tasks_held:
            return
        for task_id in filter(subjects.is_name, await log.until_answered(log.stream.tasks)):
            key = home.task_key(task_id)
            if key.name in copied.key_files or task_id in copied.key_files or not key.exists():  # else it is new
                async with log.open(task_id, must_exist=False) as task:
                    await task.append(_ACTOR, partial(hold_if_live, now=context.machine.now()))
        copies.note_tasks_held(home, copied)
