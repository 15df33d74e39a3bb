"""`evolve`: how each event changes a task. It works in place, so that an event costs the same at any age."""

from msgspec.structs import replace

from deadreckon.projections import forking, ledger, memory, reconciliation, rewinding, settlement
from deadreckon.projections.ledger import Attempt, Operation
from deadreckon.projections.task import Compaction, Job, Kept, Lease, Moment, Said, Task, Withdrawal
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload, Snapshot


def objection(task: Task, body: ev.Body) -> str | None:
    """Why this event cannot come next, or None if it can. `evolve` accepts whatever passes."""
    if task.erasure is not None or isinstance(body, ev.TaskErased):
        return "nothing follows an erasure" if task.erasure else None
    if isinstance(body, ev.TaskSubmitted) == bool(task.prompt_hash) and not isinstance(body, ev.ChainRepaired):
        return "a task is submitted once, by its first event"
    if (snapshot := getattr(body, "snapshot", None)) is not None and snapshot.generation != task.generation:
        return "its snapshot was begun before a clean-up, and may rely on what that removes"
    match body:
        case ev.CallIntended() | ev.StepRecorded() | ev.ProgramFinished() if not task.setup.own_loop:
            return "the task has no loop of its own"
        case ev.CallIntended() | ev.StepRecorded() if body.name in task.calls or body.name in task.steps:
            return f"the name {body.name!r} is taken"
        case ev.HistoryInherited() | ev.TaskForked():
            return forking.objection(task, body)
        case ev.TaskRewound():
            return "a worker has it" if task.lease or task.in_flight else rewinding.objection(task, body.to)
        case ev.ModelReplied() if body.seen < task.rewound_n:
            return "it answers a request from before a rewind"
        case ev.SnapshotPinned() if body.at not in task.snapshots:
            return f"event {body.at} has no snapshot"
        case ev.AttemptStarted() | ev.RecoveryFinished() | ev.LeaseReleased() | ev.LeaseExpired() if not task.holds(
            body.epoch
        ):
            return f"FENCED: lease {body.epoch} is not the current one"
        case ev.LeaseAcquired() if task.lease is not None or body.epoch <= task.epoch:
            return f"lease {body.epoch} cannot follow lease {task.epoch}"
        case ev.OperationEvent():
            op = task.operations.get(body.op)
            return ledger.objection(op, body) if op else f"there is no {body.op}"
        case ev.ModelReplied() if body.turn <= task.turns or any(i.op in task.operations for i in body.intents):
            return f"turn {body.turn} is already answered"
        case ev.UndoRequested() if body.op in task.operations or body.undoes not in task.operations:
            return f"{body.op} cannot undo {body.undoes}"
        case ev.RevokeRequested() | ev.CallIntended() if body.op in task.operations:
            return f"there is a {body.op} already"
        case ev.LeaseAcquired() if task.hold is not None:
            return "the task is held"
        case ev.JobEnded() | ev.StopRequested() if body.job is not None and body.job not in task.jobs:
            return f"there is no {body.job}"
    return None


