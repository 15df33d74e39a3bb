"""What a reader needs to know of the machine and the versions."""

import importlib.metadata
import os
import platform
import re
import shutil
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from deadreckon.host.nats_server import find_binary

_PACKAGES = ("deadreckon", "dbos", "psycopg", "langgraph", "langgraph-checkpoint-sqlite", "temporalio")


def _fsync_ms(folder: Path) -> float:
    seconds = []
    with open(folder / "fsync", "ab", buffering=0) as file:
        for _ in range(200):
            started = time.perf_counter()
            file.write(os.urandom(1024))
            os.fsync(file.fileno())
            seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds), 3)


def _cpu() -> str:
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.machine()


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    for command in ([find_binary(), "-v"], ["initdb", "-V"], ["temporal", "--version"], ["restic", "version"]):
        if shutil.which(command[0]):
            versions[Path(command[0]).name] = subprocess.check_output(command, text=True).strip()
    return versions


def describe(scratch: Path) -> dict[str, object]:
    return {
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "load_at_start": round(os.getloadavg()[0], 2),
        "system": platform.system(),
        "python": platform.python_version(),
        "append_and_fsync_ms": _fsync_ms(scratch),
        "versions": _versions(),
    }
