"""The lookup that `[hosts]` declares for a host."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from deadreckon.config.variables import expanded
from deadreckon.schemas.values import Host
from deadreckon.tools.definition import Rejected, Uncertain

SECONDS = 30.0


def find(host: Host, key: str) -> list[str]:
    """A word for each receipt that the service has. Their contents stay out of the log, as replies do."""
    if host.lookup_url is None:
        raise LookupError("its host no longer has a lookup")
    url = expanded("hosts", host.lookup_url).replace("{key}", key)
    headers = {header: expanded("hosts", value) for header, value in host.lookup_headers.items()}
    found: list[Any] = []
    for page in _pages(url, headers):
        listed = page.get(host.lookup_list) if host.lookup_list and isinstance(page, dict) else page
        if not isinstance(listed, list):
            raise TypeError("a page of the lookup is no list. Name the field that holds the list in lookup_list")
        # A service that ignores the filter in the URL lists everybody's.
        found += [each for each in listed if key.encode() in msgspec.json.encode(each)]
        if listed and "{key}" in host.lookup_url and not found:
            raise LookupError("it listed entries that do not hold the key, so it may not filter by it")
    return ["a receipt with its key"] * len(found)


def _pages(url: str, headers: dict[str, str]) -> Iterator[Any]:
    from deadreckon.toolbox.web import Web  # slow to import, and seldom needed

    try:
        yield from Web([urlsplit(url).netloc], SECONDS, headers).pages(url)
    except (Rejected, Uncertain) as error:  # what follows the status is the service's own text, or a URL
        cause = re.match(r"\d{3} [^:]*|no connection[^:]*|the listing.*", str(error))
        raise Uncertain(cause[0] if cause else "a page is at another host", retry_after=error.retry_after) from None
