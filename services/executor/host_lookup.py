"""The lookup that `[hosts]` declares for a host or a route. No error of it quotes a URL or a reply."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from deadreckon.config.variables import expanded
from deadreckon.projections.decide import error_meanings, placeholders, request_terms
from deadreckon.schemas.answers import Sign
from deadreckon.schemas.values import HostLookup, Payload
from deadreckon.tools.definition import Rejected, Uncertain

SECONDS = 30.0

Find = Callable[[HostLookup, Mapping[str, Any], Sign | None], list[Any]]


def _encoded(sources: Mapping[str, Any], paths: list[str]) -> str:
    value = placeholders.first_at(sources, *paths)
    # With any of these the URL would ask for something else, and its empty answer would pass for absence.
    if value is None or isinstance(value, dict | list) or value in ("", ".", ".."):
        raise Uncertain(f"the request has no plain value for {{{paths[0]}}} in the url")
    return quote(Payload(value).text, safe="")


def url_of(lookup: HostLookup, sources: Mapping[str, Any]) -> str:
    """A value is encoded, and none stands before the path, so it cannot change the host or name a variable."""
    parts = request_terms.VARIABLE.split(lookup.url)
    parts[::2] = placeholders.replaced(parts[::2], partial(_encoded, sources))
    return expanded("hosts", "".join(parts))


def find(lookup: HostLookup, sources: Mapping[str, Any], error_if: Sign | None) -> list[Any]:
    """The entries that it lists. With no `match`, only a word for each that holds the key."""
    headers = {header: expanded("hosts", value) for header, value in lookup.headers.items()}
    entries: list[Any] = []
    for page in _pages(url_of(lookup, sources), headers):
        if error_if is not None and error_meanings.shows(error_if, error_meanings.of_value(page)):
            raise Uncertain("a page is an error by error_if")
        listed = placeholders.first_at(page, lookup.receipts) if lookup.receipts and isinstance(page, dict) else page
        if not isinstance(listed, list):
            raise Uncertain("a page of the lookup is no list. Name the field that holds the list in receipts")
        entries += listed
    if lookup.match is not None:
        return entries
    # A service that ignores the filter in the URL lists everybody's.
    found = sum(sources["key"].encode() in msgspec.json.encode(each) for each in entries)
    if entries and not found:
        raise Uncertain("it listed entries that do not hold the key, so it may not filter by it")
    return ["a receipt with its key"] * found


def _pages(url: str, headers: dict[str, str]) -> Iterator[Any]:
    from deadreckon.toolbox.web import Web  # slow to import, and seldom needed

    try:
        yield from Web([urlsplit(url).netloc], SECONDS, headers).pages(url)
    except (Rejected, Uncertain) as error:  # what follows the status is the service's own text, or a URL
        cause = re.match(r"\d{3} [^:]*|no connection[^:]*|the listing.*", str(error))
        raise Uncertain(cause[0] if cause else "a page is at another host", retry_after=error.retry_after) from None
