"""Runs the real command twice, with a kill -9 and an rm -rf between, and checks the outcome independently."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec import Struct

from deadreckon.errors import DeadreckonError
from deadreckon.testing.crash import BEFORE_RECEIPT, Crash
from deadreckon.testing.rehearsal.local import service
from deadreckon.testing.scratch_home import ScratchHome

_STEP_SECONDS = 60.0
_SERVICE = {"TICKETS_KEYS": "ignored", "TICKETS_LOOKUP_LAG": "0", "TICKETS_REVOKE_DELAY": "0"}
_RUN = (
    *("run", "Build the app and file a release ticket", "--id", "demo", "--model", "script:script.json"),
    *("--workspace", "app", "--tools", "deadreckon.testing.demo.tools", "--json"),
)
_BUILD = "mkdir -p out; head -c 65536 /dev/urandom >out/app\n"
_SCRIPT = [
    {"calls": [{"tool": "write_file", "args": {"path": "build.sh", "content": _BUILD}}]},
    {"calls": [{"tool": "shell", "args": {"command": "sh build.sh && git add . && git commit -qm 'Add a build'"}}]},
    {"calls": [{"tool": "create_ticket", "args": {"title": "Release the build"}}]},
    {"text": "The build is in out/app, and the release ticket is filed."},
]
_SHOWN_EVENTS = (
    "attempt_started",
    "operation_",
    "lease_expired",
    "workspace_recovered",
    "step_ordered",
    "lookup_finished",
)


def _walk(root: Path) -> dict[str, tuple[int, int, str]]:
    """Mode, time and contents of everything, by code that shares nothing with the snapshotter."""
    return {
        str(path.relative_to(root)): (
            path.lstat().st_mode,
            path.lstat().st_mtime_ns,
            hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "",
        )
        for path in root.rglob("*")
    }


class DemoOutcome(Struct):
    ok: bool
    tickets: int
    checks: dict[str, bool]
    story: list[str]
    task: dict[str, Any]


def _git(home: ScratchHome, *arguments: str) -> bool:
    command = ["git", "-C", str(home.root / "app"), *arguments]
    return subprocess.run(command, env=home.environment, capture_output=True).returncode == 0


def _prepare(home: ScratchHome) -> Path:
    home.environment = {name: value for name, value in home.environment.items() if not name.startswith("GIT_")}
    home.environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    (workspace := home.root / "app").mkdir()
    (workspace / ".gitignore").write_text("out/\n")
    (home.root / "script.json").write_text(json.dumps(_SCRIPT))
    _git(home, "init", "-q")
    for name, value in (("user.name", "demo"), ("user.email", "demo@example.invalid"), ("maintenance.auto", "false")):
        _git(home, "config", name, value)
    return workspace


def _play(home: ScratchHome, say: Callable[[str], None]) -> DemoOutcome:
    workspace = _prepare(home)
    say("1. An agent builds in a Git repository, commits, and files a ticket with a local HTTP service.")
    first = home.cli(*_RUN, crash=Crash(BEFORE_RECEIPT, op="op-3"))
    if not first.killed:
        raise DeadreckonError(f"the demo's agent never filed its ticket:\n{first.errors}")
    say(f"2. The service has accepted the ticket, and the agent has not yet recorded that. kill -9 {first.process.pid}")
    before = _walk(workspace)
    shutil.rmtree(workspace)
    say("3. rm -rf the workspace, with its .git and its ignored build output.")
    say("4. Run the same command again.")
    if (second := home.cli(*_RUN)).process.returncode:
        raise DeadreckonError(f"the demo's task ended with status {second.process.returncode}:\n{second.errors}")
    task, lines = second.answer(), [line[9:] for line in home.cli("events", "demo").output.splitlines()]
    story = [line.replace(f"{home.root}/", "") for line in lines if line.split()[1].startswith(_SHOWN_EVENTS)]
    say("\nThe ledger's story:\n" + "\n".join(story))
    tickets, turns = len(service.tickets_with("Release")), sum(line.split()[1] == "model_replied" for line in lines)
    checks = {
        f"files identical: {len(before)} entries, by contents, mode and time": _walk(workspace) == before,
        "git fsck passes": _git(home, "fsck", "--strict"),
        f"one ticket: the service holds {tickets}": tickets == 1,
        f"no turn answered twice: {turns} replies for {len(_SCRIPT)} turns": turns == len(_SCRIPT),
        f"the task is {task['status']}": task["status"] == "completed",
    }
    say("\nChecked:\n" + "\n".join(f"  {'ok    ' if ok else 'FAILED'} {text}" for text, ok in checks.items()))
    return DemoOutcome(all(checks.values()), tickets, checks, story, task)


def play(say: Callable[[str], None]) -> DemoOutcome:
    if shutil.which("git") is None:
        raise DeadreckonError("the demo builds in a Git repository. Install git, and try again.")
    with tempfile.TemporaryDirectory(prefix="deadreckon-demo-") as folder:
        root = Path(folder).resolve()
        settings = {**_SERVICE, "SHARED_FOLDER": str(root / "shared"), "DEADRECKON_IDLE_SECONDS": "2"}
        with (
            service.running(settings) as variables,
            closing(ScratchHome(root, settings | variables, _STEP_SECONDS, cwd=root)) as home,
        ):
            return _play(home, say)
