"""One executor's hold on one task."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deadreckon.errors import Denied
from deadreckon.projections.task import Task
from deadreckon.runtime.context import Context
from deadreckon.runtime.log import Decide, TaskLog
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Mode, Snapshot, shorten
from deadreckon.schemas.work import Checkpoint, Place, Taken

ACTOR = "executor"


class Fenced(Exception):
    """The lease is no longer ours, or the log no longer says enough to act on."""


@dataclass
class Lease:
    context: Context
    task: TaskLog
    epoch: int
    snapshotter: str
    """The scope on which this host's snapshotter listens."""

    @property
    def state(self) -> Task:
        return self.task.state

    @property
    def held(self) -> bool:
        return self.state.holds(self.epoch) and self.state.readable

    @property
    def folder(self) -> Path | None:
        setup = self.state.setup
        if setup.workspace is not None:
            return Path(setup.workspace)
        return self.context.home.workspaces / self.state.id if setup.source is not None else None

    @property
    def spool(self) -> Path:
        return self.context.home.spool(self.state.id)

    async def decide(self, decide: Decide) -> Event | None:
        """FENCED: the lease is checked against the very state that the append is guarded on."""

        def fenced(state: Task) -> ev.Body | None:
            if not self.held:
                raise Fenced
            return decide(state)

        return await self.task.append(ACTOR, fenced)

    async def append(self, body: ev.Body) -> None:
        await self.decide(lambda _: body)

    async def stall(self, phase: ev.Phase, error: Exception) -> None:
        await self.decide(lambda state: None if state.stall else ev.TaskStalled(phase, shorten(str(error))))

    @property
    def mode(self) -> Mode:
        return self.state.setup.snapshots or self.context.settings.snapshots

    @property
    def place(self) -> Place:
        state, setup = self.state, self.state.setup
        terms = setup.exclude, setup.cachedir_tag, self.mode, state.generation, tuple(state.retired)
        return Place(state.id, str(self.folder), self.epoch, *terms)

    async def ask_snapshotter(self, request: object, result: Any) -> Any:
        try:
            if self.held:
                return await self.context.calls.call("snapshotter", self.snapshotter, request, result)
        except Denied:
            await self.task.refresh()
            if self.held:
                raise
        raise Fenced

    async def checkpoint(
        self, only: tuple[bytes, ...] | None = None, *, adopt: bool = False, with_git: bool = False
    ) -> Snapshot | None:
        if self.folder is None:
            return None
        parent, git = self.state.snapshot, self.state.git
        with_git = with_git and (parent is None or parent.git is None)
        request = Checkpoint(self.place, parent.id if parent else None, only, adopt, with_git, git[1] if git else None)
        taken: Taken = await self.ask_snapshotter(request, Taken)
        if (problem := taken.shadow_problem) is not None:
            await self.append(ev.CheckpointFailed(problem.code, shorten(problem.message), blocking=False))
        return taken.snapshot

    async def commit(
        self, take: Callable[[], Awaitable[Snapshot | None]], record: Callable[[Snapshot | None], ev.Body | None]
    ) -> None:
        """ONE-COMMIT: the snapshot is durable first, so a crash between leaves only an orphan pack.

        If a clean-up began meanwhile the snapshot may rely on what that removes, and is taken again.
        """
        while True:
            snapshot = await take()

            def outdated(state: Task, snapshot: Snapshot | None = snapshot) -> bool:
                return snapshot is not None and snapshot.generation != state.generation

            if await self.decide(lambda state: None if outdated(state) else record(snapshot)):  # noqa: B023
                return
            if not outdated(self.state):
                return
