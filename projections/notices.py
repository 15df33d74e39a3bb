"""Which events are also published as notices, for alerts."""

from deadreckon.projections import story
from deadreckon.projections.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.signals import Notice

_KINDS: dict[type[ev.Body], str] = {
    ev.ApprovalRequested: "approval",
    ev.ApprovalGranted: "approved",
    ev.ApprovalDenied: "denied",
    ev.OperationUnknown: "unknown",
    ev.OperationResolved: "resolved",
    ev.UndoRequested: "undo",
    ev.UndoneByHand: "undo",
    ev.WorkspaceQuestioned: "decision",
    ev.TaskHeld: "decision",
    ev.RevokeRequested: "revoke",
    ev.TaskErased: "erased",
    ev.TaskRewound: "rewound",
    ev.TaskForked: "forked",
    ev.StopRequested: "stopped",
    ev.TaskFailed: "failed",
    ev.TaskStalled: "stalled",
    ev.CheckpointFailed: "checkpoint",
    ev.ExchangeClosed: "finished",
}


def _kind(task: Task, body: ev.Body) -> str | None:
    match body:
        case ev.StepOrdered(step="ask") | ev.ModelCircled(ask=True):
            return "decision"
        case ev.CleanupFinished() if body.damage:
            return "damage"
        case ev.LookupFinished() if body.found > 1:
            return "duplicate"
        case ev.EvidenceRecorded(kind="receipt") | ev.OperationConfirmed() if body.op in task.operations:
            return "duplicate" if task.operations[body.op].duplicates else None
    return _KINDS.get(type(body))


def notice_for(task: Task, event: Event) -> Notice | None:
    if event.body is None or (kind := _kind(task, event.body)) is None:
        return None
    op = getattr(event.body, "op", None)
    return Notice(1, kind, task.id, event.envelope.n, event.envelope.actor, story.describe(task, event), op)
