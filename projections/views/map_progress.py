"""Counts the items of maps as their events come, so that a watcher need not show each."""

import re
from collections import Counter

from msgspec import Struct, field

from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

_ITEM = re.compile(r"(.*)\[(\d+)\](?:\.result)?", re.DOTALL)
_FIRST_ITEMS = 3
_TROUBLES = 10
_COUNT_SECONDS = 5.0
_TROUBLE = ev.OperationFailed, ev.OperationUnknown, ev.OperationCancelled, ev.ApprovalRequested, ev.StepFailed


class _Map(Struct):
    counted_at: float
    endings: dict[int, str] = field(default_factory=dict)
    troubles: int = 0
    has_news: bool = False


def _name(task: Task, body: ev.Body | None) -> str | None:
    match body:
        case (
            ev.CallIntended()
            | ev.StepStarted()
            | ev.StepRecorded()
            | ev.StepFailed()
            | ev.WaitStarted()
            | ev.WaitEnded()
        ):
            return body.name
        case ev.ChildChanged():
            return task.ledger.operations[task.family.children[body.child].op].name
        case ev.OperationEvent() if body.op in task.ledger.operations:
            return task.ledger.operations[body.op].name
    return None


def _ending(task: Task, body: ev.Body | None) -> str | None:
    match body:
        case ev.ChildChanged():
            return None if body.status in ("running", "waiting") else "done" if body.answer else body.status
        case ev.StepRecorded() | ev.StepFailed():
            return "done" if isinstance(body, ev.StepRecorded) else "failed"
        case ev.OperationEvent() if (op := task.ledger.operations[body.op]).state == "failed" and op.partly:
            return "partly"
        case ev.OperationEvent() if (op := task.ledger.operations[body.op]).state not in ("intended", "attempted"):
            return op.state if op.state != "confirmed" else None if op.starts_child else "done"
    return None


class MapProgress:
    def __init__(self) -> None:
        self._maps: dict[str, _Map] = {}

    def take(self, task: Task, event: Event) -> bool:
        """Whether the event is still to be shown: all are, but for a map's first few items and troubles alone."""
        body = event.body
        if (item := _ITEM.fullmatch(_name(task, body) or "")) is None:
            return True
        its, index = self._maps.setdefault(item[1], _Map(event.at)), int(item[2])
        if (ending := _ending(task, body)) is not None:
            its.endings[index] = ending
            its.has_news = its.has_news or index >= _FIRST_ITEMS
        is_trouble = isinstance(body, _TROUBLE) or (isinstance(body, ev.ChildChanged) and ending not in (None, "done"))
        its.troubles += is_trouble
        return index < _FIRST_ITEMS or (is_trouble and its.troubles <= _TROUBLES)

    def counts(self, now: float | None = None) -> list[str]:
        """A line for each map that has moved. With `now`, only for those that have had none for a while."""
        lines = []
        for name, its in self._maps.items():
            if its.has_news and (now is None or now - its.counted_at >= _COUNT_SECONDS):
                its.has_news, its.counted_at = False, now or its.counted_at
                counted = Counter(its.endings.values()).most_common()
                lines.append(f"map {name}: {', '.join(f'{count} {ending}' for ending, count in counted)}")
        return lines

    @staticmethod
    def is_item(task: Task, event: Event) -> bool:
        return _ITEM.fullmatch(_name(task, event.body) or "") is not None
