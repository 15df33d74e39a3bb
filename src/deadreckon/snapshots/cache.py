"""What the last scan saw, so that the next reads only what changed. It can be deleted at any time."""

from pathlib import Path

import msgspec
from msgspec import Struct, field

from deadreckon.errors import Damaged
from deadreckon.snapshots.reading import Signature
from deadreckon.snapshots.tree import Entry
from deadreckon.storage import files
from deadreckon.storage.repository import Repository

_LABEL = b"stat cache 1"

# File times come from a coarse clock: a write in the same tick as a scan can leave them unchanged.
TICK_NS = 20_000_000
_WHOLE_SECONDS_TICK_NS = 2_000_000_000


class Seen(Struct, array_like=True, gc=False):
    entry: Entry
    signature: Signature | None
    """None if it cannot be trusted, and the entry must be read again."""
    linked: bool = False


class Listing(Struct, array_like=True):
    """One folder: its own entry, its children, and what was left out of it."""

    own: Seen | None = None
    children: dict[bytes, Seen] = field(default_factory=dict)
    excluded: list[bytes] = field(default_factory=list)
    skipped: list[tuple[bytes, str]] = field(default_factory=list)


class StatCache(Struct):
    listings: dict[bytes, Listing] = field(default_factory=dict)
    terms: object = None
    """The exclusions under which the listings were made."""


def trusted(signature: Signature, scanned_ns: int) -> Signature | None:
    ctime_ns = signature[2]
    tick_ns = _WHOLE_SECONDS_TICK_NS if ctime_ns % 1_000_000_000 == 0 else TICK_NS
    return signature if ctime_ns < scanned_ns - tick_ns else None


def save(cache: StatCache, path: Path, repository: Repository) -> None:
    files.write_file(path, repository.cipher.seal(msgspec.msgpack.encode(cache.listings), _LABEL), durable=False)


def load(path: Path, repository: Repository) -> StatCache:
    try:
        data = repository.cipher.open(path.read_bytes(), _LABEL, str(path))
        return StatCache(msgspec.msgpack.decode(data, type=dict[bytes, Listing]))
    except (OSError, Damaged, msgspec.DecodeError):
        return StatCache()


def forget_unstored(cache: StatCache, repository: Repository) -> None:
    """A file whose chunks have left the store must be read again."""
    for listing in cache.listings.values():
        listing.own = None
        for seen in listing.children.values():
            if seen.entry.kind == "file" and not all(map(repository.has, seen.entry.content)):
                seen.signature = None
