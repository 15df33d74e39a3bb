"""The part of the fold that follows the workspace and its snapshots."""

from deadreckon.projections.state import memory
from deadreckon.projections.state.fold.ledger import move_pointer
from deadreckon.projections.state.task import Foretold, Kept, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Snapshot

Events = (
    ev.WorkspaceSaved
    | ev.CheckpointFailed
    | ev.SnapshotPinned
    | ev.CleanupStarted
    | ev.CleanupFinished
    | ev.WorkspaceQuestioned
    | ev.WorkspacePending
    | ev.WorkspaceRecovered
)
_EXPECTED: dict[ev.PendingWork, ev.WorkspaceAction] = {"snapshot": "adopted", "copy": "adopted", "restore": "restored"}


def evolve(task: Task, body: Events, event: Event) -> None:
    files = task.files
    match body:
        case ev.WorkspaceSaved():
            files.snapshots[task.chain.n] = Kept(body.snapshot, event.at, saved=True, pinned=True)
        case ev.CheckpointFailed() if body.blocking:
            task.leases.stall = ev.TaskStalled("store", body.reason)
        case ev.SnapshotPinned():
            files.snapshots[body.at].pinned = body.pinned
        case ev.CleanupStarted():
            files.generation += 1
            files.retired.update(body.packs)
            for n in files.snapshots.keys() & body.expired:
                files.snapshots[n].expired = True
        case ev.CleanupFinished():
            files.retired.difference_update(body.removed)
            files.pack_bytes = body.stored_bytes
        case ev.WorkspaceQuestioned():
            files.question = body
        case ev.WorkspacePending():
            _foretell(task, body)
        case ev.WorkspaceRecovered():
            _take_over(task, body, event.at)


def _foretell(task: Task, body: ev.WorkspacePending) -> None:
    """It changes nothing else, since the next lease may find the folder in any state."""
    files, action = task.files, _EXPECTED[body.work]
    expected = ev.WorkspaceRecovered(action, body.path, Snapshot("", 0, 0), (), body.left_out, None, body.sandboxed)
    news, told = memory.workspace_news(task, expected), files.foretold.sentences if files.foretold else ()
    files.foretold = Foretold(files.path and body.path, (*told, *news))
    if news:
        task.note_of_recovery("\n".join(news))
    if task.leases.current is not None:
        task.leases.current.pending = body


def _take_over(task: Task, body: ev.WorkspaceRecovered, at: float) -> None:
    files = task.files
    if news := memory.workspace_news(task, body):
        task.note_of_recovery("\n".join(news))
    if task.leases.current is not None:
        task.leases.current.pending = None
    files.foretold = files.foretold and Foretold(body.path)
    files.path, files.workspace_epoch, files.choice = body.path, task.leases.epoch, None
    files.going_back = files.may_be_ahead = False
    task.program.steps_under_way.clear()
    for op in files.uncommitted:
        op.changes_kept = body.action == "kept" and not op.external
    files.uncommitted.clear()
    move_pointer(task, body.snapshot, at)
