"""Starts commands so that they can be found again, and ends them with all their descendants."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from deadreckon.config.settings import command_environment
from deadreckon.host import locks, sandbox, system
from deadreckon.host.home import Home
from deadreckon.host.sandbox import Jail
from deadreckon.schemas import limits
from deadreckon.storage import files

# Children inherit this tag through daemonizing and through their parent's death, which no process id does.
OWNER_VARIABLE = "DR_PROCESS_OWNER"

_GRACE_SECONDS = 1.0
_KILL_SECONDS = 5.0

# The outer shell keeps the tag even if the command clears its environment, and leaves the exit status behind.
_WRAPPER = '"$1" -c "$3"; status=$?; echo $status >"$2.exit"; exit $status'
_EXIT_STATUS = re.compile(r'(?:\A|"exit-code": )(\d+)')  # as the wrapper writes it, or bubblewrap
_INLINE_COMMAND_BYTES = 64 * 1024
# The kernel stops `cat` at the limit, so that holds with no service of ours running. The command is then ended.
_COPIER = 'trap "" TERM XFSZ; (ulimit -f "$1"; exec cat -u) || exec "$2" -P -c "$3" "$4" >/dev/null'
_END_OWNER = "import sys; from deadreckon.host import processes; processes.end(sys.argv[1])"


class Started(NamedTuple):
    command: "subprocess.Popen[bytes]"
    copier: "subprocess.Popen[bytes]"
    """Exits once all that the command printed is in its file."""


def own_children(worker: str, home: Home) -> None:
    """Tag whatever this process starts. If something has no tag, leave word of that before a tool can use it."""
    if os.environ.get(OWNER_VARIABLE) == worker:
        return
    os.environ[OWNER_VARIABLE], untracked = worker, home.untracked(worker)
    # Git in a copied folder must not find a repository that the home lies in.
    ceilings = [str(home.workspaces), os.environ.get("GIT_CEILING_DIRECTORIES")]
    os.environ["GIT_CEILING_DIRECTORIES"] = os.pathsep.join(filter(None, ceilings))
    locks.on_fork.append(partial(system.sign_as_fork, home.forks(worker)))

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.posix_spawn"):
            environment = os.environ if arguments[-1] is None else arguments[-1]
            if OWNER_VARIABLE not in map(os.fsdecode, environment):
                untracked.touch()

    sys.addaudithook(watch)
    # A tool may send through an earlier child. It is not ours to end, and what it starts cannot be found.
    if any(_lives(child) and not _is_our_service(child) for child in psutil.Process().children()):
        untracked.touch()


def _is_our_service(process: psutil.Process) -> bool:
    try:
        words = process.cmdline()
    except psutil.Error:
        return not _lives(process)
    return words[1:4] == ["-P", "-m", "deadreckon"] or "".join(words[-1:]).endswith("/run/nats.conf")


def children_since(moment: float) -> list[psutil.Process]:
    """Live processes that tools have started since then, and process pools of any age.

    Commands and jobs, which have sessions of their own, are left out.
    """
    pools = sys.modules.get("multiprocessing")
    found, pooled = [], {child.pid for child in pools.active_children()} if pools else set()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            # Start times are known to about a second.
            may_send = child.create_time() >= moment - 1.5 or child.pid in pooled
            if may_send and _lives(child) and os.getsid(child.pid) == os.getsid(0):
                found.append(child)
    return found


def _copy_output(stem: Path, owner: str, tag: str) -> "subprocess.Popen[bytes]":
    """From its input to `<stem>.out`, until that is just past the limit."""
    bash = shutil.which("bash")
    blocks = limits.VALUE_BYTES // (1024 if bash else 512) + 1
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HOME") if name in os.environ}
    Path(f"{stem}.out").unlink(missing_ok=True)
    with open(f"{stem}.out", "ab") as output:
        return subprocess.Popen(
            [bash or "/bin/sh", "-c", _COPIER, "sh", str(blocks), sys.executable, _END_OWNER, owner],
            cwd="/",
            env=kept | {OWNER_VARIABLE: tag},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def spawn(
    command: str, folder: Path, stem: Path, owner: str, withheld: tuple[str, ...], jail: Jail | None, *, is_job: bool
) -> Started:
    """Start a command in its own session. What it prints goes to `<stem>.out`, also when we are gone.

    Call it from the main thread: a sandbox dies with the thread that started it.
    """
    files.make_folder(stem.parent)
    shell, script = shutil.which("bash") or "/bin/sh", None
    if len(command.encode()) > _INLINE_COMMAND_BYTES:  # past what one argument may hold
        files.write_file(script := Path(f"{stem}.sh"), command.encode(), durable=False)
        command = f". {shlex.quote(sandbox.SCRIPT if jail else str(script))}"
    # Nobody waits for a job's copier, so it counts as a part of the job.
    copier = _copy_output(stem, owner, owner if is_job else f"output-{owner}")
    assert copier.stdin is not None
    with copier.stdin as output, open(f"{stem}.exit", "wb") as status:
        if jail is None:
            arguments = ["/bin/sh", "-c", _WRAPPER, "sh", shell, str(stem), command]
            environment = command_environment(os.environ, withheld) | {"PWD": str(folder)}
        else:
            arguments = [*jail.prefix(script, status.fileno()), shell, "-c", command]
            environment = jail.environment(command_environment(os.environ, withheld))
        process = subprocess.Popen(
            arguments,
            cwd=folder,
            env=environment | {OWNER_VARIABLE: owner},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[status.fileno()] if jail else [],
            start_new_session=True,
        )
    return Started(process, copier)


def exit_status(stem: Path) -> int | None:
    try:
        match = _EXIT_STATUS.search(Path(f"{stem}.exit").read_text())
    except OSError:
        return None
    return int(match[1]) if match else None


def owned(owner: str, session: int | None = None, forked: Path | None = None) -> list[psutil.Process]:
    """Live processes tagged `owner`, `owner/...` or `owner_...`, those in sessions that they lead, and descendants.

    `forked` is the list that the owner's forked children have signed.
    """
    sessions, tags = {session}, (f"{owner}/", f"{owner}_")
    everyone: list[tuple[psutil.Process, int]] = []
    found: dict[int, psutil.Process] = {each.pid: each for each in system.signed_forks(forked)} if forked else {}
    found.pop(os.getpid(), None)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process, its_session = psutil.Process(pid), os.getsid(pid)
            everyone.append((process, its_session))
            if pid != os.getpid() and f"{process.environ().get(OWNER_VARIABLE)}/".startswith(tags):
                found[pid] = process
                sessions.add(pid if its_session == pid else session)
    found |= {process.pid: process for process, its_session in everyone if its_session in sessions}
    for process in list(found.values()):
        with suppress(psutil.Error):
            found |= {child.pid: child for child in process.children(recursive=True)}
    return [process for process in found.values() if _lives(process) and process.pid != os.getpid()]


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end(owner: str, session: int | None = None, forked: Path | None = None) -> int:
    """End them all: politely, then by force. Returns how many there were."""
    started = time.monotonic()
    seen: set[psutil.Process] = set()
    while living := {*owned(owner, session, forked), *filter(_lives, seen)}:
        waited = time.monotonic() - started
        if waited > _KILL_SECONDS:
            raise TimeoutError(f"processes {sorted(process.pid for process in living)} outlive SIGKILL")
        # Parents first: a shell that saw its child die would go on to its next command.
        due = living - seen if waited < _GRACE_SECONDS else living
        for process in sorted(due, key=lambda process: (process.create_time(), process.pid)):
            with suppress(psutil.Error):
                process.send_signal(signal.SIGTERM if waited < _GRACE_SECONDS else signal.SIGKILL)
        seen |= living
        time.sleep(0.01)
    return len(seen)
