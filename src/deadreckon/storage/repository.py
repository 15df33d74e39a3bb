"""One task's encrypted objects: blobs that events refer to, and the packs that hold snapshots.

Its own packs lie over those of its bases, which other tasks read too. A base's pack is called `BASE.PACK` here.
"""

import secrets
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from deadreckon import fault_points
from deadreckon.errors import Damaged
from deadreckon.schemas.work import Shared
from deadreckon.storage.batches import in_batches
from deadreckon.storage.cipher import Cipher
from deadreckon.storage.locations import base_prefix, task_prefix
from deadreckon.storage.store import Listed, Store

PACK_BYTES = 8 * 1024 * 1024
SMALL_PACK_BYTES = 256 * 1024
PACKS_PER_MERGE = 32
_LENGTH_BYTES = 4
_TAIL_GUESS_BYTES = 32 * 1024
_GAP_BYTES = 256 * 1024
_FETCHED_BYTES = 96 * 1024 * 1024
_MERGED = "m"


class Location(Struct, frozen=True, order=True, gc=False):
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


def is_shared(pack: str) -> bool:
    return "." in pack


class Repository:
    def __init__(self, store: Store, task: str, key: bytes, shared: Shared | None = None) -> None:
        self.store, self.shared = store, shared
        self.cipher = Cipher(key)
        self.naming = Cipher(shared.naming_key) if shared else self.cipher
        """Gives objects their ids, and cuts files."""
        self.prefix = task_prefix(task)
        self._layers = {"": (f"{self.prefix}packs/", self.cipher)}
        if shared is not None:
            self._layers |= {
                base.name: (base_prefix(shared.tree, base.name), Cipher(base.key)) for base in shared.bases
            }
        self.ever_usable: set[str] = set()
        self.index: dict[bytes, Location] = {}
        self._indexed: list[str] = []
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
        return [*(self.pack_name(pack) for pack in self.trailers if not is_shared(pack)), *own_blobs]

    def pack_name(self, pack: str) -> str:
        layer, _, name = pack.rpartition(".")
        return self._layers[layer][0] + name

    @property
    def stored_bytes(self) -> int:
        """With the base that its first snapshot has filled, and none that it has inherited."""
        inherited = tuple(f"{base.name}." for base in self.shared.inherited) if self.shared else ()
        own = (pack for pack in self.listed if pack not in self.unreadable and not pack.startswith(inherited))
        return sum(self.listed[pack].size for pack in own)

    @property
    def usable(self) -> set[str]:
        return self.listed.keys() - self.retired - set(self.unreadable)

    @property
    def first_base(self) -> str:
        """The name of the one that its first snapshot fills, if it has one."""
        return self.shared.first.name if self.shared and self.shared.first else ""

    def _listing(self) -> dict[str, Listed]:
        listed: dict[str, Listed] = {}
        for layer, (prefix, _) in self._layers.items():
            names = ((name.removeprefix(prefix), each) for name, each in self.store.listing(prefix).items())
            listed |= {f"{layer}.{name}" if layer else name: each for name, each in names if "." not in name}
        return listed

    def seal(self, data: bytes | memoryview, label: bytes, base: str = "") -> bytes:
        return self._layers[base][1].seal(data, label)

    def unseal(self, pack: str, sealed: bytes | memoryview, object_id: bytes) -> bytes:
        """Another task wrote a base, and its credentials outlast that. So an object there must also match its id."""
        layer = pack.rpartition(".")[0]
        data = self._layers[layer][1].open(sealed, object_id, name := self.pack_name(pack))
        if layer and self.naming.identify(data) != object_id:
            raise Damaged(f"{name} holds an object under the wrong id. Bring it back from a backup.")
        return data

    def refresh_index(self, retired: Collection[str] | None = None, *, thorough: bool = False) -> None:
        """Learn of packs that others wrote, and forget those that are gone. `thorough` opens merged ones too."""
        with self._refreshing:
            self.retired = self.retired if retired is None else frozenset(retired)
            listed = self._listing()
            trailers = {pack: trailer for pack, trailer in self.trailers.items() if pack in listed}
            unreadable = self._open([pack for pack in listed if pack.startswith(_MERGED)], listed, trailers)
            merged = {pack for name, each in trailers.items() if name not in self.retired for pack in each.merges}
            others = [pack for pack in listed if not pack.startswith(_MERGED) and (thorough or pack not in merged)]
            unreadable += self._open(others, listed, trailers)
            # The last wins. So the janitor frees a task's own copy of what a fork has frozen.
            order = sorted(trailers, key=lambda p: (p not in self.retired, is_shared(p), listed[p].size, p))
            if order != self._indexed or trailers.keys() != self.trailers.keys():
                index: dict[bytes, Location] = {}
                for pack in order:
                    index.update(trailers[pack].locations(pack))
                self.index, self._indexed = index, order
            self.trailers, self.listed, self.unreadable = trailers, listed, unreadable
            self.ever_usable |= self.usable

    def _open(self, packs: list[str], listed: dict[str, Listed], trailers: dict[str, Trailer]) -> list[str]:
        """Returns those that cannot be read, which is an error only if something in them is needed."""
        unreadable = []

        def read(batch: Sequence[str]) -> None:
            for pack in batch:
                try:
                    trailers[pack] = self._read_trailer(pack, listed[pack].size)
                except Damaged:
                    unreadable.append(pack)

        in_batches([pack for pack in packs if pack not in trailers], lambda _: 2**21, read, self.store)
        return unreadable

    def _read_trailer(self, pack: str, size: int) -> Trailer:
        name = self.pack_name(pack)
        tail = self.store.get(name, max(0, size - _TAIL_GUESS_BYTES)) or b""
        length = int.from_bytes(tail[-_LENGTH_BYTES:], "big") + _LENGTH_BYTES
        if length > len(tail):
            tail = self.store.get(name, max(0, size - length)) or b""
        plain = self._layers[pack.rpartition(".")[0]][1].open(
            tail[-length:-_LENGTH_BYTES], b"pack " + pack.encode(), name
        )
        try:
            return msgspec.msgpack.decode(plain, type=Trailer)
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{name} has no valid trailer: {error}") from error

    @fault_points.around("pack")
    def put_pack(self, sealed: dict[bytes, bytes], merges: tuple[str, ...] = (), base: str = "") -> str:
        pack = (f"{base}." if base else _MERGED if merges else "") + secrets.token_hex(16)
        trailer = Trailer([(object_id, len(data)) for object_id, data in sealed.items()], merges)
        tail = self.seal(msgspec.msgpack.encode(trailer), b"pack " + pack.encode(), base)
        data = b"".join((*sealed.values(), tail, len(tail).to_bytes(_LENGTH_BYTES, "big")))
        self.store.put(self.pack_name(pack), data)
        self.trailers[pack], self.listed[pack] = trailer, Listed(len(data), float("inf"))
        self.index.update(trailer.locations(pack))
        self.ever_usable.add(pack)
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
        for object_id, at in run:
            try:
                yield self.unseal(at.pack, view[at.start - first.start :][: at.length], object_id)
            except Damaged:
                if (data := self._another_copy(object_id, at.pack)) is None:
                    raise
                yield data

    def _another_copy(self, wanted: bytes, damaged_pack: str) -> bytes | None:
        self.refresh_index(thorough=True)
        for pack, trailer in list(self.trailers.items()):
            for object_id, location in trailer.locations(pack) if pack != damaged_pack else ():
                if object_id == wanted:
                    sealed = self.store.get(self.pack_name(pack), location.start, location.length)
                    with suppress(Damaged):
                        return self.unseal(pack, sealed or b"", wanted)
        return None


