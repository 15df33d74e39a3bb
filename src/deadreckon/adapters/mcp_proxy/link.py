"""One agent's connection to one server. Messages pass as JSON, so that nothing is lost to a model class."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp.shared.dispatcher import CallOptions, DispatchContext, OnNotify, OnRequest
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.types import INTERNAL_ERROR
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import describe, first_error
from deadreckon.mcp.transports import MOST_PAGES, transport
from deadreckon.schemas.mcp import McpServer

Json = dict[str, Any]
Params = Mapping[str, Any] | None
Serve = Callable[[Any, Any], Awaitable[None]]
"""Runs one agent's session on its two streams."""
Asking = DispatchContext[Any]

_PROBE_SECONDS = 5
_log = logging.getLogger(__name__)


class Unreachable(MCPError):
    """The request was not sent."""


class Link:
    """It connects when it is needed, and again after a loss. It never sends a request twice."""

    def __init__(
        self, name: str, server: McpServer, hello: Json, group: TaskGroup, on_request: OnRequest, on_notify: OnNotify
    ) -> None:
        self.name, self.server = name, server
        self.greeting: Json = {}
        """The server's answer to `initialize`."""
        self._hello, self._group = hello, group
        self._handlers = on_request, on_notify
        self._connection: tuple[JSONRPCDispatcher[Any], anyio.CancelScope] | None = None
        self._connecting = anyio.Lock()
        self._requests = 0
        self._released = False

    def offers(self, capability: str) -> bool:
        return capability in self.greeting.get("capabilities", {})

    def _options(self) -> CallOptions:
        return {"headers": {"mcp-protocol-version": self.greeting["protocolVersion"]}}

    async def _keep(self, *, task_status: TaskStatus[JSONRPCDispatcher[Any] | Unreachable]) -> None:
        started, problem = False, "it closed the connection"
        try:
            async with transport(self.name, self.server) as (read, write), background_tasks() as group:
                peer: JSONRPCDispatcher[Any] = JSONRPCDispatcher(read, write)
                ended = anyio.CancelScope()

                async def run(*, task_status: TaskStatus[None]) -> None:
                    await peer.run(*self._handlers, task_status=task_status)
                    self._drop(peer)

                await group.start(run)
                options: CallOptions = {"timeout": self.server.start_timeout, "cancel_on_abandon": False}
                greeting = await peer.send_raw_request("initialize", self._hello, options)
                if (version := greeting.get("protocolVersion")) not in HANDSHAKE_PROTOCOL_VERSIONS:
                    raise ValueError(f"its protocol version {version!r} is not supported")
                self.greeting = greeting
                await peer.notify("notifications/initialized", None, self._options())
                self._connection, started = (peer, ended), True
                task_status.started(peer)
                with ended:
                    await anyio.sleep_forever()
        except Exception as error:
            problem = describe(first_error(error))
            if started:
                self._drop(peer)
                _log.warning("the connection to the MCP server %s broke: %s", self.name, problem)
        if not started:
            message = f"the MCP server {self.name} cannot be reached ({problem}). Check its command or URL."
            task_status.started(Unreachable(INTERNAL_ERROR, message))

    def _drop(self, peer: JSONRPCDispatcher[Any]) -> None:
        if self._connection is not None and self._connection[0] is peer:
            self._connection[1].cancel()
            self._connection = None

    async def connect(self) -> JSONRPCDispatcher[Any]:
        async with self._connecting:
            peer = self._connection[0] if self._connection else await self._group.start(self._keep)
        if isinstance(peer, Unreachable):
            raise peer
        return peer

    async def request(self, method: str, params: Params) -> Json:
        self._requests += 1
        try:
            peer = await self.connect()
            try:
                return await peer.send_raw_request(method, params, self._options())
            except (ConnectionClosedError, SessionNotFoundError):
                self._drop(peer)
                raise
        finally:
            self._requests -= 1
            if self._released:
                self.release()

    async def probe(self) -> None:
        """Finds a connection that has died since its last use, which would else look like a lost call."""
        with anyio.move_on_after(_PROBE_SECONDS), suppress(MCPError):
            if self._connection is not None:
                await self.request("ping", None)

    async def listed(self, method: str, field: str) -> list[Json]:
        """The items of all pages."""
        items: list[Json] = []
        params = None
        for _ in range(MOST_PAGES):
            page = await self.request(method, params)
            items += page.get(field, ())
            if not page.get("nextCursor"):
                return items
            params = {"cursor": page["nextCursor"]}
        raise MCPError(INTERNAL_ERROR, f"{method} of the MCP server {self.name} has more than {MOST_PAGES} pages")

    async def notify(self, method: str, params: Params) -> None:
        if self._connection is not None:
            await self._connection[0].notify(method, params, self._options())

    def release(self) -> None:
        """The agent has gone. What is in flight may finish, and a later lookup connects just for itself."""
        self._released = True
        if self._connection is not None and not self._requests:
            self._drop(self._connection[0])
