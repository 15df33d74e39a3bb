"""The proxy: a session for each agent, and one task for them all."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp.shared.exceptions import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS

from deadreckon.adapters.mcp_proxy import ledger_tool
from deadreckon.adapters.mcp_proxy.calls import ProxiedCall, not_run, offer_for_unsettled
from deadreckon.adapters.mcp_proxy.lease import SharedTask
from deadreckon.adapters.mcp_proxy.link import Asking, Json
from deadreckon.adapters.mcp_proxy.relay import Relay
from deadreckon.client.connection import Client
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError, NeedsDecision, NotFound
from deadreckon.mcp.surrogates import ALTERED
from deadreckon.schemas.mcp import McpServer

_RECONCILE_SECONDS = 10.0
_POLL_SECONDS = 0.2
_log = logging.getLogger(__name__)


class Proxy:
    def __init__(self, servers: Mapping[str, McpServer], shared: SharedTask, group: TaskGroup) -> None:
        self._servers, self._shared, self._group = servers, shared, group
        self._handle = shared.client.get(shared.id)
        self._awaited: set[str] = set()
        self._reconciled = False

    async def serve(self, read: Any, write: Any) -> None:
        """One agent, until it closes these streams."""
        relay = Relay(self._servers, self._group, read, write)
        relay.handlers = {"tools/list": partial(self._list, relay), "tools/call": partial(self._call, relay)}
        relay.on_ready = lambda: self._group.start_soon(self._reconcile, relay)
        await relay.run()

    async def _reconcile(self, relay: Relay) -> None:
        """What the last proxy left is settled even if the agent never asks for it again."""
        if self._reconciled:
            return
        self._reconciled = True
        try:
            operations = (await self._handle.show()).operations
            if any(op.state in ("attempted", "unknown") or (op.undoes and op.state == "intended") for op in operations):
                entries = (await relay.tools()).values()
                async with self._shared.held() as task:
                    with anyio.move_on_after(_RECONCILE_SECONDS):
                        while await offer_for_unsettled(task, entries):
                            await anyio.sleep(_POLL_SECONDS)
        except NotFound:
            pass
        except (DeadreckonError, NeedsDecision, MCPError) as error:
            _log.warning("%s is not reconciled yet: %s", self._shared.id, error)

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
        if name not in (entries := await relay.tools()):
            entries = await relay.tools(anew=True)  # not every server announces a change
        if (entry := entries.get(name)) is None:
            raise MCPError(INVALID_PARAMS, f"Unknown tool: {name}")
        call = ProxiedCall(self._shared, entry, params, self._awaited)
        return await call.run(entries.values(), relay.attending(entry.link, asking, params))


@asynccontextmanager
async def running(client: Client, task_id: str, servers: Mapping[str, McpServer]) -> AsyncIterator[Proxy]:
    # The servers outlast the lease, so that an attempt in flight can still get its result.
    async with background_tasks() as connections, background_tasks() as leases:
        shared = SharedTask(client, task_id, f"Calls through the MCP proxy to {', '.join(servers)}", leases)
        yield Proxy(servers, shared, connections)
