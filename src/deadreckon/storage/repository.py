"""One task's encrypted objects: blobs that events refer to, and the packs that hold snapshots."""

import secrets
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from deadreckon import fault_points
from deadreckon.errors import Damaged
from deadreckon.storage.batches import in_batches
from deadreckon.storage.cipher import Cipher
from deadreckon.storage.locations import task_prefix
from deadreckon.storage.store import Listed, Store

PACK_BYTES = 16 * 1024 * 1024
SMALL_PACK_BYTES = 256 * 1024
PACKS_PER_MERGE = 32
_LENGTH_BYTES = 4
_TAIL_GUESS_BYTES = 32 * 1024
_GAP_BYTES = 256 * 1024
_FETCHED_BYTES = 96 * 1024 * 1024
_MERGED = "m"


class Location(NamedTuple):
    pack: str
    start: int
    length: int


class Trailer(Struct, frozen=True, array_like=True):
    contents: list[tuple[bytes, Annotated[int, Meta(ge=0, lt=2**40)]]]
    """The id and length of each object, in order."""
    merges: tuple[str, ...] = ()
    """Packs whose objects are all here too, so that a reader need not open them."""

    def locations(self, pack: str) -> Iterator[tuple[bytes, Location]]:
        start = 0
        for object_id, length in self.contents:
            yield object_id, Location(pack, start, length)
            start += length


