"""Runs the `deadreckon` command, which sends itself SIGKILL at a fault point. `Crash.launcher` says how to start it."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

from msgspec import Struct, json

from deadreckon import fault_points
from deadreckon.storage import files

# A slow commit puts the receipt in the log as evidence first.
BEFORE_RECEIPT = ("before:operation_confirmed", "before:evidence_recorded")


class Crash(Struct):
    points: tuple[str, ...]
    count: int = 1
    """How often one of the points must be reached."""
    op: str | None = None
    """Then only this operation's events count."""
    time_file: str | None = None
    kills: bool = True

    @property
    def launcher(self) -> list[str]:
        """Python's arguments, in place of `-m deadreckon`."""
        return ["-m", __name__, json.encode(self).decode()]

    @property
    def reached_at(self) -> float | None:
        return float(Path(self.time_file).read_text()) if self.time_file and os.path.exists(self.time_file) else None

    def watch(self, point: str, event: bytes) -> None:
        if point not in self.points or (self.op and json.decode(event)["body"]["op"] != self.op):
            return
        self.count -= 1
        if self.count == 0 and self.time_file:
            files.write_file(Path(self.time_file), str(time.time()).encode(), replace=False, durable=False)
        if self.count == 0 and self.kills:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    fault_points.watchers.append(json.decode(sys.argv.pop(1), type=Crash).watch)
    runpy.run_module("deadreckon", run_name="__main__")
