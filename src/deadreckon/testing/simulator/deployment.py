"""What every scenario has: a pool's hosts, the processes on them, and the faults that strike those."""

import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import task_group
from deadreckon.config.settings import Settings
from deadreckon.host.home import Home
from deadreckon.projections.decide import status
from deadreckon.services.control.service import Control
from deadreckon.services.control.store.keys import Keys
from deadreckon.services.reconciler.service import Reconciler
from deadreckon.storage.repository import Repository
from deadreckon.testing.simulator import outside
from deadreckon.testing.simulator.clock import SimulatedMachine
from deadreckon.testing.simulator.faults import FaultOdds, FaultyConnection, FaultyNetwork
from deadreckon.testing.simulator.oracle import Oracle, holder_of
from deadreckon.testing.simulator.world import Process, Starter, World

POOL = "sim"
LEASE_SECONDS = 2.0
RECOVERY_SECONDS = 120.0
HOSTS = ("a", "b")
_NOTICED_SECONDS = 5.0

Fault = Callable[[], Coroutine[Any, Any, None]]


@dataclass
class RunResult:
    seed: int
    breaches: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    trace: list[tuple[float, str]] = field(default_factory=list)


class Deployment(ABC):
    _client: ControlClient
    _has_schedule = False

    def __init__(self, fleet: World, network: FaultyNetwork, root: Path, result: RunResult) -> None:
        self._world, self._network, self._root, self._result = fleet, network, root, result
        self._chance, self._keys = network.chance, Keys(Home(root / "hub"))
        self._repositories: dict[str, Repository] = {}
        self.oracle = Oracle(self._repository, self._chance)
        self.service = self.oracle.service
        outside.current.set(self.service)
        network.on_store = self.oracle.on_store
        self._processes: dict[str, Process] = {}
        self._harmed: set[str] = set()
        self._hosts: tuple[str, ...] = ()
        self._machines: dict[str, SimulatedMachine] = {}
        self._stepped = 0.0
        """By how much a timer in the log may be late."""

    @abstractmethod
    async def play(self) -> None: ...

    @abstractmethod
    async def _start(self, name: str) -> None: ...

    def _set_clocks_apart(self) -> None:
        chance, machine = self._chance, self._world.machine
        apart = 5 * LEASE_SECONDS if chance.random() < 0.15 else 0.5
        for host in (*self._hosts, "hub"):
            self._machines[host] = machine.skewed(chance.uniform(-apart, apart))
            self._machines[host].boot = host

    def _host_of(self, name: str) -> str:
        return name if name in HOSTS else "hub"

    def _shared_service(self, name: str) -> list[Starter]:
        return (
            [lambda c: Control(c, fires=self._has_schedule).run]
            if name.endswith("control")
            else [lambda c: Reconciler(c).run]
        )

    async def _launch(self, name: str, services: list[Starter], *, follows: bool = True, **options: Any) -> None:
        host = self._host_of(name)
        settings = Settings(home=self._root / host, lease_seconds=LEASE_SECONDS, gc_hours=0, **options)
        process = await self._world.start(settings, *services, follows=follows, machine=self._machines[host])
        assert isinstance(process.connection, FaultyConnection)
        self._processes[name], process.connection.worker = process, process.context.worker

    async def _open(self, *others: str) -> None:
        async with task_group() as starting:
            for name in ("control", "reconciler", *self._hosts, *others):
                starting.start_soon(self._start, name)
            person = await self._world.start(Settings(home=self._root / "hub"), follows=False)
            self._client = ControlClient(person.context)

    def _check_what_is_left(self) -> None:
        for ended in self.oracle.tasks.values():
            self.oracle.files.check_history(ended)
        for process in self._processes.values():
            for view in process.context.log.folded():
                self.oracle.check_view(view)

    def _begin_faults(self) -> None:
        self._network.odds = FaultOdds(*(self._chance.choice((0, 0, 0.02, 0.15)) for _ in range(6)))
        self.service.odds_of_fault = self._chance.choice((0, 0.3, 0.6))

    def _heal(self) -> None:
        self._network.odds, self.service.odds_of_fault = FaultOdds(), 0.0
        self._note("heal")

    async def _in_time(self, fault: Fault) -> None:
        await anyio.sleep(self._chance.expovariate(self._chance.choice((1.5, 0.4))))
        await fault()

    def _is_over(self, task_id: str) -> bool:
        task, now = self.oracle.tasks[task_id], self._client.context.machine.now()
        return task.life.is_closed and status.standing(task, now).status in status.FINISHED and not task.ledger.open

    def _repository(self, task: str) -> Repository:
        if task not in self._repositories:
            self._repositories[task] = Repository(self._world.store, task, *self._keys.get(task))
        self._repositories[task].refresh_index(thorough=True)
        return self._repositories[task]

    def _note(self, kind: str, text: str = "") -> None:
        self._result.counts[kind] += 1
        self._result.trace.append((anyio.current_time(), f"> {kind} {text}".rstrip()))

    async def _harm_one_process(self, harm: Callable[[str, Process], Awaitable[None]]) -> None:
        holders = set(map(holder_of, self.oracle.tasks.values()))
        healthy = sorted(self._processes.keys() - self._harmed)
        weights = [5 if self._processes[name].context.worker in holders else 1 for name in healthy]
        if healthy:
            self._harmed.add(name := self._chance.choices(healthy, weights)[0])
            await harm(name, self._processes[name])
            self._harmed.remove(name)

    async def _outage(self) -> None:
        await anyio.sleep(self._chance.uniform(0, 2.5 * LEASE_SECONDS))

    async def _replace(self, name: str, process: Process, odds_of_wipe: float = 0.4) -> None:
        process.kill()
        self._note("crash", name)
        await anyio.sleep(0.01 + self._chance.choice((0, 1, 3)) * self._chance.random())
        if name in HOSTS and self._chance.random() < odds_of_wipe:
            self._note("wipe", name)
            shutil.rmtree(process.context.home.workspaces, ignore_errors=True)
        if self._may_reboot(name) and self._chance.random() < 0.3:
            self._reboot(name)
        await self._start(name)

    def _may_reboot(self, name: str) -> bool:
        return [each for each in self._processes if self._host_of(each) == name] == [name]

    def _reboot(self, name: str) -> None:
        self._note("reboot", name)
        self._machines[name].boot += "'"

    def _step(self, host: str, seconds: float) -> None:
        self._note("clock_set_ahead" if seconds > 0 else "clock_set_back", f"{host} by {abs(seconds):.1f} s")
        self._machines[host].skip(seconds)
        self._stepped += abs(seconds)

    async def _step_a_clock(self, odds_of_all: float = 0.4) -> None:
        chance = self._chance
        hosts = sorted(self._machines) if chance.random() < odds_of_all else [chance.choice(sorted(self._machines))]
        seconds = chance.choice((-1, 1)) * chance.uniform(0.1, 1) * chance.choice((3, 10, 30))
        for host in hosts:
            self._step(host, seconds)
        if chance.random() < 0.5:  # it is put right
            await self._outage()
            for host in hosts:
                self._step(host, -seconds)

    async def _reserve(self, names: set[str]) -> None:
        """Keep other faults from these processes, once they are well."""
        while self._harmed & names:
            await anyio.sleep(0.1)
        self._harmed |= names

    async def _cut(self) -> None:
        """The server comes back without its newest events. With several homes, each must be there to tell."""
        await self._reserve(names := set(self._processes) if len(self._hosts) > 1 else set())
        if last := self._network.last_seq:
            first = max(1, last - self._chance.randrange(self._chance.choice((3, 10, 30))))
            self._note("cut", f"the last {last - first + 1}")
            self._network.lose(first)
            self._on_cut()
        await anyio.sleep(_NOTICED_SECONDS)
        self._harmed -= names

    def _on_cut(self) -> None:
        self.oracle.on_cut(self._network.messages)

    async def _crash_at_an_append(self, name: str, process: Process) -> None:
        """The windows around an append are too narrow for a crash at a random time to find."""
        points, struck = iter(range(self._chance.randrange(6), -1, -1)), anyio.Event()

        def strike(*_: object) -> None:
            if next(points, None) == 0:
                process.kill()
                struck.set()

        process.connection.on_append.append(strike)
        with anyio.move_on_after(1.5):
            await struck.wait()
        await self._replace(name, process)

    async def _pause(self, name: str, process: Process, at_least: float = 0.0) -> None:
        self._note("pause", name)
        with process.paused():
            await anyio.sleep(at_least)
            await self._outage()
        self._note("wake", name)

    async def _partition(self, name: str, process: Process) -> None:
        flag, cut = self._chance.choice((("up", False), ("deaf", True)))
        self._note("partition", f"{name}{', unnoticed' if cut else ''}")
        setattr(process.connection, flag, cut)
        await self._outage()
        if not process.is_dead:
            setattr(process.connection, flag, not cut)
        self._note("rejoin", name)

    async def _store_outage(self) -> None:
        self._note("store_outage")
        self._world.store.full = True
        await self._outage()
        self._world.store.full = False
