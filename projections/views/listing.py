"""A task in brief: what `list`, `inbox` and `run` need of it, and for how long that holds with no new event."""

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from deadreckon.projections.decide import advance, reconciliation, settlement, status
from deadreckon.projections.state import forking
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox, notifications, traffic
from deadreckon.projections.views.summary import Overview
from deadreckon.schemas.values import Status, as_time
from deadreckon.schemas.wording import counted, some_of

HASH_CHARS = 12
_ITEMS = msgspec.json.Decoder(list[tuple[str, float, inbox.Item]])


class TaskBrief(Struct, frozen=True, array_like=True, gc=False):
    id: str
    messages: int
    """How many the stream should have of it."""
    prompt_hash: str
    """Its first `HASH_CHARS`."""
    status: Status
    reason: str
    prompt: str
    turns: int
    created: float
    updated: float
    erased: bool
    live: bool
    """Then only a fresh look tells how it stands."""
    since: float
    until: float | None
    asks: Raw
    """The items of its inbox, each after its id and time. They stay encoded until they are wanted."""
    parent: str | None = None
    pruned: bool = False

    def holds_at(self, now: float) -> bool:
        return self.since <= now and (self.until is None or now < self.until)

    def overview(self) -> Overview:
        updated = as_time(self.updated)
        return Overview(self.id, self.status, self.reason or None, self.prompt, self.turns, updated, self.parent)

    def items_by_id(self, now: float) -> dict[str, tuple[float, inbox.Item]]:
        """Each with the time at which it was asked."""
        asks = _ITEMS.decode(self.asks) if len(self.asks) > len(b"[]") else []
        return {its_id: (at, replace(item, age_seconds=round(max(0.0, now - at), 1))) for its_id, at, item in asks}

    def items(self, now: float) -> list[inbox.Item]:
        return [item for _, item in self.items_by_id(now).values()]


def needs_review(task: Task) -> bool:
    """Whether something may have ended with no event to say so."""
    under_way = task.leases.current or task.ledger.running_jobs or task.ledger.in_flight
    return task.readable and bool(under_way or forking.open_doubts(task))


def asked_at(task: Task, item: inbox.Item) -> float:
    if item.op is None:
        return task.updated_at
    op = task.ledger.operations[item.op]
    return op.requested_at if item.kind == "approval" else op.changed_at


def reason(task: Task, standing: status.Standing) -> str:
    """Also for an ending that is not plain success."""
    if standing.reason or standing.status not in ("stopped", "completed_with_doubts"):
        return standing.reason
    doubts = [
        f"{op.id} ({op.title}) " + (f"took effect {op.duplicates + 1} times" if op.duplicates else "may have happened")
        for op in task.ledger.doubts
        if not traffic.is_cut_off(task, op)
    ]
    parts = [f"stopped {task.life.stopped_by}"] if task.life.stopped else []
    parts += [some_of(doubts, 3)] if doubts else []
    parts += [f"its children left {counted(task.family.doubts, 'doubt')}"] if task.family.doubts else []
    return "; ".join(parts)


def has_words(words: str, task_id: str, prompt: str) -> bool:
    """Each of them, in any order and case."""
    text = f"{task_id} {prompt}".casefold()
    return all(word in text for word in words.casefold().split())


def _next_change(task: Task, now: float) -> float | None:
    times = [reconciliation.next_timer(task, now), advance.pending_work(task, now).wake_at]
    for op in task.ledger.active.values():
        times += [op.approval.expires_at if op.approval else None, settlement.retry_at(op) if op.attempts else None]
    return min((at for at in times if at is not None and at > now), default=None)


def entry(task: Task, now: float) -> TaskBrief:
    standing, erased = status.standing(task, now), task.life.erasure is not None
    asks = [(notifications.item_id(task, item), asked_at(task, item), item) for item in inbox.items(task, now)]
    return TaskBrief(
        task.id,
        task.chain.messages,
        task.prompt_hash[:HASH_CHARS],
        standing.status,
        reason(task, standing),
        task.prompt.text,
        task.memory.turns,
        task.created_at,
        task.updated_at,
        erased,
        needs_review(task),
        now if task.ledger.open or task.ledger.watched else 0.0,
        _next_change(task, now),
        Raw(msgspec.json.encode(asks)),
        task.family.parent,
        task.life.pruned is not None,
    )
