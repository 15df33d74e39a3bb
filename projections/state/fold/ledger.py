"""The part of the fold that keeps the ledger and its indexes, and the changes that several other parts make."""

from collections.abc import Iterable

from deadreckon.projections.decide import last_checks, reconciliation, settlement, waits
from deadreckon.projections.state import memory, operation, unheard
from deadreckon.projections.state.fold import children
from deadreckon.projections.state.operation import Evidence, Operation, Traffic
from deadreckon.projections.state.task import Job, Kept, Mail, Revision, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import WRITE_TOOL
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.gateway import Write
from deadreckon.schemas.values import Clock, Payload, Snapshot
from deadreckon.schemas.wording import noted

Events = ev.UndoRequested | ev.RevokeRequested | ev.RequestIntended | ev.FilesCommitted | ev.JobStarted | ev.JobEnded


def evolve(task: Task, body: Events, event: Event) -> None:
    at, actor = event.at, event.envelope.actor
    match body:
        case ev.UndoRequested():
            undone = task.ledger.operations[body.undoes]
            add(task, Operation(body.op, body.key, undone.tool, undone.args, actor, at, undoes=undone.id))
            _note_request(task, body, at, actor)
            task.life.move("reopened")
            give_access_back(task)
        case ev.RevokeRequested():
            add(task, Operation(body.op, body.key, body.tool, Payload({}), actor, at, revokes=True))
            _note_request(task, body, at, actor)
            task.life.move("reopened")
        case ev.RequestIntended():
            command = task.ledger.operations[body.parent]
            add(task, request(body.op, body.key, body.write, command.actor, at))
            _put_under(command, task.ledger.operations[body.op])
        case ev.FilesCommitted():
            move_pointer(task, body.snapshot, at)
        case ev.JobStarted():
            task.ledger.jobs[body.job] = Job(body.job, body.op, body.host, body.command)
        case ev.JobEnded():
            job = task.ledger.jobs[body.job]
            job.ended, job.ended_at, job.ended_n = body, at, task.chain.n
            task.note(f"{body.job} {memory.job_ending(body)}.")
            if job.op in task.ledger.operations:
                unheard.follow_job(task, task.ledger.operations[job.op], body)


def _note_request(task: Task, body: ev.UndoRequested | ev.RevokeRequested, at: float, actor: str) -> None:
    text = noted(f"{actor} asked for it", body.note)
    task.ledger.operations[body.op].evidence.append(Evidence(at, "person", actor, text))


def request(op_id: str, key: str, write: Write, actor: str, at: float) -> Operation:
    """It answers no call of the model's, so all news of it comes as notes."""
    args = Payload({"method": write.method, "url": write.url})
    return Operation(op_id, key, WRITE_TOOL, args, actor, at, write=write, result_text="")


def _put_under(command: Operation, op: Operation) -> None:
    command.traffic, op.parent = command.traffic or Traffic(), command.id
    command.traffic.requests[op.id] = None


def count_op(task: Task, op_id: str) -> None:
    """See to it that this id is never given out again."""
    number = op_id.removeprefix("op-")
    if number.isdecimal() and len(number) < 16:
        task.ledger.last_op = max(task.ledger.last_op, int(number))


def add(task: Task, op: Operation) -> None:
    op.changed_at, op.intended_n = op.intended_at, task.chain.n
    task.ledger.operations[op.id] = task.ledger.open[op.id] = task.ledger.active[op.id] = op
    count_op(task, op.id)


def halt(task: Task, op: Operation, reason: str, at: float, actor: str) -> None:
    op.halted, op.retry_allowed, op.request, op.in_the_way = True, False, None, False
    if op.state == "intended":
        evolve_operation(task, ev.OperationCancelled(op.id, reason), at, actor)
        if not op.has_acted:  # nothing came of it, so a later run may make the call
            task.program.calls.pop(op.name or "", None)
    else:
        _tell(task, op, op.state, op.duplicates)


