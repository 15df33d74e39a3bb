"""What the last scan saw, so that the next reads only what changed. It can be deleted at any time.

It stays encoded, a part of a folder at a time, so that what has not changed costs little time and little memory.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct, field

from deadreckon.errors import Damaged
from deadreckon.snapshots.reading import Signature
from deadreckon.snapshots.tree import Entry
from deadreckon.storage import files
from deadreckon.storage.cipher import Cipher
from deadreckon.storage.repository import Repository

_LABEL = b"stat cache 2"
NAMES_A_PART = 512

# File times come from a coarse clock: a write in the same tick as a scan can leave them unchanged.
TICK_NS = 20_000_000
_WHOLE_SECONDS_TICK_NS = 2_000_000_000

encode = msgspec.msgpack.encode
_entries = msgspec.msgpack.Decoder(list[Entry]).decode
_signatures = msgspec.msgpack.Decoder(list[Signature | None]).decode

Seen = tuple[Entry | None, Signature | None]
"""With no signature, the name must be looked at again."""


class Part(Struct, array_like=True, gc=False):
    """The names of a folder that make one node."""

    names: bytes = b""
    """All that are listed, in order, between slashes."""
    count: int = 0
    signatures: bytes = encode([])
    node: bytes = encode([])
    id: bytes = b""
    """Empty until the node is stored."""
    size: int = 0
    below: int = 0
    folders: tuple[bytes, ...] = ()
    linked: tuple[tuple[bytes, int, int], ...] = ()
    """The name, device and inode of each file that has other names, here or elsewhere."""
    names_inodes: bool = False
    excluded: tuple[bytes, ...] = ()
    skipped: tuple[tuple[bytes, str], ...] = ()

    def listed(self) -> list[bytes]:
        return self.names.split(b"/") if self.names else []

    def entries(self) -> dict[bytes, Entry]:
        return {entry.name: entry for entry in _entries(self.node)}

    def seen(self) -> dict[bytes, Seen]:
        entries, signed = self.entries(), zip(self.listed(), _signatures(self.signatures), strict=True)
        return {name: (entries.get(name), signature) for name, signature in signed}

    def inodes(self) -> Iterator[tuple[bytes, int]]:
        signed = zip(self.listed(), _signatures(self.signatures), strict=True)
        return ((name, signature[3]) for name, signature in signed if signature)

    def update(self, changes: Mapping[bytes, Seen]) -> None:
        seen = (self.seen() | dict(changes)) if self.names else changes
        names = sorted(seen)
        self.names, self.signatures = b"/".join(names), encode([seen[name][1] for name in names])
        self.node, self.id = encode([entry for name in names if (entry := seen[name][0])]), b""
        self.count = len(names)


class Listing(Struct, array_like=True, gc=False):
    parts: list[Part]
    own: Entry | None = None
    """The folder's own entry. Without it, the parts only spare a scan from reading files."""
    signature: Signature | None = None


class Omissions(Struct, array_like=True):
    """What a snapshot says of the paths that it left out."""

    id: bytes
    excluded: int
    skipped: tuple[str, ...]


class StatCache(Struct):
    listings: dict[bytes, Listing] = field(default_factory=dict)
    terms: str = ""
    """The exclusions under which the listings were made."""
    omissions: Omissions | None = None
    packs: set[str] = field(default_factory=set)
    """In a saved one: every pack that it may rely on."""

    def learn(self, folder: bytes, files: Collection[bytes], seen: Callable[[bytes], Seen]) -> None:
        listing = self.listings.setdefault(folder, Listing([Part() for _ in range(parts_for(len(files)))]))
        listing.own = None
        for part, names in zip(listing.parts, divided(files, len(listing.parts)), strict=True):
            if names:
                part.update({name: seen(name) for name in names})


def parts_for(names: int) -> int:
    """A power of two, so that a name moves only when its folder doubles or halves."""
    return 1 << max(0, (names - 1) // NAMES_A_PART).bit_length()


def part_of(name: bytes, parts: int) -> int:
    return zlib.crc32(name) % parts


def divided(names: Iterable[bytes], parts: int) -> list[list[bytes]]:
    if parts == 1:
        return [list(names)]
    found: list[list[bytes]] = [[] for _ in range(parts)]
    for name in names:
        found[part_of(name, parts)].append(name)
    return found


def trusted(signature: Signature, scanned_ns: int) -> Signature | None:
    ctime_ns = signature[2]
    tick_ns = _WHOLE_SECONDS_TICK_NS if ctime_ns % 1_000_000_000 == 0 else TICK_NS
    return signature if ctime_ns < scanned_ns - tick_ns else None


def save(cache: StatCache, path: Path, cipher: Cipher, repository: Repository) -> None:
    cache.packs = cache.packs | repository.ever_usable
    files.write_file(path, cipher.seal(encode(cache), _LABEL), durable=False)


def load(path: Path, cipher: Cipher) -> StatCache | None:
    try:
        return msgspec.msgpack.decode(cipher.open(path.read_bytes(), _LABEL, str(path)), type=StatCache)
    except (OSError, Damaged, msgspec.DecodeError):
        return None


def forget_unstored(cache: StatCache, repository: Repository) -> None:
    """A file whose chunks have left the store must be read again."""
    if cache.packs and cache.packs | repository.ever_usable <= repository.usable:
        return
    cache.omissions, cache.packs = None, set()
    for listing in cache.listings.values():
        for part in listing.parts:
            files = (entry for entry in _entries(part.node) if entry.kind == "file")
            lost = {file.name: (None, None) for file in files if not all(map(repository.has, file.content))}
            if lost or not repository.has(part.id):
                part.update(lost)
                listing.own = None
