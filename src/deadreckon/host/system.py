"""What tells this machine, this boot and a process from all others. None of it depends on a name or the time of day."""

import ctypes
import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from deadreckon.schemas.values import Clock

_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # on macOS the latter counts sleep too
_LONGEST_READING_SECONDS = 0.005


@cache
def _boot() -> str:
    if sys.platform == "darwin":
        name = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], capture_output=True).stdout
    else:
        name = b""
        with suppress(OSError):  # a container may have a steady clock of its own
            name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
            name += Path("/proc/self/timens_offsets").read_bytes()
    return hashlib.sha256(name or os.urandom(16)).hexdigest()[:8]


def steady_clock(now: Callable[[], float]) -> Clock:
    """The time since this machine booted, which nobody can set, and which runs on while it sleeps."""
    while True:
        before, time_of_day = time.clock_gettime(_STEADY), now()
        if time.clock_gettime(_STEADY) - before < _LONGEST_READING_SECONDS:  # else we were paused in between
            return Clock(_boot(), round(time_of_day - before, 3))


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""


def _pid_namespace() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return _FIRST_PID_NAMESPACE


def boot_id() -> str:
    return _text("/proc/sys/kernel/random/boot_id") or str(int(psutil.boot_time()))


def process_stamp(pid: int) -> str:
    """Differs for a later process with the same id."""
    if sys.platform == "linux":
        ticks = _text(f"/proc/{pid}/stat").rpartition(")")[2].split()[19:20]
        return " ".join([_text("/proc/sys/kernel/random/boot_id"), *ticks])
    with suppress(psutil.Error):
        return str(psutil.Process(pid).create_time())
    return ""


def process_space() -> str:
    """The same for processes that can see and end each other: one boot, and one container."""
    return f"{_pid_namespace()} {process_stamp(1)}"


def machine_id() -> str:
    """Outlasts a reboot. Empty in a container, which may have its image's or its host's."""
    if sys.platform == "darwin":
        uuid, no_timeout = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
        return "" if ctypes.CDLL(None).gethostuuid(uuid, no_timeout) else uuid.raw.hex()
    return _text("/etc/machine-id") if _pid_namespace() == _FIRST_PID_NAMESPACE else ""


def sign_as_fork(folder: Path) -> None:
    """A worker's child that forked and ran no new program shows no tag in its environment, so it signs a list."""
    with suppress(FileNotFoundError):  # the home was deleted
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / str(os.getpid())).write_text(process_stamp(os.getpid()))


def signed_forks(folder: Path) -> list[psutil.Process]:
    """Those that are still there."""
    found = []
    for path in folder.glob("[0-9]*"):
        with suppress(psutil.Error, FileNotFoundError):
            process = psutil.Process(int(path.name))
            if path.read_text() == process_stamp(process.pid):
                found.append(process)
    return found
