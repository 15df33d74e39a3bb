"""Operations: their states, their attempts, and what is known about them."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field

from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.gateway import Address, Write
from deadreckon.schemas.values import Clock, Image, Payload
from deadreckon.schemas.wording import noted

State = Literal["intended", "attempted", "confirmed", "failed", "unknown", "cancelled"]
AttemptState = Literal["open", "succeeded", "refused", "lost", "absent"]
Note = Callable[[str, str], None]

RESULTS = ev.OperationConfirmed, ev.OperationFailed, ev.OperationUnknown, ev.AttemptRefused
_FINDINGS = *RESULTS, ev.EvidenceRecorded, ev.LookupFinished

_AFTER_A_CLAIM = ev.StepOrdered, ev.LookupFinished, ev.DoubtCarried, ev.CommandReached, ev.ReplyMissed

BY_HAND = "hand"
"""In `undone_by`, in place of an operation's id."""

Trigger = Literal["claimed", "cancelled", "confirmed", "failed", "lost", "deferred", "doubted"]

# An event whose trigger is not listed for the state is refused. A refusal that invites a retry, such as a 429, defers
# an operation. It is doubted when a gap in the log may hide an attempt.
TRANSITIONS: dict[State, dict[Trigger, State]] = {
    "intended": {"claimed": "attempted", "cancelled": "cancelled", "doubted": "unknown"},
    "attempted": {"confirmed": "confirmed", "failed": "failed", "lost": "unknown", "deferred": "intended"},
    "unknown": {"confirmed": "confirmed", "failed": "failed", "claimed": "attempted", "doubted": "unknown"},
    "failed": {"confirmed": "confirmed"},
    "confirmed": {},
    "cancelled": {"doubted": "unknown"},
}


class Attempt(Struct, gc=False):
    number: int
    started_at: float
    epoch: int
    worker: str
    contract: Contract
    outcome: AttemptState = "open"
    reason: str = ""
    ended_at: float | None = None
    over_at: float | None = None
    """When its code was known to have stopped. Until then it may still send."""
    retry_after: float | None = None
    clock: Clock | None = None
    over_clock: Clock | None = None
    lookups_before_over: int = 0
    """How many its operation had had by `over_at`."""
    items: tuple[int, ...] = ()
    """Of a batch, if it sent only some."""


class Lookup(Struct, frozen=True):
    started_at: float
    ended_at: float
    found: int
    error: str | None
    retry_after: float | None
    after_attempt: int
    after_verdict: bool
    clock: Clock | None = None
    doubt: str | None = None


class Evidence(Struct, frozen=True):
    at: float
    kind: str
    actor: str
    text: str


class Approval(Struct, frozen=True):
    approver: str
    revision: int
    expires_at: float
    granted_at: float = 0.0


class Traffic(Struct):
    """What a command, or the job that it started, has done outside. Addresses are by name."""

    reads: dict[str, Address] = field(default_factory=dict)
    connections: dict[str, Address] = field(default_factory=dict)
    requests: dict[str, None] = field(default_factory=dict)
    """Their ids, in order."""


class Operation(Struct, gc=False):
    id: str
    key: str
    tool: str
    args: Payload
    actor: str
    intended_at: float
    turn: int | None = None
    repeat_of: str | None = None
    repeats: str | None = None
    """The operation for whose sake the repeat guard refused it."""
    undoes: str | None = None
    undone_by: str | None = None
    revokes: bool = False
    """It withdraws the tool's access, and is no call of the tool."""
    name: str | None = None
    """What the task's own loop calls it."""
    epoch: int = 0
    """Of the lease under which that loop called it."""
    digest: str = ""
    batch: str | None = None
    """The map that it is an item of."""
    guarded: bool = True
    owner: str | None = None
    """The task that it was inherited from, which alone may attempt or undo it."""
    rank: int = 0
    """Its place among those that were inherited with it."""
    state: State = "intended"
    changed_at: float = 0.0
    changed_n: int = 0
    intended_n: int = 0
    claimed_n: int = 0
    """The position of its last claim."""
    claim_request: str | None = None
    """The id of the command that made that claim, if a worker outside did."""
    reason: str = ""
    fingerprint: str | None = None
    aliases: tuple[str, ...] = ()
    defaults: Payload | None = None
    set_back: float = 0.0
    """By how much clocks have been set back since its first attempt. Its key is that much older than it seems."""
    attempts: list[Attempt] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    receipt: Payload | None = None
    images: tuple[Image, ...] = ()
    by_word_alone: bool = False
    """A person confirmed it and gave no receipt, so their note stands in for one."""
    changes_kept: bool = False
    """It was cut off, and a person chose to keep what it had done to the workspace."""
    printed: Payload | None = None
    order: ev.Order | None = None
    asked: bool = False
    look_now: bool = False
    lookups_cut_off: int = 0
    request: ev.ApprovalRequested | None = None
    requested_at: float = 0.0
    approval: Approval | None = None
    retry_allowed: bool = False
    halted: bool = False
    """A stop, a denial or an accepted doubt forbids further attempts, short of a person's retry."""
    resolved_by: str | None = None
    doubt_accepted: bool = False
    duplicates_seen: int = 0
    """How many duplicates a person has taken note of."""
    result_text: str | None = None
    """The result that the model gets. It never changes; later news comes as a note."""
    result_is_error: bool = False
    result_n: int = 0
    traffic: Traffic | None = None
    write: Write | None = None
    """It is a command's request, and no call of a tool."""
    parent: str | None = None
    """The command that last sent it."""
    missed: bool = False
    """The model has not had this request's reply from its command."""
    in_the_way: bool = False
    """Its being unknown has kept a command from something."""
    earlier: ev.EarlierListing | None = None
    kept: Payload | None = None
    """Of a request, the arguments that its lookup needs."""
    size: int = 0
    """How many items it has, if its tool takes a batch that is not atomic."""
    done: frozenset[int] = frozenset()
    """The items that a lookup or a person found while its outcome was not known."""
    partly: bool = False
    """At least a part of it happened."""
    unsure_n: int = 0
    """The position from which its caller could not know how it ended."""
    told_n: int = 0
    """The position at which its caller then learnt that it had happened."""
    reworded: bool = False
    """The repeat guard refused it, though it is not identical to the operation that it may repeat."""

    @property
    def has_acted(self) -> bool:
        return self.state == "confirmed" or (self.partly and self.state in ("failed", "cancelled"))

    @property
    def was_sent_in_parts(self) -> bool:
        return any(attempt.items and attempt.outcome != "refused" for attempt in self.attempts)

    @property
    def sent_since(self) -> float:
        """No effect of it is older."""
        return next((each.started_at for each in self.attempts if each.outcome != "refused"), self.intended_at)

    @property
    def connections(self) -> list[Address]:
        return list(self.traffic.connections.values()) if self.traffic else []

    def touches(self, address: Address) -> bool:
        """Whether it is a request to this address, or a command that connected to it."""
        return any(each.meets(address) for each in ([self.write.address] if self.write else self.connections))

    @property
    def was_denied(self) -> bool:
        return self.approval is None and any(each.kind == "denial" for each in self.evidence)

    def note_reached(self, address: Address, how: Literal["read", "connection"] = "connection") -> None:
        self.traffic = self.traffic or Traffic()
        (self.traffic.reads if how == "read" else self.traffic.connections)[address.name] = address

    @property
    def starts_child(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].contract.starts_child

    @property
    def took_no_message(self) -> bool:
        """It is a `receive` that was cut off. Only its commit takes one."""
        return self.state == "unknown" and self.attempts[-1].contract.role == "receive"

    @property
    def by_person(self) -> bool:
        return self.undoes is not None or self.revokes

    @property
    def title(self) -> str:
        if self.write is not None:
            return f"{self.write.method} {self.write.url}"
        return f"{'undo of ' if self.undoes else 'revoke of ' if self.revokes else ''}{self.tool}"

    @property
    def external(self) -> bool:
        for attempt in self.attempts:  # noqa: SIM110  (a generator takes four times as long)
            if attempt.contract.effect == "external":
                return True
        return False

    @property
    def lost_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == "lost"]

    @property
    def was_retried(self) -> bool:
        """Whether an attempt has followed a person's word that the earlier ones had no effect."""
        return any(each.outcome == "absent" for each in self.attempts) and self.attempts[-1].outcome != "absent"

    @property
    def decisions(self) -> list[Evidence]:
        return [each for each in self.evidence if each.kind in ("person", "approval", "denial")]

    @property
    def in_doubt(self) -> bool:
        """Whether an attempt before the current one may have acted outside."""
        earlier = self.attempts[:-1] if self.state == "attempted" else self.attempts
        return self.external and any(attempt.outcome in ("lost", "succeeded") for attempt in earlier)

    @property
    def under_one_key(self) -> bool:
        """Whether every attempt began while the service honoured the first one's key."""
        first = self.attempts[0].started_at - self.set_back
        return all(a.contract.key_ttl is not None and a.started_at < first + a.contract.key_ttl for a in self.attempts)

    @property
    def duplicates(self) -> int:
        """How many effects beyond the first there is evidence of."""
        if len(self.attempts) < 2 and not self.lookups:
            return 0
        if not self.external or self.owner is not None:  # its owner answers for them
            return 0
        once = self.write is not None or self.under_one_key  # a request is repeated only where that is safe
        returned = 1 if once else sum(attempt.outcome == "succeeded" for attempt in self.attempts)
        return max(1, returned, *(lookup.found for lookup in self.lookups)) - 1


def trigger_of(op: Operation, body: ev.OperationEvent) -> Trigger | None:
    """None if this event leaves the operation in its state."""
    match body:
        case ev.AttemptStarted():
            return "claimed"
        case ev.AttemptRefused():
            return "lost" if op.in_doubt else "deferred"
        case ev.OperationResolved(verdict="happened") if op.duplicates:
            return None if op.state == "confirmed" else "confirmed"  # a person takes note of the duplicate
        case ev.OperationConfirmed() | ev.OperationResolved(verdict="happened"):
            return "confirmed"
        case ev.OperationFailed() | ev.OperationResolved(verdict="not-happened" | "partly", retry=False):
            return "failed"
        case ev.OperationUnknown():
            return "lost"
        case ev.OperationCancelled():
            return "cancelled"
        case ev.ApprovalDenied() if op.state == "intended":
            return "cancelled"
    return None


def objection(op: Operation, body: ev.OperationEvent) -> str | None:
    """Why this event cannot follow, or None if it can."""
    trigger = trigger_of(op, body)
    if trigger is not None and trigger not in TRANSITIONS[op.state]:
        return f"{op.id} is {op.state}, and cannot be {trigger}"
    match body:
        case ev.AttemptStarted() if op.owner is not None:
            return f"{op.id} is inherited, and only {op.owner} may attempt it"
        case ev.AttemptStarted() if body.attempt != len(op.attempts) + 1:
            return f"{op.id} has had {len(op.attempts)} attempts, so attempt {body.attempt} is not the next"
        case ev.EvidenceRecorded() if not 1 <= body.attempt <= len(op.attempts):
            return f"{op.id} has no attempt {body.attempt}"
        case ev.OperationFailed() if op.state == "attempted" and op.in_doubt:
            return f"UNKNOWN-STAYS: a refusal of the retry of {op.id} says nothing about its earlier attempts"
        case ev.OperationResolved() if op.state not in ("unknown", "failed") and not op.duplicates:
            return f"{op.id} is {op.state}, so there is nothing to resolve"
        case ev.UndoneByHand() if op.state != "confirmed":
            return f"{op.id} is {op.state}, so there is nothing to undo"
        case ev.HoldMet() if op.state != "unknown":
            return f"{op.id} is {op.state}, so it holds nothing"
        case ev.OperationEvent() if isinstance(body, _AFTER_A_CLAIM) and not op.attempts:
            return f"{op.id} was never attempted"
    return None


def evolve(op: Operation, body: ev.OperationEvent, at: float, actor: str, worker: str, clock: Clock | None) -> None:
    trigger = trigger_of(op, body)

    def note(kind: str, text: str) -> None:
        op.evidence.append(Evidence(at, kind, actor, text))

    if isinstance(body, ev.AttemptStarted):
        op.attempts.append(Attempt(body.attempt, at, body.epoch, worker, body.contract, clock=clock, items=body.items))
        op.earlier, op.size = body.earlier or op.earlier, op.size or body.size
        op.kept = body.kept or op.kept
        if body.attempt == 1:
            op.aliases, op.defaults = body.aliases, op.defaults or body.defaults
        op.fingerprint, op.reason = body.fingerprint, ""
    elif isinstance(body, _FINDINGS):
        _take_finding(op, body, at, clock, note)
    else:
        _take_decision(op, body, at, actor, note)
    if trigger is not None:
        _move(op, trigger, at)
        op.asked = False


def _move(op: Operation, trigger: Trigger, at: float) -> None:
    op.state, op.changed_at = TRANSITIONS[op.state][trigger], at
    op.order, op.request, op.retry_allowed, op.in_the_way = None, None, False, False


def _take_finding(op: Operation, body: ev.OperationEvent, at: float, clock: Clock | None, note: Note) -> None:
    """What an attempt or a lookup has shown."""
    match body:
        case ev.AttemptRefused():
            _end_attempt(op, "refused", at, clock, body.reason, retry_after=body.retry_after)
            note("refusal", f"attempt {len(op.attempts)} was refused: {body.reason}")
        case ev.OperationConfirmed():
            _end_attempt(op, "refused" if body.already_done else "succeeded", at, clock, "")
            if op.state == "unknown" and body.evidence is None and op.attempts:  # under a lease that was regained
                op.attempts[-1].outcome = "succeeded"
            op.receipt, op.reason, op.images = body.receipt, body.evidence or "", body.images
            if body.evidence:
                note("verdict", body.evidence)
        case ev.OperationFailed():
            if op.state == "unknown":
                note("verdict", body.reason)
            _end_attempt(op, "refused", at, clock, body.reason)
            op.partly = op.partly or body.partly
        case ev.OperationUnknown():
            _end_attempt(op, "lost", at, clock, body.reason, over=body.over, retry_after=body.retry_after)
            note("lost", f"attempt {len(op.attempts)}: {body.reason}")
        case ev.EvidenceRecorded(kind="output"):
            op.printed = body.content
        case ev.EvidenceRecorded():
            _learn_late(op, body, at, clock)
            note(f"late_{body.kind}", f"attempt {body.attempt} ended with this {body.kind}: {body.content.text[:500]}")
        case ev.LookupFinished():
            _take_lookup(op, body, at, clock)
            note("lookup", _what_it_found(op, body))


def _take_lookup(op: Operation, body: ev.LookupFinished, at: float, clock: Clock | None) -> None:
    place = len(op.attempts), op.state in ("confirmed", "failed"), clock, body.doubt
    op.lookups.append(Lookup(body.started.timestamp(), at, body.found, body.error, body.retry_after, *place))
    op.order, op.look_now, op.lookups_cut_off = None, False, 0
    if body.receipts and op.receipt is None:
        op.receipt = body.receipts[0]
    if body.items and op.state != "confirmed":
        _note_done(op, body.items)


def _note_done(op: Operation, items: tuple[int, ...]) -> None:
    op.done, op.partly = op.done | {item for item in items if 0 < item <= op.size}, True


def _what_it_found(op: Operation, body: ev.LookupFinished) -> str:
    if body.error:
        return f"the lookup failed: {body.error}"
    part = f"{len(body.items)} of its {op.size} items" if body.items else "nothing"
    seen = ", ".join(receipt.text[:200] for receipt in body.receipts) or part
    return f"the lookup found {seen}" + (f" for sure: {body.doubt}" if body.doubt else "")


def _take_decision(op: Operation, body: ev.OperationEvent, at: float, actor: str, note: Note) -> None:
    match body:
        case ev.OperationCancelled():
            op.reason, op.repeats, op.reworded = body.reason, body.repeats, body.reworded is not None
        case ev.OperationResolved():
            _resolve(op, body, actor)
            verdict = f"{body.verdict}, and asked for a retry" if body.retry else body.verdict
            note("person", noted(f"{actor} resolved it as {verdict}", body.note))
        case ev.UndoneByHand():
            op.undone_by, op.duplicates_seen = op.undone_by or BY_HAND, op.duplicates
            note("person", f"{actor} undid it by hand: {body.note}")
        case ev.DoubtCarried():
            op.doubt_accepted, op.resolved_by = True, None  # a person who asked for a retry has not seen this doubt
        case ev.CommandReached():
            op.note_reached(body.address, body.how)
        case ev.HoldMet():
            op.in_the_way, op.doubt_accepted, op.asked = True, False, False
            note("hold", f"it held {body.by}")
        case ev.StepOrdered():
            op.lookups_cut_off += op.order == body.step == "lookup"  # a last check, whose process did not come back
            op.order = body.step
            op.asked = op.asked or body.step == "ask"
        case ev.ApprovalRequested():
            op.request, op.requested_at, op.approval = body, at, None
            op.defaults = op.defaults or body.defaults
        case ev.ApprovalGranted():
            op.request, op.approval = None, Approval(actor, body.revision, body.expires.timestamp(), at)
            note("approval", noted(f"approved by {actor}", body.note))
        case ev.ApprovalDenied():
            op.request, op.approval, op.halted, op.retry_allowed = None, None, True, False
            op.reason = noted(f"denied by {actor}", body.note)
            note("denial", op.reason)


def _end_attempt(
    op: Operation,
    outcome: AttemptState,
    at: float,
    clock: Clock | None,
    reason: str,
    *,
    over: bool = True,
    retry_after: float | None = None,
) -> None:
    op.reason = reason
    if op.state != "attempted":
        return
    attempt = op.attempts[-1]
    attempt.ended_at, attempt.reason, attempt.retry_after = at, reason, retry_after
    if attempt.outcome == "open":  # evidence may have come before the commit
        attempt.outcome = outcome
    if over and attempt.over_at is None:
        note_over(op, attempt, at, clock)


def note_over(op: Operation, attempt: Attempt, at: float, clock: Clock | None) -> None:
    attempt.over_at, attempt.over_clock, attempt.lookups_before_over = at, clock, len(op.lookups)


def _learn_late(op: Operation, body: ev.EvidenceRecorded, at: float, clock: Clock | None) -> None:
    attempt = op.attempts[body.attempt - 1]
    note_over(op, attempt, at, clock)
    if not op.external:
        return  # ONE-COMMIT: such a result is worth nothing without the files that it describes
    # A command's result is of that kind too. It may tell of a failure, and its requests answer for themselves.
    if body.kind == "receipt" and not attempt.contract.accounted:
        attempt.outcome = "succeeded"
        op.receipt = op.receipt or body.content
    elif body.kind == "refusal":
        attempt.outcome = "refused"


def _resolve(op: Operation, body: ev.OperationResolved, actor: str) -> None:
    op.resolved_by, op.order, op.request, op.in_the_way = actor, None, None, False
    op.reason = noted(f"{actor} resolved it as {body.verdict}", body.note)
    op.retry_allowed, op.duplicates_seen = body.retry, op.duplicates
    if body.verdict == "happened":
        op.by_word_alone = op.receipt is None and body.receipt is None
        op.receipt = op.receipt or body.receipt or Payload(op.reason)
    elif body.verdict == "unknown":
        op.doubt_accepted = op.halted = True
    else:
        if body.verdict == "partly":
            _note_done(op, body.items)
        for attempt in op.lost_attempts:
            attempt.outcome = "absent"
        if body.retry:
            op.halted = op.doubt_accepted = op.asked = False


def cast_doubt(op: Operation, contract: Contract, since: float, reason: str, at: float, actor: str) -> None:
    """Suppose an attempt that a gap in the log may hide."""
    op.attempts.append(Attempt(len(op.attempts) + 1, since, 0, "", contract, "lost", reason, at))
    _move(op, "doubted", at)
    op.reason = reason
    op.evidence.append(Evidence(at, "lost", actor, reason))
