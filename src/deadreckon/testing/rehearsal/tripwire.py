"""The real CLI, watched at its appends: `python -m ...tripwire POINT OP FILE ARGUMENTS...`.

At POINT of operation OP it writes the time to FILE. If POINT is a crash window, it then sends itself SIGKILL.
Nothing imports this module, so no other command can be made to crash.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from deadreckon.cli.main import main
from deadreckon.log.jetstream import JetStream
from deadreckon.schemas import events as ev
from deadreckon.storage import files

# A slow commit puts the receipt in the log as evidence first.
_RECEIPTS = (ev.OperationConfirmed.TYPE, ev.EvidenceRecorded.TYPE)
_POINTS = {
    "before_claim": ("before", (ev.AttemptStarted.TYPE,)),
    "after_claim": ("after", (ev.AttemptStarted.TYPE,)),
    "after_effect": ("before", _RECEIPTS),
    "after_result": ("after", (ev.OperationConfirmed.TYPE,)),
    "returned": ("before", _RECEIPTS),
}


def _arm(point: str, op: str, file: Path) -> None:
    moment, types = _POINTS[point]
    original = JetStream.append

    def reach(now: str, data: bytes, event_type: str) -> None:
        if now == moment and event_type in types and json.loads(data)["body"]["op"] == op:
            files.write_file(file, str(time.time()).encode(), replace=False, durable=False)
            if point != "returned":
                os.kill(os.getpid(), signal.SIGKILL)

    async def append(self: JetStream, task: str, data: bytes, event_type: str, expected: int) -> int:
        reach("before", data, event_type)
        seq = await original(self, task, data, event_type, expected)
        reach("after", data, event_type)
        return seq

    JetStream.append = append  # type: ignore[method-assign]


if __name__ == "__main__":
    _arm(sys.argv.pop(1), sys.argv.pop(1), Path(sys.argv.pop(1)))
    main()
