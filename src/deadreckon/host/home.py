"""DEADRECKON_HOME, and the host that it stands for."""

import hashlib
import os
import secrets
import shutil
import socket
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from deadreckon.errors import DeadreckonError, Forbidden
from deadreckon.host import system
from deadreckon.host.locks import Lock
from deadreckon.schemas import subjects
from deadreckon.storage import disk_names, files

_LAYOUT_VERSION = b"1\n"
# A younger file may be one that its worker is just about to lock.
_YOUNG_LOCK_SECONDS = 3600
_CLOSED_VARIABLE = "DR_CLOSED_HOMES"


def host_of(worker: str) -> str:
    return worker.partition("-")[0]


def process_of(worker: str) -> str:
    """A process that hosts several tasks apart has a worker `ID_N` for each."""
    return worker.partition("_")[0]


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path / "run"
        self.keys = path / "keys"
        self.nats = path / "nats"
        self.logs = path / "logs"
        self.cache = path / "cache"
        self.markers = path / "markers"
        self.projections = path / "projections"
        self.workspaces = path / "workspaces"
        self.hosts = path / "hosts"
        self.notify = path / "notify"
        self.damaged = path / "damaged"
        self.copied = path / "copied"

    def prepare(self) -> None:
        from deadreckon.host import copies  # which needs this module

        self.refuse_own_commands()
        try:
            is_new = not self.path.exists() or not any(self.path.iterdir())
            version = files.read_or_create(self.path / "version", _LAYOUT_VERSION)
            if is_new:  # it may lie in a repository, and must never be committed with it
                files.read_or_create(self.path / ".gitignore", b"*\n")
            if version == _LAYOUT_VERSION:
                copies.notice(self)
        except OSError as error:
            raise DeadreckonError(
                f"cannot write to {self.path}: {error.strerror}. Make room, or set DEADRECKON_HOME to another folder."
            ) from error
        if version != _LAYOUT_VERSION:
            raise DeadreckonError(
                f"{self.path} is from a later release, or is no home. Upgrade, or use another folder."
            )

    def closed_to_commands(self) -> dict[str, str]:
        """For a command's environment. This process may itself be a command of another home's."""
        return {_CLOSED_VARIABLE: f"{os.environ.get(_CLOSED_VARIABLE, ':')}{os.path.realpath(self.path)}:"}

    def refuse_own_commands(self) -> None:
        if f":{os.path.realpath(self.path)}:" in os.environ.get(_CLOSED_VARIABLE, ""):
            raise Forbidden(
                f"a task's command may not open {self.path}, the home that runs the task: only a person approves or "
                "resolves. For a deadreckon of the command's own, set DEADRECKON_HOME to another folder."
            )

    def console_lock(self, port: int) -> Lock:
        """Held while a console listens there, so that commands are kept from it."""
        return self.lock(f"consoles/{port}")

    @cached_property
    def host(self) -> str:
        """Names this home among processes that can see each other. The host name decides only the first time."""
        seed = files.read_or_create(self.path / "host", secrets.token_hex(16).encode())

        def digest(sign: str) -> str:
            return hashlib.sha256(seed + sign.encode()).hexdigest()[:10]

        host = digest(socket.gethostname()).encode()
        if machine := system.machine_id():
            before_reboots = files.read_or_create(self.hosts / digest(machine), host)
            # Clones of a Linux image may have one id. With one log, they would take each other's workers for dead.
            host = before_reboots if self.nats.exists() or sys.platform == "darwin" else host
        return files.read_or_create(self.hosts / digest(system.process_space()), host).decode()

    def lock(self, name: str) -> Lock:
        return Lock(self.run / f"{name}.lock")

    def spool(self, task: str) -> Path:
        """Output of the task's commands and jobs, which outlives a worker."""
        return disk_names.entry(self.path / "spool", task)

    def saved_fold(self, task: str) -> Path:
        return self.cache / f"{disk_names.name_of(task)}.fold"

    def stat_cache(self, task: str, folder: Path) -> Path:
        return self.cache / f"{disk_names.name_of(task)}-{self.folder_key(folder)}"

    def task_key(self, task: str) -> Path:
        """Backups keep only names made of an id's characters. So the mark of capitals makes it longer than any id."""
        capitals = disk_names.capitals(task)
        return self.keys / "tasks" / (f"{task}-{capitals:064x}" if capitals else task)

    def enlist(self, token: str) -> tuple[str, Lock]:
        """A new worker's id, and the lock that shows it alive. Never release that: a tool's thread may still send."""
        for path in self.run.glob("workers/*.lock"):
            with suppress(OSError):
                is_old = time.time() - path.stat().st_mtime > _YOUNG_LOCK_SECONDS
                if is_old and self.is_dead(path.stem) and not system.signed_forks(self.forks(path.stem)):
                    shutil.rmtree(self.forks(path.stem))  # `is_dead` has removed the lock
        worker = f"{self.host}-{token}"
        lock = self.lock(f"workers/{worker}")
        lock.acquire(wait=True)
        return worker, lock

    def is_dead(self, worker: str) -> bool:
        """True only on proof, which needs the worker to have run on this host."""
        if host_of(worker) != self.host or not subjects.is_name(worker):
            return False
        lock = self.lock(f"workers/{process_of(worker)}")
        if lock.is_held():
            return False
        lock.path.unlink(missing_ok=True)
        return True

    def untracked(self, worker: str) -> Path:
        """Exists if the worker started a process that cannot be found again."""
        return self.run / "workers" / f"{process_of(worker)}.untracked"

    def forks(self, worker: str) -> Path:
        return self.untracked(worker).with_suffix(".forks")

    def folder_key(self, folder: Path) -> str:
        return hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]
