"""What a server's answers say about a command's requests."""

from collections.abc import Iterator, Mapping

from deadreckon.projections.decide import hosts
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.gateway import Answered, Write
from deadreckon.schemas.values import Payload, shorten

_GAVE_UP = (408, 499)
_SEND_IT_ELSEWHERE = (307, 308)


def outcome(write: Write, answer: Answered) -> Outcome:
    status, problem = answer.status, shorten(answer.problem or "no answer", 500)
    if answer.took_some:
        return Outcome("receipt", f"only in part: {problem}")
    if not answer.sent or (status is not None and status < 300 and answer.problem and not answer.broke_off):
        return Outcome("refusal", problem)
    if status is None:
        return Outcome("error", problem)
    if status >= 500 or status in _GAVE_UP:
        return Outcome("error", f"status {status}")
    if status >= 400 or status in _SEND_IT_ELSEWHERE:
        return Outcome("refusal", f"status {status}")
    if answer.problem and hosts.is_push(write.method, write.path):  # Git's verdict comes after the status
        return Outcome("error", problem)
    return Outcome("receipt", f"status {status}")


def missed(task: Task, op_id: str) -> ev.ReplyMissed | None:
    op = task.ledger.operations.get(op_id)
    return (
        ev.ReplyMissed(op_id) if op and op.write and op.state in ("attempted", "confirmed") and not op.missed else None
    )


def _unknown_pushes(task: Task, write: Write) -> Iterator[tuple[Operation, Write]]:
    for op in task.ledger.open.values():
        if op.state == "unknown" and op.write and op.write.refs and hosts.is_same_route(op.write, write):
            yield op, op.write


def pushed(task: Task, place: Write, refs: Mapping[str, str]) -> ev.OperationConfirmed | None:
    """An unknown push happened if the server now has its refs. If it has not, the push may yet land."""
    for op, push in _unknown_pushes(task, place):
        if all(refs.get(ref.name, "0" * len(ref.new)) == ref.new for ref in push.refs):
            return ev.OperationConfirmed(op.id, Payload("pushed"), evidence="the server has the refs that it pushed")
    return None


def overtaken(task: Task, later: Operation) -> ev.OperationFailed | None:
    """A push that found the refs as an unknown one had left them shows that this never landed, and now cannot."""
    if later.write is None or later.state != "confirmed":
        return None
    replaced = {(ref.name, ref.old) for ref in later.write.refs}
    for op, push in _unknown_pushes(task, later.write):
        if all((ref.name, ref.old) in replaced for ref in push.refs):
            return ev.OperationFailed(op.id, f"{later.id} found the refs unchanged, and has moved them")
    return None
