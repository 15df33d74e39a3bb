"""Adds the tools of MCP servers to the user's. The SDK is imported only if there is a server."""

import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deadreckon.config import settings
from deadreckon.config.variables import expanded
from deadreckon.errors import ToolError
from deadreckon.schemas import limits
from deadreckon.schemas.mcp import McpServer
from deadreckon.schemas.values import Sandbox, Setup
from deadreckon.services.executor.loading import BUILT_IN, load_tools
from deadreckon.tools.definition import Tool

if TYPE_CHECKING:
    from deadreckon.mcp.sessions import Sessions

Tools = dict[str, Tool[..., Any]]
Servers = Mapping[str, McpServer]


class McpTools:
    """Keeps a worker's servers from their first use until `close`. Both methods block."""

    def __init__(self) -> None:
        self._sessions: Sessions | None = None
        self._lock = threading.Lock()

    def added_to(self, users_tools: Tools, servers: Servers) -> Tools:
        if not servers:
            return users_tools
        from deadreckon.mcp.sessions import Sessions

        with self._lock:
            sessions = self._sessions = self._sessions or Sessions()
        tools = dict(users_tools)
        for name, server in servers.items():
            for tool in sessions.tools(name, server):
                if tool.name in BUILT_IN or tools.setdefault(tool.name, tool) is not tool:
                    raise ToolError(
                        f"[mcp.{name}]: there is a tool named {tool.name} already. "
                        "Give the server another prefix, or leave the tool out with `only`."
                    )
        if len(tools) > limits.TOOLS_PER_TASK:
            raise ToolError(
                f"with the MCP servers', {len(tools)} tools are past the limit of {limits.TOOLS_PER_TASK} for one "
                "task. Choose among a server's tools with `only`."
            )
        return tools

    def close(self) -> None:
        with self._lock:
            sessions, self._sessions = self._sessions, None
        if sessions is not None:
            sessions.close()

    @property
    def in_use(self) -> bool:
        return self._sessions is not None


def recorded_servers(setup: Setup) -> Servers:
    """From the task's own settings file, as it is now, and never from where the worker happens to stand."""
    return {} if setup.own_loop else servers_in(setup.config)


def servers_in(config: str | None) -> Servers:
    if config is None or not os.path.isfile(config):
        return {}
    servers: Servers = settings.read_file(Path(config)).get("mcp", {})
    return servers


def _paths_of(name: str, server: McpServer) -> Iterator[Path]:
    """Whatever in a server's command line and environment could name a file."""
    if server.command is None:
        return
    command, *words = (expanded(f"mcp.{name}", each) for each in (server.command, *server.args, *server.env.values()))
    parts = [part for word in words for part in word.replace("=", " ").replace(os.pathsep, " ").split()]
    for word in (".", command, shutil.which(command) or command, *words, *parts):
        path = Path(os.path.abspath(os.path.join(server.cwd or ".", os.path.expanduser(word))))
        yield from (Path(os.path.realpath(each)) for each in (path, *path.parents))  # a link on the way counts too


def refuse_escapes(
    servers: Servers, config: Path | str | None, sandbox: Sandbox | None, workspace: Path | str | None
) -> None:
    """Servers run outside the sandbox, so a sandboxed agent must have no say in what they are."""
    if sandbox is None or workspace is None:
        return
    writable = [Path(os.path.realpath(each)) for each in (workspace, *sandbox.shared)]
    for name, server in servers.items():
        for path in (*([Path(config)] if config else []), *_paths_of(name, server)):
            if any(map(path.is_relative_to, writable)):
                raise ToolError(
                    f"[mcp.{name}] is used outside the sandbox, and depends on {path}, where the sandboxed agent can "
                    "write. Keep the settings file (see DEADRECKON_CONFIG) and the server's files outside the "
                    "workspace and the shared folders."
                )


def tried(users_tools: Tools, servers: Servers) -> Tools:
    """Starts and ends each server, to refuse early what cannot work. The tools are for reading, not for calling."""
    with closing(McpTools()) as mcp:
        return mcp.added_to(users_tools, servers)


def tried_for(setup: Setup) -> Tools:
    servers = recorded_servers(setup)
    refuse_escapes(servers, setup.config, setup.sandbox, setup.workspace)
    return tried(load_tools(setup.tools, setup.directory), servers)
