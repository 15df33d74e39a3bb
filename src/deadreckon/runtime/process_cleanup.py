"""What a task has running on this host apart from its worker: jobs, and the remains of dead workers.

Any service on the host may tend these. It needs no lease, since it only ends things and reports what it saw.
"""

from functools import partial

from deadreckon.host import processes
from deadreckon.host.home import host_of, process_of
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.state.task import Job, Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits


def job_owner(task: Task, job: Job) -> str:
    return f"job-{task.ledger.operations[job.op].key}"


def local_jobs(context: Context, task: Task) -> list[Job]:
    """Running jobs on this host, apart from one that is only now being started."""
    here = [job for job in task.ledger.running_jobs if job.host == context.home.host]
    return [job for job in here if task.ledger.operations[job.op].state != "attempted"]


def _still_runs(task: Task, job: Job) -> bool:
    """While we looked, another service on this host may have ended it, or the log may have lost it."""
    return job.ended is None and task.ledger.jobs.get(job.id) is job


async def end_job(context: Context, task: TaskLog, job: Job, actor: str, ending: ev.JobEnded) -> None:
    if job.host == context.home.host and task.state.ledger.jobs.get(job.id) is job:
        await context.machine.end_processes(job_owner(task.state, job))

    def record(state: Task) -> ev.JobEnded | None:
        if not _still_runs(state, job):
            return None
        return ev.JobEnded(job.id, "stopped") if job.stop_requested else ending

    await task.append(actor, record)


async def tend_jobs(context: Context, task: TaskLog, actor: str) -> None:
    for job in (job for job in local_jobs(context, task.state) if _still_runs(task.state, job)):
        stem = context.home.spool(task.state.id) / job.id
        output = stem.with_suffix(".out")
        if job.stop_requested or (output.exists() and output.stat().st_size > limits.VALUE_BYTES):
            await end_job(context, task, job, actor, ev.JobEnded(job.id, "stopped"))
        elif not await context.machine.has_processes(job_owner(task.state, job)):
            status = processes.exit_status(stem)
            ending = ev.JobEnded(job.id, "lost") if status is None else ev.JobEnded(job.id, "exited", status)
            await end_job(context, task, job, actor, ending)


def _unaccounted(task: Task) -> set[str]:
    attempts = (attempt for op in task.ledger.active.values() for attempt in op.attempts)
    return {attempt.worker for attempt in attempts if attempt.over_at is None}


async def reap_dead_workers(context: Context, task: TaskLog, actor: str) -> None:
    """End what dead workers' attempts left running, and record that those attempts can send no more."""
    for worker in sorted(_unaccounted(task.state)):
        if worker != context.worker and context.home.is_dead(worker):
            await context.machine.end_processes(process_of(worker))
            if (forked := context.home.forks(worker)).exists():
                await context.machine.in_thread(partial(processes.end, process_of(worker), forked=forked))
            if not context.home.untracked(worker).exists():  # else a child that we cannot find may still send
                await task.append(actor, partial(_worker_ended, worker))


def _worker_ended(worker: str, task: Task) -> ev.WorkerEnded | None:
    return ev.WorkerEnded(worker) if worker in _unaccounted(task) else None


def has_any(context: Context, task: Task) -> bool:
    """Whether this host has something of the task's that may end with no event to say so."""
    former = _unaccounted(task) - {task.leases.current.worker if task.leases.current else ""}
    return bool(local_jobs(context, task)) or any(
        host_of(worker) == context.home.host and not context.home.untracked(worker).exists() for worker in former
    )
