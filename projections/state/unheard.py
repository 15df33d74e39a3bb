"""What commands did outside with no result to show for it, and the notes that tell the model of their requests."""

import re
from collections.abc import Iterator

from deadreckon.projections.decide import hosts
from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation, State
from deadreckon.projections.state.task import Said, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.gateway import CONNECT, Write
from deadreckon.schemas.values import Payload

COMMANDS = ""
"""In `Ledger.unheard`, in place of a route."""
_REPLIES_TOLD = 5


def _route(write: Write, *, any_token: bool) -> str:
    path = hosts.plain_path(write.path)
    return f"{write.method} {re.sub('~[0-9a-f]+', '~', path) if any_token else path}"


def on_route(task: Task, write: Write) -> list[Operation]:
    """Those with this method, host and path. Inherited ones have digests under another key, which match any token."""
    routes = dict.fromkeys(_route(write, any_token=each) for each in (False, True))
    found = (op for route in routes for op in task.ledger.unheard.get(route, ()))
    return [op for op in found if op.write is not None and op.write.address.meets(write.address)]


def everything(task: Task) -> Iterator[Operation]:
    return (op for ops in task.ledger.unheard.values() for op in ops)


def requests_of(task: Task, command: Operation) -> list[Operation]:
    sent = (task.ledger.operations[op_id] for op_id in (command.traffic.requests if command.traffic else ()))
    return [op for op in sent if op.parent == command.id]


def since(task: Task, n: int) -> list[Operation]:
    """The requests and the connected commands whose results memory at this position lacks."""
    operations = task.ledger.operations

    def is_later(op: Operation) -> bool:
        return op.changed_n > n or not 0 < operations.get(op.parent or op.id, op).result_n <= n

    return [op for op in operations.values() if (op.write or op.connections) and op.attempts and is_later(op)]


def _keep(task: Task, op: Operation) -> None:
    """Only the latest on a route counts, so that naming it cannot excuse the next."""
    route = _route(op.write, any_token=op.owner is not None) if op.write else COMMANDS

    def stays(other: Operation) -> bool:
        return other is not op and not (op.write and other.write and other.write.address == op.write.address)

    task.ledger.unheard[route] = [*filter(stays, task.ledger.unheard.get(route, ())), op]


def miss(task: Task, ops: list[Operation]) -> None:
    """From now on each is repeated only on purpose. A request that is still open joins them if it is confirmed."""
    for op in ops:
        op.missed = op.write is not None
    done = [
        op for op in ops if op.state == "confirmed" and (op.write.method != CONNECT if op.write else op.connections)
    ]
    for op in (*done, *(op for op in ops if op.state == "unknown" and op.resolved_by)):
        _keep(task, op)
    requests = [op for op in done if op.write]
    if earlier := requests[:-_REPLIES_TOLD]:
        more = len(earlier) - memory.DIGEST_CONFIRMED
        lines = [f"- {len(earlier[:more])} earlier ones"] if more > 0 else []
        lines += [f"- {memory.call_text(op)}: {memory.receipt_text(op)}" for op in earlier[-memory.DIGEST_CONFIRMED :]]
        task.note("These requests HAPPENED. Do not send them again:\n" + "\n".join(lines))
    for op in requests[-_REPLIES_TOLD:]:
        blob = op.receipt.blob if op.receipt and op.receipt.blob and op.receipt.blob.kind == "reply" else None
        said = Said(task.chain.n, Payload(account(op) + (" Its reply:" if blob else ""), blob), by_person=False)
        task.memory.unread.append(said)
        task.memory.context_tokens += memory.entry_tokens(said)


def account(op: Operation) -> str:
    """What stands in the way of a repeat, and how to get past it."""
    by_name = f'run the command with {REPEAT_ARGUMENT}="{op.id}".'
    if op.state == "unknown":
        return f"{memory.call_text(op)}: outcome unknown. Do not repeat it. To do something else there, {by_name}"
    if op.write is None:
        return f"{memory.call_text(op)} has ALREADY RUN, and what it did stands. To connect again on purpose, {by_name}"
    return (
        f"{memory.call_text(op)} HAPPENED ({memory.receipt_text(op)}), though its command may not have said so. "
        f"Do not send it again. If you mean to make a further request like it, {by_name}"
    )


def doubt(op: Operation) -> str:
    """What an unknown request holds, and how to go on."""
    assert op.write is not None
    held = f"Other writes to {op.write.address.name} are held until it is settled; reads and local work go on."
    if hosts.is_idempotent(op.write) or op.attempts[-1].contract.key_ttl is not None:
        how = "Send exactly the same request again: that is safe, and settles it."
        return f"{memory.call_text(op)} got no clear answer ({op.attempts[-1].reason}). {how} {held}"
    return (
        f"{memory.call_text(op)}: outcome unknown ({op.attempts[-1].reason}). It may or may not have taken effect. "
        f"Do not repeat it, and do not report it as done. {held}"
    )


def follow_request(task: Task, op: Operation, body: ev.OperationEvent, before: State) -> None:
    was_missed, name = op.missed, memory.call_text(op)
    if isinstance(body, ev.AttemptStarted | ev.ReplyMissed):
        op.missed = isinstance(body, ev.ReplyMissed)
    if op.state == "confirmed" and before != "confirmed":
        is_own_return = isinstance(body, ev.OperationConfirmed) and body.evidence is None
        if op.missed or not is_own_return:
            miss(task, [op])
        elif len(op.attempts) > 1:
            task.note(f"{name} is now known to have happened, once.")
    elif (op.missed and not was_missed) or (isinstance(body, ev.OperationResolved) and op.state == "unknown"):
        miss(task, [op])
    elif op.state == "unknown" and before == "attempted" and len(op.attempts) == 1:
        task.note(doubt(op))
    elif op.state == "failed" and before == "unknown":
        _forget(task, op.id)
        task.note(f"{name} is now known to have failed: {op.reason}. You may send it again.")
    elif isinstance(body, ev.ApprovalGranted):
        task.note(f"{name} is approved, and has not been sent yet. Run the same command again.")
    elif isinstance(body, ev.ApprovalDenied):
        task.note(f"{name} was {op.reason}. Do not try another way.")


def follow_command(task: Task, op: Operation, body: ev.OperationEvent) -> None:
    match body:
        case ev.OperationUnknown() | ev.ReplyMissed():
            miss(task, [each for each in requests_of(task, op) if not each.missed])
        case ev.OperationResolved() if body.verdict == "not-happened":
            task.ledger.unheard[COMMANDS] = [each for each in task.ledger.unheard.get(COMMANDS, ()) if each is not op]
        case ev.OperationResolved():
            miss(task, [op])
        case ev.OperationConfirmed() if body.evidence is not None:
            miss(task, [op])
        case ev.OperationConfirmed() if op.repeat_of and op.traffic and (op.traffic.requests or op.connections):
            _forget(task, op.repeat_of)


def is_named(op: Operation, name: str | None) -> bool:
    """A command's id stands for all of its requests."""
    return name is not None and name in (op.id, op.parent)


def _forget(task: Task, name: str) -> None:
    kept = {route: [op for op in ops if not is_named(op, name)] for route, ops in task.ledger.unheard.items()}
    task.ledger.unheard = {route: ops for route, ops in kept.items() if ops}
