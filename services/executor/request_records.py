"""What the log keeps of a command's request: enough to know it again, and no credential."""

import hmac
import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from deadreckon.projections.decide import cases, hosts, request_terms
from deadreckon.projections.decide.placeholders import comparable, first_at
from deadreckon.schemas import limits
from deadreckon.schemas.gateway import Sending, Write
from deadreckon.schemas.limits import KIB
from deadreckon.schemas.values import Policy, shorten
from deadreckon.services.executor import request_arguments
from deadreckon.services.executor.request_arguments import Arguments

_SEGMENT_CHARS = 32
_PATH_CHARS = 500
_REFS_BYTES = 256 * KIB
_PLAIN_PART = re.compile(
    r"\d{0,9}|[A-Za-z0-9]{1,4}|README|LICENSE|CHANGELOG|v\d(alpha|beta)\d?|[A-Za-z][a-z]{1,13}([A-Z][a-z]{2,13}){0,3}\d{0,2}"
)
# Letters that nobody could say, or the groups of a licence key or a card's number.
_NO_WORDS = re.compile(r"[b-df-hj-np-tv-xz]{6}|(?<![^- ])((?:[A-Z\d]{4}|[a-f\d]{4})([- ]|$)){3}")


def _reads_as_words(segment: str) -> bool:
    """In doubt it is a token. Short parts mean little, so a segment may have only a few that mix letters and digits."""
    parts = re.split(r"[-_.:@, ]", segment)
    mixed = sum(not (part.isalpha() or part.isdigit() or not part) for part in parts)
    is_plain = len(segment) <= _SEGMENT_CHARS and mixed < 3 and all(map(_PLAIN_PART.fullmatch, parts))
    return is_plain and not _NO_WORDS.search(segment)


def recordable(request: Sending, policy: Policy, secret: bytes, is_secret: Callable[[str], bool]) -> Write:
    def keyed(text: str) -> str:
        return hmac.digest(secret, text.encode(errors="surrogateescape"), "sha256").hex()[:32]

    def shown(segment: str) -> str:
        plain = hosts.unescaped(segment)
        return segment if _reads_as_words(plain) and not is_secret(plain) else f"~{keyed(plain)[:12]}"

    path = "/".join(map(shown, request.path.split("/")))
    if len(path) > _PATH_CHARS:
        path = f"/~{keyed(hosts.plain_path(request.path))[:12]}/{path.rpartition('/')[2]}"
    # A push is what it asks for, however its objects are packed this time.
    digest = keyed(repr(sorted(request.refs, key=lambda ref: ref.name)) if request.refs else request.digest)
    write = Write(
        shorten(request.method, 32),
        request.scheme,
        request.address,
        request.path,
        digest,
        request.size,
        request.key and keyed(request.key),
        request.refs if len(msgspec.json.encode(request.refs)) <= _REFS_BYTES else (),
    )
    write = _with_routes(request, policy, write, keyed)
    return replace(write, path=path, needs_approval=hosts.needs_approval(policy, write))


def arguments_of(request: Sending, routes: tuple[str, ...]) -> Arguments | None:
    found = (hosts.segments(route, request.method, request.path) or {} for route in reversed(routes))
    return request_arguments.read(request, {name: value for each in found for name, value in each.items()})


def _with_routes(request: Sending, policy: Policy, write: Write, keyed: Callable[[str], str]) -> Write:
    """What its contract makes of the path and the arguments, which the log will not have."""
    routes = hosts.routes_of(policy, write)
    write = replace(write, routes=tuple(dict.fromkeys(name for name, _ in routes)))
    if not any(route.when or route.batch for _, route in routes) or not (given := arguments_of(request, write.routes)):
        return write
    verdicts = {
        hosts.mark(name, case): cases.applies(case, given.values)
        for name, route in routes
        for case in route.when
        if request_arguments.is_clear(given, case.arguments)
    }
    fits, misfits = (tuple(mark for mark, each in verdicts.items() if each is side) for side in (True, False))
    write = replace(write, fits=fits, misfits=misfits)
    batch = request_terms.of(policy, write).contract.batch
    items: Any = first_at(given.values, batch) if batch else None
    if not isinstance(items, list) or len(items) > limits.BATCH_ITEMS:
        return write
    return replace(write, items=tuple(keyed(f"item {comparable(each)}")[:16] for each in items))
