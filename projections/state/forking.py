"""What a fork inherits: memory as it was at a position, and the ledger as it is now."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from deadreckon.projections.state import batches, rewinding, unheard
from deadreckon.projections.state.operation import Attempt, Operation, Traffic
from deadreckon.projections.state.task import Said, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Payload, as_time
from deadreckon.schemas.wording import noted

_PART_BYTES = 256 * limits.KIB
# The fields of an operation that a fork takes over as they are.
_CALL = "key", "tool", "args", "actor", "fingerprint", "aliases", "defaults", "undoes", "revokes", "write", "parent"
_RESULT = "receipt", "undone_by", "doubt_accepted", "partly", "size"


def bequest(parent: Task, n: int, below: Sequence[str] = ()) -> tuple[list[ev.Body], ev.TaskForked]:
    """The events that follow a fork's submission. The last still lacks the fork's own copy of the files."""
    moment, note = rewinding.recall(parent, n), Said(0, Payload(rewinding.note(parent, n, below)), by_person=False)
    entries = [*moment.memory, *moment.unread, note]
    replies = [entry for entry in moment.memory if isinstance(entry, ev.ModelReplied)]
    remembered = {intent.op for reply in replies for intent in reply.intents}
    missed = {op.id for op in (*unheard.since(parent, n), *unheard.everything(parent))}
    ranks = {op.id: rank for rank, op in enumerate(sorted(parent.ledger.operations.values(), key=unheard.place), 1)}
    operations = [
        _handed_down(parent, op, moment.retold.get(op.id), ranks[op.id], missed=op.id in missed)
        for op in parent.ledger.operations.values()
        if op.id in remembered or op.external
    ]
    known = parent.authority
    bodies: list[ev.Body] = [ev.PolicyLoaded(known.policy)]
    if known.definitions is not None:
        bodies.append(ev.ToolsLoaded(known.contracts, known.definitions, known.reach, known.shapes))
    bodies += [ev.HistoryInherited(operations=tuple(operations[part])) for part in _parts(operations)]
    wire = [
        ev.Remembered(said=e.content, by_person=e.by_person) if isinstance(e, Said) else ev.Remembered(e)
        for e in entries
    ]
    bodies += [ev.HistoryInherited(part.start, tuple(wire[part])) for part in _parts(wire)]
    compaction = moment.compaction
    return bodies, ev.TaskForked(
        parent.chain.n,
        parent.chain.hash,
        read=moment.length,
        last_op=parent.ledger.last_op,
        keep_from=compaction.keep_from if compaction else 0,
        recap=compaction.recap if compaction else None,
        answer=moment.answer,
    )


def _parts(items: list[ev.InheritedOperation] | list[ev.Remembered]) -> Iterator[slice]:
    start = size = 0
    for index, item in enumerate(items):
        length = len(msgspec.json.encode(item))
        if size and size + length > _PART_BYTES:
            yield slice(start, index)
            start, size = index, 0
        size += length
    if size:
        yield slice(start, len(items))


def _unchanged(op: Operation | ev.InheritedOperation) -> dict[str, Any]:
    return {name: getattr(op, name) for name in (*_CALL, *_RESULT)}


def _handed_down(parent: Task, op: Operation, retold: str | None, rank: int, *, missed: bool) -> ev.InheritedOperation:
    owner, reason = op.owner or parent.id, op.reason
    state: ev.InheritedState
    if op.state == "intended" or (op.state in ("attempted", "unknown") and not op.external):
        state, reason = "cancelled", f"it is left to {owner}"
    elif op.state == "attempted":
        state, reason = "unknown", f"{owner} had it in flight"
    else:
        state = op.state
    attempts = (
        ev.InheritedAttempt(as_time(each.started_at), each.contract, "lost" if each.outcome == "open" else each.outcome)
        for each in op.attempts
    )
    return ev.InheritedOperation(
        op=op.id,
        owner=owner,
        **_unchanged(op),
        intended=as_time(op.intended_at),
        changed=as_time(op.changed_at),
        state=state,
        attempts=tuple(attempts),
        reason=reason,
        told=Payload(retold or op.result_text or "outcome unknown"),
        told_error=op.result_is_error and retold is None,
        images=op.images if retold is None else (),
        connections=tuple(op.connections),
        missed=missed,
        done=tuple(sorted(op.done)),
        rank=rank,
    )


def inherited(given: ev.InheritedOperation, n: int) -> Operation:
    attempts = [
        Attempt(number, each.started.timestamp(), 0, "", each.contract, each.outcome)
        for number, each in enumerate(given.attempts, 1)
    ]
    return Operation(
        id=given.op,
        owner=given.owner,
        rank=given.rank,
        **_unchanged(given),
        intended_at=given.intended.timestamp(),
        state=given.state,
        changed_at=given.changed.timestamp(),
        changed_n=n,
        reason=given.reason,
        attempts=attempts,
        images=given.images,
        halted=True,
        resolved_by=given.owner if given.write and given.doubt_accepted else None,  # only a person accepts a request's
        result_text=given.told.text,
        result_is_error=given.told_error,
        result_n=n,
        traffic=Traffic(connections={each.name: each for each in given.connections}) if given.connections else None,
        missed=given.missed,
        done=frozenset(given.done),
    )


def objection(task: Task, body: ev.HistoryInherited | ev.TaskForked) -> str | None:
    if task.life.stage != "forking":
        return "only a fork inherits, and only at its start"
    if isinstance(body, ev.TaskForked):
        return None if body.keep_from <= body.read <= len(task.memory.entries) else "part of its memory is missing"
    if any((op := task.ledger.operations.get(given.op)) and op.owner is None for given in body.operations):
        return "it would replace an operation of the task's own"
    called = (intent.op for entry in body.memory if entry.reply for intent in entry.reply.intents)
    known = task.ledger.operations.keys() | {given.op for given in body.operations}
    named = (given.undoes for given in body.operations if given.undoes)
    if body.start > len(task.memory.entries) or not known.issuperset((*called, *named)):
        return "an earlier part of the inheritance is missing"
    unattempted = any(given.state in ("confirmed", "unknown") and not given.attempts for given in body.operations)
    return "an operation that may have happened has no attempt" if unattempted else None


def open_doubts(task: Task) -> list[Operation]:
    """Inherited unknowns, which their owners may yet settle."""
    return [op for op in task.ledger.active.values() if op.owner is not None]


def verdict_of_owner(op: Operation, owner: Task) -> ev.OperationEvent | None:
    theirs = owner.ledger.operations.get(op.id)
    if op.state != "unknown" or theirs is None or theirs.key != op.key:
        return None
    evidence = noted(f"settled in {owner.id}", theirs.reason)
    if theirs.state == "confirmed":
        # A receipt that is stored by reference lies in the owner's store, so its excerpt must do.
        return ev.OperationConfirmed(op.id, Payload(theirs.receipt.value if theirs.receipt else None), None, evidence)
    if theirs.state not in ("failed", "cancelled") or theirs.id in owner.ledger.watched:
        return None
    part = f". {batches.account(theirs)}" if theirs.partly else ""
    return ev.OperationFailed(op.id, evidence + part, partly=theirs.partly)
