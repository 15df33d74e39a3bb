"""Makes the last checks that are due. They take no lease and touch no file, so a finished task stays as it is."""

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


def ours(task: Task, offer_for: OfferFor) -> list[tuple[Operation, float]]:
    """The checks that it owes and that these tools can make."""
    return [(op, at) for op, at in last_checks.owed(task) if op.write is not None or offer_for(op) is not None]


async def make_due(
    context: Context, task: TaskLog, offer_for: OfferFor, stragglers: TaskGroup, commands: type[Commands] = Commands
) -> float | None:
    """When the next is due."""
    state, now = task.state, context.machine.now

    def offered(op: Operation) -> Offer:
        if (offer := offer_for(op)) is None:
            raise InvalidArguments(f"there is no tool named {op.tool!r}")
        return offer

    async def excerpt(value: object) -> Payload:
        return context.excerpt(value)

    def is_due(op: Operation) -> bool:
        at = last_checks.due_at(op) if state.ledger.unchecked.get(op.id) is op and state.readable else None
        return at is not None and at <= now()

    def record(op: Operation, finished: Callable[[], ev.LookupFinished], _: Task) -> ev.LookupFinished | None:
        body = finished()
        is_news = body.error is not None or body.found > (op.state == "confirmed")
        is_last = (
            not is_news
            and state.leases.current is None
            and advance.is_dormant(state, now(), state.program.unloaded, op)
        )
        return replace(body, dormant=is_last) if is_due(op) else None

    folder = Path(state.files.path) if state.files.path else None
    unpack = partial(context.unpack, state.id)
    lookups = Lookups(context, state, stragglers, offered, unpack, excerpt, folder, commands.find_receipts)
    for op, _ in ours(state, offer_for):
        if is_due(op) and last_checks.has_room(state):
            await task.append(ACTOR, partial(record, op, await lookups.look_up(op)))
    return min((at for _, at in ours(state, offer_for)), default=None)
