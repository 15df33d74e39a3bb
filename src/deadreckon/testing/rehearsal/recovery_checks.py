"""What a reset takes back, and what a crash leaves."""

import json

from deadreckon.schemas import events as ev
from deadreckon.testing.rehearsal.evidence import Result
from deadreckon.testing.rehearsal.places import Inconclusive, Place
from deadreckon.testing.rehearsal.plan import Window
from deadreckon.testing.rehearsal.stage import Stage, account, crash_in

_RECORDS_AT_KILL: dict[Window, int] = {"before_claim": 0, "after_claim": 0, "after_effect": 1, "after_result": 1}


def reset(stage: Stage, cases: list[tuple[Place, Result]]) -> None:
    """One task writes to every place, and is then rewound to before its first turn."""
    workspace = stage.workspace("reset")
    probes = [stage.probe(result, place, workspace) for place, result in cases]
    task = stage.run(workspace, probes).answer()
    if task["status"] != "completed":
        raise Inconclusive(account(task))
    for probe, (_, result) in zip(probes, cases, strict=True):
        if (written := stage.count(result, "before the reset", probe)[0]) != 1:
            result.status = "inconclusive"
            result.observed = f"inspect finds {written} records before the reset, not 1; {account(task)}"
    events = map(json.loads, stage.cli("events", task["id"], "--json").output.splitlines())
    first_turn = next(event["n"] for event in events if event["type"] == ev.ModelReplied.TYPE)
    stage.cli("rewind", task["id"], "--to", str(first_turn - 1), "--json").answer()
    for probe, (place, result) in zip(probes, cases, strict=True):
        if result.status == "not_run":
            (left,) = stage.count(result, "after the reset", probe)
            observed = {0: "gone", 1: "remains"}.get(left, f"{left} records")
            result.conclude(observed == place.action.expect.reset, observed, records=left)


def crash(stage: Stage, place: Place, result: Result, window: Window) -> None:
    workspace = stage.workspace("crash")
    probe, kill = stage.probe(result, place, workspace), crash_in(window, "op-1", workspace)
    first = stage.run(workspace, [probe], kill)
    if not first.killed or kill.reached_at is None:
        raise Inconclusive(f"the window was never reached: {account(first.answer())}")
    (at_kill,) = stage.count(result, "after the kill", probe)
    task = stage.drive(workspace.name, "resume", workspace.name).answer()
    (records,) = stage.count(result, "after the recovery", probe)
    op = task["operations"][0]
    if at_kill != _RECORDS_AT_KILL[window]:
        observed = f"{at_kill} records at the kill, where this window has {_RECORDS_AT_KILL[window]}"
    elif (task["status"], op["state"], records) == ("completed", "confirmed", 1):
        observed = "once"
    elif op["state"] == "unknown" and records == at_kill and task["inbox"]:
        observed = "asks"
    else:
        observed = f"{records} records; {account(task)}"
    result.conclude(
        observed == place.action.expect.recoveries[window],
        observed,
        records_at_kill=at_kill,
        records=records,
        attempts=op["attempts"],
        state=op["state"],
    )
