"""The part of `advance` that stands before a command's connections and requests (COMMANDS-ACCOUNTED)."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from deadreckon.projections.decide import authority, hosts, reconciliation, replays, request_terms, settlement
from deadreckon.projections.decide.wants import Answer, Connect, Groundwork, Ready, Send
from deadreckon.projections.state import batches, clocks, memory, unheard
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.gateway import CONNECT, Address, Write

_PASS = Answer("done")
# Past this a safe repeat is held like any other, so that a client cannot retry for ever with nobody asked.
_MOST_ATTEMPTS = 100


def connect(task: Task, wanted: Connect) -> Ready:
    command, address, how = wanted.command, wanted.reaching.address, wanted.reaching.how
    if not wanted.reaching.is_past and (hindrance := _barred(task, command, address) or _keeps_from(task, wanted)):
        return hindrance
    known = command.traffic and (command.traffic.reads if how == "read" else command.traffic.connections)
    return Ready(None if address.name in (known or ()) else ev.CommandReached(command.id, address, how), answer=_PASS)


def _keeps_from(task: Task, wanted: Connect) -> Ready | None:
    """Anything may go through a connection, so whatever would hold some write there holds it."""
    command, address, policy = wanted.command, wanted.reaching.address, task.authority.policy
    if not address.name or wanted.reaching.how == "read" or wanted.is_request:
        return None
    if not hosts.is_scratch(policy, address):
        if doubt := next(_doubts_at(task, address), None):
            return _held(doubt, command)
        if earlier := unheard.unmeant(task, command, (op for op in unheard.everything(task) if op.touches(address))):
            return _rival(earlier)
    write = Write.of_connection(address)
    if hosts.needs_approval(policy, write) and not any(op.state == "confirmed" for op in _like(task, command, write)):
        return Ready(answer=Answer("connection", f"a connection to {address.name} needs approval."))
    return None


def _like(task: Task, command: Operation, write: Write) -> Iterator[Operation]:
    """It goes through all of the command's requests, so it is only for those that need approval."""
    return (op for op in unheard.requests_of(task, command) if hosts.is_same_route(op.write, write))


def send(task: Task, wanted: Send, now: float) -> Ready:
    """Ask until there is an answer. If the write may go, the answer comes with its claim."""
    command, write = wanted.command, wanted.write
    own = next((op for op in task.ledger.active.values() if op.key == wanted.key and not op.repeats), None)
    doubts = list(_doubts_at(task, write.address))
    again = next((op for op in doubts if _may_attempt(task, op) and _is_safe_repeat(task, op, write, now)), None)
    hindrance = _barred(task, command, write.address) or replays.match(task, wanted, is_in_doubt=bool(doubts))
    hindrance = hindrance or _denied_before(task, command, write)
    hindrance = hindrance or (None if again else _hindrance(task, wanted, doubts, now))
    if own is not None and (hindrance or again):
        return Ready(ev.OperationCancelled(own.id, "something came in its way before it was sent"))
    if hindrance:
        return hindrance
    if (op := own or again or _asked_before(task, command, write)) is None:
        return Ready(ev.RequestIntended(task.ledger.op_id(), wanted.key, command.id, write))
    if (op.attempts or op.approval) and clocks.is_news(task, wanted.clock):  # it may be older than it seems
        return Ready(ev.ClockStepped())
    if unapproved := authority.lacks_approval(task, op, now):
        asking = (
            None
            if authority.awaits_approval(task, op)
            else ev.ApprovalRequested(op.id, task.authority.revision, unapproved)
        )
        text = f"{memory.call_text(op)} waits for a person's approval. You will be told; do not try another way."
        return Ready(asking, answer=Answer("approval", text, op))
    return _claim(task, op, wanted)


