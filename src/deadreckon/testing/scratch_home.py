"""Runs the real command, as processes, in a home that exists for one demo or rehearsal."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deadreckon.errors import DeadreckonError
from deadreckon.host.background import FINGERPRINT_FILE
from deadreckon.host.home import Home
from deadreckon.storage.jsonable import as_text
from deadreckon.testing.crash import Crash

_EXIT_SECONDS = 60.0


@dataclass
class CliRun:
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
            status = self.process.returncode
            raise DeadreckonError(f"a command ended with status {status}: {self.errors[-500:]}") from None
        if "error" in value:
            raise DeadreckonError(value["error"]["message"])
        return value


class ScratchHome:
    def __init__(self, root: Path, environment: Mapping[str, str], timeout: float, cwd: Path | None = None) -> None:
        """None of the user's settings reach it: only those in `environment`."""
        self.root, self._home, self._timeout, self._cwd = root, Home(root / "home"), timeout, cwd
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("DEADRECKON_")}
        self.environment |= {"DEADRECKON_HOME": str(root / "home"), "DEADRECKON_CONFIG": os.devnull, **environment}

    def close(self) -> None:
        (self._home.run / FINGERPRINT_FILE).unlink(missing_ok=True)  # its services exit when that is gone
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._home.lock("nats").is_held() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _ended(self, arguments: tuple[str, ...], run: CliRun) -> None:
        """For a subclass that keeps a record."""

    @contextmanager
    def running(self, *arguments: str, crash: Crash | None = None) -> Iterator[CliRun]:
        command = [sys.executable, "-P", *(crash.launcher if crash else ("-m", "deadreckon")), *arguments]
        # Files, since whatever a killed worker leaves running would hold a pipe open.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                command, cwd=self._cwd, env=self.environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
            )
            run = CliRun(process)
            try:
                yield run
                process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise DeadreckonError(f"deadreckon {arguments[0]} did not end within {self._timeout:g} s") from None
            finally:
                process.kill()
                process.wait()
                output.seek(0)
                errors.seek(0)
                run.output, run.errors = as_text(output.read()), as_text(errors.read())
                self._ended(arguments, run)

    def cli(self, *arguments: str, crash: Crash | None = None) -> CliRun:
        with self.running(*arguments, crash=crash) as run:
            return run
