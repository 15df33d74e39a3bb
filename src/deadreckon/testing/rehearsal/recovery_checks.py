"""What a reset takes back, and what a crash leaves."""

import json

from deadreckon.schemas import events as ev
from deadreckon.testing.rehearsal.evidence import CheckResult
from deadreckon.testing.rehearsal.home import CRASH_WINDOWS, RehearsalHome, crash_in, describe_task
from deadreckon.testing.rehearsal.places import Inconclusive, Place
from deadreckon.testing.rehearsal.plan import Window


def reset(home: RehearsalHome, cases: list[tuple[Place, CheckResult]]) -> None:
    """One task writes to every place, and is then rewound to before its first turn."""
    workspace = home.workspace("reset")
    calls = [home.marked_call(result, place, workspace) for place, result in cases]
    task = home.run(workspace, calls).answer()
    if task["status"] != "completed":
        raise Inconclusive(describe_task(task))
    for call, (_, result) in zip(calls, cases, strict=True):
        if (written := home.count(result, "before the reset", call)[0]) != 1:
            result.status = "inconclusive"
            result.observed = f"inspect finds {written} records before the reset, not 1; {describe_task(task)}"
    events = map(json.loads, home.cli("events", task["id"], "--json").output.splitlines())
    first_turn = next(event["n"] for event in events if event["type"] == ev.ModelReplied.TYPE)
    home.cli("rewind", task["id"], "--to", str(first_turn - 1), "--json").answer()
    for call, (place, result) in zip(calls, cases, strict=True):
        if result.status == "not_run":
            (left,) = home.count(result, "after the reset", call)
            observed = {0: "gone", 1: "remains"}.get(left, f"{left} records")
            result.conclude(observed == place.action.expect.reset, observed, records=left)


def crash(home: RehearsalHome, place: Place, result: CheckResult, window: Window) -> None:
    workspace = home.workspace("crash")
    call, kill = home.marked_call(result, place, workspace), crash_in(window, "op-1", workspace)
    first = home.run(workspace, [call], kill)
    if not first.killed or kill.reached_at is None:
        raise Inconclusive(f"the window was never reached: {describe_task(first.answer())}")
    (at_kill,) = home.count(result, "after the kill", call)
    task = home.drive(workspace.name, "resume", workspace.name).answer()
    (records,) = home.count(result, "after the recovery", call)
    op = task["operations"][0]
    if at_kill != (due := CRASH_WINDOWS[window].records):
        observed = f"{at_kill} records at the kill, where this window has {due}"
    elif (task["status"], op["state"], records) == ("completed", "confirmed", 1):
        observed = "once"
    elif op["state"] == "unknown" and records == at_kill and task["inbox"]:
        observed = "asks"
    else:
        observed = f"{records} records; {describe_task(task)}"
    measured = {"records_at_kill": at_kill, "records": records, "attempts": op["attempts"], "state": op["state"]}
    result.conclude(observed == place.action.expect.recoveries[window], observed, **measured)
