"""deadreckon as a policy: the real agent and executor, with a tool in Python."""

import sys
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from anyio.abc import TaskGroup

from deadreckon.client import last_checks
from deadreckon.config.settings import Settings
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.schemas import commands as cmd
from deadreckon.schemas.values import Setup
from deadreckon.services.agent import model
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.testing.lab import agent, episode, worlds
from deadreckon.testing.lab.catalog import KEY_ARGUMENT, Json
from deadreckon.testing.lab.episode import CONTRACTS, TASK, SimulatedEpisode
from deadreckon.testing.lab.judge import Score
from deadreckon.testing.lab.worlds import World
from deadreckon.testing.simulator import world as sim
from deadreckon.tools.definition import Call, Tool, tool

Variant = Callable[[Json], Json]
"""Changes the terms of a tool that has `settle_within`."""

POLICIES: dict[str, Variant] = {
    "deadreckon": dict,
    "deadreckon-no-bound": lambda terms: terms | {"settle_within": None, "max_pause": None},
    "deadreckon-untrue": lambda terms: terms | {"settle_within": worlds.WAIT_SECONDS},
}
_TOOLS = "deadreckon_lab_tools"


def make_tool(played: SimulatedEpisode, variant: Variant) -> Tool[..., Any]:
    """Its options are the terms of the proxy's settings, which know the service and never which fault is coming."""
    world, server = played.world, tomllib.loads(CONTRACTS.read_text(encoding="utf-8"))["mcp"]["lab"]
    terms = server["tools"][world.service.api.write]
    lookup, takes_key = terms.pop("lookup", None), terms.pop("key_argument", None) or world.keys_everywhere
    terms["errors"] = [*terms.get("errors", ()), *server["errors"]]
    terms |= {"key_ttl": worlds.KEY_SECONDS} if world.keys_everywhere else {}

    @tool(name=world.service.api.write, **(variant(terms) if "settle_within" in terms else terms))
    async def write(call: Call, **fields: Any) -> Json:
        return await played.write(fields | ({KEY_ARGUMENT: call.key} if takes_key else {}))

    def read() -> list[Json]:
        return played.service.read()

    made: Tool[..., Any] = write
    if lookup is not None:
        made.lookup(match=lookup["match"], id=lookup.get("id"), time=lookup.get("time"))(read)
    return made


class _PythonEpisode(SimulatedEpisode):
    def __init__(self, variant: Variant, world: World, simulation: sim.World, root: Path, group: TaskGroup) -> None:
        super().__init__(world, simulation, root, group)
        sys.modules[_TOOLS] = module = ModuleType(_TOOLS)
        vars(module)["write"] = make_tool(self, variant)

    async def answer(self, request: model.Request, on_text: model.OnText) -> model.Answer:
        replies = [message for message in await request.messages() if isinstance(message, model.PastReply)]
        results = [agent.Result(call.result, call.error) for reply in replies for call in reply.calls]
        if (arguments := agent.next_call(self.world, results)) is None:
            return model.Answer(results[-1].meaning)
        return model.Answer("", [model.ToolCall(f"c{len(results)}", self.world.service.api.write, arguments)])

    async def begin(self) -> None:
        await self.client.command(cmd.Submit, TASK, prompt="act once", setup=Setup("script:lab", tools=(_TOOLS,)))

    async def start_worker(self, settings: Settings) -> sim.Process:
        return await self.simulation.start(
            settings,
            lambda context: Agent(context, open_model=lambda _: self).run,
            lambda context: Executor(context).run,
            scope=TASK,
        )

    def has_reported(self, task: Task) -> bool:
        return task.life.is_closed

    def claims_success(self, task: Task) -> bool:
        said = task.life.answer.text if task.life.answer else None
        return said == "done" and status.standing(task, self.clock.now()).status == "completed"

    async def make_last_checks(self) -> None:
        """As the process that a `run` leaves behind does."""
        await last_checks.make_due(self.client.context, TASK)


def play(variant: Variant, world: World) -> Score:
    try:
        return episode.play(partial(_PythonEpisode, variant), world)
    finally:
        sys.modules.pop(_TOOLS, None)
