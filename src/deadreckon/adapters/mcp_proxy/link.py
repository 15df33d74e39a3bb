"""One agent's connection to one server. Messages pass as JSON, so that nothing is lost to a model class.

Whatever the server speaks, a request here has one result, and may ask the agent questions on the way. So the rounds of
a call that needs input are one attempt in the ledger.
"""

import logging
import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp import types
from mcp.shared import inbound
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp.types.methods import INPUT_REQUIRED_METHODS

from deadreckon.adapters.mcp_proxy.agent import Agent, Asking
from deadreckon.adapters.mcp_proxy.dialect import (
    Dialect,
    Json,
    Params,
    WrongOpening,
    negotiate,
    without,
    without_meta,
)
from deadreckon.adapters.mcp_proxy.watches import ACKNOWLEDGED, Watches
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import describe, first_error
from deadreckon.mcp.rounds import final_result
from deadreckon.mcp.transports import MOST_PAGES, transport
from deadreckon.schemas.mcp import McpServer

_PROBE_SECONDS = 5
_GONE_IN_2026 = ("ping", "resources/subscribe", "resources/unsubscribe")
_log = logging.getLogger(__name__)


class Unreachable(MCPError):
    """The request was not sent."""


@dataclass(frozen=True)
class _Connection:
    peer: JSONRPCDispatcher[Any]
    dialect: Dialect
    watches: Watches
    ended: anyio.CancelScope


@dataclass(eq=False)
class _Flight:
    """A request that may make the server ask questions."""

    asking: Asking | None
    answer_by: float
    questions: list[anyio.CancelScope] = field(default_factory=list)


