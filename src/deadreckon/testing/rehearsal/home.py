"""A scratch home whose tasks make a plan's calls, and whose every command goes into the evidence."""

import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deadreckon.schemas import limits
from deadreckon.testing.crash import BEFORE_RECEIPT, Crash
from deadreckon.testing.rehearsal.evidence import CheckResult, Evidence
from deadreckon.testing.rehearsal.places import MarkedCall, Place
from deadreckon.testing.rehearsal.plan import Window
from deadreckon.testing.scratch_home import CliRun, ScratchHome


class CrashWindow(NamedTuple):
    points: tuple[str, ...]
    when: str
    records: int
    """How many the call has left by then."""


CRASH_WINDOWS: dict[Window, CrashWindow] = {
    "before_claim": CrashWindow(("before:attempt_started",), "before the claim", 0),
    "after_claim": CrashWindow(("after:attempt_started",), "between the claim and the effect", 0),
    "after_effect": CrashWindow(BEFORE_RECEIPT, "between the effect and its record", 1),
    "after_result": CrashWindow(("after:operation_confirmed",), "after the result is recorded", 1),
}


def crash_in(window: Window, op: str, workspace: Path, *, kills: bool = True) -> Crash:
    return Crash(CRASH_WINDOWS[window].points, op=op, time_file=str(workspace.with_suffix(f".{window}")), kills=kills)


class RehearsalHome(ScratchHome):
    def __init__(self, root: Path, tools: Sequence[str], evidence: Evidence) -> None:
        settings = {"DEADRECKON_ACTOR": "rehearsal", "DEADRECKON_WAIT": str(limits.REHEARSAL_WAIT_SECONDS)}
        super().__init__(root, settings, 2 * limits.REHEARSAL_WAIT_SECONDS)
        self._tools, self._evidence = tools, evidence

    def _ended(self, arguments: tuple[str, ...], run: CliRun) -> None:
        status = run.process.returncode
        self._evidence.add_command(arguments=arguments, status=status, stdout=run.output, stderr=run.errors)

    def workspace(self, check: str) -> Path:
        """A new folder, whose name is also the id of its task."""
        return Path(tempfile.mkdtemp(prefix=f"{check}-", dir=self.root))

    def marked_call(self, result: CheckResult, place: Place, workspace: Path) -> MarkedCall:
        call = MarkedCall(place, workspace)
        result.marks.append(call.mark)
        self._evidence.save()
        return call

    def count(self, result: CheckResult, when: str, *calls: MarkedCall) -> list[int]:
        """How many records each left, by the place's own account."""
        time.sleep(calls[0].place.action.inspect.after)
        found = [call.records() for call in calls]
        for call, records in zip(calls, found, strict=True):
            result.inspections.append({"when": when, "mark": call.mark, "records": records})
        return [len(records) for records in found]

    def drive(self, task: str, *arguments: str, crash: Crash | None = None) -> CliRun:
        """Run the task until it rests or is killed. What the plan names is approved, if its tool asks for that."""
        command = self.cli(*arguments, "--json", crash=crash)
        while not command.killed:
            asking = [item["op"] for item in command.answer()["inbox"] if item["kind"] == "approval"]
            if not asking:
                break
            command = self.cli("approve", task, asking[0], "--note", "in the plan", "--resume", "--json", crash=crash)
        return command

    def run(self, workspace: Path, calls: Sequence[MarkedCall], crash: Crash | None = None) -> CliRun:
        """A new task, whose model makes these calls, one a turn: op-1, op-2 and so on."""
        script = workspace.with_suffix(".json")
        replies = [{"calls": [{"tool": call.place.action.tool, "args": call.args}]} for call in calls]
        script.write_text(json.dumps([*replies, {"text": "done"}]))
        arguments = ["run", "Rehearse", "--id", workspace.name, "--model", f"script:{script}"]
        arguments += ["--workspace", str(workspace), *(f"--tools={reference}" for reference in self._tools)]
        return self.drive(workspace.name, *arguments, crash=crash)


def describe_task(task: dict[str, Any]) -> str:
    """Where a task stands, for a result that is not as expected."""
    odd = [op for op in task["operations"] if op["state"] != "confirmed"]
    causes = [f"{op['tool']} is {op['state']}" + (f": {op['reason']}" if op["reason"] else "") for op in odd]
    return "; ".join([f"the task is {task['status']}", *(causes or filter(None, [task["reason"]]))])
