"""Which snapshots a task keeps."""

from deadreckon.projections.state.task import Task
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
