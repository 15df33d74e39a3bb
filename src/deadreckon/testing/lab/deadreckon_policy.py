"""deadreckon as a policy: the real control, agent, executor and reconciler, on the simulator's log and clock."""

import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType

import anyio

from deadreckon.client.control import ControlClient
from deadreckon.config.settings import Settings
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import reconciliation, status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Setup
from deadreckon.services.agent import model
from deadreckon.services.agent.service import Agent
from deadreckon.services.control.service import Control
from deadreckon.services.executor.service import Executor
from deadreckon.services.reconciler.service import Reconciler
from deadreckon.testing.lab import worlds
from deadreckon.testing.lab.judge import Ending, Score, judge
from deadreckon.testing.lab.service import NEW_SCHEMA, LabService, Write
from deadreckon.testing.lab.worlds import Fault, ServiceKind, World
from deadreckon.testing.simulator import clock
from deadreckon.testing.simulator import world as sim
from deadreckon.testing.simulator.runner import scratch_folder
from deadreckon.tools.definition import Call, tool

SettleWithin = Callable[[ServiceKind], float | None]

# A contract knows the service, and never which fault is coming.
POLICIES: dict[str, SettleWithin] = {
    "deadreckon": lambda service: worlds.LATEST_COMMIT_SECONDS + (service.lag or 0),
    "deadreckon-no-bound": lambda _: None,
    "deadreckon-untrue": lambda _: worlds.WAIT_SECONDS,
}
# With keys everywhere these have nothing to add to the first.
KEYLESS_VARIANTS = frozenset(POLICIES) - {"deadreckon"}

_TASK, _TOOLS = "lab", "deadreckon_lab_tools"
_APPENDS = {
    Fault.CRASH_BEFORE_CLAIM: ("before", ev.AttemptStarted.TYPE),
    Fault.CRASH_BEFORE_SEND: ("after", ev.AttemptStarted.TYPE),
    Fault.CRASH_BEFORE_RECORD: ("before", ev.OperationConfirmed.TYPE),
    Fault.EXPIRED_KEY: ("before", ev.OperationConfirmed.TYPE),
    Fault.CRASH_AFTER_RECORD: ("after", ev.OperationConfirmed.TYPE),
}
# In seconds of the event loop, which leave out every wait that is skipped.
_TIMEOUT_SECONDS = 900.0
_MOMENT_SECONDS = 0.01


def _understood(call: model.PastCall) -> worlds.CallResult:
    if NEW_SCHEMA in call.result:
        return "new schema"
    if "outcome unknown" in call.result:
        return "unknown"
    return "failed" if call.error and "already happened" not in call.result else "done"


