"""The part of `advance` that stands before every attempt: holds, backoff, the repeat guard and approvals."""

from msgspec.structs import replace

from deadreckon.projections.decide import authority, cases, reconciliation, settlement, traffic, waits
from deadreckon.projections.decide.attempts import Meaning
from deadreckon.projections.decide.wants import Claim
from deadreckon.projections.state import clocks, memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract


def held_by(task: Task, op: Operation) -> Operation | None:
    """The unknown outside action that keeps this one from starting."""
    if op.state != "intended":
        return None
    return next((each for each in task.ledger.active.values() if reconciliation.holds(task, each, op)), None)


def company(task: Task, op: Operation) -> str | None:
    """Calls of the same company may be under way together. One with none goes alone, so a kill leaves one question."""
    contract = cases.contract_of(task, op)
    if contract is None or op.by_person or contract.starts_child or waits.is_wait(task, op):
        return None
    is_safe = contract.effect == "external" and contract.settles_alone
    if not op.guarded:  # a program chose it, and no model
        return "any" if contract.effect == "none" or is_safe else None
    return "reads" if contract.effect == "none" else "parallel" if is_safe and contract.parallel else None


def not_before(task: Task, op: Operation) -> tuple[float, str]:
    if op.attempts:
        return settlement.retry_at(op), f"{op.id} ({op.tool}) was refused, and backs off before the next attempt"
    return waits.agent_waits_until(task, op) if waits.is_wait(task, op) else (0.0, "")


def is_free(task: Task, op: Operation, now: float) -> bool:
    """Whether an intended operation waits for nothing."""
    waits = authority.awaits_approval(task, op) or held_by(task, op) or now < not_before(task, op)[0]
    return op.state == "intended" and not waits


def refusal(op: Operation, reason: str) -> ev.OperationEvent:
    """How to turn down an operation whose tool or arguments no longer fit."""
    if op.state == "intended":
        return ev.OperationCancelled(op.id, reason)
    return ev.ApprovalDenied(op.id, f"it cannot be sent again: {reason}")


def claim(task: Task, wanted: Claim, now: float) -> ev.OperationEvent | ev.ClockStepped | None:
    """The claim for the next attempt of an operation that is due, or what stands in its way."""
    op, meaning, revision = wanted.op, wanted.meaning, task.authority.revision
    if (op.attempts or op.approval) and clocks.is_news(task, wanted.clock):  # it may be older than it seems
        return ev.ClockStepped()
    if (contract := reconciliation.contract_today(task, op)) is None:
        return None
    if op.guarded and op.state == "intended" and any(twin.state == "attempted" for twin in _twins(task, op, meaning)):
        return None  # the repeat guard needs to know how that one ends
    # A hold makes a call unknown that may never have come this far.
    if (op.state == "intended" or not op.claimed_n) and (earlier := _repeated(task, op, meaning, contract)):
        return _as_repeat(op, earlier, meaning)
    if contract.accounted and op.state == "intended" and (hindrance := traffic.rerun(task, op, meaning.fingerprint)):
        return hindrance
    if forbidden := authority.lacks_permission(task, op):
        if op.state == "intended" and op.approval is None and op.request is None:
            return ev.OperationCancelled(op.id, forbidden)
        return ev.ApprovalRequested(op.id, revision, forbidden, meaning.defaults)
    if unapproved := authority.lacks_approval(task, op, now):
        return ev.ApprovalRequested(op.id, revision, unapproved, meaning.defaults)
    first = Meaning(meaning.fingerprint) if op.attempts else meaning
    items = settlement.items_to_send(op, contract, now)
    if contract.errors or contract.error_if:  # no recovery reads these
        contract = replace(contract, errors=(), error_if=None)
    number = len(op.attempts) + 1
    return ev.AttemptStarted(op.id, number, wanted.epoch, contract, *first, None, wanted.earlier, wanted.size, items)


def _as_repeat(op: Operation, earlier: Operation, meaning: Meaning) -> ev.OperationEvent:
    is_reworded = {meaning.fingerprint, *meaning.aliases}.isdisjoint({earlier.fingerprint, *earlier.aliases})
    reason = memory.twin_refusal(earlier) if is_reworded else memory.repeat_refusal(earlier)
    if op.state != "intended":
        return refusal(op, reason)
    return ev.OperationCancelled(op.id, reason, earlier.id, meaning.fingerprint if is_reworded else None)


def _twins(task: Task, op: Operation, meaning: Meaning) -> list[Operation]:
    known = task.ledger.by_fingerprint
    found = (twin for each in (meaning.fingerprint, *meaning.aliases) for twin in known.get(each, ()))
    return sorted((twin for twin in found if twin is not op), key=lambda twin: twin.claimed_n)


def _unknown_to_its_caller(task: Task, op: Operation, contract: Contract) -> list[Operation]:
    """Calls of the same tool that had happened without the model's knowing when it asked for this one."""
    if contract.effect != "external" or contract.repeatable or contract.role or op.by_person:
        return []
    since = (each for each in task.ledger.recovered.values() if each.tool == op.tool and each.unsure_n < op.intended_n)
    return [each for each in since if not 0 < each.told_n < op.intended_n]


def _repeated(task: Task, op: Operation, meaning: Meaning, contract: Contract) -> Operation | None:
    twins = _twins(task, op, meaning)
    if unknown := next((twin for twin in twins if twin.state == "unknown"), None):
        return unknown
    if task.ledger.recovered:
        twins = sorted([*twins, *_unknown_to_its_caller(task, op, contract)], key=lambda twin: twin.claimed_n)
    standing = [twin for twin in twins if twin.has_acted and twin.undone_by is None]
    # Naming the latest one means that a replay of this very call is caught in its turn.
    return standing[-1] if standing and op.guarded and op.repeat_of != standing[-1].id else None
