"""Starts a task for our agent, or finds the one that is meant and has it go on."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from deadreckon.bus.logins import token_id
from deadreckon.client import setups, workers
from deadreckon.client.control import ControlClient
from deadreckon.config.task_setup import RECORDED, changed, stated
from deadreckon.errors import NotFound, Refused, UsageError
from deadreckon.host import folder_claim, markers, sandbox
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas.addresses import recordable
from deadreckon.schemas.commands import Resume, Submit
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import FilesChoice, Setup
from deadreckon.schemas.wording import counted
from deadreckon.services.agent import providers
from deadreckon.storage import locations


def _files_are_lost(context: Context, task: Task) -> bool:
    """Whether the task's folder on this host is missing, emptied or half restored."""
    if task.files.snapshot is None or task.files.path is None or task.leases.withdrawal is not None:
        return False
    folder = Path(task.files.path)
    marker = markers.read(context.home, folder)
    if marker is not None and marker.task != task.id:
        return False
    store = None if locations.is_s3(context.store_location) else Path(context.store_location)
    vacant = markers.is_vacant(folder, markers.private_paths(folder, context.home.path, store))
    had_something = task.files.snapshot.entries > 0 or task.files.snapshot.git_only or not folder.exists()
    return (vacant and had_something) or (marker is not None and marker.restoring)


def _is_unfinished(context: Context, task: Task) -> bool:
    standing = status.standing(task, context.machine.now()).status
    if standing == "failed" or standing not in status.FINISHED:
        return True
    # A run that died before it printed its result, or whose files are gone, has not delivered.
    return standing != "stopped" and (not task.leases.released or _files_are_lost(context, task))


async def _by_id(client: ControlClient, task_id: str, prompt: str, *, new: bool) -> Task | None:
    try:
        task = await client.task(task_id)
    except NotFound:
        return None
    if new:
        raise UsageError(f"there is a task {task_id} already. Choose another id, or drop --new to attach to it.")
    if task.prompt_hash not in ("", digest(prompt.encode())):
        if task.life.pruned is not None:
            raise UsageError(f"{task_id} was started with another prompt, and has been pruned. Choose another id.")
        raise UsageError(
            f"{task_id} was started with another prompt: {task.prompt.text[:100]!r}. "
            f"Choose another id, or add to it with: deadreckon send {task_id} TEXT"
        )
    return task


def _place(setup: Setup) -> tuple[str | None, str | None]:
    """Where a task works. A login in its source does not count, and is not recorded."""
    return setup.workspace, setup.source and recordable(setup.source)


async def by_prompt(client: ControlClient, prompt: str, setup: Setup) -> tuple[Task | None, Task | None]:
    """The newest unfinished task with this prompt and workspace, and the newest of all that have them."""
    tasks = [
        await client.task(task_id)
        async for task_id, first in client.submissions(digest(prompt.encode()))
        if _place(first.setup) == _place(setup)
    ]
    tasks.sort(key=lambda task: task.created_at, reverse=True)
    return next((task for task in tasks if _is_unfinished(client.context, task)), None), next(iter(tasks), None)


async def _fresh_id(client: ControlClient, prompt: str, setup: Setup) -> str:
    """Derived from the prompt and workspace, so that two equal commands at the same moment make one task."""
    log, token = client.context.log, client.context.settings.token
    # A token that cannot see the others' ids gets its own, and long ones.
    salt, length = ("", 6) if log.stream.shows_all or token is None else (token_id(token), 12)
    stem = "t-" + digest((repr((prompt, *_place(setup))) + salt).encode())[:length]
    if await log.until_answered(lambda: log.stream.last(stem)) is None:
        return stem
    taken = set(await client.ids())
    return next(name for n in range(1, len(taken) + 2) if (name := stem if n == 1 else f"{stem}-{n}") not in taken)


