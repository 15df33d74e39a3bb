"""Which events may come next. The same check guards an append and a replay."""

from deadreckon.projections.state import forking, operation, rewinding
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev


def _fenced(epoch: int) -> str:
    return f"FENCED: lease {epoch} is not the current one"


def objection(task: Task, body: ev.Body) -> str | None:
    """Why this event cannot come next, or None if it can. `evolve` accepts whatever passes."""
    if task.life.erasure is not None or isinstance(body, ev.TaskErased):
        return "nothing follows an erasure" if task.life.erasure else None
    if isinstance(body, ev.TaskSubmitted) == bool(task.prompt_hash) and not isinstance(body, ev.ChainRepaired):
        return "a task is submitted once, by its first event"
    if (snapshot := getattr(body, "snapshot", None)) is not None and snapshot.generation != task.files.generation:
        return "its snapshot was begun before a clean-up, and may rely on what that removes"
    match body:  # the frequent ones first
        case ev.AttemptStarted() if not task.holds(body.epoch):
            return _fenced(body.epoch)
        case ev.AttemptStarted() if body.op in task.ledger.lost:
            return f"the arguments of {body.op} are lost"
        case ev.AttemptStarted() if body.under is not None and body.under not in task.ledger.operations:
            return f"there is no {body.under}"
        case ev.OperationEvent():
            op = task.ledger.operations.get(body.op)
            return operation.objection(op, body) if op else f"there is no {body.op}"
        case ev.ModelReplied() if body.seen < task.memory.rewound_n:
            return "it answers a request from before a rewind"
        case ev.ModelReplied():
            has_known_call = any(intent.op in task.ledger.operations for intent in body.intents)
            return f"turn {body.turn} is already answered" if body.turn <= task.memory.turns or has_known_call else None
        case ev.CallIntended() | ev.StepRecorded():
            return _about_name(task, body)
    return _about_lease(task, body) or _about_waits(task, body) or _about_rest(task, body)


def _about_name(task: Task, body: ev.CallIntended | ev.StepRecorded) -> str | None:
    if not task.setup.own_loop:
        return "the task has no loop of its own"
    if body.name in task.program.calls or body.name in task.program.steps:
        return f"the name {body.name!r} is taken"
    if isinstance(body, ev.CallIntended) and body.op in task.ledger.operations:
        return f"there is a {body.op} already"
    return None


def _about_waits(task: Task, body: ev.Body) -> str | None:
    program = task.program
    match body:
        case ev.WaitStarted() | ev.WaitEnded() if body.name in program.calls or body.name in program.steps:
            return f"the name {body.name!r} is taken"
        case ev.WaitStarted() | ev.ChildChanged() if body.child is not None and body.child not in task.family.children:
            return f"there is no child {body.child}"
        case ev.WaitStarted() if not task.setup.own_loop:
            return "the task has no loop of its own"
        case ev.WaitEnded() if body.name not in program.waits:
            return f"nothing waits under the name {body.name!r}"
        case ev.WaitEnded(timed_out=False) if program.waits[body.name].terms.topic not in (None, *task.mail):
            return f"there is no message for {body.name!r}"
    return None


def _about_lease(task: Task, body: ev.Body) -> str | None:
    match body:
        case ev.RecoveryFinished() | ev.LeaseReleased() | ev.LeaseExpired() if not task.holds(body.epoch):
            return _fenced(body.epoch)
        case ev.WorkspacePending() if not task.holds(body.epoch):
            return _fenced(body.epoch)
        case ev.LeaseRegained() if not task.may_regain(body.epoch):
            return _fenced(body.epoch)
        case ev.LeaseAcquired() if task.leases.current is not None or body.epoch <= task.leases.epoch:
            return f"lease {body.epoch} cannot follow lease {task.leases.epoch}"
        case ev.LeaseAcquired() if task.chain.hold is not None:
            return "the task is held"
    return None


def _about_rest(task: Task, body: ev.Body) -> str | None:
    match body:
        case ev.ProgramFinished() if not task.setup.own_loop:
            return "the task has no loop of its own"
        case ev.HistoryInherited() | ev.TaskForked():
            return forking.objection(task, body)
        case ev.TaskRewound():
            is_held = task.leases.current or task.ledger.in_flight
            return "a worker has it" if is_held else rewinding.objection(task, body.to)
        case ev.SnapshotPinned() if body.at not in task.files.snapshots:
            return f"event {body.at} has no snapshot"
        case ev.UndoRequested() if body.op in task.ledger.operations or body.undoes not in task.ledger.operations:
            return f"{body.op} cannot undo {body.undoes}"
        case ev.RequestIntended() if body.parent not in task.ledger.operations:
            return f"there is no {body.parent}"
        case ev.ReplyReplayed() | ev.ConversationKept() if body.op not in task.ledger.operations:
            return f"there is no {body.op}"
        case ev.RevokeRequested() | ev.RequestIntended() if body.op in task.ledger.operations:
            return f"there is a {body.op} already"
        case ev.JobEnded() | ev.StopRequested() if body.job is not None and body.job not in task.ledger.jobs:
            return f"there is no {body.job}"
    return None
