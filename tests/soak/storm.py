"""Keeps tasks flowing and answers their questions, while it kills, pauses and wipes."""

import itertools
import json
import os
import random
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import anyio

from deadreckon.client import files
from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import background_tasks, task_group
from deadreckon.config import settings
from deadreckon.errors import DeadreckonError, Unavailable
from deadreckon.projections.decide import status
from deadreckon.projections.views import inbox
from deadreckon.runtime.connection import connect
from deadreckon.schemas import commands as cmd
from deadreckon.schemas.values import Setup
from soak import fleet as processes
from soak import plans
from soak.fleet import HOMES, LEASE_SECONDS, POOL, WORKERS
from soak.judges import Record
from soak.tools import FRESH_SECONDS
from support.rig import lives

# Dealt like cards, so that each run of 200 has them all. The servers are few because each stops all work for seconds.
DECK = {
    "worker": 140,
    "ambush": 16,
    "wipe": 6,
    "pause": 16,
    "agent": 8,
    "control": 5,
    "reconciler": 5,
    "nats": 3,
    "s3": 1,
}
_PATIENCE_SECONDS = 90
_AWAKE_SECONDS = 10


class Storm:
    def __init__(self, fleet, receiver, model, client, seed):
        self._fleet, self._client, self._seed, self._chance = fleet, client, seed, random.Random(seed)
        self.record, self._receiver = Record(plans=model.plans, effects=receiver.effects), receiver
        self._counts, self._log = self.record.counts, client.context.log
        self._under_way, self._numbers, self._wiped_at, self._woke_at = {}, itertools.count(), {}, {}
        self._calm, self._began = False, time.monotonic()

    async def play(self, kills, rate, tasks, deck):
        self._log.on_event.append(self._note_shown)
        async with self._log.following(), background_tasks() as background:
            background.start_soon(self._report)
            async with task_group() as group:
                for _ in range(tasks):
                    group.start_soon(self._flow)
                await self._rage(kills, rate, deck, group)
                self._calm, self._counts["storm_seconds"] = True, round(time.monotonic() - self._began)
                group.cancel_scope.deadline = anyio.current_time() + _PATIENCE_SECONDS
            for task in self._under_way.values():
                self.record.mishaps.append(f"{task.id} is stuck: {status.standing(task, time.time())}")
            await self._gather()
        self._counts["seconds"] = round(time.monotonic() - self._began)

    def _note_shown(self, stored):
        self.record.shown.add(stored[:3])

    async def _report(self):
        for tick in itertools.count(1):
            await anyio.sleep(1)
            for name, member in list(self._fleet.members.items()):
                if not lives(member.process):
                    self.record.mishaps.append(f"{name} ended by itself")
                    self._fleet.start(name)
            if tick % 10 == 0:
                done = f"{self._counts['tasks_finished']} tasks finished, {len(self.record.effects)} effects"
                print(
                    f"{time.monotonic() - self._began:4.0f} s: {self._counts['kills']} kills, {done}", file=sys.stderr
                )

    async def _rage(self, kills, rate, deck, group):
        due = anyio.current_time()
        while True:
            cards = [card for card, copies in deck.items() for _ in range(copies)]
            self._chance.shuffle(cards)
            for card in cards:
                await anyio.sleep_until(due)
                if card == "ambush":
                    self._receiver.lay_ambush()
                while not (name := self._victim(card)):
                    if anyio.current_time() - due > _PATIENCE_SECONDS:
                        return self.record.mishaps.append("the tasks made no progress, so the storm was cut short")
                    await anyio.sleep(0.02)
                before = self._counts["kills"]
                self._strike(card, name, group)
                self._receiver.end_ambush()
                if self._counts["kills"] >= kills:
                    return None
                due = max(due, anyio.current_time() - 1)
                due += (self._counts["kills"] - before) * self._chance.uniform(0, 2 / rate)

    def _victim(self, card):
        """Nobody while the kills outrun the work, since a fleet that does nothing proves nothing."""
        members = self._fleet.members
        if card == "ambush":
            return self._sender(self._receiver.ambushed)
        if not self.record.effects or self._counts["kills"] > 10 + 3 * len(self.record.effects):
            return None
        if card not in ("worker", "wipe", "pause"):
            return card if card in ("nats", "s3") or members[card].worker else None
        leased = [task for task in self._under_way.values() if task.leases.current]
        holders, busy = (
            {task.leases.current.worker for task in leased},
            {task.leases.current.worker for task in leased if task.ledger.in_flight},
        )
        names = [name for name in WORKERS if members[name].worker in holders and not members[name].paused]
        weights = [10 if members[name].worker in busy else 1 for name in names]
        return random.choices(names, weights)[0] if names else None

    def _sender(self, text):
        """The worker that holds the task of this write."""
        task = self._under_way.get(text and text.partition(".")[0])
        holder = task and task.leases.current and task.leases.current.worker
        return next((name for name in WORKERS if holder and self._fleet.members[name].worker == holder), None)

    def _strike(self, card, name, group):
        self._counts["ambushes"] += card == "ambush"
        if card == "pause":
            self._fleet.members[name].paused = self._fleet.members[name].signal(signal.SIGSTOP)
            self._counts["pauses"] += self._fleet.members[name].paused
            group.start_soon(self._wake, self._fleet.members[name], self._chance.uniform(1.5, 3) * LEASE_SECONDS)
            return
        names = [each for each in WORKERS if each[0] == name[0]] if card == "wipe" else [name]
        for each in names:
            member = self._fleet.members[each]
            if member.kill():
                self._counts.update(["kills", f"kills_of_{'workers' if each in WORKERS else each}"])
            else:
                self.record.mishaps.append(f"{each} ended by itself")
            if each in WORKERS and member.worker:
                self.record.killed_at[member.worker] = time.time()
        if card == "wipe":
            self._fleet.wipe(name[0])
            self._wiped_at[name[0]] = time.time()
            self._counts["wipes"] += 1
        for each in names:
            self._fleet.start(each)

    async def _wake(self, member, seconds):
        self._woke_at[member.worker] = time.time() + seconds
        await anyio.sleep(seconds)
        member.signal(signal.SIGCONT)
        member.paused = False

    async def _command(self, kind, task, words="", **fields):
        reply = await self._client.command(kind, task, **fields)
        self.record.replies.append((task, reply.n, words if reply.changed else ""))

    async def _flow(self):
        while not self._calm:
            name, root, began = f"t{next(self._numbers)}", self._fleet.root, time.time()
            self.record.plans[name] = plans.draw(name, random.Random(f"{self._seed}/{name}"))
            prompt, gateway = f"play {name}", self._client.context.settings.gateway
            setup = Setup("openai:stubborn", source=str(root / "source"), pool=POOL, gateway=gateway)
            while not await self._log.until_answered(lambda: self._log.stream.last(name)):  # noqa: B023
                with suppress(Unavailable):
                    await self._command(cmd.Submit, name, prompt, prompt=prompt, setup=setup)
            async with self._log.open(name) as log:
                task = self._under_way[name] = log.state
                while not (
                    task.life.is_closed
                    and task.life.answer is not None
                    and not task.ledger.open
                    and task.leases.current is None
                ):
                    await log.changed(task.chain.seq, 0.25)
                    with suppress(DeadreckonError):  # it may have been settled meanwhile
                        await self._answer(task)
            del self._under_way[name]
            self._counts["tasks_finished"] += 1
            folder = Path(task.files.path)
            home = next(home for home in HOMES if folder.is_relative_to(root / home))
            if folder.exists() or self._wiped_at.get(home, 0) < began:
                self.record.folders[name] = plans.walk(folder) if folder.exists() else {}

    def _is_quiet(self, attempt):
        """Whether nothing of it can still be on its way."""
        ends = [attempt.over_at, self.record.killed_at.get(attempt.worker)]
        ends.append(max(attempt.started_at, self._woke_at.get(attempt.worker, 0)) + _AWAKE_SECONDS)
        return time.time() > min(filter(None, ends)) + 1.5 * FRESH_SECONDS

    async def _answer(self, task):
        """A person, who looks at the service and tells the truth."""
        for item in inbox.items(task, time.time()):
            if item.kind == "failure":
                await self._command(cmd.Resume, task.id)
                self._counts["resumed_after_failure"] += 1
                print(f"{task.id} failed, and was resumed: {item.text}", file=sys.stderr)
                await anyio.sleep(1)
            elif item.kind == "unknown":
                await self._resolve(task, task.ledger.operations[item.op])

    async def _resolve(self, task, op):
        marker = plans.text_sent_by(task, op) or op.key
        happened = any(effect["marker"] == marker for effect in self.record.effects)
        if happened or not op.external or all(map(self._is_quiet, op.attempts)):
            note, verdict = f"looked for {op.id} at {task.chain.n}", "happened" if happened else "not-happened"
            retry = not happened and op.tool not in ("shell", "http.write")  # the model runs commands again itself
            answer = {"verdict": verdict, "retry": retry, "attempt": len(op.attempts)}
            await self._command(cmd.Resolve, task.id, note, op=op.id, note=note, **answer)
            self._counts[f"questions_about_{op.tool}"] += 1
            self.record.questions.append((task.id, op.id))

    async def _gather(self):
        root, record = self._fleet.root, self.record
        for name in record.plans:
            target, deadline = root / "restored" / name, time.monotonic() + 30
            while name not in self._under_way and name not in record.restored:
                try:
                    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
                        await files.restore(self._client, name, str(target))
                    record.restored[name] = plans.walk(target)
                except DeadreckonError as error:  # the store may still be starting
                    if time.monotonic() > deadline or record.restored:
                        record.mishaps.append(f"{name} cannot be restored: {error}")
                        break
                    await anyio.sleep(0.5)
        self._log.on_event.remove(self._note_shown)  # a last check may still be appended after this read
        async for page in self._log.history(None):
            record.log += [stored[:3] for stored in page]
        logs = sorted((root / "logs").glob("*.log"))
        record.mishaps += [f"{log.name} has a traceback" for log in logs if b"Traceback" in log.read_bytes()]
        (root / "events.jsonl").write_bytes(b"\n".join(data for *_, data in record.log))
        (root / "effects.json").write_text(json.dumps(record.effects))


def run(root, seed, kills, rate, tasks, deck=DECK, gateway=True):
    for folder in ("source", "restored"):
        (root / folder).mkdir()
    for name, text in plans.SOURCE.items():
        (root / "source" / name).write_text(text)
        (root / "source" / name).chmod(0o644)

    async def play(fleet, receiver, model):
        async with connect(settings.load(), keeps_alive=False) as context:
            storm = Storm(fleet, receiver, model, ControlClient(context), seed)
            await storm.play(kills, rate, tasks, deck)
            return storm.record

    with processes.running(root, gateway) as running:
        return anyio.run(play, *running)
