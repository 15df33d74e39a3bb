"""What `restore` does."""

import os
from functools import partial
from pathlib import Path

import anyio

from deadreckon.cli.terminal import inform, print_json, print_text
from deadreckon.client import Client
from deadreckon.errors import NotFound, Refused
from deadreckon.projections.task import Task
from deadreckon.runtime.groups import alongside
from deadreckon.schemas.values import Snapshot
from deadreckon.settings import absolute
from deadreckon.snapshots import tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.snapshots.scan import Exclusions
from deadreckon.storage.repository import Repository


def snapshot_at(task: Task, at: int | None) -> Snapshot:
    if at is not None and at > task.n:
        raise NotFound(f"{task.id} has {task.n} events, so there is no event {at}")
    if (snapshot := task.snapshot if at is None else task.snapshot_at_position(at)) is None:
        first = f" until event {next(iter(task.snapshots))}" if task.snapshots else ""
        raise NotFound(f"{task.id} has no snapshot{first}")
    return snapshot


def _write(repository: Repository, snapshot: Snapshot, folder: Path, progress: Progress) -> list[str]:
    repository.refresh_index()
    manifest = tree.load_manifest(repository, snapshot.id)
    return restore(repository, folder, manifest, None, StatCache(), Exclusions(), progress)


async def restore_files(client: Client, task_id: str, target: str, at: int | None, as_json: bool) -> None:
    task, folder, progress = await client.task(task_id), absolute(target), Progress()
    snapshot = snapshot_at(task, at)
    if folder.exists() and (not folder.is_dir() or os.listdir(folder)):
        raise Refused(f"{folder} is not empty, and a restore destroys nothing. Name a new or an empty folder.")

    async def report() -> None:
        while True:
            await anyio.sleep(2)
            inform(f"restoring{progress}")

    repository = await client.context.repository(task_id)
    async with alongside() as group:
        group.start_soon(report)
        dropped = await client.context.machine.in_thread(partial(_write, repository, snapshot, folder, progress))
    for line in (*snapshot.skipped, *tree.sample(dropped)):
        inform(f"not restored: {line}")
    for line in snapshot.unstable:
        inform(f"was changing while it was read: {line}")
    if task.workspace_path not in (None, str(folder)):
        inform(
            f"These files were made at {task.workspace_path}. Any that hold that path, such as a venv, work only there."
        )
    if as_json:
        print_json({"id": task_id, "to": tree.shown(os.fsencode(folder)), "snapshot": snapshot, "dropped": dropped})
    else:
        print_text(f"{task_id}: restored {snapshot.entries} entries ({snapshot.size} bytes) to {folder}")
