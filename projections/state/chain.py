"""Checks each stored message against the hash chain before it is folded. Nothing here raises (NEVER-STUCK)."""

from deadreckon.projections.state.fold import evolve
from deadreckon.projections.state.fold.ledger import count_op
from deadreckon.projections.state.objections import objection
from deadreckon.projections.state.operation import cast_doubt
from deadreckon.projections.state.task import Lease, Stray, Task
from deadreckon.schemas import envelope
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.envelope import Event

_BRIDGES = ev.ChainRepaired, ev.TaskErased


def accept(task: Task, seq: int, message: bytes | Event) -> Event | None:
    """Fold the message with this stream sequence. Returns None for a stray."""
    task.chain.seq, task.chain.messages = seq, task.chain.messages + 1
    try:
        event = message if isinstance(message, Event) else envelope.decode(message)
    except envelope.Unreadable as error:
        task.chain.strays.append(Stray(seq, f"it is not an event ({error})", None))
        return None
    if (reason := break_in_chain(task, event)) is not None:
        task.chain.strays.append(Stray(seq, reason, event))
        return None
    if isinstance(event.body, ev.ChainRepaired):
        _salvage(task, event)
    task.chain.skipped += [stray.seq for stray in task.chain.strays]
    task.chain.strays.clear()
    task.chain.n, task.chain.hash = event.envelope.n, envelope.digest(event.data)
    if event.body is None:
        header = event.envelope
        task.chain.foreign = task.chain.foreign or f"event {header.n} (type {header.type!r}, format {header.v})"
    elif task.chain.foreign is None or objection(task, event.body) is None:
        evolve.evolve(task, event)
    return event


def break_in_chain(task: Task, event: Event) -> str | None:
    header = event.envelope
    if header.task != task.id:
        return f"it belongs to task {header.task!r}"
    if isinstance(event.body, _BRIDGES) and header.n > task.chain.n and task.life.erasure is None:
        return None
    if header.n != task.chain.n + 1 or header.prev != task.chain.hash:
        return f"it does not follow event {task.chain.n}"
    return objection(task, event.body) if event.body is not None and task.chain.foreign is None else None


def next_position(task: Task) -> int:
    """A repair comes after every position that the events past the break have used."""
    return max([task.chain.n, *(event.envelope.n for event in _orphans(task))]) + 1


def _orphans(task: Task) -> list[Event]:
    events = (stray.event for stray in task.chain.strays if stray.event is not None)
    return [event for event in events if event.envelope.task == task.id and task.chain.n < event.envelope.n < 2**52]


def _salvage(task: Task, repair: Event) -> None:
    """Keep what can be read past the break, and doubt every outside action whose claim the break may hide."""
    unplaced: set[str] = set()
    for event in _orphans(task):
        body = event.body
        if body is None:
            continue
        task.chain.n = event.envelope.n
        if isinstance(body, ev.LeaseAcquired):
            task.leases.current = None
        elif (snapshot := getattr(body, "snapshot", None)) is not None:
            task.files.generation = max(task.files.generation, snapshot.generation)
        elif isinstance(body, ev.AttemptStarted) and not task.holds(body.epoch):
            task.leases.epoch, task.leases.current = body.epoch, Lease(body.epoch, "")
        if isinstance(body, ev.OperationEvent) and body.op not in task.ledger.operations:
            unplaced.add(body.op)
            count_op(task, body.op)
        elif objection(task, body) is None:
            evolve.evolve(task, event)
    task.chain.n, task.leases.current = repair.envelope.n, None
    for op in list(task.ledger.open.values()):
        if op.state != "attempted" and task.authority.contracts.get(op.tool, Contract()).effect == "external":
            reason = "a break in the log may hide an attempt"
            cast_doubt(op, Contract(), repair.at, reason, repair.at, repair.envelope.actor)
    if unplaced:
        task.note(f"Part of the record was lost. These calls ran, and what they did is unknown: {sorted(unplaced)}")