def evolve(task: Task, event: Event) -> None:
    body, at, actor = event.body, event.at, event.envelope.actor
    if not isinstance(body, ev.CleanupStarted | ev.CleanupFinished):
        task.updated_at = at
    if event.envelope.request is not None:
        task.requests.add(event.envelope.request)
    if isinstance(body, ev.AttemptStarted):
        task.operations[body.op].claim_request = event.envelope.request
    match body:
        case ev.OperationEvent():
            _evolve_operation(task, body, at, actor)
        case ev.ModelReplied():
            _take_reply(task, body, at)
        case ev.TaskSubmitted():
            task.owner, task.created_at = actor, at
            task.prompt, task.prompt_hash, task.setup = body.prompt, body.prompt_hash, body.setup
            task.origin, task.forking = body.origin, body.origin is not None
        case ev.CallIntended():
            _take_call(task, body, at)
        case ev.StepRecorded():
            _take_step(task, body, at)
        case ev.ProgramFinished():
            task.answer = body.answer
            for op in [op for op in task.open.values() if op.state == "intended" and not op.by_person]:
                _halt(task, op, "the program finished without it", at, actor)
        case ev.TaskRewound():
            _rewind(task, body, at, actor)
        case ev.HistoryInherited():
            _inherit(task, body)
        case ev.TaskForked():
            _finish_fork(task, body, at)
        case ev.TaskResumed():
            task.setup = body.setup or task.setup
            task.closed = task.closed and task.failure is None
            task.failure, task.question, task.cut_short_turns = None, None, 0
            task.files_choice, task.recovery_wanted = body.files or task.files_choice, True
            task.paused = False
            for op in task.open.values():
                op.look_now = op.state == "unknown"
        case ev.MessageSent():
            task.unread.append(Said(task.n, body.text, by_person=True))
            task.answer, task.failure, task.stopped, task.closed = None, None, False, False
            task.cut_short_turns, task.paused = 0, False
            _give_access_back(task)
            task.context_tokens += memory.tokens(body.text.text)
        case ev.StopRequested():
            _stop(task, body, at, actor)
        case ev.TaskFailed():
            task.failure, task.stall = body, None
            if (failed := task.calls.get(body.call or "")) is not None and failed.state in ("failed", "cancelled"):
                del task.calls[failed.name or ""]
        case ev.TaskStalled():
            task.stall = body
        case ev.ExchangeClosed():
            task.closed, task.stall = True, None
            _move_pointer(task, body.snapshot, at)
        case ev.LeaseAcquired():
            task.epoch, task.lease, task.released = (
                body.epoch,
                Lease(body.epoch, body.worker, program=body.program),
                False,
            )
            task.last_worker, task.stall = body.worker, None
        case ev.LeaseReleased() | ev.LeaseExpired():
            end_lease(task, at)
            task.released = isinstance(body, ev.LeaseReleased)
            for op in (*task.open.values(), *task.watched.values(), *task.unverified.values()):
                if op.order == "lookup" and isinstance(body, ev.LeaseExpired):
                    op.order, op.lookups_cut_off = None, op.lookups_cut_off + 1
        case ev.WorkerEnded():
            for attempt in (attempt for op in task.open.values() for attempt in op.attempts):
                if attempt.worker == body.worker and attempt.over_at is None:
                    attempt.over_at = at
        case ev.RecoveryFinished() if task.lease is not None:
            task.lease.ready, task.recovery_wanted, task.stall = True, False, None
            if task.has_access(body.epoch):  # else the workspace was left as it was
                task.uncommitted.clear()
        case ev.TaskHeld():
            _hold(task, body, at, actor)
        case ev.HoldReleased():
            task.hold = None
            task.note("The record came back from a backup, so you may have done more than you remember. " + body.note)
        case ev.TaskErased():
            blank = Task(task.id, task.n, task.seq, task.hash, erasure=event, created_at=at, updated_at=at)
            for name in Task.__struct_fields__:
                setattr(task, name, getattr(blank, name))
        case ev.WorkspaceSaved():
            task.snapshots[task.n] = Kept(body.snapshot, at, saved=True, pinned=True)
        case ev.CheckpointFailed() if body.blocking:
            task.stall = ev.TaskStalled("store", body.reason)
        case ev.SnapshotPinned():
            task.snapshots[body.at].pinned = body.pinned
        case ev.CleanupStarted():
            task.generation += 1
            task.retired.update(body.packs)
            for n in task.snapshots.keys() & body.expired:
                task.snapshots[n].expired = True
        case ev.CleanupFinished():
            task.retired.difference_update(body.removed)
            task.pack_bytes = body.stored_bytes
        case ev.WorkspaceQuestioned():
            task.question = body
        case ev.WorkspaceRecovered():
            if note := memory.workspace_note(task, body):
                task.note(note)
            task.workspace_path, task.workspace_epoch, task.files_choice = body.path, task.epoch, None
            task.going_back = False
            for op in task.uncommitted:
                op.changes_kept = body.action == "kept" and not op.external
            task.uncommitted.clear()
            _move_pointer(task, body.snapshot, at)
        case ev.ToolsLoaded():
            only_adds = task.setup.own_loop and all(body.contracts.get(name) == c for name, c in task.contracts.items())
            if task.definitions is not None and not only_adds:
                _revise(task, _tools_change(task, body))
            task.contracts, task.definitions, task.reach = body.contracts, body.definitions, body.reach
        case ev.PolicyLoaded():
            task.policy = body.policy
            _revise(task, "the policy changed")
        case ev.MemoryCompacted():
            task.compaction = Compaction(body.keep_from, memory.recap(task, body))
            task.input_tokens += body.usage.input_tokens
            task.output_tokens += body.usage.output_tokens
            task.context_tokens = sum(map(memory.entry_tokens, memory.conversation(task)))
        case ev.UndoRequested():
            undone = task.operations[body.undoes]
            _add(task, Operation(body.op, body.key, undone.tool, undone.args, actor, at, undoes=undone.id))
            task.closed = False
            _give_access_back(task)
        case ev.RevokeRequested():
            _add(task, Operation(body.op, body.key, body.tool, Payload({}), actor, at, revokes=True))
            task.closed = False
        case ev.JobStarted():
            task.jobs[body.job] = Job(body.job, body.op, body.host, body.command)
        case ev.JobEnded():
            task.jobs[body.job].ended = body
            task.note(f"{body.job} {memory.job_ending(body)}.")
    if not task.forking and not task.setup.own_loop:
        rewinding.keep_moment(task)


