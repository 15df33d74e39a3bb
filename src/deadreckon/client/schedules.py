"""Adds, lists and removes schedules."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from deadreckon.client import setups, starts
from deadreckon.client.control import ControlClient
from deadreckon.config import task_setup, zones
from deadreckon.errors import Forbidden, Unauthenticated, Unavailable, UsageError
from deadreckon.projections.decide import cron as cron_lines
from deadreckon.projections.views import schedules as views
from deadreckon.projections.views.inbox import Item
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.commands import AddSchedule, ListSchedules, RemoveSchedule
from deadreckon.schemas.schedules import ScheduleSummary
from deadreckon.schemas.values import Setup
from deadreckon.schemas.wording import call_line

_INBOX_SECONDS = 10.0


def _checked_name(name: str) -> str:
    if not subjects.is_name(name):
        raise UsageError(f"{name!r} cannot name a schedule. Use 1 to 64 of A-Z, a-z, 0-9, _ and -.")
    return name


async def add_run(
    client: ControlClient, name: str, cron: str, zone: str | None, prompt: str, chosen: dict[str, Any]
) -> ScheduleSummary:
    """For our agent. `chosen` has the parts of the setup that the caller stated, a pool among them."""
    settings = client.context.settings
    if not prompt.strip():
        raise UsageError("the prompt is empty. Say what each run is to do.")
    setup, _ = task_setup.changed(Setup(model=""), task_setup.stated(settings) | chosen, settings)
    setups.check_new(setup, client.notify)
    return await _add(client, name, cron, zone, prompt=prompt, setup=setup)


async def add_start(
    client: ControlClient,
    name: str,
    cron: str,
    zone: str | None,
    program: str,
    arguments: dict[str, Any],
    chosen: dict[str, Any],
    *,
    is_checked: bool,
) -> ScheduleSummary:
    """For a registered program."""
    setup = starts.setup_for(client.context, name, program, arguments, chosen)
    terms = {"prompt": call_line(program, arguments), "setup": setup, "args": arguments, "checked": is_checked}
    return await _add(client, name, cron, zone, **terms)


def _check_paths(setup: Setup) -> None:
    """A pool's worker makes no workspace, so each run would fail."""
    script = setup.model.removeprefix("script:") if setup.model.startswith("script:") else None
    for path in (setup.workspace, setup.source, script):
        if path is not None and os.path.isabs(path) and not os.path.exists(path):
            raise UsageError(f"{path} does not exist, and each run needs it. Make it first, or name another.")


async def _add(client: ControlClient, name: str, cron: str, zone: str | None, **terms: Any) -> ScheduleSummary:
    machine, zone = client.context.machine, zones.local_name() if zone is None else zone
    if not client.context.settings.nats_url:  # else the workers may be on other hosts
        _check_paths(terms["setup"])
    if len(cron) > limits.CRON_CHARS:
        raise UsageError(f"a cron line may have {limits.CRON_CHARS} characters. Use ranges and steps, as in 0-30/5.")
    cron = cron_lines.checked(cron, await machine.in_thread(partial(zones.checked, zone)), machine.now())
    reply = await client.send(AddSchedule, name=_checked_name(name), cron=cron, zone=zone, **terms)
    if not reply.schedules:
        raise UsageError(f"the schedule {name} was removed just now. Add it again.")
    added = reply.schedules[0]
    client.notify(f"{name}: {'saved' if reply.changed else 'it is there already, just so'}")
    return added


async def listing(client: ControlClient) -> list[ScheduleSummary]:
    """By name."""
    reply = await client.send(ListSchedules)
    if reply.warning is not None:
        client.notify(f"Warning: {reply.warning}")
    return list(reply.schedules)


async def remove(client: ControlClient, name: str) -> None:
    """Its runs stay, and one that is under way goes on."""
    await client.send(RemoveSchedule, name=_checked_name(name))


async def inbox(client: ControlClient) -> list[Item]:
    """The schedules that are losing runs. Control is asked only if there may be any."""
    log = client.context.log
    if log.stream.shows_all and await log.until_answered(partial(log.stream.last, subjects.SCHEDULES)) is None:
        return []
    try:
        with anyio.move_on_after(_INBOX_SECONDS), suppress(Unavailable):
            reply = await client.send(ListSchedules)
            return [*views.items(reply.schedules, reply.warning, log.machine.now())]
    except (Forbidden, Unauthenticated):  # a service's own login may not ask
        return []
    return [*views.items((), "control does not answer, so none fires. Start it: deadreckon serve control", 0.0)]
