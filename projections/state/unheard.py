"""What commands did outside with no result to show for it, and the notes that tell the model of their requests."""

import re
from collections.abc import Callable, Iterable, Iterator

from deadreckon.projections.decide import hosts
from deadreckon.projections.state import batches, memory
from deadreckon.projections.state.operation import Operation, State
from deadreckon.projections.state.task import Said, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.gateway import CONNECT, Write
from deadreckon.schemas.values import Payload

COMMANDS = ""
"""In `Ledger.unheard`, in place of a route."""
MEANS = ", which means "
"""In a request's reason, between its status and what a rule of its contract makes of that."""
_REPLIES_TOLD = 5
_UNREAD_NOTES = 20
_MORE = Payload("More requests were answered after their commands had gone. Repeating one that happened is refused.")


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
    unfinished = {job.op for job in task.ledger.jobs.values() if not 0 < job.ended_n <= n}

    def is_later(op: Operation) -> bool:
        return (
            op.changed_n > n or op.parent in unfinished or not 0 < operations.get(op.parent or op.id, op).result_n <= n
        )

    return [op for op in operations.values() if (op.write or op.connections) and op.attempts and is_later(op)]


def of_jobs_across_a_stop(task: Task, command: Operation) -> Iterator[Operation]:
    """The writes of jobs that the model may take for stopped, and may be running again with this command."""
    stop_n = task.family.stop[0] if task.family.stop else 0
    for job in task.ledger.jobs.values() if 0 < stop_n < command.intended_n else ():
        start = task.ledger.operations[job.op]
        if start.intended_n < stop_n and not 0 < job.ended_n < command.intended_n:
            sent = [op for op in requests_of(task, start) if _has_happened(op) or op.state == "attempted"]
            yield from () if any(is_named(op, command.repeat_of) for op in sent) else sent


def is_named(op: Operation, name: str | None) -> bool:
    """A command's id stands for all of its requests."""
    return name is not None and name in (op.id, op.parent)


def place(op: Operation) -> tuple[int, int]:
    """By when it last changed. What a fork has inherited, and not changed since, keeps its order from the parent."""
    return (0, op.rank) if op.rank and op.changed_n == op.result_n else (op.changed_n, 0)


def _meant_up_to(task: Task, command: Operation) -> tuple[int, int]:
    named = everything(task) if command.repeat_of else ()
    return max((place(op) for op in named if is_named(op, command.repeat_of)), default=(0, 0))


def unmeant(task: Task, command: Operation, earlier: Iterable[Operation]) -> Operation | None:
    """Which to name, to get past all of these. A command names only one, so that stands for those before it too."""
    latest = max((op for op in earlier if op is not command), key=place, default=None)
    return latest if latest is not None and place(latest) > _meant_up_to(task, command) else None


def invites_a_rerun(task: Task, command: Operation, *, was_refused: bool) -> bool:
    """Whether the model will be told to try a part of it again, and might send another part twice with that."""
    sent = requests_of(task, command)
    is_incomplete = was_refused or any(op.state == "unknown" or op.missed or op.resolved_by for op in sent)
    return is_incomplete and not command.repeat_of and any(_has_happened(op) and not op.missed for op in sent)


def _has_happened(op: Operation) -> bool:
    return op.has_acted and op.write.method != CONNECT if op.write else op.state == "confirmed" and bool(op.connections)


def _keep(task: Task, op: Operation) -> None:
    """Only the latest on a route counts, so that naming it cannot excuse the next."""
    route = _route(op.write, any_token=op.owner is not None) if op.write else COMMANDS
    stays = (each for each in task.ledger.unheard.get(route, ()) if each is not op)
    others = (each for each in stays if not (op.write and each.touches(op.write.address)))
    task.ledger.unheard[route] = [*others, op]


