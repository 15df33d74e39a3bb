"""The part of `advance` that says when a registered program needs a worker."""

import math

from deadreckon.projections.decide import waits
from deadreckon.projections.decide.wants import NOTHING, Ready
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits


def is_suspect(task: Task) -> bool:
    """It may be what kills its workers, or only have shared them with one that does."""
    return task.program.deaths >= limits.DEATHS_TO_SUSPECT


def why_parked(task: Task) -> str | None:
    if task.program.deaths < limits.DEATHS_TO_PARK or task.leases.current is not None or task.life.stopped:
        return None
    return f"its worker died {task.program.deaths} times in a row while it ran {task.setup.program}, so it is parked"


def acquisition(task: Task, epoch: int, worker: str) -> ev.LeaseAcquired:
    """For any task that an executor takes."""
    is_program = task.setup.program is not None
    is_whole = task.program.unloaded is not None and not (task.setup.has_workspace or task.leases.recovery_wanted)
    return ev.LeaseAcquired(epoch, worker, is_program, follows_path=is_program, ready=is_whole)


def next_run(task: Task, unloaded: ev.Unloaded | None, now: float) -> Ready:
    """For one with no lease, which its last run left so."""
    program = task.program
    is_done = task.life.is_closed and not (task.ledger.active or task.ledger.watched or task.leases.recovery_wanted)
    if is_done or why_parked(task) is not None:
        return NOTHING
    if unloaded is None or program.news_n > unloaded.seen or not program.waits.keys() >= set(unloaded.waits):
        return Ready(run_program=True)
    awaited = [program.waits[name] for name in unloaded.waits]
    deadlines = [waits.ending(task, wait)[0] for wait in awaited]
    until = min([*deadlines, unloaded.until.timestamp() if unloaded.until else math.inf])
    if until <= now or waits.first_to_end(task, awaited, now) is not None:
        return Ready(run_program=True)
    return Ready(wake_at=until, reason="a call is to be tried again") if until < math.inf else NOTHING
