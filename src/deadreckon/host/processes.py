"""Starts commands so that they can be found again, and ends them with all their descendants."""

import hashlib
import operator
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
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
TASK_VARIABLE = "DR_TASK"

# The exit statuses that come of `timeout`, or of a signal other than a closed pipe's.
ENDED_BY_FORCE = frozenset({124, *range(-31, 0), *range(130, 160)} - {128 + signal.SIGPIPE})

_GRACE_SECONDS = 1.0
_KILL_SECONDS = 5.0

# The outer shell keeps the tag even if the command clears its environment, and leaves the exit status behind.
_WRAPPER = '"$1" -c "$3"; status=$?; echo $status >"$2.exit"; exit $status'
# A daemon may lose both its environment and its parent, but it keeps its limits. Shells differ on the letter.
_MARK = "{{ ulimit -S -w {0} || ulimit -S -x {0}; }} 2>/dev/null; "
_EXIT_STATUS = re.compile(r'(?:\A|"exit-code": )(\d+)')  # as the wrapper writes it, or bubblewrap
_INLINE_COMMAND_BYTES = 64 * 1024
# The kernel stops `cat` at the limit, so that holds with no service of ours running. The command is then ended.
_COPIER = 'trap "" TERM XFSZ; (ulimit -f "$1"; exec cat -u) || exec "$2" -P -c "$3" "$4" >/dev/null'
# Without us a script would see each request fail, and go on as if it had been refused.
_GUARD = 'read _ || { kill -STOP "$1"; exec "$2" -P -c "$3" "$4" "$1"; }'
_END_OWNER = "import sys; from deadreckon.host import processes; processes.end(sys.argv[1])"
_END_LEADER = "import sys; from deadreckon.host import processes; processes.end(sys.argv[1], leader=int(sys.argv[2]))"


Launch = Callable[[], "subprocess.Popen[bytes]"]


class Command(NamedTuple):
    text: str
    folder: Path
    stem: Path
    """Its files in the task's spool, without their suffixes."""
    owner: str
    withheld: tuple[str, ...]
    jail: Jail | None
    is_job: bool
    home: Path
    """Ours, which it may not open."""
    attached: "Attached | None" = None


class Attached(NamedTuple):
    """A command that `wrap` runs. It has our terminal and our user's environment."""

    arguments: Sequence[str]
    variables: Mapping[str, str] = {}
    input: Path | None = None
    output: int | None = None
    """In place of our stdout."""


class Started(NamedTuple):
    command: "subprocess.Popen[bytes]"
    copier: "subprocess.Popen[bytes]"
    """Exits once all that the command printed is in its file. An attached one's ends it if we die."""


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


def _for_helpers(tag: str) -> dict[str, str]:
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HOME") if name in os.environ}
    return kept | {OWNER_VARIABLE: tag}


