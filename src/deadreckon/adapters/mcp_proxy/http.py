"""Streamable HTTP on loopback. The SDK's session manager serves only its own Server class, so we keep our own."""

from collections.abc import Callable
from uuid import uuid4

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, StreamableHTTPServerTransport
from mcp.server.transport_security import (
    RequestBodyLimitMiddleware,
    TransportSecurityMiddleware,
    TransportSecuritySettings,
)
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from deadreckon.adapters.mcp_proxy.link import Serve
from deadreckon.concurrency.groups import background_tasks
from deadreckon.host import web_server
from deadreckon.mcp.surrogates import readable_request
from deadreckon.schemas import limits

PATH = "/mcp"
_IDLE_SECONDS = 1800


def _readable(receive: Receive) -> Receive:
    async def whole() -> Message:
        pieces = []
        while (message := await receive())["type"] == "http.request":
            pieces.append(message.get("body", b""))
            if not message.get("more_body"):
                return {**message, "body": readable_request(b"".join(pieces))}
        return message

    return whole


class _Sessions:
    def __init__(self, serve: Serve, port: int, group: TaskGroup) -> None:
        self._serve, self._group = serve, group
        self._open: dict[str | None, StreamableHTTPServerTransport] = {}
        hosts = [f"{host}:{port}" for host in ("127.0.0.1", "localhost")]
        allowed = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=[f"http://{host}" for host in hosts])
        self._guard = TransportSecurityMiddleware(allowed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        session = request.headers.get(MCP_SESSION_ID_HEADER)
        refusal = await self._guard.validate_request(request) or self._refusal(scope["path"], session)
        if refusal is not None:
            await refusal(scope, receive, send)
        elif session is None:
            await self._begin(scope, receive, send)
        else:
            await self._open[session].handle_request(scope, _readable(receive), send)

    def _refusal(self, path: str, session: str | None) -> Response | None:
        if path.rstrip("/") != PATH:
            return Response(f"the MCP endpoint is {PATH}", 404)
        if session is not None and session not in self._open:
            return Response("this session has ended. Initialize again.", 404)
        if session is None and len(self._open) >= limits.MCP_SESSIONS:
            return Response(f"{limits.MCP_SESSIONS} sessions are open, which is the limit. Close one.", 503)
        return None

    async def _begin(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport = StreamableHTTPServerTransport(uuid4().hex, idle_timeout=_IDLE_SECONDS)
        self._open[transport.mcp_session_id], accepted = transport, False

        async def watched(message: Message) -> None:
            nonlocal accepted
            accepted = accepted or message.get("status", 400) < 400
            await send(message)

        await self._group.start(self._run, transport)
        try:
            await transport.handle_request(scope, _readable(receive), watched)
        finally:
            if not accepted:
                await transport.terminate()

    async def _run(self, transport: StreamableHTTPServerTransport, *, task_status: TaskStatus[None]) -> None:
        try:
            async with transport.connect() as streams:
                task_status.started()
                with transport.idle_scope or anyio.CancelScope():
                    await self._serve(*streams)
        finally:
            del self._open[transport.mcp_session_id]
            with anyio.CancelScope(shield=True):
                await transport.terminate()


async def serve_http(serve: Serve, port: int, announce: Callable[[str], None]) -> None:
    with web_server.listen(str(port)) as listener:
        async with background_tasks() as group:
            sessions = _Sessions(serve, listener.getsockname()[1], group)
            limited = RequestBodyLimitMiddleware(sessions, limits.MCP_REQUEST_BYTES)
            async with web_server.serving(limited, listener) as url:
                announce(url + PATH)
                await anyio.sleep_forever()
