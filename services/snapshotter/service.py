"""Answers an executor's requests about folders."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

from deadreckon.runtime import rpc
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import alongside
from deadreckon.schemas import work
from deadreckon.schemas.signals import Live
from deadreckon.services.snapshotter.folder import Folder
from deadreckon.snapshots.progress import Progress

_FOLDERS_KEPT = 64


class Snapshotter:
    def __init__(self, context: Context, scopes: Sequence[str] = ()) -> None:
        self._context, self._scopes = context, scopes
        self._folders: OrderedDict[tuple[str, str], Folder] = OrderedDict()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        server = rpc.Server(self._context.bus, self._context.worker, work.SnapshotterRequest, self._handle)
        await server.serve("snapshotter", self._scopes, task_status=task_status)

    async def _folder(self, request: work.FolderRequest) -> Folder:
        context, key = self._context, (request.task, request.path)
        if key not in self._folders:
            repository = await context.repository(request.task)
            self._folders[key] = Folder(context.home, repository, request.task, Path(request.path), context.worker)
            if len(self._folders) > _FOLDERS_KEPT:
                self._folders.popitem(last=False)
        self._folders.move_to_end(key)
        return self._folders[key]

    async def _handle(self, request: work.SnapshotterRequest) -> object:
        folder, progress, home = await self._folder(request), Progress(), self._context.home
        job: Callable[[Progress], object]
        match request:
            case work.Inspect():
                job, doing = partial(folder.inspect, request), "reading the workspace"
            case work.Checkpoint():
                job, doing = partial(folder.checkpoint, request), "taking a snapshot"
            case work.Save():
                job, doing = folder.save, "saving what is in the workspace"
            case work.Restore():
                job, doing = partial(folder.restore, request), "restoring the workspace"
            case work.Seed():
                job, doing = partial(folder.seed, request), "copying the source"

        def exclusively() -> object:
            with home.lock(f"folders/{home.folder_key(Path(request.path))}.busy") as lock:
                lock.acquire(wait=True)
                return job(progress)

        try:
            async with alongside() as group:
                group.start_soon(self._report, request.task, doing, progress)
                result = await self._context.machine.in_thread(exclusively)
        finally:
            progress.abandoned = True
        return result

    async def _report(self, task: str, doing: str, progress: Progress) -> None:
        while True:
            await anyio.sleep(1)
            await self._context.show_live(task, Live(1, "progress", f"{doing}{progress}"))