def end_lease(task: Task, at: float) -> None:
    if task.lease is not None:
        task.lease_ended_at = at
    if task.withdrawal is not None and task.withdrawal.last_access_at is None:
        task.withdrawal.last_access_at = at
    task.lease, task.stall = None, None


def _give_access_back(task: Task) -> None:
    if task.withdrawal is not None:
        task.withdrawal, task.recovery_wanted = None, True


def _hold(task: Task, body: ev.TaskHeld, at: float, actor: str) -> None:
    """Any outside action that was still to come may have been attempted after the backup was taken."""
    end_lease(task, at)
    task.hold, task.epoch = body, max(task.epoch, body.epoch)
    for op in list(task.open.values()):
        contract = reconciliation.contract_today(task, op) or Contract()
        if op.state != "attempted" and contract.effect == "external" and not op.halted:
            reason = "the backup may lack an attempt"
            attempt = Attempt(len(op.attempts) + 1, body.since.timestamp(), 0, "", contract, "lost", reason, at)
            ledger.cast_doubt(op, attempt, at, actor)


def _remember(task: Task, moment: Moment) -> None:
    task.memory, task.unread, task.retold = moment.memory, moment.unread, moment.retold
    task.compaction, task.answer, task.batch = moment.compaction, moment.answer, []
    task.context_tokens = sum(map(memory.entry_tokens, memory.conversation(task)))
    task.paused, task.recovery_wanted, task.going_back = True, True, True


def _replies(task: Task) -> int:
    return sum(isinstance(entry, ev.ModelReplied) for entry in task.memory)


def _rewind(task: Task, body: ev.TaskRewound, at: float, actor: str) -> None:
    moment, files_at = rewinding.recall(task, body.to), rewinding.files_position(task, body.to)
    for op in [op for op in task.open.values() if not op.by_person]:
        _halt(task, op, f"{actor} rewound the task", at, actor)
    for job in task.running_jobs:
        job.stop_requested = True
    _remember(task, moment)
    task.note(rewinding.note(task, body.to))
    task.rewound_n, task.forgotten_turns, task.cut_short_turns = task.n, task.turns - _replies(task), 0
    task.stopped, task.closed, task.failure, task.stall, task.question = False, False, None, None, None
    _give_access_back(task)
    _revise(task, "the task was rewound")
    if files_at is not None:
        task.git = task.git if task.git is not None and task.git[0] <= body.to else None
        task.files_choice = "restore"
        _move_pointer(task, replace(task.snapshots[files_at].snapshot, stored_bytes=0), at)


