"""The files that a person adds to a workspace in place.

File times are real. So each file is written clearly before or after whatever a recovery compares it with,
and the seed alone decides what that recovery does.
"""

import time
from pathlib import Path

from deadreckon.services.executor.footprint import SLACK_NS
from deadreckon.snapshots.cache import TICK_NS


def add(path: Path, root: Path) -> None:
    """The file holds its own name. `root` has the homes."""
    beats = [each.stat().st_mtime_ns for each in root.rglob("*.footprint")]
    time.sleep(max(0, max(beats, default=0) + SLACK_NS + TICK_NS - time.time_ns()) / 1e9)
    path.write_text(path.name)
    written_ns, probe = path.stat().st_ctime_ns, root / "file clock"
    probe.touch()
    while probe.stat().st_ctime_ns <= written_ns:
        probe.touch()


def is_there(path: Path) -> bool:
    return path.is_file() and path.read_text() == path.name
