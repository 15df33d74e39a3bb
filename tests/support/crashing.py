"""Runs the CLI, and sends it SIGKILL at an exact point: `crashing.py MOMENT:WHAT:COUNT ARGUMENTS...`.

WHAT is the type of an event that it appends, "pack" for a write to the store, "file" for a file that it restores,
or "segment" or "projection" for a projector's file or whole commit.
"""

import os
import signal
import sys

from deadreckon.cli.main import main
from deadreckon.log.jetstream import JetStream
from deadreckon.services.projector.segments import Segments
from deadreckon.snapshots.restore import _Restore
from deadreckon.storage.repository import Repository

MOMENT, WHAT, COUNT = sys.argv.pop(1).split(":")
remaining = int(COUNT)


def reach(moment, what):
    global remaining
    if (moment, what) == (MOMENT, WHAT):
        remaining -= 1
        if remaining == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def around(owner, method, what):
    original = getattr(owner, method)

    def wrapped(*arguments):
        reach("before", what)
        result = original(*arguments)
        reach("after", what)
        return result

    setattr(owner, method, wrapped)


async def append(self, task, data, event_type, expected, original=JetStream.append):
    reach("before", event_type)
    seq = await original(self, task, data, event_type, expected)
    reach("after", event_type)
    return seq


JetStream.append = append
around(Repository, "put_pack", "pack")
around(_Restore, "_fill", "file")
around(Segments, "_write", "segment")
around(Segments, "commit", "projection")
main()
