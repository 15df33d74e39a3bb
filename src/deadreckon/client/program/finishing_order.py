"""Hands out recorded results in the order in which they came, where they were awaited side by side.

A program may act on whichever comes first. Any thread may use this.
"""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import chain, pairwise

from deadreckon.projections.state.task import Task

_PATIENCE_SECONDS = 1.0
_WAITS_IN_VAIN = 3
# For whoever awaits the earlier result to wake first.
_GAP_SECONDS = 0.001
_ROUNDS_TO_WAKE = 8


def _predecessors(state: Task) -> dict[str, str]:
    """For each name, the last to finish before it did and after it began."""
    positions, failures = state.program.positions, state.program.failures
    inner = {n for step in state.program.steps.values() for n in step.covers}
    inner |= {n for failure in chain(*failures.values()) for n in failure.covers}
    spans = [
        (n, step.began or n, name)
        for name, step in state.program.steps.items()
        if step.kind != "state" and (n := positions.get(name, 0)) not in inner
    ]
    spans += [
        (op.changed_n, op.intended_n, name)
        for name, op in state.program.calls.items()
        if op.state == "confirmed" and op.intended_n not in inner and op.undone_by is None and op.resolved_by is None
    ]

    def batch(name: str) -> str:
        """A map gives its results by index, so their order among themselves does not matter."""
        return (name in state.program.calls and state.program.calls[name].batch) or name

    pairs = pairwise(sorted(spans))
    return {name: last for (ended, _, last), (_, began, name) in pairs if began < ended and batch(last) != batch(name)}


class FinishingOrder:
    def __init__(self, state: Task) -> None:
        self._after = {} if state.program.on_demand else _predecessors(state)
        self._given: dict[str, Future[None]] = {name: Future() for name in self._after.values()}
        self._lock, self._count, self._in_vain = threading.Lock(), 0, 0

    def _waits(self, name: str) -> Iterator[Future[None]]:
        """For as long as other results come. A program may rightly skip the one that is waited for."""
        if (earlier := self._given.get(self._after.pop(name, ""))) is None:
            return
        while self._in_vain < _WAITS_IN_VAIN:
            count = self._count
            yield earlier
            if earlier.done():
                return
            if count == self._count:
                self._in_vain += 1
                return

    def _give(self, name: str) -> None:
        with self._lock:
            self._count += 1
            if (given := self._given.get(name)) is not None and not given.done():
                given.set_result(None)

    async def turn_of(self, name: str) -> None:
        for earlier in self._waits(name):
            await asyncio.wait([asyncio.wrap_future(earlier)], timeout=_PATIENCE_SECONDS)
            await asyncio.sleep(_GAP_SECONDS)
        self._give(name)

    @property
    def count(self) -> int:
        return self._count

    async def let_earlier_be_heard(self, count: int) -> None:
        """If results were given since `count`. A busy loop would else show two waits as having ended together."""
        for _ in range(_ROUNDS_TO_WAKE if self._count != count else 0):
            await asyncio.sleep(0)

    def block_until_turn_of(self, name: str) -> None:
        for earlier in self._waits(name):
            concurrent.futures.wait([earlier], _PATIENCE_SECONDS)
            time.sleep(_GAP_SECONDS)
        self._give(name)
