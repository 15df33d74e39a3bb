"""One agent's session: its links to the servers, and what passes between them.

Of the requests that are no tool calls, one server gets each untouched; several are made to look like one.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp.shared.exceptions import MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher, progress_token_from_params
from mcp.types import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from deadreckon.adapters.mcp_proxy.catalog import ServedTool, served_tools
from deadreckon.adapters.mcp_proxy.link import Asking, Json, Link, Params, Unreachable
from deadreckon.concurrency.groups import task_group
from deadreckon.schemas.mcp import McpServer

# The dispatchers act on a cancellation themselves, and each link sends its own `initialized`.
_NOT_PASSED_ON = ("notifications/cancelled", "notifications/initialized")
Forward = Callable[[Link, Json], Awaitable[Json]]

_LISTS = {
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}


def prefixed(server: str, name: str) -> str:
    return f"{server}_{name}"


def _merged(values: Sequence[Any]) -> Any:
    if not all(isinstance(value, dict) for value in values):
        return next((value for value in values if value), values[0])
    keys = dict.fromkeys(key for value in values for key in value)
    return {key: _merged([value[key] for value in values if key in value]) for key in keys}


def _greeting(links: Sequence[Link]) -> Json:
    """Our answer to `initialize`."""
    greetings = [link.greeting for link in links]
    capabilities = _merged([{"tools": {}}, *(each.get("capabilities", {}) for each in greetings)])
    capabilities.pop("tasks", None)  # a call that returns before its work is done would be confirmed too early
    if len(links) == 1:
        return greetings[0] | {"capabilities": capabilities}
    instructions = [f"{link.name}: {text}" for link in links if (text := link.greeting.get("instructions"))]
    protocol = min(each["protocolVersion"] for each in greetings)
    identity = {"name": "deadreckon", "version": version("deadreckon")}
    answer = {"protocolVersion": protocol, "capabilities": capabilities, "serverInfo": identity}
    return answer | ({"instructions": "\n\n".join(instructions)} if instructions else {})


async def route(links: Sequence[Link], method: str, params: Json, forward: Forward) -> Json:
    if len(links) == 1:
        return await forward(links[0], params)
    area, ref = method.partition("/")[0], params.get("ref")
    able = [link for link in links if link.offers(area)]
    match method, params:
        case "ping", _:
            return {}
        case "logging/setLevel", _:
            for link in able:
                await forward(link, params)
            return {}
        case _ if field := _LISTS.get(method):
            items = [(link, item) for link in able for item in await link.listed(method, field)]
            if area == "prompts":
                return {field: [item | {"name": prefixed(link.name, item["name"])} for link, item in items]}
            return {field: [item for _, item in items]}
        case "prompts/get", {"name": str(name)}:
            link, name = await _prompt(links, name)
            return await forward(link, params | {"name": name})
        case "completion/complete", {"ref": {"name": str(name)}} if isinstance(ref, dict):
            link, name = await _prompt(links, name)
            return await forward(link, params | {"ref": ref | {"name": name}})
        case ("completion/complete", {"ref": {"uri": str(uri)}}) | (_, {"uri": str(uri)}):
            return await _by_resource([link for link in links if link.offers("resources")], uri, params, forward)
    raise MCPError(METHOD_NOT_FOUND, f"{method} names none of the servers. Give its server a proxy of its own.")


async def _prompt(links: Sequence[Link], name: str) -> tuple[Link, str]:
    for link in links:
        if link.offers("prompts") and name.startswith(prefixed(link.name, "")):
            for prompt in await link.listed("prompts/list", "prompts"):
                if prefixed(link.name, prompt["name"]) == name:
                    return link, prompt["name"]
    raise MCPError(INVALID_PARAMS, f"Unknown prompt: {name}")


async def _by_resource(links: Sequence[Link], uri: str, params: Json, forward: Forward) -> Json:
    """The server that lists it, or else the first that does not refuse it."""
    for link in links:
        if any(item.get("uri") == uri for item in await link.listed("resources/list", "resources")):
            return await forward(link, params)
    refusal = MCPError(INVALID_PARAMS, f"Unknown resource: {uri}")
    for link in links:
        try:
            return await forward(link, params)
        except MCPError as error:
            refusal = error
    raise refusal


class Relay:
    def __init__(self, servers: Mapping[str, McpServer], group: TaskGroup, read: Any, write: Any) -> None:
        self.links: list[Link] = []
        self.handlers: dict[str, Callable[[Asking, Json], Awaitable[Json]]] = {}
        """For the methods that do not just pass through."""
        self.on_ready: Callable[[], object] = lambda: None
        self._tools: dict[str, ServedTool] | None = None
        self._servers, self._group = servers, group
        self._agent: JSONRPCDispatcher[Any] = JSONRPCDispatcher(read, write, inline_methods=frozenset({"initialize"}))
        self._waiting: list[tuple[str, object, Asking]] = []
        """The agent's requests that are with a server: that server, the progress token, the request."""
        self._ready = anyio.Event()

    async def run(self) -> None:
        try:
            await self._agent.run(self._from_agent, self._told_by_agent)
        finally:
            for link in self.links:
                link.release()

    async def tools(self, *, anew: bool = False) -> dict[str, ServedTool]:
        if anew or self._tools is None:
            self._tools = None  # also if the listing fails
            self._tools = await served_tools(self.links)
        return self._tools

    async def _initialize(self, hello: Json) -> Json:
        if self.links:
            raise MCPError(INVALID_REQUEST, "this session is initialized already")
        if not isinstance(capabilities := hello.get("capabilities"), dict):
            raise MCPError(INVALID_PARAMS, "initialize needs the client's capabilities")
        hello["capabilities"] = {name: value for name, value in capabilities.items() if name != "tasks"}
        if hello.get("protocolVersion") not in HANDSHAKE_PROTOCOL_VERSIONS:
            hello["protocolVersion"] = LATEST_HANDSHAKE_VERSION
        links = [
            Link(name, each, hello, self._group, partial(self._from_server, name), partial(self._told_by_server, name))
            for name, each in self._servers.items()
        ]
        problems: list[Unreachable] = []

        async def connect(link: Link) -> None:
            try:
                await link.connect()
            except Unreachable as error:
                problems.append(error)

        self.links = links
        async with task_group() as group:
            for link in links:
                group.start_soon(connect, link)
        if problems:
            for link in links:
                link.release()
            self.links = []
            raise problems[0]
        return _greeting(links)

    async def _from_agent(self, asking: Asking, method: str, given: Params) -> Json:
        params = dict(given or {})
        if method == "initialize":
            return await self._initialize(params)
        if not self.links:
            if method == "ping":
                return {}
            # A client that probes for a protocol with no handshake falls back on this answer.
            raise MCPError(METHOD_NOT_FOUND, f"{method} needs a session. Send initialize first.")
        if method in self.handlers:
            return await self.handlers[method](asking, params)

        async def forward(link: Link, passed: Json) -> Json:
            with self.attending(link, asking, passed):
                return await link.request(method, passed)

        return await route(self.links, method, params, forward)

    @contextmanager
    def attending(self, link: Link, asking: Asking, params: Json) -> Iterator[None]:
        """What the server sends meanwhile goes out with this request: over HTTP the agent may have no other stream."""
        self._waiting.append(entry := (link.name, progress_token_from_params(params), asking))
        try:
            yield
        finally:
            self._waiting[:] = [other for other in self._waiting if other is not entry]

    def _channel(self, server: str, token: object = None) -> Asking | JSONRPCDispatcher[Any]:
        fitting = (
            asking
            for name, its_token, asking in self._waiting
            if name == server and token in (None, its_token) and asking.can_send_request
        )
        return next(fitting, self._agent)

    async def _told_by_agent(self, _: Asking, method: str, params: Params) -> None:
        if method == "notifications/initialized" and self.links and not self._ready.is_set():
            self._ready.set()
            self.on_ready()
        if method not in _NOT_PASSED_ON:
            for link in self.links:
                await link.notify(method, params)

    async def _from_server(self, server: str, _: Asking, method: str, params: Params) -> Json:
        if (channel := self._channel(server)) is self._agent:
            await self._ready.wait()
        return await channel.send_raw_request(method, params)

    async def _told_by_server(self, server: str, _: Asking, method: str, params: Params) -> None:
        if method == "notifications/tools/list_changed":
            self._tools = None
        if method not in _NOT_PASSED_ON:
            if (channel := self._channel(server, (params or {}).get("progressToken"))) is self._agent:
                await self._ready.wait()
            await channel.notify(method, params)
