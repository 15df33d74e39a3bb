"""What the flags of `run` and `start` come to, once they are parsed."""

import secrets
import shlex
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from deadreckon.client import schedules, setups, starts
from deadreckon.client.control import ControlClient, Notify, connected
from deadreckon.concurrency import loops
from deadreckon.config import task_setup
from deadreckon.config.flags import from_flags, with_implied
from deadreckon.config.settings import Settings, anchored_tools, current_directory
from deadreckon.errors import UsageError
from deadreckon.projections.views.schedules import trouble
from deadreckon.schemas.schedules import ScheduleSummary
from deadreckon.schemas.values import FilesChoice
from deadreckon.services.executor.loading import load_tools

_NOT_FOR_SCHEDULES = {
    "task_id": "--id: each run gets an id of its own",
    "detach": "--detach: each run goes to a pool's workers",
    "new": "--new: each run is a new task",
    "wait": "--wait: nobody waits for a run",
    "files": "--files: that is an answer about one task",
}


def parsed(
    workspace: str | None = None, source: str | None = None, pool: str | None = None, **flags: Any
) -> tuple[Settings, dict[str, Any]]:
    """The settings, and the parts of a setup that the flags alone state."""
    chosen = {name: value for name in ("snapshots", "strict") if (value := flags.pop(name, None))}
    loaded, flags = from_flags(flags), with_implied(flags)
    chosen |= task_setup.stated(loaded, [name for name in task_setup.RECORDED if flags.get(name) not in (None, ())])
    return loaded, chosen | setups.placement(loaded, workspace, source, pool, names_tools=bool(flags.get("tools")))


def program_start(
    task_id: str | None, program: str, arguments: dict[str, Any], files: FilesChoice | None, **flags: Any
) -> tuple[Settings, str, Callable[[ControlClient], Awaitable[str]]]:
    """The settings, the task's id, and what starts it. With a pool, a tools file only checks the arguments here."""
    for_checking = flags.pop("tools") if flags["pool"] else ()
    settings, chosen = parsed(**flags)
    if for_checking:
        starts.check_locally(program, arguments, anchored_tools(for_checking), str(current_directory()))
    task_id = task_id or f"t-{secrets.token_hex(4)}"
    terms: dict[str, Any] = {"chosen": chosen, "task_id": task_id, "is_checked": bool(for_checking), "files": files}
    return settings, task_id, partial(starts.start, name=program, arguments=arguments, **terms)


def add_schedule(name: str, cron: str, zone: str | None, notify: Notify, **flags: Any) -> ScheduleSummary:
    """A tools file is only checked here, since a pool's workers bring their own."""
    for flag, why in _NOT_FOR_SCHEDULES.items():
        if (value := flags.pop(flag, None)) is not None and value is not False:
            raise UsageError(f"a schedule takes no {why}. Drop it.")
    prompt, program, arguments, tools = (flags.pop(each, None) for each in ("prompt", "program", "args", "tools"))
    loaded, chosen = parsed(**flags | {"pool": "default" if flags["pool"] is None else flags["pool"]})
    files = anchored_tools(tools), str(current_directory())
    if program is None:
        load_tools(*files)
        add = partial(schedules.add_run, prompt=prompt)
    else:
        if tools:
            starts.check_locally(program, arguments, *files)
        add = partial(schedules.add_start, program=program, arguments=arguments, is_checked=bool(tools))

    async def connect_and_add() -> ScheduleSummary:
        async with connected(loaded, notify=notify) as client:
            return await add(client, name, cron, zone, chosen=chosen)

    added, given = loops.run(connect_and_add), "".join(f" --tools {shlex.quote(each)}" for each in tools)
    if tools:
        notify(f"Its runs get the tools of the pool's workers, so those need{given}. Here that was only checked.")
    if added.problem is not None:
        notify(trouble(added, given))
    return added
