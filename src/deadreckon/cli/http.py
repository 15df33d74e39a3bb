"""A small HTTP server whose handler runs on the caller's event loop."""

import asyncio
import socket
import socketserver
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from deadreckon.errors import UsageError
from deadreckon.schemas import limits

_IDLE_SECONDS = 30


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    """By names in lower case."""
    body: bytes


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = {}


Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not port.isdecimal() or int(port) > 65_535:
        raise UsageError(f"{text!r} is no address to listen on. Write PORT, or HOST:PORT.")
    return host.strip("[]") or "127.0.0.1", int(port)


class _Exchange(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = _IDLE_SECONDS

    def _serve(self) -> None:
        length, url = self.headers.get("Content-Length") or "0", urlsplit(self.path)
        if not length.isdecimal() or int(length) > limits.MESSAGE_BYTES:
            response = Response(413, f"a request may hold {limits.MESSAGE_BYTES} bytes\n".encode())
        else:
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.command, url.path, dict(parse_qsl(url.query)), headers, self.rfile.read(int(length)))
            response = asyncio.run_coroutine_threadsafe(self.server.handler(request), self.server.loop).result()
        self.send_response(response.status)
        described = {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        for name, value in {**described, **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    do_GET = do_POST = _serve

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # a browser opens more connections at once than the default of 5

    def __init__(self, where: tuple[str, int], handler: Handler) -> None:
        self.address_family = socket.AF_INET6 if ":" in where[0] else socket.AF_INET
        self.handler, self.loop = handler, asyncio.get_running_loop()
        super().__init__(where, _Exchange)

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # without the lookup of our own name

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError | CancelledError):
            super().handle_error(request, client_address)


@asynccontextmanager
async def serving(where: str, handler: Handler) -> AsyncIterator[str]:
    """Yields the URL."""
    try:
        server = _Server(address(where), handler)
    except OSError as error:
        raise UsageError(f"cannot listen on {where}: {error.strerror}. Choose another address.") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        host, port = server.socket.getsockname()[:2]
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            server.shutdown()