def _inherit(task: Task, body: ev.HistoryInherited) -> None:
    task.memory[body.start : body.start + len(body.memory)] = [
        entry.reply or Said(task.n, entry.said, entry.by_person) for entry in body.memory
    ]
    task.operations |= {given.op: forking.inherited(given, task.n) for given in body.operations}


def _finish_fork(task: Task, body: ev.TaskForked, at: float) -> None:
    for op in task.operations.values():
        index(task, op)
        count_op(task, op.id)
        if op.external and op.fingerprint is not None and not op.attempts[0].contract.repeatable:
            task.by_fingerprint.setdefault(op.fingerprint, []).append(op)
    unread = [entry for entry in task.memory[body.read :] if isinstance(entry, Said)]
    compaction = Compaction(body.keep_from, body.recap) if body.recap else None
    _remember(
        task, Moment(task.n, task.memory[: body.read], body.read, unread, len(unread), compaction, body.answer, {})
    )
    task.forking, task.turns, task.last_op = False, _replies(task), max(task.last_op, body.last_op)
    _move_pointer(task, body.snapshot, at)


def _revise(task: Task, cause: str) -> None:
    task.revision, task.revision_cause = task.revision + 1, cause


def _tools_change(task: Task, body: ev.ToolsLoaded) -> str:
    before, after = task.contracts.keys(), body.contracts.keys()
    details = [f"{name} is gone" for name in sorted(before - after)]
    details += [f"{name} is new" for name in sorted(after - before)]
    return "the tools changed" + (f" ({', '.join(details[:10])})" if details else "")


def _move_pointer(task: Task, snapshot: Snapshot | None, at: float) -> None:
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


def count_op(task: Task, op_id: str) -> None:
    """See to it that this id is never given out again."""
    number = op_id.removeprefix("op-")
    if number.isdecimal() and len(number) < 16:
        task.last_op = max(task.last_op, int(number))


def _add(task: Task, op: Operation) -> None:
    op.changed_at = op.intended_at
    task.operations[op.id] = task.open[op.id] = op
    count_op(task, op.id)


def _take_reply(task: Task, body: ev.ModelReplied, at: float) -> None:
    # Words that arrived while the model was answering belong after its reply.
    task.memory += [said for said in task.unread if said.n <= body.seen]
    task.unread = [said for said in task.unread if said.n > body.seen]
    task.memory.append(body)
    task.turns, task.stall = body.turn, None
    task.input_tokens += body.usage.input_tokens
    task.output_tokens += body.usage.output_tokens
    counted = body.usage.input_tokens + body.usage.output_tokens
    task.context_tokens = counted or task.context_tokens + memory.reply_tokens(body)
    task.cut_short_turns = task.cut_short_turns + 1 if body.cut_short else 0
    task.batch = []
    for intent in body.intents:
        op = Operation(intent.op, intent.key, intent.tool, intent.args, task.owner, at, body.turn, intent.repeat_of)
        _add(task, op)
        task.batch.append(op)
        if intent.problem is not None:
            _evolve_operation(task, ev.OperationCancelled(op.id, intent.problem), at, "")
    if body.cut_short:
        task.note("Your last reply was cut off at the output limit. Go on, in smaller steps.")
    elif not body.intents and not any(said.by_person for said in task.unread):
        task.answer = body.text


def _take_call(task: Task, body: ev.CallIntended, at: float) -> None:
    op = Operation(body.op, body.key, body.tool, body.args, task.owner, at, task.turns or None, body.repeat_of)
    op.name, op.digest, op.guarded = body.name, body.digest, body.guarded
    _add(task, op)
    task.calls[body.name], task.answer, task.closed = op, None, False


