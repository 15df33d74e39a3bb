"""Decisions about commands as text, with what the model is told on the lines that begin with `|`.

The steps are those of test_transcripts.py, and these. The commands' language is in testing/simulator/shell.py.

    shell [repeat_of=OP] [timeout=S] COMMAND   the model's next turn. With none left, it answers
    job [repeat_of=OP] COMMAND                 the same, with start_job
    call TOOL NAME=VALUE...                    the same, with any tool
    hosts NAME TOML                            a [hosts] table. With no TOML it goes
    exposed                                    the settings file lies in the workspace
    web FAULT, FAULT...                        what meets the hosts' next writes. See testing/simulator/web.py
    run [SECONDS]                              for that long, or until the task ends or needs a person
    kill before|after EVENT N                  around the worker's Nth append of this type
    reboot                                     a crash that takes the jobs too
    rewind OP, fork OP                         to the moment before the model asked for it. The fork is named u
    task ID                                    the task that the next steps are about
    lose EVENT                                 the log loses the last event of this type, and all after it
"""

import pickle
import re
from pathlib import Path

import anyio
import pytest

from deadreckon.client.control import ControlClient
from deadreckon.projections.decide import reconciliation
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Fork
from deadreckon.services.agent.model import Answer, PastReply, ToolCall
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.testing.simulator.shell import SimulatedCommands, Surroundings, Witness
from deadreckon.testing.simulator.web import Hosts
from support import holders, transcripts
from support.transcripts import terms

FILES = sorted(Path(__file__).parent.glob("commands/*.txt"))
SILENT = transcripts.SILENT | {"model_replied", "request_intended", "exchange_closed", "history_inherited"}
SILENT |= {"message_sent", "evidence_recorded", "task_stalled"}


def said(task, event):
    body, op = event.body, task.ledger.operations.get(getattr(event.body, "op", None))
    is_result = event.envelope.type in ("operation_confirmed", "operation_failed") and not op.write
    if event.envelope.type in SILENT or (is_result and not op.reason):
        return None
    if op is None:
        return getattr(body, "job", None) or ""
    if event.envelope.type == "attempt_started":
        return f"{op.id} {op.title} {op.args.value.get('command', '')}"
    details = (getattr(body, name, None) for name in ("step", "verdict", "evidence", "reason", "how", "by"))
    address = [body.address.name or "anywhere"] if hasattr(body, "address") else []
    return " ".join(
        [op.id, *filter(None, () if is_result or "cancelled" in event.envelope.type else details), *address]
    )


