"""Which snapshots a task keeps, and when the task itself may go."""

from collections.abc import Sequence

from msgspec.structs import replace

from deadreckon.projections.decide import last_checks, status
from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Retention


def expiring(task: Task, retention: Retention, now: float) -> tuple[int, ...]:
    """The positions of those that no rule keeps. The current recovery point always stays."""
    commits = [n for n, kept in task.files.snapshots.items() if not kept.saved]
    newest = set(commits[-max(1, retention.keep_last) :])
    # A task that went over to Git alone keeps its last snapshot to fall back on.
    newest.update([n for n in commits if not task.files.snapshots[n].snapshot.git_only][-1:])
    oldest_kept = now - retention.keep_days * 86_400
    return tuple(
        n
        for n, kept in task.files.snapshots.items()
        if not (kept.expired or kept.pinned or kept.snapshot.git_only or n in newest or kept.at > oldest_kept)
    )[: limits.CLEANUP_SNAPSHOTS]


def kept_ids(task: Task, without: tuple[int, ...] = (), *, commits_only: bool = False) -> list[str]:
    """The stored snapshots that have not expired, newest first."""
    dropped = set(without)
    live = (kept for n, kept in reversed(task.files.snapshots.items()) if not kept.expired and n not in dropped)
    ids = (kept.snapshot.id for kept in live if not (kept.snapshot.git_only or (commits_only and kept.saved)))
    return list(dict.fromkeys(ids))


def is_at_rest(task: Task, now: float) -> bool:
    ended = status.standing(task, now).status in status.FINISHED or task.life.stopped
    is_busy = task.leases.current is not None or task.ledger.in_flight or task.ledger.running_jobs
    has_child_to_come = any(child.news is None for child in task.family.unfinished.values())
    return ended and not (is_busy or has_child_to_come)


def _outside(task: Task) -> list[Operation]:
    return [op for op in task.ledger.operations.values() if op.external and not op.starts_child]


def unknowns(task: Task) -> list[Operation]:
    return [op for op in _outside(task) if op.state in ("unknown", "attempted")]


def tombstone(task: Task, note: str) -> ev.TaskErased:
    return ev.TaskErased(note, sum(op.has_acted for op in _outside(task)), len(unknowns(task)))


def why_stays(task: Task, before: float, now: float) -> str | None:
    """None if it may be pruned."""
    see = f"See: deadreckon show {task.id}"
    if task.life.erasure is not None:
        return None
    if task.updated_at >= before:
        return f"{task.id} has had an event since"
    if unknown := unknowns(task):
        return f"{memory.named(unknown)} may have happened. {see}"
    if twice := list(task.ledger.duplicated.values()):
        return f"{memory.named(twice)} took effect more than once, and nobody has taken note. {see}"
    if not (task.readable and is_at_rest(task, now)) or task.chain.hold or status.is_busy(task, now):
        return f"{task.id} is not at rest. {see}"
    if last_checks.next_at(task) is not None:
        return f"a last check for duplicates is owed. Make it: deadreckon resume {task.id}"
    if pinned := [n for n, kept in task.files.snapshots.items() if kept.pinned and not kept.expired]:
        return f"a snapshot is pinned. To let it go: deadreckon pin {task.id} --at {pinned[0]} --remove"
    return None


def why_tree_stays(tree: Sequence[Task], before: float, now: float) -> str | None:
    return next(filter(None, (why_stays(task, before, now) for task in tree)), None)


def pruning(task: Task, before: float, now: float) -> ev.TaskErased | None:
    if task.life.erasure is not None or why_stays(task, before, now) is not None:
        return None
    ending = status.standing(task, now).status
    return replace(tombstone(task, f"it ended as {ending}"), pruned=ev.Pruned(ending, task.prompt_hash, task.owner))
