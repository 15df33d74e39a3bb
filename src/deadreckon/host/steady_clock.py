"""The time since this machine booted, which nobody can set, and which runs on while it sleeps."""

import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from deadreckon.schemas.values import Clock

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


def read(now: Callable[[], float]) -> Clock:
    while True:
        before, time_of_day = time.clock_gettime(_STEADY), now()
        if time.clock_gettime(_STEADY) - before < _LONGEST_READING_SECONDS:  # else we were paused in between
            return Clock(_boot(), round(time_of_day - before, 3))
