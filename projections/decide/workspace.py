"""What recovery does with the folder that it finds."""

from typing import Literal

from msgspec import Struct

from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.events import WorkspaceAction
from deadreckon.schemas.values import Mode, Snapshot
from deadreckon.schemas.work import Change, FileState, Found

_SECOND_NS = 10**9

Author = Literal["own", "other", "unclear"]


class Touch(Struct, frozen=True):
    """What an attempt found at a path that it went on to change, and what it left there."""

    found: FileState | None
    shared: bool = False
    """Somebody else changed it too, before the attempt did or between two of its changes."""
    over: bool = False
    left: FileState | None = None


class Footprint(Struct, frozen=True):
    """What a cut-off attempt or step is known to have changed, and when it ran by the file system's clock."""

    started_ns: int
    ended_ns: int
    touches: dict[bytes, Touch]
    complete: bool = False
    """Else it may have changed more, through native code or another process."""
    has_children: bool = False
    """They may have outlived it."""
    scratch_name: bytes | None = None
    """A file name that only our tools use."""

    def author(self, change: Change, rebooted: bool) -> Author:
        """Time can show that a change is not the attempt's. It never shows alone that it is."""
        if change.path.rpartition(b"/")[2] == self.scratch_name:
            return "own"
        touch = self.touches.get(change.path)
        if touch is not None and (touch.found != change.now or (touch.over and touch.left != touch.found)):
            began_as_committed = not touch.shared and (touch.found and touch.found.modified_ns) == change.committed_ns
            is_as_left = change.now == touch.left if touch.over else change.at_ns <= self.ended_ns
            if began_as_committed and is_as_left:
                return "own"
            if not (touch.over and touch.left == touch.found):
                return "unclear"
        rounding_ns = 2 * _SECOND_NS if change.at_ns % _SECOND_NS == 0 else 0
        if change.at_ns + rounding_ns < self.started_ns:
            return "other"
        if rebooted:  # the journal may have lost its end
            return "unclear"
        return "other" if self.complete or (change.at_ns > self.ended_ns and not self.has_children) else "unclear"


class Plan(Struct, frozen=True):
    action: WorkspaceAction | Literal["seed", "ask"]
    reason: str = ""
    only: tuple[bytes, ...] | None = None
    """For a rollback: the paths that go back. None is the whole folder."""


def _authors(found: Found, footprint: Footprint | None) -> dict[bytes, Author]:
    authors: dict[bytes, Author] = {
        change.path: footprint.author(change, found.rebooted) if footprint else "unclear" for change in found.changes
    }
    # If a folder was removed or replaced, it and what was in it can go back only together.
    replaced = {change.path for change in found.changes if change.kind != "added"}
    for path, author in list(authors.items()):
        folder = path.rpartition(b"/")[0]
        if folder and folder in replaced and authors[folder] != author:
            authors[folder] = authors[path] = "unclear"
    return authors


def git_decides(committed: Snapshot, mode: Mode) -> bool:
    """A recovery can use only what the last commit holds, whatever the mode has become since."""
    return committed.git_only or (mode != "enabled" and committed.git is not None)


def _cut_off_under(task: Task, epoch: int) -> Operation | None:
    attempts = ((op, attempt) for op in task.ledger.operations.values() for attempt in op.lost_attempts)
    return next((op for op, each in attempts if each.epoch == epoch and each.contract.effect == "workspace"), None)


def _would_write_again(task: Task) -> bool:
    """Without a look at the files. A model is told what has changed before it decides anew."""
    pending = (task.authority.contracts.get(op.tool) for op in task.ledger.open.values() if op.state == "intended")
    return task.setup.own_loop or any(each is not None and each.effect == "workspace" for each in pending)


def plan(task: Task, found: Found, footprint: Footprint | None, mode: Mode, *, cut_off_step: str | None = None) -> Plan:
    owned = task.setup.workspace is None
    if task.files.snapshot is None:
        return Plan("seed" if owned else "adopted")
    if found.half_restored:
        return Plan("restored")
    if found.snapshot is None:
        return Plan("unchanged" if task.files.snapshot.entries == 0 and found.marked_epoch is not None else "restored")
    if not found.changes:
        return Plan("unchanged")
    authors = _authors(found, footprint)
    own = tuple(path for path, author in authors.items() if author == "own")
    cut_off = next((op for op in task.files.uncommitted if not op.external and op.state != "confirmed"), None)
    if task.files.choice == "keep" and cut_off is None and cut_off_step is not None and own:
        # Unlike an operation, a step runs again whatever is chosen.
        return Plan("kept") if git_decides(task.files.snapshot, mode) else Plan("rolled_back", only=own)
    if task.files.choice is not None:
        return Plan("kept" if task.files.choice == "keep" else "restored")
    if (other := _of_another_folder(task, found, found.snapshot, owned)) is not None:
        return other
    if cut_off is None and cut_off_step is None:
        return Plan("kept")
    if cut_off is None and task.program.steps_under_way.get(cut_off_step or ""):
        # It raised, so the program knows of the rest as any program does after an error.
        return Plan("rolled_back", only=own) if own and not git_decides(task.files.snapshot, mode) else Plan("kept")
    what = f"{cut_off.id} ({cut_off.tool})" if cut_off else f"the step {cut_off_step!r}"
    if git_decides(task.files.snapshot, mode):
        question = Plan("ask", f"{what} was cut off, and Git cannot roll back a folder in place")
        return Plan("rolled_back") if owned else question
    if "unclear" not in authors.values():
        return Plan("rolled_back", only=own)
    # In the worker's own folder a command's traces are taken for its own, and in a pool nobody else works there.
    if owned and (footprint is None or footprint.has_children or task.setup.pool is not None):
        return Plan("rolled_back")
    return Plan("ask", f"{what} was cut off, and not every change in the workspace is known to be its own")


def may_ask_ahead(task: Task) -> bool:
    """Whether the model may be asked during a first snapshot, a copy, or a whole restore of the last commit."""
    is_plain = not (task.files.going_back or task.files.choice in ("snapshot", "git") or task.leases.stall)
    has_tools = task.files.snapshot is None or task.authority.definitions is not None
    return is_plain and has_tools and task.life.stage == "working" and not task.setup.own_loop


def _of_another_folder(task: Task, found: Found, snapshot: Snapshot, owned: bool) -> Plan | None:
    """If these may not be the files that the last commit left, with changes since."""
    if found.marked_epoch is None:
        if owned or any(snapshot.id == earlier.snapshot.id for earlier in task.files.snapshots.values()):
            return Plan("restored")
        return Plan("ask", "the workspace is not the folder that the task last worked in, and its files differ")
    if found.marked_epoch < task.files.snapshot_epoch:
        return Plan("restored")
    # A later lease went on elsewhere, and did not see these changes.
    if found.marked_epoch < task.files.workspace_epoch:
        if owned:
            return Plan("restored")
        if (op := _cut_off_under(task, found.marked_epoch)) is not None:
            return Plan("ask", f"{op.id} ({op.tool}) was cut off in this folder, and the task went on in another")
    if found.rebooted and any(change.at_ns < task.files.snapshot_at * 1e9 for change in found.changes):
        return Plan("ask", "the host restarted, and files differ that were last written before the last commit")
    if task.files.may_be_ahead and _would_write_again(task):
        return Plan("ask", "the log has lost events, and these changes may be of work that is about to be done again")
    return None
