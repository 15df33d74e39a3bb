"""Holds the tasks whose log may lack events, even those that nobody opens: after a loss, and in a copied home."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from deadreckon.bus.ports import Stored
from deadreckon.errors import Damaged
from deadreckon.host import copies
from deadreckon.log import outages
from deadreckon.log.marks import Mark, Marks, mark_of
from deadreckon.log.stream_view import Log
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas import events as ev

_TASKS_A_PAGE = 250
_ACTOR = "janitor"


def hold_if_live(task: Task, now: float, since: datetime | None = None) -> ev.TaskHeld | None:
    """For a task whose log is a copy, from a backup or with its home."""
    if not task.exists or not task.readable or task.chain.hold is not None:
        return None
    at_rest = status.standing(task, now).status in ("completed", "completed_with_doubts", "stopped")
    if at_rest and not (status.is_busy(task, now) or task.leases.current or task.ledger.running_jobs):
        return None
    # Folders on the workers remember the lost leases, and no task has taken one a second since 1970.
    epoch = max(int(now), task.leases.epoch + 1)
    return ev.TaskHeld(since or datetime.fromtimestamp(task.updated_at, UTC), epoch=epoch)


async def note_restored_schedules(log: Log) -> int:
    """Their original may have gone on, so a time that has passed gets no run. Returns how many there are."""
    async with log.open_schedules() as schedules:
        await schedules.append(
            _ACTOR, lambda state: ev.SchedulesRestored() if state.schedules and state.readable else None
        )
        return len(schedules.state.schedules.by_name) if schedules.state.schedules else 0


async def hold_live_tasks(context: Context) -> None:
    """The original of a copied home may have gone on with them since.

    Once, before any work. On someone else's server there is one log, and the copy is just another host.
    """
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
        await note_restored_schedules(log)
        copies.write(home, replace(copied, tasks_held=True))


async def begin(context: Context, group: TaskGroup) -> None:
    """Before a process believes the stream."""
    await outages.refuse_half_restored(context.log)
    await survey(context.log, adopt=(context.home.keys / "master.key").exists())
    await hold_live_tasks(context)
    group.start_soon(after_each_reconnection, context.log)


async def survey(log: Log, *, adopt: bool = False, thorough: bool = False) -> None:
    """Compares every task with its marks, so that one which vanished is listed too.

    Two requests, unless the stream has changed in a way that appending does not explain.

    With `adopt`, tasks that have no marks get them. That is for control's home, which an erasure always reaches.
    """
    if (marks := log.marks) is None:
        return
    newest, gaps = marks.newest(), await log.until_answered(log.stream.gaps)
    if not thorough and marks.was_surveyed(gaps) and (newest is None or await log.has(None, newest)):
        return
    marks.begin_survey()
    marked = {task: marks.furthest(task) for task in marks.tasks()}  # first: none may be newer than what we read
    sizes = await log.until_answered(log.stream.tasks)
    tasks = [*({*marked, *sizes} if adopt else marked)]
    for start in range(0, len(tasks), _TASKS_A_PAGE):
        page = sorted(tasks[start : start + _TASKS_A_PAGE])
        lasts = await log.until_answered(partial(log.stream.lasts, [task for task in page if task in sizes]))
        last_of = {stored.task: stored for stored in lasts}
        for task_id in page:
            if not await _is_whole(log, marks, marked.get(task_id), last_of.get(task_id), sizes, adopt):
                with suppress(Damaged):  # whoever wants that task is told
                    async with log.open(task_id, must_exist=False) as task:
                        await task.verify()
    with suppress(OSError):  # on a full disk, the tasks can still be read
        if (last := await log.until_answered(partial(log.stream.last, None))) is not None:
            marks.set_newest(mark_of(0, 0, last.seq, envelope.digest(last.data)))
        marks.end_survey(gaps)


async def _is_whole(
    log: Log, marks: Marks, mark: Mark | None, last: Stored | None, sizes: dict[str, int], adopt: bool
) -> bool:
    """Without folding it. False means only that it needs a closer look."""
    if last is None:
        return False
    try:
        event = envelope.decode(last.data)
    except envelope.Unreadable:
        return False
    with suppress(OSError):
        if isinstance(event.body, ev.TaskErased):
            marks.erase(last.task, last.data)
            return True
        if adopt and marks.kept(last.task) is None:
            await _keep_first(log, marks, last.task)
    if mark is None or sizes[last.task] != event.envelope.n:
        return False
    return mark.names(last.data) or await log.has(last.task, mark)


async def _keep_first(log: Log, marks: Marks, task: str) -> None:
    for stored in await log.until_answered(partial(log.stream.read, task, 0, 1)):
        with suppress(envelope.Unreadable):
            if isinstance(envelope.decode(stored.data).body, ev.TaskSubmitted):
                marks.keep(task, stored.data)


async def after_each_reconnection(log: Log) -> None:
    """For a log that is following. A server loses data when it starts again."""
    while log.marks is not None:
        await log.reconnected.wait()
        log.reconnected = anyio.Event()
        await outages.refuse_half_restored(log)
        await survey(log, thorough=True)
