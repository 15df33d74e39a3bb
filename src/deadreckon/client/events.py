"""A task's events, as a Python program reads them."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from deadreckon.client.workers import HANDOVER_SECONDS, POLL_SECONDS, is_at_rest
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import status
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context


class Event(Struct, frozen=True):
    task: str
    n: int
    type: str
    time: datetime
    actor: str
    body: Any


class Cursor:
    """Reads a task's events in order, with no gaps."""

    def __init__(self, context: Context, live: TaskLog) -> None:
        self._context, self._live, self._replayed = context, live, Task(live.state.id)

    async def more(self, after: int) -> list[Event]:
        """Empty once the task has ended or needs a person, or has had no worker for the setting `wait`."""
        context, replayed, live = self._context, self._replayed, self._live
        while True:
            events = []
            async for page in context.log.history(replayed.id, replayed.chain.seq):
                accepted = (chain.accept(replayed, stored.seq, stored.data) for stored in page)
                heads = [event.envelope for event in accepted if event is not None and event.envelope.n > after]
                events += [Event(e.task, e.n, e.type, e.time, e.actor, msgspec.json.decode(e.body)) for e in heads]
                if events:
                    return events
            while live.state.chain.seq <= replayed.chain.seq:
                now = context.machine.now()
                unserved = replayed.leases.current is None and status.is_busy(replayed, now)
                patience = max(HANDOVER_SECONDS, context.settings.wait)
                if is_at_rest(replayed, now) or (unserved and now - replayed.updated_at > patience):
                    return []
                await live.changed(replayed.chain.seq, POLL_SECONDS)
