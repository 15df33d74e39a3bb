"""One simulated run, all of it from one seed: a fleet, its tasks, a time of faults, and the recovery after it."""

import logging
import random
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import task_group
from deadreckon.config.settings import Settings
from deadreckon.errors import describe
from deadreckon.host.home import Home
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import timeline
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import subjects
from deadreckon.schemas.values import Setup
from deadreckon.services.agent.model import Answer, OnText, Request, ToolCall
from deadreckon.services.agent.service import Agent
from deadreckon.services.control.service import Control
from deadreckon.services.control.store.keys import Keys
from deadreckon.services.executor.service import Executor
from deadreckon.services.reconciler.service import Reconciler
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.storage.repository import Repository
from deadreckon.testing.simulator import clock, command_model, outside, web
from deadreckon.testing.simulator.command_model import CommandModel
from deadreckon.testing.simulator.faults import FaultOdds, FaultyConnection, FaultyNetwork
from deadreckon.testing.simulator.oracle import Oracle, holder_of
from deadreckon.testing.simulator.person import Circumstances, Person
from deadreckon.testing.simulator.program import ScriptedProgram
from deadreckon.testing.simulator.shell import SimulatedCommands, Surroundings
from deadreckon.testing.simulator.world import Process, Starter, World, world

POOL = "sim"
_LEASE_SECONDS = 2.0
_RECOVERY_SECONDS = 120.0
_TOOLS = ("keyed", "keyed", "settled", "settled", "looked_up", "bare", "approved", "read")
_HOSTS = ("a", "b")
_COUNTED = (
    "operation_unknown",
    "lease_expired",
    "evidence_recorded",
    "workspace_recovered",
    "workspace_questioned",
    "lease_regained",
    "path_left",
    "task_held",
    "request_intended",
    "command_reached",
    "reply_missed",
    "hold_met",
    "job_started",
)
COMMANDS_EVERY = 7
"""One seed in so many has tasks that act through commands."""
_NOTICED_SECONDS = 5.0

_Fault = Callable[[], Coroutine[Any, Any, None]]


@dataclass
class RunResult:
    seed: int
    breaches: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    trace: list[tuple[float, str]] = field(default_factory=list)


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
                fresh = ToolCall("", chance.choice(tools), {"text": f"{task}{len(calls)}"})
                call = chance.choice(calls) if calls and chance.random() < 0.15 else fresh
                calls.append(ToolCall(f"c{len(calls)}", call.name, call.arguments))
                turn.append(calls[-1])

    async def answer(self, request: Request, on_text: OnText) -> Answer:
        await anyio.sleep(0.2 * self._chance.random())
        if (model := self.with_commands.get(request.options["task"])) is not None:
            return model.answer(await request.messages())
        script, turn = self._scripts[request.options["task"]], request.turn or 1
        return Answer("", script[turn - 1]) if turn <= len(script) else Answer("done")


