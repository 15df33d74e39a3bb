"""Matches the writes of a command that starts anew to those of its earlier runs."""

from collections.abc import Iterator

from deadreckon.projections.decide import authority, hosts
from deadreckon.projections.decide.wants import Answer, Ready, Send
from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.state.wrapping import Route
from deadreckon.schemas import events as ev
from deadreckon.schemas.gateway import CONNECT, Write
from deadreckon.schemas.values import Blob


def route_of(write: Write) -> str:
    return f"{write.method} {write.address.name}{hosts.plain_path(write.path)}"


def kept_reply(op: Operation) -> Blob | None:
    """The server's whole reply, as an HTTP message."""
    return op.receipt.blob if op.receipt and op.attempts[-1].outcome == "succeeded" else None


def _can_be_answered(op: Operation) -> bool:
    """One that a person or a lookup confirmed never had a reply, so their receipt stands in for it."""
    return op.state == "confirmed" and (op.attempts[-1].outcome != "succeeded" or kept_reply(op) is not None)


def _may_stand(op: Operation) -> bool:
    return op.has_acted or op.state in ("attempted", "unknown")


def match(task: Task, wanted: Send, *, is_in_doubt: bool) -> Ready | None:
    """None leaves the write to the usual rules. `is_in_doubt` says that those hold all but a safe repeat."""
    write, route = wanted.write, task.wrapping.routes.get(route_of(wanted.write))
    if route is None or write.method == CONNECT or hosts.is_push(write.method, write.path):
        return None
    set_aside_before = max((each.intended_n for each in route.questions if each.approval), default=0)

    def identical() -> Iterator[Operation]:
        return (op for op in route.unmatched.values() if op.fingerprint == write.digest)

    def to_come() -> Iterator[Operation]:
        return (op for op in route.unmatched.values() if op.intended_n >= set_aside_before)

    if made := next(filter(_can_be_answered, identical()), None):
        return _replay(made, wanted)
    unanswerable = next((op for op in identical() if op.has_acted and op.intended_n >= set_aside_before), None)
    if is_in_doubt or (unanswerable is None and any(not op.has_acted for op in identical())):
        return None
    if (earlier := unanswerable or next(filter(_may_stand, to_come()), None)) is None:
        return _without_stale_approval(route, write)
    verdicts = [each for each in route.questions if each.approval or each.was_denied]
    if verdicts and verdicts[-1].was_denied:
        # A refusal has its place in the order only if its run went on after it. Otherwise the write was made anew.
        return _replay(unanswerable or next(op for op in to_come() if op.parent == earlier.parent), wanted)
    return _question(task, route, wanted, earlier)


def _replay(op: Operation, wanted: Send) -> Ready:
    replayed = ev.ReplyReplayed(op.id, wanted.command.id, differs=op.fingerprint != wanted.write.digest)
    return Ready(replayed, answer=Answer("replay", op=op))


def _without_stale_approval(route: Route, write: Write) -> Ready | None:
    """The person has answered for the route, and a body with a time in it never comes again."""
    for op in route.questions:
        if op.state == "intended" and op.write is not None and op.write.digest != write.digest:
            return Ready(ev.OperationCancelled(op.id, "the command sent another body in its place"))
    return None


def _question(task: Task, route: Route, wanted: Send, earlier: Operation) -> Ready:
    op = next((each for each in route.questions if each.state == "intended" and each.approval is None), None)
    if op is None:
        return Ready(ev.RequestIntended(task.ledger.op_id(), wanted.key, wanted.command.id, wanted.write, earlier.id))
    if earlier.fingerprint != wanted.write.digest:
        reason = f"it differs from {earlier.id}, which an earlier run sent in its place"
    elif earlier.state == "confirmed":
        reason = f"an earlier run sent it as {earlier.id}, and the reply could not be kept whole"
    else:
        reason = f"an earlier run sent it as {earlier.id}, and a part of it happened"
    asking = (
        None if authority.awaits_approval(task, op) else ev.ApprovalRequested(op.id, task.authority.revision, reason)
    )
    return Ready(asking, answer=Answer("approval", f"{memory.call_text(op)} waits for a person: {reason}.", op))
