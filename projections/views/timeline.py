"""Each event in a line of plain words."""

from collections.abc import Sequence

from deadreckon.projections.decide import circles, waits
from deadreckon.projections.state import batches, losses, memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.rewinding import stands_in_part
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import path_fates, traffic
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.schedules import Occasion
from deadreckon.schemas.values import Payload, shorten
from deadreckon.schemas.wording import counted, noted


def brief(payload: Payload, limit: int = 120) -> str:
    """On one line. It is cut by words, since a run of spaces must not hide what follows it."""
    return shorten(" ".join(payload.text.split(maxsplit=limit)[:limit]), limit)


def describe(task: Task, event: Event) -> str:
    """`task` is the state at or after this event."""
    return " ".join(_sentence(task, event).splitlines())


def _sentence(task: Task, event: Event) -> str:
    body, actor = event.body, event.envelope.actor
    if body is None:
        return "from a later release"
    is_of_operation = isinstance(body, ev.OperationEvent | ev.RequestIntended | ev.FilesCommitted | ev.ReplyReplayed)
    if is_of_operation and (op := task.ledger.operations.get(getattr(body, "op", ""))) is not None:
        said = traffic.CUT_OFF if is_cut_off(task, body) else _traffic(body, op) or _operation(body, op.args, actor)
        return f"{op.id} {op.title}  {said}"
    said = _schedule(body, actor) or _request(body, event) or _program(body)
    return said or _model(body) or _life(body) or _files(body, event)


def is_cut_off(task: Task, body: ev.Body | None) -> bool:
    """Whether the event only says that a command was cut off with nothing to settle."""
    if not isinstance(body, ev.OperationUnknown | ev.OperationFailed) or body.op not in task.ledger.operations:
        return False
    return traffic.is_cut_off(task, task.ledger.operations[body.op])


def _traffic(body: ev.Body, op: Operation) -> str:
    match body:
        case ev.RequestIntended():
            return f"from {body.parent}: {shorten(traffic.contents(body.write), 300)}"
        case ev.AttemptStarted() if body.under is not None and op.write is not None:
            again = f", attempt {body.attempt}" if body.attempt > 1 else ""
            return f"sent by {body.under}{again}: {shorten(traffic.contents(op.write), 300)}"
        case ev.CommandReached() if not body.address.name:
            return "runs unwatched, so its connections are not recorded"
        case ev.CommandReached():
            return f"{'reads from' if body.how == 'read' else 'connects to'} {body.address.name}"
        case ev.ReplyMissed() if op.write is None and not traffic.is_accounted(op):
            return "its caller stopped waiting, and did not get the result"
        case ev.OperationFailed() | ev.OperationCancelled() if stands_in_part(op) and op.reason == body.reason:
            return f"{batches.account(op)}. The rest did not: {brief(Payload(body.reason), 200)}"
        case ev.ReplyMissed():
            return "its command did not get the reply" if op.write else "was ended, and may not have shown its replies"
        case ev.HoldMet():
            return f"is unknown, and holds {body.by}"
        case ev.FilesCommitted():
            return "the workspace was committed before it wrote outside"
        case ev.ReplyReplayed():
            return f"{body.by} came to it again{', with another body' * body.differs}, and was answered from the ledger"
    return ""


