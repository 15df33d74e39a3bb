"""Changes to a task that several events make: to its operations and their indexes, its pointer and its revision."""

from collections.abc import Iterable

from deadreckon.projections.decide import settlement
from deadreckon.projections.state import memory, operation
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Kept, Revision, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Clock, Snapshot

_RESULTS = ev.OperationConfirmed, ev.OperationFailed, ev.OperationUnknown, ev.AttemptRefused


def count_op(task: Task, op_id: str) -> None:
    """See to it that this id is never given out again."""
    number = op_id.removeprefix("op-")
    if number.isdecimal() and len(number) < 16:
        task.last_op = max(task.last_op, int(number))


def add(task: Task, op: Operation) -> None:
    op.changed_at, op.intended_n = op.intended_at, task.n
    task.operations[op.id] = task.open[op.id] = task.active[op.id] = op
    count_op(task, op.id)


def halt(task: Task, op: Operation, reason: str, at: float, actor: str) -> None:
    op.halted, op.retry_allowed, op.request = True, False, None
    if op.state == "intended":
        evolve_operation(task, ev.OperationCancelled(op.id, reason), at, actor)
        task.calls.pop(op.name or "", None)  # nothing came of it, so a later run may make the call
    else:
        _tell(task, op, op.state, op.duplicates)


def evolve_operation(task: Task, body: ev.OperationEvent, at: float, actor: str, clock: Clock | None = None) -> None:
    op = task.operations[body.op]
    state_before, duplicates_before = op.state, op.duplicates
    operation.evolve(op, body, at, actor, task.lease.worker if task.lease else "", clock)
    if isinstance(body, ev.AttemptStarted):
        is_first, task.closed, op.claimed_n = not op.claimed_n, False, task.n
        if body.contract.effect != "none" and op not in task.uncommitted:
            task.uncommitted.append(op)
        if is_first and body.contract.effect == "external" and not body.contract.repeatable:
            guard(task, op)
        if op.name and task.lease and task.lease.follows_path and body.contract.effect != "none":
            task.program.path[op.intended_n] = op.name
    elif isinstance(body, _RESULTS):
        task.stall = None
        if body.snapshot is not None or not task.setup.has_workspace:
            task.uncommitted.clear()
            move_pointer(task, body.snapshot, at)
    elif isinstance(body, ev.UndoneByHand):
        op.changed_n = task.n
        task.note(f"{actor} undid {op.id} ({op.tool}) by hand: {body.note}")
    if op.undoes is not None and op.state == "confirmed":
        undone = task.operations[op.undoes]
        undone.undone_by, undone.changed_n = op.id, task.n
    if op.state != state_before:
        op.changed_n = task.n
    index(task, op)
    _tell(task, op, state_before, duplicates_before)


def guard(task: Task, op: Operation) -> None:
    """Put it under the repeat guard."""
    for fingerprint in filter(None, (op.fingerprint, *op.aliases)):
        task.by_fingerprint.setdefault(fingerprint, []).append(op)


def index(task: Task, op: Operation) -> None:
    watched = op.owner is None and settlement.needs_watching(op)
    is_open = op.state in ("intended", "attempted", "unknown")
    memberships = (
        (task.open, is_open),
        (task.active, is_open and not settlement.is_at_rest(op, task.updated_at)),
        (task.watched, watched),
        (task.unverified, op.owner is None and not watched and settlement.needs_verifying(op)),
    )
    for members, belongs in memberships:
        if belongs:
            members[op.id] = op
        else:
            members.pop(op.id, None)


def _tell(task: Task, op: Operation, state_before: operation.State, duplicates_before: int) -> None:
    settled = op.id not in task.open
    if op.told is None:
        if settled or (op.state == "unknown" and (op.doubt_accepted or op.halted)):
            op.told, op.told_error = memory.result_text(op), op.state in ("failed", "cancelled")
            op.told_n = task.n
            task.context_tokens += memory.result_tokens(op.told, op.images)
            if op.undoes is not None:
                task.note(f"{op.actor} asked to undo {op.undoes} ({op.tool}). The undo is {op.state}: {op.told}")
            elif op.revokes:
                task.note(f"{op.actor} asked to withdraw the access of {op.tool}. That is {op.state}: {op.told}")
    elif settled and op.state != state_before:
        task.note(f"{op.id} ({op.tool}) is now known to be {op.state}: {memory.result_text(op)}")
    if op.duplicates > duplicates_before:
        task.note(f"{op.id} ({op.tool}) took effect {op.duplicates + 1} times. Say so in your answer.")


def move_pointer(task: Task, snapshot: Snapshot | None, at: float) -> None:
    if snapshot is None:
        return
    task.committed_at = at
    if task.snapshot is None or snapshot.id != task.snapshot.id:
        task.snapshot_epoch, task.snapshot_at = task.epoch, at
        task.snapshots[task.n] = Kept(snapshot, at)
    elif snapshot.git is None:
        return  # the same files, so their Git state still holds
    task.snapshot, task.pack_bytes = snapshot, snapshot.stored_bytes or task.pack_bytes
    if snapshot.git is not None:
        task.git = task.n, snapshot.git


def revise(task: Task, cause: str, tools: Iterable[str | None] = (None,)) -> None:
    """Approvals of these tools lapse. None stands for all."""
    task.revision += 1
    task.revised |= dict.fromkeys(tools, Revision(task.revision, cause))


def give_access_back(task: Task) -> None:
    if task.withdrawal is not None:
        task.withdrawal, task.recovery_wanted = None, True
