"""Runs `deadreckon`, which sends itself SIGKILL at the first event that the file in its first argument lacks."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

from deadreckon import fault_points

# A kill there would only add to the recovery that it belongs to.
OF_RECOVERY = {"lease_expired", "worker_ended", "operation_unknown", "step_ordered", "phases_recorded", "task_stalled"}
# The result is about to be lost, or a commit that starts a child.
_ALSO_BEFORE = ("operation_confirmed", "wait_ended", "task_submitted", "child_changed")


def watch(point, data):
    moment, _, kind = point.partition(":")
    if not data or kind in OF_RECOVERY or (moment == "before" and kind not in _ALSO_BEFORE):
        return
    event = json.loads(data)
    about = (event["body"].get(name) for name in ("op", "name", "child"))
    is_ending = event["body"].get("status", "").startswith("completed")
    line = f"{event['task']} {point} {next(filter(None, about), '')} {is_ending}"
    is_from_outside = "request" in event and event["request"]
    if not is_from_outside and line not in kills.read_text().splitlines():
        with kills.open("a") as record:
            print(line, file=record)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    kills = Path(sys.argv.pop(1))
    fault_points.watchers.append(watch)
    runpy.run_module("deadreckon", run_name="__main__")
