"""Lets the model be asked while a recovery is still at the files. A small workspace is simply waited for."""

import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from deadreckon.errors import Unavailable
from deadreckon.projections.decide import workspace
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.work import ListLeftOut, OpenModel
from deadreckon.services.executor.lease import Lease
from deadreckon.services.executor.phases import PhaseFailed
from deadreckon.services.executor.toolset import Toolset

LARGE_ENTRIES = 2000
LARGE_BYTES = 32 * limits.MIB
PATIENCE_SECONDS = 2.0
"""With a workspace that is not known to be large, as behind a slow store or a Git URL."""

Meanwhile = Callable[[Toolset | None], Coroutine[Any, Any, None]]


def _is_large(entries: int, size: int) -> bool:
    return entries >= LARGE_ENTRIES or size >= LARGE_BYTES


def _holds_much(folder: str) -> bool:
    """It looks no further than it must."""
    entries, size, pending = 0, 0, [folder]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as listing:
            for entry in listing:
                entries, size = entries + 1, size + entry.stat(follow_symlinks=False).st_size
                if _is_large(entries, size):
                    return True
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return False


class HeadStart:
    def __init__(
        self,
        lease: Lease,
        group: TaskGroup,
        load: Callable[[], Awaitable[Toolset]],
        meanwhile: Meanwhile,
    ) -> None:
        self._lease, self._group, self._load, self._meanwhile = lease, group, load, meanwhile
        self._withdrawn, self._beginning = anyio.Event(), anyio.Lock(fast_acquire=True)

    async def offer(self, work: ev.PendingWork) -> None:
        """This work on the files is about to begin."""
        lease, state = self._lease, self._lease.state
        if not workspace.may_ask_ahead(state) or self._needs_the_files(work):
            return
        left_out: list[str] = []
        if (committed := state.files.snapshot) is not None:
            is_large = _is_large(committed.entries, committed.size)
            left_out = await lease.ask_snapshotter(ListLeftOut(lease.place, committed.id), list[str])
        else:
            given = state.setup.workspace or str(state.setup.source)
            is_large = await lease.context.machine.in_thread(partial(_holds_much, given))
        pending = ev.WorkspacePending(lease.epoch, work, str(lease.folder), tuple(left_out), lease.sandbox is not None)
        if not is_large:
            self._group.start_soon(self._begin_later, pending)
            return
        if not lease.in_pool:  # an SDK's import crawls beside the threads that work on the files
            await lease.context.calls.call("agent", lease.context.worker, OpenModel(state.setup.model), type(None))
        await self._begin(pending)

    async def withdraw(self) -> None:
        """The work on the files has ended, well or badly."""
        self._withdrawn.set()
        async with self._beginning:
            pass

    def _needs_the_files(self, work: ev.PendingWork) -> bool:
        """Whether what a request is made from lies in a folder that is being filled."""
        setup, folder = self._lease.state.setup, Path(os.path.realpath(str(self._lease.folder)))
        paths = [setup.model.removeprefix("script:")]
        if work == "copy":  # a restore goes by the tools on record
            paths += filter(None, (*setup.tools, setup.config, setup.directory))
        named = (Path(os.path.realpath(each)) for each in paths if os.path.isabs(each))
        return work != "snapshot" and any(each.is_relative_to(folder) for each in named)

    async def _begin_later(self, pending: ev.WorkspacePending) -> None:
        with anyio.move_on_after(PATIENCE_SECONDS):
            return await self._withdrawn.wait()
        return await self._begin(pending)

    async def _begin(self, pending: ev.WorkspacePending) -> None:
        def announce(state: Task) -> ev.WorkspacePending | None:
            is_over = self._withdrawn.is_set() or state.holds(state.files.workspace_epoch)
            return pending if workspace.may_ask_ahead(state) and not is_over else None

        async with self._beginning:
            with suppress(PhaseFailed, Unavailable):  # the recovery meets the same error in its turn, and reports it
                # No tool's code may see a half-restored tree, not even as it is imported.
                tools = None if pending.work == "restore" or self._withdrawn.is_set() else await self._load()
                if await self._lease.decide(announce):
                    self._group.start_soon(self._meanwhile, tools)
