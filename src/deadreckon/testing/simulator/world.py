"""Runs the real services as processes that can be killed, over one network, store and clock in memory.

Homes and workspaces stay on disk. Real commands need real time, so `shell.py` stands in for them.
"""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus

from deadreckon.concurrency.groups import background_tasks, task_group
from deadreckon.config.settings import Settings
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock
from deadreckon.log import marks
from deadreckon.log.stream_view import Log
from deadreckon.runtime import survey
from deadreckon.runtime.access import OpenStore
from deadreckon.runtime.context import Context
from deadreckon.schemas.envelope import digest
from deadreckon.testing.simulator.clock import SimulatedMachine, Switch
from deadreckon.testing.simulator.network import Connection, Network
from deadreckon.testing.simulator.store import MemoryStore

Starter = Callable[[Context], Callable[..., Coroutine[Any, Any, Any]]]


@dataclass
class Process:
    context: Context
    connection: Connection
    alive: Lock
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    switch: Switch = field(default_factory=Switch)

    def paused(self) -> AbstractContextManager[None]:
        return self.switch.off()

    @property
    def is_dead(self) -> bool:
        return self.scope.cancel_called

    def kill(self) -> None:
        """The connection goes first, so that nothing that its clean-up says is heard."""
        self.connection.up = False
        self.switch.turn_on()
        self.scope.cancel()
        for task in self.switch.detached:
            task.cancel()
        self.alive.release()


class World:
    def __init__(self, group: TaskGroup, seed: int, network: Network) -> None:
        self.network, self.store, self.machine = network, MemoryStore(), SimulatedMachine(seed)
        self.open_store: OpenStore = lambda *_: self.store
        self.processes: list[Process] = []
        self._group = group

    async def start(
        self,
        settings: Settings,
        *services: Starter,
        scope: str | None = None,
        skew: float = 0.0,
        follows: bool = True,
        machine: SimulatedMachine | None = None,
    ) -> Process:
        home, connection = Home(settings.home), self.network.connect()
        home.host = digest(home.path.name.encode())[:10]  # so that a seed alone decides every id
        machine = machine or (self.machine.skewed(skew) if skew else self.machine)
        worker, alive = home.enlist(self.machine.random_bytes(6).hex())
        connection.marks = marks.Marks(marks.folder_for(settings), durable=False)
        log = Log(connection, connection, machine)
        process = Process(Context(settings, home, worker, connection, log, self.open_store, machine), connection, alive)
        self.processes.append(process)

        async def live(*, task_status: TaskStatus[None]) -> None:
            process.switch.govern()
            with process.scope:
                async with log.following(scope) if follows else nullcontext(), task_group() as group:
                    if self.network.restarts:
                        await survey.survey(log)
                    group.start_soon(survey.after_each_reconnection, log)
                    for service in services:
                        await group.start(service(process.context))
                    task_status.started()
                    await anyio.sleep_forever()

        await self._group.start(live)
        return process


@asynccontextmanager
async def world(seed: int = 0, network: Network | None = None) -> AsyncIterator[World]:
    async with background_tasks() as group:
        fleet = World(group, seed, network or Network())
        try:
            yield fleet
        finally:
            for process in fleet.processes:
                process.kill()