def _continues(last: Location, following: Location) -> bool:
    return following.pack == last.pack and last.start <= following.start <= last.start + last.length + _GAP_BYTES


class PackWriter:
    """Any number of threads may add. What they added is durable once `flush` returns."""

    def __init__(self, repository: Repository, base: str = "") -> None:
        """With no `base`, it writes the task's own packs."""
        self.repository, self.base = repository, base
        self.added_bytes = 0
        self._lock = threading.Lock()
        self._taken: set[bytes] = set()
        self._sealed: dict[bytes, bytes] = {}
        self._size = 0

    def add(self, data: bytes | memoryview) -> bytes:
        object_id = self.repository.naming.identify(data)
        if not self.repository.has(object_id) and object_id not in self._taken:
            self._taken.add(object_id)
            self.add_sealed(object_id, self.repository.seal(data, object_id, self.base))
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
        pack = self.repository.put_pack(sealed, merges, self.base)
        with self._lock:
            self.added_bytes += self.repository.listed[pack].size
        return pack

    def flush(self) -> None:
        """Every so often a small pack carries the last ones along, so that old age does not slow a restore."""
        small, recent = self._size < SMALL_PACK_BYTES and not self.base, self.repository.small_packs
        if not (sealed := self._take()):
            return
        if small and len(recent) + 1 >= PACKS_PER_MERGE:
            self._put({key: data for pack in recent.values() for key, data in pack.items()} | sealed, tuple(recent))
            recent.clear()
        elif small:
            recent[self._put(sealed)] = sealed
        else:
            self._put(sealed)
