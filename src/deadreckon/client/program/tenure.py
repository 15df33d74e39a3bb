"""A run's hold on its task: it appends and waits only while it has the lease, and nothing has ended the task."""

from collections.abc import Callable
from typing import NoReturn

import anyio
from msgspec.structs import replace

from deadreckon import errors
from deadreckon.client.program import outcomes
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.path import PathProgress
from deadreckon.log.task_log import Decide
from deadreckon.projections.decide import calls
from deadreckon.projections.decide.wants import Answer, Call, Request
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import shorten
from deadreckon.services.executor.lease import Fenced, Lease
from deadreckon.services.executor.session import Session

_POLL_SECONDS = 0.5


class Tenure:
    def __init__(self, lease: Lease, session: Session, entry: RunOptions) -> None:
        self._lease, self._session, self._entry = lease, session, entry
        self._context, self.state = lease.context, lease.state
        self.serving = True
        self.blocked: list[Operation] = []
        """The calls for which this run has raised, since they wait."""
        self.path = PathProgress(self.state, self._context.machine.monotonic)

    async def serve(self) -> None:
        await self._session.run()
        self.serving = False

    @property
    def has_task(self) -> bool:
        return self.serving and (self._lease.held or self._lease.lapsed)

    def hindrance(self) -> errors.DeadreckonError | None:
        if (hindered := calls.hindrance(self.state)) is not None:
            return outcomes.error_for(hindered)
        return None if self.has_task else self.lost()

    def check(self) -> None:
        if (error := self.hindrance()) is not None:
            raise error

    def lost(self) -> errors.LeaseLost:
        return errors.LeaseLost(
            f"this run no longer has {self.state.id}: its lease or its folder is gone. Run it again."
        )

    async def append(self, decide: Decide) -> Event | None:
        def checked(state: Task) -> ev.Body | None:
            self.check()
            return decide(state)

        try:
            return await self._lease.decide(checked)
        except Fenced:
            raise self.lost() from None

    async def ask(self, request: Request) -> Answer | None:
        """Append what `advance` wants on record for this request, and give its answer."""
        while (ready := self._lease.advance(request)).append is not None:
            event = await self.append(lambda _: self._lease.advance(request).append)  # noqa: B023
            is_recorded = event is not None and isinstance(event.body, ev.CallIntended)
            if is_recorded and isinstance(request, Call) and request.name not in self.state.program.calls:
                request = replace(request, key=self._context.new_key())  # a stop has cancelled the one with that key
        if ready.answer is not None and ready.answer.kind in ("invalid", "task stopped", "task failed"):
            raise outcomes.error_for(ready.answer)
        return ready.answer

    async def until(self, done: Callable[[], bool], matters: Callable[[Task], bool] | None = None) -> None:
        stalled_since: float | None = None
        while True:
            seen, now = self.state.chain.seq, anyio.current_time()
            if done():
                return
            stalled_since = (stalled_since or now) if self.state.leases.stall else None
            if self.state.leases.stall and stalled_since and now - stalled_since > self._context.settings.wait:
                raise errors.Unavailable(f"{self.state.id}: {self.state.leases.stall.reason}")
            await self._lease.task.changed(seen, _POLL_SECONDS, matters)

    async def leave_path(self, reason: str) -> NoReturn:
        await self.append(lambda state: None if state.program.left else ev.PathLeft(shorten(reason)))
        raise outcomes.path_left(self.state, reason)

    async def record_failures(self, next_name: str) -> None:
        """The program goes on to something new, so whatever it caught is now part of its path."""
        for each in self.path.take_failures(next_name):
            if each.cancelled_after is not None and (self.blocked or self._entry.on_demand):
                continue  # the cause is a call that waited for a person, or the program only passes calls on
            error = self._context.inline(each.error) if each.error else None
            terms = each.reason, error, each.cancelled_after, self.path.covered_by(each.step)
            await self.append(lambda _: ev.StepFailed(each.step.name, *terms))  # noqa: B023
