"""What `restore` does."""

import gzip
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, cast

import anyio

from deadreckon.cli.outputs import new_file, shown
from deadreckon.cli.terminal import inform, print_json, print_text
from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import absolute
from deadreckon.errors import NotFound, Refused
from deadreckon.projections.state.task import Task
from deadreckon.schemas.values import Snapshot
from deadreckon.schemas.wording import counted
from deadreckon.snapshots import archive, detaching, git_state, tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.snapshots.tree import Manifest
from deadreckon.storage.repository import Repository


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
    return restore(repository, target, manifest, None, StatCache(), Exclusions(), progress)


async def restore_files(client: ControlClient, task_id: str, given: str, at: int | None, as_json: bool) -> None:
    task, target, progress = await client.task(task_id), absolute(given), Progress()
    snapshot = snapshot_at(task, at)
    if target.exists() and (_is_archive(target) or not target.is_dir() or os.listdir(target)):
        raise Refused(
            f"{target} is not empty, and a restore destroys nothing. Name a new file, or a new or empty folder."
        )

    async def report() -> None:
        while True:
            await anyio.sleep(2)
            inform(f"restoring{progress}")

    async with background_tasks() as group:
        group.start_soon(report)
        dropped = await client.context.with_repository(task_id, "read", partial(_write, snapshot, target, progress))
    excluded = [f"{snapshot.excluded} excluded paths"] if snapshot.excluded else []
    for line in (*snapshot.skipped, *tree.sample(dropped), *excluded):
        inform(f"not restored: {line}")
    for line in snapshot.unstable:
        inform(f"was changing while it was read: {line}")
    original, detached = snapshot.copied_from or task.files.path, []
    if original not in (None, str(target)):
        inform(f"These files were made at {original}. Any that still hold that path work only there.")
    if original is not None and not _is_archive(target):
        trusted = task.setup.sandbox is None and task.setup.pool is None
        detached = await client.context.machine.in_thread(
            partial(detaching.detach, target, Path(original), trusted=trusted)
        )
    for line in tree.sample([tree.shown(os.fsencode(path)) for path in detached]):
        inform(f"changed so that it does not lead back there: {line}")
    if as_json:
        print_json({"id": task_id, "to": shown(target), "snapshot": snapshot, "dropped": dropped})
    else:
        what = (
            "what Git holds"
            if snapshot.git_only
            else f"{counted(snapshot.entries, 'entry', 'entries')} ({snapshot.size} bytes)"
        )
        print_text(f"{task_id}: restored {what} to {target}")
