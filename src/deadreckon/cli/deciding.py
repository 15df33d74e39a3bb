"""What the commands in decide_commands.py do."""

from typing import Any

import anyio

from deadreckon.cli import session, views
from deadreckon.cli.terminal import escaped_line, inform, print_json, print_text
from deadreckon.client.control import ControlClient
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import summary
from deadreckon.schemas.commands import COMMANDS, Stop

_STOP_SECONDS = 10.0


def send(name: str, task_id: str, actor: str | None, then_resume: bool, as_json: bool, **fields: Any) -> int:
    session.with_client(_send, name, task_id, fields, as_json, then_resume, actor=actor)
    if not then_resume:
        return 0
    from deadreckon.cli import running, setups

    return running.resume(task_id, setups.Flags(as_json=as_json))


async def _send(
    client: ControlClient, name: str, task_id: str, fields: dict[str, Any], as_json: bool, resumes: bool
) -> None:
    await client.task(task_id)  # an attempt whose worker is dead must be unknown before it can be resolved
    reply = await client.command(COMMANDS[name], task_id, **fields)
    task, now = await client.task(task_id), client.context.machine.now()
    standing = status.standing(task, now)
    effect = "is recorded" if reply.changed else "changes nothing"
    line = f"{task_id}: {name.replace('_', ' ')} {effect}; the task is {standing.status}"
    if resumes:
        inform(line)
    elif as_json:
        print_json({"id": task_id, "status": standing.status, "changed": reply.changed, "n": reply.n})
    else:
        print_text(line)
    if not resumes and task.leases.current is None and (standing.status == "waiting" or status.is_busy(task, now)):
        pool = task.setup.pool
        taken = f"A worker of the pool {pool} will take it. To watch" if pool else "No worker has it. To go on"
        resume = f"{taken}: deadreckon resume {task_id}"
        inform(f"To go on, {views.run_again(task)}" if task.setup.own_loop else resume)


def _still_ending(task: Task) -> bool:
    commands = [op for op in task.ledger.in_flight if op.halted and op.attempts[-1].contract.repeatable]
    return bool(commands) or any(job.stop_requested for job in task.ledger.running_jobs)


async def stop(client: ControlClient, task_id: str, scope: str, job: str | None, note: str, as_json: bool) -> int:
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
    standing = status.standing(task, client.context.machine.now())
    ended = [summary.of_job(job) for job in jobs_before if job.ended is not None]
    running = [summary.of_job(job) for job in task.ledger.running_jobs]
    operations = [summary.of_operation(op) for op in in_flight]
    access = summary.of_access(task, client.context.machine.now())
    if as_json:
        print_json(
            {
                "id": task_id,
                "status": standing.status,
                "in_flight": operations,
                "ended": ended,
                "still_running": running,
                "access": access,
            }
        )
    else:
        lines = [f"{task_id}: {standing.status}"]
        for op in operations:
            now_is = (
                "is still under way, and cannot be called back" if op.state == "attempted" else f"is now {op.state}"
            )
            lines.append(f"was in flight: {op.id} {op.tool}, which {now_is}")
        lines += [f"ended: {job.id} ({job.command})" for job in ended]
        lines += [f"still running: {job.id} ({job.command})" for job in running] or ["still running: no jobs"]
        if access.withdrawn:
            lines.append(f"access withdrawn: {access.text}")
            lines += [f"to withdraw a tool's access at its service: {command}" for command in access.revoke]
        print_text("\n".join(map(escaped_line, lines)))
    if _still_ending(task):
        inform(f"Not everything has ended yet: its host has not answered. Check with: deadreckon show {task_id}")
        return 4
    return 0
