"""Runs the real command twice, with a kill -9 and an rm -rf between, and checks the outcome independently."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec import Struct

from deadreckon.errors import DeadreckonError
from deadreckon.gateway import seccomp
from deadreckon.projections.state.memory import NOTE_PREFIX
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.testing.crash import BEFORE_RECEIPT, Crash
from deadreckon.testing.demo import tickets
from deadreckon.testing.scratch_home import ScratchHome

_STEP_SECONDS = 60.0
_RUN = (
    *("run", "Build the app and file a release ticket", "--id", "demo", "--model", "script:script.json"),
    *("--workspace", "app", "--json"),
)
_BUILD = "mkdir -p out; head -c 65536 /dev/urandom >out/app\n"
_FIRST_CURL, _ITS_REQUEST = "op-3", "op-4"
_REPLY = " Its reply:"


def _script(*curls: str) -> list[dict[str, Any]]:
    commands = ["sh build.sh && git add . && git commit -qm 'Add a build'", *curls]
    return [
        {"calls": [{"tool": "write_file", "args": {"path": "build.sh", "content": _BUILD}}]},
        *({"calls": [{"tool": "shell", "args": {"command": command}}]} for command in commands),
        {"text": "The build is in out/app, and the release ticket is filed."},
    ]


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


def _prepare(home: ScratchHome, script: list[dict[str, Any]]) -> Path:
    """All of it is on loopback, so the user's proxy has no part in it. Nor have their settings for Git and curl."""
    home.environment = {
        name: value
        for name, value in home.environment.items()
        if not name.startswith("GIT_") and not name.lower().endswith("_proxy")
    }
    home.environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "CURL_HOME": str(home.root)}
    (home.root / ".curlrc").write_text("silent\nshow-error\n")
    (workspace := home.root / "app").mkdir()
    (workspace / ".gitignore").write_text("out/\n")
    (home.root / "script.json").write_text(json.dumps(script))
    _git(home, "init", "-q")
    for name, value in (("user.name", "demo"), ("user.email", "demo@example.invalid"), ("maintenance.auto", "false")):
        _git(home, "config", name, value)
    return workspace


def _quoted(text: str) -> str:
    return textwrap.indent(textwrap.fill(text, 90, break_on_hyphens=False), " " * 5)


def _play(home: ScratchHome, service: tickets.TicketService, say: Callable[[str], None]) -> DemoOutcome:
    story: list[str] = []

    def tell(*lines: str) -> None:
        story.extend(lines)
        say("\n".join(lines))

    curl, again = (
        f"curl -X POST {service.url} -d 'title={title}'" for title in ("Release the build", "Please release")
    )
    workspace = _prepare(home, script := _script(curl, again))
    tell(
        "1. A scripted model builds, commits, and files a ticket. It has a shell, and no tool is declared:",
        _quoted(curl),
    )
    first = home.cli(*_RUN, crash=Crash(BEFORE_RECEIPT, op=_FIRST_CURL))
    if not first.killed or not service.tickets:
        raise DeadreckonError(f"the demo's agent never filed its ticket:\n{first.errors}")
    before = _walk(workspace)
    shutil.rmtree(workspace)
    tell("2. Before the model sees the result: kill -9 the worker, and rm -rf the workspace.")

    task = home.cli(*_RUN).answer()
    messages = home.cli("replay", "demo", "--json").answer()["request"]["messages"]
    notes = [each["content"].removeprefix(NOTE_PREFIX) for each in messages if each["role"] == "user"]
    results = [each["content"] for each in messages if each["role"] == "tool"]
    tell("3. Start the task again. Memory and files come back. The model gets the lost reply, and this note:")
    tell(*(_quoted(note.partition(_REPLY)[0]) for note in notes if _REPLY in note))
    tell("4. The model tries again anyway, in other words:", _quoted(again))

    unwatched, filed = seccomp.why_unavailable(), len(service.tickets)
    checks = {
        f"one ticket: the service holds {filed}": filed == 1,
        "the second request was refused, and the model was told why": f'{REPEAT_ARGUMENT}="{_ITS_REQUEST}"'
        in results[-1],
        "the files are identical, with .git and the ignored build": _walk(workspace) == before,
        "git fsck passes": _git(home, "fsck", "--strict"),
        f"no turn was answered twice: {task['turns']} replies for {len(script)} turns": task["turns"] == len(script),
        f"the task is {task['status']}": task["status"] == ("completed_with_doubts" if unwatched else "completed"),
    }
    say("\n" + "\n".join(f"{'ok' if ok else 'FAILED'}  {text}" for text, ok in checks.items()))
    if unwatched:
        say(f"\nThe connection watch cannot be had here: {unwatched}.")
        say("So what else the killed command did is unknown, and that is the task's doubt.")
    return DemoOutcome(all(checks.values()), filed, checks, story, task)


def play(say: Callable[[str], None]) -> DemoOutcome:
    if missing := " and ".join(name for name in ("curl", "git") if shutil.which(name) is None):
        raise DeadreckonError(f"the demo's agent runs curl and git. Install {missing}, and try again.")
    with tempfile.TemporaryDirectory(prefix="deadreckon-demo-") as folder, tickets.running() as service:
        root = Path(folder).resolve()
        with closing(ScratchHome(root, {"DEADRECKON_IDLE_SECONDS": "2"}, _STEP_SECONDS, cwd=root)) as home:
            return _play(home, service, say)
