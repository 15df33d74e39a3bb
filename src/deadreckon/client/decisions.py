"""What follows a person's decision: whether the task then waits for a worker, and what a stop has ended."""

from typing import NamedTuple

import anyio
from msgspec import Struct
from msgspec.structs import replace

from deadreckon.client.control import ControlClient
from deadreckon.projections.decide import status, tree
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import summary
from deadreckon.runtime import ancestry, descendants
from deadreckon.schemas.commands import Stop
from deadreckon.schemas.events import StopRequested
from deadreckon.schemas.values import Status, StopScope

_STOP_SECONDS = 10.0


class Stopping(Struct, frozen=True):
    """What a stop found, and what has become of it."""

    id: str
    status: Status
    in_flight: list[summary.OperationSummary]
    ended: list[summary.JobSummary]
    still_running: list[summary.JobSummary]
    access: summary.Access
    descendants: list["Stopping"] = []
    """The same for each task below it."""


class _UnderWay(NamedTuple):
    operations: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()


# In a pool, any other wait ends by itself, and no worker comes before that.
_NEED_A_START = ("worker", "message", "program")


def waits_for_worker(task: Task, now: float) -> bool:
    if task.leases.current is not None:
        return False
    current = status.standing(task, now)
    is_left = current.status == "waiting" and (task.setup.pool is None or current.waits_for in _NEED_A_START)
    return is_left or status.is_busy(task, now)


async def topmost_waiting(client: ControlClient, task: Task) -> Task:
    """The one to resume, since with no pool whoever works on a parent works on the children that it waits for."""
    for above in [] if task.setup.pool else await ancestry.ancestors(client.context.log, task):
        if above.life.stopped or above.life.failure or above.leases.current or task.life.stage == "paused":
            break
        if task.id not in above.family.unfinished and above.life.is_over:
            break
        task = above
    return task


def _under_way(task: Task, scope: StopScope) -> _UnderWay:
    calls = task.ledger.in_flight if scope != "job" else []
    return _UnderWay(tuple(op.id for op in calls), tuple(job.id for job in task.ledger.running_jobs))


def _still_ending(task: Task, parent: Task | None) -> bool:
    if parent is not None and isinstance(tree.order_for(task, parent), StopRequested):
        return True
    commands = [op for op in task.ledger.in_flight if op.halted and op.attempts[-1].contract.repeatable]
    return bool(commands) or any(job.stop_requested for job in task.ledger.running_jobs)


def _stopping(task: Task, before: _UnderWay, now: float) -> Stopping:
    operations, jobs = task.ledger.operations, task.ledger.jobs
    in_flight = dict.fromkeys([*before.operations, *(op.id for op in task.ledger.in_flight if op.halted)])
    return Stopping(
        task.id,
        status.standing(task, now).status,
        [summary.of_operation(task, operations[op]) for op in in_flight if op in operations],
        [summary.of_job(jobs[job]) for job in before.jobs if job in jobs and jobs[job].ended is not None],
        [summary.of_job(job) for job in task.ledger.running_jobs],
        summary.of_access(task, now),
    )


async def _tree(client: ControlClient, task_id: str, scope: StopScope) -> dict[str, Task]:
    root = await client.task(task_id)
    return {task_id: root} | ({} if scope == "job" else await descendants.of(client.context.log, root))


def _not_ended(tasks: dict[str, Task]) -> list[Task]:
    return [task for task in tasks.values() if _still_ending(task, tasks.get(task.family.parent or ""))]


async def _see_to_its_end(client: ControlClient, task_id: str, parent: Task | None) -> None:
    async with client.context.log.following(task_id), client.context.log.open(task_id) as live:
        await client.review(live.state)
        await live.until(lambda state: not _still_ending(state, parent))


async def stop(
    client: ControlClient, task_id: str, scope: StopScope, job: str | None = None, note: str = ""
) -> tuple[Stopping, bool]:
    """Waits a while for the commands and jobs of the whole tree to end, and says whether they all have."""
    before = {each.id: _under_way(each, scope) for each in (await _tree(client, task_id, scope)).values()}
    await client.command(Stop, task_id, scope=scope, job=job, note=note)
    tasks = await _tree(client, task_id, scope)
    with anyio.move_on_after(_STOP_SECONDS):
        while ending := _not_ended(tasks):
            for task in ending:
                await _see_to_its_end(client, task.id, tasks.get(task.family.parent or ""))
            tasks = await _tree(client, task_id, scope)
    tasks, now = await _tree(client, task_id, scope), client.context.machine.now()
    root, *below = (_stopping(each, before.get(each.id, _UnderWay()), now) for each in tasks.values())
    return replace(root, descendants=below), not _not_ended(tasks)
