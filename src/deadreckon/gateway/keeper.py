"""The process that a job runs under. It holds the job's watch and gateway, and outlives the worker."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from deadreckon.config.settings import command_environment
from deadreckon.gateway import seccomp
from deadreckon.gateway.desk import Desk, DeskClient
from deadreckon.gateway.escort import Escort, why_unwatched
from deadreckon.host import processes
from deadreckon.host.processes import Command
from deadreckon.schemas.gateway import Terms
from deadreckon.storage import files

__all__ = ["Desk", "start"]

_ADOPT_ORPHANS = 36
_COULD_NOT_START = b"126\n"
_MAIN = "from deadreckon.gateway import keeper; keeper.main()"


class _Order(NamedTuple):
    command: Command
    terms: Terms
    op: str
    folder: Path
    worker: int
    is_watched: bool


def start(command: Command, terms: Terms, op: str, folder: Path) -> "subprocess.Popen[bytes]":
    """The job has started once `processes.owned` finds it, or this process has exited."""
    if "\0" in command.text:
        raise ValueError("embedded null byte")
    files.make_folder(command.stem.parent)
    environ = command_environment(os.environ, command.withheld)
    is_watched = why_unwatched(command.text, command.jail) is None
    with tempfile.TemporaryFile(dir=command.stem.parent) as order:
        pickle.dump(_Order(command, terms, op, folder, os.getpid(), is_watched), order)
        order.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN],
            env=environ | {processes.OWNER_VARIABLE: processes.keeper_tag(command.owner)},
            stdin=order,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _say(stem: Path, remark: str) -> None:
    with suppress(OSError), open(f"{stem}.out", "ab") as output:
        output.write(f"[{remark}]\n".encode(errors="backslashreplace"))


def _outlast(owner: str) -> None:
    with suppress(ChildProcessError):
        while True:
            os.wait()
    while sys.platform != "linux" and processes.owned(owner):  # there, its orphans are not our children
        time.sleep(0.5)


def main() -> None:
    order: _Order = pickle.load(sys.stdin.buffer)
    command, say = order.command, partial(_say, order.command.stem)
    accounts = DeskClient(command.stem.parent, order.op, order.terms.policy)
    escort = Escort(order.terms, accounts, order.folder, accounts.policy, say)
    try:
        if sys.platform == "linux":
            seccomp.call("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)
        if os.getppid() != order.worker:  # the job may have been given up for lost by now
            return
        # A trial of the watch would start a process here, which would be taken for the job.
        started = escort.start(command, order.is_watched)
    except Exception as error:
        say(f"the job could not be started: {error}")
        files.write_file(Path(f"{command.stem}.exit"), _COULD_NOT_START, durable=False)
        return
    started.command.wait()
    _outlast(command.owner)
    for remark in escort.close():
        say(remark)