def miss(task: Task, ops: list[Operation]) -> None:
    """From now on each is repeated only on purpose. A request that is still open joins them if it is confirmed."""
    for op in ops:
        op.missed = op.write is not None
    if task.setup.starts_anew:  # it has no model to tell, and `replays.py` knows a repeat
        return
    done = list(filter(_has_happened, ops))
    for op in (*done, *(op for op in ops if op.state == "unknown" and op.resolved_by)):
        _keep(task, op)
    for op in (op for op in done if op.state == "failed"):
        task.note(account(op))
    requests = [op for op in done if op.write and op.state == "confirmed"]
    if earlier := requests[:-_REPLIES_TOLD]:
        more = len(earlier) - memory.DIGEST_CONFIRMED
        lines = [f"- {len(earlier[:more])} earlier ones"] if more > 0 else []
        lines += [f"- {memory.call_text(op)}: {memory.receipt_text(op)}" for op in earlier[-memory.DIGEST_CONFIRMED :]]
        task.note("These requests HAPPENED. Do not send them again:\n" + "\n".join(lines))
    for op in requests[-_REPLIES_TOLD:]:
        blob = op.receipt.blob if op.receipt and op.receipt.blob and op.receipt.blob.kind == "reply" else None
        _tell(task, Payload(account(op) + (" Its reply:" if blob else ""), blob))


def _tell(task: Task, news: Payload) -> None:
    """A client that waits for none of its replies must not fill the model's context with them."""
    unread = task.memory.unread
    if len(unread) >= _UNREAD_NOTES:
        if unread[-1].content == _MORE:
            return
        news = _MORE
    unread.append(said := Said(task.chain.n, news, by_person=False))
    task.memory.context_tokens += memory.entry_tokens(said)


def account(op: Operation) -> str:
    """What stands in the way of a repeat, and how to get past it."""
    name, by_name = memory.call_text(op), f'run the command with {REPEAT_ARGUMENT}="{op.id}".'
    if op.state == "unknown":
        return f"{name}: outcome unknown. Do not repeat it. To do something else there, {by_name}"
    if op.write is None:
        return f"{name} has ALREADY RUN, and what it did stands. To go there again on purpose, {by_name}"
    if op.state == "failed":
        rest = "A request with only the other items passes. To send anything else" if op.done else "To send the rest"
        part = f"{name} happened IN PART ({op.reason}). {batches.account(op)}."
        return f"{part} Do not send that part again. {rest} there, {by_name}"
    happened = f"{name} HAPPENED ({memory.receipt_text(op)}), though its command may not have said so."
    if hosts.is_push(op.write.method, op.write.path):
        return happened
    return f"{happened} Do not send it again. If you mean to make a further request like it, {by_name}"


def denial(op: Operation) -> str:
    return f"{memory.call_text(op)} was {op.reason}. Do not try another way."


def _doubt(task: Task, op: Operation, write: Write) -> str:
    """What an unknown request holds, and how to go on. The system prompt forbids repeating what is called unknown."""
    name, last = memory.call_text(op), op.attempts[-1]
    held = f"Other writes to {write.address.name} are held until it is settled; reads and local work go on."
    is_safe = hosts.is_idempotent(task.authority.policy, write) or last.contract.key_ttl is not None
    if task.setup.strict and not op.halted:  # the model is not asked until it is settled
        return f"{name} got no clear answer ({last.reason})."
    if is_safe and last.outcome == "lost":
        same = "Push again" if write.refs else "Send exactly the same request again"
        same += ", with its key" if write.key else ""
        return f"{name} got no clear answer ({last.reason}). {same}: that is safe, and its success settles it. {held}"
    why = last.reason if last.outcome == "lost" else f"its repeat was refused with {last.reason}"
    return (
        f"{name}: outcome unknown ({why}). It may or may not have taken effect. "
        f"Do not repeat it, and do not report it as done. {held}"
    )


def follow_request(task: Task, op: Operation, body: ev.OperationEvent, before: State) -> None:
    was_missed = op.missed
    if isinstance(body, ev.AttemptStarted | ev.ReplyMissed):
        op.missed = isinstance(body, ev.ReplyMissed)
    is_own_return = isinstance(body, ev.OperationConfirmed) and (body.evidence is None or body.already_done)
    is_news = op.has_acted and op.state != before and (op.missed or not is_own_return)
    if is_news or (op.missed and not was_missed) or (isinstance(body, ev.OperationResolved) and op.state == "unknown"):
        miss(task, [op])
    if op.state == "failed" and before == "unknown" and not op.partly:
        _forget(task, lambda each: each is op)
    if op.write is not None and not is_news and (news := _news(task, op, op.write, body, before)):
        if op.state != "unknown" and before == "attempted" and (op.state == "failed" or len(op.attempts) == 1):
            _tell(task, Payload(news))
        else:
            task.note(news)


