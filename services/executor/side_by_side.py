"""Attempts that run together. As one ends, or a program makes another call, the next that may join them begins."""

from collections.abc import Awaitable, Callable, Sequence

import anyio
from anyio.abc import TaskGroup

from deadreckon.concurrency.groups import task_group
from deadreckon.concurrency.waiting import Latch
from deadreckon.projections.decide import gate
from deadreckon.projections.state.operation import Operation
from deadreckon.services.executor.lease import Lease
from deadreckon.services.executor.operations import Operations

# A backoff may run out with no event to say so.
_POLL_SECONDS = 0.5


class SideBySide:
    def __init__(
        self, lease: Lease, operations: Operations, prepare: Callable[[], Awaitable[None]], draining: anyio.Event
    ) -> None:
        self._lease, self._operations, self._prepare, self._draining = lease, operations, prepare, draining
        self._begun: set[str] = set()
        self._refused_at: dict[str, int] = {}
        """The log's position at which a claim came to nothing, so that it is not tried again before the next event."""
        self._errors: list[Exception] = []
        self._news = Latch()

    def _wake(self, *_: object) -> None:
        self._news.open()

    async def run(self, first: Sequence[Operation]) -> None:
        async with task_group() as group:
            if len(self._lease.state.ledger.active) == 1 and first[0].state == "intended":
                await self._begin_alone(group, first[0])
            else:
                await self._keep_going(group, first)
        if self._errors:
            raise self._errors[0]

    def _on_nudge(self, callback: Callable[[], None] | None) -> None:
        if self._lease.program is not None:
            self._lease.program.on_nudge = callback

    async def _begin_alone(self, group: TaskGroup, op: Operation) -> None:
        """Most calls stay alone, so nobody looks for company until the program makes another."""

        def look_for_company() -> None:
            self._on_nudge(self._wake)
            self._wake()
            group.start_soon(self._keep_going, group, ())

        self._begun.add(op.id)
        self._on_nudge(look_for_company)
        try:
            await self._attempt(op)
        finally:
            self._on_nudge(self._wake)

    async def _keep_going(self, group: TaskGroup, ops: Sequence[Operation]) -> None:
        self._on_nudge(self._wake)
        while True:
            for op in ops:
                self._begun.add(op.id)
                group.start_soon(self._attempt, op)
            await self._news.wait(_POLL_SECONDS)
            self._news = Latch()
            if not self._begun:
                return
            ops = await self._joining()

    def _due(self) -> list[Operation]:
        state = self._lease.state
        due = (op for op in self._lease.advance().perform if gate.company(state, op) is not None)
        return [op for op in due if op.id not in self._begun and self._refused_at.get(op.id) != state.chain.seq]

    async def _joining(self) -> list[Operation]:
        if self._errors or self._draining.is_set() or not self._due():
            return []
        try:
            await self._prepare()
        except Exception as error:
            self._errors.append(error)
            return []
        return self._due()

    async def _attempt(self, op: Operation) -> None:
        try:
            await self._operations.attempt(op, self._wake)
        except Exception as error:  # its neighbours are claimed, and must be seen to their end
            self._errors.append(error)
        self._begun.remove(op.id)
        if op.state in ("intended", "unknown"):
            self._refused_at[op.id] = self._lease.state.chain.seq
        self._wake()
