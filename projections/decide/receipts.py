"""Lookups by content: which entries of a listing are this operation's receipts.

An entry counts if it matches, is new, and is no other operation's. One that may or may not be ours is neither a
receipt nor a sign of absence (UNKNOWN-STAYS).
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from deadreckon.projections.decide import listings
from deadreckon.projections.decide.error_meanings import parsed
from deadreckon.projections.decide.listings import Entry
from deadreckon.projections.decide.matching import Search, Sought
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import limits

Age = Literal["older", "new", "unsure"]

_CLOSE_SECONDS = 2.0


class Rival(NamedTuple):
    """Another operation, whose receipts may be in the list."""

    sought: Sequence[Sought]
    scope: str
    receipt: Any


class Findings(NamedTuple):
    found: int
    """How often it took effect. For a batch, the item that did so most often."""
    receipts: list[Any]
    """For each item that was found."""
    items: tuple[int, ...]
    doubt: str | None


def _may_own(other: Operation, op: Operation) -> bool:
    """Whether it may have a receipt that was not in this operation's earlier listing."""
    if other is op or other.earlier is None or not (other.has_acted or other.state in ("attempted", "unknown")):
        return False
    lag = other.attempts[0].contract.settle_within
    has_looked = op.earlier is not None and op.earlier.seen is not None
    return not (other.has_acted and has_looked and lag is not None and other.changed_at + lag < op.sent_since)


def alike(task: Task, op: Operation, wanted: Search) -> list[Operation]:
    """The rivals whose receipts look just the same."""
    found = {each.id: each for kind in wanted.kinds for each in task.ledger.by_likeness.get(kind.likeness, ())}
    return [] if wanted.by_key else [other for other in found.values() if _may_own(other, op)]


def akin(task: Task, op: Operation, wanted: Search, so_far: Findings) -> list[Operation]:
    """Other calls of its tool, whose receipts may fit it too. They are many, so only if that could change something."""
    is_at_stake = so_far.found > 1 or (op.state != "confirmed" and bool(so_far.items or so_far.doubt))
    others = task.ledger.operations.values() if is_at_stake and not wanted.by_key else ()
    return [other for other in others if other.title == op.title and _may_own(other, op)]


def owned(op: Operation, sought: Sequence[Sought | None]) -> list[Sought]:
    """A batch that ended in part has no receipts for its other items, which a later operation may send."""
    is_part = op.state == "failed" and bool(op.done)
    return [each for item, each in enumerate(sought, 1) if each is not None and (item in op.done or not is_part)]


def _ids_in(receipt: Any, name: str, depth: int = 0, *, is_id: bool = True) -> Iterator[str]:
    """The values of fields with that name, however deep, and each word that could be an id."""
    if depth > limits.NESTING_LEVELS:
        return
    if isinstance(receipt, dict | list):
        parts = receipt.items() if isinstance(receipt, dict) else ((name if is_id else "", each) for each in receipt)
        for key, each in parts:
            yield from _ids_in(each, name, depth + 1, is_id=key == name)
        return
    if is_id:
        yield str(receipt)
    if isinstance(receipt, str):
        yield from (word for word in re.findall(r"\w(?:[\w.@-]*\w)?", receipt) if not word.replace(".", "").isdecimal())
        if not isinstance(inner := parsed(receipt), str):
            yield from _ids_in(inner, name, depth + 1, is_id=False)


class _Claimant(NamedTuple):
    sought: Sought
    number: int
    named: set[Entry]
    """The entries that fit it, and whose ids are in its receipt."""
    is_elsewhere: bool