def _news(task: Task, op: Operation, write: Write, body: ev.OperationEvent, before: State) -> str | None:
    name = memory.call_text(op)
    match body:
        case ev.ApprovalGranted() if write.method == CONNECT:
            return f"{name} is approved. Run the same command again."
        case ev.ApprovalGranted():
            return f"{name} is approved. It goes only if you send it again, exactly as before."
        case ev.ApprovalDenied():
            return denial(op)
        case ev.OperationResolved() if op.state == "unknown":
            return f"{op.reason}. {account(op)}"
    return None if write.method == CONNECT or op.state == before else _new_state(task, op, write, before)


def _new_state(task: Task, op: Operation, write: Write, before: State) -> str | None:
    name = memory.call_text(op)
    if op.state == "confirmed" and op.reason and not any(each.outcome == "lost" for each in op.attempts):
        return f"{name}: {op.reason}."
    if op.state == "failed" and before == "attempted" and MEANS in op.reason and not op.missed:
        return f"{name} did not happen ({op.reason})."
    if op.state == "confirmed" and len(op.attempts) > 1:
        return f"{name} is now known to have happened, once."
    if op.state == "failed" and (before == "unknown" or op.missed):
        return f"{name} is now known not to have happened: {op.reason}." + (
            "" if write.refs else " You may send it again."
        )
    # A client may retry many times, and the model is told only when the advice changes.
    is_first = op.state == "unknown" and sum(each.outcome == op.attempts[-1].outcome for each in op.attempts) == 1
    return _doubt(task, op, write) if is_first else None


def _miss_requests(task: Task, command: Operation, *also: Operation) -> None:
    miss(task, [*also, *(op for op in requests_of(task, command) if not op.missed)])


def follow_job(task: Task, command: Operation, ended: ev.JobEnded) -> None:
    """One that did not end well is apt to be started again, and its ending says nothing of what it had sent."""
    if ended.how == "lost":
        _miss_requests(task, command, command)
    elif ended.exit_code != 0:
        _miss_requests(task, command)
    else:
        miss(task, [op for op in requests_of(task, command) if op.state == "attempted"])


def follow_command(task: Task, op: Operation, body: ev.OperationEvent) -> None:
    match body:
        case ev.OperationUnknown() | ev.ReplyMissed():
            _miss_requests(task, op)
        case ev.CommandReached() if (job := task.ledger.job_of(op)) and job.ended and job.ended.how == "lost":
            miss(task, [op])  # it was made while the task had no lease
        case ev.OperationResolved() if body.verdict == "not-happened":
            _forget(task, lambda each: each is op)
        case ev.OperationResolved():
            miss(task, [op])
        case ev.OperationConfirmed() if body.evidence is not None and task.ledger.job_of(op) is None:
            miss(task, [op])
        case ev.OperationConfirmed() if op.repeat_of:
            forget_repeated(task, op)


def forget_repeated(task: Task, command: Operation) -> None:
    """What it has done again on purpose, with a result that the model now has."""
    writes = [op.write for op in requests_of(task, command) if op.write and op.state == "confirmed"]
    again = {op.id for write in writes for op in on_route(task, write) if is_named(op, command.repeat_of)}
    reached = {address.name: address for address in (*command.connections, *(each.address for each in writes))}
    up_to = _meant_up_to(task, command)
    for op in task.ledger.unheard.get(COMMANDS, ()):
        if place(op) <= up_to and any(map(op.touches, reached.values())):
            again.add(op.id)
    _forget(task, lambda op: op.id in again)


def _forget(task: Task, is_it: Callable[[Operation], bool]) -> None:
    kept = {route: [op for op in ops if not is_it(op)] for route, ops in task.ledger.unheard.items()}
    task.ledger.unheard = {route: ops for route, ops in kept.items() if ops}
