"""What follows a person's decision: whether the task then waits for a worker, and what a stop has ended."""

import anyio
from msgspec import Struct

from deadreckon.client.control import ControlClient
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import summary
from deadreckon.schemas.commands import Stop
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


def waits_for_worker(task: Task, now: float) -> bool:
    return task.leases.current is None and (status.standing(task, now).status == "waiting" or status.is_busy(task, now))


def _still_ending(task: Task) -> bool:
    commands = [op for op in task.ledger.in_flight if op.halted and op.attempts[-1].contract.repeatable]
    return bool(commands) or any(job.stop_requested for job in task.ledger.running_jobs)


async def stop(
    client: ControlClient, task_id: str, scope: StopScope, job: str | None = None, note: str = ""
) -> tuple[Stopping, bool]:
    """Waits a while for commands and jobs to end, and says whether they all have."""
    before = await client.task(task_id)
    in_flight = before.ledger.in_flight if scope != "job" else []
    jobs_before = before.ledger.running_jobs
    await client.command(Stop, task_id, scope=scope, job=job, note=note)
    async with client.context.log.following(task_id), client.context.log.open(task_id) as live:
        task = live.state
        await client.review(task)
        with anyio.move_on_after(_STOP_SECONDS):
            await live.until(lambda state: not _still_ending(state))
    in_flight += [op for op in task.ledger.in_flight if op.halted and op not in in_flight]
    now = client.context.machine.now()
    stopping = Stopping(
        task_id,
        status.standing(task, now).status,
        [summary.of_operation(task, op) for op in in_flight],
        [summary.of_job(job) for job in jobs_before if job.ended is not None],
        [summary.of_job(job) for job in task.ledger.running_jobs],
        summary.of_access(task, now),
    )
    return stopping, not _still_ending(task)
