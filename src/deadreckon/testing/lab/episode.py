"""What deadreckon's policies share: the real control and reconciler on the simulator's log and clock, the faults that
strike a worker, and the person."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import last_checks, reconciliation, status
from deadreckon.projections.decide.settlement import LookUp, Resend
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.services.control.service import Control
from deadreckon.services.reconciler.service import Reconciler
from deadreckon.testing.lab.catalog import Json
from deadreckon.testing.lab.judge import Ending, Score, judge
from deadreckon.testing.lab.service import LabService
from deadreckon.testing.lab.worlds import PATIENCE_SECONDS, Fault, World
from deadreckon.testing.simulator import clock
from deadreckon.testing.simulator import world as sim
from deadreckon.testing.simulator.runner import scratch_folder

TASK = "lab"
CONTRACTS = Path(__file__).with_name("contracts.toml")

_APPENDS = {
    Fault.CRASH_BEFORE_CLAIM: ("before", ev.AttemptStarted.TYPE),
    Fault.CRASH_BEFORE_SEND: ("after", ev.AttemptStarted.TYPE),
    Fault.CRASH_BEFORE_RECORD: ("before", ev.OperationConfirmed.TYPE),
    Fault.EXPIRED_KEY: ("before", ev.OperationConfirmed.TYPE),
    Fault.CRASH_AFTER_RECORD: ("after", ev.OperationConfirmed.TYPE),
}
# In seconds of the event loop, which leave out every wait that is skipped.
_TIMEOUT_SECONDS = 3600.0
_MOMENT_SECONDS = 0.01
_POLL_SECONDS = 0.5


def _has_work(task: Task, now: float) -> bool:
    """The status does not count a step that only a proxy's own tools can take."""
    steps = reconciliation.steps(task, now)
    return status.is_busy(task, now) or any(isinstance(step, LookUp | Resend) for _, step in steps)


