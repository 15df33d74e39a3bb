"""The work, which is the same code in every engine. It imports little, since a restart's time includes it."""

import asyncio
import base64
import hashlib
import json
import os
import signal
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "BENCHMARK_JOB"
_LINE_BYTES = 48
_POLL_SECONDS = 0.02


def text(*seed: object) -> str:
    """1 KB of base64, of which no compressor can save more than a quarter."""
    return base64.urlsafe_b64encode(hashlib.shake_128(repr(seed).encode()).digest(768)).decode()


def model(conversation: list[str]) -> str:
    return text(conversation[-1])


def edited_file(turn: int) -> str:
    return f"edits/{turn}.txt"


def edit_command(turn: int) -> str:
    return f"printf %s {text(turn)} >> {edited_file(turn)}"


@dataclass(frozen=True)
class Job:
    area: str
    """A new folder, for the engine's data and the tool's record."""
    turns: int
    tasks: int = 1
    kill_at: int | None = None
    workspace: str | None = None
    by_command: bool = False

    @staticmethod
    def given() -> "Job":
        return Job(**json.loads(os.environ[VARIABLE]))

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @property
    def ids(self) -> list[str]:
        return [f"task-{n}" for n in range(self.tasks)]

    @property
    def numbers(self) -> range:
        return range(1, self.turns + 1)

    @property
    def record(self) -> Path:
        return Path(self.area, "effects")

    def effects_so_far(self) -> int:
        return self.record.stat().st_size // _LINE_BYTES

    def _take_effect(self, task: str, turn: int) -> str:
        if turn == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with open(self.record, "ab", buffering=0) as record:
            record.write(f"{task} {turn} {time.time():.6f}".ljust(_LINE_BYTES - 1).encode() + b"\n")
        return text(task, turn)

    def act(self, task: str, turn: int) -> str:
        """The outside action. The first waits for every task's, so that all of them do run at once."""
        result = self._take_effect(task, turn)
        while turn == 1 and self.effects_so_far() < self.tasks:
            time.sleep(_POLL_SECONDS)
        return result

    async def act_async(self, task: str, turn: int) -> str:
        result = self._take_effect(task, turn)
        while turn == 1 and self.effects_so_far() < self.tasks:
            await asyncio.sleep(_POLL_SECONDS)
        return result

    def edit(self, turn: int) -> str:
        if self.by_command:
            subprocess.run(edit_command(turn), shell=True, cwd=self.workspace, check=True)
        else:
            with open(Path(self.workspace, edited_file(turn)), "a") as file:
                file.write(text(turn))
        return "edited"
