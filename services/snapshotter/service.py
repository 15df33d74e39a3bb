"""Answers an executor's requests about folders."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anyio

from deadreckon.bus.ports import Message
from deadreckon.bus.rpc import RpcService
from deadreckon.concurrency.groups import background_tasks
from deadreckon.runtime.context import Context
from deadreckon.schemas import work
from deadreckon.schemas.signals import Live
from deadreckon.services.snapshotter.folder import Folder
from deadreckon.snapshots.progress import Progress
from deadreckon.storage.repository import Repository

_FOLDERS_KEPT = 128
# Each takes two of the user's inotify instances, of which there are often 128.
_WATCHES_KEPT = 24
_JOBS: dict[type, tuple[Callable[[Folder, Any], object], str]] = {
    work.Authorize: (Folder.authorize, "opening the store"),
    work.Inspect: (Folder.inspect, "reading the workspace"),
    work.Seed: (Folder.seed, "copying the source"),
    work.Checkpoint: (Folder.checkpoint, "taking a snapshot"),
    work.Save: (Folder.save, "saving what is in the workspace"),
    work.Restore: (Folder.restore, "restoring the workspace"),
    work.ListLeftOut: (Folder.list_left_out, "reading the last commit"),
    work.FindIntact: (Folder.find_intact, "looking for a snapshot that is whole"),
    work.Rebuild: (Folder.rebuild, "rebuilding the workspace from Git"),
}


class Snapshotter(RpcService):
    def __init__(self, context: Context, scopes: Sequence[str] = ()) -> None:
        self._context = context
        self._server = context.server("snapshotter", scopes, work.SnapshotterRequest, self._handle)
        self._folders: OrderedDict[tuple[str, str], Folder] = OrderedDict()

    def _folder(self, place: work.Place, repository: Repository) -> Folder:
        key = place.task, place.path
        if key not in self._folders:
            self._folders[key] = Folder(self._context.home, repository, place, self._context.worker)
            if len(self._folders) > _FOLDERS_KEPT:
                self._folders.popitem(last=False)
        self._folders.move_to_end(key)
        watched = [each for each in self._folders.values() if each.watch.has_begun]
        for unused in watched[:-_WATCHES_KEPT]:
            unused.stop_watching()
        return self._folders[key]

    async def _handle(self, request: work.SnapshotterRequest, _: Message) -> object:
        context, place, progress = self._context, request.place, Progress()
        job, doing = _JOBS[type(request)]
        async with (
            context.grants.repository(place.task, "snapshots", place.epoch) as granted,
            background_tasks() as group,
        ):
            folder = self._folder(place, granted)

            def exclusively() -> object:
                with (
                    context.home.lock(f"folders/{context.home.folder_key(Path(place.path))}.busy") as lock,
                    folder.in_use,
                ):
                    lock.acquire(wait=True)
                    folder.repository.store, folder.place, folder.progress = granted.store, place, progress
                    return job(folder, request)

            group.start_soon(self._report, place.task, doing, progress)
            try:
                return await context.machine.in_thread(exclusively)
            finally:
                progress.abandoned = True

    async def _report(self, task: str, doing: str, progress: Progress) -> None:
        while True:
            await anyio.sleep(1)
            await self._context.show_live(task, Live(1, "progress", f"{doing}{progress}"))
