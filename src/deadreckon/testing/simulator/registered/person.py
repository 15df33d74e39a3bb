"""The person who looks after a pool's programs. They send messages, and otherwise do only what the inbox asks."""

import random
from contextlib import suppress

import anyio

from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import subjects
from deadreckon.testing.simulator.oracle import Oracle
from deadreckon.testing.simulator.person import Circumstances, Person
from deadreckon.testing.simulator.registered.cast import TOPIC
from deadreckon.testing.simulator.registered.oracle import ProgramOracle
from deadreckon.testing.simulator.registered.plans import FATAL, Plan

_OWN_FAILURES = "CallFailed", "ChildFailed", "BatchFailed"


class Operator(Person):
    def __init__(
        self, client: ControlClient, oracle: Oracle, programs: ProgramOracle, chance: random.Random, run: Circumstances
    ) -> None:
        super().__init__(client, oracle, chance, run)
        self._programs = programs
        self._watches_only_roots = chance.random() < 0.5
        self.has_removed_the_cause = False
        """Of the deaths of workers."""

    def standing(self, task: Task) -> status.Standing:
        return status.standing(task, self._client.context.machine.now())

    async def deliver(self, plan: Plan) -> None:
        """As a webhook does: until each message is taken, and sometimes once more."""
        chance, programs = self._chance, self._programs
        texts = [f"message {n} to {plan.name}" for n in range(plan.messages)]
        while True:
            await anyio.sleep(chance.choice((0.05, 0.5, 2, 6)) * chance.random())
            task = self._oracle.tasks.get(programs.task_of.get(plan.name, ""))
            if task is None or task.life.answer is not None:
                continue
            if (text := next((each for each in texts if each not in programs.mail[task.id]), None)) is not None:
                for _ in range(chance.choice((1, 1, 2))):
                    with suppress(DeadreckonError):
                        await self._client.command(cmd.Send, task.id, once_for=text, text=text, topic=TOPIC)
                        self._run.note("message", text)

    def _is_noticed(self, task: Task) -> bool:
        if task.id == subjects.SCHEDULES:
            return False
        if not self._watches_only_roots or task.family.lineage is None:
            return True
        root = self._oracle.tasks[self._programs.plan_of(task).above[0].name]
        return self.standing(root).status not in ("running", "waiting")

    async def answer(self, *, truly: bool) -> None:
        # Children first, since a parent whose child has failed would only fail again.
        for task in [task for task in reversed(self._oracle.tasks.values()) if self._is_noticed(task)]:
            for item in inbox.items(task, self._client.context.machine.now()):
                await self._answer_item(task, item, truly)
            for child in [each for each in task.family.children.values() if each.left_stopped]:
                await self.command(cmd.Send, child.id, text="go on")

    async def _answer_item(self, task: Task, item: inbox.Item, truly: bool) -> None:
        if item.kind == "parked":
            self.has_removed_the_cause |= task.setup.program == FATAL
            self._run.note("parked", task.id)
            await self.command(cmd.Resume, task.id)
        elif item.kind == "failure":
            if not item.text.startswith(_OWN_FAILURES):
                self._oracle.breach("NEVER-STUCK", f"{task.id} has failed: {item.text}")
            await self.command(cmd.Resume, task.id)
        elif item.kind == "path":
            if not task.chain.era:
                self._oracle.breach("SAME-PATH", f"{task.id} branches only on what is recorded, and {item.text}")
            await self.command(cmd.Accept, task.id)
        elif item.kind == "unknown" and truly and self._chance.random() < 0.4:
            self._run.note("doubt_carried", f"{task.id} {item.op}")
            await self.command(cmd.Resolve, task.id, op=item.op, note="cannot tell", verdict="unknown")
        elif item.kind != "unmade":
            await super()._answer_item(task, item, truly)
