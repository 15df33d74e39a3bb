"""A service on loopback, in HTTP or TLS, that keeps its own record of what it received."""

import base64
import gzip
import hashlib
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl

from deadreckon.gateway.certificates import Authority
from support.http_server import Gate

BLOCK = hashlib.shake_128().digest(1024 * 1024)


class Received(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


class Call(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return lambda: self.server.serve(self)
        raise AttributeError(name)

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, body, status=200, headers=()):
        self.start(status, {"Content-Length": len(body), **dict(headers)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class WebService(ThreadingHTTPServer):
    """A request is recorded as soon as it is whole. A read gets "hello", and a write "receipt N".

    The last part of the path can ask for something else:

    held        waits at `gate` before it answers
    late        waits at `gate` before it is even recorded
    lost        closes without an answer
    cut         closes in the middle of the answer
    stream      sends "first", waits at `gate`, and sends "last"
    large?mb=N  sends N copies of BLOCK
    gzip        compresses the answer
    unframed    ends the answer by closing
    early       answers 413 without reading the body
    echo        sends the body back while it is still coming, and records nothing
    socket      is a WebSocket that echoes one short message
    500         or any other status

    `next_mishaps` does the same to the coming writes, whatever their paths.
    With `roots`, it speaks TLS, and writes there what a client must trust.
    """

    request_queue_size = 128

    def __init__(self, roots=None, name="localhost"):
        super().__init__(("127.0.0.1", 0), Call)
        self.port, self.roots, self.context = self.server_port, roots, None
        if roots:
            authority = Authority()
            with roots.open("ab") as file:
                file.write(authority.pem)
            self.context = authority.context_for(name)
            self.context.num_tickets = 2
        self.url = f"{'https' if roots else 'http'}://{name}:{self.port}"
        self.received, self.next_mishaps, self.connections = [], [], 0
        self.gate = Gate()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    @property
    def writes(self):
        return [each for each in self.received if each.method not in ("GET", "HEAD", "OPTIONS")]

    def finish_request(self, request, client_address):
        self.connections += 1
        with self.context.wrap_socket(request, server_side=True) if self.context else request as connection:
            super().finish_request(connection, client_address)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            super().handle_error(request, client_address)

    def __exit__(self, *_):
        self.gate.open()
        self.shutdown()
        self.server_close()

    def serve(self, call):
        is_read = call.command in ("GET", "HEAD", "OPTIONS")
        path, _, query = call.path.partition("?")
        how = self.next_mishaps.pop(0) if self.next_mishaps and not is_read else path.rpartition("/")[2]
        if how == "early":
            call.reply(b"too large", 413, {"Connection": "close"})
            return
        if how == "echo":
            call.start(200, {"Content-Length": (left := int(call.headers["Content-Length"]))})
            while data := call.rfile.read(min(left, len(BLOCK))):
                left -= call.wfile.write(data)
            return
        call.body = call.read_body()
        if how == "late":
            self.gate.hold()
        self.received.append(Received(call.command, call.path, dict(call.headers), call.body))
        status, body, headers = self.answer(call, is_read)
        if how == "held":
            self.gate.hold()
        call.close_connection |= how in ("lost", "cut", "unframed", "socket")
        if special := getattr(self, f"_send_{how}", None):
            special(call, body, **dict(parse_qsl(query)))
        else:
            call.reply(body, int(how) if how.isdigit() and len(how) == 3 else status, headers)

    def answer(self, call, is_read):
        return (200, b"hello", {}) if is_read else (201, b"receipt %d" % len(self.writes), {})

    def _send_lost(self, call, body):
        pass

    def _send_cut(self, call, body):
        call.start(200, {"Content-Length": len(body)})
        call.wfile.write(body[:4])

    def _send_stream(self, call, body):
        call.start(200, {"Transfer-Encoding": "chunked"})
        call.chunk(b"first\n")
        self.gate.hold()
        call.chunk(b"last\n")
        call.chunk(b"")

    def _send_large(self, call, body, mb):
        call.start(200, {"Content-Length": int(mb) * len(BLOCK)})
        for _ in range(int(mb)):
            call.wfile.write(BLOCK)

    def _send_gzip(self, call, body):
        call.reply(gzip.compress(body), 200, {"Content-Encoding": "gzip"})

    def _send_unframed(self, call, body):
        call.start(200, {})
        call.wfile.write(body)

    def _send_socket(self, call, body):
        proof = hashlib.sha1(f"{call.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
        accept = base64.b64encode(proof.digest()).decode()
        call.start(101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept})
        for _ in ("the message", "the closing frame"):
            kind, length = call.rfile.read(2)
            mask, masked = call.rfile.read(4), call.rfile.read(length & 127)
            call.wfile.write(bytes([kind, len(masked), *(byte ^ mask[at % 4] for at, byte in enumerate(masked))]))
