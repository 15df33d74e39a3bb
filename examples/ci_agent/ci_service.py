"""A stand-in for a CI service. It honours idempotency keys, and loses its first reply."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class CIService(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.runs: dict[str, dict[str, object]] = {}
        self.requests = 0


class Handler(BaseHTTPRequestHandler):
    server: CIService

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        runs = self.server.runs
        run = runs.setdefault(self.headers["Idempotency-Key"], {"run": len(runs) + 1, **request})
        self.server.requests += 1
        if self.server.requests == 1:
            return  # the run has started, and the caller never hears of it
        self.send_response(201)
        self.end_headers()
        self.wfile.write(json.dumps(run).encode())

    def log_message(self, *_: object) -> None:
        pass
