"""The proxy: a session for each agent, and one task for them all."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from anyio.abc import TaskGroup
from mcp.shared.exceptions import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS

from deadreckon.adapters.mcp_proxy import ledger_tool, session
from deadreckon.adapters.mcp_proxy.agent import Agent, Asking
from deadreckon.adapters.mcp_proxy.calls import Memory, ProxiedCall, not_run
from deadreckon.adapters.mcp_proxy.catalog import ServedTool
from deadreckon.adapters.mcp_proxy.dialect import Json
from deadreckon.adapters.mcp_proxy.lease import SharedTask
from deadreckon.adapters.mcp_proxy.relay import Relay
from deadreckon.adapters.mcp_proxy.settling import Settler
from deadreckon.client.connection import Client
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError
from deadreckon.mcp.surrogates import ALTERED
from deadreckon.schemas.mcp import McpServer


class Proxy:
    def __init__(
        self, servers: Mapping[str, McpServer], shared: SharedTask, group: TaskGroup, settling: TaskGroup
    ) -> None:
        self._servers, self._shared, self._group = servers, shared, group
        self._handle = shared.client.get(shared.id)
        self._memory, self._settler = Memory(), Settler(shared, settling)

    async def serve(self, read: Any, write: Any) -> None:
        """One agent, until it closes these streams."""
        await session.serve(self.relay, read, write)

    def relay(self, agent: Agent) -> Relay:
        relay = Relay(self._servers, self._group, agent)
        relay.handlers = {"tools/list": partial(self._list, relay), "tools/call": partial(self._call, relay)}
        relay.on_ready = partial(self._settle_with, relay)
        return relay

    def _settle_with(self, relay: Relay) -> None:
        async def entries() -> Collection[ServedTool]:
            return (await relay.tools()).values()

        self._settler.wake(entries)

    async def _list(self, relay: Relay, _: Asking, __: Json) -> Json:
        entries = await relay.tools(anew=True)
        return {"tools": [*(entry.shown(name) for name, entry in entries.items()), ledger_tool.DESCRIPTION]}

    async def _call(self, relay: Relay, asking: Asking, params: Json) -> Json:
        name, objects = params.get("name"), [params.get(field) for field in ("arguments", "_meta")]
        if not isinstance(name, str) or not all(isinstance(each, dict | None) for each in objects):
            raise MCPError(INVALID_PARAMS, "tools/call takes a name, and its arguments and _meta as objects")
        if ALTERED in params:
            return not_run("the arguments are not valid: they hold text that is not valid Unicode")
        if name == ledger_tool.NAME:
            try:
                return await ledger_tool.read(self._handle, (objects[0] or {}).get("before"))
            except DeadreckonError as error:
                raise MCPError(INTERNAL_ERROR, f"the ledger cannot be read: {error}") from error
        if name not in (entries := await relay.tools()) or not entries[name].takes(objects[0] or {}):
            entries = await relay.tools(anew=True)  # not every server announces a change
        if (entry := entries.get(name)) is None:
            raise MCPError(INVALID_PARAMS, f"Unknown tool: {name}")
        call = ProxiedCall(self._shared, entry, params, self._memory, asking)
        try:
            return await call.run(entries.values())
        finally:
            if not call.is_settled:
                self._settle_with(relay)


@asynccontextmanager
async def running(client: Client, task_id: str, servers: Mapping[str, McpServer]) -> AsyncIterator[Proxy]:
    client._engine.value.tag_children()  # before a server starts, so that it is ended if we are killed
    # The servers outlast the lease, so that an attempt in flight can still get its result.
    async with background_tasks() as connections, AsyncExitStack() as last, background_tasks() as leases:
        shared = SharedTask(client, task_id, f"Calls through the MCP proxy to {', '.join(servers)}", leases)
        last.push_async_callback(shared.hand_over_checks)
        yield Proxy(servers, shared, connections, leases)
