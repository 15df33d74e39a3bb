"""The part of the fold that follows the workspace and its snapshots."""

from deadreckon.projections.state import memory
from deadreckon.projections.state.fold.ledger import move_pointer
from deadreckon.projections.state.task import Kept, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

Events = (
    ev.WorkspaceSaved
    | ev.CheckpointFailed
    | ev.SnapshotPinned
    | ev.CleanupStarted
    | ev.CleanupFinished
    | ev.WorkspaceQuestioned
    | ev.WorkspaceRecovered
)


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
        case ev.WorkspaceRecovered():
            if note := memory.workspace_note(task, body):
                task.note(note)
            files.path, files.workspace_epoch, files.choice = body.path, task.leases.epoch, None
            files.going_back = files.may_be_ahead = False
            task.program.steps_under_way.clear()
            for op in files.uncommitted:
                op.changes_kept = body.action == "kept" and not op.external
            files.uncommitted.clear()
            move_pointer(task, body.snapshot, event.at)