class Repository:
    def __init__(self, store: Store, task: str, key: bytes) -> None:
        self.store = store
        self.cipher = Cipher(key)
        self.prefix = task_prefix(task)
        self.index: dict[bytes, Location] = {}
        self.trailers: dict[str, Trailer] = {}
        self.listed: dict[str, Listed] = {}
        self.unreadable: list[str] = []
        self.retired: frozenset[str] = frozenset()
        """Packs that the janitor is removing. They may be read, but nothing new may rely on them."""
        self.small_packs: dict[str, dict[bytes, bytes]] = {}
        """Those that we wrote lately, for PackWriter to merge."""
        self._fetched: dict[str, bytes] | None = None
        self._refreshing = threading.Lock()

    def put_blob(self, data: bytes, copy_of: str | None = None) -> str:
        """Under a random name, so that an orphan can be removed with no fear that a writer has come to share it."""
        blob_id = bytes.fromhex(copy_of) if copy_of else secrets.token_bytes(32)
        self.store.put(f"{self.prefix}blobs/{blob_id.hex()}", self.cipher.seal(data, blob_id))
        return blob_id.hex()

    def get_blob(self, blob_id: str) -> bytes:
        name = f"{self.prefix}blobs/{bytes.fromhex(blob_id).hex()}"
        if (sealed := self.store.get(name)) is None:
            raise Damaged(f"{name} is missing from the store. Bring it back from a backup.")
        return self.cipher.open(sealed, bytes.fromhex(blob_id), name)

    def opens_blob(self, blob_id: str) -> bool:
        try:
            self.get_blob(blob_id)
        except (Damaged, ValueError):
            return False
        return True

    def own_objects(self, known_blobs: Collection[str]) -> list[str]:
        """What our key opens. Another deployment may keep a task with the same id in this store."""
        self.refresh_index(thorough=True)
        blobs = {name.rpartition("/")[2]: name for name in self.store.listing(f"{self.prefix}blobs/")}
        own_blobs = (name for blob, name in blobs.items() if blob in known_blobs or self.opens_blob(blob))
        return [*map(self.pack_name, self.trailers), *own_blobs]

    def pack_name(self, pack: str) -> str:
        return f"{self.prefix}packs/{pack}"

    @property
    def stored_bytes(self) -> int:
        return sum(listed.size for pack, listed in self.listed.items() if pack not in self.unreadable)

    def refresh_index(self, retired: Collection[str] | None = None, *, thorough: bool = False) -> None:
        """Learn of packs that others wrote, and forget those that are gone. `thorough` opens merged ones too."""
        with self._refreshing:
            self.retired = self.retired if retired is None else frozenset(retired)
            everything = self.store.listing(self.pack_name(""))
            listed = {name.rpartition("/")[2]: each for name, each in everything.items()}
            listed = {pack: each for pack, each in listed.items() if not pack.startswith(".")}
            trailers = {pack: trailer for pack, trailer in self.trailers.items() if pack in listed}
            unreadable = self._open([pack for pack in listed if pack.startswith(_MERGED)], listed, trailers)
            merged = {pack for name, each in trailers.items() if name not in self.retired for pack in each.merges}
            others = [pack for pack in listed if not pack.startswith(_MERGED) and (thorough or pack not in merged)]
            unreadable += self._open(others, listed, trailers)
            index: dict[bytes, Location] = {}
            for pack in sorted(trailers, key=lambda pack: (pack not in self.retired, listed[pack].size, pack)):
                index.update(trailers[pack].locations(pack))  # the last wins
            self.index, self.trailers, self.listed, self.unreadable = index, trailers, listed, unreadable

    def _open(self, packs: list[str], listed: dict[str, Listed], trailers: dict[str, Trailer]) -> list[str]:
        """Returns those that cannot be read, which is an error only if something in them is needed."""
        unreadable = []

        def read(batch: Sequence[str]) -> None:
            for pack in batch:
                try:
                    trailers[pack] = self._read_trailer(pack, listed[pack].size)
                except Damaged:
                    unreadable.append(pack)

        in_batches([pack for pack in packs if pack not in trailers], lambda _: 2**21, read)
        return unreadable

    def _read_trailer(self, pack: str, size: int) -> Trailer:
        name = self.pack_name(pack)
        tail = self.store.get(name, max(0, size - _TAIL_GUESS_BYTES)) or b""
        length = int.from_bytes(tail[-_LENGTH_BYTES:], "big") + _LENGTH_BYTES
        if length > len(tail):
            tail = self.store.get(name, max(0, size - length)) or b""
        plain = self.cipher.open(tail[-length:-_LENGTH_BYTES], b"pack " + pack.encode(), name)
        try:
            return msgspec.msgpack.decode(plain, type=Trailer)
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{name} has no valid trailer: {error}") from error

    @fault_points.around("pack")
    def put_pack(self, sealed: dict[bytes, bytes], merges: tuple[str, ...] = ()) -> str:
        pack = (_MERGED if merges else "") + secrets.token_hex(16)
        trailer = Trailer([(object_id, len(data)) for object_id, data in sealed.items()], merges)
        tail = self.cipher.seal(msgspec.msgpack.encode(trailer), b"pack " + pack.encode())
        data = b"".join((*sealed.values(), tail, len(tail).to_bytes(_LENGTH_BYTES, "big")))
        self.store.put(self.pack_name(pack), data)
        self.trailers[pack], self.listed[pack] = trailer, Listed(len(data), float("inf"))
        self.index.update(trailer.locations(pack))
        return pack

    def has(self, object_id: bytes) -> bool:
        """Whether a new snapshot may rely on this object without storing it again."""
        location = self.index.get(object_id)
        return location is not None and location.pack not in self.retired

    def locate(self, object_id: bytes) -> Location:
        if object_id not in self.index:
            self.refresh_index(thorough=True)  # the janitor may have moved it while we listed
        if object_id not in self.index:
            cause = "a pack is missing"
            if self.unreadable:
                cause = f"pack {self.unreadable[0]} is damaged, not for this key, or from a later release"
            raise Damaged(
                f"the store lacks object {object_id.hex()[:12]} under {self.prefix}: {cause}. "
                "Bring it back from a backup."
            )
        return self.index[object_id]

    def get(self, object_id: bytes) -> bytes:
        return next(self.get_many([object_id]))

    def get_many(self, object_ids: Iterable[bytes]) -> Iterator[bytes]:
        """These objects in order, each verified. Neighbours in a pack are read together."""
        run: list[tuple[bytes, Location]] = []
        for object_id in object_ids:
            location = self.locate(object_id)
            if run and not _continues(run[-1][1], location):
                yield from self._read_run(run)
                run = []
            run.append((object_id, location))
        if run:
            yield from self._read_run(run)

    @contextmanager
    def reading_a_whole_tree(self) -> Iterator[None]:
        """Meanwhile each merged pack is fetched once, since every level of an old tree has nodes in most of them."""
        self._fetched = {}
        try:
            yield
        finally:
            self._fetched = None

    def _span(self, pack: str, start: int, end: int) -> bytes | None:
        fetched = self._fetched
        if fetched is None or not pack.startswith(_MERGED):
            return self.store.get(self.pack_name(pack), start, end - start)
        if pack not in fetched:
            if sum(map(len, list(fetched.values()))) > _FETCHED_BYTES:
                return self.store.get(self.pack_name(pack), start, end - start)
            if (data := self.store.get(self.pack_name(pack))) is None:
                return None
            fetched[pack] = data
        return fetched[pack][start:end]

    def _read_run(self, run: list[tuple[bytes, Location]]) -> Iterator[bytes]:
        first, last = run[0][1], run[-1][1]
        span = self._span(first.pack, first.start, last.start + last.length)
        if span is None:  # repacked since we listed
            self.refresh_index(thorough=True)
            if first.pack not in self.listed:
                yield from self.get_many(object_id for object_id, _ in run)
                return
        view = memoryview(span or b"")
        for object_id, (pack, start, length) in run:
            try:
                yield self.cipher.open(view[start - first.start :][:length], object_id, self.pack_name(pack))
            except Damaged:
                if (data := self._another_copy(object_id, pack)) is None:
                    raise
                yield data

    def _another_copy(self, wanted: bytes, damaged_pack: str) -> bytes | None:
        self.refresh_index(thorough=True)
        for pack, trailer in list(self.trailers.items()):
            for object_id, location in trailer.locations(pack) if pack != damaged_pack else ():
                if object_id == wanted:
                    sealed = self.store.get(self.pack_name(pack), location.start, location.length)
                    with suppress(Damaged):
                        return self.cipher.open(sealed or b"", wanted, pack)
        return None