def _first(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + (", …" if paths[5:] else "")


def _request(body: ev.Body, event: Event) -> str:
    actor = event.envelope.actor
    match body:
        case ev.TaskSubmitted(origin=ev.Origin() as origin):
            return f"{actor} forked {origin.task} at event {origin.at}: {brief(body.prompt)}"
        case ev.TaskSubmitted(lineage=ev.Lineage() as lineage):
            return f"by {lineage.op} of {lineage.parent}: {brief(body.prompt)}"
        case ev.MessageSent(topic=str(topic)):
            return f"{actor}, on the topic {topic}: {brief(body.text)}"
        case ev.TaskResumed(with_parent=True) | ev.StopRequested(with_parent=int()):
            return "with its parent"
        case ev.TaskSubmitted(prompt=text) | ev.MessageSent(text=text):
            return f"{actor}: {brief(text)}"
        case ev.ChangeAccepted():
            return noted(f"by {actor}", body.note)
        case ev.TaskRewound():
            return noted(f"{actor} took memory and files back to event {body.to}", body.note)
        case ev.TaskResumed():
            return f"by {actor}" + (f", who chose to {body.files} the files" if body.files else "")
        case ev.StopRequested():
            what = body.job or ("everything" if body.scope == "all" else "the exchange")
            return noted(f"{actor} stopped {what}", body.note)
        case ev.SnapshotPinned():
            return f"{actor} {'pinned' if body.pinned else 'unpinned'} the snapshot of event {body.at}"
        case ev.TaskErased():
            return (
                f"{actor} {'pruned' if body.pruned else 'erased'} {counted(event.envelope.n - 1, 'event')}: {body.note}"
            )
        case ev.RevokeRequested():
            return noted(f"{actor} asked to withdraw the access of {body.tool}, as {body.op}", body.note)
        case ev.UndoRequested():
            return noted(f"{actor} asked to undo {body.undoes}, as {body.op}", body.note)
        case ev.ChainRepaired() | ev.HoldReleased():
            return f"{actor}: {body.note}"
    return ""


def _occasion(occasion: Occasion) -> str:
    missed = f", after {counted(occasion.missed, 'missed time')}" if occasion.missed else ""
    return f"the schedule {occasion.schedule} for {occasion.due:%Y-%m-%d %H:%M:%S} UTC{missed}"


def _schedule(body: ev.Body, actor: str) -> str:
    match body:
        case ev.TaskSubmitted(occasion=Occasion() as occasion):
            return f"{actor}, by {_occasion(occasion)}: {brief(body.prompt)}"
        case ev.ScheduleAdded():
            return f"{actor} added {body.name}, at {body.plan.cron} in {body.plan.zone}"
        case ev.ScheduleRemoved():
            return f"{actor} removed {body.name}"
        case ev.ScheduleFired():
            return f"{_occasion(body.occasion)} starts {body.run}"
        case ev.ScheduleSkipped():
            return f"{_occasion(body.occasion)} starts no run: {body.reason}"
        case ev.RunSubmitted():
            return f"{body.run} did not start: another task had its id" if body.id_was_taken else body.run
        case ev.SchedulesRestored():
            return "this log is a copy, so earlier times get no run"
    return ""


def _program(body: ev.Body) -> str:
    match body:
        case ev.CallIntended():
            return f"{body.op} {body.tool}, named {brief(Payload(body.name))}"
        case ev.StepRecorded():
            return f"{body.kind} {brief(Payload(body.name), 60)}: {brief(body.value, 60)}"
        case ev.StepStarted():
            return brief(Payload(body.name))
        case ev.StepFailed():
            return f"{brief(Payload(body.name), 60)}: {brief(Payload(body.reason))}"
        case ev.WaitStarted():
            return waits.describe(body) + (f" until {body.until:%Y-%m-%d %H:%M:%S} UTC" if body.until else "")
        case ev.WaitEnded():
            return brief(Payload(body.name), 60) + (" timed out" if body.timed_out else "")
        case ev.ChildChanged():
            return noted(f"{body.child} is {body.status}", brief(body.answer or Payload(body.reason)))
        case ev.PathClosed():
            return "the block ended, and " + ("left the task open" if body.left_open else "a call is still to be made")
        case ev.ProgramFinished():
            return brief(body.answer)
    return ""


def _model(body: ev.Body) -> str:
    match body:
        case ev.ModelReplied():
            calls = ", ".join(f"{intent.op} {intent.tool}" for intent in body.intents)
            return f"turn {body.turn}{' was cut off' if body.cut_short else ''}: {calls or brief(body.text)}"
        case ev.ReplyDiscarded():
            return f"turn {body.turn}: {body.reason}"
        case ev.ModelUnavailable():
            return f"{body.reason}; next try at {body.until:%H:%M:%S} UTC"
        case ev.ModelCircled():
            return circles.describe(body)
        case ev.MemoryCompacted():
            return f"earlier turns were summarized ({body.cause})"
        case ev.ExchangeClosed():
            return body.status
        case ev.HistoryInherited() if body.operations:
            return counted(len(body.operations), "operation")
        case ev.HistoryInherited():
            return f"{counted(len(body.memory), 'entry', 'entries')} of memory"
        case ev.ToolsLoaded():
            return ", ".join(body.contracts)
        case ev.JobStarted():
            return f"{body.job}: {brief(Payload(body.command))}"
        case ev.JobEnded():
            return f"{body.job} {memory.job_ending(body)}"
    return ""


def _life(body: ev.Body) -> str:
    match body:
        case ev.TaskForked():
            return noted(f"with its parent's ledger as of event {body.parent_n}", body.note)
        case ev.ClockStepped():
            return "the time of day was changed"
        case ev.LooseningWithheld():
            return f"{body.of}: {'; '.join(body.details[:5]) or 'no longer looser'}"
        case ev.TaskFailed() | ev.TaskStalled() | ev.PathLeft() | ev.CheckpointFailed() | ev.WorkspaceQuestioned():
            return body.reason
        case ev.TaskHeld() if body.reached is not None:
            return losses.reason(body)
        case ev.TaskHeld():
            return f"restored from a backup of {body.since:%Y-%m-%d %H:%M:%S} UTC"
        case ev.LeaseAcquired():
            return f"lease {body.epoch}, worker {body.worker}"
        case ev.LeaseReleased() | ev.LeaseRegained():
            return f"lease {body.epoch}"
        case ev.LeaseExpired():
            return f"lease {body.epoch}: {body.reason}"
        case ev.WorkerEnded():
            return f"worker {body.worker} and what it started are dead"
        case ev.PhasesRecorded():
            return ", ".join(f"{each.phase} {each.failure or 'ok'}" for each in body.phases)
        case ev.RecoveryFinished():
            return f"in {body.seconds:.2f} s"
    return ""


def _files(body: ev.Body, event: Event) -> str:
    match body:
        case ev.ConversationKept():
            return f"{body.op}: {body.moment}" + (f", which means to repeat {body.repeat_of}" if body.repeat_of else "")
        case ev.ShadowCompared():
            verdict = f"failed: {body.error}" if body.error else f"lacks {body.lost_by_snapshot}"
            lost = f"{counted(body.lost_by_git, 'file')}: {', '.join(body.lost_by_git_paths[:5])}"
            return f"the snapshot {verdict}; Git lost {lost}"
        case ev.CleanupStarted():
            return f"{len(body.expired)} snapshots expire, and {len(body.packs) + len(body.blobs)} objects are to go"
        case ev.CleanupFinished():
            return "; ".join((f"freed {body.freed_bytes} bytes", *body.damage))
        case ev.WorkspaceSaved():
            at = f"{event.envelope.task} --at {event.envelope.n}"
            return f"the replaced files are saved: deadreckon restore {at} --to DIR"
        case ev.WorkspacePending():
            return f"the {body.work} of {body.path} is under way; the model is asked meanwhile, and writes wait"
        case ev.WorkspaceRecovered():
            entries = counted(body.snapshot.entries, "entry", "entries")
            missing = f"; not brought back: {_first(body.left_out)}" if body.left_out else ""
            done = f"{body.action.replace('_', ' ')} {body.path} ({entries})"
            return noted(done, _first([path_fates.told(body, line) for line in body.changed])) + missing
    return ""


def _found(body: ev.LookupFinished) -> str:
    if body.error:
        return f"cannot tell: {body.error}"
    found = f"found the items {batches.spelt(body.items)}" if body.items else f"found {body.found}"
    return f"{found} for sure: {body.doubt}" if body.doubt else found


def _operation(body: ev.Body, args: Payload, actor: str) -> str:
    match body:
        case ev.AttemptStarted():
            items = f", with the items {batches.spelt(body.items)}" if body.items else ""
            return brief(args) if body.attempt == 1 else f"attempt {body.attempt}{items}"
        case ev.ResultDelivered():
            return "its caller has been told that it happened"
        case ev.OperationConfirmed():
            return f"{body.evidence}: {brief(body.receipt)}" if body.evidence else brief(body.receipt)
        case ev.AttemptRefused() | ev.OperationFailed() | ev.OperationUnknown() | ev.OperationCancelled():
            return brief(Payload(body.reason), 200)
        case ev.ApprovalRequested():
            return body.reason
        case ev.StepOrdered():
            return f"{body.step}: {body.reason}"
        case ev.LookupFinished():
            return _found(body)
        case ev.EvidenceRecorded():
            return f"{body.kind} of attempt {body.attempt}: {brief(body.content)}"
        case ev.OperationResolved():
            items = f" (items {batches.spelt(body.items)})" if body.items else ""
            return f"{body.verdict}{items}{', retry' if body.retry else ''}, says {actor}: {body.note}"
        case ev.UndoneByHand():
            return f"says {actor}: {body.note}"
        case ev.ApprovalGranted() | ev.ApprovalDenied():
            return noted(f"by {actor}", body.note)
    return "stays unknown, and the task goes on"
