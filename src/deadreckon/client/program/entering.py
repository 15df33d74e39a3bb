"""How a program's run gets its task: it submits or resumes it, and takes the lease."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from deadreckon.client.engine import Engine
from deadreckon.client.program import outcomes
from deadreckon.config.task_setup import OF_ANY_TASK, changed, stated
from deadreckon.errors import NotFound, Refused, TaskBusy, UsageError
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.commands import Resume, Submit
from deadreckon.schemas.values import OWN_LOOP, FilesChoice, Setup, shorten
from deadreckon.services.executor.lease import ACTOR
from deadreckon.services.executor.program import Offer
from deadreckon.tools.defaults import looks_like_credential

_OPTION = re.compile(r"(?<= )(--?([\w-]+)[= ])('[^']*'|[^-\s]\S*)")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


@dataclass(frozen=True)
class RunOptions:
    task_id: str
    workspace: str | None
    description: str
    tools: Sequence[Offer] = ()
    files: FilesChoice | None = None
    wait_for_person: float = 0.0
    on_demand: bool = False
    """The program only passes on others' calls, so it has no path, and nothing waits for it to run again."""
    typed: bool = False
    wrapped: str | None = None
    """As in `Setup`. Its requests are what is matched, so it has no path."""
    exclude: tuple[str, ...] = ()
    """Beside those of the settings."""


def _without_credential(option: re.Match[str]) -> str:
    """The shell then asks for it by a variable."""
    variable = option[2].upper().replace("-", "_")
    is_secret = variable.endswith("KEY") or looks_like_credential(option[2], option[3])
    return f'{option[1]}"${{{variable}:?}}"' if is_secret else option[0]


def without_credentials(command_line: str) -> str:
    return _LOGIN.sub("", _OPTION.sub(_without_credential, command_line))


def _first_directory() -> str:
    """The program may have left it. Python noted it when it made the script's path absolute."""
    script, given = getattr(sys.modules["__main__"], "__file__", None) or "", os.sep + sys.argv[0]
    return script.removesuffix(given) or os.sep if script.endswith(given) else os.getcwd()


def _command(workspace: str | None) -> str | None:
    """What runs this program again, less what looks like a credential. None for code that is in no file."""
    if not sys.argv or sys.argv[0] in ("", "-", "-c"):
        return None
    with suppress(OSError):
        folder = shlex.quote(directory := _first_directory())
        making = f"mkdir -p {folder} && " if directory == workspace else ""  # it may be lost by then
        line = without_credentials(f"{making}cd {folder} && {shlex.join([sys.executable, *sys.orig_argv[1:]])}")
        return shorten(line) if len(line) <= limits.NOTE_CHARS else None
    return None


def _refuse_if_closed_to_runs(state: Task, context: Context) -> None:
    if not state.readable or state.chain.hold is not None:
        raise outcomes.needs_person(state, context.machine.now())


async def register(engine: Engine, entry: RunOptions) -> None:
    client, task_id, settings = engine.client, entry.task_id, engine.settings

    def changes_to(setup: Setup | None) -> dict[str, Any]:
        changes = stated(settings, OF_ANY_TASK, setup)
        exclude = changes.get("exclude", (setup or Setup(OWN_LOOP)).exclude)
        return changes | {"workspace": entry.workspace, "exclude": (*exclude, *sorted({*entry.exclude} - {*exclude}))}

    try:
        state = await client.task(task_id)
    except NotFound:
        setup, _ = changed(Setup(OWN_LOOP, wrapped=entry.wrapped), changes_to(None), settings)
        with suppress(Refused):  # another run made it just now
            await client.command(Submit, task_id, prompt=entry.description, setup=setup)
        return
    _refuse_if_closed_to_runs(state, engine.context)
    if not state.setup.run_by_user or state.setup.wrapped != entry.wrapped:
        runner = f"the program {state.setup.program}" if state.setup.program else "deadreckon's own agent"
        runner = "`deadreckon wrap`" if state.setup.wrapped else runner
        raise UsageError(f"{task_id} is run by {runner}. Choose another id, or use client.get({task_id!r}).")
    if (entry.workspace is not None) != state.setup.has_workspace:
        how = f"Pass workspace={state.setup.workspace!r}" if state.setup.has_workspace else "Leave workspace= out"
        raise UsageError(f"{task_id} cannot gain or lose a workspace. {how}, or choose another id.")
    _, changes = changed(state.setup, changes_to(state.setup), settings)
    is_held_up = state.life.failure or state.files.question or state.ledger.unsettled
    if state.leases.current is None and (changes or entry.files or is_held_up):
        await client.command(Resume, task_id, changes=changes, files=entry.files, by_program=True)


async def acquire(engine: Engine, context: Context, task: TaskLog, entry: RunOptions) -> int:
    state = task.state
    if state.leases.current is not None:
        with anyio.move_on_after(context.settings.lease_seconds * 1.2):
            await task.until(lambda state: state.leases.current is None)
            await register(engine, entry)
            await task.refresh()
    epoch, command = state.leases.epoch + 1, None if entry.on_demand else _command(entry.workspace)
    acquired = ev.LeaseAcquired(
        epoch, context.worker, True, command, not (entry.on_demand or entry.wrapped), entry.on_demand
    )

    def decide(state: Task) -> ev.LeaseAcquired | None:
        _refuse_if_closed_to_runs(state, context)
        return acquired if state.leases.current is None and state.leases.epoch < epoch else None

    if not await task.append(ACTOR, decide):
        raise TaskBusy(
            f"another run has {state.id} (worker {state.leases.last_worker}). Let it end, or choose another id."
        )
    return epoch