class Player(transcripts.Player):
    def __init__(self, bench, kind):
        super().__init__(bench, kind)
        self.faults, self.turns, self.tables, self.told, self.heard = [], [], {}, [], []
        self.hosts = Hosts(lambda: self.faults.pop(0) if self.faults else None, late_seconds=5, key_seconds=600)
        self.around, self.task, self.shown = Surroundings(self.hosts, Witness()), "t", {"t": 0, "u": 0}
        self.began = bench.world.machine.now()

    async def answer(self, request, on_text):
        heard = []
        for message in (await request.messages())[1:]:
            heard += [(call.id, call.result) for call in message.calls] if isinstance(message, PastReply) else [message]
        news = [each for n, each in enumerate(heard) if self.heard[n : n + 1] != [each]]
        lines = [line for each in news for line in (each if isinstance(each, str) else each[1]).splitlines() if line]
        self.heard = heard
        self.told += [(len(self.bench.events(self.task)), f"          | {line}") for line in lines]
        return Answer("", [ToolCall(f"c{len(self.told)}", *self.turns.pop(0))]) if self.turns else Answer("done")

    async def step(self, verb, rest):
        bench = self.bench
        match verb:
            case "shell" | "job":
                options, command = re.fullmatch(r"((?:\w+=\S+ )*)(.*)", rest).groups()
                self.turns.append(
                    ("start_job" if verb == "job" else verb, terms(options.split()) | {"command": command})
                )
            case "call":
                self.turns.append((rest.split()[0], terms(rest.split()[1:])))
            case "hosts" | "policy":
                name, _, text = rest.partition(" ") if verb == "hosts" else ("", "", rest)
                self.tables[f'[hosts."{name}"]' if name else "[policy]"] = text.replace("; ", "\n")
                bench.config.write_text("\n".join(f"{head}\n{body}" for head, body in self.tables.items() if body))
            case "exposed":
                bench.config.symlink_to(bench.workspace / "settings.toml")
            case "web":
                self.faults += rest.split(", ")
            case "reboot":
                bench.worker.kill()
                self.around.end_keepers(bench.settings.home)
            case "task":
                self.task = rest
            case "rewind" | "fork" | "lose":
                await self.go_back(verb, rest)
            case "tool" | "service" | "setup" | "crash" | "wait" | "run" | "kill":
                return await super().step(verb, rest)
            case _:
                return await super().step(verb, f"{rest} task={self.task}")
        return []

    async def go_back(self, verb, rest):
        bench = self.bench
        if verb == "lose":
            self.shown["t"] = max(n for n, name in enumerate(bench.types()) if name == rest)
            bench.world.network.lose(bench.world.network.messages["t"][self.shown["t"]].seq)
            return await anyio.sleep(5)
        task = await bench.until(lambda task: verb == "fork" or task.leases.current is None)
        at = task.ledger.operations[rest].intended_n - 1
        if verb == "rewind":
            return await bench.command("rewind", to=at)
        self.task = "u"
        return await ControlClient(bench.user.context).ask_control(Fork("t", at, "u"), type(None))

    async def run(self, until):
        bench, tools = self.bench, self.holder.tools.values()
        if "t" not in bench.world.network.messages:
            await bench.submit([], workspace=True, pool="p", **self.setup)
        if bench.worker is None or not bench.worker.connection.up:
            bench.deploy(*tools)
            bench.worker = await bench.world.start(
                bench.settings,
                lambda c: Snapshotter(c, [c.home.host]).run,
                lambda c: Agent(c, [subjects.pool_scope("p")], lambda _: self).run,
                lambda c: Executor(c, "p", [bench.module.__name__] if tools else [], SimulatedCommands).run,
            )
        if until.isdecimal():
            await anyio.sleep(int(until) - 0.5)
            return []
        if until:
            moment, event_type, count = until.split()
            bench.kill_at(moment, event_type, int(count))
            await bench.death()
            return []
        await bench.rest(self.task)
        self.check_that_its_state_can_be_saved()
        effects = [each.request.body for each in self.hosts.arrivals if each.is_effect] + self.remote.effects
        standing = ": ".join(filter(None, (bench.standing.status, bench.standing.reason)))
        return [f"= {standing}", f"= the hosts have {effects}"]

    def check_that_its_state_can_be_saved(self):
        straight, saved = Task(self.task), Task(self.task)
        for stored in self.bench.world.network.messages[self.task]:
            chain.accept(straight, stored.seq, stored.data)
            chain.accept(saved := pickle.loads(pickle.dumps(saved)), stored.seq, stored.data)
        assert (saved.ledger, saved.memory) == (straight.ledger, straight.memory)

    async def news(self):
        if not self.bench.world.network.messages.get(self.task):
            return []
        await anyio.sleep(0.01)
        task, events = await self.bench.until(lambda _: True, self.task), self.bench.events(self.task)
        lines, self.told = self.told, []
        for event in events[self.shown[self.task] :]:
            if (text := said(task, event)) is not None:
                line = f"{event.at - self.began:6.0f} s  {event.envelope.type:20} {text}"
                lines.append((event.envelope.n - 0.5, line.rstrip()))
        self.shown[self.task] = len(events)
        return [line for _, line in sorted(lines, key=lambda each: each[0])]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_decisions_and_the_words_are_as_written(file, tmp_path, request, caplog):
    transcripts.check(file, tmp_path, request.config, Player)
    assert not [record.getMessage() for record in caplog.records if record.exc_info]


@pytest.mark.slow
def test_a_safe_repeat_that_never_succeeds_is_put_to_a_person_in_the_end(tmp_path):
    steps = f"> web {', '.join(['503'] * 200)}\n> job PUT api/file a tries=200\n> call sleep seconds=300\n> run"
    lines = transcripts.played(tmp_path, steps, holders.Agent, Player)[0].splitlines()
    assert sum("attempt_started" in line and " op-2 " in line for line in lines) == 100
    assert lines[-2].startswith("= needs_decision: op-2")


def test_many_replies_that_nobody_waited_for_are_guarded_and_do_not_fill_the_context(tmp_path):
    command = " ; ".join(f"POST api/{n} a wait=0.1" for n in range(30))
    steps = f"> web {', '.join(['slow'] * 30)}\n> shell {command}\n> shell POST api/29 a\n> run"
    text = transcripts.played(tmp_path, steps, holders.Agent, Player)[0]
    assert (text.count("Its reply:"), text.count("More requests")) == (20, 1)
    assert text.endswith(str(["a"] * 30))


def test_the_requests_of_a_long_command_are_all_verified_and_a_decision_looks_at_few(tmp_path, monkeypatch):
    steps_of, most = reconciliation.steps, []
    monkeypatch.setattr(reconciliation, "steps", lambda *a: most.append(len(found := [*steps_of(*a)])) or iter(found))
    command = " && ".join(f"POST api/{n} a" for n in range(20))
    steps = f'> hosts api key_header = "Key"; lookup = {{ url = "https://api/{{key}}" }}\n> shell {command}\n> run'
    text = transcripts.played(tmp_path, steps, holders.Agent, Player)[0]
    assert (text.count("lookup_finished"), max(most)) == (20, 8)