class _SimulatedEpisode:
    _worker: sim.Process
    _client: ControlClient

    def __init__(self, world: World, simulation: sim.World, root: Path) -> None:
        self._world, self._simulation, self._root, self._clock = world, simulation, root, simulation.machine
        self.service = LabService(world, simulation.machine)
        self._scheduled: list[tuple[float, Callable[[], Awaitable[None]]]] = []
        self._asked: dict[tuple[str, str, int], float] = {}
        self._frozen, self._frozen_until = ExitStack(), 0.0

    async def answer(self, request: model.Request, on_text: model.OnText) -> model.Answer:
        replies = [message for message in await request.messages() if isinstance(message, model.PastReply)]
        results = [_understood(call) for reply in replies for call in reply.calls]
        if (schema := self._world.next_call(results)) is None:
            return model.Answer(results[-1])
        return model.Answer("", [model.ToolCall(f"c{len(results)}", "act", {"schema": schema})])

    def _tool(self, settle_within: float | None) -> object:
        world, service = self._world, self.service
        can_read = world.service.lag is not None

        @tool(
            effect="external",
            key_ttl=worlds.KEY_SECONDS if world.keys else None,
            settle_within=settle_within if can_read else None,
            max_attempts=worlds.ATTEMPTS,
        )
        async def act(call: Call, schema: int) -> str:
            request = Write(call.key, world.rows, schema)
            if call.attempt == 1:
                await self._strike_before_sending(request)
            elif len(world.rows) > 1 and not world.keys:  # part of the batch may be there
                seen = service.read(call.key)
                request = request._replace(rows=tuple(row for row in world.rows if not seen[row]))
            service.write(request)
            return "written"

        def find(call: Call) -> list[str]:
            seen = service.read(call.key)
            return ["written"] * max(seen.values()) if len(seen) == len(world.rows) else []

        if can_read:
            act.lookup(find)
        return act

    async def _start_worker(self, host: str = "home") -> None:
        self._worker = await self._simulation.start(
            Settings(home=self._root / host),
            lambda context: Agent(context, open_model=lambda _: self).run,
            lambda context: Executor(context).run,
            scope=_TASK,
        )

    def _crash(self) -> None:
        self._worker.kill()
        self._scheduled.append((self._clock.now() + self._world.downtime, self._start_worker))

    def _strike_at_append(self, *point: str) -> None:
        if point == _APPENDS.get(self._world.fault) and self._worker.connection.up:
            self._crash()

    async def _strike_before_sending(self, request: Write) -> None:
        if self._world.fault == Fault.CRASH_IN_FLIGHT:
            self.service.abandon(request, self._world.span)
            self._crash()
            await anyio.sleep_forever()
        if self._world.fault == Fault.STALE_WORKER:
            self._frozen.enter_context(self._worker.paused())
            self._frozen_until = self._clock.now() + self._world.span
            self._scheduled += [(0.0, partial(self._start_worker, "other")), (self._frozen_until, self._thaw)]
            await anyio.sleep(_MOMENT_SECONDS)

    async def _thaw(self) -> None:
        self._frozen.close()
        await anyio.sleep(2 * _MOMENT_SECONDS)

    async def _answer_questions(self, task: Task) -> list[float]:
        """The person. Returns when their next answers are due."""
        now, later = self._clock.now(), []
        for item in inbox.items(task, now):
            if item.kind == "unattended":
                continue  # the next worker is scheduled
            if item.op is None:
                raise RuntimeError(f"{self._world}: {item.text}")
            op = task.ledger.operations[item.op]
            asked_at = self._asked.setdefault((item.kind, op.id, len(op.attempts)), now)
            if item.kind == "duplicate":
                continue  # it holds nothing up
            if (due := max(self.service.answer_at(asked_at), self._frozen_until + 1)) > now:
                later.append(due)
                continue
            again = bool(self.service.missing(op.key))
            verdict = "not-happened" if again else "happened"
            await self._client.command(cmd.Resolve, _TASK, op=op.id, verdict=verdict, retry=again, note="looked")
        return later

    async def _step(self, log: TaskLog) -> None:
        task, seen = log.state, log.state.chain.seq
        self._scheduled.sort(key=lambda each: each[0])
        if self._scheduled and not self._worker.connection.up:
            self._clock.suspend(max(0.0, self._scheduled[0][0] - self._clock.now()))
        if self._scheduled and self._scheduled[0][0] <= self._clock.now():
            await self._scheduled.pop(0)[1]()
            return
        answers, now = await self._answer_questions(task), self._clock.now()
        timer = reconciliation.next_timer(task, now)
        if task.chain.seq == seen and (answers or timer) and not status.is_busy(task, now):
            # Nothing moves until then, and heartbeats are costly to simulate.
            until = min([*answers, *([timer] if timer else []), *(at for at, _ in self._scheduled)])
            self._clock.suspend(max(0.0, until - now) + _MOMENT_SECONDS)
            await self._client.review(task)
        else:
            await log.changed(seen, 0.5)

    async def play(self, settle_within: float | None) -> Ending:
        sys.modules[_TOOLS] = module = ModuleType(_TOOLS)
        vars(module)["act"] = self._tool(settle_within)
        settings = Settings(home=self._root / "home", actor="person", gc_hours=0)
        hub = await self._simulation.start(settings, lambda c: Control(c).run, lambda c: Reconciler(c).run)
        self._client, began = ControlClient(hub.context), self._clock.now()
        await self._client.command(cmd.Submit, _TASK, prompt="act once", setup=Setup("script:lab", tools=(_TOOLS,)))
        await self._start_worker()
        self._worker.connection.on_append.append(self._strike_at_append)
        async with hub.context.log.open(_TASK) as log:
            while not log.state.life.is_closed:
                await self._step(log)
            task, now = log.state, self._clock.now()
            await self._answer_questions(task)
        said = task.life.answer.text if task.life.answer else None
        claims = status.standing(task, now).status == "completed" and said == "done"
        ending = Ending(claims, now - began, len(self._asked), self.service.visible)
        if any(kind == "duplicate" for kind, _, _ in self._asked):
            self.service.undo_extras()
        self._clock.suspend(max(0.0, self._frozen_until - now))
        await self._thaw()  # a stale worker sends even when the task is over
        return ending


def play(settle_within: SettleWithin, world: World) -> Score:
    async def main(root: Path) -> Score:
        async with sim.world(world.seed) as simulation:
            episode = _SimulatedEpisode(world, simulation, root)
            with anyio.fail_after(_TIMEOUT_SECONDS):
                return judge(episode.service, await episode.play(settle_within(world.service)))

    logger = logging.getLogger("deadreckon")
    level = logger.level
    logger.setLevel(logging.ERROR)  # a worker that we kill warns of it
    try:
        with scratch_folder() as root:
            return clock.run(main, root)
    finally:
        logger.setLevel(level)
        sys.modules.pop(_TOOLS, None)