def evolve_operation(task: Task, body: ev.OperationEvent, at: float, actor: str, clock: Clock | None = None) -> None:
    op = task.ledger.operations[body.op]
    state_before, duplicates_before = op.state, op.duplicates
    operation.evolve(op, body, at, actor, task.leases.current.worker if task.leases.current else "", clock)
    if isinstance(body, ev.AttemptStarted):
        _take_claim(task, op, body)
    elif isinstance(body, operation.RESULTS) and op.write is None:
        task.leases.stall = None
        if body.snapshot is not None or not task.setup.has_workspace:
            task.files.uncommitted = [each for each in task.files.uncommitted if _goes_on_beside(each, op)]
            move_pointer(task, body.snapshot, at)
    elif isinstance(body, ev.UndoneByHand):
        op.changed_n = task.chain.n
        task.note(f"{actor} undid {op.id} ({op.tool}) by hand: {body.note}")
    elif isinstance(body, ev.LookupFinished) and op.earlier is not None and op.state == "confirmed":
        _judge_lookup(task, op, body)
    if op.guarded and op.write is None:
        _follow_caller(task, op, body, state_before)
    if op.state != state_before:
        op.changed_n = task.chain.n
        if op.state == "confirmed":
            _take_effect(task, op, body)
    index(task, op)
    _tell(task, op, state_before, duplicates_before)
    if op.write is not None:
        unheard.follow_request(task, op, body, state_before)
    elif op.traffic is not None:
        unheard.follow_command(task, op, body)


def _judge_lookup(task: Task, op: Operation, body: ev.LookupFinished) -> None:
    lag = op.attempts[0].contract.settle_within
    is_fair = lag is not None and body.started.timestamp() >= op.changed_at + lag and not (body.error or body.doubt)
    if body.found and op.attempts[-1].outcome == "succeeded":
        task.ledger.unlisted.pop(op.title, None)
    elif is_fair and not body.found and op.attempts[-1].outcome == "succeeded" and op.undone_by is None:
        task.ledger.unlisted[op.title] = op.id


def _follow_caller(task: Task, op: Operation, body: ev.OperationEvent, state_before: operation.State) -> None:
    """From when to when the model could not know that its call had happened. A proxy says when it has told it."""
    if op.state == "unknown" or isinstance(body, ev.ReplyMissed):
        op.unsure_n = op.unsure_n or task.chain.n
    elif isinstance(body, ev.OperationCancelled) and (earlier := task.ledger.operations.get(body.repeats or "")):
        earlier.told_n = earlier.told_n or (task.chain.n if earlier.has_acted else 0)
        if body.reworded is not None:
            task.ledger.by_fingerprint.setdefault(body.reworded, []).append(earlier)
    elif isinstance(body, ev.ResultDelivered):
        op.told_n = op.told_n or task.chain.n
    elif op.unsure_n and op.state != state_before and op.has_acted and not task.program.on_demand:
        op.told_n = task.chain.n


def _goes_on_beside(other: Operation, op: Operation) -> bool:
    return other.state == "attempted" and other.attempts[-1].epoch == op.attempts[-1].epoch


def _take_effect(task: Task, op: Operation, body: ev.OperationEvent) -> None:
    if op.undoes is not None:
        undone = task.ledger.operations[op.undoes]
        undone.undone_by, undone.changed_n = op.id, task.chain.n
        index(task, undone)
    elif op.starts_child and op.owner is None:
        children.add(task, op, body.child if isinstance(body, ev.OperationConfirmed) else None)
    elif op.attempts[-1].contract.role == "receive" and (topic := waits.topic_taken(task, op)) is not None:
        take_mail(task, topic)


def take_mail(task: Task, topic: str) -> Mail:
    mail = task.mail[topic].pop(0)
    if not task.mail[topic]:
        del task.mail[topic]
    return mail


