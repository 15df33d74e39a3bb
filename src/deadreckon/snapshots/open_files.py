"""The files that a process can change with no event to say so: those that it has mapped, or open for writing."""

import os
import re
import stat
from contextlib import suppress

_SHARED_MAPPING = re.compile(rb"s [0-9a-f]+ [0-9a-f]+:[0-9a-f]+ ([1-9]\d*) ")


def inodes() -> set[int]:
    """On any device, in every process that we may look into."""
    found: set[int] = set()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            # Descriptors first, since one may be mapped and then closed meanwhile.
            for descriptor in os.listdir(f"/proc/{process}/fd"):
                with suppress(OSError):
                    if os.lstat(link := f"/proc/{process}/fd/{descriptor}").st_mode & stat.S_IWUSR:
                        found.add(os.stat(link).st_ino)
            with open(f"/proc/{process}/maps", "rb") as maps:
                found.update(map(int, _SHARED_MAPPING.findall(maps.read())))
    return found
