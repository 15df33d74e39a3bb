"""Attempts that run together. As one ends, or a program makes another call, the next that may join them begins."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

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
        program, ops = self._lease.program, first
        if program is not None:
            program.on_nudge = self._wake
        try:
            async with task_group() as group:
                while True:
                    for op in ops:
                        self._begun.add(op.id)
                        group.start_soon(self._attempt, op)
                    await self._news.wait(_POLL_SECONDS)
                    self._news = Latch()
                    if not self._begun:
                        break
                    ops = await self._joining()
        finally:
            if program is not None:
                program.on_nudge = None
        if self._errors:
            raise self._errors[0]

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
