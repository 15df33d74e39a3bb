"""One agent's links to the servers.

Of the requests that are no tool calls, one server gets each untouched; several are made to look like one.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from anyio.abc import TaskGroup
from mcp.shared.exceptions import MCPError
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

from deadreckon.adapters.mcp_proxy.agent import Agent, Asking
from deadreckon.adapters.mcp_proxy.catalog import ServedTool, served_tools
from deadreckon.adapters.mcp_proxy.dialect import Json, own_identity, without_tasks
from deadreckon.adapters.mcp_proxy.link import Link, Unreachable
from deadreckon.concurrency.groups import task_group
from deadreckon.schemas.mcp import McpServer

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
    greetings = [link.greeting for link in links]
    capabilities = without_tasks(_merged([{"tools": {}}, *(each.get("capabilities", {}) for each in greetings)]))
    if len(links) == 1:
        return greetings[0] | {"capabilities": capabilities}
    instructions = [f"{link.name}: {text}" for link in links if (text := link.greeting.get("instructions"))]
    protocol = min(each["protocolVersion"] for each in greetings)
    answer = {"protocolVersion": protocol, "capabilities": capabilities, "serverInfo": own_identity()}
    return answer | ({"instructions": "\n\n".join(instructions)} if instructions else {})


async def route(links: Sequence[Link], method: str, params: Json, forward: Forward) -> Json:
    if len(links) == 1:
        return await forward(links[0], params)
    area, ref = method.partition("/")[0], params.get("ref")
    able = [link for link in links if link.offers(area)]
    match method, params:
        case "ping", _:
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
    def __init__(self, servers: Mapping[str, McpServer], group: TaskGroup, agent: Agent) -> None:
        self.links = [Link(name, server, agent, group, self._forget_tools) for name, server in servers.items()]
        self.greeting: Json = {}
        """What the servers say of themselves, as one answer to `initialize`."""
        self.handlers: dict[str, Callable[[Asking, Json], Awaitable[Json]]] = {}
        """For the methods that do not just pass through."""
        self.on_ready: Callable[[], object] = lambda: None
        self._tools: dict[str, ServedTool] | None = None

    async def connect(self) -> None:
        problems: list[Unreachable] = []

        async def connect(link: Link) -> None:
            try:
                await link.connect()
            except Unreachable as error:
                problems.append(error)

        async with task_group() as group:
            for link in self.links:
                group.start_soon(connect, link)
        if problems:
            raise problems[0]
        self.greeting = _greeting(self.links)

    def release(self) -> None:
        for link in self.links:
            link.release()

    def _forget_tools(self) -> None:
        self._tools = None

    async def tools(self, *, anew: bool = False) -> dict[str, ServedTool]:
        if anew or self._tools is None:
            self._tools = None  # also if the listing fails
            self._tools = await served_tools(self.links)
        return self._tools

    async def set_log_level(self, params: Json) -> None:
        """For the servers that keep one. The others are told in each request."""
        for link in self.links:
            if link.offers("logging") and not link.stateless:
                await link.request("logging/setLevel", params)

    async def request(self, method: str, params: Json, asking: Asking | None = None) -> Json:
        if asking is not None and method in self.handlers:
            return await self.handlers[method](asking, params)
        return await route(self.links, method, params, lambda link, passed: link.request(method, passed, asking))


NewRelay = Callable[[Agent], Relay]
