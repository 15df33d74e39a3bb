"""A small HTTP server on loopback, in a thread."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 120


class Gate:
    """Holds a request until the test has done its harm."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def hold(self):
        self._reached.set()
        self._open.wait(PATIENCE)

    def reached(self):
        assert self._reached.wait(PATIENCE), "the request never came"

    def open(self):
        self._open.set()


class Exchange(BaseHTTPRequestHandler):
    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.handle(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def json(self):
        return json.loads(self.body)

    def reply(self, value, status=200, headers=()):
        data = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Type": "application/json", "Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._gates = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def new_gate(self):
        self._gates.append(Gate())
        return self._gates[-1]

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # killed callers are the point
            super().handle_error(request, client_address)

    def __exit__(self, *_):
        for gate in self._gates:
            gate.open()
        self.shutdown()
        self.server_close()
