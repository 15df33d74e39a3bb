"""Reaches a server over stdio or streamable HTTP, in a way that sends nothing twice."""

import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TextIO

import anyio
import httpx2
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from deadreckon.config.variables import expanded, refuse_forms
from deadreckon.errors import ToolError
from deadreckon.host import processes
from deadreckon.mcp import surrogates
from deadreckon.schemas import limits
from deadreckon.schemas.mcp import McpServer

MOST_PAGES = 1000


async def _refuse_resumption(request: httpx2.Request) -> None:
    if "last-event-id" in request.headers:
        raise ConnectionAbortedError("a broken stream is not resumed")


@asynccontextmanager
async def transport(name: str, server: McpServer, *, stderr: TextIO | None = None) -> AsyncIterator[Any]:
    """The streams for an SDK Client or ClientSession. On leaving, a stdio server is ended with all that it started."""
    for key in (*server.env, *server.headers):
        refuse_forms(f"[mcp.{name}], in the name of a variable or a header", key)
    if server.cwd and not os.path.isdir(server.cwd):
        refuse_forms(f"[mcp.{name}] cwd", server.cwd)
    if server.command is None:
        # A line break would be refused in words that quote the header's value.
        headers = {header: expanded(f"mcp.{name}", value).strip() for header, value in server.headers.items()}
        if broken := [header for header, value in headers.items() if not (value.isascii() and value.isprintable())]:
            raise ToolError(f"[mcp.{name}]: the header {broken[0]} must be one line of ASCII")
        url = expanded(f"mcp.{name}", server.url or "")
        hooks: dict[str, list[Any]] = {"request": [_refuse_resumption], "response": [surrogates.mend_response]}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(30, read=None), event_hooks=hooks) as http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=limits.VALUE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams
        return
    # It finds this server's processes, and falls under our own tag, by which they are found after our death.
    tag = "/".join(filter(None, (os.environ.get(processes.OWNER_VARIABLE), f"mcp-{secrets.token_hex(8)}")))
    parameters = StdioServerParameters(
        command=os.path.expanduser(expanded(f"mcp.{name}", server.command)),
        args=[expanded(f"mcp.{name}", each) for each in server.args],
        env={key: expanded(f"mcp.{name}", value) for key, value in server.env.items()}
        | {processes.OWNER_VARIABLE: tag},
        cwd=server.cwd,
        encoding=surrogates.ENCODING,
    )
    try:
        async with stdio_client(parameters, stderr or sys.stderr) as streams:
            yield streams
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(processes.end, tag)


async def list_tools(session: ClientSession) -> list[types.Tool]:
    """Every page."""
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MOST_PAGES):
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor) if cursor else None)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ToolError(f"its list of tools does not end within {MOST_PAGES} pages")