class _Sieve:
    def __init__(self, op: Operation, wanted: Search, listing: Sequence[Any], others: Sequence[Rival]) -> None:
        self._op, self._wanted, self.entries = op, wanted, listings.entries_of(wanted, listing)
        self._seen = None if op.earlier is None or op.earlier.seen is None else set(op.earlier.seen)
        self._has_lost_some = bool((self._seen or set()) - {entry.id for entry in self.entries})
        self._by_id = {entry.own_id: entry for entry in self.entries if entry.own_id is not None}
        self._claimants = [each for rival in others for each in self._claims_of(rival)]
        self._taken: set[Entry] = set()
        self._left: dict[str, dict[Entry, bool | None]] = {}
        """By likeness, what may be its receipt and was not counted."""

    def _claims_of(self, rival: Rival) -> Iterator[_Claimant]:
        name = (self._wanted.matching.id or "id").rpartition(".")[2]
        in_receipt = {self._by_id[each] for each in _ids_in(rival.receipt, name) if each in self._by_id}
        counts = Counter(each.likeness for each in rival.sought)
        for kind in {each.likeness: each for each in rival.sought}.values():
            named = {entry for entry in in_receipt if entry.fits(kind) is not False}
            count = counts[kind.likeness]
            yield _Claimant(kind, count, named if len(named) <= count else set(), rival.scope != self._wanted.scope)

    def _age(self, entry: Entry) -> Age:
        if self._wanted.by_key:
            return "new"
        if self._seen is not None and entry.id in self._seen:
            # With no `match` it may be a state, which our attempt would have left as it was.
            return "older" if self._wanted.matching.match else "unsure"
        if entry.span is not None and (by_time := self._age_by_time(*entry.span)):
            return by_time
        may_have_changed = entry.own_id is None and self._has_lost_some
        return "unsure" if self._seen is None or may_have_changed else "new"

    def _age_by_time(self, earliest: float, latest: float) -> Age | None:
        op, skew = self._op, self._wanted.matching.clock_skew
        lag = op.attempts[0].contract.settle_within or math.inf
        if latest + skew < op.sent_since:
            # If it is this old and the earlier listing lacked it, the service's clock is not what we think.
            return "unsure" if self._seen is not None and latest + skew + lag < op.sent_since else "older"
        over_at = max(attempt.over_at or math.inf for attempt in op.attempts)
        if latest + _CLOSE_SECONDS < op.sent_since or earliest - skew > over_at + lag:
            return "unsure"
        return "new" if earliest + 1 + _CLOSE_SECONDS >= op.sent_since else None

    def reaches_back(self) -> bool:
        """By its times, to before the attempt."""
        return any(entry.span and self._age_by_time(*entry.span) == "older" for entry in self.entries)

    def sift(self, sought: Sought, needed: int) -> list[Entry]:
        fitting = {entry: fits for entry in self.entries if (fits := entry.fits(sought)) is not False}
        fitting = {entry: fits for entry, fits in fitting.items() if self._age(entry) != "older"}
        unnamed = 0
        for other in self._claimants if fitting else ():
            if other.is_elsewhere:  # another place may count its ids anew
                unnamed += sum(bool(fitting.get(entry)) for entry in other.named)
                continue
            fitting = {entry: fits for entry, fits in fitting.items() if entry not in other.named}
            may_be_its = sum(bool(fits and entry.fits(other.sought)) for entry, fits in fitting.items())
            unnamed += min(other.number - len(other.named), may_be_its)
        new = (each for each, fits in fitting.items() if fits and self._age(each) == "new" and each not in self._taken)
        ours = sorted(new, key=lambda entry: entry.span or ())[unnamed:]
        self._taken.update(ours[:needed])
        if len(ours) < needed:
            self._left[sought.likeness] = {e: fits for e, fits in fitting.items() if e not in ours or e.is_repeated}
        return ours

    def doubt(self) -> str | None:
        """Why the receipts that it lacks are not known to be absent."""
        left = [(e, fits) for each in self._left.values() for e, fits in each.items() if fits or e not in self._taken]
        if not all(fits for _, fits in left):
            return "an entry may be its receipt, but it or the call lacks a field of `match`, or has other words in it"
        if any(self._age(entry) == "unsure" for entry, _ in left):
            return "an entry matches, and nothing proves whether it is from this call"
        return "an entry matches, and it may be another operation's receipt" if left else None


def sift(op: Operation, wanted: Search, listing: Sequence[Any], others: Sequence[Rival]) -> Findings:
    sieve, needed = _Sieve(op, wanted, listing, others), Counter(each.likeness for each in wanted.sought)
    sifted = {kind.likeness: sieve.sift(kind, needed[kind.likeness]) for kind in wanted.kinds}
    found = max(math.ceil(len(ours) / needed[likeness]) for likeness, ours in sifted.items())
    left = {likeness: iter(ours) for likeness, ours in sifted.items()}
    assigned = {n: entry for n, each in enumerate(wanted.sought, 1) if (entry := next(left[each.likeness], None))}
    doubt, items = sieve.doubt(), tuple(assigned)
    is_lacking = len(items) < len(wanted.sought) and doubt is None and not sieve.reaches_back()
    if is_lacking and listings.may_be_cut_short(op.earlier, wanted, sieve.entries, items):
        doubt = "the list may be cut short, and nothing shows that it reaches back to before the call"
    return Findings(found, [entry.value for entry in assigned.values()], items, doubt)
