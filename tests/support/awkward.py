"""A mail service that is as awkward as real ones, with its own record. It also serves as an MCP server.

It cannot be searched by our key, lists older look-alikes, lags, answers errors as plain payloads, and can stop
halfway through a batch. `python awkward.py FOLDER` serves it over stdio.
"""

import json
import sys
import time
from pathlib import Path

ERRORS = {
    "429": {"status": 429, "message": "Too Many Requests", "retry_after_seconds": 0.2},
    "429 for long": {"status": 429, "message": "Too Many Requests", "retry_after_seconds": 3600},
    "400": {"status": 400, "message": "no such recipient"},
    "500 before": {"status": 500, "message": "Internal Server Error"},
}

READING = {
    "error_if": {"field": "ok", "equals": False},
    "errors": [
        {"status": 429, "means": "try-later"},
        {"status": 409, "text": "already recalled", "means": "already-done"},
        {"status": "4xx", "means": "not-happened"},
    ],
}


class Awkward:
    """All its state is in files, so that a test and a server's process share it."""

    def __init__(self, folder, now=time.time):
        self.folder, self.now = Path(folder), now
        self.folder.mkdir(parents=True, exist_ok=True)

    def _read(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def _write(self, name, entry):
        with open(self.folder / name, "a") as file:
            file.write(json.dumps(entry) + "\n")

    def set(self, *faults, lag=0, field="subject", listed_field="subject"):
        """The faults strike the next writes in turn. `field` is what it wants a mail's subject to be called."""
        terms = {"faults": [None] * len(self.requests) + list(faults), "lag": lag}
        self._write("terms", terms | {"field": field, "listed_field": listed_field})
        return self

    @property
    def terms(self):
        return self._read("terms")[-1]

    @property
    def requests(self):
        return self._read("requests")

    @property
    def effects(self):
        return [each["subject"] for each in self._read("entries") if not each["is_theirs"]]

    def add(self, to, subject, age=0, *, is_theirs=True, key=None):
        entry = {"id": f"m{len(self._read('entries')) + 1}", "to": to.lower(), "subject": subject}
        self._write("entries", entry | {"at": self.now() - age, "is_theirs": is_theirs, "key": key})
        return entry["id"]

    def search(self, to):
        while (self.folder / "slow").exists() and self.effects:
            self._write("slowed", None)
            time.sleep(0.05)
        shown = [each for each in self._read("entries") if each["at"] + self.terms["lag"] <= self.now()]
        ours = (each for each in reversed(shown) if to in (each["to"], "*"))
        return [{"id": e["id"], "to": e["to"], "subject": e["subject"], "sent": int(e["at"])} for e in ours]

    def _write_call(self, arguments, act):
        faults, number = self.terms["faults"], len(self.requests)
        self._write("requests", arguments)
        fault = faults[number] if number < len(faults) else None
        if fault == "hang":
            time.sleep(600)
        if fault in ERRORS:
            return {"ok": False, "error": ERRORS[fault]}
        answer = act(fault)
        if fault == "twice":
            act(fault)
        return {"ok": False, "error": ERRORS["500 before"]} if fault in ("500 after", "half") else answer

    def send(self, to, key=None, **fields):
        """Only the post office of `keyed@` honours the key."""

        def act(_):
            if self.terms["field"] not in fields:
                return {"ok": False, "error": {"status": 400, "message": f"it is now called {self.terms['field']}"}}
            known = [each["id"] for each in self._read("entries") if to.startswith("keyed@") and each["key"] == key]
            sent = known[0] if known else self.add(to, fields[self.terms["field"]], is_theirs=False, key=key)
            return {"ok": True, "result": {"id": sent}}

        return self._write_call({"to": to, **fields}, act)

    def send_many(self, mails):
        def act(fault):
            taken = mails[: len(mails) // 2] if fault == "half" else mails
            return {"ok": True, "result": [self.add(**mail, is_theirs=False) for mail in taken]}

        return self._write_call({"mails": mails}, act)

    def recall(self, id):
        def act(_):
            if f"recall {id}" in self.effects:
                return {"ok": False, "error": {"status": 409, "message": "it was already recalled"}}
            return {"ok": True, "result": self.add("", f"recall {id}", is_theirs=False)}

        return self._write_call({"id": id}, act)

    def table(self):
        arguments = json.dumps(["-I", __file__, str(self.folder)])
        return f"[mcp.mail]\ncommand = {json.dumps(sys.executable)}\nargs = {arguments}\n"

    def _tools(self):
        def described(name, required, optional=(), **hints):
            schema = {"type": "object", "properties": {each: {} for each in (*required, *optional)}}
            return {"name": name, "inputSchema": schema | {"required": required}, "annotations": hints}

        return [
            described("send", ["to", self.terms["listed_field"]], ["key"]),
            described("send_many", ["mails"]),
            described("recall", ["id"]),
            described("search", ["to"], readOnlyHint=True),
        ]

    def answer(self, method, params):
        if method == "initialize":
            identity = {"name": "mail", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}
        if method != "tools/call":
            return {"tools": self._tools()} if method == "tools/list" else {}
        answer = getattr(self, params["name"])(**params["arguments"])
        answer = {"ok": True, "mails": answer} if params["name"] == "search" else answer
        return {"content": [{"type": "text", "text": json.dumps(answer)}], "isError": not answer["ok"]}


def post_office(bench, *faults, **terms):
    return Awkward(bench.root / "mail", bench.world.machine.now).set(*faults, **terms)


def bulk_sender(office, *, has_lookup=True, **terms):
    from deadreckon import tool  # not at the top, so that the MCP server starts quickly

    @tool(**{"batch": "mails"} | READING | terms)
    async def send_many(mails: list[dict]):
        return office.send_many(mails)

    async def sent():
        return office.search("*")

    if has_lookup:
        send_many.lookup(match="{item}")(sent)
    return send_many


if __name__ == "__main__":
    service = Awkward(sys.argv[1])
    for message in map(json.loads, sys.stdin):
        if "id" in message and message.get("method") in ("initialize", "ping", "tools/list", "tools/call"):
            result = service.answer(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
        elif "id" in message:
            error = {"code": -32601, "message": "Method not found"}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": error}), flush=True)
