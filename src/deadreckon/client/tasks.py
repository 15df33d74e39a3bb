"""Reads tasks: the list, the inbox, and one task's summary, events and results."""

import math
import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, get_args

from deadreckon.client import schedules
from deadreckon.client.control import ControlClient
from deadreckon.errors import NotFound, UsageError
from deadreckon.projections.decide import status
from deadreckon.projections.state import chain, family
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.inbox import Item
from deadreckon.projections.views.listing import TaskBrief, has_words
from deadreckon.projections.views.summary import Summary
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload, Status
from deadreckon.storage.jsonable import jsonable

if TYPE_CHECKING:
    from deadreckon.services.agent.replay import Replay

_CLOSING_SECONDS = 2.0
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


async def _entries(client: ControlClient) -> list[TaskBrief]:
    """By id, so that ties come in one order whether or not there is a catalog."""
    return sorted(await client.entries(), key=attrgetter("id"))


def seconds_in(age: str) -> float:
    if (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+)", age.strip().lower())) and match[2] in _UNITS:
        return float(match[1]) * _UNITS[match[2]]
    raise UsageError(f"{age!r} is no length of time. Give a number and one of {', '.join(_UNITS)}, as in 12h.")


async def listing(
    client: ControlClient, statuses: Sequence[str] = (), since: str | None = None, search: str = ""
) -> list[TaskBrief]:
    """Newest first. `since` is how long ago a task may have had its last event."""
    if wrong := [each for each in statuses if each not in get_args(Status)]:
        raise UsageError(f"{wrong[0]!r} is no status. Choose from: {', '.join(get_args(Status))}.")
    oldest = -math.inf if since is None else client.context.machine.now() - seconds_in(since)
    recent = (task for task in await _entries(client) if task.updated >= oldest and not task.pruned)
    found = (t for t in recent if (not statuses or t.status in statuses) and has_words(search, t.id, t.prompt))
    return sorted(found, key=attrgetter("updated"), reverse=True)


async def inbox(client: ControlClient) -> list[Item]:
    """What needs a person, oldest first."""
    tasks, now = await _entries(client), client.context.machine.now()
    items = [item for task in tasks for item in task.items(now)] + await schedules.inbox(client)
    return sorted(items, key=attrgetter("age_seconds"), reverse=True)


async def show(client: ControlClient, task_id: str) -> Summary:
    return await client.summary(await client.task(task_id))


async def replay(client: ControlClient, task_id: str, at: int | None) -> "Replay":
    from deadreckon.services.agent.replay import replay

    return await replay(client.context, task_id, at)


async def events(
    client: ControlClient, task_id: str, on_event: Callable[[Task, Event | None], None], *, follow: bool
) -> None:
    """`on_event` gets the task as of each event, with None for a stray. `follow` goes on until the task ends."""
    log, replayed = client.context.log, Task(task_id)
    await client.task(task_id)
    async with log.following(task_id), log.open(task_id) as live:
        while True:
            async for page in log.history(task_id, replayed.chain.seq):
                for stored in page:
                    on_event(replayed, chain.accept(replayed, stored.seq, stored.data))
            ended = status.standing(replayed, client.context.machine.now()).status in status.FINISHED
            if not follow or (ended and replayed.leases.current is None):
                return
            await live.changed(replayed.chain.seq, _CLOSING_SECONDS if ended else None)
            if ended and live.state.chain.seq == replayed.chain.seq and not replayed.ledger.in_flight:
                return


async def _result(client: ControlClient, task_id: str, op_id: str) -> Payload:
    task = await client.task(task_id)
    op = task.ledger.operations.get(op_id)
    if op is not None and (child := family.started_by(task_id, op)) is not None:
        known = task.family.children.get(child)
        if known is None or known.news is None or known.news.answer is None:
            how = f"is {known.status}" if known else f"belongs to {op.owner}"
            raise NotFound(
                f"{op_id} started {child}, which {how}: {task_id} has no answer of it. See: deadreckon show {child}"
            )
        return known.news.answer
    if op is None or (payload := op.receipt or op.printed) is None:
        raise NotFound(f"{task_id} has no result for {op_id}. See its operations with: deadreckon show {task_id}")
    return payload.without_reply


async def result(client: ControlClient, task_id: str, op_id: str) -> Any:
    """An operation's whole result, as JSON."""
    return jsonable(await client.context.unpack(task_id, await _result(client, task_id, op_id), "read"))


async def result_bytes(client: ControlClient, task_id: str, op_id: str) -> bytes:
    return await client.context.unpack_bytes(task_id, await _result(client, task_id, op_id), "read")
