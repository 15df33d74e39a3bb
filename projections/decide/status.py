"""A task's status and what it waits for, from the ledger and never from the model's words (HONEST-STATUS)."""

from typing import Literal

from msgspec import Struct

from deadreckon.projections.decide import advance, authority, circles, gate, reconciliation
from deadreckon.projections.decide.settlement import AskPerson, LookUp, WaitUntil
from deadreckon.projections.state import losses
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.values import Status

FINISHED: frozenset[Status] = frozenset({"completed", "completed_with_doubts", "failed", "stopped"})
Awaited = Literal["person", "worker", "verdict", "timer", "recovery", "upgrade", "message", "program"]


class Standing(Struct, frozen=True):
    status: Status
    waits_for: Awaited | None = None
    reason: str = ""
    until: float | None = None


def ending(task: Task) -> Standing:
    """The status of a task whose exchange is over."""
    return Standing(task.final_status, reason=task.life.failure.reason if task.life.failure else "")


def question_about(task: Task, op: Operation, now: float) -> str | None:
    """Why only a person can settle this unknown operation, if that is so."""
    if op.state != "unknown":
        return None
    step = reconciliation.step_for(task, op, now)
    if isinstance(step, AskPerson):
        return step.reason
    return "no lookup has found it so far" if op.asked and isinstance(step, LookUp) else None


def _of_record(task: Task) -> Standing | None:
    """If its log does not allow it to go on."""
    if (erasure := task.life.erasure) is not None:
        return Standing("stopped", reason=f"erased by {erasure.envelope.actor} on {erasure.envelope.time:%Y-%m-%d}")
    if (foreign := task.chain.foreign) is not None:
        return Standing("waiting", "upgrade", f"{foreign} is from a later release; upgrade deadreckon to go on")
    if task.chain.strays:
        stray = task.chain.strays[0]
        return Standing("needs_decision", "person", f"the log is broken at stream message {stray.seq}: {stray.reason}")
    if task.life.stage == "forking" and task.origin is not None:
        again = f"deadreckon fork {task.origin.task} --at {task.origin.at} --id {task.id}"
        return Standing("waiting", "message", f"the fork is not whole yet. If it was cut off, finish it: {again}")
    if task.chain.hold is not None:
        return Standing("needs_decision", "person", losses.reason(task.chain.hold))
    return None


def standing(task: Task, now: float) -> Standing:
    if (halted := _of_record(task)) is not None:
        return halted
    if task.life.failure is not None or task.life.stopped:
        return ending(task)
    if task.files.question is not None:
        return Standing("needs_decision", "person", task.files.question.reason)
    if task.program.left is not None:
        return Standing("needs_decision", "person", task.program.left.reason)
    if task.life.answer is not None and task.life.is_closed:
        return ending(task)
    if task.memory.asking.circled is not None and task.memory.asking.needs_person:
        return Standing("needs_decision", "person", circles.describe(task.memory.asking.circled))
    if task.leases.stall is not None:
        return Standing("waiting", "recovery" if task.leases.current else "worker", task.leases.stall.reason)
    if (blocked := _blocked(task, now)) is not None:
        return blocked
    if task.setup.own_loop and not (task.leases.current and (task.leases.current.program or is_busy(task, now))):
        if task.program.left_open:
            return Standing("waiting", "program", "its program left it open")
        return Standing("waiting", "program", "its loop is a program of its own, which has to be run again")
    if task.life.stage == "paused" and not is_busy(task, now):
        return Standing("waiting", "message", "it was taken back to an earlier point, and waits to be resumed")
    if task.leases.current is None:
        pool = task.setup.pool
        return Standing("waiting", "worker", f"no worker of pool {pool} has taken it" if pool else "no worker has it")
    return Standing("running")


def _blocked(task: Task, now: float) -> Standing | None:
    def is_pending(op: Operation) -> bool:
        # After a stop our agent is told of the doubt and goes on. A program makes the same call, and cannot.
        return op.result_text is None or op.retry_allowed or (task.setup.own_loop and not op.doubt_accepted)

    pending = [op for op in task.ledger.active.values() if is_pending(op)]
    if task.life.stage == "working" and (awaited := reconciliation.awaited(task, now)) is not None:
        pending.insert(0, awaited)
    if pending and not task.calls_in_flight:
        # A program's calls come in any order, and one that it has given up must not hide a question.
        op = next((each for each in pending if each.request and task.setup.own_loop), pending[0])
        op = gate.held_by(task, op) or op
        if op.request is not None and authority.awaits_approval(task, op):
            return Standing("needs_decision", "person", f"{op.id}: {op.request.reason}")
        if (question := question_about(task, op, now)) and not reconciliation.may_go_on(task, op, now):
            return Standing(
                "needs_decision",
                "person",
                f"{op.id} ({op.title if op.write else op.tool}) may have happened, and {question}",
            )
    ready = advance.pending_work(task, now)
    if ready.has_work or task.calls_in_flight:
        return None
    if ready.wake_at is not None:
        is_retry = pending and pending[0].attempts
        return Standing("waiting", "verdict" if is_retry else "timer", ready.reason, ready.wake_at)
    for op, step in reconciliation.steps(task, now):
        if isinstance(step, WaitUntil):
            return Standing("waiting", "verdict", f"{op.id} ({op.tool}): {step.reason}", step.verdict_at or step.at)
    return None


def is_blocked(task: Task) -> bool:
    """Its worker waits for a tool that still runs, there or in an earlier worker. Only the end of that helps."""
    if task.leases.stall is None or task.leases.current is None:
        return False
    return task.leases.stall.phase == "tools" or (task.leases.stall.phase == "worker" and not task.leases.current.ready)


def is_unattended(task: Task, now: float) -> bool:
    """Whether it has more to do, no question is open, and it will still not go on by itself."""
    stall = task.leases.stall
    if stall is not None and (stall.phase == "store" or task.leases.current is None or is_blocked(task)):
        return True
    if task.leases.current is not None or task.life.erasure is not None:
        return False
    current, nobody_comes = standing(task, now), task.setup.pool is None and not task.program.on_demand
    if current.waits_for == "program" and task.program.left_open:
        return bool(task.ledger.active)
    if current.status == "waiting":
        return nobody_comes or current.waits_for in ("message", "upgrade")
    unmade = (op.by_person and op.state == "intended" and op.request is None for op in task.ledger.active.values())
    return nobody_comes and current.status == "stopped" and any(unmade)


def is_busy(task: Task, now: float) -> bool:
    """Whether some service has something to do right now."""
    if advance.pending_work(task, now).has_work:
        return True
    return task.readable and (bool(task.calls_in_flight) or reconciliation.decide(task, now) is not None)


def may_have_halted(task: Task) -> bool:
    """A quick test, for a watcher that need not look closely at a task that just runs."""
    asks = task.files.question is not None or any(op.request is not None for op in task.ledger.active.values())
    is_idle = task.leases.current is None or task.leases.stall is not None or task.life.stage == "paused"
    return asks or task.memory.asking.needs_person or is_idle or not reconciliation.is_plain(task)
