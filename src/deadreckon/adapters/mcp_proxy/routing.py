"""Requests that are no tool calls. One server gets them untouched; several are made to look like one."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

from deadreckon.adapters.mcp_proxy.link import Json, Link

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


def greeting(links: Sequence[Link], identity: Json) -> Json:
    """Our answer to `initialize`."""
    greetings = [link.greeting for link in links]
    capabilities = _merged([{"tools": {}}, *(each.get("capabilities", {}) for each in greetings)])
    capabilities.pop("tasks", None)  # a call that returns before its work is done would be confirmed too early
    if len(links) == 1:
        return greetings[0] | {"capabilities": capabilities}
    told = [f"{link.name}: {text}" for link in links if (text := link.greeting.get("instructions"))]
    version = min(each["protocolVersion"] for each in greetings)
    answer = {"protocolVersion": version, "capabilities": capabilities, "serverInfo": identity}
    return answer | ({"instructions": "\n\n".join(told)} if told else {})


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
