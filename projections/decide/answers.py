"""What a server's answers say about a command's requests."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec.structs import replace

from deadreckon.projections.decide import error_meanings, hosts, request_terms
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.decide.request_terms import RequestTerms
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.state.unheard import MEANS
from deadreckon.schemas import events as ev
from deadreckon.schemas.answers import Sign
from deadreckon.schemas.gateway import Answered, Write
from deadreckon.schemas.values import Payload, Policy, shorten

_GAVE_UP = (408, 499)
_SEND_IT_ELSEWHERE = (307, 308)


def whole_from(terms: RequestTerms) -> int | None:
    """The lowest status at which the contract reads a reply's body."""
    return 200 if terms.error_if else 400 if any(each.field or each.text for each in terms.errors) else None


def outcome(policy: Policy, write: Write, answer: Answered) -> Outcome:
    """No word of the reply is in it, since that may hold credentials."""
    plain, terms = _by_status(write, answer), request_terms.of(policy, write)
    if (status := answer.status) is None or not (terms.errors or terms.error_if):
        return plain
    text = answer.reply.decode("utf-8-sig", errors="replace")
    reply = error_meanings.Reply(text, error_meanings.parsed(text), status)

    def shows(sign: Sign, reply: error_meanings.Reply) -> bool | None:
        """None if the part of the body that we lack may decide it."""
        if (answer.is_whole and not answer.broke_off) or not (sign.field or sign.text):
            return error_meanings.shows(sign, reply)
        is_out = sign.status and not error_meanings.shows(replace(sign, field=None, equals=None, text=None), reply)
        return False if is_out else None

    unread = Outcome("error", f"status {status}, with a reply that could not be read whole")
    if status < 400:
        if plain.kind != "receipt" or terms.error_if is None or (is_error := shows(terms.error_if, reply)) is False:
            return plain
        if is_error is None:
            return unread
        plain = Outcome("error", f"status {status}, with a reply that is an error by error_if")
        reply = reply._replace(status=error_meanings.status_of(reply._replace(status=None)) or status)
    for rule in terms.errors:
        if (fits := shows(rule, reply)) is None:
            return unread
        if fits:
            kind: Literal["refusal", "error"] = "refusal" if rule.means in ("not-happened", "try-later") else "error"
            is_done = rule.means == "already-done" and (terms.contract.batch is None or len(write.items) == 1)
            return Outcome(kind, f"status {status}{MEANS}{rule.means}", already_done=is_done)
    return plain


def _by_status(write: Write, answer: Answered) -> Outcome:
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
