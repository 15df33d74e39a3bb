"""What the log keeps of a command's request: enough to know it again, and no credential."""

import hmac
import re
from collections.abc import Callable

import msgspec

from deadreckon.projections.decide import hosts
from deadreckon.schemas.gateway import Sending, Write
from deadreckon.schemas.limits import KIB
from deadreckon.schemas.values import Policy, shorten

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
    return Write(
        shorten(request.method, 32),
        request.scheme,
        request.address,
        path,
        digest,
        request.size,
        request.key and keyed(request.key),
        request.refs if len(msgspec.json.encode(request.refs)) <= _REFS_BYTES else (),
        hosts.on_route(hosts.contract(policy, request.address).approval, request.method, request.path),
    )
