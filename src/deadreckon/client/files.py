"""A task's files: restores a snapshot to a folder or a tar file, and compares two."""

import difflib
import gzip
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, cast

import anyio
from msgspec import UNSET, Struct, UnsetType

from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import absolute
from deadreckon.errors import NotFound, Refused
from deadreckon.projections.state.task import Task
from deadreckon.schemas.values import Snapshot
from deadreckon.schemas.wording import counted, escaped_line
from deadreckon.snapshots import archive, detaching, git_state, tree
from deadreckon.snapshots import restore as restoring
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.tree import Difference, Entry, Manifest, shown
from deadreckon.storage.files import new_file
from deadreckon.storage.jsonable import as_text
from deadreckon.storage.repository import Repository

_TEXT_BYTES = 1024 * 1024
_NO_NEWLINE = "\n\\ No newline at end of file\n"
_PROGRESS_SECONDS = 0.2


class Restored(Struct, frozen=True):
    id: str
    to: str
    snapshot: Snapshot
    dropped: list[str]
    """What the snapshot holds and could not be written here."""
    notes: list[str]
    """All that differs from the original, in words."""


class FileChange(Struct, frozen=True):
    path: str
    change: str
    """added, changed or removed."""
    kind: str | None
    aspects: list[str]
    patch: str | UnsetType | None = UNSET
    """If it was asked for. None for what is no text, or too long."""


def snapshot_at(task: Task, at: int | None) -> Snapshot:
    if at is not None and at > task.chain.n:
        raise NotFound(f"{task.id} has {counted(task.chain.n, 'event')}, so there is no event {at}")
    if (position := task.files.snapshot_position(task.chain.n + 1 if at is None else at)) is None:
        first = f" until event {next(iter(task.files.snapshots))}" if task.files.snapshots else ""
        raise NotFound(f"{task.id} has no snapshot{first}")
    if task.files.snapshots[position].expired:
        later = next(n for n, kept in task.files.snapshots.items() if n > position and not kept.expired)
        raise NotFound(f"{task.id}: the snapshot of event {position} has expired. The next that is kept is at {later}.")
    return task.files.snapshots[position].snapshot


def _is_archive(target: Path) -> bool:
    return target.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def _write_archive(repository: Repository, manifest: Manifest, target: Path, progress: Progress) -> None:
    with new_file(target, "another archive") as file, ExitStack() as stack:
        zipped = target.suffix.lower() != ".tar"
        output = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 6, file))) if zipped else file
        archive.write_tar(repository, manifest, output, progress)


def _write(snapshot: Snapshot, target: Path, progress: Progress, repository: Repository) -> list[str]:
    if snapshot.git_only and snapshot.git is not None:
        if _is_archive(target):
            raise Refused("snapshots were disabled at that point, and Git can rebuild only into a folder")
        target.mkdir(parents=True, exist_ok=True)
        return [*git_state.reconstruct(repository, snapshot.git, target), "whatever Git ignores"]
    repository.refresh_index()
    manifest = tree.load_manifest(repository, snapshot.id)
    if _is_archive(target):
        _write_archive(repository, manifest, target, progress)
        return []
    return restoring.restore(repository, target, manifest, None, StatCache(), Exclusions(), progress)


