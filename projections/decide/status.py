"""A task's status and what it waits for, from the ledger and never from the model's words (HONEST-STATUS)."""

from typing import Literal

from msgspec import Struct

from deadreckon.projections.decide import advance, authority, circles, gate, programs, reconciliation, waits
from deadreckon.projections.decide.settlement import AskPerson, LookUp, WaitUntil
from deadreckon.projections.state import family, losses
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.values import Status

FINISHED = family.FINISHED
Awaited = Literal[
    "person", "worker", "verdict", "timer", "delivery", "child", "recovery", "upgrade", "message", "program"
]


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
        reason = f"{task.life.removal} by {erasure.envelope.actor} on {erasure.envelope.time:%Y-%m-%d}"
        return Standing(task.life.pruned.status if task.life.pruned else "stopped", reason=reason)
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
    if task.life.answer is not None and task.life.is_closed and not task.family.unfinished:
        return ending(task)
    if (parked := programs.why_parked(task)) is not None:
        return Standing("needs_decision", "person", parked)
    if task.memory.asking.circled is not None and task.memory.asking.needs_person:
        return Standing("needs_decision", "person", circles.describe(task.memory.asking.circled))
    if task.leases.stall is not None:
        return Standing("waiting", "recovery" if task.leases.current else "worker", task.leases.stall.reason)
    return _blocked(task, now) or _without_program(task, now) or _waiting(task, now) or _at_work(task, now)


def _without_program(task: Task, now: float) -> Standing | None:
    lease = task.leases.current
    if not task.setup.run_by_user or (lease and (lease.program or is_busy(task, now))):
        return None
    has_no_ending = task.program.left_open or task.program.on_demand
    if has_no_ending and (op := next(iter(task.ledger.duplicated.values()), None)):
        return Standing("needs_decision", "person", f"{op.id} ({op.tool}) took effect {op.duplicates + 1} times")
    if task.program.left_open:
        return Standing("waiting", "program", "its program left it open")
    if task.setup.wrapped:
        return Standing("waiting", "program", "its command has not finished, and has to be run again")
    return Standing("waiting", "program", "its loop is a program of its own, which has to be run again")


def _waiting(task: Task, now: float) -> Standing | None:
    """For its children, a message or a time."""
    if (asked := _left_for_a_childs_question(task, now)) is not None:
        return asked
    unloaded, open_waits = task.program.unloaded, list(task.program.waits.values())
    is_its_turn = task.setup.own_loop and task.life.answer is None and not (open_waits and not task.ledger.active)
    if (is_its_turn and not unloaded) or not (open_waits or unloaded or task.family.unfinished) or is_busy(task, now):
        return None
    if waits.first_to_end(task, open_waits, now) is not None and task.leases.current is not None:
        return None
    if (for_children := _waiting_for_children(task)) is not None and for_children.status == "needs_decision":
        return for_children
    if wait := next((each for each in reversed(open_waits) if not unloaded or each.terms.name in unloaded.waits), None):
        terms = wait.terms
        cause: Awaited = "child" if terms.child else "timer" if terms.topic is None else "delivery"
        return Standing("waiting", cause, waits.describe(terms), terms.until.timestamp() if terms.until else None)
    if unloaded is None:
        return for_children
    if (ready := advance.pending_work(task, now)).wake_at is not None:
        return Standing("waiting", "timer", ready.reason, ready.wake_at)
    return for_children or Standing("waiting", "program", "its program has left a call open that it does not make")


def _waiting_for_children(task: Task) -> Standing | None:
    """While some child is at work, the tree does not yet depend on a person."""
    children = list(task.family.unfinished.values())
    asking = next((child for child in children if child.status == "needs_decision"), None)
    if asking and asking.news and all(child.status != "running" for child in children):
        return Standing("needs_decision", "person", f"its child {asking.id}: {asking.news.reason}")
    if not children:
        return None
    return Standing(
        "waiting", "child", f"it waits for its child {children[0].id}" + (" and others" * bool(children[1:]))
    )


def _was_left(task: Task) -> bool:
    """With no pool a program is never unloaded. Its process leaves it at a question, and it is due ever after."""
    is_let_go = task.leases.current is None and task.leases.released
    return task.setup.program is not None and task.setup.pool is None and is_let_go


def _left_for_a_childs_question(task: Task, now: float) -> Standing | None:
    if not (_was_left(task) and task.program.waits) or task.ledger.active:
        return None
    for_children = _waiting_for_children(task)
    is_asked = for_children is not None and for_children.status == "needs_decision"
    return for_children if is_asked and waits.first_to_end(task, task.program.waits.values(), now) is None else None


def is_moving(task: Task, current: Standing, now: float) -> bool:
    """Whether it, or a task below it, is at work or about to be."""
    if current.status == "running" or (current.waits_for == "worker" and task.leases.stall is None):
        return True
    has_child_at_work = any(child.status == "running" for child in task.family.unfinished.values())
    if has_child_at_work or current.status != "needs_decision":
        return has_child_at_work
    is_as_left = _was_left(task) and task.updated_at <= task.leases.ended_at
    return is_busy(task, now) and not (is_as_left or _left_for_a_childs_question(task, now))


def _at_work(task: Task, now: float) -> Standing:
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
    if ready.wake_at is not None and task.setup.program is None:
        cause: Awaited = "delivery" if pending and waits.topic_of(task, pending[0]) else "timer"
        return Standing("waiting", "verdict" if pending and pending[0].attempts else cause, ready.reason, ready.wake_at)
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
    if stall is not None and stall.phase == "worker" and task.life.stopped and task.leases.current is None:
        return bool(task.ledger.open or task.ledger.running_jobs)  # else the stop was the answer
    if stall is not None and (stall.phase == "store" or task.leases.current is None or is_blocked(task)):
        return True
    if task.leases.current is not None or task.life.erasure is not None:
        return False
    # Whoever goes on with a parent brings its children along.
    nobody_comes = task.setup.pool is None and not task.program.on_demand and task.family.lineage is None
    current = standing(task, now)
    if current.waits_for == "program" and task.program.left_open:
        return bool(task.ledger.active)
    if current.status == "waiting":
        return nobody_comes or current.waits_for in ("message", "upgrade") or _is_stranded(task, current)
    unmade = (op.by_person and op.state == "intended" and op.request is None for op in task.ledger.active.values())
    return nobody_comes and current.status == "stopped" and any(unmade)


def _is_stranded(task: Task, current: Standing) -> bool:
    return task.setup.program is not None and current.waits_for == "program"


def is_busy(task: Task, now: float) -> bool:
    """Whether some service has something to do right now."""
    if advance.pending_work(task, now).has_work:
        return True
    return task.readable and (bool(task.calls_in_flight) or reconciliation.decide(task, now) is not None)


def may_have_halted(task: Task) -> bool:
    """A quick test, for a watcher that need not look closely at a task that just runs."""
    asks = task.files.question is not None or any(op.request is not None for op in task.ledger.active.values())
    is_idle = task.leases.current is None or task.leases.stall is not None or task.life.stage == "paused"
    asks = asks or task.program.left is not None or bool(task.family.unfinished)
    return asks or task.memory.asking.needs_person or is_idle or not reconciliation.is_plain(task)
