"""One agent, on stdin and stdout."""

import io
import os
import sys

import anyio
from mcp.server.stdio import stdio_server

from deadreckon.adapters.mcp_proxy.link import Serve
from deadreckon.mcp.surrogates import readable_request


class _Interruptible(anyio.AsyncFile[str]):
    """With the SDK's own reader, a signal would have to wait for the agent's next line."""

    async def readline(self) -> str:
        line = await anyio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)
        return readable_request(line.encode()).decode()


async def serve_stdio(serve: Serve) -> None:
    wire = io.TextIOWrapper(os.fdopen(os.dup(sys.stdin.fileno()), "rb"), encoding="utf-8", errors="replace")
    async with stdio_server(_Interruptible(wire)) as streams:
        await serve(*streams)