def _continues(last: Location, following: Location) -> bool:
    return following.pack == last.pack and last.start <= following.start <= last.start + last.length + _GAP_BYTES


class PackWriter:
    """Any number of threads may add. What they added is durable once `flush` returns."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.added_bytes = 0
        self._lock = threading.Lock()
        self._taken: set[bytes] = set()
        self._sealed: dict[bytes, bytes] = {}
        self._size = 0

    def add(self, data: bytes | memoryview) -> bytes:
        object_id = self.repository.cipher.identify(data)
        if not self.repository.has(object_id) and object_id not in self._taken:
            self._taken.add(object_id)
            self.add_sealed(object_id, self.repository.cipher.seal(data, object_id))
        return object_id

    def add_sealed(self, object_id: bytes, sealed: bytes) -> None:
        with self._lock:
            self._sealed[object_id] = sealed
            self._size += len(sealed)
            full = self._take() if self._size >= PACK_BYTES else None
        if full:
            self._put(full)

    def _take(self) -> dict[bytes, bytes]:
        sealed, self._sealed, self._size = self._sealed, {}, 0
        return sealed

    def _put(self, sealed: dict[bytes, bytes], merges: tuple[str, ...] = ()) -> str:
        pack = self.repository.put_pack(sealed, merges)
        with self._lock:
            self.added_bytes += self.repository.listed[pack].size
        return pack

    def flush(self) -> None:
        """Every so often a small pack carries the last ones along, so that old age does not slow a restore."""
        small, recent = self._size < SMALL_PACK_BYTES, self.repository.small_packs
        if not (sealed := self._take()):
            return
        if small and len(recent) + 1 >= PACKS_PER_MERGE:
            self._put({key: data for pack in recent.values() for key, data in pack.items()} | sealed, tuple(recent))
            recent.clear()
        elif small:
            recent[self._put(sealed)] = sealed
        else:
            self._put(sealed)
