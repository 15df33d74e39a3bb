"""`evolve`: how each event changes a task. It works in place, so that an event costs the same at any age."""

from deadreckon.projections.decide import reconciliation
from deadreckon.projections.state import clocks, losses, memory, operation, rewinding
from deadreckon.projections.state.fold.authority import evolve_authority
from deadreckon.projections.state.fold.history import finish_fork, inherit, rewind
from deadreckon.projections.state.fold.ledger import add, evolve_operation, give_access_back, halt, index, move_pointer
from deadreckon.projections.state.fold.model import evolve_asking, start_afresh, take_reply
from deadreckon.projections.state.fold.program import evolve_program, forget_failure, take_call, take_step
from deadreckon.projections.state.operation import Attempt, Operation
from deadreckon.projections.state.task import Job, Kept, Lease, Said, Task, Withdrawal
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload

_UPKEEP = ev.CleanupStarted, ev.CleanupFinished


def evolve(task: Task, event: Event) -> None:
    body, at, actor = event.body, event.at, event.envelope.actor
    clock = event.envelope.clock
    clocks.observe(task, at, clock)
    if not isinstance(body, _UPKEEP):
        task.updated_at = at
    if event.envelope.request is not None:
        task.requests.add(event.envelope.request)
    if isinstance(body, ev.AttemptStarted):
        task.operations[body.op].claim_request = event.envelope.request
    match body:
        case ev.OperationEvent() if body.op in task.lost:
            losses.evolve_stand_in(task, body, at, actor)
        case ev.OperationEvent():
            evolve_operation(task, body, at, actor, clock)
        case ev.ModelReplied():
            take_reply(task, body, at)
        case ev.ReplyDiscarded() | ev.ModelUnavailable() | ev.ModelCircled() | ev.MemoryCompacted():
            evolve_asking(task, body)
        case ev.TaskSubmitted():
            task.owner, task.created_at = actor, at
            task.prompt, task.prompt_hash, task.setup = body.prompt, body.prompt_hash, body.setup
            task.origin, task.forking = body.origin, body.origin is not None
        case ev.CallIntended():
            take_call(task, body, at)
        case ev.StepRecorded():
            take_step(task, body, at)
        case ev.StepStarted() | ev.StepFailed() | ev.PathLeft() | ev.PathClosed() | ev.ProgramFinished():
            evolve_program(task, body, at, actor)
        case ev.ToolsLoaded() | ev.PolicyLoaded() | ev.LooseningWithheld() | ev.ChangeAccepted():
            evolve_authority(task, body)
        case ev.TaskRewound():
            rewind(task, body, at, actor)
        case ev.HistoryInherited():
            inherit(task, body)
        case ev.TaskForked():
            finish_fork(task, body, at)
        case ev.TaskResumed():
            if body.setup is not None:
                task.outage = task.outage if body.setup.model == task.setup.model else None
                task.setup, task.only_grew, task.asking.unpriced = body.setup, False, False
            if task.failure is not None or task.asking.needs_person:  # a mere restart forgives nothing
                start_afresh(task)
            if not body.keeps_failure:
                task.closed, task.failure = task.closed and task.failure is None, None
            task.question = None
            task.files_choice, task.recovery_wanted = body.files or task.files_choice, True
            task.paused = False
            for op in task.open.values():
                op.look_now = op.state == "unknown"
        case ev.MessageSent():
            task.unread.append(Said(task.n, body.text, by_person=True))
            task.answer, task.failure, task.stopped, task.closed = None, None, False, False
            task.paused = False
            start_afresh(task)
            give_access_back(task)
            task.context_tokens += memory.tokens(body.text.text)
        case ev.StopRequested():
            _stop(task, body, at, actor)
        case ev.TaskFailed():
            task.failure, task.stall, task.outage = body, None, None
            if body.phase == "program":
                forget_failure(task, body.call)
        case ev.TaskStalled():
            task.stall = body
        case ev.ExchangeClosed():
            task.closed, task.stall, task.outage = True, None, None
            move_pointer(task, body.snapshot, at)
        case ev.LeaseAcquired():
            task.lease = Lease(body.epoch, body.worker, False, body.program, body.follows_path, task.n)
            task.epoch, task.released, task.lapsed = body.epoch, False, None
            task.last_worker, task.stall = body.worker, None
            if body.program:
                task.program.command, task.program.on_demand, task.program.left = body.command, body.on_demand, None
        case ev.LeaseRegained():
            task.lease, task.lapsed = task.lapsed, None
        case ev.LeaseReleased() | ev.LeaseExpired():
            lapsed = isinstance(body, ev.LeaseExpired) and task.lease is not None and task.lease.program
            task.lapsed = task.lease if lapsed else None
            end_lease(task, at)
            task.released = isinstance(body, ev.LeaseReleased)
            for op in (*task.active.values(), *task.watched.values(), *task.unverified.values()):
                if op.order == "lookup" and isinstance(body, ev.LeaseExpired):
                    op.order, op.lookups_cut_off = None, op.lookups_cut_off + 1
        case ev.WorkerEnded():
            for op in list(task.active.values()):
                for attempt in op.attempts:
                    if attempt.worker == body.worker and attempt.over_at is None:
                        operation.note_over(op, attempt, at, clock)
                index(task, op)
        case ev.RecoveryFinished() if task.lease is not None:
            task.lease.ready, task.recovery_wanted, task.stall = True, False, None
            if task.has_access(body.epoch):  # else the workspace was left as it was
                task.uncommitted.clear()
                task.program.steps_under_way.clear()
        case ev.TaskHeld():
            _hold(task, body, at, actor)
        case ev.HoldReleased():
            task.note(losses.note(task.hold) + body.note)
            task.hold = None
        case ev.TaskErased():
            task.become(
                Task(task.id, task.n, task.seq, task.hash, messages=1, erasure=event, created_at=at, updated_at=at)
            )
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
            task.going_back = task.files_may_be_ahead = False
            task.program.steps_under_way.clear()
            for op in task.uncommitted:
                op.changes_kept = body.action == "kept" and not op.external
            task.uncommitted.clear()
            move_pointer(task, body.snapshot, at)
        case ev.UndoRequested():
            undone = task.operations[body.undoes]
            add(task, Operation(body.op, body.key, undone.tool, undone.args, actor, at, undoes=undone.id))
            task.closed = False
            give_access_back(task)
        case ev.RevokeRequested():
            add(task, Operation(body.op, body.key, body.tool, Payload({}), actor, at, revokes=True))
            task.closed = False
        case ev.JobStarted():
            task.jobs[body.job] = Job(body.job, body.op, body.host, body.command)
        case ev.JobEnded():
            task.jobs[body.job].ended, task.jobs[body.job].ended_at = body, at
            task.note(f"{body.job} {memory.job_ending(body)}.")
    if not task.forking and not task.setup.own_loop:
        rewinding.keep_moment(task)


def end_lease(task: Task, at: float) -> None:
    if task.lease is not None:
        task.lease_ended_at = at
    if task.withdrawal is not None and task.withdrawal.last_access_at is None:
        task.withdrawal.last_access_at = at
    task.lease, task.stall = None, None


def _hold(task: Task, body: ev.TaskHeld, at: float, actor: str) -> None:
    """Any outside action that was still to come may have been attempted in the part that is lost."""
    end_lease(task, at)
    task.files_may_be_ahead = True
    task.hold, task.epoch, task.era = body, max(task.epoch, body.epoch), max(task.era, body.epoch)
    for op in list(task.open.values()):
        contract = reconciliation.contract_today(task, op) or Contract()
        if op.state != "attempted" and contract.effect == "external" and not op.halted:
            reason = f"the {'backup' if body.reached is None else 'log'} may lack an attempt"
            attempt = Attempt(len(op.attempts) + 1, body.since.timestamp(), 0, "", contract, "lost", reason, at)
            operation.cast_doubt(op, attempt, at, actor)
            losses.leave_to_its_program(task, op, body)
            index(task, op)
    losses.stand_in(task, body, at, actor)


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
        halt(task, op, f"{actor} stopped the task", at, actor)
