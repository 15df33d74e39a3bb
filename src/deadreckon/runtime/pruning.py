"""One round of pruning, for the command and for the janitor's rule."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from deadreckon.errors import Refused
from deadreckon.projections.decide import status
from deadreckon.projections.views.listing import TaskBrief
from deadreckon.schemas import limits
from deadreckon.schemas.work import Prune, PrunedTree
from deadreckon.storage import disk_names, files


class Export(NamedTuple):
    folder: Path
    write: Callable[[str, Path], Awaitable[object]]


def candidates(entries: Iterable[TaskBrief], before: float) -> list[TaskBrief]:
    """Oldest first. A child goes with its parent, or by itself if that is gone. Control has the last word."""
    whole = {each.id: each for each in entries if not each.erased}
    old = (each for each in whole.values() if each.updated < before and each.status in status.FINISHED)
    return sorted((each for each in old if each.parent not in whole), key=lambda each: (each.updated, each.id))


async def prune(
    entries: Iterable[TaskBrief],
    request: Prune,
    ask: Callable[[Prune], Awaitable[list[PrunedTree]]],
    export: Export | None,
) -> AsyncIterator[PrunedTree]:
    """`request` names no task yet. Control is asked even if there is none, to finish a round that was cut off."""
    old = {each.id: each for each in candidates(entries, request.before)}
    names = list(old)
    for start in range(0, len(names) or 1, limits.PRUNED_AT_ONCE):
        part = dict.fromkeys(names[start : start + limits.PRUNED_AT_ONCE])
        if export is not None and not request.dry_run:
            for each in await ask(replace(request, tasks=tuple(part), dry_run=True)):
                if (why := each.kept or await _why_not_exported(export, old[each.id])) is not None:
                    del part[each.id]
                    yield PrunedTree(each.id, kept=why)
        for each in await ask(replace(request, tasks=tuple(part))):
            yield each


async def _why_not_exported(export: Export, task: TaskBrief) -> str | None:
    """The name says how far the log had come, so a bundle from a round that was cut off counts only if it is whole."""
    path = export.folder / f"{disk_names.name_of(task.id)}.{task.updated:.0f}.{task.messages}.audit"
    files.make_folder(export.folder)
    try:
        if not path.exists():
            await export.write(task.id, path)
    except Refused as error:
        return str(error)
    return None
