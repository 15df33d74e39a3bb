"""Starts, in the background, whichever of the shared services this home lacks."""

import hashlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress

import msgspec

from deadreckon.config.settings import Settings, command_environment, load
from deadreckon.errors import DeadreckonError, Unavailable
from deadreckon.host import notify_sources, processes, traces
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock
from deadreckon.storage import cache_files, disk_names, files

SHARED_SERVICES = ("control", "reconciler", "projector")
FINGERPRINT_FILE = "services.settings"

_CONNECTION = ("nats_url", "nats_credentials", "nats_ca", "nats_cert", "nats_key", "nats_sync_always", "replicas")
_TERMS = ("store", "store_role", "lease_seconds", "require_tokens", "rate_limit", "queue_limit", "secrets")
_PASSED = (*_CONNECTION, *_TERMS, "idle_seconds", "gc_hours")
_RETIRE_SECONDS = 10.0
_LATER = 'sleep "$1" && [ -d "$2" ] && shift 2 && exec "$@"'
_LOG_BYTES = 1024 * 1024


def server_label(settings: Settings) -> str:
    """One home may be used with several servers; what belongs to one of them carries this in its name."""
    address = settings.nats_url.rpartition("@")[2].encode() if settings.nats_url else None
    return f"-{hashlib.sha256(address).hexdigest()[:12]}" if address else ""


def role_lock(home: Home, settings: Settings, role: str) -> Lock:
    return home.lock(role + ("" if role == "nats" else server_label(settings)))


class Background:
    """While one of these is open, the home's background services do not exit as idle."""

    def __init__(self, home: Home, settings: Settings) -> None:
        self._home, self._settings = home, settings
        self._started: list[subprocess.Popen[bytes]] = []
        self._tracer: subprocess.Popen[bytes] | None = None
        self._in_use = home.lock("users")
        self._retire_if_outdated()
        self._in_use.acquire(shared=True, wait=True)
        try:
            notify_sources.remember(home, settings)
        except BaseException:
            self.close()
            raise

    def _passed_settings(self) -> dict[str, str]:
        passed = {"DEADRECKON_HOME": str(self._home.path), "DEADRECKON_CONFIG": os.devnull}
        for name in _PASSED:
            value = getattr(self._settings, name)
            text = ",".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
            passed[f"DEADRECKON_{name.upper()}"] = text
        return passed | {"DEADRECKON_RETENTION": msgspec.json.encode(self._settings.retention).decode()}

    def _fingerprint(self) -> bytes:
        cloud = sorted(item for item in os.environ.items() if item[0].startswith("AWS_") and self._settings.store)
        terms = [getattr(self._settings, name) for name in (*_TERMS, "retention")]
        return hashlib.sha256(repr((terms, cloud, cache_files.code_version())).encode()).hexdigest().encode()

    def _retire_if_outdated(self) -> None:
        """Services that only linger, and were started with other settings or code, make way for new ones."""
        started_with = self._home.run / FINGERPRINT_FILE
        with suppress(FileNotFoundError), self._home.lock("users") as alone:
            if started_with.read_bytes() != self._fingerprint() and alone.acquire():
                started_with.unlink()
                control, deadline = role_lock(self._home, self._settings, "control"), time.monotonic() + _RETIRE_SECONDS
                while control.is_held() and time.monotonic() < deadline:
                    time.sleep(0.01)

    def close(self) -> None:
        self._in_use.release()

    def ensure(self, roles: Iterable[str]) -> None:
        """Does not wait for them to answer. Raises if the last start that we made failed."""
        for process in [process for process in self._started if process.poll() is not None]:
            self._started.remove(process)
            if process.returncode > 0:
                log = self._home.logs / "services.log"
                lines = log.read_text(errors="replace").strip().splitlines() or ["is the disk full?"]
                raise Unavailable(f"the background services stopped: {lines[-1]} See {log}.")
        # Each role's lock passes to the child, so that no second caller starts the same role meanwhile.
        locks = {role: role_lock(self._home, self._settings, role) for role in roles}
        taken = {role: lock.descriptor for role, lock in locks.items() if lock.acquire() and lock.descriptor}
        try:
            if taken:
                self._start(taken)
        finally:
            for lock in locks.values():
                lock.release()

    def ensure_tracer(self, role: str, variables: dict[str, str]) -> None:
        """In a process of its own, whose failure is not ours. Idle services stay until its spans are out."""
        if self._tracer is not None and ((status := self._tracer.poll()) is None or status > 0):
            return  # one that was killed is started again, and one that failed is not
        with role_lock(self._home, self._settings, role) as lock, self._home.lock("tracers") as tracers:
            if lock.acquire() and tracers.acquire(shared=True, wait=True) and lock.descriptor and tracers.descriptor:
                environ = command_environment(os.environ, ("OTEL_",)) | self._passed_settings() | variables
                arguments = ["background", f"{role}={lock.descriptor}"]
                self._tracer = detach(self._home, arguments, environ, "tracer", (lock.descriptor, tracers.descriptor))

    def _start(self, descriptors: dict[str, int]) -> None:
        if "nats" in descriptors:
            (self._home.run / "nats.url").unlink(missing_ok=True)
        files.write_file(self._home.run / FINGERPRINT_FILE, self._fingerprint(), durable=False)
        roles = [f"{role}={descriptor}" for role, descriptor in descriptors.items()]
        environ = command_environment(os.environ) | self._passed_settings()
        self._started.append(detach(self._home, ["background", *roles], environ, "services", descriptors.values()))


def start_ahead(flags: Mapping[str, object]) -> None:
    """So that the services start while a command does its own imports. Connecting checks all again, and reports."""
    with suppress(DeadreckonError, OSError):
        settings = load(os.environ, **{name: value for name, value in flags.items() if name in _PASSED})
        if not (settings.nats_url or settings.is_outside_client):
            (home := Home(settings.home)).prepare()
            with closing(Background(home, settings)) as background:
                background.ensure(("nats", *SHARED_SERVICES))


def task_log_name(task_id: str) -> str:
    """Of the one file for all the processes that are left behind for a task."""
    return traces.LOG_PREFIX + disk_names.name_of(task_id)


def detach(
    home: Home,
    arguments: list[str],
    environ: dict[str, str],
    log_name: str,
    descriptors: Iterable[int] = (),
    after: float | None = None,
) -> subprocess.Popen[bytes]:
    """Run a deadreckon command that outlives this process and its terminal."""
    files.make_folder(home.logs)
    log = home.logs / f"{log_name}.log"
    # A shell takes next to no memory while it waits.
    delay = [] if after is None else ["/bin/sh", "-c", _LATER, "deadreckon", str(math.ceil(after)), str(home.path)]
    with open(log, "wb" if log.exists() and log.stat().st_size > _LOG_BYTES else "ab") as output:
        return subprocess.Popen(
            [*delay, sys.executable, "-P", "-m", "deadreckon", *arguments],
            env={name: value for name, value in environ.items() if name != processes.OWNER_VARIABLE},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=list(descriptors),
            start_new_session=True,
        )
