"""A ticket service on loopback, with no keys and no search: each request that reaches it files a ticket."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from typing import Any


class TicketService(TCPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/tickets"
        self.tickets: list[bytes] = []


class _Handler(BaseHTTPRequestHandler):
    server: TicketService

    def do_POST(self) -> None:
        self.server.tickets.append(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        reply = json.dumps({"ticket": len(self.server.tickets)}).encode()
        self.send_response(201)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def running() -> Iterator[TicketService]:
    with TicketService() as service:
        threading.Thread(target=service.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