def _take_claim(task: Task, op: Operation, claim: ev.AttemptStarted) -> None:
    is_first, op.claimed_n, effect = not op.claimed_n, task.chain.n, claim.contract.effect
    for likeness in dict.fromkeys(claim.earlier.likenesses if claim.earlier else ()):
        if op not in (alike := task.ledger.by_likeness.setdefault(likeness, []))[-1:]:
            alike.append(op)
    if claim.under is not None:
        _put_under(task.ledger.operations[claim.under], op)
        return
    task.life.move("reopened")
    if effect != "none" and op not in task.files.uncommitted:
        task.files.uncommitted.append(op)
    if is_first and effect == "external":
        guard(task, op)
    if op.name and task.leases.current and task.leases.current.follows_path and effect != "none":
        task.program.path[op.intended_n] = op.name


def guard(task: Task, op: Operation) -> None:
    """Put it under the repeat guard."""
    if op.write is not None or op.attempts[0].contract.repeatable:
        return
    for fingerprint in filter(None, (op.fingerprint, *op.aliases)):
        task.ledger.by_fingerprint.setdefault(fingerprint, []).append(op)


def index(task: Task, op: Operation) -> None:
    is_open = op.state in ("intended", "attempted", "unknown")
    memberships = (
        (task.ledger.open, is_open),
        (task.ledger.active, is_open and not settlement.is_carried(op, task.updated_at)),
        (task.ledger.watched, op.owner is None and op.state == "failed" and op.receipt is not None),
        (task.ledger.unverified, op.owner is None and settlement.needs_verifying(op)),
        (task.ledger.unchecked, last_checks.due_at(op) is not None),
        (task.ledger.duplicated, op.duplicates > op.duplicates_seen),
        (task.ledger.recovered, op.unsure_n and op.has_acted and op.external and not op.by_person),
    )
    for members, belongs in memberships:
        if belongs:
            members[op.id] = op
        else:
            members.pop(op.id, None)


def _tell(task: Task, op: Operation, state_before: operation.State, duplicates_before: int) -> None:
    settled = op.id not in task.ledger.open
    if op.starts_child and op.state == "confirmed" and not task.setup.own_loop:
        return  # the child's ending is its result
    if op.result_text is None:
        is_left = op.state == "unknown" and (op.doubt_accepted or op.halted)
        if settled or (is_left and not reconciliation.leaves_no_doubt(task, op)):  # else its verdict is about to come
            op.result_text = memory.result_text(op)
            op.result_is_error = op.state in ("failed", "cancelled") or op.took_no_message
            op.result_n = task.chain.n
            task.memory.context_tokens += memory.result_tokens(op.result_text, op.images)
            if op.undoes is not None:
                task.note(f"{op.actor} asked to undo {op.undoes} ({op.tool}). The undo is {op.state}: {op.result_text}")
            elif op.revokes:
                task.note(f"{op.actor} asked to withdraw the access of {op.tool}. That is {op.state}: {op.result_text}")
    elif settled and op.state != state_before and op.write is None:
        task.note(f"{op.id} ({op.tool}) is now known to be {op.state}: {memory.result_text(op)}")
    if op.duplicates > duplicates_before:
        task.note(f"{op.id} ({op.title}) took effect {op.duplicates + 1} times. Say so in your answer.")


def move_pointer(task: Task, snapshot: Snapshot | None, at: float) -> None:
    if snapshot is None:
        return
    task.files.committed_at = at
    if task.files.differ_from(snapshot):
        task.files.snapshot_epoch, task.files.snapshot_at = task.leases.epoch, at
        task.files.snapshots[task.chain.n] = Kept(snapshot, at)
    elif snapshot.git is None:
        return  # the same files, so their Git state still holds
    task.files.snapshot, task.files.pack_bytes = snapshot, snapshot.stored_bytes or task.files.pack_bytes
    if snapshot.git is not None:
        task.files.git = task.chain.n, snapshot.git


def revise(task: Task, cause: str, tools: Iterable[str | None] = (None,)) -> None:
    """Approvals of these tools lapse. None stands for all."""
    task.authority.revision += 1
    task.authority.revised |= dict.fromkeys(tools, Revision(task.authority.revision, cause))


def give_access_back(task: Task) -> None:
    if task.leases.withdrawal is not None:
        task.leases.withdrawal = None
        task.leases.want_recovery()
