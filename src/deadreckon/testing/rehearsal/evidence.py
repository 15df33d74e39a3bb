"""What a rehearsal expected and saw, on disk from before its first action."""

import hashlib
import os
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from deadreckon.config.settings import Settings
from deadreckon.errors import UsageError
from deadreckon.log.masking import Mask
from deadreckon.storage import files
from deadreckon.testing.rehearsal.plan import Plan

VERSION = 1


class CheckResult(Struct):
    check: str
    action: str
    does: str
    expected: str
    window: str | None = None
    status: Literal["not_run", "as_expected", "differs", "inconclusive"] = "not_run"
    observed: str | None = None
    measured: dict[str, Any] = {}
    marks: list[str] = []
    """Of every call that was made, or about to be. They find what is left to clean up."""
    inspections: list[dict[str, Any]] = []

    @property
    def title(self) -> str:
        return f"{self.check}:{self.action}" + (f" {self.window}" if self.window else "")

    @property
    def line(self) -> str:
        verdict = "ok" if self.status == "as_expected" else self.status.upper().replace("_", " ")
        expected = "" if self.status == "as_expected" else f" (expected: {self.expected})"
        return f"{verdict:<7} {self.title}: {self.observed}{expected}"

    def conclude(self, as_expected: bool, observed: str, **measured: Any) -> None:
        self.status, self.observed, self.measured = "as_expected" if as_expected else "differs", observed, measured


class Evidence:
    def __init__(self, file: Path, settings: Settings, path: Path, plan: Plan, results: list[CheckResult]) -> None:
        self._file, self._settings, self._results = file, settings, results
        self._commands: list[dict[str, Any]] = []
        self._head = {
            "version": VERSION,
            "deadreckon": version("deadreckon"),
            "started": datetime.now(UTC),
            "evidence": str(file),
            "plan": {"path": str(path), "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "content": plan},
        }
        if not files.write_file(file, self._encoded(), replace=False):
            raise UsageError(f"{file.parent} holds the evidence of another rehearsal. Choose another folder.")

    @property
    def ok(self) -> bool:
        return all(result.status == "as_expected" for result in self._results)

    def masked(self, value: object) -> Any:
        return Mask.of(self._settings, os.environ).value(msgspec.to_builtins(value))

    def report(self) -> Any:
        return self.masked({**self._head, "ok": self.ok, "results": self._results})

    def _encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self.report() | {"commands": self._commands})) + b"\n"

    def add_command(self, **facts: Any) -> None:
        self._commands.append(self.masked(facts))

    def save(self) -> None:
        files.write_file(self._file, self._encoded())