class SimulatedEpisode(ABC):
    client: ControlClient
    _worker: sim.Process

    def __init__(self, world: World, simulation: sim.World, root: Path, group: TaskGroup) -> None:
        self.world, self.simulation, self.root, self.group = world, simulation, root, group
        self.clock = simulation.machine
        self.service = LabService(world, self.clock)
        self._began, self._struck = self.clock.now(), False
        self._scheduled: list[tuple[float, Callable[[], Awaitable[None]]]] = []
        self._asked: dict[tuple[str, int], float] = {}
        self._frozen, self._frozen_until = ExitStack(), 0.0

    @abstractmethod
    async def begin(self) -> None:
        """Sets the agent to work."""

    @abstractmethod
    async def start_worker(self, settings: Settings) -> sim.Process: ...

    @abstractmethod
    def has_reported(self, task: Task) -> bool: ...

    @abstractmethod
    def claims_success(self, task: Task) -> bool: ...

    async def make_last_checks(self) -> None:  # noqa: B027
        """Those that are due, if no worker sees to them."""

    def on_interruption(self) -> None:  # noqa: B027
        """The worker is dead or frozen."""

    def is_settled_in(self, task: Task) -> bool:
        """Whether the worker has the lease, or has given it back, as it will for the whole of a wait."""
        return True

    @property
    def notice(self) -> float:
        """How long the worker may take to see that the clock has jumped. So much of a wait is not skipped."""
        return 0.0

    def schedule(self, seconds: float, action: Callable[[], Awaitable[None]]) -> None:
        self._scheduled.append((self.clock.now() + seconds, action))
        self._scheduled.sort(key=lambda each: each[0])

    async def _start(self, host: str = "home") -> None:
        self._worker = await self.start_worker(Settings(home=self.root / host))
        self._worker.connection.on_append.append(self._strike_at_append)

    def _crash(self) -> None:
        self._struck = True
        self._worker.kill()
        self.on_interruption()
        self.schedule(self.world.downtime, self._start)

    def _strike_at_append(self, *point: str) -> None:
        if point == _APPENDS.get(self.world.fault) and not self._struck:
            self._crash()

    async def write(self, arguments: Json) -> Json:
        """The worker's request to the service."""
        fault = Fault.NONE if self._struck else self.world.fault
        if fault == Fault.CRASH_IN_FLIGHT:
            self.service.abandon(arguments, self.world.span)
            self._crash()
            await anyio.sleep_forever()
        if fault == Fault.STALE_WORKER:
            self._struck, self._frozen_until = True, self.clock.now() + self.world.span
            self._frozen.enter_context(self._worker.paused())
            self.on_interruption()
            self.schedule(0, partial(self._start, "other"))
            self.schedule(self.world.span, self._thaw)
            await anyio.sleep(_MOMENT_SECONDS)
        return self.service.write(arguments)

    async def _thaw(self) -> None:
        self._frozen.close()
        await anyio.sleep(2 * _MOMENT_SECONDS)

    async def _tell_the_truth(self, op: Operation) -> None:
        missing = self.service.missing
        resolve = partial(self.client.command, cmd.Resolve, TASK, op=op.id, note="looked", attempt=len(op.attempts))
        if happened := tuple(row + 1 for row in self.world.rows if missing and row not in missing):
            await resolve(verdict="partly", items=happened, retry=True)
        else:
            await resolve(verdict="not-happened" if missing else "happened", retry=bool(missing))

    async def _answer_questions(self, task: Task) -> list[float]:
        """The person. Returns when their next answers are due."""
        now, later = self.clock.now(), []
        for item in inbox.items(task, now):
            if item.kind in ("unattended", "duplicate"):
                continue  # the next worker is scheduled, and a duplicate holds nothing up
            if item.kind != "unknown" or item.op is None:
                raise RuntimeError(f"{self.world}: {item.text}")
            op = task.ledger.operations[item.op]
            asked_at = self._asked.setdefault((op.id, len(op.attempts)), now)
            if not self.world.has_person:
                later.append(self._deadline)
            elif (due := max(self.service.answer_at(asked_at), self._frozen_until + 1)) > now:
                later.append(due)
            else:
                await self._tell_the_truth(op)
        return later

    @property
    def _deadline(self) -> float:
        return self._began + self.world.downtime + PATIENCE_SECONDS

    async def _step(self, log: TaskLog) -> None:
        task, seen = log.state, log.state.chain.seq
        if self._scheduled and not self._worker.connection.up:
            self.clock.suspend(max(0.0, self._scheduled[0][0] - self.clock.now()))
        if self._scheduled and self._scheduled[0][0] <= self.clock.now():
            await self._scheduled.pop(0)[1]()
            return
        answers, now = await self._answer_questions(task), self.clock.now()
        check = last_checks.next_at(task) if self.has_reported(task) else None
        timers = [at - self.notice for at in (reconciliation.next_timer(task, now), check) if at is not None]
        is_waiting = (answers or timers or self.has_reported(task)) and not _has_work(task, now)
        until = min([*answers, *timers, *(at for at, _ in self._scheduled)], default=now)
        if task.chain.seq == seen and is_waiting and until > now and self.is_settled_in(task):
            # Nothing moves until then, and heartbeats are costly to simulate.
            self.clock.suspend(until - now + _MOMENT_SECONDS)
            await self.client.review(task)
        else:
            await log.changed(seen, _POLL_SECONDS)
        if check is not None and check <= self.clock.now():
            await self.make_last_checks()

    async def play(self) -> Ending:
        settings = Settings(home=self.root / "home", actor="person", gc_hours=0)
        hub = await self.simulation.start(settings, lambda c: Control(c).run, lambda c: Reconciler(c).run)
        self.client = ControlClient(hub.context)
        await self.begin()
        await self._start()
        async with hub.context.log.open(TASK, must_exist=False) as log:
            task = log.state
            while not self.has_reported(task) and self.clock.now() < self._deadline:
                await self._step(log)
            seconds, claimed = self.clock.now() - self._began, self.claims_success(task)
            # A stale worker sends even when the task is over.
            while self.clock.now() < self._frozen_until or (self.has_reported(task) and last_checks.next_at(task)):
                await self._step(log)
            await self._thaw()
            claims = self.claims_success(task)
            duplicates = sum(item.kind == "duplicate" for item in inbox.items(task, self.clock.now()))
        if duplicates and self.world.has_person:
            self.service.undo_extras()
        return Ending(claims, seconds, len(self._asked), duplicates, claimed and not claims)


def play(make: Callable[[World, sim.World, Path, TaskGroup], SimulatedEpisode], world: World) -> Score:
    async def main(root: Path) -> Score:
        async with sim.world(world.seed) as simulation, background_tasks() as group:
            episode = make(world, simulation, root, group)
            with anyio.fail_after(_TIMEOUT_SECONDS):
                score = judge(episode.service, await episode.play())
        return score

    logger = logging.getLogger("deadreckon")
    level = logger.level
    logger.setLevel(logging.ERROR)  # a worker that we kill warns of it
    try:
        with scratch_folder() as root:
            return clock.run(main, root)
    finally:
        logger.setLevel(level)
