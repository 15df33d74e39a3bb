"""An MCP server that keeps its own record: `python mcp_server.py FOLDER [--http] [--json]`.

It is written by hand, so that it starts at once and can misbehave on the wire. `McpService` is the tests' side.
A call of `send` misbehaves as its text says, after it has committed:
  drop: the connection ends       drop-once: only for the first request     error: an isError result
  hang: no answer, ever           hang-once: only for the first request
Before it commits: `refuse` gives an isError result, and `late` waits for FOLDER/go. With `find` it only looks.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY_META = "example.com/key"


def _tool(name, required=(), optional=(), **hints):
    properties = {each: {"type": "string"} for each in (*required, *optional)}
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": f"Does {name}.", "inputSchema": schema, "annotations": hints}


TOOLS = [
    _tool("send", ["text"], ["key"]),
    _tool("find", ["key"], readOnlyHint=True),
    _tool("retract", ["id"], idempotentHint=True),
    _tool("environment", readOnlyHint=True),
    _tool("picture", readOnlyHint=True),
]


class McpService:
    def __init__(self, folder):
        self.folder, self.process, self.url = Path(folder), None, None
        self.folder.mkdir(parents=True, exist_ok=True)

    def _read(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def write(self, name, entry):
        with open(self.folder / name, "a") as file:
            file.write(json.dumps(entry) + "\n")

    @property
    def effects(self):
        return self._read("effects")

    @property
    def pids(self):
        return self._read("pids")

    @property
    def resumptions(self):
        return self._read("resumptions")

    def requests(self, tool="send"):
        return [each for each in self._read("requests") if each["name"] == tool]

    def table(self, name="post", transport="stdio"):
        """Its table for deadreckon.toml. For "http" or "json" (answers with no event stream) it is started."""
        if transport == "stdio":
            arguments = json.dumps(["-I", __file__, str(self.folder)])
            return f"[mcp.{name}]\ncommand = {json.dumps(sys.executable)}\nargs = {arguments}\n"
        if self.process is None:
            command = [sys.executable, "-I", __file__, str(self.folder), "--http", f"--{transport}"]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            self.url = self.process.stdout.readline().strip()
        return f'[mcp.{name}]\nurl = "{self.url}"\n'

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()


class Drop(Exception):
    pass


def _text(text, **more):
    return {"content": [{"type": "text", "text": text}], **more}


def _structured(value):
    return _text(json.dumps(value), structuredContent=value)


def _send(record, text, key):
    if text == "refuse":
        return _text("the mailbox is full", isError=True)
    while text == "late" and not (record.folder / "go").exists():
        time.sleep(0.01)
    effect = next((each for each in record.effects if key and each.get("key") == key), None)
    if effect is None:
        record.write("effects", effect := {"id": f"m{len(record.effects) + 1}", "text": text, "key": key})
    fault = text.removesuffix("-once") if len(record.requests()) == 1 else text
    if fault == "drop":
        raise Drop
    if fault == "hang":
        threading.Event().wait()
    return _text("the disk failed", isError=True) if fault == "error" else _structured({"id": effect["id"]})


def _exists(pid):
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _call(record, params, headers):
    seen = {"authorization": headers.get("authorization"), "pid": os.getpid()}
    record.write("requests", params | seen | {"living": list(filter(_exists, record.pids))})
    arguments = params.get("arguments") or {}
    match "find" if arguments.get("text") == "find" else params["name"]:
        case "send":
            return _send(record, arguments["text"], arguments.get("key") or params.get("_meta", {}).get(KEY_META))
        case "find":
            found = [{"id": each["id"]} for each in record.effects if each.get("key") == arguments["key"]]
            return _structured({"messages": found})
        case "retract":
            record.write("effects", {"retracted": arguments["id"]})
            return _text("retracted")
        case "environment":
            return _structured(dict(os.environ))
        case "picture":
            image = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}
            return {"content": [{"type": "text", "text": "A chart:"}, *record._read("pictures"), image]}
    return _text("no such tool", isError=True)


def _answer(record, message, headers):
    params, reply = message.get("params") or {}, {"jsonrpc": "2.0", "id": message["id"]}
    match message["method"]:
        case "initialize":
            info = {"name": "post", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
        case "ping":
            result = {}
        case "tools/list":
            start = int(params.get("cursor") or 0)
            result = {"tools": TOOLS[start : start + 2]}
            result |= {"nextCursor": str(start + 2) if start + 2 < len(TOOLS) else ""}  # as some servers end a list
        case "tools/call":
            result = _call(record, params, headers)
        case _:
            return json.dumps(reply | {"error": {"code": -32601, "message": "Method not found"}})
    return json.dumps(reply | {"result": result})


def _serve_stdio(record):
    """A call in progress outlives the end of stdin, as it does in many servers."""

    def handle(message):
        try:
            os.write(1, _answer(record, message, {}).encode() + b"\n")
        except Drop:
            os._exit(1)

    for message in map(json.loads, sys.stdin):
        if "id" in message and "method" in message:
            threading.Thread(target=handle, args=[message]).start()


def _serve_http(record, streams):
    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def head(self, status, kind="application/json"):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("mcp-session-id", str(os.getpid()))
            self.end_headers()

        def do_GET(self):
            if "last-event-id" in self.headers:
                record.write("resumptions", self.headers["last-event-id"])
            self.head(405)

        def do_DELETE(self):
            self.head(200)

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if "id" not in message:
                return self.head(202)
            try:
                if streams:  # with an event id, which invites the client to resume
                    self.head(200, "text/event-stream")
                    self.wfile.write(b"id: 1\nretry: 10\ndata:\n\n")
                    return self.wfile.write(f"data: {_answer(record, message, self.headers)}\n\n".encode())
                answer = _answer(record, message, self.headers)
                self.head(200)
                return self.wfile.write(answer.encode())
            except Drop:
                return self.connection.shutdown(socket.SHUT_RDWR)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"http://127.0.0.1:{server.server_port}/mcp", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    own_record = McpService(sys.argv[1])
    own_record.write("pids", os.getpid())
    if "--http" in sys.argv:
        _serve_http(own_record, streams="--json" not in sys.argv)
    else:
        _serve_stdio(own_record)
