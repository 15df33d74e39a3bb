"""Which events are also published as notices, for alerts."""

from collections.abc import Iterator

from deadreckon.projections.decide import programs, status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox, timeline
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.signals import Notice
from deadreckon.schemas.subjects import SCHEDULES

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
    ev.PathLeft: "decision",
    ev.ScheduleSkipped: "schedule",
}
# Not a submission or a resume, whose sender is about to bring a worker.
_MAY_LEAVE_UNATTENDED = (
    *(ev.LeaseExpired, ev.LeaseReleased, ev.MessageSent, ev.HoldReleased, ev.ChainRepaired, ev.ChangeAccepted),
    *(ev.ApprovalGranted, ev.ApprovalDenied, ev.OperationResolved, ev.UndoRequested, ev.RevokeRequested),
)


def _kind(task: Task, body: ev.Body) -> str | None:
    match body:
        case ev.OperationUnknown() if timeline.is_cut_off(task, body):
            return None
        case ev.StepOrdered(step="ask") | ev.ModelCircled(ask=True):
            return "decision"
        case ev.LeaseExpired() if programs.why_parked(task):
            return "decision"
        case ev.LooseningWithheld() if body.digest is not None:
            return "decision"
        case ev.ScheduleSkipped() if task.schedules and (each := task.schedules.by_name.get(body.occasion.schedule)):
            return "schedule" if each.skips_in_a_row.bit_count() == 1 else None  # ever more rarely
        case ev.RunSubmitted(id_was_taken=True):
            return "schedule"
        case ev.TaskHeld() if task.id == SCHEDULES:
            return "schedule"
        case ev.CleanupFinished() if body.damage:
            return "damage"
        case ev.LookupFinished() if body.found > 1:
            return "duplicate"
        case ev.EvidenceRecorded(kind="receipt") | ev.OperationConfirmed() if body.op in task.ledger.operations:
            return "duplicate" if task.ledger.operations[body.op].duplicates else None
    return _KINDS.get(type(body))


def notices_for(task: Task, event: Event) -> Iterator[Notice]:
    def notice(kind: str, text: str) -> Notice:
        return Notice(1, kind, task.id, event.envelope.n, event.envelope.actor, text, getattr(event.body, "op", None))

    if event.body is not None and (kind := _kind(task, event.body)) is not None:
        yield notice(kind, timeline.describe(task, event))
    if isinstance(event.body, _MAY_LEAVE_UNATTENDED) and task.id != SCHEDULES and status.is_unattended(task, event.at):
        yield notice("unattended", "; ".join([status.standing(task, event.at).reason, *inbox.commands_to_go_on(task)]))
