"""A run whose tasks act through tools or commands: the tasks, a time of faults, and the recovery after it."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from deadreckon.concurrency.groups import task_group
from deadreckon.projections.decide import last_checks, status
from deadreckon.projections.state import losses
from deadreckon.projections.state.task import Task
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import subjects
from deadreckon.schemas.values import Setup
from deadreckon.services.agent.model import Answer, OnText, Request, ToolCall
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.testing.simulator import awkward, command_model, outside, web
from deadreckon.testing.simulator.command_model import CommandModel
from deadreckon.testing.simulator.deployment import (
    HOSTS,
    LEASE_SECONDS,
    POOL,
    RECOVERY_SECONDS,
    Deployment,
    Fault,
    RunResult,
)
from deadreckon.testing.simulator.faults import FaultyNetwork
from deadreckon.testing.simulator.person import CHANGED_MEANWHILE, Circumstances, Person
from deadreckon.testing.simulator.program import ScriptedProgram
from deadreckon.testing.simulator.shell import SimulatedCommands, Surroundings
from deadreckon.testing.simulator.slow_snapshots import Slowness, SlowSnapshotter
from deadreckon.testing.simulator.world import World

_TOOLS = ("keyed", "keyed", "settled", "settled", "looked_up", "bare", "approved", "read")
COMMANDS_EVERY = 7
"""One seed in so many has tasks that act through commands."""


_AWKWARD_TOOLS = ("by_content", "by_content", "batched", "batched", "only_once")


def is_awkward(seed: int) -> bool:
    return seed % COMMANDS_EVERY == 3


def has_commands(seed: int) -> bool:
    return seed % COMMANDS_EVERY == COMMANDS_EVERY - 1


class _ScriptedModel:
    """Scripted. Now and then it asks again for what it has asked before."""

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._scripts: dict[str, list[list[ToolCall]]] = {}
        self.with_commands: dict[str, CommandModel] = {}

    def plan(self, task: str, tools: tuple[str, ...]) -> None:
        chance, calls = self._chance, list[ToolCall]()
        self._scripts[task] = [[] for _ in range(chance.randint(1, 3))]
        for turn in self._scripts[task]:
            for _ in range(chance.choice((1, 1, 2))):
                fresh = ToolCall("", name := chance.choice(tools), awkward.arguments(name, f"{task}{len(calls)}"))
                call = chance.choice(calls) if calls and chance.random() < 0.15 else fresh
                calls.append(ToolCall(f"c{len(calls)}", call.name, call.arguments))
                turn.append(calls[-1])

    async def answer(self, request: Request, on_text: OnText) -> Answer:
        await anyio.sleep(0.2 * self._chance.random())
        if (model := self.with_commands.get(request.options["task"])) is not None:
            return model.answer(await request.messages())
        script, turn = self._scripts[request.options["task"]], request.turn or 1
        return Answer("", script[turn - 1]) if turn <= len(script) else Answer("done")


class Scenario(Deployment):
    def __init__(self, fleet: World, network: FaultyNetwork, root: Path, result: RunResult) -> None:
        super().__init__(fleet, network, root, result)
        self._model = _ScriptedModel(network.chance)
        self._programs: dict[str, ScriptedProgram] = {}
        self._folders: dict[str, Path] = {}
        chance = self._chance
        self._in_place, self._steps_clocks, self._cuts = (chance.random() < odds for odds in (0.25, 0.35, 0.3))
        self._hosts = HOSTS[: 1 if self._in_place else chance.choice((1, 2, 2))]  # a folder is on one host
        # Only the boot that first sent a key can tell that its clock was set back by less than the key's age.
        self._outlasts_keys = self._steps_clocks and len(self._hosts) == 1 and chance.random() < 0.4
        self._set_clocks_apart()
        self._slowness = Slowness(result.seed)
        self._has_commands = has_commands(result.seed)
        # These faults never end, since a model gives up by itself.
        next_fault = partial(chance.choice, (*web.FAULTS, *[None] * 10))
        hosts = web.Hosts(next_fault, outside.LATE_SECONDS, command_model.KEY_SECONDS, self.service.take_time)
        self._around = Surroundings(hosts, self.oracle.commands)
        self._config = root / "settings.toml" if self._has_commands else None
        if self._config is not None:
            self._config.write_text(command_model.SETTINGS)

    def _host_of(self, name: str) -> str:
        return HOSTS[0] if name in self._programs else super()._host_of(name)

    def _may_reboot(self, name: str) -> bool:
        return super()._may_reboot(name) and not self._outlasts_keys

    def _reboot(self, name: str) -> None:
        super()._reboot(name)
        self._around.end_keepers(self._processes[name].context.home.path)

    async def _start(self, name: str) -> None:
        services = self._shared_service(name)
        if name in HOSTS:
            services = [
                lambda c: SlowSnapshotter(c, self._slowness).run,
                lambda c: Agent(c, [subjects.pool_scope(POOL)], lambda _: self._model).run,
                lambda c: Executor(c, POOL, [outside.__name__, awkward.__name__], SimulatedCommands).run,
            ]
        elif (program := self._programs.get(name)) is not None:
            services = [lambda c: partial(program.keep_running, c, lambda: not self._is_over(name))]
        await self._launch(name, services, follows=name not in self._programs, config=self._config)

    async def play(self) -> None:
        chance = self._chance
        await self._open()
        terms = self._programs, self._cuts, self._has_commands, len(self._hosts) == 1, self._has_each_home_told
        run = Circumstances(self._note, self._outage, self._restart_workers, *terms)
        self._person = Person(self._client, self.oracle, chance, run)
        for task in ("t", "u")[: chance.choice((1, 1, 1, 2))]:
            await self._submit(task)
        await self._inject_faults()
        await self._await_recovery()
        self._around.raise_any_bug()
        self._check_what_is_left()

    async def _submit(self, task: str) -> None:
        tools = (*_TOOLS, *["briefly_keyed" if self._outlasts_keys else "settled"] * 8 * self._steps_clocks)
        tools, folder = _AWKWARD_TOOLS if is_awkward(self._result.seed) else tools, None
        self.oracle.tasks[task] = Task(task)
        if self._in_place:
            (folder := self._folders.setdefault(task, self._root / f"folder of {task}")).mkdir()
            self._note("in_place", task)
            self._add_file(task)
        if self._has_commands:
            self._note("commands", task)
            # Where the log may have lost a command's connections, only the same command is held.
            self._model.with_commands[task] = CommandModel(
                self._chance, task, self.oracle.commands.meant_again, may_reword_connections=not self._cuts
            )
        elif self._chance.random() < 0.3:
            self._programs[task] = ScriptedProgram(self._chance, task, tools, folder)
            self._note("program", task)
            return await self._start(task)
        is_slow = self._slowness.is_slow
        with_files = self._in_place or self._has_commands or is_slow or self._chance.random() < 0.4
        self._model.plan(task, (*tools, *["append"] * 8 * with_files, *["read"] * 8 * is_slow))
        (source := self._root / "source").mkdir(exist_ok=True)
        place: dict[str, Any] = {"workspace": str(folder)} if folder else {"source": str(source)} if with_files else {}
        setup = Setup("script:sim", {"task": task}, pool=POOL, **place)
        return await self._person.command(cmd.Submit, task, prompt="go", setup=setup)

    def _add_file(self, task: str) -> None:
        self._note("file_added", task)
        path = self._folders[task] / f"note {self._result.counts['file_added']}"
        self.oracle.files.add(task, path, self._root)

    async def _inject_faults(self) -> None:
        """Each run has only some kinds of fault, since all at once would hide what one alone brings out."""
        chance = self._chance
        self._begin_faults()
        harms = self._replace, self._crash_at_an_append, self._pause, self._partition
        crash, crash_at_an_append, pause, partition = (partial(self._harm_one_process, harm) for harm in harms)
        faults: list[Fault] = [crash, crash, crash_at_an_append] * 2
        faults += [pause, pause, partition, partition, self._store_outage, self._person.intervene]
        long_pause = partial(self._harm_one_process, partial(self._pause, at_least=LEASE_SECONDS))
        faults += [long_pause] * 3 * bool(self._programs)
        faults += [self._person.intervene] * 4 * self._has_commands
        extras: list[Fault] = [self._cut] * self._cuts
        extras += [self._step_a_clock] * chance.randint(0, 2) * self._steps_clocks
        extras += [self._long_outage] * self._outlasts_keys + [self._add_a_file] * chance.randint(1, 3) * self._in_place

        async with task_group() as group:
            if self._steps_clocks:
                group.start_soon(self._step_a_clock_in_doubt)
            if self._in_place and chance.random() < 0.5:
                group.start_soon(self._add_a_file_and_crash)
            if self._slowness.is_slow:
                group.start_soon(self._strike_around_slow_files, faults)
            for extra in extras:
                group.start_soon(self._in_time, extra)
            for _ in range(chance.randint(1, 4)):
                await anyio.sleep(chance.expovariate(1.5))
                group.start_soon(chance.choice(faults))
                group.start_soon(partial(self._person.answer, truly=False))
        self._heal()

    async def _add_a_file(self) -> None:
        self._add_file(self._chance.choice(sorted(self._folders)))

    async def _wait_for(self, condition: Callable[[Task], object], seconds: float = 3) -> None:
        """Some moments are too short for a random time to find."""
        with anyio.move_on_after(seconds):
            while not any(map(condition, self.oracle.tasks.values())):
                await anyio.sleep(0.1)

    async def _add_a_file_and_crash(self) -> None:
        await self._wait_for(
            lambda t: t.program.steps_under_way or any(op.tool == "append" for op in t.ledger.in_flight)
        )
        await self._add_a_file()
        await self._harm_one_process(self._replace)

    async def _strike_around_slow_files(self, faults: list[Fault]) -> None:
        """A fault while they are first taken, then a wipe, and a fault during the restore."""

        def is_pending(task: Task) -> bool:
            return task.leases.current is not None and task.leases.current.pending is not None

        async def strike() -> None:
            await self._wait_for(is_pending, 3 * LEASE_SECONDS)
            await anyio.sleep(self._chance.random())
            await self._chance.choice((*faults, self._person.intervene))()

        if self._chance.random() < 0.5:
            await strike()
        await self._wait_for(lambda task: task.files.snapshot, 10 * LEASE_SECONDS)
        await anyio.sleep(0.3 * self._chance.random())
        await self._harm_one_process(partial(self._replace, odds_of_wipe=1))
        if self._chance.random() < 0.5:
            await strike()

    async def _step_a_clock_in_doubt(self) -> None:
        await self._wait_for(lambda task: any(op.state == "unknown" for op in task.ledger.open.values()))
        await anyio.sleep(0.3 * self._chance.random())
        await self._step_a_clock(odds_of_all=0.8)

    async def _long_outage(self) -> None:
        """The workers are down for longer than a key lasts, and the clocks then say that they were not."""
        await self._reserve(names := {*self._hosts, *self._programs})
        self._note("long_outage")
        for name in sorted(names):
            self._processes[name].kill()
        await anyio.sleep(seconds := outside.BRIEF_KEY_SECONDS * self._chance.uniform(1, 1.1))
        for host in self._machines:
            self._step(host, -seconds * 0.5)
        for name in sorted(names):
            await self._start(name)
        self._harmed -= names

    async def _restart_workers(self) -> None:
        for name in (*self._hosts, *self._programs):
            self._note("restart", name)
            self._processes[name].kill()
            await self._start(name)
        await anyio.sleep(3 * LEASE_SECONDS)

    def _has_failed(self, task: Task) -> bool:
        """A program's run ends on an error of its own or a full store, and the next goes on."""
        if task.life.failure is None or CHANGED_MEANWHILE in task.life.failure.reason:
            return False
        is_passing = task.life.failure.phase == "program" or "it is full" in task.life.failure.reason
        return not (task.id in self._programs and is_passing)

    def _has_each_home_told(self, task: Task) -> bool:
        """Of the claims that the log has lost. While it is broken, none can."""
        homes = (process.context.log.marks for process in self._processes.values())
        return not (task.readable and any(marks and losses.missing(task, marks.attempts(task.id)) for marks in homes))

    def _is_over(self, task_id: str) -> bool:
        task = self.oracle.tasks[task_id]
        owes_check = is_awkward(self._result.seed) and task.setup.pool and last_checks.next_at(task)
        return super()._is_over(task_id) and not owes_check

    async def _await_recovery(self) -> None:
        began, tasks = anyio.current_time(), self.oracle.tasks
        while not all(map(self._is_over, tasks)) and not self.oracle.breaches:
            await anyio.sleep(0.5)
            await self._person.finish_forks()
            await self._person.answer(truly=anyio.current_time() - began > 1)
            is_late = anyio.current_time() - began > RECOVERY_SECONDS + self._stepped
            for task in tasks.values():
                if (is_late and not self._is_over(task.id)) or self._has_failed(task):
                    standing = status.standing(task, self._client.context.machine.now())
                    self.oracle.breach("NEVER-STUCK", f"{task.id} is {standing.status}: {standing.reason}")
