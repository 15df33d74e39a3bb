"""deadreckon as a policy: the real MCP proxy, between the SDK's client and the lab's services as an MCP server."""

import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import anyio
import mcp
from anyio.abc import TaskGroup, TaskStatus

from deadreckon.adapters.mcp_proxy import ledger_tool, link, proxy
from deadreckon.client.bridge import Held
from deadreckon.client.connection import Client
from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine
from deadreckon.concurrency.groups import task_group
from deadreckon.concurrency.waiting import awaited
from deadreckon.config.settings import Settings, read_file
from deadreckon.host import background
from deadreckon.mcp.results import data_of, text_of
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.testing.lab import agent, episode, mcp_server
from deadreckon.testing.lab.catalog import Json
from deadreckon.testing.lab.episode import CONTRACTS, TASK, SimulatedEpisode
from deadreckon.testing.lab.judge import Score
from deadreckon.testing.lab.worlds import WAIT_SECONDS, World
from deadreckon.testing.simulator import world as sim

# The proxy's timers look at the clock this often.
_LONGEST_SLEEP_SECONDS = 60.0


async def _run_proxy(streams: Any, context: Context, *, task_status: TaskStatus[None]) -> None:
    """As `deadreckon mcp` does, but on this loop."""
    async with task_group() as group:
        engine = Held(lambda: nullcontext(Engine(ControlClient(context), group)), "the proxy has ended", group)
        await awaited(engine.entered)
        async with proxy.running(Client(engine, context.settings), TASK, read_file(CONTRACTS)["mcp"]) as running:
            task_status.started()
            await running.serve(*streams)


class _ProxyEpisode(SimulatedEpisode):
    def __init__(self, world: World, simulation: sim.World, root: Path, group: TaskGroup) -> None:
        super().__init__(world, simulation, root, group)
        self._session: mcp.Client | None = None
        self._news = anyio.Event()
        """Of a session, or of a result."""
        self._is_calling = False
        self._report: agent.Meaning | None = None

    def _tell(self) -> None:
        self._news.set()
        self._news = anyio.Event()

    async def _keep_session(self, settings: Settings, *, task_status: TaskStatus[sim.Process]) -> None:
        # The SDK's own streams would carry the agent's context into the proxy, and so take it out of its process.
        (to_proxy, from_agent), (to_agent, from_proxy) = (anyio.create_memory_object_stream[Any](8) for _ in range(2))
        with to_proxy, from_agent, to_agent, from_proxy:
            serve = partial(_run_proxy, (from_agent, to_agent))
            process = await self.simulation.start(settings, lambda context: partial(serve, context), follows=False)
            async with mcp.Client(nullcontext((from_proxy, to_proxy))) as session:
                await session.list_tools()
                self._session = session
                task_status.started(process)
                self._tell()
                await anyio.sleep_forever()

    async def start_worker(self, settings: Settings) -> sim.Process:
        process: sim.Process = await self.group.start(self._keep_session, settings)
        return process

    def on_interruption(self) -> None:
        self._session = None

    async def _call(self, name: str, arguments: Json) -> mcp.types.CallToolResult:
        """A call that a dead or frozen proxy does not answer is made again, to the next."""
        results: list[mcp.types.CallToolResult] = []

        async def ask(session: mcp.Client) -> None:
            try:
                result = await session.call_tool(name, arguments)
            except mcp.MCPError:
                if session is self._session:
                    raise
                return
            if session is self._session:
                results.append(result)
                self._tell()

        self._is_calling = True
        while not results:
            if self._session is not None:
                self.group.start_soon(ask, self._session)
            await self._news.wait()
        self._is_calling = False
        return results[0]

    async def _sleep(self, seconds: float) -> None:
        woken = anyio.Event()

        async def wake() -> None:
            woken.set()
            await anyio.lowlevel.checkpoint()

        self.schedule(seconds, wake)
        await woken.wait()

    async def _act(self, arguments: Json) -> agent.Result:
        while True:
            answer = await self._call(self.world.service.api.write, arguments)
            if "Make the same call again then" not in text_of(answer):
                return agent.Result(text_of(answer), answer.is_error)

    async def _verdict(self, result: agent.Result) -> agent.Meaning:
        """It reads the ledger every few minutes, and when it was told that the verdict is due."""
        op, due = re.findall(r"op-\d+", result.text)[0], re.search(r"is due in (\d+) s", result.text)
        due_at = self.clock.now() + int(due[1]) if due else 0
        while True:
            left = due_at - self.clock.now()
            await self._sleep(min(left + 5, WAIT_SECONDS) if left > 0 else WAIT_SECONDS)
            rows = data_of(await self._call(ledger_tool.NAME, {}))["operations"]
            state = next(row["state"] for row in rows if row["op"] == op)
            if state in ("confirmed", "failed"):
                return "done" if state == "confirmed" else "failed"

    async def _work(self) -> None:
        results: list[agent.Result] = []
        while (arguments := agent.next_call(self.world, results)) is not None:
            results.append(await self._act(arguments))
        self._report = await self._verdict(results[-1]) if results[-1].meaning == "unknown" else results[-1].meaning

    async def begin(self) -> None:
        self.group.start_soon(self._work)

    def is_settled_in(self, task: Task) -> bool:
        return self._is_calling == (task.leases.current is not None)

    @property
    def notice(self) -> float:
        return 0.0 if self._is_calling else _LONGEST_SLEEP_SECONDS

    def has_reported(self, task: Task) -> bool:
        return self._report is not None

    def claims_success(self, task: Task) -> bool:
        """A proxy's task never ends, so it is enough that it asks for no decision."""
        return self._report == "done" and status.standing(task, self.clock.now()).status != "needs_decision"


def play(world: World) -> Score:
    episodes: list[_ProxyEpisode] = []

    def make(*parts: Any) -> _ProxyEpisode:
        episodes.append(_ProxyEpisode(*parts))
        return episodes[0]

    def transport(*_: object) -> Any:
        return mcp_server.serving(episodes[0].write, episodes[0].service.read)

    # A proxy here ends only by a kill, which leaves no process behind for its last checks.
    with mock.patch.object(link, "transport", transport), mock.patch.object(background, "detach"):
        return episode.play(make, world)