def _take_step(task: Task, body: ev.StepRecorded, at: float) -> None:
    task.steps[body.name], task.answer, task.closed, task.stall = body, None, False, None
    task.turns += body.kind == "turn"
    task.input_tokens += body.usage.input_tokens
    task.output_tokens += body.usage.output_tokens
    _move_pointer(task, body.snapshot, at)


def _stop(task: Task, body: ev.StopRequested, at: float, actor: str) -> None:
    for job in task.running_jobs:
        job.stop_requested = job.stop_requested or body.scope == "all" or job.id == body.job
    if body.scope == "job":
        return
    if body.scope == "all" and task.withdrawal is None:
        task.withdrawal = Withdrawal(task.epoch, body.credential_seconds, None if task.lease else task.lease_ended_at)
    if task.answer is None or not task.closed:
        task.stopped = True
    for op in list(task.open.values()):
        _halt(task, op, f"{actor} stopped the task", at, actor)


def _halt(task: Task, op: Operation, reason: str, at: float, actor: str) -> None:
    op.halted, op.retry_allowed, op.request = True, False, None
    if op.state == "intended":
        _evolve_operation(task, ev.OperationCancelled(op.id, reason), at, actor)
        task.calls.pop(op.name or "", None)  # nothing came of it, so a later run may make the call
    else:
        _tell(task, op, op.state, op.duplicates)


def _evolve_operation(task: Task, body: ev.OperationEvent, at: float, actor: str) -> None:
    op = task.operations[body.op]
    state_before, duplicates_before = op.state, op.duplicates
    ledger.evolve(op, body, at, actor, task.lease.worker if task.lease else "")
    if isinstance(body, ev.AttemptStarted):
        task.closed, op.claimed_n = False, task.n
        if body.contract.effect != "none" and op not in task.uncommitted:
            task.uncommitted.append(op)
        if body.attempt == 1 and body.contract.effect == "external" and not body.contract.repeatable:
            task.by_fingerprint.setdefault(body.fingerprint, []).append(op)
    elif isinstance(body, ev.OperationConfirmed | ev.OperationFailed | ev.OperationUnknown | ev.AttemptRefused):
        task.stall = None
        if body.snapshot is not None or not task.setup.has_workspace:
            task.uncommitted.clear()
            _move_pointer(task, body.snapshot, at)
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


def index(task: Task, op: Operation) -> None:
    watched = op.owner is None and settlement.needs_watching(op)
    memberships = (
        (task.open, op.state in ("intended", "attempted", "unknown")),
        (task.watched, watched),
        (task.unverified, op.owner is None and not watched and settlement.needs_verifying(op)),
    )
    for members, belongs in memberships:
        if belongs:
            members[op.id] = op
        else:
            members.pop(op.id, None)


def _tell(task: Task, op: Operation, state_before: ledger.State, duplicates_before: int) -> None:
    settled = op.id not in task.open
    if op.told is None:
        if settled or (op.state == "unknown" and (op.doubt_accepted or op.halted)):
            op.told, op.told_error = memory.result_text(op), op.state in ("failed", "cancelled")
            op.told_n = task.n
            task.context_tokens += memory.tokens(op.told)
            if op.undoes is not None:
                task.note(f"{op.actor} asked to undo {op.undoes} ({op.tool}). The undo is {op.state}: {op.told}")
            elif op.revokes:
                task.note(f"{op.actor} asked to withdraw the access of {op.tool}. That is {op.state}: {op.told}")
    elif settled and op.state != state_before:
        task.note(f"{op.id} ({op.tool}) is now known to be {op.state}: {memory.result_text(op)}")
    if op.duplicates > duplicates_before:
        task.note(f"{op.id} ({op.tool}) took effect {op.duplicates + 1} times. Say so in your answer.")
