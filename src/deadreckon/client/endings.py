"""What a task that a command has left amounts to: an exit status, and the way to go on."""

from collections.abc import Iterator

from deadreckon.projections.state.task import Task
from deadreckon.projections.views.summary import Summary
from deadreckon.schemas.wording import escaped_line

EXIT_STATUS = {"completed": 0, "failed": 1, "stopped": 1, "needs_decision": 3, "completed_with_doubts": 3}
NOT_FINISHED = 4


def exit_status(task: Task, summary: Summary) -> int:
    has_no_store = task.leases.stall is not None and task.leases.stall.phase == "store"
    return 1 if task.chain.foreign or has_no_store else EXIT_STATUS.get(summary.status, NOT_FINISHED)


def _run_again(task: Task) -> str:
    command = f": {escaped_line(task.program.command)}" if task.program.command else "."
    return f"run its {'command' if task.setup.wrapped else 'program'} again{command}"


def how_to_go_on(task: Task) -> str:
    if task.setup.run_by_user:
        return f"To go on, {_run_again(task)}"
    pool = task.setup.pool
    taken = f"A worker of the pool {pool} will take it. To watch" if pool else "No worker has it. To go on"
    return f"{taken}: deadreckon resume {task.id}"


def next_steps(task: Task, summary: Summary, topmost_waiting: Task) -> Iterator[str]:
    """Apart from those of its inbox."""
    is_unfinished, resume = summary.status in ("failed", "waiting", "running"), f"deadreckon resume {task.id}"
    asks_below = any(item.task != task.id and item.is_question for item in summary.inbox)
    if summary.status == "needs_decision" and task.setup.wrapped:
        yield f"Once that is answered, {_run_again(task)}"
    elif summary.status == "needs_decision" and task.setup.pool is None and asks_below:
        yield f"Once that is answered, go on with: {resume}"
    if topmost_waiting is not task:
        yield f"{topmost_waiting.id} waits for this. {how_to_go_on(topmost_waiting)}"
    for job in task.ledger.running_jobs:
        yield f"{job.id} is still running. To end it: deadreckon stop {task.id} --job {job.id}"
    if task.life.erasure is not None:
        return
    if task.setup.run_by_user and is_unfinished:
        yield f"Nothing is lost. To go on, {_run_again(task)}"
    elif summary.status == "stopped":
        then = f", and {_run_again(task)}" if task.setup.wrapped else " --resume"
        yield f"To continue it: deadreckon send {task.id} TEXT{then}"
    elif is_unfinished and "deadreckon resume" not in (summary.reason or ""):
        yield f"Nothing is lost. To go on: {resume}"
