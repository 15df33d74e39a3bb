"""Lookups by content: which entries of a listing are this operation's receipts.

An entry counts if it matches, is new, and is no other operation's. One that may or may not be ours is neither a
receipt nor a sign of absence (UNKNOWN-STAYS).
"""

import hmac
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, Literal, NamedTuple

from deadreckon.projections.decide import placeholders
from deadreckon.projections.decide.error_meanings import parsed
from deadreckon.projections.decide.placeholders import Missing, comparable, first_at
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import limits
from deadreckon.schemas.answers import Matching, listed
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.events import EarlierListing

Age = Literal["older", "new", "unsure"]

_ENDS = 5
_CLOSE_SECONDS = 2.0
_YEAR_2000, _DAY, _WIDEST_ZONE = 946_684_800, 86_400, 14 * 3600


def _mark(secret: bytes, *parts: object) -> str:
    data = ascii(parts).encode()
    return (hmac.digest(secret, data, "sha256").hex() if secret else digest(data))[:12]


class Sought(NamedTuple):
    """What the receipt of a call, or of one item of a batch, looks like."""

    fields: dict[str, str | None]
    """By path. None where the call has no such argument."""
    likeness: str
    """Equal for all operations that could take each other's receipts."""


class Listing(NamedTuple):
    """A lookup that lists entries, and how to tell the receipts among them."""

    matching: Matching
    asked: object
    """What it is asked, with placeholders. Calls for which that differs may be at different places."""


class Search(NamedTuple):
    matching: Matching
    sought: Sequence[Sought]
    scope: str
    by_key: bool
    """The operation's key picks the entries, so each is new and its own."""
    secret: bytes = b""
    """Keys every digest, where the log must not give the arguments away."""


class Rival(NamedTuple):
    likenesses: Counter[str]
    scope: str
    receipt: Any


class Findings(NamedTuple):
    found: int
    """How often it took effect. For a batch, the item that did so most often."""
    receipts: list[Any]
    """For each item that was found."""
    items: tuple[int, ...]
    doubt: str | None


def templates(matching: Matching, *, in_batch: bool) -> tuple[dict[str, Any], list[str]]:
    """The fields of `match`, and its placeholders for objects whose every field is to match."""
    if isinstance(matching.match, dict):
        return matching.match, []
    whole = [each for each in listed(matching.match) if placeholders.is_placeholder(each)]
    names = (each for each in listed(matching.match) if each not in whole)
    return {name: f"{{item.{name}|arguments.{name}}}" if in_batch else f"{{arguments.{name}}}" for name in names}, whole


def problem_with(matching: Matching, *, in_batch: bool) -> str | None:
    """Why this `match` cannot tell one call's receipts from another's."""
    sources = placeholders.sources_of(templates(matching, in_batch=in_batch))
    offered = ("arguments", "key", *(["item"] if in_batch else []))
    if unknown := sorted(sources.difference(offered)):
        return f"there is no {{{unknown[0]}}} in match. There are: {', '.join(f'{{{each}}}' for each in offered)}"
    if in_batch and "item" not in sources:
        return 'the lookup of a batch must tell its items apart. Give match = "{item}", or fields such as "{item.sku}"'
    if not sources:
        return 'this lookup could match anything. Name the arguments that a receipt shows, as in match = ["to", "text"]'
    return None


def search(listing: Listing, sources: Mapping[str, Any], batch: str | None, secret: bytes = b"") -> Search:
    """`sources` has the operation's `key` and `arguments`."""
    fields, wholes = templates(listing.matching, in_batch=batch is not None)
    scope = _mark(secret, comparable(placeholders.replaced(listing.asked, lambda paths: first_at(sources, *paths))))

    def value_of(template: Any, item: Any) -> Any:
        with suppress(Missing):
            return placeholders.filled(template, {**sources, "item": item})
        return None

    def sought(item: Any) -> Sought:
        values = {path: value_of(template, item) for path, template in fields.items()}
        for whole in (value_of(template, item) for template in wholes):
            values |= whole if isinstance(whole, dict) and whole else {".": whole}
        wanted = {path: None if value is None else comparable(value) for path, value in values.items()}
        return Sought(wanted, _mark(secret, sorted(wanted.items()) or scope))

    items = listed(first_at(sources["arguments"], batch)) if batch else ()
    by_key = "key" in placeholders.sources_of([fields, listing.asked])
    return Search(listing.matching, [sought(item) for item in items or (None,)], scope, by_key, secret)