def _claim(task: Task, op: Operation, wanted: Send) -> Ready:
    write, groundwork = wanted.write, wanted.groundwork or Groundwork()
    terms = request_terms.of(task.authority.policy, write)
    needs_groundwork = op.state == "intended" and request_terms.needs_groundwork(terms.lookup)
    if needs_groundwork and wanted.groundwork is None:
        return Ready(answer=Answer("compute", op=op))
    contract = terms.contract
    # A job's gateway outlives us, so we cannot tell when its attempt is over.
    if wanted.by_job or (needs_groundwork and groundwork.kept is None):
        contract = replace(contract, settle_within=None)
    claim = ev.AttemptStarted(
        op.id, len(op.attempts) + 1, wanted.epoch, contract, write.digest, under=wanted.command.id
    )
    claim = replace(claim, earlier=groundwork.earlier, size=len(write.items), kept=groundwork.kept)
    return Ready(claim, answer=Answer("done", op=op))


def rerun(task: Task, command: Operation, fingerprint: str) -> ev.OperationEvent | None:
    """What keeps a command from starting because the same one had connected, or could not be watched."""
    if task.wrapping.conversation is not None:  # the agent goes on from where it was
        return None

    def is_same(op: Operation) -> bool:
        has_same_words = op.fingerprint == fingerprint or op.args == command.args
        return has_same_words and not hosts.are_all_scratch(task.authority.policy, op.connections)

    unknown = [op for op in task.ledger.open.values() if op.state == "unknown" and is_same(op)]
    if doubt := next(filter(_is_doubt, unknown), None):
        return ev.HoldMet(doubt.id, command.id)
    twins = filter(is_same, task.ledger.unheard.get(unheard.COMMANDS, ()))
    if earlier := unknown[0] if unknown else unheard.unmeant(task, command, twins):
        return ev.OperationCancelled(command.id, memory.repeat_refusal(earlier), repeats=earlier.id)
    return None


def _barred(task: Task, command: Operation, address: Address) -> Ready | None:
    if hosts.is_denied(task.authority.policy, address):
        return Ready(answer=Answer("invalid", f"the policy denies {address.name}. Do not try another way."))
    job = task.ledger.job_of(command)
    is_over = job.stop_requested or job.ended is not None if job else command.halted or command.state != "attempted"
    return Ready(answer=Answer("task stopped", "its command has been stopped.")) if is_over else None


def _is_doubt(op: Operation) -> bool:
    """Unknown, and no person has chosen to leave it so."""
    return op.state == "unknown" and not (op.resolved_by and op.doubt_accepted)


def _doubts_at(task: Task, address: Address) -> Iterator[Operation]:
    """With the requests that are under way, if nobody waits for them or they repeat an unknown one."""

    def is_unsure(op: Operation) -> bool:
        if op.state == "attempted" and op.write is not None:
            return op.missed or op.in_doubt or not task.holds(op.attempts[-1].epoch)
        return _is_doubt(op)

    return (op for op in task.ledger.open.values() if is_unsure(op) and op.touches(address))


def _held(doubt: Operation, command: Operation) -> Ready:
    name = memory.call_text(doubt)
    if doubt.state == "attempted":
        return Ready(answer=Answer("verdict", f"{name} is still under way. You will be told how it ends.", doubt))
    text = f"it is held, since the outcome of {name} is unknown. You will be told when that is settled."
    return Ready(None if doubt.in_the_way else ev.HoldMet(doubt.id, command.id), answer=Answer("person", text, doubt))


def _rival(earlier: Operation) -> Ready:
    return Ready(answer=Answer("rival", unheard.account(earlier), earlier))