class _Scenario:
    def __init__(self, fleet: World, network: FaultyNetwork, root: Path, result: RunResult) -> None:
        self._world, self._network, self._root, self._result = fleet, network, root, result
        self._chance, self._model = network.chance, _ScriptedModel(network.chance)
        self._keys = Keys(Home(root / "hub"))
        self._repositories: dict[str, Repository] = {}
        self.oracle = Oracle(self._repository, self._chance)
        self.service = self.oracle.service
        network.on_store = self.oracle.on_store
        self._processes: dict[str, Process] = {}
        self._harmed: set[str] = set()
        self._programs: dict[str, ScriptedProgram] = {}
        self._folders: dict[str, Path] = {}
        chance = self._chance
        self._in_place, self._steps_clocks, self._cuts = (chance.random() < odds for odds in (0.25, 0.35, 0.3))
        self._hosts = _HOSTS[: 1 if self._in_place else chance.choice((1, 2, 2))]  # a folder is on one host
        # Only the boot that first sent a key can tell that its clock was set back by less than the key's age.
        self._outlasts_keys = self._steps_clocks and len(self._hosts) == 1 and chance.random() < 0.4
        apart = 5 * _LEASE_SECONDS if chance.random() < 0.15 else 0.5
        self._machines = {host: fleet.machine.skewed(chance.uniform(-apart, apart)) for host in (*self._hosts, "hub")}
        for host, machine in self._machines.items():
            machine.boot = host
        self._has_commands = result.seed % COMMANDS_EVERY == COMMANDS_EVERY - 1
        # These faults never end, since a model gives up by itself.
        next_fault = partial(chance.choice, (*web.FAULTS, *[None] * 10))
        hosts = web.Hosts(next_fault, outside.LATE_SECONDS, command_model.KEY_SECONDS, self.service.take_time)
        self._around = Surroundings(hosts, self.oracle.commands)
        self._config = root / "settings.toml" if self._has_commands else None
        if self._config is not None:
            self._config.write_text(command_model.SETTINGS)
        self._stepped = 0.0
        """By how much a timer in the log may be late."""

    def _repository(self, task: str) -> Repository:
        if task not in self._repositories:
            self._repositories[task] = Repository(self._world.store, task, self._keys.get(task))
        self._repositories[task].refresh_index(thorough=True)
        return self._repositories[task]

    def _note(self, kind: str, text: str = "") -> None:
        self._result.counts[kind] += 1
        self._result.trace.append((anyio.current_time(), f"> {kind} {text}".rstrip()))

    def _host_of(self, name: str) -> str:
        return name if name in _HOSTS else _HOSTS[0] if name in self._programs else "hub"

    async def _start(self, name: str) -> None:
        services: list[Starter] = [lambda c: Control(c).run] if name == "control" else [lambda c: Reconciler(c).run]
        if name in _HOSTS:
            services = [
                lambda c: Snapshotter(c, [c.home.host]).run,
                lambda c: Agent(c, [subjects.pool_scope(POOL)], lambda _: self._model).run,
                lambda c: Executor(c, POOL, [outside.__name__], SimulatedCommands).run,
            ]
        elif (program := self._programs.get(name)) is not None:
            services = [lambda c: partial(program.keep_running, c, lambda: not self._is_over(name))]
        host = self._host_of(name)
        settings = Settings(home=self._root / host, lease_seconds=_LEASE_SECONDS, gc_hours=0, config=self._config)
        process = self._processes[name] = await self._world.start(
            settings, *services, follows=name not in self._programs, machine=self._machines[host]
        )
        assert isinstance(process.connection, FaultyConnection)
        process.connection.worker = process.context.worker

    async def play(self) -> None:
        chance = self._chance
        outside.current.set(self.service)
        async with task_group() as starting:
            for name in ("control", "reconciler", *self._hosts):
                starting.start_soon(self._start, name)
            person = await self._world.start(Settings(home=self._root / "hub"), follows=False)
            self._client = ControlClient(person.context)
        terms = self._programs, self._cuts, self._has_commands, len(self._hosts) == 1
        run = Circumstances(self._note, self._outage, self._restart_workers, *terms)
        self._person = Person(self._client, self.oracle, chance, run)
        for task in ("t", "u")[: chance.choice((1, 1, 1, 2))]:
            await self._submit(task)
        await self._inject_faults()
        await self._await_recovery()
        self._around.raise_any_bug()
        for ended in self.oracle.tasks.values():
            self.oracle.files.check_history(ended)
        for process in self._processes.values():
            for view in process.context.log.folded():
                self.oracle.check_view(view)

    async def _submit(self, task: str) -> None:
        tools = (*_TOOLS, *["briefly_keyed" if self._outlasts_keys else "settled"] * 8 * self._steps_clocks)
        folder = None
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
        with_files = self._in_place or self._has_commands or self._chance.random() < 0.4
        self._model.plan(task, (*tools, *["append"] * 8 * with_files))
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
        chance, network = self._chance, self._network
        network.odds = FaultOdds(*(chance.choice((0, 0, 0.02, 0.15)) for _ in range(6)))
        self.service.odds_of_fault = chance.choice((0, 0.3, 0.6))
        harms = self._replace, self._crash_at_an_append, self._pause, self._partition
        crash, crash_at_an_append, pause, partition = (partial(self._harm_one_process, harm) for harm in harms)
        faults: list[_Fault] = [crash, crash, crash_at_an_append] * 2
        faults += [pause, pause, partition, partition, self._store_outage, self._person.intervene]
        long_pause = partial(self._harm_one_process, partial(self._pause, at_least=_LEASE_SECONDS))
        faults += [long_pause] * 3 * bool(self._programs)
        faults += [self._person.intervene] * 4 * self._has_commands
        extras: list[_Fault] = [self._cut] * self._cuts
        extras += [self._step_a_clock] * chance.randint(0, 2) * self._steps_clocks
        extras += [self._long_outage] * self._outlasts_keys + [self._add_a_file] * chance.randint(1, 3) * self._in_place

        async def in_time(fault: _Fault) -> None:
            await anyio.sleep(chance.expovariate(chance.choice((1.5, 0.4))))
            await fault()

        async with task_group() as group:
            if self._steps_clocks:
                group.start_soon(self._step_a_clock_in_doubt)
            if self._in_place and chance.random() < 0.5:
                group.start_soon(self._add_a_file_and_crash)
            for extra in extras:
                group.start_soon(in_time, extra)
            for _ in range(chance.randint(1, 4)):
                await anyio.sleep(chance.expovariate(1.5))
                group.start_soon(chance.choice(faults))
                group.start_soon(partial(self._person.answer, truly=False))
        network.odds, self.service.odds_of_fault = FaultOdds(), 0.0
        self._note("heal")

    async def _harm_one_process(self, harm: Callable[[str, Process], Awaitable[None]]) -> None:
        holders = set(map(holder_of, self.oracle.tasks.values()))
        healthy = sorted(self._processes.keys() - self._harmed)
        weights = [5 if self._processes[name].context.worker in holders else 1 for name in healthy]
        if healthy:
            self._harmed.add(name := self._chance.choices(healthy, weights)[0])
            await harm(name, self._processes[name])
            self._harmed.remove(name)

    async def _outage(self) -> None:
        await anyio.sleep(self._chance.uniform(0, 2.5 * _LEASE_SECONDS))

    async def _replace(self, name: str, process: Process) -> None:
        process.kill()
        self._note("crash", name)
        await anyio.sleep(0.01 + self._chance.choice((0, 1, 3)) * self._chance.random())
        if name in _HOSTS and self._chance.random() < 0.4:
            self._note("wipe", name)
            shutil.rmtree(process.context.home.workspaces, ignore_errors=True)
        alone = [each for each in self._processes if self._host_of(each) == name] == [name]
        if alone and not self._outlasts_keys and self._chance.random() < 0.3:
            self._note("reboot", name)
            self._machines[name].boot += "'"
            self._around.end_keepers(process.context.home.path)
        await self._start(name)

    async def _add_a_file(self) -> None:
        self._add_file(self._chance.choice(sorted(self._folders)))

    async def _wait_for(self, condition: Callable[[Task], object]) -> None:
        """Some moments are too short for a random time to find."""
        with anyio.move_on_after(3):
            while not any(map(condition, self.oracle.tasks.values())):
                await anyio.sleep(0.1)

    async def _add_a_file_and_crash(self) -> None:
        await self._wait_for(
            lambda t: t.program.steps_under_way or any(op.tool == "append" for op in t.ledger.in_flight)
        )
        await self._add_a_file()
        await self._harm_one_process(self._replace)

    async def _step_a_clock_in_doubt(self) -> None:
        await self._wait_for(lambda task: any(op.state == "unknown" for op in task.ledger.open.values()))
        await anyio.sleep(0.3 * self._chance.random())
        await self._step_a_clock(odds_of_all=0.8)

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

    async def _cut(self) -> None:
        """The server comes back without its newest events. With several homes, each must be there to tell."""
        await self._reserve(names := set(self._processes) if len(self._hosts) > 1 else set())
        if last := self._network.last_seq:
            first = max(1, last - self._chance.randrange(self._chance.choice((3, 10, 30))))
            self._note("cut", f"the last {last - first + 1}")
            self._network.lose(first)
            self.oracle.on_cut(self._network.messages)
        await anyio.sleep(_NOTICED_SECONDS)
        self._harmed -= names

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
        setattr(process.connection, flag, not cut)
        self._note("rejoin", name)

    async def _store_outage(self) -> None:
        self._note("store_outage")
        self._world.store.full = True
        await self._outage()
        self._world.store.full = False

    async def _restart_workers(self) -> None:
        for name in (*self._hosts, *self._programs):
            self._note("restart", name)
            self._processes[name].kill()
            await self._start(name)
        await anyio.sleep(3 * _LEASE_SECONDS)

    def _is_over(self, task_id: str) -> bool:
        task, now = self.oracle.tasks[task_id], self._client.context.machine.now()
        return task.life.is_closed and status.standing(task, now).status in status.FINISHED and not task.ledger.open

    def _has_failed(self, task: Task) -> bool:
        """A program's run ends on an error of its own or a full store, and the next goes on."""
        if task.life.failure is None:
            return False
        is_passing = task.life.failure.phase == "program" or "it is full" in task.life.failure.reason
        return not (task.id in self._programs and is_passing)

    async def _await_recovery(self) -> None:
        began, tasks = anyio.current_time(), self.oracle.tasks
        while not all(map(self._is_over, tasks)) and not self.oracle.breaches:
            await anyio.sleep(0.5)
            await self._person.finish_forks()
            await self._person.answer(truly=anyio.current_time() - began > 1)
            is_late = anyio.current_time() - began > _RECOVERY_SECONDS + self._stepped
            for task in tasks.values():
                if (is_late and not self._is_over(task.id)) or self._has_failed(task):
                    standing = status.standing(task, self._client.context.machine.now())
                    self.oracle.breach("NEVER-STUCK", f"{task.id} is {standing.status}: {standing.reason}")


