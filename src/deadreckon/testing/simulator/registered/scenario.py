"""A run in which a pool serves registered programs and our agent, with their waits, batches and children."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from deadreckon.client.hosting import ProgramHost
from deadreckon.concurrency.groups import background_tasks, task_group
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.values import OWN_LOOP, Setup
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.testing.simulator import outside
from deadreckon.testing.simulator.deployment import HOSTS, POOL, RECOVERY_SECONDS, Deployment, Fault, RunResult
from deadreckon.testing.simulator.faults import FaultyNetwork
from deadreckon.testing.simulator.person import Circumstances
from deadreckon.testing.simulator.registered import cast
from deadreckon.testing.simulator.registered.oracle import ProgramOracle
from deadreckon.testing.simulator.registered.person import Operator
from deadreckon.testing.simulator.registered.plans import AGENT, FATAL, Act, Plan, Planner
from deadreckon.testing.simulator.registered.timetable import Timetable
from deadreckon.testing.simulator.world import Process, World

_ROOT = "t"
_SCHEDULE_EVERY = 5
_STOP_SECONDS = 10.0
_DRAIN_SECONDS = 10.0


class PoolScenario(Deployment):
    _background: TaskGroup

    def __init__(self, fleet: World, network: FaultyNetwork, root: Path, result: RunResult) -> None:
        super().__init__(fleet, network, root, result)
        chance = self._chance
        self._hosts = HOSTS[: chance.choice((1, 2, 2))]
        self._set_clocks_apart()
        self._cuts, self._has_fatal = chance.random() < 0.2, chance.random() < 0.12
        self._places = chance.choice((1, 2, 8, 8))
        with_children = chance.random() < 0.6
        self._planner = Planner(chance, with_children=with_children, with_branches=not self._cuts)
        self._programs = ProgramOracle(self.oracle, self._planner.plans)
        times = [machine.now() for machine in self._machines.values()]
        self._programs.clock_error = max(times) - min(times)
        self._model = cast.PlannedModel(chance)
        self._draining: dict[str, tuple[Executor, Agent]] = {}
        self._struck: set[str] = set()
        """The workers that the fatal program has killed."""
        self._dead_holders: dict[str, list[str]] = defaultdict(list)
        self._is_stopping = False
        self._outer = copy_context()
        self.oracle.on_event.append(self._check_deaths)
        self._timetable = None
        self._has_schedule = result.seed % _SCHEDULE_EVERY == 0
        if self._has_schedule:
            hub = self._machines["hub"]
            self._timetable = Timetable(self.oracle, self._planner.plans, chance, lambda: hub.now() + self._stepped)

    async def _start(self, name: str) -> None:
        if name not in HOSTS:
            return await self._launch(name, self._shared_service(name))
        agents: list[Agent] = []
        contexts: list[Context] = []
        cast.current.set(cast.Stage(self._planner.plans, self._programs, lambda: self._strike(name, contexts[0])))

        def agent(context: Context) -> Callable[..., Any]:
            contexts.append(context)
            agents.append(Agent(context, [subjects.pool_scope(POOL)], lambda _: self._model))
            return agents[0].run

        def executor(context: Context) -> Callable[..., Any]:
            host = ProgramHost(asyncio.get_running_loop())
            self._draining[name] = (
                Executor(context, POOL, [outside.__name__, cast.__name__], run_program=host),
                agents[0],
            )
            return self._draining[name][0].run

        services = [lambda c: Snapshotter(c, [c.home.host]).run, agent, executor]
        return await self._launch(name, services, concurrency=self._places)

    async def play(self) -> None:
        chance = self._chance
        await self._open(*["second control"] * self._has_schedule)
        run = Circumstances(self._note, self._outage, self._outage, {}, self._cuts, False, len(self._hosts) == 1)
        self._person = Operator(self._client, self.oracle, self._programs, chance, run)
        runners = {_ROOT: chance.choice((AGENT, "with_files", "with_files"))}
        runners |= {"u": "with_files", "f": FATAL} if self._has_fatal else {}
        roots = [self._planner.plan(name, runner, chance.random() < 0.3) for name, runner in runners.items()]
        if self._has_fatal and not roots[1].has_files:  # it records nothing for as long as the other takes to be parked
            roots[1].acts.insert(0, Act("step", "u.slow", seconds=8.0))
        async with background_tasks() as self._background:
            for plan in self._planner.plans.values():
                if plan.messages:
                    self._background.start_soon(self._person.deliver, plan)
            if self._timetable is not None:
                await self._timetable.add(self._client)
            for plan in roots:
                await self._submit(plan)
            if self._has_tree and chance.random() < 0.25:
                await self._stop_with_no_faults()
            await self._inject_faults()
            await self._await_recovery()
        if not self.oracle.breaches:
            self._programs.check_end(self._client.context.machine.now())
        self._check_what_is_left()

    async def _submit(self, plan: Plan) -> None:
        self._note("registered", f"{plan.name}: {plan.runner}")
        self.oracle.tasks[plan.name] = Task(plan.name)
        (source := self._root / "source").mkdir(exist_ok=True)
        place: dict[str, Any] = {"pool": POOL, "source": str(source) if plan.has_files else None}
        if plan.runner == AGENT:
            return await self._person.command(cmd.Submit, plan.name, prompt=plan.name, setup=Setup(cast.MODEL, **place))
        setup = Setup(OWN_LOOP, program=plan.runner, **place)
        return await self._person.command(cmd.Submit, plan.name, prompt="go", setup=setup, args={"plan": plan.name})

    async def _inject_faults(self) -> None:
        chance = self._chance
        self._begin_faults()
        harms = *[self._replace, self._crash_at_an_append] * 3, *[self._pause, self._partition, self._drain] * 2
        faults: list[Fault] = [partial(self._harm_one_process, harm) for harm in harms]
        faults += [self._store_outage, self._step_a_clock]
        gap = chance.choice((0.5, 1.0, 2.5))
        async with task_group() as group:
            if self._cuts:
                group.start_soon(self._in_time, self._cut)
            for _ in range(0 if self._cuts else chance.choice((0, 0, self._has_tree, 1, 2))):
                group.start_soon(self._stop_and_continue)
            for _ in range(chance.randint(1, 8)):
                await anyio.sleep(chance.expovariate(1 / gap))
                group.start_soon(chance.choice(faults))
                group.start_soon(partial(self._person.answer, truly=False))
        self._heal()

    def _step(self, host: str, seconds: float) -> None:
        super()._step(host, seconds)
        self._programs.clock_error += abs(seconds)

    def _on_cut(self) -> None:
        super()._on_cut()
        self._programs.on_cut(self._network.messages)

    async def _drain(self, name: str, process: Process) -> None:
        """A deploy."""
        self._note("drain", name)
        with anyio.move_on_after(_DRAIN_SECONDS):
            for service in self._draining.get(name, ()):
                await service.drain()
        process.scope.cancel()
        await anyio.sleep(0.05)
        process.kill()
        await anyio.sleep(self._chance.choice((0, 3)) * self._chance.random())
        await self._start(name)

    def _strike(self, name: str, context: Context) -> None:
        if self._person.has_removed_the_cause:
            return
        process = next(each for each in self._world.processes if each.context is context)
        self._note("killed_by_its_program", name)
        self._struck.add(context.worker)
        process.kill()
        self._from_outside(self._revive, name, process)

    def _from_outside(self, function: Callable[..., Any], *arguments: Any) -> None:
        """So that it is no part of the process that asks for it."""
        self._outer.run(self._background.start_soon, function, *arguments)

    async def _revive(self, name: str, process: Process) -> None:
        await self._reserve({name})
        if self._processes[name] is process:
            await anyio.sleep(0.5)
            await self._start(name)
        self._harmed.remove(name)

    def _check_deaths(self, task: Task, body: ev.Body | None) -> None:
        deaths = self._dead_holders[task.id]
        if isinstance(body, ev.LeaseExpired):
            deaths.append(task.leases.last_worker)
            is_parked = self._person.standing(task).reason.endswith("parked")
            if is_parked and task.setup.program != FATAL and self._struck >= set(deaths[-limits.DEATHS_TO_PARK :]):
                self.oracle.breach("NEVER-STUCK", f"{task.id} is parked for the deaths that another task caused")

    @property
    def _has_tree(self) -> bool:
        return any(plan.above and plan.above[0].name == _ROOT for plan in self._planner.plans.values())

    async def _stop_and_continue(self) -> None:
        with anyio.move_on_after(5):
            while self._has_tree and not self._programs.below(_ROOT):
                await anyio.sleep(0.1)
        await anyio.sleep(self._chance.expovariate(self._chance.choice((0.5, 5))))
        if self._is_stopping:
            return
        self._is_stopping, root = True, self.oracle.tasks[_ROOT]
        await self._person.command(cmd.Stop, _ROOT, scope=self._chance.choice(("exchange", "all")))
        if self._chance.random() < 0.5:
            await self._outage()
            if root.life.stopped:
                await self._person.command(cmd.Send, _ROOT, text="go on")
            self._is_stopping = False

    async def _stop_with_no_faults(self) -> None:
        """Amid faults a stop may take so long that the children end by themselves."""
        await anyio.sleep(self._chance.random())
        await self._person.command(cmd.Stop, _ROOT, scope=self._chance.choice(("exchange", "all")))
        if self.oracle.tasks[_ROOT].life.stopped:
            await self._see_the_stop_through(0.1)

    async def _see_the_stop_through(self, seconds: float) -> None:
        def at_work() -> list[str]:
            # A cut can bring back a stop. A child that it has put on hold shows the hold, though it has ended too.
            below = [task for task in self._programs.below(_ROOT) if not (task.chain.hold and task.life.is_over)]
            return [task.id for task in below if self._person.standing(task).status not in status.FINISHED]

        with anyio.move_on_after(seconds):
            while at_work():
                await anyio.sleep(0.5)
        for task_id in at_work():
            self.oracle.breach("STOPS-REACH", f"{_ROOT} is stopped, and {task_id} below it is not")
        self._note("stopped_tree", f"{len(self._programs.below(_ROOT))} below")
        await self._person.command(cmd.Send, _ROOT, text="go on")

    def _has_ended(self, task: Task) -> bool:
        is_settled = all(op.doubt_accepted for op in task.ledger.open.values())
        is_complete = self._person.standing(task).status in ("completed", "completed_with_doubts")
        return task.id == subjects.SCHEDULES or (is_complete and is_settled and task.leases.current is None)

    async def _await_recovery(self) -> None:
        began, tasks = anyio.current_time(), self.oracle.tasks
        sleeps = sum(act.seconds or 0 for plan in self._planner.plans.values() for act in plan.single_acts)
        ended_for = 0
        while ended_for < 2 and not self.oracle.breaches:  # news takes a moment to reach a root
            await anyio.sleep(0.5)
            if tasks[_ROOT].life.stopped:
                await self._see_the_stop_through(_STOP_SECONDS)
            await self._person.answer(truly=anyio.current_time() - began > 1)
            left = [self._trouble(task) for task in tasks.values() if not self._has_ended(task)]
            if self._timetable is not None and not await self._timetable.see_out(self._client):
                left.append("the schedule starts no run")
            ended_for = 0 if left else ended_for + 1
            if anyio.current_time() - began > RECOVERY_SECONDS + self._stepped + sleeps:
                for trouble in left:
                    self.oracle.breach("NEVER-STUCK", trouble)

    def _trouble(self, task: Task) -> str:
        standing = self._person.standing(task)
        return f"{task.id} is {standing.status}: {standing.reason}"