async def start(
    client: ControlClient,
    prompt: str,
    chosen: dict[str, Any],
    task_id: str | None = None,
    *,
    new: bool = False,
    files: FilesChoice | None = None,
) -> str:
    """The id of the task, new or not. `chosen` has the parts of the setup that the caller stated."""
    if not prompt.strip() or prompt.encode(errors="replace").decode() != prompt:
        raise UsageError("the prompt must be text in UTF-8, and not empty")
    settings = client.context.settings
    prompt = client.context.log.mask.value(prompt)  # as it is recorded, so that it finds its task again
    setup, _ = changed(Setup(model=""), stated(settings) | chosen, settings)
    while True:
        # Chosen before we look: if an equal run gets in between, we collide with it and then attach.
        free_id = await _fresh_id(client, prompt, setup) if task_id is None else task_id
        if task_id is not None:
            task, earlier = await _by_id(client, task_id, prompt, new=new), None
        else:
            task, earlier = (None, None) if new else await by_prompt(client, prompt, setup)
        if task is not None:
            await attach(client, task, restated(client, task, chosen), files)
            return task.id
        await _check_new(client, free_id, setup)
        try:
            await client.command(Submit, free_id, prompt=prompt, setup=setup)
        except Refused:
            continue  # another run made it just now
        again = f"; {earlier.id}, with the same prompt, was already finished" if earlier else ""
        client.notify(f"{free_id}: started{again}")
        if not setup.has_workspace:
            client.notify("It has no file or shell tools, since neither --workspace nor --from is given.")
        elif setup.pool is None:
            client.notify(sandbox.notice(setup.sandbox))
        return free_id


async def _check_new(client: ControlClient, task_id: str, setup: Setup) -> None:
    context, check = client.context, partial(setups.check_new, setup, client.notify)
    if setup.pool is None:
        workers.check_can_host(context.settings)
    check() if setup.pool is not None else await setups.loading(context, check)
    if setup.workspace is not None and setup.pool is None:
        folder_claim.claim(context.home, Path(setup.workspace), task_id).close()


def restated(
    client: ControlClient, task: Task, chosen: dict[str, Any], names: Collection[str] = RECORDED
) -> dict[str, Any]:
    """What the same command, given again, changes."""
    if task.life.erasure is not None:
        return {}
    settings = client.context.settings
    taken, given = stated(settings, names, task.setup), stated(settings, names)
    if left := ", ".join(name for name in given if name not in taken and given[name] != getattr(task.setup, name)):
        client.notify(f"{task.id} keeps its {left}, since it could have written {settings.config}. Flags change them.")
    changes = taken | chosen
    if source := changes.get("source"):
        if recordable(source) != _place(task.setup)[1]:
            raise UsageError(f"{task.id} was not started with --from {recordable(source)}. Choose another id.")
        if task.files.snapshot is not None:  # else it has yet to clone, and needs the login in it
            del changes["source"]
    return changes


async def resume(
    client: ControlClient, task_id: str, changes: dict[str, Any], files: FilesChoice | None = None
) -> None:
    """The caller then hosts the workers."""
    await attach(client, await client.task(task_id), changes, files, is_asked_for=True)


async def attach(
    client: ControlClient, task: Task, changes: dict[str, Any], files: FilesChoice | None, *, is_asked_for: bool = False
) -> None:
    """Tells control only if that changes anything."""
    context = client.context
    if task.life.pruned is not None and not is_asked_for:
        client.notify(f"{task.id}: attached; it was already finished, and its answer and files have been pruned")
        return
    if task.life.erasure is not None:
        raise Refused(f"{task.id} was {task.life.removal}. Choose another id.")
    setup, changes = changed(task.setup, changes, context.settings)
    standing = status.standing(task, context.machine.now()).status
    finished = standing in status.FINISHED and standing != "failed"
    if setup.pool is None:
        workers.check_can_host(context.settings)
        if setup.sandbox is not None and setup.has_workspace:
            sandbox.find()
        if not finished and task.life.answer is None and not setup.own_loop:
            providers.check(setup)
    if not task.readable:
        return
    if finished:
        lost = setup.pool is None and (_files_are_lost(context, task) or "workspace" in changes)
        restoring = ", and its files are being restored" if lost else ""
        client.notify(f"{task.id}: attached; it was already finished{restoring}")
        wanted = lost or bool(task.ledger.open) or (task.leases.current is None and not task.leases.released)
    elif setup.program and setup.pool and not (is_asked_for or standing == "failed" or files):
        client.notify(f"{task.id}: attached; the pool {setup.pool} has it")
        wanted = False
    elif task.leases.current is not None and standing != "failed":
        client.notify(f"{task.id}: attached; a worker has it")
        wanted = files is not None or standing == "needs_decision" or task.life.stage == "paused"
    else:
        client.notify(f"{task.id}: resumed" + ("" if setup.program else f" after {counted(task.memory.turns, 'turn')}"))
        wanted = True
    if wanted or changes:
        await client.command(Resume, task.id, changes=changes, files=files)
