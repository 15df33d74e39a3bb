"""Serves an ASGI application with uvicorn, on the caller's event loop. Signals and logging stay the caller's."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import anyio
import uvicorn
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from deadreckon.concurrency.groups import task_group
from deadreckon.errors import UsageError

logger = logging.getLogger(__name__)

_SILENT_SECONDS = 30.0


def listen(address: str) -> socket.socket:
    """On loopback, unless a host is named."""
    host, _, port = address.strip().rpartition(":")
    if not port.isdecimal() or int(port) > 65_535:
        raise UsageError(f"{address!r} is no address to listen on. Write PORT, or HOST:PORT.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]") or "127.0.0.1", int(port)), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {address}: {error.strerror}. Choose another port, or 0 for any.") from error


class _Connection(H11Protocol):
    """uvicorn would wait for ever for the rest of a request. This reads its `cycle`, which is not documented."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_SILENT_SECONDS, self._close_unless_answering)

    def data_received(self, data: bytes) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(_SILENT_SECONDS, self._close_unless_answering)
        super().data_received(data)

    def _close_unless_answering(self) -> None:
        if self.cycle is None or self.cycle.more_body or self.cycle.response_complete:
            self.transport.close()


class _Server(uvicorn.Server):
    capture_signals = nullcontext  # type: ignore[assignment]


async def _logging_bugs(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        await app(scope, receive, send)
    except ClientDisconnect:
        pass
    except Exception:
        logger.exception("an HTTP request failed")


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket) -> AsyncIterator[str]:
    """Yields the URL. At the end it closes the listener, and cancels the requests that are under way."""
    config = uvicorn.Config(
        partial(_logging_bugs, app),
        interface="asgi3",
        http=_Connection,
        ws="none",
        lifespan="off",
        workers=1,  # or it reads WEB_CONCURRENCY
        proxy_headers=False,
        log_config=None,
        log_level="critical",
        timeout_graceful_shutdown=0,
    )
    server, (host, port) = _Server(config), listener.getsockname()[:2]

    async def serve() -> None:
        with anyio.CancelScope(shield=True):  # cancelled, it would leave its connections open
            await server.serve([listener])

    async with task_group() as group:
        group.start_soon(serve)
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            server.should_exit = True
