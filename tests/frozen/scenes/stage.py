"""What all scenes share: the rig, and the expectations so far."""

import hashlib
import json
import signal
import sys
from pathlib import Path

from support.rig import Rig, eventually

ROOT = Path.cwd()
RELEASE, PROGRAMS, OUTSIDE = ROOT / "release", ROOT / "programs", ROOT / "outside.jsonl"
KILLED = -signal.SIGKILL

rig = Rig(ROOT)
tasks, schedules = {}, {}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def file(content, mode=0o644):
    return {"mode": oct(0o100000 | mode), "content": sha256(content.encode())}


def arguments(task, replies, *more, files=False):
    (script := PROGRAMS / f"{task}.json").write_text(json.dumps(replies))
    flags = ["--model", f"script:{script}", "--tools", PROGRAMS / "tools.py", *more]
    return ["run", f"The task {task} ✓", "--id", task, *flags, *(["--workspace", ROOT / task] if files else [])]


def run(task, replies, *more, files=False, **options):
    rig.cli(*arguments(task, replies, *more, files=files), **options)


def program(name, *words, **env):
    return rig.launch([sys.executable, PROGRAMS / name, *words], env)


def expect(task, status, operations=(), *, snapshots=(), results=(), **shown):
    """`shown` are fields of `show`, and each operation is a part of its entry there. `...` leaves one open."""
    shown = {"prompt": f"The task {task} ✓", "status": status, "operations": list(operations)} | shown
    shown = ({"answer": "done"} if status.startswith("completed") else {}) | shown
    shown = {name: value for name, value in shown.items() if value is not ...}
    tasks[task] = {"show": shown, "snapshots": list(snapshots), "results": dict(results)}


def op(tool, state="confirmed", attempts=1, **fields):
    return {"tool": tool, "state": state, "attempts": attempts, **fields}


def posted(text, tool="post", **fields):
    return op(tool, args={"text": text}, receipt={"posted": text}, **fields)


def position(task, kind, index=0):
    return [event["n"] for event in rig.events(task) if event["type"] == kind][index]


def await_event(task, kind):
    def is_there():
        return task in {each["id"] for each in rig.cli("list", "--json").json} and any(
            event["type"] == kind for event in rig.events(task)
        )

    eventually(is_there, f"{kind} of {task}", pause=0.5)
