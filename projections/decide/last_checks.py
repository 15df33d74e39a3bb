"""The check for a duplicate that waits out the lag. It is only evidence, so it needs no lease and holds nothing up."""

from collections.abc import Iterator

from deadreckon.projections.decide import reconciliation, settlement
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task


def due_at(op: Operation) -> float | None:
    """None if it owes none."""
    if op.state not in ("confirmed", "failed") or not op.attempts or not (contract := op.attempts[0].contract).lookup:
        return None
    if op.state == "failed":
        may_land_late = is_owed = bool(op.lost_attempts) and op.receipt is None
    else:
        is_owed = True
        may_land_late = sum(attempt.outcome != "refused" for attempt in op.attempts) > 1 and not op.under_one_key
    lag = contract.settle_within or (settlement.LOOK_BEFORE_ASKING_SECONDS if may_land_late else None)
    if lag is None or not is_owed or op.owner is not None or op.undone_by is not None:
        return None
    if op.lookups_cut_off >= settlement.LOOKUP_TRIES:
        return None
    if not (looks := [lookup for lookup in op.lookups if lookup.started_at >= op.changed_at + lag]):
        return op.changed_at + lag
    is_over = any(lookup.error is None for lookup in looks) or len(looks) >= settlement.LAST_CHECK_TRIES
    return None if is_over else settlement.next_look(op, looks)


def owed(task: Task) -> Iterator[tuple[Operation, float]]:
    for op in task.ledger.unchecked.values() if task.readable else ():
        if (at := due_at(op)) is not None and (today := reconciliation.contract_today(task, op)) and today.lookup:
            yield op, at


def next_at(task: Task) -> float | None:
    return min((at for _, at in owed(task)), default=None)


def is_under_way(task: Task) -> bool:
    """Its lookup may need arguments that lie in the store."""
    return task.leases.withdrawal is None and any(op.order == "lookup" for op in task.ledger.unchecked.values())


def has_room(task: Task) -> bool:
    """For one with no lease. A holder that is at work makes them itself, between its calls."""
    return task.leases.current is None or (task.life.is_closed and not task.calls_in_flight)
