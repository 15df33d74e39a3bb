"""Runs the real command twice, with a kill -9 and an rm -rf between, and checks the outcome independently."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from deadreckon.cli.terminal import inform, print_json, print_text
from deadreckon.errors import DeadreckonError
from deadreckon.host.home import Home
from deadreckon.testing.demo.tickets import TicketService
from deadreckon.testing.scratch_home import let_services_exit

_STEP_SECONDS = 60.0
_SCRIPT = [
    {
        "calls": [
            {
                "tool": "write_file",
                "args": {"path": "build.sh", "content": "mkdir -p out; head -c 65536 /dev/urandom >out/app\n"},
            }
        ]
    },
    {"calls": [{"tool": "shell", "args": {"command": "sh build.sh && git add . && git commit -qm 'Add a build'"}}]},
    {"calls": [{"tool": "create_ticket", "args": {"title": "Release the build"}}]},
    {"text": "The build is in out/app, and the release ticket is filed."},
]
_TOLD = ("attempt_started", "operation_", "lease_expired", "workspace_recovered", "step_ordered", "lookup_finished")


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


class _Demo:
    def __init__(self, root: Path, service: TicketService, quiet: bool) -> None:
        self._root, self._service, self._workspace = root, service, root / "app"
        self._say = inform if quiet else print_text
        ours = {"DEADRECKON_HOME": str(root / "home"), "DEADRECKON_IDLE_SECONDS": "2", "TICKETS_URL": service.url}
        git = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        self._environment = (
            {k: v for k, v in os.environ.items() if not k.startswith(("DEADRECKON_", "GIT_"))} | ours | git
        )
        self._run = ["run", "Build the app and file a release ticket", "--id", "demo", "--model", "script:script.json"]
        self._run += ["--workspace", "app", "--tools", "deadreckon.testing.demo.tools", "--json"]

    def _start(self, *arguments: str) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", "deadreckon", *arguments]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self._root, env=self._environment, **pipes)

    def _finish(self, process: "subprocess.Popen[str]") -> str:
        output, errors = process.communicate()
        if process.returncode:
            raise DeadreckonError(f"the demo's task ended with status {process.returncode}:\n{errors}")
        return output

    def _git(self, *arguments: str) -> bool:
        command = ["git", "-C", str(self._workspace), *arguments]
        return subprocess.run(command, env=self._environment, capture_output=True).returncode == 0

    def _prepare(self) -> None:
        self._workspace.mkdir()
        (self._workspace / ".gitignore").write_text("out/\n")
        (self._root / "script.json").write_text(json.dumps(_SCRIPT))
        self._git("init", "-q")
        for name, value in (
            ("user.name", "demo"),
            ("user.email", "demo@example.invalid"),
            ("maintenance.auto", "false"),
        ):
            self._git("config", name, value)

    def _run_until_accepted(self) -> None:
        worker, deadline = self._start(*self._run), time.monotonic() + _STEP_SECONDS
        try:
            while not self._service.accepted.wait(0.05):
                if worker.poll() is not None or time.monotonic() > deadline:
                    worker.kill()
                    raise DeadreckonError(f"the demo's agent never filed its ticket:\n{worker.communicate()[1]}")
        finally:
            worker.kill()
            worker.wait()
            self._service.may_reply.set()
        self._say(f"2. The service has accepted the ticket and not yet replied. kill -9 {worker.pid}")

    def play(self) -> dict[str, Any]:
        self._prepare()
        self._say("1. An agent builds in a Git repository, commits, and files a ticket with a local HTTP service.")
        self._run_until_accepted()
        before = _walk(self._workspace)
        shutil.rmtree(self._workspace)
        self._say("3. rm -rf the workspace, with its .git and its ignored build output.")
        self._say("4. Run the same command again.")
        task = json.loads(self._finish(self._start(*self._run)))
        lines = [line[9:] for line in self._finish(self._start("events", "demo")).splitlines()]
        story = [line.replace(f"{self._root}/", "") for line in lines if line.split()[1].startswith(_TOLD)]
        self._say("\nThe ledger's story:\n" + "\n".join(story))
        tickets, turns = len(self._service.tickets), sum(line.split()[1] == "model_replied" for line in lines)
        checks = {
            f"files identical: {len(before)} entries, by contents, mode and time": _walk(self._workspace) == before,
            "git fsck passes": self._git("fsck", "--strict"),
            f"one ticket: the service holds {tickets}": tickets == 1,
            f"no turn answered twice: {turns} replies for {len(_SCRIPT)} turns": turns == len(_SCRIPT),
            f"the task is {task['status']}": task["status"] == "completed",
        }
        self._say("\nChecked:\n" + "\n".join(f"  {'ok    ' if ok else 'FAILED'} {text}" for text, ok in checks.items()))
        return {"ok": all(checks.values()), "tickets": tickets, "checks": checks, "story": story, "task": task}


def play(as_json: bool) -> int:
    if shutil.which("git") is None:
        raise DeadreckonError("the demo builds in a Git repository. Install git, and try again.")
    with tempfile.TemporaryDirectory(prefix="deadreckon-demo-") as folder, TicketService() as service:
        root = Path(folder).resolve()
        threading.Thread(target=service.serve_forever, args=(0.05,), daemon=True).start()
        try:
            outcome = _Demo(root, service, quiet=as_json).play()
        finally:
            service.shutdown()
            let_services_exit(Home(root / "home"))
    if as_json:
        print_json(outcome)
    return 0 if outcome["ok"] else 1
