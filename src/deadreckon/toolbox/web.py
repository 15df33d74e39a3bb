"""One HTTP request, and what its answer proves."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx2

from deadreckon.errors import ToolError
from deadreckon.projections.decide.error_meanings import DOUBTFUL_STATUSES
from deadreckon.tools.definition import Rejected, Uncertain

_BODY_BYTES = 32 * 1024 * 1024
_PAGES = 1000


def is_refusal(status: int) -> bool:
    return 400 <= status < 500 and status not in DOUBTFUL_STATUSES


def seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    text = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    with suppress(ValueError):
        if headers.get("x-ratelimit-remaining") == "0":
            return float(headers.get("x-ratelimit-reset", "")) - time.time()
    return None


class Answer(NamedTuple):
    status: int
    body: Any
    next_page: str | None


class Web:
    def __init__(self, allow_hosts: Sequence[str], timeout: float, headers: Mapping[str, str]) -> None:
        """A host is "host", which allows the scheme's own port, "host:port" or "*.domain"."""
        self.allow_hosts, self.timeout = allow_hosts, timeout
        self.headers = {header: value.strip() for header, value in headers.items()}
        # At the request it would leave the outcome unknown, in words that quote the value.
        for header, value in self.headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ToolError(f"the header {header} must be one line of ASCII")

    def check(self, url: str) -> httpx2.URL:
        try:
            parsed = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise Rejected(f"{url!r} is not a URL: {error}") from error
        place = parsed.netloc.decode().lower()
        patterns = [pattern.lower() for pattern in self.allow_hosts]
        allowed = any(place.endswith(p[1:]) if p.startswith("*.") else place == p for p in patterns)
        if parsed.scheme not in ("http", "https") or parsed.userinfo or not allowed:
            raise Rejected(f"{url} is not allowed. The allowed hosts are: {', '.join(self.allow_hosts)}.")
        return parsed

    def request(self, method: str, url: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Answer:
        """No retry and no redirect. Returns a success; raises Rejected only if nothing happened."""
        target = self.check(url)
        try:
            with (
                httpx2.Client(timeout=self.timeout, headers={**self.headers, **(headers or {})}) as client,
                client.stream(method, target, json=body) as response,
            ):
                content = _content(response)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise Rejected(f"no connection to {target.netloc.decode()} was made: {error}", retry_after=0) from error
        status, retry_after = response.status_code, seconds_to_wait(response.headers)
        if response.is_success:
            following = response.links.get("next", {}).get("url")
            return Answer(status, content, str(target.join(following)) if following else None)
        reason = f"{status} {response.reason_phrase}: {response.headers.get('location') or str(content)[:1000]}"
        if is_refusal(status):
            raise Rejected(reason, retry_after=(retry_after or 0) if status == 429 else retry_after)
        raise Uncertain(reason, retry_after=retry_after)

    def pages(self, url: str) -> Iterator[Any]:
        """The body of every page. A listing that is cut short proves nothing, so that raises."""
        following: str | None = url
        for _ in range(_PAGES):
            if following is None:
                return
            answer = self.request("GET", following)
            yield answer.body
            following = answer.next_page
        raise Uncertain(f"the listing has more than {_PAGES} pages")


def _content(response: httpx2.Response) -> Any:
    data = bytearray()
    for part in response.iter_bytes():
        data += part
        if len(data) > _BODY_BYTES:
            return f"[more than {_BODY_BYTES} bytes] {data[:4096].decode(errors='replace')}"
    text = data.decode(response.encoding or "utf-8", errors="replace")
    with suppress(ValueError, RecursionError):
        if "json" in response.headers.get("content-type", ""):
            return json.loads(text)
    return text
