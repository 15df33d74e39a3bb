"""What recovery does with the folder that it finds."""

from typing import Literal

from msgspec import Struct

from deadreckon.projections.ledger import Operation
from deadreckon.projections.task import Task
from deadreckon.schemas.events import WorkspaceAction
from deadreckon.schemas.values import Mode, Snapshot
from deadreckon.schemas.work import Change, Found


class Footprint(Struct, frozen=True):
    """When a cut-off attempt ran, by the file system's clock, and the paths that it named."""

    started_ns: int
    ended_ns: int
    paths: tuple[bytes, ...] | None = None

    def covers(self, change: Change) -> bool:
        # A changed folder on the way to a named path is the attempt's own mkdir.
        named = self.paths is None or any((path + b"/").startswith(change.path + b"/") for path in self.paths)
        return named and self.started_ns <= change.at_ns <= self.ended_ns


class Plan(Struct, frozen=True):
    action: WorkspaceAction | Literal["seed", "ask"]
    reason: str = ""


def git_decides(committed: Snapshot, mode: Mode) -> bool:
    """A recovery can use only what the last commit holds, whatever the mode has become since."""
    return committed.git_only or (mode != "enabled" and committed.git is not None)


def _cut_off_under(task: Task, epoch: int) -> Operation | None:
    attempts = ((op, attempt) for op in task.operations.values() for attempt in op.lost_attempts)
    return next((op for op, each in attempts if each.epoch == epoch and each.contract.effect == "workspace"), None)


def plan(task: Task, found: Found, footprint: Footprint | None, mode: Mode) -> Plan:
    owned = task.setup.workspace is None
    if task.snapshot is None:
        return Plan("seed" if owned else "adopted")
    if found.half_restored:
        return Plan("restored")
    if found.snapshot is None:
        return Plan("unchanged" if task.snapshot.entries == 0 and found.marked_epoch is not None else "restored")
    if not found.changes:
        return Plan("unchanged")
    if task.files_choice is not None:
        return Plan("kept" if task.files_choice == "keep" else "restored")
    if found.marked_epoch is None:
        if owned or any(found.snapshot.id == earlier.snapshot.id for earlier in task.snapshots.values()):
            return Plan("restored")
        return Plan("ask", "the workspace is not the folder that the task last worked in, and its files differ")
    if found.marked_epoch < task.snapshot_epoch:
        return Plan("restored")
    if found.marked_epoch < task.workspace_epoch:  # a later lease went on elsewhere, and did not see these changes
        if owned:
            return Plan("restored")
        if (op := _cut_off_under(task, found.marked_epoch)) is not None:
            return Plan("ask", f"{op.id} ({op.tool}) was cut off in this folder, and the task went on in another")
    if found.rebooted and any(change.at_ns < task.snapshot_at * 1e9 for change in found.changes):
        return Plan("ask", "the host restarted, and files differ that were last written before the last commit")
    cut_off = next((op for op in task.uncommitted if not op.external and op.state != "confirmed"), None)
    if cut_off is None:
        return Plan("kept")
    if owned:
        return Plan("rolled_back")
    if git_decides(task.snapshot, mode):
        return Plan("ask", f"{cut_off.id} ({cut_off.tool}) was cut off, and Git cannot roll back a folder in place")
    if footprint is not None and all(footprint.covers(change) for change in found.changes):
        return Plan("rolled_back")
    return Plan("ask", f"{cut_off.id} ({cut_off.tool}) was cut off, but not every change in the workspace is its own")
