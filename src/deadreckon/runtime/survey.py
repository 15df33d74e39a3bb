"""Compares every task with its marks, so that one which nobody opens is held too, and one that vanished is listed."""

from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup

from deadreckon.bus.ports import Stored
from deadreckon.errors import Damaged
from deadreckon.log import outages
from deadreckon.log.marks import Mark, Marks, mark_of
from deadreckon.log.task_log import Log
from deadreckon.runtime import copied_home
from deadreckon.runtime.context import Context
from deadreckon.schemas import envelope
from deadreckon.schemas.events import TaskErased, TaskSubmitted

_TASKS_A_PAGE = 250


async def begin(context: Context, group: TaskGroup) -> None:
    """Before a process believes the stream."""
    await outages.refuse_half_restored(context.log)
    await survey(context.log, adopt=(context.home.keys / "master.key").exists())
    await copied_home.hold_live_tasks(context)
    group.start_soon(after_each_reconnection, context.log)


async def survey(log: Log, *, adopt: bool = False, thorough: bool = False) -> None:
    """Two requests, unless the stream has changed in a way that appending does not explain.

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
        if isinstance(event.body, TaskErased):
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
            if isinstance(envelope.decode(stored.data).body, TaskSubmitted):
                marks.keep(task, stored.data)


async def after_each_reconnection(log: Log) -> None:
    """For a log that is following. A server loses data when it starts again."""
    while log.marks is not None:
        await log.reconnected.wait()
        log.reconnected = anyio.Event()
        await outages.refuse_half_restored(log)
        await survey(log, thorough=True)
