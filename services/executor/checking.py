"""Makes the last checks that are due. They need no lease and touch no file, so a finished task stays as it is."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from anyio.abc import TaskGroup
from msgspec.structs import replace

from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import advance, last_checks
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload
from deadreckon.services.executor.builtin.commands import Commands
from deadreckon.services.executor.lease import ACTOR
from deadreckon.services.executor.lookups import Lookups
from deadreckon.services.executor.program import Offer
from deadreckon.tools.definition import InvalidArguments

OfferFor = Callable[[Operation], Offer | None]

# A long map owes thousands, which are not gone through at every step.
_RELIST_SECONDS = 0.5


def ours(task: Task, offer_for: OfferFor) -> list[tuple[Operation, float]]:
    """The checks that it owes and that these tools can make."""
    return [(op, at) for op, at in last_checks.owed(task) if op.write is not None or offer_for(op) is not None]


def _is_due(task: Task, op: Operation, now: float) -> bool:
    at = last_checks.due_at(op) if task.ledger.unchecked.get(op.id) is op and task.readable else None
    return at is not None and at <= now


async def _check(task: TaskLog, op: Operation, lookups: Lookups) -> None:
    state, now = task.state, lookups.context.machine.now

    def ordered(_: Task) -> ev.StepOrdered | None:
        """On record first, so that a lookup that kills its process is not asked for ever."""
        return ev.StepOrdered(op.id, "lookup", "the last check, after the lag") if _is_due(state, op, now()) else None

    def recorded(_: Task) -> ev.LookupFinished | None:
        body = finished()
        is_quiet = body.error is None and body.found <= (op.state == "confirmed") and state.leases.current is None
        is_last = is_quiet and advance.is_dormant(state, now(), state.program.unloaded, op)
        return replace(body, dormant=is_last) if state.readable and state.ledger.operations.get(op.id) is op else None

    if await task.append(ACTOR, ordered):
        finished = await lookups.look_up(op)
        await task.append(ACTOR, recorded)


async def make_due(
    context: Context, task: TaskLog, offer_for: OfferFor, stragglers: TaskGroup, commands: type[Commands] = Commands
) -> float | None:
    """With no lease. When the next is due."""
    state = task.state

    def offered(op: Operation) -> Offer:
        if (offer := offer_for(op)) is None:
            raise InvalidArguments(f"there is no tool named {op.tool!r}")
        return offer

    async def excerpt(value: object) -> Payload:
        return context.excerpt(value)

    unpack = partial(context.unpack, state.id)
    folder = Path(state.files.path) if state.files.path else None
    lookups = Lookups(context, state, stragglers, offered, unpack, excerpt, folder, commands.find_receipts)
    for op, _ in ours(state, offer_for):
        if last_checks.has_room(state):
            await _check(task, op, lookups)
    return min((at for _, at in ours(state, offer_for)), default=None)


class BetweenCalls:
    """The lease holder makes those that fall due while its task is at work, so that the model hears of them."""

    def __init__(self, task: TaskLog) -> None:
        self._task = task
        self._listed: list[tuple[Operation, float]] = []
        self._listed_n, self._listed_at = 0, -math.inf

    def next_at(self) -> float | None:
        state = self._task.state
        if state.ledger.unchecked and state.chain.n != self._listed_n:
            return self._listed_at + _RELIST_SECONDS
        return self._listed[-1][1] if self._listed else None

    async def make_one(self, lookups: Lookups, offer_for: OfferFor) -> bool:
        state, now = self._task.state, lookups.context.machine.now()
        if state.chain.n != self._listed_n and not self._listed_at <= now < self._listed_at + _RELIST_SECONDS:
            self._listed = sorted(ours(state, offer_for), key=lambda pair: -pair[1])
            self._listed_n, self._listed_at = state.chain.n, now
        if not self._listed or self._listed[-1][1] > now:
            return False
        await _check(self._task, self._listed.pop()[0], lookups)
        return True