class _BugCollector(logging.Handler):
    def __init__(self, result: RunResult) -> None:
        super().__init__()
        self._result = result

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self._result.breaches.append(f"a service hit a bug: {self.format(record)}")


def simulate(seed: int, root: Path, *, trace: bool = False) -> RunResult:
    """`root` is an empty folder for the hosts' homes."""
    result, network = RunResult(seed), FaultyNetwork(random.Random(seed))
    runs: list[_Scenario] = []

    async def main() -> None:
        async with world(seed, network) as fleet:
            runs.append(_Scenario(fleet, network, root, result))
            with anyio.fail_after(10 * _RECOVERY_SECONDS):
                await runs[0].play()
            result.counts["seconds"] += round(anyio.current_time())

    logger, bugs = logging.getLogger("deadreckon"), _BugCollector(result)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(bugs)
    try:
        clock.run(main)
    except Exception as error:
        result.breaches.append(f"the run ended with {describe(error)}")
        if trace:
            logging.getLogger().exception("the run ended")
    finally:
        logger.removeHandler(bugs)
        logger.propagate = propagated
    oracle = runs[0].oracle
    result.breaches[:0] = oracle.breaches
    result.counts.update(network.injected, events=len(oracle.stored), effects=len(runs[0].service.effects))
    result.counts.update(event.envelope.type for *_, event in oracle.stored if event.envelope.type in _COUNTED)
    for at, task, event in oracle.stored if trace else ():
        head = event.envelope
        line = f"{head.task} {head.n:>3} {head.type:<21}{timeline.describe(task, event)}"
        result.trace.append((at, line.replace(str(root), "").rstrip()))
    result.trace = sorted(result.trace, key=lambda each: each[0]) if trace else []
    return result
