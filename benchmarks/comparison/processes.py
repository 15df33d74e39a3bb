"""Starts servers and workers, and leaves none behind."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_START_SECONDS = 60
_RUN_SECONDS = 900
# The user's own settings must not point an engine at another server, or turn tracing on.
_WITHHELD = ("DEADRECKON_", "DBOS_", "LANGSMITH_", "LANGCHAIN_", "TEMPORAL_", "RESTIC_", "OTEL_", "PG")


class Failed(Exception):
    pass


class Process(subprocess.Popen):
    def __init__(self, command: list[str], log: Path, environment: dict[str, str], **options: object) -> None:
        self.log = log
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
        options |= {"env": inherited | {"PYTHONPATH": str(Path(__file__).parents[1])} | environment, "cwd": log.parent}
        with open(log, "ab") as output:
            super().__init__(command, stderr=output, start_new_session=True, **{"stdout": output} | options)

    def failure(self, what: str) -> Failed:
        last_words = self.log.read_text(errors="replace")[-2000:]
        return Failed(f"{' '.join(self.args)} {what} (status {self.poll()}):\n{last_words}")

    def await_ready(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            if self.poll() is not None or time.monotonic() > deadline:
                raise self.failure("did not start")
            time.sleep(0.05)


@contextmanager
def running(command: list[str], log: Path, environment: dict[str, str], **options: object) -> Iterator[Process]:
    with Process(command, log, environment, **options) as process:
        watchdog = threading.Timer(_RUN_SECONDS, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
