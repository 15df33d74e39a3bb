"""Starts the proxy: which servers, which task, and which transport."""

import io
import logging
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial

import anyio
from mcp.server.stdio import stdio_server

from deadreckon.adapters.mcp_proxy import proxy
from deadreckon.client.connection import Connection
from deadreckon.concurrency.loops import until_signalled
from deadreckon.config import settings as configuration
from deadreckon.config.settings import Settings
from deadreckon.config.variables import literal
from deadreckon.errors import UsageError
from deadreckon.host import log_output
from deadreckon.log.task_log import check_id
from deadreckon.mcp.surrogates import readable_request
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.mcp import McpServer


class _Interruptible(anyio.AsyncFile[str]):
    """With the SDK's own reader, a signal would have to wait for the agent's next line."""

    async def readline(self) -> str:
        line = await anyio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)
        return readable_request(line.encode()).decode()


def _mark(*identity: object) -> str:
    return digest(ascii(identity).encode())[:8]


def given_server(command: Sequence[str], url: str | None, trust: bool) -> McpServer:
    if url:
        if not url.lower().startswith(("http://", "https://")):
            raise UsageError("--url must start with http:// or https://")
        return McpServer(url=url, trust=trust or None)
    if shutil.which(command[0]) is None:
        raise UsageError(f"there is no program {command[0]!r}. Give its full path, with each argument as a word.")
    # The agent's host set these variables for the server that we stand in for.
    env = {name: literal(value) for name, value in configuration.command_environment(os.environ).items()}
    return McpServer(command=literal(command[0]), args=tuple(map(literal, command[1:])), env=env, trust=trust or None)


def configured_servers(settings: Settings, names: Sequence[str]) -> dict[str, McpServer]:
    if missing := [name for name in names if name not in settings.mcp]:
        known = ", ".join(settings.mcp) or "none"
        raise UsageError(f"there is no [mcp.{missing[0]}] in the settings. There is: {known}.")
    if not settings.mcp:
        raise UsageError(
            "no server to stand in front of. Give one after --, or by --url, or as [mcp.NAME] in deadreckon.toml. "
            "If the agent starts this command in another folder, set DEADRECKON_CONFIG to that file."
        )
    return {name: settings.mcp[name] for name in names or settings.mcp}


def serve(
    command: Sequence[str],
    names: Sequence[str],
    url: str | None,
    trust: bool,
    given_id: str | None,
    port: int | None,
    on_ready: Callable[[str, str], None],
) -> None:
    """`on_ready` gets the task's id, and where the proxy serves."""
    settings = configuration.load()
    if command or url:
        mark = _mark(*command, url)
        servers = {f"server-{mark}": given_server(command, url, trust)}
    else:
        mark, servers = _mark(str(settings.config), *sorted(set(names))), configured_servers(settings, names)
    task_id = check_id(f"mcp-{mark}" if given_id is None else given_id)
    log_output.for_a_command(logging.WARNING)

    async def work() -> None:
        async with Connection(settings) as client, proxy.running(client, task_id, servers) as running:
            if port is None:
                on_ready(task_id, "stdio")
                wire = io.TextIOWrapper(os.fdopen(os.dup(sys.stdin.fileno()), "rb"), encoding="utf-8", errors="replace")
                async with stdio_server(_Interruptible(wire)) as streams:
                    await running.serve(*streams)
            else:
                from deadreckon.adapters.mcp_proxy import http

                await http.serve_http(running.relay, port, partial(on_ready, task_id))

    anyio.run(until_signalled, work, lambda: None)
