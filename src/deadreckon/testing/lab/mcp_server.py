"""The lab's services as an MCP server. Its listed schemas never change."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.shared.memory import create_client_server_memory_streams

from deadreckon.concurrency.groups import background_tasks
from deadreckon.testing.lab.catalog import APIS, KEY_ARGUMENT, SERVICES, Api, Json
from deadreckon.testing.lab.service import ServiceError


def _schema(required: dict[str, str], *optional: str) -> Json:
    properties = {name: {"type": kind} for name, kind in (required | dict.fromkeys(optional, "string")).items()}
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _tools(api: Api) -> list[types.Tool]:
    is_batch = any(service.api is api and service.rows > 1 for service in SERVICES)
    place, keys = {api.place: "string"}, [KEY_ARGUMENT] if api.takes_key else []
    content = {api.content: "array" if is_batch else "string"}
    tools = [types.Tool(name=api.write, input_schema=_schema(place | content, *keys))]
    if api.read is not None:
        hints = types.ToolAnnotations(read_only_hint=True)
        tools.append(types.Tool(name=api.read, input_schema=_schema(place), annotations=hints))
    return tools


TOOLS = [tool for api in APIS for tool in _tools(api)]


@asynccontextmanager
async def serving(write: Callable[[Json], Awaitable[Json]], read: Callable[[], list[Json]]) -> AsyncIterator[Any]:
    """Gives a client's streams. Like a server on stdio, it lives and freezes with the process that started it."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=TOOLS)

    async def call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            is_read = any(params.name == api.read for api in APIS)
            text, is_error = json.dumps(read() if is_read else await write(params.arguments or {})), False
        except (ServiceError, TimeoutError) as error:
            text, is_error = str(error), True
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)

    server: Server[Any] = Server("lab", on_list_tools=list_tools, on_call_tool=call_tool)
    async with create_client_server_memory_streams() as (theirs, ours), background_tasks() as group:
        group.start_soon(server.run, *ours, server.create_initialization_options())
        yield theirs