def _span(stamp: Any) -> tuple[float, float] | None:
    """The earliest and the latest moment that a timestamp can stand for. None if it is no time of day."""
    text, slack = str(stamp).strip(), 0
    try:
        if re.fullmatch(r"\d{9,19}(\.\d+)?", text, re.ASCII):
            at = float(text) / 1000 ** ((len(text.partition(".")[0]) - 9) // 3)
        else:
            time = datetime.fromisoformat(text) if text[:4].isdecimal() else parsedate_to_datetime(text)
            at, slack = time.replace(tzinfo=time.tzinfo or UTC).timestamp(), 0 if time.tzinfo else _WIDEST_ZONE
    except (ValueError, OverflowError):
        return None
    rounded_by = next((unit for unit in (_DAY, 60) if at % unit == 0), 1)
    return (at - slack, at + rounded_by + slack) if at > _YEAR_2000 else None


class _Entry:
    def __init__(self, value: Any, wanted: Search, repeats: Counter[str]) -> None:
        matching, mark = wanted.matching, partial(_mark, wanted.secret)
        own = first_at(value, matching.id or "id")
        self.value, self.own_id = value, None if own is None else str(own)
        if self.own_id is None:  # known by its content, which may change
            repeats[content := mark(comparable(value))] += 1
        self.id = mark(self.own_id) if self.own_id is not None else mark(content, repeats[content])
        self.span = _span(first_at(value, matching.time)) if matching.time else None
        self._fields: dict[str, str | None] = {}

    def _field(self, path: str) -> str | None:
        if path not in self._fields:
            self._fields[path] = None
            with suppress(Missing):
                self._fields[path] = comparable(placeholders.at(self.value, path))
        return self._fields[path]

    def fits(self, sought: Sought) -> bool | None:
        """None if it may: one of the two lacks a field that the other has."""
        agrees, lacks = not sought.fields, False
        for path, wanted in sought.fields.items():
            shown = self._field(path)
            if wanted is None or shown is None:
                lacks = lacks or bool(wanted or shown)
            elif wanted != shown:
                return False
            else:
                agrees = True
        return True if agrees and not lacks else None


def _entries(wanted: Search, listing: Sequence[Any]) -> list[_Entry]:
    """Pages that shifted can list one entry twice."""
    repeats = Counter[str]()
    return list({entry.id: entry for entry in (_Entry(each, wanted, repeats) for each in listing)}.values())


def _kinds(wanted: Search) -> list[Sought]:
    """The most exact first, since its receipt may fit a looser item too."""
    return sorted({each.likeness: each for each in wanted.sought}.values(), key=lambda each: -len(each.fields))


def earlier_listing(wanted: Search, listing: Sequence[Any] | None) -> EarlierListing:
    """What a claim keeps of a look just before it. `listing` is None if that failed."""
    likenesses, kinds = tuple(each.likeness for each in wanted.sought), _kinds(wanted)
    entries = _entries(wanted, listing or ())
    seen = tuple(entry.id for entry in entries if any(entry.fits(each) is not False for each in kinds))
    if listing is None or len(seen) > limits.LOOK_ALIKES:
        return EarlierListing(likenesses, wanted.scope)
    ends = dict.fromkeys(entry.id for entry in (*entries[:_ENDS], *entries[-_ENDS:]))
    return EarlierListing(likenesses, wanted.scope, seen, tuple(ends))


def rivals(task: Task, op: Operation, wanted: Search) -> list[Operation]:
    """The task's other operations whose receipts look the same, and may not have been in its earlier listing."""

    def may_own(other: Operation) -> bool:
        if other.undone_by or not (other.has_acted or other.state in ("attempted", "unknown")):
            return False
        lag = other.attempts[0].contract.settle_within
        has_looked = op.earlier is not None and op.earlier.seen is not None
        return not (other.has_acted and has_looked and lag is not None and other.changed_at + lag < op.sent_since)

    alike = {each.id: each for kind in _kinds(wanted) for each in task.ledger.by_likeness.get(kind.likeness, ())}
    return [] if wanted.by_key else [other for other in alike.values() if other is not op and may_own(other)]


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


class _Sieve:
    def __init__(self, op: Operation, wanted: Search, listing: Sequence[Any], others: Sequence[Rival]) -> None:
        self._op, self._wanted, self.entries = op, wanted, _entries(wanted, listing)
        self._seen = None if op.earlier is None or op.earlier.seen is None else set(op.earlier.seen)
        self._has_lost_some = bool((self._seen or set()) - {entry.id for entry in self.entries})
        name = (wanted.matching.id or "id").rpartition(".")[2]
        self._others = [(each, set(_ids_in(each.receipt, name))) for each in others]
        self._taken: set[str] = set()

    def _age(self, entry: _Entry) -> Age:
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

    def sift(self, sought: Sought, needed: int) -> tuple[list[_Entry], str | None]:
        """Its receipts, and why those that it lacks are not known to be absent."""
        fitting = {entry: fits for entry in self.entries if (fits := entry.fits(sought)) is not False}
        unnamed = 0
        for rival, ids in self._others:
            named, owns = [entry for entry in fitting if entry.own_id in ids], rival.likenesses[sought.likeness]
            if rival.scope != self._wanted.scope:  # another place may count its ids anew
                unnamed += min(len(named), owns)
            elif len(named) > owns:
                unnamed += owns
            else:
                unnamed += owns - len(named)
                fitting = {entry: fits for entry, fits in fitting.items() if entry not in named}
        ages = {entry: age for entry in fitting if (age := self._age(entry)) != "older"}
        new = [entry for entry, age in ages.items() if age == "new" and fitting[entry] and entry.id not in self._taken]
        ours = sorted(new, key=lambda entry: entry.span or ())[unnamed:]
        self._taken.update(entry.id for entry in ours[:needed])
        if len(ours) >= needed or not (unsure := [entry for entry in ages if entry not in ours]):
            return ours, None
        if not all(fitting[entry] for entry in unsure):
            return ours, "an entry may be its receipt, but the entry or the call lacks a field of `match`"
        if any(ages[entry] == "unsure" for entry in unsure):
            return ours, "an entry matches, and nothing proves whether it is from this call"
        return ours, "an entry matches, and it may be another operation's receipt"


def sift(op: Operation, wanted: Search, listing: Sequence[Any], others: Sequence[Rival]) -> Findings:
    sieve, needed = _Sieve(op, wanted, listing, others), Counter(each.likeness for each in wanted.sought)
    sifted = {kind.likeness: sieve.sift(kind, needed[kind.likeness]) for kind in _kinds(wanted)}
    found = max(math.ceil(len(ours) / needed[likeness]) for likeness, (ours, _) in sifted.items())
    left = {likeness: iter(ours) for likeness, (ours, _) in sifted.items()}
    assigned = {n: entry for n, each in enumerate(wanted.sought, 1) if (entry := next(left[each.likeness], None))}
    doubt = next((why for _, why in sifted.values() if why), None)
    ends = set(op.earlier.ends) if op.earlier else set()
    has_moved_on = bool(ends and sieve.entries) and ends.isdisjoint(entry.id for entry in sieve.entries)
    if has_moved_on and len(assigned) < len(wanted.sought):
        doubt = doubt or "the list no longer reaches back to before the call"
    return Findings(found, [entry.value for entry in assigned.values()], tuple(assigned), doubt)
