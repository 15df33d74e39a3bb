"""Removes the folders of a pool's idle tasks. The next lease restores them from the last commit."""

import logging
import os
from functools import partial
from pathlib import Path

import anyio

from deadreckon.errors import DeadreckonError
from deadreckon.host import folder_claim, markers, traces
from deadreckon.host.home import host_of
from deadreckon.projections.state.task import Task
from deadreckon.runtime import process_cleanup
from deadreckon.runtime.context import Context
from deadreckon.storage import disk_names

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60.0


def _changed_since(folder: Path, moment: float) -> bool:
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    return any(os.lstat(path).st_ctime > moment for path in paths)


class Evictor:
    def __init__(self, context: Context, pool: str) -> None:
        self._context, self._pool = context, pool
        self.evicted = 0

    async def run(self) -> None:
        while True:
            await anyio.sleep(min(_LONGEST_PAUSE_SECONDS, self._context.settings.evict_seconds / 2))
            try:
                await self._sweep()
            except (OSError, DeadreckonError) as error:
                logger.warning("idle workspaces cannot be removed: %s", error)

    async def _sweep(self) -> None:
        context, settings, idle = self._context, self._context.settings, []
        for task_id, folder in traces.workspaces(context.home):
            if not folder_claim.is_claimed(context.home, folder):
                async with context.log.open(task_id, must_exist=False) as task:
                    if task.state.setup.pool == self._pool:
                        idle.append((task.state.updated_at if self._is_current(task.state, folder) else 0, folder))
        for rank, (used_at, folder) in enumerate(sorted(idle, reverse=True)):
            if rank >= settings.warm_workspaces or context.machine.now() - used_at >= settings.evict_seconds:
                await self._evict(folder)
        await context.machine.in_thread(partial(traces.remove_set_aside, context.home))

    def _is_current(self, task: Task, folder: Path) -> bool:
        """Else the task has gone on in another folder since."""
        marker = markers.read_own(self._context.home, folder, task.id)
        here = host_of(task.leases.last_worker) == self._context.home.host and task.files.path == str(folder)
        return here or (marker is not None and marker.epochs[task.id] >= task.files.workspace_epoch)

    async def _evict(self, folder: Path) -> None:
        context = self._context
        async with context.log.open(disk_names.task_of(folder.name)) as task:
            state, files, seen = task.state, task.state.files, task.state.chain.seq
            if not state.readable or state.chain.hold or files.snapshot is None:
                return
            if process_cleanup.local_jobs(context, state):
                return
            if self._is_current(state, folder):
                # NOTHING-DESTROYED: what a job, a cut-off command or a person wrote is in no snapshot.
                # And a rewind moves the last commit, but leaves the folder behind.
                unsaved = files.uncommitted or files.snapshot.git_only or files.question or files.going_back
                changed = partial(_changed_since, folder, files.committed_at)
                if state.leases.current or unsaved or await context.machine.in_thread(changed):
                    return
            if state.chain.seq == seen and not folder_claim.is_claimed(context.home, folder):
                with folder_claim.claim(context.home, folder, state.id):
                    traces.set_aside(folder)
                    traces.forget_folder(context.home, state.id, folder)
                self.evicted += 1
