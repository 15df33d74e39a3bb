"""A line for each of a task's events, with a mark on those that must stand out."""

from collections import OrderedDict
from contextlib import suppress
from typing import Literal

import anyio
from msgspec import Struct, json
from msgspec.structs import replace

from deadreckon.bus.ports import Stored
from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError, NotFound
from deadreckon.log.stream_view import Log
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import path_fates, timeline
from deadreckon.schemas import envelope, limits
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import shorten
from deadreckon.storage.jsonable import as_text

Mark = Literal["crash", "failure", "recovery", "unknown", "question", "decision", "rewind", "fork"]

_TASKS_KEPT = 8
_ANSWER_SECONDS = 3.0
_RETRY_SECONDS = 15.0
_MARKS: dict[Mark, tuple[str, ...]] = {
    "crash": ("lease_expired",),
    "failure": ("task_failed", "task_stalled", "checkpoint_failed"),
    "unknown": ("operation_unknown", "doubt_carried", "hold_met"),
    "question": ("approval_requested", "workspace_questioned", "task_held"),
    "decision": (
        *("operation_resolved", "approval_granted", "approval_denied", "undo_requested", "revoke_requested"),
        *("stop_requested", "chain_repaired", "hold_released", "task_erased", "undone_by_hand"),
    ),
    "rewind": ("task_rewound",),
    "fork": ("task_forked",),
}
_MARK_OF_TYPE = {kind: mark for mark, kinds in _MARKS.items() for kind in kinds}


class TimelineLine(Struct, frozen=True):
    seq: int
    n: int | None
    """None for a message that is not part of the chain."""
    time: float | None
    type: str
    text: str
    mark: Mark | None
    op: str | None = None
    ready_lease: int | None = None
    """The lease that this event makes ready, until it is known whether that was a recovery."""


def _mark(task: Task, event: Event) -> Mark | None:
    match body := event.body:
        case ev.OperationUnknown() if timeline.is_cut_off(task, body):
            return None
        case ev.WorkspaceRecovered() if path_fates.has_replaced_files(body):
            return "recovery"
        case ev.OperationConfirmed() if body.evidence:
            return "recovery"
        case ev.PhasesRecorded() if failures := {phase.failure for phase in body.phases if phase.failure}:
            return "question" if failures == {"needs_person"} else "failure"
    return _MARK_OF_TYPE.get(event.envelope.type)


def _line(task: Task, stored: Stored, strays: set[int]) -> TimelineLine:
    if stored.seq in strays:
        text = f"stream message {stored.seq} is not part of the chain"
        return TimelineLine(stored.seq, None, None, "stray", text, "failure")
    event = envelope.decode(stored.data)
    text, mark = timeline.describe(task, event), _mark(task, event)
    text = text if mark == "decision" else shorten(text, 400)
    op = event.body.op if isinstance(event.body, ev.OperationEvent) else None
    lease = event.body.epoch if isinstance(event.body, ev.RecoveryFinished) and event.body.epoch > 1 else None
    return TimelineLine(stored.seq, event.envelope.n, event.at, event.envelope.type, text, mark, op, lease)


class RecoveryMarks:
    """The view `recoveries` tells a recovery from a plain resume, so the marks agree with the figures."""

    def __init__(self, client: ControlClient) -> None:
        self._client, self._not_before = client, float("-inf")

    async def mark(self, task_id: str, lines: list[TimelineLine]) -> None:
        """Asks once about each line. If no projector answers, the timeline does without for a while."""
        undecided = [index for index, line in enumerate(lines) if line.ready_lease is not None]
        if not undecided or anyio.current_time() < self._not_before:
            return
        with anyio.move_on_after(_ANSWER_SECONDS), suppress(DeadreckonError):
            _, rows = await self._client.sql("SELECT task, last_epoch FROM recoveries", task_id)
            for index in undecided:
                if (line := lines[index]).ready_lease is not None:
                    mark: Mark | None = "recovery" if [task_id, line.ready_lease] in rows else None
                    lines[index] = replace(line, mark=mark, ready_lease=None)
            return
        self._not_before = anyio.current_time() + _RETRY_SECONDS


class Timelines:
    """Those of the last few tasks that were looked at. Each event is read once."""

    def __init__(self, log: Log) -> None:
        self._log, self._reading = log, anyio.Lock()
        self._kept: OrderedDict[str, list[TimelineLine]] = OrderedDict()

    async def lines(self, task: Task) -> list[TimelineLine]:
        async with self._reading:
            lines = self._kept.pop(task.id, [])
            if task.life.erasure is not None:
                lines = []
            self._kept[task.id] = lines
            if len(self._kept) > _TASKS_KEPT:
                self._kept.popitem(last=False)
            async for page in self._log.history(task.id, lines[-1].seq if lines else 0):
                strays = {*task.chain.skipped, *(stray.seq for stray in task.chain.strays)}
                folded = [stored for stored in page if stored.seq <= task.chain.seq]
                for stored in folded:
                    lines.append(_line(task, stored, strays))
                if len(folded) < len(page):
                    break
            return lines

    async def event(self, task: Task, seq: int) -> str:
        """As it is stored, but indented."""
        if 0 < seq <= task.chain.seq:
            for stored in await self._log.until_answered(lambda: self._log.stream.read(task.id, seq - 1, 1)):
                with suppress(envelope.Unreadable):
                    if stored.seq == seq:
                        return shorten(as_text(json.format(envelope.decode(stored.data).data)), limits.INLINE_BYTES)
        raise NotFound(f"stream message {seq} is no event of {task.id}")
