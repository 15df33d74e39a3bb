"""The hold on a task whose log has lost events, and what people and the model are told of any hold."""

from collections.abc import Iterable
from itertools import count

from msgspec.structs import replace

from deadreckon.projections.decide import reconciliation
from deadreckon.projections.state import operation
from deadreckon.projections.state.fold.leases import end_lease
from deadreckon.projections.state.fold.ledger import add, evolve_operation, guard, index, request
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.events import HoldReleased, LostAttempt, OperationEvent, OperationResolved, TaskHeld
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Payload, as_time

_ATTEMPTS_A_HOLD = 200
_ATTEMPTS_TOLD = 20
_REASON = "the log lost this call, with its arguments and its result"


def attempt_of(op: Operation) -> LostAttempt:
    """With no arguments it can be neither sent again nor looked up, so only a person settles it."""
    contract = replace(op.attempts[-1].contract, key_ttl=None, lookup=False, settle_within=None)
    fingerprint = None if op.by_person or (contract.repeatable and not contract.accounted) else op.fingerprint
    return LostAttempt(op.id, op.tool, op.key, contract, fingerprint, op.name, op.digest, op.write)


def missing(task: Task, attempts: Iterable[LostAttempt]) -> list[LostAttempt]:
    """Those whose operation is lost, or has lost its first claim."""
    known = {op.key for op in task.ledger.operations.values() if op.claimed_n}
    return [*{each.key: each for each in attempts if each.key not in known}.values()]


def hold(task: Task, era: int, reached: int, lost: list[LostAttempt], now: float) -> TaskHeld:
    """For a log that is known to have come as far as `reached` in that era. If not all of `lost` fit, ask again."""
    lost = lost[:_ATTEMPTS_A_HOLD]
    keys = {op.key for op in task.ledger.operations.values()}
    unclaimed, gone = [each for each in lost if each.key in keys], [each for each in lost if each.key not in keys]
    if len({each.op for each in gone} - task.ledger.operations.keys()) < len(gone):
        lost = unclaimed + [replace(each, op=task.ledger.op_id(ahead)) for ahead, each in enumerate(gone, 1)]
    # Folders on the workers remember the lost leases, and each of those took an event.
    epoch = max(int(now), max(era, task.leases.epoch) + reached + 1)
    since = task.chain.hold.since if task.chain.hold else as_time(task.updated_at)
    return TaskHeld(since, epoch, reached, tuple(lost))


def take_hold(task: Task, held: TaskHeld, event: Event) -> None:
    """Any outside action that was still to come may have been attempted in the part that is lost."""
    at, actor = event.at, event.envelope.actor
    end_lease(task, at)
    task.files.may_be_ahead = True
    task.chain.hold, task.chain.era = held, max(task.chain.era, held.epoch)
    task.leases.epoch = max(task.leases.epoch, held.epoch)
    for op in list(task.ledger.open.values()):
        contract = reconciliation.contract_today(task, op) or Contract()
        if op.state != "attempted" and contract.effect == "external" and not op.halted:
            why = f"the {'backup' if held.reached is None else 'log'} may lack an attempt"
            operation.cast_doubt(op, contract, held.since.timestamp(), why, at, actor)
            _leave_to_its_program(task, op, held)
            index(task, op)
    _stand_in(task, held, at, actor)
    for op in task.ledger.unsettled:
        if op.attempts[-1].contract.accounted and not op.doubt_accepted:
            op.note_reached(Address(""))  # the log may have lost its connections


def release_hold(task: Task, body: HoldReleased, _: Event) -> None:
    task.note(_note(task.chain.hold) + body.note)
    task.chain.hold = None


def _stand_in(task: Task, held: TaskHeld, at: float, actor: str) -> None:
    """So that the repeat guard, or a program's name for the call, finds it when it is made again."""
    by_key = {op.key: op for op in task.ledger.operations.values()}
    for each in held.attempts:
        if (op := by_key.get(each.key)) is None:
            if each.op in task.ledger.operations:
                continue
            if each.write is None:
                op = Operation(each.op, each.key, each.tool, Payload({}), task.owner, at)
            else:
                op = request(each.op, each.key, each.write, task.owner, at)
            op.name, op.digest, op.changed_n, op.halted = each.name, each.digest, task.chain.n, True
            add(task, op)
            task.ledger.lost.add(op.id)
        if op.state in ("intended", "cancelled"):
            operation.cast_doubt(op, each.contract, held.since.timestamp(), _REASON, at, actor)
            index(task, op)
        op.fingerprint, op.claimed_n = each.fingerprint, task.chain.n
        guard(task, op)
        if each.name is not None and each.name not in task.program.steps:
            task.program.calls[each.name] = op
            _put_on_path(task, op)


def _leave_to_its_program(task: Task, op: Operation, held: TaskHeld) -> None:
    """A call with no claim in the log or the marks may have been held back from its path, so we never send it."""
    _put_on_path(task, op)
    is_marked = any(each.key == op.key for each in held.attempts)
    if op.name is not None and held.reached is not None and not (op.claimed_n or is_marked):
        op.halted = True
        task.ledger.lost.add(op.id)


def _put_on_path(task: Task, op: Operation) -> None:
    """A program may have made this call, so its next run must come to it. Stand-ins share a position."""
    path = task.program.path
    if op.name is not None and not task.program.on_demand and op.name not in path.values():
        path[next(n for n in count(op.intended_n, -1) if n not in path)] = op.name


def evolve_stand_in(task: Task, body: OperationEvent, at: float, actor: str) -> None:
    """If it did not happen, whoever made the call makes it anew."""
    op = task.ledger.operations[body.op]
    evolve_operation(task, replace(body, retry=False) if isinstance(body, OperationResolved) else body, at, actor)
    if op.state == "failed" and not op.partly and task.program.calls.get(op.name or "") is op:
        del task.program.calls[op.name or ""]
        task.program.path = {n: name for n, name in task.program.path.items() if name != op.name}


def reason(held: TaskHeld) -> str:
    since = f"{held.since:%Y-%m-%d %H:%M:%S} UTC"
    if held.reached is None:
        return f"it came back from a backup or a copy of its home, and what it did after {since} is lost"
    return f"the server lost part of its log, which had reached event {held.reached}; what it did after {since} is gone"


def evidence(task: Task) -> list[str]:
    lost = [op for op in task.ledger.open.values() if op.id in task.ledger.lost]
    return [f"lost: an attempt of {op.id} {op.tool}, with the key {op.key}" for op in lost[-_ATTEMPTS_TOLD:]]


def command(task_id: str, held: TaskHeld) -> str:
    return f'deadreckon {"release" if held.reached is None else "repair"} {task_id} --note "..."'


def _note(held: TaskHeld | None) -> str:
    if held is None or held.reached is None:
        return "The record came back from a backup, so you may have done more than you remember. "
    tools = ", ".join(
        f"{each.write.method} {each.write.url}" if each.write else each.tool for each in held.attempts[-_ATTEMPTS_TOLD:]
    )
    called = f"In that part you called: {tools}. " if tools else ""
    return f"Part of the record was lost, so you may have done more than you remember. {called}"
