"""The entries that a lookup by content lists, and whether the list is enough to show that one is absent."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any

from deadreckon.projections.decide import placeholders
from deadreckon.projections.decide.matching import Search, Sought, mark
from deadreckon.projections.decide.placeholders import Missing, comparable, first_at
from deadreckon.schemas import limits
from deadreckon.schemas.events import EarlierListing

_ENDS = 5
_YEAR_2000, _DAY, _WIDEST_ZONE = 946_684_800, 86_400, 14 * 3600
# Pages are 10, 15, 20 and so on entries long.
_SHORTEST_PAGE, _PAGE_STEP = 10, 5
_SHORTEST_ALTERED_TEXT = 8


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


def _may_be_altered(one: str, other: str) -> bool:
    """Services cut a text short, or add to it."""
    shorter, longer = sorted((one.rstrip(".… "), other.rstrip(".… ")), key=len)
    return len(shorter) >= _SHORTEST_ALTERED_TEXT and " " in longer and shorter in longer


class Entry:
    def __init__(self, value: Any, wanted: Search) -> None:
        own, time = first_at(value, wanted.matching.id or "id"), wanted.matching.time
        self.value, self.own_id, self._secret = value, None if own is None else str(own), wanted.secret
        self.id = mark(wanted.secret, self.own_id)
        self.is_repeated = False
        """It is listed twice, as when pages shift. Or its id names something else, and there are two."""
        self.span = _span(first_at(value, time)) if time else None
        self._fields: dict[str, str | None] = {}

    @cached_property
    def content(self) -> str:
        return mark(self._secret, comparable(self.value))

    def _field(self, path: str) -> str | None:
        if path not in self._fields:
            self._fields[path] = None
            with suppress(Missing):
                self._fields[path] = comparable(placeholders.at(self.value, path))
        return self._fields[path]

    def fits(self, sought: Sought) -> bool | None:
        """None if it may: one of the two lacks a field that the other has, or has only a part of its text."""
        agrees, lacks = not sought.fields, False
        for path, wanted in sought.fields.items():
            shown = self._field(path)
            if wanted is None or shown is None:
                lacks = lacks or bool(wanted or shown)
            elif wanted == shown:
                agrees = True
            elif _may_be_altered(wanted, shown):
                lacks = True
            else:
                return False
        return True if agrees and not lacks else None


def entries_of(wanted: Search, listing: Sequence[Any]) -> list[Entry]:
    """One with no id is known by its content, which may change. So are all, if an id does not tell them apart."""
    entries = [Entry(each, wanted) for each in listing]
    first = {entry.own_id: entry for entry in reversed(entries)}
    repeats = [entry for entry in entries if entry.own_id is not None and first[entry.own_id] is not entry]
    if any(entry.content != first[entry.own_id].content for entry in repeats):
        for entry in entries:
            entry.own_id = None
    else:
        for entry in repeats:
            first[entry.own_id].is_repeated = True
        entries = [entry for entry in entries if entry.own_id is None or first[entry.own_id] is entry]
    counts = Counter[str]()
    for entry in (each for each in entries if each.own_id is None):
        counts[entry.content] += 1
        entry.id = mark(wanted.secret, entry.content, counts[entry.content])
    return entries


def _order_of(wanted: Search, entries: Sequence[Entry]) -> str:
    return mark(wanted.secret, [entry.content for entry in entries])


def earlier_listing(wanted: Search, listing: Sequence[Any] | None) -> EarlierListing:
    """What a claim keeps of a look just before it. `listing` is None if that failed."""
    likenesses, kinds = tuple(each.likeness for each in wanted.sought), wanted.kinds
    entries = entries_of(wanted, listing or ())
    alike = [entry for entry in entries if any(entry.fits(each) is not False for each in kinds)]
    if listing is None or len(alike) > limits.LOOK_ALIKES:
        return EarlierListing(likenesses, wanted.scope)
    ends = dict.fromkeys(entry.id for entry in (*entries[:_ENDS], *entries[-_ENDS:]))
    whole = (len(entries), _order_of(wanted, entries)) if any(entry.own_id is None for entry in alike) else None
    return EarlierListing(likenesses, wanted.scope, tuple(entry.id for entry in alike), tuple(ends), whole)


def may_be_cut_short(
    earlier: EarlierListing | None, wanted: Search, entries: list[Entry], items: Sequence[int]
) -> bool:
    """Whether a receipt may have dropped off the end of the list. `items` are those of a batch that it shows."""
    if not entries or wanted.by_key:
        return False
    if earlier is not None and earlier.whole is not None:  # a new look-alike may have pushed an old one out
        size, order = earlier.whole
        could_shift_unseen = len(entries) == size > 1 and len({entry.content for entry in entries}) == 1
        return could_shift_unseen or order not in (
            _order_of(wanted, part) for part in (entries[:size], entries[-size:])
        )
    if earlier is not None and earlier.ends:
        return set(earlier.ends).isdisjoint(entry.id for entry in entries)
    is_like_a_page = len(entries) >= _SHORTEST_PAGE and len(entries) % _PAGE_STEP == 0
    return is_like_a_page or any(item > len(items) for item in items)
