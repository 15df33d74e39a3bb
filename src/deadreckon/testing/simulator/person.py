"""The person in a simulated run, who steps in at any time and answers from the service's own record."""

import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox
from deadreckon.schemas import commands as cmd
from deadreckon.schemas.values import Retention
from deadreckon.schemas.work import Clean, Cleaned, Fork
from deadreckon.testing.simulator import awkward
from deadreckon.testing.simulator.oracle import Oracle
from deadreckon.testing.simulator.program import ScriptedProgram

CHANGED_MEANWHILE = "changed just before its restore"


class Circumstances(NamedTuple):
    """What the person knows of the run, and can do to it."""

    note: Callable[[str, str], None]
    outage: Callable[[], Awaitable[None]]
    restart_workers: Callable[[], Awaitable[None]]
    programs: dict[str, ScriptedProgram]
    cuts: bool
    has_commands: bool
    has_one_host: bool
    has_each_home_told: Callable[[Task], bool] = lambda _: True


class Person:
    def __init__(self, client: ControlClient, oracle: Oracle, chance: random.Random, run: Circumstances) -> None:
        self._client, self._oracle, self._chance, self._run = client, oracle, chance, run
        self._intervened, self._forked, self._forks = False, set[str](), list[Fork]()

    async def command(self, kind: type[cmd.Command], task: str, **fields: Any) -> None:
        with suppress(DeadreckonError):
            reply = await self._client.command(kind, task, **fields)
            self._run.note(kind.NAME, f"{task} {fields.get('op', fields.get('to', ''))}")
            if reply.n > self._oracle.reached[task]:
                self._oracle.breach("LOG-IS-TRUTH", f"{task}: event {reply.n} was acknowledged, and is not in the log")

    async def intervene(self) -> None:
        """What a person may do at any time."""
        chance = self._chance
        task = self._oracle.tasks[chance.choice(sorted(self._oracle.tasks))]
        # A fork does not hear of what its parent does later, and a cut may take either's events.
        may_fork = self._run.has_commands and not (self._run.cuts or self._intervened)
        going_back = ["rewind"] * 3 * self._run.has_commands + ["fork"] * 3 * may_fork
        action = chance.choice(("stop", "rewind", "undo", *["clean"] * (not self._run.cuts), *going_back))
        self._intervened = True
        if task.id in self._forked or task.origin is not None:
            return
        if action == "fork":
            await self._fork(task)
        elif action == "clean":
            with suppress(DeadreckonError):
                await self._client.ask_control(Clean(task.id, Retention(1, 0, 0)), Cleaned)
                self._run.note("clean", task.id)
        elif action == "undo":
            # Not what the model asks for twice: after the undo, the second would be meant.
            op = next((op for op in task.ledger.operations.values() if op.tool == "settled"), None)
            if op is not None and task.life.is_closed:
                await self.command(cmd.Undo, task.id, op=op.id)
        else:
            # A worker keeps a task whose jobs run, and then it cannot be rewound.
            await self.command(cmd.Stop, task.id, **({"scope": "all"} if task.ledger.running_jobs else {}))
            await self._run.outage()
            if action == "rewind" and task.chain.n and not any(op.undoes for op in task.ledger.operations.values()):
                await self.command(cmd.Rewind, task.id, to=chance.randint(1, task.chain.n))
            await self.command(cmd.Send, task.id, text="go on")

    async def _fork(self, task: Task) -> None:
        """The parent stays stopped, or both would do what is left."""
        self._forked.add(task.id)
        await self._run.outage()
        await self.command(cmd.Stop, task.id, scope="all")
        await self._run.outage()
        if (
            not task.life.is_over
            or task.calls_in_flight
            or any(not job.stop_requested for job in task.ledger.running_jobs)
        ):
            return
        self._forks.append(Fork(task.id, self._chance.randint(1, task.chain.n), "v"))
        await self.finish_forks()

    async def finish_forks(self) -> None:
        for fork in self._forks[:]:
            with suppress(DeadreckonError):
                await self._client.ask_control(fork, type(None))
                self._run.note("fork", f"{fork.task} {fork.at}")
                self._forks.clear()

    async def answer(self, *, truly: bool) -> None:
        """They say what became of an unknown only when nothing can still be on its way."""
        for task in list(self._oracle.tasks.values()):
            word_is_lost = task.life.stage == "paused" or (task.life.stopped and task.id in self._run.programs)
            if truly and word_is_lost:
                await self.command(cmd.Send, task.id, text="go on")
            stall = task.leases.stall
            if truly and task.chain.era and stall is not None and "End or wake the worker" in stall.reason:
                await self._run.restart_workers()  # the log has lost the word that its tool is over
            for item in inbox.items(task, self._client.context.machine.now()):
                await self._answer_item(task, item, truly)

    async def _answer_item(self, task: Task, item: inbox.Item, truly: bool) -> None:
        if item.kind == "approval":
            await self.command(cmd.Approve if self._chance.random() < 0.8 else cmd.Deny, task.id, op=item.op)
        elif item.kind == "unmade" and self._chance.random() < 0.2:
            await self.command(cmd.Deny, task.id, op=item.op)
        elif item.kind == "path" and truly and task.chain.era:  # a lost call may have to come before the known ones
            in_doubt = [op.name or "" for op in task.ledger.unsettled]  # these may yet be sent again
            self._run.programs[task.id].choose_branch([each.text for each in self._oracle.service.effects] + in_doubt)
            await self.command(cmd.Accept, task.id)
        elif item.kind in ("held", "log") and (
            self._run.has_one_host or (truly and self._run.has_each_home_told(task))
        ):
            await self.command(cmd.Repair, task.id, note="looked")
        elif item.kind == "failure" and CHANGED_MEANWHILE in item.text:
            await self.command(cmd.Resume, task.id)
        elif item.kind == "workspace" and task.files.question is not None:
            await self.command(cmd.Resume, task.id, files=self._chance.choice(task.files.question.choices))
        elif item.kind == "unknown" and truly and (op := task.ledger.operations.get(item.op or "")):
            is_put_to_them = op.asked or task.life.is_over or not self._run.has_commands
            if op.key in self._oracle.commands.under_way or not is_put_to_them:
                return
            happened = self._oracle.service.took_effect(op.key)
            retry = not (op.halted or op.doubt_accepted)  # a model that has gone on may have done it another way
            verdict: dict[str, Any] = (
                {"verdict": "happened"} if happened else {"verdict": "not-happened", "retry": retry}
            )
            if 0 < len(items := self._oracle.service.items_of(op.key)) < len(awkward.PARTS):
                verdict = {"verdict": "partly", **({"items": tuple(items), "retry": retry} if op.size else {})}
            await self.command(cmd.Resolve, task.id, op=op.id, note="looked", attempt=len(op.attempts), **verdict)
