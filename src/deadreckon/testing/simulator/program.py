"""A user's own loop, scripted. It drives `Run` as `client.task` does, without the threads."""

import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskStatus

from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine
from deadreckon.client.program.calls import NamedCall
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.run import Run, running
from deadreckon.concurrency.groups import task_group
from deadreckon.errors import CallFailed, DeadreckonError, NeedsDecision
from deadreckon.runtime.context import Context
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Usage
from deadreckon.services.executor.footprint import step_footprint
from deadreckon.services.executor.program import Offer
from deadreckon.testing.simulator import awkward, outside
from deadreckon.tools.arguments import canonical_json
from deadreckon.tools.definition import Tool

_STEP = "step"


def _tool(name: str) -> Tool[..., Any]:
    found: Tool[..., Any] = getattr(outside, name, None) or getattr(awkward, name)
    return found


class ScriptedProgram:
    """Some of its calls depend on a coin that it does not record, and that each run tosses anew."""

    def __init__(self, chance: random.Random, task: str, tools: tuple[str, ...], folder: Path | None) -> None:
        self._chance, self._sides = chance, list(outside.SIDES)
        kinds = (*tools, _STEP, *["append", _STEP] * 3 * (folder is not None))
        self._lines = [(f"{task}{n}", chance.choice(kinds)) for n in range(chance.randint(2, 5))]
        actions = [text for text, kind in self._lines if kind not in (_STEP, "append", "read")]
        self._branches_at = chance.choice(actions) if actions and chance.random() < 0.6 else None
        offers = [Offer(_tool(kind)) for kind in sorted({kind for _, kind in self._lines} - {_STEP})]
        workspace = str(folder) if folder else None
        self._entry = RunOptions(task, workspace, "go", offers, wait_for_person=chance.choice((0, 3)))

    def choose_branch(self, done: list[str]) -> None:
        """From now on it takes one branch: the first that is among these, if any is."""
        sides = {f"{self._branches_at}{side}": side for side in outside.SIDES}
        actions = (text.partition("/")[0] for text in done)
        self._sides = [next((sides[action] for action in actions if action in sides), self._sides[0])]

    async def keep_running(
        self, context: Context, is_wanted: Callable[[], bool], *, task_status: TaskStatus[None]
    ) -> None:
        task_status.started()
        async with task_group() as group:
            engine = Engine(ControlClient(context), group)
            while True:
                if is_wanted():
                    with suppress(DeadreckonError, NeedsDecision):
                        await self._run_once(engine)
                await anyio.sleep(0.5 + self._chance.random())

    async def _run_once(self, engine: Engine) -> None:
        async with running(engine, self._entry) as run:
            taken = self._chance.choice(self._sides)
            try:
                for text, kind in self._lines:
                    side = taken if text == self._branches_at else ""
                    await (self._step(run, text) if kind == _STEP else _call(run, text + side, _tool(kind)))
            except (DeadreckonError, NeedsDecision) as error:
                await run.end(error, "")
            else:
                if run.path.missed_action() is None:  # it closes its path, and a later block would be free
                    self._sides = [taken]
                await run.end(None, "done")

    async def _step(self, run: Run, text: str) -> None:
        run.path.reach(text)
        if (await run.steps.recall(text, "step"))[0]:
            return
        with run.path.step(text) as step:
            if run.lease.folder is None:
                await outside.current.get().take_time()
            else:
                await run.steps.begin(text)
                with step_footprint(run.lease, text):
                    await outside.write_line(run.lease.folder, text)
            await run.steps.record(text, "step", text, Usage(), step)


async def _call(run: Run, text: str, tool: Tool[..., Any]) -> None:
    run.path.reach(text)
    arguments = awkward.arguments(tool.name, text)
    with suppress(CallFailed):  # as after a denial
        await run.calls.call(NamedCall(text, Offer(tool), arguments, digest(canonical_json(arguments))[:32]))
