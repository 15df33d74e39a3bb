"""The rows that the SQL views stand on. States come from the same fold that the services act on."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from deadreckon.projections import status
from deadreckon.projections.ledger import Operation
from deadreckon.projections.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

VERSION = 2
"""Raise this when a table or the fold changes: projections of another version are rebuilt."""

Row = dict[str, Any]


class Table(NamedTuple):
    columns: dict[str, str]
    key: tuple[str, ...] = ()
    """Of the rows with one key, that with the highest `seq` is current. A table with no key only grows."""


def _columns(**names_by_type: str) -> dict[str, str]:
    typed = {name: kind for kind, names in names_by_type.items() for name in names.split()}
    return {"task": "VARCHAR", "seq": "BIGINT", **typed}


TABLES = {
    "events": Table(_columns(BIGINT="n bytes", VARCHAR="id type actor op", TIMESTAMP="time", JSON="body")),
    "tasks": Table(
        _columns(
            VARCHAR="status reason prompt answer model workspace pool owner unreadable",
            BIGINT="n turns input_tokens output_tokens pack_bytes kept_snapshots",
            TIMESTAMP="created_at updated_at",
        ),
        ("task",),
    ),
    "operations": Table(
        _columns(
            VARCHAR="op tool state effect key reason undoes undone_by told",
            BIGINT="turn attempts duplicates",
            BOOLEAN="revokes",
            JSON="args receipt",
            TIMESTAMP="intended_at changed_at",
        ),
        ("task", "op"),
    ),
    "attempts": Table(
        _columns(
            VARCHAR="op tool outcome reason worker",
            BIGINT="attempt epoch",
            JSON="contract",
            TIMESTAMP="started_at ended_at",
        ),
        ("task", "op", "attempt"),
    ),
}


def _time(at: float | None) -> datetime | None:
    return None if at is None else datetime.fromtimestamp(at, UTC).replace(tzinfo=None)


def event_row(seq: int, event: Event) -> Row:
    header = event.envelope
    return {
        "task": header.task,
        "seq": seq,
        "n": header.n,
        "bytes": len(event.data),
        "id": header.id,
        "type": header.type,
        "actor": header.actor,
        "op": getattr(event.body, "op", None),
        "time": _time(event.at),
        "body": header.body,
    }


def task_row(task: Task) -> Row:
    standing = status.standing(task, task.updated_at)
    return {
        "task": task.id,
        "seq": task.seq,
        "status": standing.status,
        "reason": standing.reason or None,
        "prompt": task.prompt.text,
        "answer": task.answer.text if task.answer else None,
        "model": task.setup.model,
        "workspace": task.workspace_path,
        "pool": task.setup.pool,
        "owner": task.owner,
        "unreadable": "later_release" if task.foreign else "broken_log" if task.strays else None,
        "pack_bytes": task.pack_bytes,
        "kept_snapshots": sum(not (kept.expired or kept.snapshot.git_only) for kept in task.snapshots.values()),
        "n": task.n,
        "turns": task.turns,
        "input_tokens": task.input_tokens,
        "output_tokens": task.output_tokens,
        "created_at": _time(task.created_at),
        "updated_at": _time(task.updated_at),
    }


def operation_row(task: Task, op: Operation) -> Row:
    return {
        "task": task.id,
        "seq": task.seq,
        "op": op.id,
        "tool": op.tool,
        "state": op.state,
        "effect": op.attempts[-1].contract.effect if op.attempts else None,
        "key": op.key,
        "reason": op.reason or None,
        "undoes": op.undoes,
        "undone_by": op.undone_by,
        "revokes": op.revokes,
        "told": op.told,
        "turn": op.turn,
        "attempts": len(op.attempts),
        "duplicates": op.duplicates,
        "args": op.args.value,
        "receipt": op.receipt.value if op.receipt else None,
        "intended_at": _time(op.intended_at),
        "changed_at": _time(op.changed_at),
    }


def attempt_rows(task: Task, op: Operation) -> list[Row]:
    return [
        {
            "task": task.id,
            "seq": task.seq,
            "op": op.id,
            "tool": op.tool,
            "outcome": attempt.outcome,
            "reason": attempt.reason or None,
            "worker": attempt.worker,
            "attempt": attempt.number,
            "epoch": attempt.epoch,
            "contract": attempt.contract,
            "started_at": _time(attempt.started_at),
            "ended_at": _time(attempt.ended_at),
        }
        for attempt in op.attempts
    ]


def touched_operations(task: Task, event: Event) -> list[str]:
    """The operations whose rows this event may have changed."""
    match event.body:
        case ev.OperationEvent(op=op) | ev.UndoRequested(op=op) | ev.RevokeRequested(op=op) if op in task.operations:
            undoes = task.operations[op].undoes
            return [op, undoes] if undoes else [op]
        case ev.ModelReplied(intents=intents):
            return [intent.op for intent in intents if intent.op in task.operations]
        case ev.StopRequested() | ev.ChainRepaired() | ev.TaskHeld():
            return list(task.operations)
    return []
