"""Streamable HTTP on loopback. The SDK's manager serves sessions only for its own Server class, so we keep ours."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, StreamableHTTPServerTransport
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import (
    RequestBodyLimitMiddleware,
    TransportSecurityMiddleware,
    TransportSecuritySettings,
)
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deadreckon.adapters.mcp_proxy import session
from deadreckon.adapters.mcp_proxy.agent import IDLE_SECONDS
from deadreckon.adapters.mcp_proxy.dialect import Json, Params, without
from deadreckon.adapters.mcp_proxy.relay import NewRelay
from deadreckon.adapters.mcp_proxy.stateless import StatelessAgents
from deadreckon.concurrency.groups import background_tasks
from deadreckon.host import web_server
from deadreckon.mcp.surrogates import readable_request
from deadreckon.schemas import limits

PATH = "/mcp"


def _readable(receive: Receive) -> Receive:
    async def whole() -> Message:
        pieces = []
        while (message := await receive())["type"] == "http.request":
            pieces.append(message.get("body", b""))
            if not message.get("more_body"):
                return {**message, "body": readable_request(b"".join(pieces))}
        return message

    return whole


async def _serve_stateless(agents: StatelessAgents, context: ServerRequestContext[Any, Any]) -> Json:
    async def notify(method: str, params: Params) -> None:
        notification: Any = types.Notification[Any, str](method=method, params=params)
        await context.session.send_notification(notification, related_request_id=context.request_id)

    headers = context.request.headers if context.request else None
    return await agents.serve(context.request_id, context.method, without(context.params), notify, headers)


def _without_sessions(agents: StatelessAgents) -> StreamableHTTPSessionManager:
    """For 2026-07-28. The SDK checks the headers and writes the stream, and our middleware answers every request."""
    server: Server[Any] = Server("deadreckon")
    server.middleware[:] = [lambda ctx, call_next: _serve_stateless(agents, ctx)]
    return StreamableHTTPSessionManager(server, max_request_body_size=2 * limits.MCP_REQUEST_BYTES)  # ours comes first


class _Sessions:
    def __init__(self, new_relay: NewRelay, stateless: ASGIApp, port: int, group: TaskGroup) -> None:
        self._serve, self._stateless, self._group = partial(session.serve, new_relay), stateless, group
        self._open: dict[str | None, StreamableHTTPServerTransport] = {}
        hosts = [f"{host}:{port}" for host in ("127.0.0.1", "localhost")]
        allowed = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=[f"http://{host}" for host in hosts])
        self._guard = TransportSecurityMiddleware(allowed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        version, session_id = map(request.headers.get, (MCP_PROTOCOL_VERSION_HEADER, MCP_SESSION_ID_HEADER))
        app = await self._guard.validate_request(request) or self._app(scope["path"], version, session_id)
        await app(scope, _readable(receive), send)

    def _app(self, path: str, version: str | None, session_id: str | None) -> ASGIApp:
        if path.rstrip("/") != PATH:
            return Response(f"the MCP endpoint is {PATH}", 404)
        if session_id in self._open:
            return self._open[session_id].handle_request
        if version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS:
            return self._stateless
        if session_id is not None:
            return Response("this session has ended. Initialize again.", 404)
        if len(self._open) >= limits.MCP_SESSIONS:
            return Response(f"{limits.MCP_SESSIONS} sessions are open, which is the limit. Close one.", 503)
        return self._begin

    async def _begin(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport = StreamableHTTPServerTransport(uuid4().hex, idle_timeout=IDLE_SECONDS)
        self._open[transport.mcp_session_id], accepted = transport, False

        async def watched(message: Message) -> None:
            nonlocal accepted
            accepted = accepted or message.get("status", 400) < 400
            await send(message)

        await self._group.start(self._run, transport)
        try:
            await transport.handle_request(scope, receive, watched)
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


async def serve_http(new_relay: NewRelay, port: int, announce: Callable[[str], None]) -> None:
    with web_server.listen(str(port)) as listener:
        async with background_tasks() as group:
            stateless = _without_sessions(StatelessAgents(new_relay, group, several=True))
            sessions = _Sessions(new_relay, stateless.handle_request, listener.getsockname()[1], group)
            limited = RequestBodyLimitMiddleware(sessions, limits.MCP_REQUEST_BYTES)
            async with stateless.run(), web_server.serving(limited, listener) as url:
                announce(url + PATH)
                await anyio.sleep_forever()
