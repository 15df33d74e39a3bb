"""The rows that the SQL views stand on. States come from the same fold that the services act on."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import asdict

from deadreckon.projections.decide import status
from deadreckon.projections.state import family, memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Said, Task
from deadreckon.projections.views import inbox, traffic
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

VERSION = 8
"""Raise this when a table or the fold changes: projections of another version are rebuilt."""

Row = dict[str, Any]
"""A column that it lacks is NULL. Times are seconds since 1970."""

_NEED_ATTENTION = "needs_decision", "failed", "completed_with_doubts"
_BLOB = re.compile(rb'"blob":\{"id":"([0-9a-f]{64})","size":(\d{1,12})')
# Nearly all of a stream is of these kinds. The views of the others need not read past them.
_FREQUENT = {kind.TYPE for kind in (ev.ModelReplied, ev.AttemptStarted, ev.OperationConfirmed, ev.HistoryInherited)}
_FREQUENT |= {
    ev.RequestIntended.TYPE,
    ev.CommandReached.TYPE,
    ev.CallIntended.TYPE,
    ev.StepStarted.TYPE,
    ev.StepRecorded.TYPE,
}


class Table(NamedTuple):
    columns: dict[str, str]
    key: tuple[str, ...] = ()
    """Of the rows with one key, that with the highest `seq` is current. A table with no key only grows."""


def _table(*key: str, **names_by_type: str) -> Table:
    typed = {name: kind for kind, names in names_by_type.items() for name in names.split()}
    return Table({"task": "VARCHAR", **({"seq": "BIGINT"} if key else {}), **typed}, key)


_TOKENS = "input_tokens output_tokens cached_tokens cache_write_tokens reasoning_tokens"
_EVENTS = _table(BIGINT="seq n bytes", VARCHAR="id type actor op", TIMESTAMP="time", JSON="body")
TABLES = {
    "events": _EVENTS,
    "rare_events": _EVENTS,
    "messages": _table(BIGINT="n part turn", VARCHAR="role op text", BOOLEAN="inherited", TIMESTAMP="time"),
    "token_use": _table(BIGINT=f"n turn {_TOKENS}", DOUBLE="cost", VARCHAR="model purpose", TIMESTAMP="time"),
    "snapshots": _table(
        BIGINT="n entries bytes added_bytes", VARCHAR="snapshot op cause", BOOLEAN="git_only", TIMESTAMP="time"
    ),
    "blobs": _table(VARCHAR="id", BIGINT="size"),
    "tasks": _table(
        "task",
        VARCHAR="status reason prompt answer model workspace pool owner unreadable forked_from parent program",
        BIGINT=f"n turns {_TOKENS} pack_bytes kept_snapshots forked_at rewound_n",
        DOUBLE="cost tree_cost",
        BOOLEAN="needs_attention",
        JSON="result kept_turns kept_messages retold",
        TIMESTAMP="created_at updated_at",
    ),
    "operations": _table(
        "task",
        "op",
        VARCHAR="op tool state effect key reason undoes undone_by owner resolved_by parent name child method host path",
        BIGINT="turn attempts duplicates duplicates_seen status items",
        BOOLEAN="revokes awaits_approval cut_off contained arrived partly",
        JSON="args receipt refs items_done",
        TIMESTAMP="intended_at changed_at",
    ),
    "reached": _table("task", "op", "host", "how", VARCHAR="op tool host how owner"),
    "attempts": _table(
        "task",
        "op",
        "attempt",
        VARCHAR="op tool outcome reason worker",
        BIGINT="attempt epoch",
        JSON="contract",
        TIMESTAMP="started_at ended_at",
    ),
    "evidence": _table("task", "op", "number", VARCHAR="op tool kind actor text", BIGINT="number", TIMESTAMP="time"),
}


class Batch:
    """The rows of a run of events. Where the runs begin and end makes no difference to the views."""

    def __init__(self) -> None:
        self.rows: dict[str, list[Row]] = {name: [] for name in TABLES}
        self._touched: dict[tuple[str, str], None] = {}
        self._with_rows: set[str] = set()
        self.erased: list[str] = []

    def add(self, task: Task, event: Event) -> None:
        """`task` has just folded the event."""
        rows, body, header = self.rows, event.body, event.envelope
        if isinstance(body, ev.TaskErased):
            self.erased.append(task.id)
            for table in rows.values() if task.id in self._with_rows else ():
                table[:] = [row for row in table if row["task"] != task.id]
        self._with_rows.add(task.id)
        place = {"task": task.id, "n": header.n, "time": event.at}
        op = getattr(body, "op", None)
        row = {
            **place,
            "seq": task.chain.seq,
            "bytes": len(event.data),
            "id": header.id,
            "type": header.type,
            "actor": header.actor,
            "op": op,
            "body": header.body,
        }
        rows["events"].append(row)
        if header.type not in _FREQUENT:
            rows["rare_events"].append(row)
        if not isinstance(body, ev.OperationEvent):
            rows["messages"] += [{**place, "part": part, **said} for part, said in enumerate(_messages(task, body))]
        for part, op_id in enumerate(touched_operations(task, event), 1):
            self._touched[task.id, op_id] = None
            if (called := task.ledger.operations[op_id]).result_n == header.n and called.turn is not None:
                result = {"part": part, "role": "tool", "turn": called.turn, "op": op_id, "text": called.result_text}
                rows["messages"].append(place | result)
        if isinstance(body, (ev.ModelReplied, ev.ReplyDiscarded, ev.MemoryCompacted)) or (
            isinstance(body, ev.StepRecorded) and body.kind == "turn"
        ):
            rows["token_use"].append(place | _token_use(task, body))
        if (kept := task.files.snapshots.get(header.n)) is not None:
            snapshot = kept.snapshot
            added = 0 if isinstance(body, ev.TaskRewound) else snapshot.added_bytes
            sizes = {"entries": snapshot.entries, "bytes": snapshot.size, "added_bytes": added}
            about = {"snapshot": snapshot.id, "op": op, "cause": header.type, "git_only": snapshot.git_only}
            rows["snapshots"].append(place | sizes | about)
        for blob, size in _BLOB.findall(event.data):
            rows["blobs"].append({"task": task.id, "id": blob.decode(), "size": int(size)})

    def finish(self, tasks: dict[str, Task]) -> None:
        """`tasks` are those that the run has messages of, as they stand after it."""
        rows = self.rows
        rows["tasks"] = [_task_row(task) for task in tasks.values()]
        for task_id, op_id in self._touched:
            task = tasks[task_id]
            if (op := task.ledger.operations.get(op_id)) is not None:
                rows["operations"].append(_operation_row(task, op))
                rows["attempts"] += _attempt_rows(task, op)
                rows["evidence"] += _evidence_rows(task, op)
                rows["reached"] += _reached_rows(task, op)


def touched_operations(task: Task, event: Event) -> Iterable[str]:
    """The operations whose rows this event may have changed."""
    known = task.ledger.operations
    match event.body:
        case ev.OperationEvent(op=op) | ev.UndoRequested(op=op) | ev.RevokeRequested(op=op) | ev.CallIntended(op=op):
            return filter(None, (op, known[op].undoes)) if op in known else []
        case ev.RequestIntended(op=op):
            return [op] if op in known else []
        case ev.PolicyLoaded():  # an address may have become scratch
            return [op.id for op in task.ledger.open.values() if op.connections]
        case ev.ExchangeClosed():  # it cancels the requests that no command sent again
            return [op.id for op in known.values() if op.changed_n == task.chain.n]
        case ev.ChildChanged(child=child) if child in task.family.children:  # its end is that call's result
            return [task.family.children[child].op]
        case ev.MessageSent():  # it ends a model's wait for its children
            return [child.op for child in task.family.unfinished.values()]
        case ev.ModelReplied(intents=named) | ev.HistoryInherited(operations=named):
            return [each.op for each in named if each.op in known]
        case ev.StopRequested() | ev.ChainRepaired() | ev.TaskHeld() | ev.TaskRewound() | ev.ProgramFinished():
            return known
    return []


def _messages(task: Task, body: ev.Body | None) -> Iterator[Row]:
    match body:
        case ev.ModelReplied():
            yield {"role": "assistant", "turn": body.turn, "text": body.text.text}
        case ev.TaskSubmitted():
            yield {"role": "user", "text": body.prompt.text, "inherited": body.origin is not None}
        case ev.StepRecorded(kind="turn"):
            yield {"role": "assistant", "turn": task.memory.turns, "text": body.value.text}
        case ev.MessageSent():
            yield {"role": "user", "text": body.text.text}
        case ev.TaskForked():
            for message in _conversation(task):
                yield message | {"inherited": True, "time": None}


def _conversation(task: Task) -> Iterator[Row]:
    for entry in (*memory.entries(task, 0), *task.memory.unread):
        if isinstance(entry, memory.Turn):
            reply = entry.reply
            yield {"role": "assistant", "turn": reply.turn, "text": reply.text.text}
            for intent, result in zip(reply.intents, entry.results, strict=True):
                yield {"role": "tool", "turn": reply.turn, "op": intent.op, "text": result.text}
        elif entry.by_person:
            yield {"role": "user", "text": entry.content.text}


def _token_use(task: Task, body: ev.ModelReplied | ev.ReplyDiscarded | ev.MemoryCompacted | ev.StepRecorded) -> Row:
    match body:
        case ev.MemoryCompacted():
            request: Row = {"purpose": "compaction", "model": task.setup.model}
        case ev.ReplyDiscarded():
            request = {"purpose": "discarded", "model": body.model, "turn": body.turn}
        case _:
            request = {"purpose": "reply", "model": getattr(body, "model", task.setup.model), "turn": task.memory.turns}
    return request | asdict(body.usage)


def _after_rewinds(task: Task) -> Row:
    """Which of its own turns and messages the model still remembers."""
    own = [*task.memory.entries[task.memory.moments[0].length :], *task.memory.unread]
    return {
        "rewound_n": task.memory.rewound_n,
        "kept_turns": [entry.turn for entry in own if isinstance(entry, ev.ModelReplied)],
        "kept_messages": [entry.n for entry in own if isinstance(entry, Said)],
        "retold": list(task.memory.retold),
    }


def _task_row(task: Task) -> Row:
    standing, answer = status.standing(task, task.updated_at), task.life.answer
    return {
        "task": task.id,
        "seq": task.chain.seq,
        "status": standing.status,
        "reason": standing.reason or None,
        "needs_attention": standing.status in _NEED_ATTENTION or inbox.has_more_than_status(task, task.updated_at),
        "prompt": task.prompt.text,
        "answer": answer.text if answer else None,
        "result": answer.value if answer and answer.blob is None and task.setup.program else None,
        "parent": task.family.parent,
        "program": task.setup.program,
        "tree_cost": (task.memory.spent + task.family.spent).cost,
        "model": task.setup.model,
        "workspace": task.files.path,
        "pool": task.setup.pool,
        "owner": task.owner,
        "unreadable": "later_release" if task.chain.foreign else "broken_log" if task.chain.strays else None,
        "forked_from": task.origin and task.origin.task,
        "forked_at": task.origin and task.origin.at,
        "pack_bytes": task.files.pack_bytes,
        "kept_snapshots": sum(not (kept.expired or kept.snapshot.git_only) for kept in task.files.snapshots.values()),
        "n": task.chain.n,
        "turns": task.memory.turns,
        **asdict(task.memory.spent),
        "created_at": task.created_at,
        "updated_at": task.updated_at,
    } | (_after_rewinds(task) if task.memory.rewound_n else {})


def _place(task: Task, op: Operation) -> Row:
    return {"task": task.id, "seq": task.chain.seq, "op": op.id, "tool": op.tool}


def _operation_row(task: Task, op: Operation) -> Row:
    partly = op.partly and op.state != "confirmed"
    return {
        **_place(task, op),
        "state": op.state,
        "effect": op.attempts[-1].contract.effect if op.attempts else None,
        "key": op.key,
        "reason": op.reason or None,
        "undoes": op.undoes,
        "undone_by": op.undone_by,
        "revokes": op.revokes,
        "owner": op.owner,
        "resolved_by": op.resolved_by,
        "awaits_approval": op.request is not None,
        "turn": op.turn,
        "attempts": 0 if op.owner else len(op.attempts),
        "duplicates": op.duplicates,
        "duplicates_seen": op.duplicates_seen,
        "args": op.args.value,
        "receipt": op.receipt.value if op.receipt else None,
        "intended_at": op.intended_at,
        "changed_at": op.changed_at,
        "cut_off": traffic.is_cut_off(task, op),
        "contained": traffic.is_contained(op),
        "parent": op.parent or op.batch,
        "name": op.name,
        "partly": partly,
        "items": op.size or None,
        "items_done": sorted(op.done) if partly and op.done else None,
        "child": family.started_by(task.id, op),
    } | _request_columns(op)


def _request_columns(op: Operation) -> Row:
    if op.write is None or (request := traffic.request(op)) is None:
        return {}
    route: Row = {"method": request.method, "host": op.write.address.name, "path": op.write.path or None}
    route |= {"arrived": traffic.may_have_arrived(op)}
    return route | {"status": request.status, "refs": request.refs or None}


def _reached_rows(task: Task, op: Operation) -> list[Row]:
    if op.traffic is None:
        return []
    found = [*((host, "read") for host in op.traffic.reads), *((host, "connection") for host in op.traffic.connections)]
    return [_place(task, op) | {"host": host, "how": how, "owner": op.owner} for host, how in found]


def _attempt_rows(task: Task, op: Operation) -> list[Row]:
    """An inherited operation's attempts stand under its owner."""
    return [
        {
            **_place(task, op),
            "outcome": attempt.outcome,
            "reason": attempt.reason or None,
            "worker": attempt.worker,
            "attempt": attempt.number,
            "epoch": attempt.epoch,
            "contract": attempt.contract,
            "started_at": attempt.started_at,
            "ended_at": attempt.ended_at,
        }
        for attempt in (() if op.owner else op.attempts)
    ]


def _evidence_rows(task: Task, op: Operation) -> list[Row]:
    place = _place(task, op)
    return [
        {**place, "number": number, "kind": each.kind, "actor": each.actor, "text": each.text, "time": each.at}
        for number, each in enumerate(op.evidence, 1)
    ]
