"""Runs the real CLI, as processes, in a home and workspaces that exist only for this rehearsal."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deadreckon.host.home import Home
from deadreckon.schemas import limits
from deadreckon.storage.jsonable import as_text
from deadreckon.testing.rehearsal.evidence import Evidence, Result
from deadreckon.testing.rehearsal.places import Inconclusive, Place, Probe
from deadreckon.testing.scratch_home import let_services_exit

_TRIPWIRE = "deadreckon.testing.rehearsal.tripwire"
_COMMAND_SECONDS = 2 * limits.REHEARSAL_WAIT_SECONDS


@dataclass(frozen=True)
class Tripwire:
    point: str
    op: str
    file: Path

    @property
    def tripped_at(self) -> float | None:
        return float(self.file.read_text()) if self.file.exists() else None


@dataclass
class Command:
    process: "subprocess.Popen[bytes]"
    output: str = ""
    errors: str = ""

    @property
    def killed(self) -> bool:
        return self.process.returncode == -signal.SIGKILL

    def answer(self) -> Any:
        """What it printed for --json."""
        try:
            value = json.loads(self.output)
        except ValueError:
            raise Inconclusive(f"a command ended with status {self.process.returncode}: {self.errors[-500:]}") from None
        if "error" in value:
            raise Inconclusive(value["error"]["message"])
        return value


class Stage:
    def __init__(self, root: Path, tools: Sequence[str], evidence: Evidence) -> None:
        self._root, self._tools, self._evidence = root, tools, evidence
        self._settings = {
            "DEADRECKON_HOME": str(root / "home"),
            "DEADRECKON_CONFIG": os.devnull,
            "DEADRECKON_ACTOR": "rehearsal",
            "DEADRECKON_WAIT": str(limits.REHEARSAL_WAIT_SECONDS),
        }

    def close(self) -> None:
        let_services_exit(Home(self._root / "home"))

    def workspace(self, check: str) -> Path:
        """A new folder, whose name is also the id of its task."""
        return Path(tempfile.mkdtemp(prefix=f"{check}-", dir=self._root))

    def probe(self, result: Result, place: Place, workspace: Path) -> Probe:
        probe = Probe(place, workspace)
        result.marks.append(probe.mark)
        self._evidence.save()
        return probe

    def count(self, result: Result, when: str, *probes: Probe) -> list[int]:
        """How many records each left, by the place's own account."""
        time.sleep(probes[0].place.action.inspect.after)
        found = [probe.records() for probe in probes]
        for probe, records in zip(probes, found, strict=True):
            result.inspections.append({"when": when, "mark": probe.mark, "records": records})
        return [len(records) for records in found]

    def tripwire(self, workspace: Path, point: str, op: str) -> Tripwire:
        return Tripwire(point, op, workspace.with_suffix(f".{point}"))

    @contextmanager
    def running(self, *arguments: str, tripwire: Tripwire | None = None) -> Iterator[Command]:
        module = [_TRIPWIRE, tripwire.point, tripwire.op, str(tripwire.file)] if tripwire else ["deadreckon"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DEADRECKON_")}
        # Files, since whatever a killed worker leaves running would hold a pipe open.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", *module, *arguments, "--json"],
                env=environment | self._settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
            command = Command(process)
            try:
                yield command
                process.wait(_COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                raise Inconclusive(f"deadreckon {arguments[0]} did not end within {_COMMAND_SECONDS} s") from None
            finally:
                process.kill()
                process.wait()
                output.seek(0)
                errors.seek(0)
                command.output, command.errors = as_text(output.read()), as_text(errors.read())
                self._evidence.add_command(
                    arguments=arguments, status=process.returncode, stdout=command.output, stderr=command.errors
                )

    def cli(self, *arguments: str, tripwire: Tripwire | None = None) -> Command:
        with self.running(*arguments, tripwire=tripwire) as command:
            return command

    def drive(self, task: str, *arguments: str, tripwire: Tripwire | None = None) -> Command:
        """Run the task until it rests or is killed. What the plan names is approved, if its tool asks for that."""
        command = self.cli(*arguments, tripwire=tripwire)
        while not command.killed:
            asking = [item["op"] for item in command.answer()["inbox"] if item["kind"] == "approval"]
            if not asking:
                break
            command = self.cli("approve", task, asking[0], "--note", "in the plan", "--resume", tripwire=tripwire)
        return command

    def run(self, workspace: Path, probes: Sequence[Probe], tripwire: Tripwire | None = None) -> Command:
        """A new task, whose model makes these calls, one a turn: op-1, op-2 and so on."""
        script = workspace.with_suffix(".json")
        replies = [{"calls": [{"tool": probe.place.action.tool, "args": probe.args}]} for probe in probes]
        script.write_text(json.dumps([*replies, {"text": "done"}]))
        arguments = ["run", "Rehearse", "--id", workspace.name, "--model", f"script:{script}"]
        arguments += ["--workspace", str(workspace), *(f"--tools={reference}" for reference in self._tools)]
        return self.drive(workspace.name, *arguments, tripwire=tripwire)


def account(task: dict[str, Any]) -> str:
    """Where a task stands, for a result that is not as expected."""
    odd = [op for op in task["operations"] if op["state"] != "confirmed"]
    causes = [f"{op['tool']} is {op['state']}" + (f": {op['reason']}" if op["reason"] else "") for op in odd]
    return "; ".join([f"the task is {task['status']}", *(causes or filter(None, [task["reason"]]))])
