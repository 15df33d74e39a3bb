"""A ticket service on loopback. It has no idempotency keys: every POST makes a ticket."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class TicketService(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tickets: list[dict[str, Any]] = []
        self.accepted = threading.Event()
        self.may_reply = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    server: TicketService

    def do_POST(self) -> None:
        ticket = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ticket["id"] = 41 + len(self.server.tickets)
        self.server.tickets.append(ticket)
        self.server.accepted.set()
        if self.server.may_reply.is_set():
            self._reply(ticket)
        else:
            self.server.may_reply.wait()  # by then its caller is dead

    def do_GET(self) -> None:
        self._reply(self.server.tickets)

    def _reply(self, value: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass
