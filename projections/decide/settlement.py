"""The contract table as one decision: what does an operation whose outcome was lost need next?"""

import hashlib
import math
from collections.abc import Callable

from msgspec import Struct, structs

from deadreckon.projections.state import batches
from deadreckon.projections.state.operation import Attempt, Lookup, Operation
from deadreckon.schemas.contracts import Contract, Effect
from deadreckon.schemas.values import Clock, Payload

RETRY_BASE_SECONDS = 0.25
RETRY_CAP_SECONDS = 60.0
LOOKUP_CAP_SECONDS = 3600.0
LOOK_BEFORE_ASKING_SECONDS = 10.0
LOOKUP_TRIES = 3
# With the pauses between them, these outlast an outage of several minutes.
LAST_CHECK_TRIES = 9

_EFFECTS: tuple[Effect, ...] = ("none", "workspace", "external")


class Resend(Struct, frozen=True):
    reason: str
    until: float | None = None


class LookUp(Struct, frozen=True):
    reason: str


class WaitUntil(Struct, frozen=True):
    at: float
    reason: str
    verdict_at: float | None = None
    """When the waiting is expected to be over, if more than this one timer lies ahead."""


class AskPerson(Struct, frozen=True):
    reason: str
    look_again_at: float | None = None


class Confirm(Struct, frozen=True):
    receipt: Payload
    evidence: str


class Fail(Struct, frozen=True):
    evidence: str


Step = Resend | LookUp | WaitUntil | AskPerson | Confirm | Fail


def weaker(a: Contract, b: Contract) -> Contract:
    """Only what both contracts promise."""

    def both(pick: Callable[[float, float], float], x: float | None, y: float | None) -> float | None:
        return None if x is None or y is None else pick(x, y)

    return structs.replace(
        a,
        effect=max(a.effect, b.effect, key=_EFFECTS.index),
        key_ttl=both(min, a.key_ttl, b.key_ttl),
        lookup=a.lookup and b.lookup,
        settle_within=both(max, a.settle_within, b.settle_within) if a.batch == b.batch else None,
        max_pause=both(max, a.max_pause, b.max_pause),
        timeout=max(a.timeout, b.timeout),
        max_attempts=min(a.max_attempts, b.max_attempts),
        on_unknown="continue" if a.on_unknown == b.on_unknown == "continue" else "hold",
        errors=a.errors if a.errors == b.errors else (),
        error_if=b.error_if or a.error_if,
    )


def effective(op: Operation, today: Contract | None) -> Contract:
    contract = op.attempts[0].contract
    for attempt in op.attempts[1:]:
        contract = weaker(contract, attempt.contract)
    return weaker(contract, today) if today is not None else contract


def backoff(key: str, tries: int, cap: float) -> float:
    """Jittered by the operation's random key, so that every process computes the same timer from the log."""
    fraction = hashlib.sha256(f"{key}/{tries}".encode()).digest()[0] / 255
    return min(cap, RETRY_BASE_SECONDS * 3.0 ** min(tries - 1, 20)) * (0.5 + fraction / 2)


def retry_at(op: Operation) -> float:
    last = op.attempts[-1]
    delay = max(backoff(op.key, len(op.attempts), RETRY_CAP_SECONDS), last.retry_after or 0.0)
    return (last.ended_at or last.started_at) + delay


def next_step(op: Operation, today: Contract | None, now: float) -> Step | None:
    """`today` is the contract of the tool as now loaded, or None if it is gone."""
    if op.state in ("unknown", "failed") and op.receipt is not None:
        source = "found by lookup" if any(lookup.found for lookup in op.lookups) else "its result came late"
        return Confirm(op.receipt, source)
    if op.state != "unknown":
        return None
    if op.size and len(op.done) == op.size:
        return Confirm(Payload(f"all {op.size} items"), "each item was found")
    if op.external and not op.retry_allowed and not op.lost_attempts:
        return Fail("every attempt was refused, or ruled out by a person")
    if today is None:
        return AskPerson(f"the tool {op.tool} is no longer loaded")
    if op.retry_allowed:
        return Resend(f"{op.resolved_by} asked for one more attempt")
    contract = effective(op, today)
    if contract.effect != "external":
        return _run_again(op, contract, now)
    return _settle_outside_action(op, contract, now)


def _why_no_retry(op: Operation, contract: Contract) -> str | None:
    if op.halted:
        return "further attempts were stopped or denied"
    if op.partly and not op.done:
        return "a part of it happened, and the log does not say which"
    if len(op.attempts) >= contract.max_attempts:
        return f"all {len(op.attempts)} attempts are used"
    return None


def _retry(op: Operation, now: float, reason: str, until: float | None = None) -> Resend | WaitUntil:
    due = retry_at(op)
    return Resend(reason, until) if now >= due else WaitUntil(due, "backing off before the next attempt")


def _run_again(op: Operation, contract: Contract, now: float) -> Step | None:
    if op.changes_kept:
        return Fail("it was cut off and not run again, since a person kept the files. Check what it had changed.")
    if op.halted:
        return None if op.doubt_accepted else Fail("it was cut off and stopped, and it acts on nothing outside")
    if blocked := _why_no_retry(op, contract):
        return AskPerson(f"{blocked}; it may be what kills its worker")
    return _retry(op, now, "it only reads" if contract.effect == "none" else "its changes are rolled back first")


def key_deadline(op: Operation, contract: Contract) -> float | None:
    """The last moment to start a resend that will still reach the service while it knows the key."""
    if contract.key_ttl is None:
        return None
    margin = max(contract.key_ttl / 10, min(contract.timeout, contract.key_ttl / 2))
    # The service may count from a refused request too.
    first = next((attempt for attempt in op.attempts if attempt.outcome != "absent"), op.attempts[0])
    return first.started_at + contract.key_ttl - margin - op.set_back


def items_to_send(op: Operation, contract: Contract, now: float) -> tuple[int, ...]:
    """Of a batch, if not all. While the service knows the key, it must get the same request, and skips what it has."""
    if not op.done:
        return ()
    deadline = key_deadline(op, effective(op, contract))
    return op.attempts[-1].items if deadline is not None and now < deadline else batches.rest(op)


def _settle_outside_action(op: Operation, contract: Contract, now: float) -> Step:
    blocked = _why_no_retry(op, contract)
    looks = [lookup for lookup in op.lookups if lookup.after_attempt == len(op.attempts)]
    can_look = contract.lookup and op.lookups_cut_off < LOOKUP_TRIES
    if can_look and not looks:
        return LookUp("the service may have a receipt")
    deadline = key_deadline(op, contract)
    if deadline is not None and not blocked and max(now, retry_at(op)) < deadline:
        return _retry(op, now, "the service still honours its key", deadline)
    if can_look:
        return _settle_by_lookup(op, contract, looks, now)
    if contract.lookup:
        return LookUp("a person resumed the task") if op.look_now else AskPerson("its lookup may be killing its worker")
    if deadline is not None:
        return AskPerson(blocked or "the service may no longer honour its key")
    if op.write is not None:
        return AskPerson("its host has no lookup")
    return AskPerson("it was cut off" if contract.repeatable else "its tool has no key and no lookup")


def _in_terms_of(look: Lookup, at: float, clock: Clock | None, later: list[Lookup]) -> float:
    """A moment by this lookup's clock, or a time that is surely after it. `later` were recorded after that moment.

    Only a clock that nobody can set proves that time has passed, and such a clock lasts for one boot of one machine.
    """
    if look.clock is None:  # release 0.1.0 stamped none
        return at
    for time, stamp in ((at, clock), *((each.ended_at, each.clock) for each in later)):
        if stamp is not None and stamp.boot == look.clock.boot:
            return time + look.clock.offset - stamp.offset
    return look.ended_at


def _visible_by(op: Operation, attempt: Attempt, contract: Contract, look: Lookup) -> float | None:
    """When an effect of this attempt must show, by this lookup's clock. None if nothing bounds that."""
    bounds = []
    if attempt.over_at is not None:
        later = op.lookups[attempt.lookups_before_over :]
        bounds.append(_in_terms_of(look, attempt.over_at, attempt.over_clock, later))
    if contract.max_pause is not None:
        since = [each for each in op.lookups if each.after_attempt >= attempt.number]
        started_at = _in_terms_of(look, attempt.started_at, attempt.clock, since)
        bounds.append(started_at + contract.timeout + contract.max_pause)
    return min(bounds) + contract.settle_within if bounds and contract.settle_within is not None else None


def _settled_at(op: Operation, contract: Contract, look: Lookup) -> float | None:
    bounds = [_visible_by(op, attempt, contract, look) for attempt in op.lost_attempts]
    return None if None in bounds else max(bound for bound in bounds if bound is not None)


def next_look(op: Operation, looks: list[Lookup]) -> float:
    return looks[-1].ended_at + max(backoff(op.key, len(looks), LOOKUP_CAP_SECONDS), looks[-1].retry_after or 0.0)


def _settle_by_lookup(op: Operation, contract: Contract, looks: list[Lookup], now: float) -> Step:
    if (settled_at := _settled_at(op, contract, looks[-1])) is None:
        cause = "nothing bounds the lookup's lag" if contract.settle_within is None else "the attempt may still send"
        return _keep_looking(op, looks, now, looks[-1].doubt or f"an empty lookup proves nothing, since {cause}")
    conclusive = [lookup for lookup in looks if lookup.started_at >= (_settled_at(op, contract, lookup) or math.inf)]
    answered = [lookup for lookup in conclusive if lookup.error is None]
    if answered and answered[-1].doubt is None:
        nothing = "nothing more" if op.done else "nothing"
        evidence = f"a lookup found {nothing} {contract.settle_within:g} s after the attempt was over"
        blocked = _why_no_retry(op, contract)
        return Fail(f"{evidence}, and {blocked}") if blocked else _retry(op, now, evidence)
    if conclusive:  # the later ones may be from another host or boot. They prove nothing yet, but they set the pace
        return _keep_looking(op, looks[looks.index(conclusive[0]) :], now, conclusive[-1].doubt or "")
    last = looks[-1]
    due = min(next_look(op, looks), max(settled_at, last.ended_at + (last.retry_after or 0.0)))
    if now >= due or op.look_now:
        return LookUp("the service may have a receipt by now")
    return WaitUntil(due, "the service may not show it yet", max(due, settled_at))


def _keep_looking(op: Operation, looks: list[Lookup], now: float, why_unsure: str) -> Step:
    ask_at = looks[0].started_at + LOOK_BEFORE_ASKING_SECONDS
    last, due = looks[-1], next_look(op, looks)
    patient = last.started_at < ask_at
    if patient and last.retry_after is None:
        due = min(due, ask_at)
    if now >= due or op.look_now:
        return LookUp("the service may have a receipt by now")
    if patient:
        return WaitUntil(due, "the service may not show it yet", max(due, ask_at))
    return AskPerson(f"its lookup fails: {last.error}" if last.error else why_unsure, due)


def is_carried(op: Operation, now: float) -> bool:
    """Whether it is a doubt that the task carries, and that no timer and no service will ever act on."""
    if not op.doubt_accepted or op.state != "unknown" or op.owner is not None:
        return False
    contract, may_end = op.attempts[-1].contract, any(each.over_at is None for each in op.attempts)
    return not (contract.lookup or may_end or op.request) and isinstance(next_step(op, contract, now), AskPerson)


def needs_verifying(op: Operation) -> bool:
    """The network can deliver one request twice, so even a clean result is checked when the exchange ends."""
    return (
        op.state == "confirmed"
        and op.attempts[-1].outcome == "succeeded"
        and op.attempts[0].contract.lookup
        and not any(lookup.after_verdict for lookup in op.lookups)
    )