def _copy_output(stem: Path, owner: str, tag: str) -> "subprocess.Popen[bytes]":
    """From its input to `<stem>.out`, until that is just past the limit."""
    bash = shutil.which("bash")
    blocks = limits.VALUE_BYTES // (1024 if bash else 512) + 1
    Path(f"{stem}.out").unlink(missing_ok=True)
    with open(f"{stem}.out", "ab") as output:
        return subprocess.Popen(
            [bash or "/bin/sh", "-c", _COPIER, "sh", str(blocks), sys.executable, _END_OWNER, owner],
            cwd="/",
            env=_for_helpers(tag),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def environment(command: Command) -> dict[str, str]:
    offered = command_environment(os.environ, command.withheld, is_wrapped=command.attached is not None)
    offered |= command.attached.variables if command.attached else {}
    passed = command.jail.environment(offered) if command.jail else offered | {"PWD": str(command.folder)}
    return passed | {OWNER_VARIABLE: command.owner} | Home(command.home).closed_to_commands()


def task_limit(task: str) -> int:
    """Stands for a value of TASK_VARIABLE, as a limit on file locks: Linux hands that down and does not enforce it."""
    return 2**56 + int.from_bytes(hashlib.sha256(os.fsencode(task)).digest()[:7])


def spawn(
    command: Command,
    environ: Mapping[str, str] | None = None,
    shown: Sequence[Path] = (),
    launch: Callable[[Launch], "subprocess.Popen[bytes]"] = operator.call,
) -> Started:
    """Start a command in its own session. What it prints goes to `<stem>.out`, also when we are gone.

    A sandbox shows the paths in `shown`. It dies with the thread that `launch` starts it on, by default the caller's.
    """
    text, stem, owner, jail = command.text, command.stem, command.owner, command.jail
    environ = environ or environment(command)
    if command.attached is not None:
        return _attach(command, command.attached, environ, launch)
    files.make_folder(stem.parent)
    shell, script = shutil.which("bash") or "/bin/sh", None
    if len(text.encode()) > _INLINE_COMMAND_BYTES:  # past what one argument may hold
        files.write_file(script := Path(f"{stem}.sh"), text.encode(), durable=False)
        text = f". {shlex.quote(sandbox.SCRIPT if jail else str(script))}"
    # Nobody waits for a job's copier, so it counts as a part of the job.
    copier = _copy_output(stem, owner, owner if command.is_job else f"output-{owner}")
    assert copier.stdin is not None
    with copier.stdin as output, open(f"{stem}.exit", "wb") as status:
        if jail is not None:
            arguments = [*jail.prefix(script, status.fileno(), shown), shell, "-c", text]
        else:
            mark = _MARK.format(task_limit(task)) if (task := environ.get(TASK_VARIABLE)) else ""
            arguments = ["/bin/sh", "-c", mark + _WRAPPER, "sh", shell, str(stem), text]
        process = launch(
            lambda: subprocess.Popen(
                arguments,
                cwd=command.folder,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[status.fileno()] if jail else [],
                start_new_session=True,
            )
        )
    return Started(process, copier)


def _attach(
    command: Command,
    attached: Attached,
    environ: Mapping[str, str],
    launch: Callable[[Launch], "subprocess.Popen[bytes]"],
) -> Started:
    """In our process group, so that the terminal treats it as it would without us."""
    script = _MARK.format(task_limit(environ[TASK_VARIABLE])) + 'exec "$@"'
    # dash drops a variable such as INPUT_DRY-RUN. With -p, bash reads no start-up file.
    bash = None if all(name.isascii() and name.isidentifier() for name in environ) else shutil.which("bash")
    arguments = [*([bash, "-p"] if bash else ["/bin/sh"]), "-c", script, "deadreckon", *attached.arguments]
    with attached.input.open("rb") if attached.input else nullcontext() as given:
        process = launch(
            lambda: subprocess.Popen(
                arguments, cwd=command.folder, env=environ, stdin=given, stdout=attached.output, close_fds=False
            )
        )
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, "sh", str(process.pid), sys.executable, _END_LEADER, command.owner],
        cwd="/",
        env=_for_helpers(f"guard-{command.owner}"),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    return Started(process, guard)


def keeper_tag(owner: str) -> str:
    """Of the process that a job runs under. Its descendants belong to the job, and it does not."""
    return f"keeper-{owner}"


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
    keepers: list[psutil.Process] = []
    found: dict[int, psutil.Process] = {each.pid: each for each in system.signed_forks(forked)} if forked else {}
    found.pop(os.getpid(), None)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process, its_session = psutil.Process(pid), os.getsid(pid)
            everyone.append((process, its_session))
            tag = process.environ().get(OWNER_VARIABLE)
            if tag == keeper_tag(owner):
                keepers.append(process)
            elif pid != os.getpid() and f"{tag}/".startswith(tags):
                found[pid] = process
                sessions.add(pid if its_session == pid else session)
    found |= {process.pid: process for process, its_session in everyone if its_session in sessions}
    for process in [*found.values(), *keepers]:
        with suppress(psutil.Error):
            found |= {child.pid: child for child in process.children(recursive=True)}
    return [process for process in found.values() if _lives(process) and process.pid != os.getpid()]


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _with_descendants(process_id: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        leader = psutil.Process(process_id)
        return [leader, *leader.children(recursive=True)]
    return []


def wait_briefly_for(owner: str) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while owned(owner) and time.monotonic() < deadline:
        time.sleep(0.05)


def end(owner: str, session: int | None = None, forked: Path | None = None, leader: int | None = None) -> int:
    """End them all: politely, then by force. Returns how many there were. A `leader` may have dropped its tag."""
    started, known = time.monotonic(), _with_descendants(leader) if leader else []
    seen: set[psutil.Process] = set()
    while living := {*owned(owner, session, forked), *filter(_lives, (*known, *seen))}:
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
