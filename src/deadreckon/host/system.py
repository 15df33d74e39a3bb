"""What tells this machine, this boot and a process from all others. None of it depends on a name or on the clock."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""


def _pid_namespace() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return _FIRST_PID_NAMESPACE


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
