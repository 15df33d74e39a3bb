"""Reads the spans of the tasks that were asked for out of the stream."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import anyio

from deadreckon.bus.ports import Stored
from deadreckon.errors import Damaged
from deadreckon.host.home import process_of
from deadreckon.host.trace_requests import Request
from deadreckon.log.stream_view import Log
from deadreckon.projections.views.spans import Place, Span, SpanFold, span_id, trace_id
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

_TASKS_KEPT = 256


def _decoded(stored: Stored) -> Event | None:
    try:
        return envelope.decode(stored.data)
    except envelope.Unreadable:
        return None


class SpanReader:
    def __init__(self, log: Log, followed: set[str]) -> None:
        self._log = log
        self.followed = followed
        """A task is followed until its exchange ends, whoever goes on with it, so that its trace is whole."""
        self._folds: OrderedDict[str, SpanFold] = OrderedDict()

    @property
    def expects_more(self) -> bool:
        """Whether a pool may be at work on a task that we follow."""
        tasks = (fold.task for fold in self._folds.values() if fold.task.id in self.followed)
        return any(task.setup.pool is not None and task.leases.current is not None for task in tasks)

    async def spans_of(self, stored: Stored, requests: Sequence[Request]) -> list[Span]:
        if not subjects.is_name(stored.task) or not (stored.task in self.followed or self._is_asked(stored, requests)):
            return []
        fold = await self._fold_before(stored)
        spans = fold.accept(stored.seq, stored.data)
        if fold.is_done:
            self.followed.discard(stored.task)
        else:
            self.followed.add(stored.task)
        return spans

    async def unerased(self, spans: list[Span]) -> list[Span]:
        tasks, erased = [*{span.task for span in spans}], set()
        for start in range(0, len(tasks), _TASKS_KEPT):
            lasts = partial(self._log.stream.lasts, tasks[start : start + _TASKS_KEPT])
            for stored in await self._log.until_answered(lasts):
                if (event := _decoded(stored)) is not None and isinstance(event.body, ev.TaskErased):
                    erased.add(stored.task)
        return [span for span in spans if span.task not in erased]

    def _is_asked(self, stored: Stored, requests: Sequence[Request]) -> bool:
        asking = [each for each in requests if each.covers(stored.seq)]
        if any(each.everything for each in asking):
            return True
        match event.body if (event := _decoded(stored)) else None:
            case ev.LeaseAcquired(worker=worker):
                return any(process_of(worker) == process_of(each.worker) for each in asking)
            case ev.TaskSubmitted(lineage=ev.Lineage(parent=parent)):
                return parent in self.followed
            case ev.TaskSubmitted(setup=setup):
                return setup.pool is not None and bool(asking)
        return False

    async def _fold_before(self, stored: Stored) -> SpanFold:
        fold = self._folds.pop(stored.task, None)
        if fold is None or stored.task not in self.followed:  # else it has had every message
            fold = SpanFold(stored.task, await self._place(stored.task, stored))
            with suppress(Damaged):
                async for page in self._log.history(stored.task):
                    for earlier in page:
                        if earlier.seq < stored.seq:
                            fold.accept(earlier.seq, earlier.data)
                    if page[-1].seq >= stored.seq:
                        break
                    await anyio.lowlevel.checkpoint()
        self._folds[stored.task] = fold
        while len(self._folds) > _TASKS_KEPT:
            self._folds.popitem(last=False)
        return fold

    async def _first(self, task: str) -> Event | None:
        page = await self._log.until_answered(lambda: self._log.stream.read(task, 0, 1))
        return _decoded(page[0]) if page else None

    async def _trace(self, first: Event) -> bytes:
        """Its root's, as far up as the log still goes."""
        for _ in range(lineage.depth if (lineage := _lineage(first)) else 0):
            if (lineage := _lineage(first)) is None or (above := await self._first(lineage.parent)) is None:
                break
            first = above
        return trace_id(first)

    async def _place(self, task: str, stored: Stored) -> Place:
        if (first := await self._first(task) or _decoded(stored)) is None:
            return Place(bytes(16))  # it has no event, and so no span
        trace, origin = await self._trace(first), None
        if isinstance(first.body, ev.TaskSubmitted) and first.body.origin is not None:
            forked = await self._first(first.body.origin.task)
            origin = (other := await self._trace(forked), span_id(other, forked.envelope.task)) if forked else None
        lineage = _lineage(first)
        return Place(trace, span_id(trace, lineage.parent, lineage.op) if lineage else None, origin)


def _lineage(first: Event) -> ev.Lineage | None:
    return first.body.lineage if isinstance(first.body, ev.TaskSubmitted) else None