async def restore(
    client: ControlClient,
    task_id: str,
    to: str,
    at: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Restored:
    """`on_progress` gets the bytes that are written, and those in all."""
    task, target, progress = await client.task(task_id), absolute(to), Progress()
    snapshot = snapshot_at(task, at)
    if target.exists() and (_is_archive(target) or not target.is_dir() or os.listdir(target)):
        raise Refused(
            f"{target} is not empty, and a restore destroys nothing. Name a new file, or a new or empty folder."
        )

    async def report() -> None:
        while True:
            await anyio.sleep(_PROGRESS_SECONDS)
            on_progress(progress.done_bytes, progress.total_bytes)

    async with background_tasks() as group:
        group.start_soon(report)
        dropped = await client.context.with_repository(task_id, "read", partial(_write, snapshot, target, progress))
    excluded = [f"{snapshot.excluded} excluded paths"] if snapshot.excluded else []
    notes = [f"not restored: {line}" for line in (*snapshot.skipped, *tree.sample(dropped), *excluded)]
    notes += [f"was changing while it was read: {line}" for line in snapshot.unstable]
    original, detached = snapshot.copied_from or task.files.path, []
    if original not in (None, str(target)):
        notes.append(f"These files were made at {original}. Any that still hold that path work only there.")
    if original is not None and not _is_archive(target):
        trusted = task.setup.sandbox is None and task.setup.pool is None
        detach = partial(detaching.detach, target, Path(original), trusted=trusted)
        detached = await client.context.machine.in_thread(detach)
    paths = tree.sample([tree.shown(os.fsencode(path)) for path in detached])
    notes += [f"changed so that it does not lead back there: {path}" for path in paths]
    return Restored(task_id, shown(target), snapshot, dropped, notes)


def differences(repository: Repository, before: str | None, after: str) -> list[Difference]:
    """Between two snapshots, by path. A file that was only touched does not count."""
    repository.refresh_index()
    old, new = (tree.load_manifest(repository, snapshot).root if snapshot else None for snapshot in (before, after))
    changed = (each for each in tree.differences(repository, old, new) if not tree.only_touched(each))
    return sorted(changed, key=lambda each: each.path)


def _lines(repository: Repository, entry: Entry | None) -> list[str] | None:
    """With their endings, which may be all that differs. None if it is no text, or too long to compare."""
    if entry is None or entry.kind == "folder":
        return []
    if entry.size > _TEXT_BYTES:
        return None
    data = entry.content[0] + b"\n" if entry.kind == "link" else b"".join(archive.contents(repository, entry))
    return None if b"\0" in data else re.findall(r"[^\n]*\n|[^\n]+", as_text(data))


def _aspects(old: Entry, new: Entry) -> list[str]:
    fields = {"kind": "kind", "content": "content", "holes": "content", "mode": "mode", "xattrs": "attributes"}
    differing = {label for name, label in fields.items() if getattr(old, name) != getattr(new, name)}
    differing -= {"content"} if old.kind == new.kind == "folder" else set()
    return sorted(differing) or ["links" if old.inode != new.inode else "time"]


def _patch(repository: Repository, difference: Difference, name: str) -> str | None:
    _, old, new = difference
    before, after = _lines(repository, old), _lines(repository, new)
    if before is None or after is None:
        return None
    lines = difflib.unified_diff(before, after, name, name)
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines).removesuffix("\n")


def _describe(repository: Repository, difference: Difference, with_patch: bool) -> FileChange:
    path, old, new = difference
    entry, name = new or old, as_text(path or b".")
    patch = _patch(repository, difference, escaped_line(name)) if with_patch else UNSET
    aspects = _aspects(old, new) if old and new else []
    return FileChange(name, difference.kind, entry.kind if entry else None, aspects, patch)


async def diff(
    client: ControlClient, task: Task, start: int | None, end: int | None, with_patch: bool, window: slice = slice(None)
) -> tuple[list[FileChange], int]:
    """The paths in this window of those that differ, and how many differ in all."""
    first = next((n for n, kept in task.files.snapshots.items() if not kept.expired and not kept.saved), None)
    snapshots = snapshot_at(task, start or first), snapshot_at(task, end)
    if any(snapshot.git_only for snapshot in snapshots):
        raise Refused(f"{task.id} had snapshots disabled at that point. Restore both points, and compare the folders.")

    def compare(repository: Repository) -> tuple[list[FileChange], int]:
        changed = differences(repository, snapshots[0].id, snapshots[1].id)
        return [_describe(repository, each, with_patch) for each in changed[window]], len(changed)

    return await client.context.with_repository(task.id, "read", compare)
