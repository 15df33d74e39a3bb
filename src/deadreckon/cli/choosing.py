"""Which task a `run` means."""

from pathlib import Path

from deadreckon.bus.logins import token_id
from deadreckon.client.control import ControlClient
from deadreckon.errors import NotFound, UsageError
from deadreckon.host import markers
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas.addresses import recordable
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Setup
from deadreckon.storage import locations


def files_are_lost(context: Context, task: Task) -> bool:
    """Whether the task's folder on this host is missing, emptied or half restored."""
    if task.files.snapshot is None or task.files.path is None or task.leases.withdrawal is not None:
        return False
    folder = Path(task.files.path)
    marker = markers.read(context.home, folder)
    if marker is not None and marker.task != task.id:
        return False
    store = None if locations.is_s3(context.store_location) else Path(context.store_location)
    vacant = markers.is_vacant(folder, markers.private_paths(folder, context.home.path, store))
    return (vacant and (task.files.snapshot.entries > 0 or task.files.snapshot.git_only or not folder.exists())) or (
        marker is not None and marker.restoring
    )


def _is_unfinished(context: Context, task: Task) -> bool:
    standing = status.standing(task, context.machine.now()).status
    if standing == "stopped":
        return False
    # A run that died before it printed its result, or whose files are gone, has not delivered.
    return (
        standing == "failed"
        or standing not in status.FINISHED
        or not task.leases.released
        or files_are_lost(context, task)
    )


async def by_id(client: ControlClient, task_id: str, prompt: str, *, new: bool) -> Task | None:
    try:
        task = await client.task(task_id)
    except NotFound:
        return None
    if new:
        raise UsageError(f"there is a task {task_id} already. Choose another id, or drop --new to attach to it.")
    if task.prompt_hash not in ("", digest(prompt.encode())):
        raise UsageError(
            f"{task_id} was started with another prompt: {task.prompt.text[:100]!r}. "
            f"Choose another id, or add to it with: deadreckon send {task_id} TEXT"
        )
    return task


def place(setup: Setup) -> tuple[str | None, str | None]:
    """Where a task works. A login in its source does not count, and is not recorded."""
    return setup.workspace, setup.source and recordable(setup.source)


async def by_prompt(client: ControlClient, prompt: str, setup: Setup) -> tuple[Task | None, Task | None]:
    """The newest unfinished task with this prompt and workspace, and the newest of all that have them."""
    tasks = [
        await client.task(task_id)
        async for task_id, first in client.submissions(digest(prompt.encode()))
        if place(first.setup) == place(setup)
    ]
    tasks.sort(key=lambda task: task.created_at, reverse=True)
    return next((task for task in tasks if _is_unfinished(client.context, task)), None), next(iter(tasks), None)


async def fresh_id(client: ControlClient, prompt: str, setup: Setup) -> str:
    """Derived from the prompt and workspace, so that two equal commands at the same moment make one task."""
    log, token = client.context.log, client.context.settings.token
    # A token that cannot see the others' ids gets its own, and long ones.
    salt, length = ("", 6) if log.stream.shows_all or token is None else (token_id(token), 12)
    stem = "t-" + digest((repr((prompt, *place(setup))) + salt).encode())[:length]
    if await log.until_answered(lambda: log.stream.last(stem)) is None:
        return stem
    taken = set(await client.ids())
    return next(name for n in range(1, len(taken) + 2) if (name := stem if n == 1 else f"{stem}-{n}") not in taken)