class Link:
    """It connects when it is needed, and again after a loss. It never sends a request twice."""

    def __init__(
        self, name: str, server: McpServer, agent: Agent, group: TaskGroup, on_new_tools: Callable[[], None]
    ) -> None:
        self.name, self.server = name, server
        self.greeting: Json = {}
        """The server's answer to `initialize`, or what stands in for that."""
        self.stateless = agent.stateless
        """A server that has both kinds of protocol gets the agent's, as it would without us."""
        self._agent, self._group, self._on_new_tools = agent, group, on_new_tools
        self._connection: _Connection | None = None
        self._connecting = anyio.Lock()
        self._askings: list[Asking | None] = []
        """One for each request that is with the server."""
        self._flights: list[_Flight] = []
        self._took_off = anyio.Event()
        self._mirrored: dict[str, dict[tuple[str, ...], str]] = {}
        """For each tool, the arguments that are repeated in headers."""
        self._released = False

    def offers(self, capability: str) -> bool:
        return capability in self.greeting.get("capabilities", {})

    async def _keep(self, discover_first: bool, *, task_status: TaskStatus[_Connection | BaseException]) -> None:
        started, problem = False, BaseException("it closed the connection")
        try:
            async with transport(self.name, self.server) as (read, write), background_tasks() as group:
                peer: JSONRPCDispatcher[Any] = JSONRPCDispatcher(read, write)
                ended = anyio.CancelScope()

                async def run(*, task_status: TaskStatus[None]) -> None:
                    await peer.run(self._asked, self._told, task_status=task_status)
                    self._drop(peer)

                await group.start(run)
                hello, seconds = self._agent.hello, self.server.start_timeout
                dialect, self.greeting = await negotiate(peer, hello, seconds, discover_first=discover_first)
                self.stateless = dialect.stateless
                connection = _Connection(peer, dialect, Watches(peer, dialect, group, self._tell), ended)
                self._connection = connection
                if dialect.stateless:
                    await connection.watches.watch_lists(self.greeting["capabilities"])
                started = True
                task_status.started(connection)
                with ended:
                    await anyio.sleep_forever()
        except Exception as error:
            problem = first_error(error)
            if started:
                self._drop(peer)
                _log.warning("the connection to the MCP server %s broke: %s", self.name, describe(problem))
        if not started:
            self._connection = None
            task_status.started(problem)

    def _drop(self, peer: JSONRPCDispatcher[Any]) -> None:
        if self._connection is not None and self._connection.peer is peer:
            self._connection.ended.cancel()
            self._connection = None

    async def connect(self) -> _Connection:
        async with self._connecting:
            made = self._connection or await self._group.start(self._keep, self.stateless)
            if isinstance(made, WrongOpening):
                made = await self._group.start(self._keep, not self.stateless)
        if isinstance(made, _Connection):
            return made
        problem = describe((made.__cause__ or made) if isinstance(made, WrongOpening) else made)
        message = f"the MCP server {self.name} cannot be reached ({problem}). Check its command or URL."
        raise Unreachable(types.INTERNAL_ERROR, message)

    async def request(
        self, method: str, params: Params, asking: Asking | None = None, answer_by: float = math.inf
    ) -> Json:
        """Gives only a final result. Without `asking`, the server is told that nobody can answer questions.

        No answer is passed on after `answer_by`: it would make the server act when the attempt has been given up.
        """
        self._askings.append(asking)
        try:
            connection = await self.connect()
            if connection.dialect.stateless and method in _GONE_IN_2026:
                return await self._stand_in(connection, method, params)
            if method not in INPUT_REQUIRED_METHODS:
                return await self._send(connection, method, params, asking)

            async def one_round(added: Json) -> Json:
                current = await self.connect() if added else connection
                if added and not current.dialect.stateless:  # it would take the follow-up for a new call
                    raise MCPError(types.INTERNAL_ERROR, "its protocol version has no follow-ups")
                return await self._send(current, method, without(params) | added, asking)

            with self._in_flight(_Flight(asking, answer_by)):
                return await final_result(self.name, one_round, asking.ask if asking else None, answer_by)
        finally:
            self._askings.remove(asking)
            if self._released:
                self.release()

    @contextmanager
    def _in_flight(self, flight: _Flight) -> Iterator[None]:
        self._flights.append(flight)
        self._took_off.set()
        self._took_off = anyio.Event()
        try:
            yield
        except anyio.get_cancelled_exc_class():
            for question in flight.questions:
                question.cancel()
            raise
        finally:
            self._flights.remove(flight)

    async def _stand_in(self, connection: _Connection, method: str, params: Params) -> Json:
        if method == "ping":
            await self._send(connection, "server/discover", None, None)
        elif not isinstance(uri := (params or {}).get("uri"), str):
            raise MCPError(types.INVALID_PARAMS, f"{method} needs a uri")
        elif method == "resources/subscribe":
            await connection.watches.subscribe(uri)
        else:
            connection.watches.unsubscribe(uri)
        return {}

    async def _send(self, connection: _Connection, method: str, params: Params, asking: Asking | None) -> Json:
        dialect, options = connection.dialect, connection.dialect.options(method, params)
        if dialect.stateless and method == "tools/call" and params:
            options["headers"] |= inbound.mcp_param_headers(self._mirrored.get(params["name"], {}), params["arguments"])
        if asking is not None and asking.progress_token is not None:
            options["on_progress"] = asking.progress  # under a token of ours: agents that share a link may use the same
        sent = dialect.enveloped(params, asking.capabilities if asking else {}, asking.log_level if asking else None)
        try:
            result = await connection.peer.send_raw_request(method, sent, options)
        except MCPError as error:
            # A server that was restarted may be of the other kind now. That is no reason to cut off other requests.
            changed = error.code == types.UNSUPPORTED_PROTOCOL_VERSION or method == "server/discover"
            if isinstance(error, ConnectionClosedError | SessionNotFoundError) or (changed and len(self._askings) == 1):
                self._drop(connection.peer)
            raise
        return without_meta(result, types.SERVER_INFO_META_KEY)

    def _best_asking(self) -> Asking | None:
        """A server with a handshake does not say which request its question is for."""
        askings = [flight.asking for flight in self._flights if flight.asking is not None]
        return max(askings, key=lambda asking: asking.present, default=None)

    async def _asked(self, _: object, method: str, params: Params) -> Json:
        if method == "ping":
            return {}
        while method == "roots/list" and self._agent.stateless and self._best_asking() is None:
            await self._took_off.wait()  # servers ask as they start, and such an agent is asked only in a result
        answer_by = min((flight.answer_by for flight in self._flights), default=math.inf)
        with anyio.CancelScope(deadline=answer_by) as question:
            for flight in self._flights:
                flight.questions.append(question)
            if (asking := self._best_asking()) is None:
                return await self._agent.ask(method, params)
            key = secrets.token_hex(8)
            answers = await asking.ask({key: {"method": method} | ({"params": dict(params)} if params else {})})
            return dict(answers[key])
        raise MCPError(types.INTERNAL_ERROR, "the request that this question came with was cancelled or has timed out")

    async def _told(self, _: object, method: str, params: Params) -> None:
        if method == ACKNOWLEDGED and self._connection is not None:
            await self._connection.watches.acknowledged(without(params))
        elif method not in ("notifications/cancelled", "notifications/progress"):  # the dispatcher acts on these
            await self._tell(method, without_meta(params, SUBSCRIPTION_ID_META_KEY) or None)

    async def _tell(self, method: str, params: Params) -> None:
        if method == "notifications/tools/list_changed":
            self._on_new_tools()
        await self._agent.tell(method, params, [each for each in self._askings if each is not None and each.present])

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
                if method == "tools/list":
                    self._mirrored = _mirrored_arguments(items)
                return items
            params = {"cursor": page["nextCursor"]}
        message = f"{method} of the MCP server {self.name} has more than {MOST_PAGES} pages"
        raise MCPError(types.INTERNAL_ERROR, message)

    async def notify(self, method: str, params: Params) -> None:
        if (connection := self._connection) is not None and not connection.dialect.stateless:
            await connection.peer.notify(method, params, connection.dialect.options(method))

    def release(self) -> None:
        """The agent has gone. What is in flight may finish, and a later lookup connects just for itself."""
        self._released = True
        if self._connection is not None and not self._askings:
            self._drop(self._connection.peer)


def _mirrored_arguments(tools: list[Json]) -> dict[str, dict[tuple[str, ...], str]]:
    schemas = {str(tool.get("name")): tool.get("inputSchema") for tool in tools if isinstance(tool, dict)}
    usable = {name: schema for name, schema in schemas.items() if inbound.find_invalid_x_mcp_header(schema) is None}
    return {name: inbound.x_mcp_header_map(schema) for name, schema in usable.items()}
