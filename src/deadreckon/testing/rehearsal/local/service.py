"""A ticket service on loopback, with keys, a search that lags, and a token that can be revoked."""

import json
import math
import os
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

_tickets: list[dict[str, Any]] = []


def tickets_with(mark: str) -> list[dict[str, Any]]:
    """The service's own record, which needs neither the tool's token nor its search."""
    return [ticket for ticket in _tickets if mark in ticket["title"]]


class _Service(HTTPServer):
    def __init__(self, settings: Mapping[str, str]) -> None:
        self.honours_keys = {"honoured": True, "ignored": False}[settings["TICKETS_KEYS"].lower()]
        self.lookup_lag = float(settings["TICKETS_LOOKUP_LAG"])
        self.revoke_delay = float(settings["TICKETS_REVOKE_DELAY"])
        self.token, self.token_ends = secrets.token_hex(16), math.inf
        super().__init__(("127.0.0.1", 0), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Service

    def _serve(self) -> None:
        service, now = self.server, time.time()
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Authorization"] != service.token or now >= service.token_ends:
            self._reply(401, "the token is not valid")
        elif self.command == "DELETE":
            service.token_ends = now + service.revoke_delay
            self._reply(200, "revoked")
        elif self.command == "GET":
            indexed = [ticket for ticket in _tickets if now >= ticket["at"] + service.lookup_lag]
            self._reply(200, [ticket for ticket in indexed if self.path == f"/search/{ticket['key']}"])
        else:
            ticket = json.loads(body) | {"id": len(_tickets) + 1, "at": now}
            earlier = [other for other in _tickets if service.honours_keys and other["key"] == ticket["key"]]
            if not earlier:
                _tickets.append(ticket)
            self._reply(200, earlier[0] if earlier else ticket)

    do_GET = do_POST = do_DELETE = _serve

    def _reply(self, status: int, value: object) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def running(settings: Mapping[str, str] = os.environ) -> Iterator[dict[str, str]]:
    """Starts the service, and yields the environment variables that the tools need."""
    Path(settings["SHARED_FOLDER"]).mkdir(exist_ok=True)
    with _Service(settings) as service:
        threading.Thread(target=service.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield {"TICKETS_URL": f"http://127.0.0.1:{service.server_port}", "TICKETS_TOKEN": service.token}
        finally:
            service.shutdown()
