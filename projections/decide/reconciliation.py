"""What the reconciler appends next for a task, and when it must look again."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from deadreckon.projections.decide import authority, cases, hosts, request_terms, settlement
from deadreckon.projections.decide.settlement import AskPerson, Confirm, Fail, LookUp, Resend, Step, WaitUntil
from deadreckon.projections.state import memory, unheard
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.gateway import CONNECT
from deadreckon.schemas.values import Payload

_NEAR_SECONDS = 2 * settlement.LOOK_BEFORE_ASKING_SECONDS
# One command can leave thousands to verify, and a decision must not go through them all.
_VERIFIED_AT_A_TIME = 8
_CUT_OFF = "it was cut off. It may have changed files, outside the workspace too, so check those."


def contract_today(task: Task, op: Operation) -> Contract | None:
    if op.write is not None:
        return request_terms.of(task.authority.policy, op.write).contract
    contract = task.authority.contracts.get(op.tool) if op.by_person else cases.contract_of(task, op)
    if contract is None or not op.by_person:
        return contract
    # The tool's key and lookup describe the action, not its undo or its revoke.
    offered = task.authority.reach.get(op.tool, Reach()).revoke if op.revokes else contract.undo
    return Contract(timeout=contract.timeout, max_attempts=contract.max_attempts) if offered else None


def _verifies_now(task: Task) -> bool:
    """A proxy's task has no end at which to do it."""
    return task.life.answer is not None or task.program.on_demand


def step_for(task: Task, op: Operation, now: float) -> Step | None:
    today = contract_today(task, op)
    if op.id in task.ledger.unverified:
        due = _verifies_now(task) and today is not None and today.lookup and not op.lookups_cut_off
        return LookUp("checking that it took effect only once") if due else None
    if op.owner is not None:
        return _step_for_inherited(op, today, now)
    if op.state == "unknown" and op.receipt is None and (step := _step_for_cut_off(task, op)) is not None:
        return step
    today = in_force(task, op, today)
    return _step_for_request(task, op, today, now) if op.write else settlement.next_step(op, today, now)


def _step_for_cut_off(task: Task, op: Operation) -> Step | None:
    """What the record alone settles."""
    if op.write is not None:
        is_ours = op.write.method == CONNECT and op.attempts[-1].epoch > 0  # else the log may have lost what followed
        return Fail("the connection was not made") if is_ours else None
    if op.starts_child and op.halted and all(each.epoch > 0 for each in op.attempts):
        return Fail("it was stopped before its child was started")
    if op.attempts[-1].contract.accounted and (job := task.ledger.job_of(op)) is not None:
        return Confirm(Payload(memory.job_started(job.id)), "its job is on record")
    if not leaves_no_doubt(task, op):
        return None
    sent = (each for each in unheard.requests_of(task, op) if each.write and each.write.method != CONNECT)
    if any(each.has_acted or each.state in ("attempted", "unknown") for each in sent):
        return Fail(f"{_CUT_OFF} Notes follow about the writes that it had sent. Run again only the rest of it.")
    but = " but those declared as scratch" if op.connections else ""
    return Fail(f"{_CUT_OFF} It changed nothing at any outside service{but}, so you can run it again.")


def in_force(task: Task, op: Operation, today: Contract | None) -> Contract | None:
    if task.setup.pool is not None and today is not None and op.state == "unknown":
        return _with_skew(settlement.effective(op, today))
    return today


def leaves_no_doubt(task: Task, op: Operation) -> bool:
    """Whether this is a command that can be cut off with nothing to settle. Its requests answer for themselves."""
    is_accounted = all(attempt.contract.accounted == "all" for attempt in op.attempts) and op.resolved_by is None
    return is_accounted and hosts.are_all_scratch(task.authority.policy, op.connections)


def _step_for_request(task: Task, op: Operation, today: Contract | None, now: float) -> Step | None:
    """We keep neither its body nor its credentials, so only a command can send it again."""
    step = settlement.next_step(op, today and replace(today, key_ttl=None), now)
    if isinstance(step, AskPerson) and op.write and hosts.is_scratch(task.authority.policy, op.write.address):
        return Fail("its host is declared as scratch, where nothing is settled")
    return Fail(step.reason) if isinstance(step, Resend) else step


def _step_for_inherited(op: Operation, today: Contract | None, now: float) -> Step | None:
    """Its owner may send it again at any time, so here a lookup can confirm it and nothing can rule it out."""
    step = settlement.next_step(op, today and replace(today, key_ttl=None, settle_within=None), now)
    if isinstance(step, AskPerson):
        return replace(step, reason=f"{op.owner}, which it was inherited from, has not settled it")
    return None if isinstance(step, Resend) else step


def _with_skew(contract: Contract) -> Contract:
    """In a pool one host's clock stamps an attempt, and another's its resend or its lookup."""
    skew, ttl, settle = limits.CLOCK_SKEW_SECONDS, contract.key_ttl, contract.settle_within
    return replace(contract, key_ttl=ttl - skew if ttl and ttl > skew else None, settle_within=settle and settle + skew)


def steps(task: Task, now: float) -> Iterator[tuple[Operation, Step]]:
    def of(ops: Iterable[Operation]) -> Iterator[tuple[Operation, Step]]:
        return ((op, step) for op in ops if (step := step_for(task, op, now)) is not None)

    yield from of((*task.ledger.active.values(), *task.ledger.watched.values()))
    if _verifies_now(task):
        yield from list(islice(of(task.ledger.unverified.values()), _VERIFIED_AT_A_TIME))


def is_plain(task: Task) -> bool:
    """Whether it is under way with nothing in doubt and no job, so that no step or timer can be due."""
    ledger = task.ledger
    doubt = ledger.watched or any(op.state == "unknown" or op.missed for op in ledger.active.values())
    doubt = doubt or (task.program.on_demand and bool(ledger.unverified))
    return task.readable and not (doubt or task.life.is_over or task.ledger.running_jobs)


def decide(task: Task, now: float) -> ev.OperationEvent | None:
    if not task.readable:
        return None
    for op in task.ledger.in_flight:
        if not task.holds(op.attempts[-1].epoch):
            return ev.OperationUnknown(op.id, "the lease ended with no result")
        # Its gateway may have gone too. If not, the answer still counts as evidence.
        if op.parent and (job := task.ledger.job_of(task.ledger.operations[op.parent])) and job.ended:
            return ev.OperationUnknown(op.id, f"{job.id} ended before the answer", over=False)
    for op, step in steps(task, now):
        match step:
            case Confirm():
                return ev.OperationConfirmed(op.id, step.receipt, evidence=step.evidence)
            case Fail() if (op.external or op not in task.files.uncommitted) and not leaves_no_doubt(task, op):
                return ev.OperationFailed(op.id, step.evidence)
            case Resend() if op.order not in ("resend", "lookup"):
                return ev.StepOrdered(op.id, "resend", step.reason)
            case LookUp() if op.order != "lookup":
                return ev.StepOrdered(op.id, "lookup", step.reason)
            case AskPerson() if not op.asked and _needs_answer(task, op, now):
                return ev.StepOrdered(op.id, "ask", step.reason)
    return None


def _needs_answer(task: Task, op: Operation, now: float) -> bool:
    """An unknown request is put to a person only once it holds something."""
    if op.doubt_accepted or may_go_on(task, op, now):
        return False
    intended = (each for each in task.ledger.active.values() if each.state == "intended")
    return op.write is None or is_in_the_way(task, op) or any(holds(task, op, each) for each in intended)


def holds(task: Task, doubt: Operation, op: Operation) -> bool:
    """Whether this operation keeps that call from starting. A request holds commands only at their own writes."""
    if doubt.state != "unknown" or not doubt.external or doubt.doubt_accepted or op.by_person:
        return False
    contract = cases.contract_of(task, op)
    return contract is not None and contract.effect == "external" and not (doubt.write and contract.accounted)


def is_in_the_way(task: Task, op: Operation) -> bool:
    is_strict = task.setup.strict and op.write is not None and not op.halted
    return op.state == "unknown" and not op.doubt_accepted and (op.in_the_way or is_strict)


def awaited(task: Task, now: float) -> Operation | None:
    """What our agent waits for, though no call of its own is open: a command has met it, or its verdict is near."""

    def is_near(op: Operation) -> bool:
        step = step_for(task, op, now) if op.state == "unknown" else None
        if isinstance(step, WaitUntil):
            return (step.verdict_at or step.at) <= op.changed_at + _NEAR_SECONDS
        return isinstance(step, LookUp | Confirm | Fail)

    for op in task.ledger.active.values():
        if is_in_the_way(task, op) or (op.write and (authority.awaits_approval(task, op) or is_near(op))):
            return op
    return None


def next_timer(task: Task, now: float) -> float | None:
    """When a decision next changes with no new event. Timers are derived from the log, so they survive restarts."""
    times = []
    for _, step in steps(task, now):
        match step:
            case WaitUntil(at=at) | AskPerson(look_again_at=float(at)) | Resend(until=float(at)):
                times.append(at)
    return min(times, default=None)


def may_go_on(task: Task, op: Operation, now: float) -> bool:
    """Whether `on_unknown="continue"` lifts the hold now: nothing is going to settle the operation soon."""
    if op.state != "unknown" or op.doubt_accepted or op.in_the_way or not op.external:
        return False
    if settlement.effective(op, contract_today(task, op)).on_unknown != "continue":
        return False
    step = step_for(task, op, now)
    if isinstance(step, WaitUntil):
        return step.at > op.changed_at + _NEAR_SECONDS
    return isinstance(step, AskPerson)
