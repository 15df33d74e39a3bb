"""Plays a transcript. tests/transcripts/ describes the steps."""

import json
import re
import shlex
from contextlib import suppress
from itertools import count
from unittest import mock

import anyio
from msgspec.structs import replace

from deadreckon import Call, tool
from deadreckon.errors import DeadreckonError
from deadreckon.projections.views import timeline
from deadreckon.runtime.context import Context
from support import holders
from support.bench import simulate
from support.remote import Remote

# These say nothing of a decision, or name a process.
SILENT = {"task_submitted", "lease_acquired", "lease_released", "tools_loaded", "policy_loaded", "recovery_finished"}
SILENT |= {"phases_recorded", "worker_ended", "lease_expired", "task_resumed", "workspace_recovered", "workspace_saved"}


def scenarios(file):
    return re.split(r"\n\n(?=# )", file.read_text().strip())


def terms(words):
    def value(text):
        with suppress(ValueError):
            return json.loads(text)
        return text

    return {name: value(text) for name, _, text in (word.partition("=") for word in words)}


def without_details(task, event):
    return re.sub(r'\{"id":(\d+),.*', r"receipt \1", timeline.describe(task, event))


def unreachable():
    raise ConnectionError("the search is down")


class Player:
    def __init__(self, bench, kind):
        self.bench, self.remote, self.setup = bench, Remote(bench), {}
        self.holder = kind(bench, self.remote, {}, [])
        self.shown, self.ledgers = 0, []

    async def play(self, scenario):
        lines = []
        for line in scenario.splitlines():
            if line.startswith(("#", ">")):
                lines.append(line)
            if line.startswith(">"):
                verb, _, rest = line[2:].partition(" ")
                closing = await self.step(verb, rest)
                lines += [*await self.news(), *closing]
        return "\n".join(lines)

    async def step(self, verb, rest):
        match verb:
            case "tool":
                name, *words = rest.split()
                self.holder.tools[name] = self.tool(name, terms(words))
            case "policy":
                self.bench.config.write_text("[policy]\n" + rest.replace("; ", "\n"))
            case "setup":
                self.setup = terms(rest.split())
            case "plan":
                turns = [[call.split() for call in turn.split("+")] for turn in rest.split(";")]
                self.holder.plan = [[(name, terms(words)) for name, *words in turn] for turn in turns]
            case "service":
                self.remote.faults += rest.split(", ")
            case "lookups":
                self.remote.lookup_faults += [unreachable] * int(rest.split()[1])
            case "crash":
                self.bench.worker.kill()
            case "wait":
                await anyio.sleep(float(rest))
            case "run" | "kill":
                return await self.run(rest)
            case _ if verb != "not":
                try:
                    await self.bench.command(verb, **terms(shlex.split(rest)))
                except DeadreckonError as error:
                    return [f"refused: {error}"]
        return []

    def tool(self, name, given):
        if (effect := given.get("effect", "external")) == "external":
            return self.remote.tool(name=name, **given)

        @tool(name=name, timeout=20, **given)
        async def local(call: Call, text: str = ""):
            await self.remote.post(call.key, effect, keyed=False)
            return "ok"

        return local

    async def run(self, kill):
        bench = self.bench
        if "t" not in bench.world.network.messages:
            self.began = bench.world.machine.now()
            await self.holder.submit(**self.setup)
        await self.holder.run(kill)
        if kill:
            return []
        task = await bench.until(lambda _: True)
        # A model states a whole turn at once, and a program only the call that it has come to.
        begun = [op for op in task.ledger.operations.values() if op.state != "intended" or op.attempts or op.request]
        ledger = [(op.id, op.tool, op.state, [attempt.outcome for attempt in op.attempts]) for op in begun]
        self.ledgers.append((bench.standing.status, ledger, self.remote.effects))
        standing = ": ".join(filter(None, (bench.standing.status, bench.standing.reason)))
        return [f"= {standing}", f"= the service has {self.remote.effects}"]

    async def news(self):
        if "t" not in self.bench.world.network.messages:
            return []
        await anyio.sleep(0.05)  # for what follows at once from a command
        task, events = await self.bench.until(lambda _: True), self.bench.events()[self.shown :]
        self.shown += len(events)
        return [
            f"{event.at - self.began:6.0f} s  {event.envelope.type:20} {without_details(task, event)}".rstrip()
            for event in events
            if event.envelope.type not in SILENT
        ]


def played(root, scenario, kind, player_of=Player):
    result = []

    async def story(bench):
        bench.settings = replace(bench.settings, config=bench.config)
        bench.hub.kill()
        bench.hub = await bench.start_hub()  # control gives its own policy to a worker over NATS
        player = player_of(bench, kind)
        result.extend((await player.play(scenario), player.ledgers))

    keys = (f"key-{n}" for n in count())  # the jitter of timers comes from them
    with mock.patch.object(Context, "new_key", lambda _: next(keys)):
        simulate(root, story)
    return result


def check(file, root, config, player_of=Player):
    today = [played(root / str(n), each, holders.Agent, player_of)[0] for n, each in enumerate(scenarios(file))]
    if config.getoption("--rewrite"):
        file.write_text("\n\n".join(today) + "\n")
    assert today == scenarios(file)
