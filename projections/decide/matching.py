"""Turns a lookup's `match` and a call's arguments into what to look for."""

import hmac
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from deadreckon.projections.decide import placeholders
from deadreckon.projections.decide.placeholders import Missing, comparable, first_at
from deadreckon.schemas.answers import Matching, listed
from deadreckon.schemas.envelope import digest

# A placeholder that is mistyped would be taken for text, which no entry has.
_SLIP = re.compile(r"[{}]|^\s*(arguments|item)\.")
_ARGUMENT = re.compile(r"arguments\.")


def mark(secret: bytes, *parts: object) -> str:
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

    @property
    def kinds(self) -> list[Sought]:
        """The most exact first, since its receipt may fit a looser item too."""
        return sorted({each.likeness: each for each in self.sought}.values(), key=lambda each: -len(each.fields))


def templates(matching: Matching, *, in_batch: bool) -> tuple[dict[str, Any], list[str]]:
    """The fields of `match`, and its placeholders for objects whose every field is to match."""
    if isinstance(matching.match, dict):
        return matching.match, []
    whole = [each for each in listed(matching.match) if placeholders.is_placeholder(each)]
    names = (each for each in listed(matching.match) if each not in whole)
    return {name: f"{{item.{name}|arguments.{name}}}" if in_batch else f"{{arguments.{name}}}" for name in names}, whole


def problem_with(matching: Matching, *, in_batch: bool) -> str | None:
    """Why this `match` cannot tell one call's receipts from another's."""
    fields, wholes = templates(matching, in_batch=in_batch)
    for path, template in fields.items():
        is_slip = isinstance(template, str) and _SLIP.search(placeholders.replaced(template + " ", lambda _: "x"))
        if is_slip or "," in path or _SLIP.search(path):
            return f'match cannot read {path} = {template!r}. Write ["to", "text"], or {{ to = "{{arguments.to}}" }}'
    sources = placeholders.sources_of([fields, wholes])
    offered = ("arguments", "key", *(["item"] if in_batch else []))
    if unknown := sorted(sources.difference(offered)):
        return f"there is no {{{unknown[0]}}} in match. There are: {', '.join(f'{{{each}}}' for each in offered)}"
    if in_batch and "item" not in sources:
        return 'the lookup of a batch must tell its items apart. Give match = "{item}", or fields such as "{item.sku}"'
    if not sources:
        return 'this lookup could match anything. Name the arguments that a receipt shows, as in match = ["to", "text"]'
    return None


def arguments_named(matching: Matching, *, in_batch: bool) -> list[list[str]]:
    """For each placeholder that only an argument can fill, the names that would do."""
    alternatives = placeholders.used(templates(matching, in_batch=in_batch))
    return [[path.split(".")[1] for path in paths] for paths in alternatives if all(map(_ARGUMENT.match, paths))]


def search(listing: Listing, sources: Mapping[str, Any], batch: str | None, secret: bytes = b"") -> Search:
    """`sources` has the operation's `key` and `arguments`."""
    fields, wholes = templates(listing.matching, in_batch=batch is not None)
    scope = mark(secret, comparable(placeholders.replaced(listing.asked, lambda paths: first_at(sources, *paths))))

    def value_of(template: Any, item: Any) -> Any:
        with suppress(Missing):
            return placeholders.filled(template, {**sources, "item": item})
        return None

    def sought(item: Any) -> Sought:
        values = {path: value_of(template, item) for path, template in fields.items()}
        for whole in (value_of(template, item) for template in wholes):
            values |= whole if isinstance(whole, dict) and whole else {".": whole}
        wanted = {path: None if value is None else comparable(value) for path, value in values.items()}
        return Sought(wanted, mark(secret, sorted(wanted.items()) or scope))

    items = listed(first_at(sources["arguments"], batch)) if batch else ()
    by_key = "key" in placeholders.sources_of([fields, listing.asked])
    return Search(listing.matching, [sought(item) for item in items or (None,)], scope, by_key, secret)
