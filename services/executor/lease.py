"""One executor's hold on one task."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from deadreckon.projections.task import Task
from deadreckon.runtime.context import Context
from deadreckon.runtime.log import Decide, TaskLog
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Snapshot, shorten
from deadreckon.schemas.work import Checkpoint

T = TypeVar("T")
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
    def place(self) -> tuple[str, str, int, tuple[str, ...]]:
        """What every request to the snapshotter begins with."""
        return self.state.id, str(self.folder), self.epoch, self.state.setup.exclude

    async def ask_snapshotter(self, request: object, result: type[T]) -> T:
        if not self.held:
            raise Fenced
        return await self.context.calls.call("snapshotter", self.snapshotter, request, result)

    async def checkpoint(self, only: tuple[bytes, ...] | None = None) -> Snapshot | None:
        if self.state.snapshot is None or self.folder is None:
            return None
        return await self.ask_snapshotter(Checkpoint(*self.place, self.state.snapshot.id, only), Snapshot)
