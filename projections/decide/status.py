"""A task's status and what it waits for, from the ledger and never from the model's words (HONEST-STATUS)."""

from typing import Literal

from msgspec import Struct

from deadreckon.projections.decide import authority, dispatch, reconciliation
from deadreckon.projections.decide.settlement import AskPerson, LookUp, WaitUntil
from deadreckon.projections.state import circles, losses
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.values import Status

FINISHED: frozenset[Status] = frozenset({"completed", "completed_with_doubts", "failed", "stopped"})


class Standing(Struct, frozen=True):
    status: Status
    waits_for: Literal["person", "worker", "verdict", "timer", "recovery", "upgrade", "message", "program"] | None = (
        None
    )
    reason: str = ""
    until: float | None = None


def doubts(task: Task) -> list[Operation]:
    return [op for op in task.operations.values() if op.state == "unknown" or op.duplicates]


def ending(task: Task) -> Standing:
    """The status of a task whose exchange is over."""
    if task.failure is not None:
        return Standing("failed", reason=task.failure.reason)
    if task.stopped:
        return Standing("stopped")
    return Standing("completed_with_doubts" if doubts(task) else "completed")


def question_about(task: Task, op: Operation, now: float) -> str | None:
    """Why only a person can settle this unknown operation, if that is so."""
    if op.state != "unknown":
        return None
    step = reconciliation.step_for(task, op, now)
    if isinstance(step, AskPerson):
        return step.reason
    return "no lookup has found it so far" if op.asked and isinstance(step, LookUp) else None


def standing(task: Task, now: float) -> Standing:
    if (erasure := task.erasure) is not None:
        return Standing("stopped", reason=f"erased by {erasure.envelope.actor} on {erasure.envelope.time:%Y-%m-%d}")
    if task.foreign is not None:
        return Standing("waiting", "upgrade", f"{task.foreign} is from a later release; upgrade deadreckon to go on")
    if task.strays:
        stray = task.strays[0]
        return Standing("needs_decision", "person", f"the log is broken at stream message {stray.seq}: {stray.reason}")
    if task.forking and task.origin is not None:
        again = f"deadreckon fork {task.origin.task} --at {task.origin.at} --id {task.id}"
        return Standing("waiting", "message", f"the fork is not whole yet. If it was cut off, finish it: {again}")
    if task.hold is not None:
        return Standing("needs_decision", "person", losses.reason(task.hold))
    if task.failure is not None or task.stopped:
        return ending(task)
    if task.question is not None:
        return Standing("needs_decision", "person", task.question.reason)
    if task.program.left is not None:
        return Standing("needs_decision", "person", task.program.left.reason)
    if task.answer is not None and task.closed:
        return ending(task)
    if task.asking.circled is not None and task.asking.needs_person:
        return Standing("needs_decision", "person", circles.describe(task.asking.circled))
    if task.stall is not None:
        return Standing("waiting", "recovery" if task.lease else "worker", task.stall.reason)
    if (blocked := _blocked(task, now)) is not None:
        return blocked
    if task.setup.own_loop and not (task.lease and (task.lease.program or is_busy(task, now))):
        return Standing("waiting", "program", "its loop is a program of its own, which has to be run again")
    if task.paused and not task.exchange_over and not is_busy(task, now):
        return Standing("waiting", "message", "it was taken back to an earlier point, and waits to be resumed")
    if task.lease is None:
        pool = task.setup.pool
        return Standing("waiting", "worker", f"no worker of pool {pool} has taken it" if pool else "no worker has it")
    return Standing("running")


def _blocked(task: Task, now: float) -> Standing | None:
    def is_pending(op: Operation) -> bool:
        # After a stop our agent is told of the doubt and goes on. A program makes the same call, and cannot.
        return op.told is None or op.retry_allowed or (task.setup.own_loop and not op.doubt_accepted)

    pending = [op for op in task.active.values() if is_pending(op)]
    if pending and not task.in_flight:
        # A program's calls come in any order, and one that it has given up must not hide a question.
        op = next((each for each in pending if each.request and task.setup.own_loop), pending[0])
        if dispatch.is_held(task, op):
            op = dispatch.holding(task) or op
        if op.request is not None and authority.awaits_approval(task, op):
            return Standing("needs_decision", "person", f"{op.id}: {op.request.reason}")
        if (question := question_about(task, op, now)) and not reconciliation.may_go_on(task, op, now):
            return Standing("needs_decision", "person", f"{op.id} ({op.tool}) may have happened, and {question}")
    action = dispatch.next_action(task, now)
    if not isinstance(action, dispatch.Idle) or task.in_flight:
        return None
    if action.until is not None:
        return Standing(
            "waiting", "verdict" if pending and pending[0].attempts else "timer", action.reason, action.until
        )
    for op, step in reconciliation.steps(task, now):
        if isinstance(step, WaitUntil):
            return Standing("waiting", "verdict", f"{op.id} ({op.tool}): {step.reason}", step.verdict_at or step.at)
    return None


def is_blocked(task: Task) -> bool:
    """Its worker waits for a tool that still runs, there or in an earlier worker. Only the end of that helps."""
    if task.stall is None or task.lease is None:
        return False
    return task.stall.phase == "tools" or (task.stall.phase == "worker" and not task.lease.ready)


def is_unattended(task: Task, now: float) -> bool:
    """Whether it has more to do, no question is open, and it will still not go on by itself."""
    if task.stall is not None and (task.stall.phase == "store" or task.lease is None or is_blocked(task)):
        return True
    if task.lease is not None or task.erasure is not None:
        return False
    current, nobody_comes = standing(task, now), task.setup.pool is None and not task.program.on_demand
    if current.status == "waiting":
        return nobody_comes or current.waits_for in ("message", "upgrade")
    unmade = (op for op in task.active.values() if op.by_person and op.state == "intended" and op.request is None)
    return nobody_comes and current.status == "stopped" and any(unmade)


def is_busy(task: Task, now: float) -> bool:
    """Whether some service has something to do right now."""
    if not isinstance(dispatch.next_action(task, now), dispatch.Idle):
        return True
    return task.readable and (bool(task.in_flight) or reconciliation.decide(task, now) is not None)


def may_have_halted(task: Task) -> bool:
    """A quick test, for a watcher that need not look closely at a task that just runs."""
    asks = task.question is not None or any(op.request is not None for op in task.active.values())
    asks = asks or task.asking.needs_person
    return asks or task.lease is None or task.stall is not None or task.paused or not reconciliation.is_plain(task)