def _hindrance(task: Task, wanted: Send, doubts: list[Operation], now: float) -> Ready | None:
    command, write = wanted.command, wanted.write
    if doubt := next((op for op in doubts if not _are_pushes_to_one_place(op.write, write)), None):
        return _held(doubt, command)
    if hosts.is_push(write.method, write.path):
        return None
    for op in task.ledger.open.values():
        is_same = op.state == "unknown" and op.fingerprint == write.digest and hosts.is_same_route(op.write, write)
        if is_same and not _is_safe_repeat(task, op, write, now):
            return Ready(answer=Answer("rival", memory.repeat_refusal(op), op))
    on_route = (op for op in unheard.on_route(task, write) if not _is_the_rest(op, write))
    if like_it := [op for op in on_route if not _is_safe_repeat(task, op, write, now)]:
        latest = max(like_it, key=unheard.place)
        return None if unheard.is_named(latest, command.repeat_of) else _rival(latest)
    of_jobs = (op for op in unheard.of_jobs_across_a_stop(task, command) if hosts.is_same_route(op.write, write))
    if earlier := next((op for op in of_jobs if not _is_safe_repeat(task, op, write, now)), None):
        return _rival(earlier) if earlier.has_acted else _held(earlier, command)
    connected = (op for op in task.ledger.unheard.get(unheard.COMMANDS, ()) if op.touches(write.address))
    return _rival(earlier) if (earlier := unheard.unmeant(task, command, connected)) else None


def _is_the_rest(op: Operation, write: Write) -> bool:
    """Of a batch that happened in part. An item that it did not have may be one that happened, in other words."""
    if op.state != "failed" or op.write is None or not write.items or len(op.write.items) != op.size:
        return False
    return Counter(write.items) <= Counter(op.write.items[item - 1] for item in batches.rest(op))


def _denied_before(task: Task, command: Operation, write: Write) -> Ready | None:
    """A job that tries again and again would otherwise ask a person for ever."""
    if not hosts.needs_approval(task.authority.policy, write):
        return None
    denied = next((op for op in _like(task, command, write) if op.was_denied), None)
    return Ready(answer=Answer("invalid", unheard.denial(denied), denied)) if denied else None


def _are_pushes_to_one_place(earlier: Write | None, write: Write) -> bool:
    """Each names the commit that it replaces, so the server lets only one of two through."""
    return hosts.is_push(write.method, write.path) and hosts.is_same_route(earlier, write)


def _may_attempt(task: Task, op: Operation) -> bool:
    is_ours = op.owner is None and op.id not in task.ledger.lost
    return op.state == "unknown" and is_ours and len(op.attempts) < _MOST_ATTEMPTS


def _is_safe_repeat(task: Task, op: Operation, write: Write, now: float) -> bool:
    if op.write is None or not hosts.is_same_route(op.write, write) or op.write.key != write.key:
        return False
    is_identical = op.write.digest == write.digest
    if is_identical and hosts.is_idempotent(task.authority.policy, write):
        return True
    if request_terms.of(task.authority.policy, op.write).is_idempotent:
        is_repeat = is_identical
    else:  # our own key goes only with a further attempt, and only an unknown operation has one
        is_repeat = write.key is not None or (is_identical and _may_attempt(task, op))
    if op.approval is not None and not is_identical:  # if the first never arrived, this would go in its place
        return False
    today = reconciliation.in_force(task, op, reconciliation.contract_today(task, op))
    deadline = settlement.key_deadline(op, settlement.effective(op, today))
    return is_repeat and deadline is not None and now < deadline


def _asked_before(task: Task, command: Operation, write: Write) -> Operation | None:
    """The request that a person has approved, or else one like it that they have yet to answer."""

    def is_it(op: Operation) -> bool:
        assert op.write is not None
        # A form's boundary differs each time, so the same command with a body of the same size will do.
        asker = task.ledger.operations[op.parent or op.id]
        is_form = asker.fingerprint == command.fingerprint and op.write.size == write.size and not write.refs
        is_form = is_form and (op.write.fits, op.write.items) == (write.fits, write.items)
        if op.write.digest == write.digest and write.method != CONNECT:
            return True
        # Unless a file has changed, or that command sent several there, of which this may be another.
        is_edited = next(reversed(task.files.snapshots), 0) > asker.result_n
        return is_form and not is_edited and not any(each.attempts for each in _like(task, asker, write))

    asked = [
        op for op in task.ledger.active.values() if authority.is_promised(op) and hosts.is_same_route(op.write, write)
    ]
    return next(filter(is_it, asked), None) or next((op for op in asked if authority.awaits_approval(task, op)), None)
