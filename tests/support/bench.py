"""The real services over the in-memory log, store and clock."""

import asyncio
import dataclasses
import functools
import inspect
import json
import secrets
import sys
from types import ModuleType

import anyio
from msgspec.structs import replace

from deadreckon.bus.ports import NoAnswer
from deadreckon.client import last_checks
from deadreckon.client.control import ControlClient
from deadreckon.client.hosting import ProgramHost
from deadreckon.config.settings import Settings
from deadreckon.projections.decide import status
from deadreckon.projections.views import inbox
from deadreckon.schemas import commands, envelope, subjects
from deadreckon.schemas.values import Retention, Setup
from deadreckon.schemas.work import Clean, Cleaned
from deadreckon.services.agent.model import Answer, PastReply, ToolCall
from deadreckon.services.agent.service import Agent
from deadreckon.services.control.service import Control
from deadreckon.services.executor.service import Executor
from deadreckon.services.projector.service import Projector
from deadreckon.services.reconciler.service import Reconciler
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.snapshots import tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.testing.simulator import clock
from deadreckon.testing.simulator.world import world

PATIENCE = 3600


class Bench:
    """One task, "t", and workers that the test starts and kills."""

    def __init__(self, made, root):
        self.world, self.root = made, root
        self.workspace, self.config = root / "workspace", root / "deadreckon.toml"
        self.settings = Settings(home=root / "home", actor="tester")
        self.script, self.requests, self.summaries = [], [], []
        self.scripts_by_prompt = {}
        self.worker = self.projector = None
        self.module = ModuleType(f"bench_tools_{secrets.token_hex(4)}")

    async def open(self):
        self.workspace.mkdir(parents=True)
        self.hub = await self.start_hub()
        self.user = await self.world.start(self.settings)

    async def start_hub(self):
        return await self.world.start(self.settings, lambda c: Control(c).run, lambda c: Reconciler(c).run)

    def deploy(self, *tools):
        """The tools that the next worker finds."""
        sys.modules[self.module.__name__] = self.module = ModuleType(self.module.__name__)
        vars(self.module).update({tool.name: tool for tool in tools})

    async def answer(self, request, on_text):
        messages = await request.messages()
        if request.turn is None:
            self.summaries.append(messages[0])
            return Answer("Send the report next.")
        self.requests.append((request.turn, messages))
        reply = self.scripts_by_prompt.get(messages[0], self.script)[request.turn - 1]
        reply = await reply(messages) if callable(reply) else reply
        calls = [ToolCall(f"c{request.turn}_{i}", c["tool"], c["args"]) for i, c in enumerate(reply.get("calls", ()))]
        return Answer(reply.get("text", ""), calls)

    async def submit(self, script, *tools, workspace=False, task="t", **setup):
        self.script = list(script)
        self.deploy(*tools)
        setup = Setup(
            "script:bench",
            tools=(self.module.__name__,) if tools else (),
            workspace=str(self.workspace) if workspace else None,
            config=str(self.config),
            **setup,
        )
        await self.command("submit", task=task, prompt="do it", setup=setup)

    async def command(self, name, /, actor="tester", task="t", **fields):
        client = ControlClient(dataclasses.replace(self.user.context, settings=replace(self.settings, actor=actor)))
        return await client.command(commands.COMMANDS[name], task, **fields)

    async def start_worker(self, host="home"):
        self.worker = await self.world.start(
            replace(self.settings, home=self.root / host),
            lambda c: Snapshotter(c).run,
            lambda c: Agent(c, open_model=lambda _: self).run,
            lambda c: Executor(c).run,
            scope="t",
        )
        return self.worker

    async def join_pool(self, host, *tools, pool="p", skew=0.0, **settings):
        """A pool's worker. Its executor is at `.executor`."""
        name = f"bench_tools_{secrets.token_hex(4)}"
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({tool.name: tool for tool in tools})
        executors, programs = [], ProgramHost(asyncio.get_running_loop())

        def executor(context):
            executors.append(Executor(context, pool, [name] if tools else [], run_program=programs))
            return executors[0].run

        self.worker = await self.world.start(
            replace(self.settings, home=self.root / host, **settings),
            lambda c: Snapshotter(c, [c.home.host]).run,
            lambda c: Agent(c, [subjects.pool_scope(pool)], lambda _: self).run,
            executor,
            skew=skew,
        )
        self.worker.executor = executors[0]
        return self.worker

    def holders(self, task="t"):
        return [event.body.worker for event in self.events(task) if event.envelope.type == "lease_acquired"]

    def kill_at(self, moment, event_type, count=1):
        """Kill the current worker around its append of this event."""
        worker, seen = self.worker, []

        def hook(*point):
            seen.append(point)
            if seen.count((moment, event_type)) == count:
                worker.kill()

        worker.connection.on_append.append(hook)

    def lose_acknowledgements(self, process):
        def hook(moment, _):
            if moment == "after":
                raise NoAnswer("the acknowledgement was lost")

        process.connection.on_append.append(hook)

    async def until(self, condition, task="t"):
        with anyio.move_on_after(PATIENCE):
            async with self.user.context.log.open(task) as log:
                while not condition(log.state):
                    await log.changed(log.state.chain.seq, 1)
                self.task = log.state
                return log.state
        raise AssertionError(f"it never came about; the last events are {self.types(task)[-12:]}")

    async def death(self):
        await self.until(lambda _: not self.worker.connection.up)

    async def rest(self, task="t"):
        """Wait until the task has ended or needs a person, and return its status."""

        def rests(task):
            now = self.world.machine.now()
            return not status.is_busy(task, now) and status.standing(task, now).status not in ("running", "waiting")

        await self.until(rests, task)
        return self.standing.status

    async def run(self, script, *tools, **setup):
        await self.submit(script, *tools, **setup)
        await self.start_worker()
        return await self.rest()

    async def last_checks(self, task="t"):
        """As the process that a `run` leaves behind does. Returns the status after them."""
        context = self.user.context
        while (at := await last_checks.make_due(context, task)) is not None:
            await anyio.sleep(max(at - context.machine.now(), 0.1))
        return await self.rest(task)

    async def restart(self, host="home", **resume):
        """As `resume` does after a kill."""
        self.worker.kill()
        await self.command("resume", **resume)
        await self.start_worker(host)
        return await self.rest()

    async def export(self, snapshot, task="t"):
        """A cold restore to a new folder."""
        folder = self.root / f"export-{secrets.token_hex(4)}"

        def write(repository):
            repository.refresh_index()
            manifest = tree.load_manifest(repository, snapshot.id)
            restore(repository, folder, manifest, None, StatCache(), Exclusions(), Progress())

        await self.user.context.with_repository(task, "read", write)
        return folder

    async def gc(self, dry_run=False, scrub=False, **rules):
        retention = Retention(**{"keep_last": 1, "keep_days": 0, "grace_seconds": 0} | rules)
        return await ControlClient(self.user.context).ask_control(Clean("t", retention, None, dry_run, scrub), Cleaned)

    async def sql(self, query):
        if self.projector is None:
            self.projector = await self.world.start(self.settings, lambda context: Projector(context).run)
        return (await ControlClient(self.user.context).sql(query))[1]

    @property
    def standing(self):
        return status.standing(self.task, self.world.machine.now())

    @property
    def inbox(self):
        return inbox.items(self.task, self.world.machine.now())

    @property
    def ledger(self):
        return [(op.tool, op.state, len(op.attempts)) for op in self.task.ledger.operations.values()]

    def events(self, task="t"):
        return [envelope.decode(stored.data) for stored in self.world.network.messages[task]]

    def types(self, task="t"):
        return [json.loads(stored.data)["type"] for stored in self.world.network.messages[task]]

    def results(self):
        """Every tool result in the model's last request."""
        return [
            call.result for message in self.requests[-1][1] if isinstance(message, PastReply) for call in message.calls
        ]

    def heard(self):
        """Everything else that the last request told the model."""
        return "\n".join(message for message in self.requests[-1][1] if isinstance(message, str))


async def rewrite_history(bench, change):
    """Stop everything, replace the task's messages, and start again with no caches."""
    for process in bench.world.processes:
        process.kill()
    messages = change([event.data for event in bench.events()])
    bench.world.network.messages, bench.world.network.last_seq = {None: []}, 0
    for data in messages:
        bench.world.network.store("t", data)
    await bench.start_hub()
    bench.user = await bench.world.start(bench.settings)


def simulate(root, story, seed=0):
    async def main():
        async with world(seed) as made:
            bench = Bench(made, root)
            await bench.open()
            await story(bench)

    clock.run(main)


def simulated(test):
    """Runs `async def test(bench, ...)` on virtual time."""

    @functools.wraps(test)
    def run(tmp_path, caplog, **arguments):
        simulate(tmp_path, lambda bench: test(bench, **arguments))
        assert not [record.getMessage() for record in caplog.records if record.exc_info]

    extra = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("tmp_path", "caplog")]
    run.__signature__ = inspect.Signature([*extra, *list(inspect.signature(test).parameters.values())[1:]])
    del run.__wrapped__
    return run
