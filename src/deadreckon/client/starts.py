"""Starts a task for a registered program, or attaches to the one that has its id."""

from functools import partial
from pathlib import Path
from typing import Any

from deadreckon.client import runs, setups, workers
from deadreckon.client.control import ControlClient
from deadreckon.config import task_setup
from deadreckon.errors import NotFound, Refused, UsageError
from deadreckon.host import folder_claim
from deadreckon.log.task_log import check_id
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects
from deadreckon.schemas.commands import Submit
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import OWN_LOOP, FilesChoice, Setup, problem_with
from deadreckon.schemas.wording import call_line
from deadreckon.services.executor.loading import load_tools, program_named
from deadreckon.tools.arguments import canonical_json

_STATED = [name for name in task_setup.RECORDED if name != "model"]


def check_locally(name: str, arguments: dict[str, Any], references: tuple[str, ...], directory: str | None) -> None:
    program_named(name, load_tools(references, directory)).checked(arguments)


def _refuse_another(task: Task, name: str, arguments: dict[str, Any]) -> None:
    if task.life.pruned is not None and task.prompt_hash != digest(call_line(name, arguments).encode()):
        raise UsageError(f"{task.id} was started otherwise, and has been pruned. Choose another id.")
    recorded = task.program.args.value if task.program.args else None
    if task.life.erasure is None and (task.setup.program, canonical_json(recorded)) != (
        name,
        canonical_json(arguments),
    ):
        raise UsageError(f"{task.id} was started as {task.prompt.text[:200]!r}, and this differs. Choose another id.")


def setup_for(context: Context, label: str, name: str, arguments: dict[str, Any], chosen: dict[str, Any]) -> Setup:
    """Refuses what cannot be recorded. `label` is the task's id, or the schedule's name."""
    settings = context.settings
    if not subjects.is_name(name):
        raise UsageError(f"{name!r} cannot name a program. Give the name of a function that has @deadreckon.program.")
    if problem := problem_with(arguments):
        raise UsageError(f"the arguments cannot be stored: {problem}")
    context.log.mask.refuse_in_call(label, name, arguments)
    setup, _ = task_setup.changed(
        Setup(OWN_LOOP, program=name), task_setup.stated(settings, _STATED) | chosen, settings
    )
    return setup


async def start(
    client: ControlClient,
    name: str,
    arguments: dict[str, Any],
    chosen: dict[str, Any],
    task_id: str,
    *,
    is_checked: bool = False,
    files: FilesChoice | None = None,
) -> str:
    """`chosen` has the parts of the setup that the caller stated. With no pool, the caller then hosts the workers."""
    context, settings = client.context, client.context.settings
    setup = setup_for(context, check_id(task_id), name, arguments, chosen)
    try:
        task = await client.task(task_id)
    except NotFound:
        if setup.pool is None:
            workers.check_can_host(settings)
            await setups.loading(context, partial(check_locally, name, arguments, setup.tools, setup.directory))
            if setup.workspace is not None:
                folder_claim.make_workspace(Path(setup.workspace))
                folder_claim.claim(context.home, Path(setup.workspace), task_id).close()
        terms: dict[str, Any] = {"args": arguments, "checked": is_checked or setup.pool is None}
        try:
            await client.command(Submit, task_id, prompt=call_line(name, arguments), setup=setup, **terms)
        except Refused:  # another made it just now
            task = await client.task(task_id)
        else:
            client.notify(f"{task_id}: started")
            return task_id
    _refuse_another(task, name, arguments)
    await runs.attach(client, task, runs.restated(client, task, chosen, _STATED), files)
    return task_id
