"""One task's encrypted objects: blobs that events refer to, and the packs that hold snapshots."""

import secrets
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from deadreckon.errors import Damaged
from deadreckon.storage.cipher import Cipher
from deadreckon.storage.store import Store

PACK_BYTES = 16 * 1024 * 1024
_LENGTH_BYTES = 4
_TAIL_GUESS_BYTES = 32 * 1024
_GAP_BYTES = 256 * 1024
_CONTENTS = msgspec.msgpack.Decoder(list[tuple[bytes, int]])


class Location(NamedTuple):
    pack: str
    start: int
    length: int


class Repository:
    def __init__(self, store: Store, task: str, key: bytes) -> None:
        self.store = store
        self.cipher = Cipher(key)
        self.prefix = f"tasks/{task}/"
        self.index: dict[bytes, Location] = {}
        self._packs: set[str] = set()
        self._unreadable: list[str] = []

    def put_blob(self, data: bytes) -> str:
        blob_id = self.cipher.identify(data)
        self.store.put(f"{self.prefix}blobs/{blob_id.hex()}", self.cipher.seal(data, blob_id))
        return blob_id.hex()

    def get_blob(self, blob_id: str) -> bytes:
        name = f"{self.prefix}blobs/{bytes.fromhex(blob_id).hex()}"
        if (sealed := self.store.get(name)) is None:
            raise Damaged(f"{name} is missing from the store. Bring it back from a backup.")
        return self.cipher.open(sealed, bytes.fromhex(blob_id), name)

    def refresh_index(self) -> None:
        """Learn of packs that others wrote, and forget those that are gone."""
        sizes = self.store.sizes(f"{self.prefix}packs/")
        if self._packs - sizes.keys():
            self.index, self._packs = {}, set()
        self._unreadable = []
        for name in sizes.keys() - self._packs:
            try:
                self._register(name, self._read_contents(name, sizes[name]))
            except Damaged:
                self._unreadable.append(name)  # an error only if something in it is needed

    def _read_contents(self, name: str, size: int) -> list[tuple[bytes, int]]:
        tail = self.store.get(name, max(0, size - _TAIL_GUESS_BYTES)) or b""
        length = int.from_bytes(tail[-_LENGTH_BYTES:], "big") + _LENGTH_BYTES
        if length > len(tail):
            tail = self.store.get(name, max(0, size - length)) or b""
        return _CONTENTS.decode(self.cipher.open(tail[-length:-_LENGTH_BYTES], _pack_label(name), name))

    def _register(self, name: str, contents: Iterable[tuple[bytes, int]]) -> None:
        start = 0
        for object_id, length in contents:
            self.index[object_id] = Location(name, start, length)
            start += length
        self._packs.add(name)

    def put_pack(self, sealed: dict[bytes, bytes]) -> int:
        name = f"{self.prefix}packs/{secrets.token_hex(16)}"
        contents = [(object_id, len(data)) for object_id, data in sealed.items()]
        trailer = self.cipher.seal(msgspec.msgpack.encode(contents), _pack_label(name))
        pack = b"".join((*sealed.values(), trailer, len(trailer).to_bytes(_LENGTH_BYTES, "big")))
        self.store.put(name, pack)
        self._register(name, contents)
        return len(pack)

    def locate(self, object_id: bytes) -> Location:
        if object_id not in self.index:
            cause = f"{self._unreadable[0]} is damaged or not for this key" if self._unreadable else "a pack is missing"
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
            if run and not _continues(run[0][1], run[-1][1], location):
                yield from self._read_run(run)
                run = []
            run.append((object_id, location))
        if run:
            yield from self._read_run(run)

    def _read_run(self, run: list[tuple[bytes, Location]]) -> Iterator[bytes]:
        first, last = run[0][1], run[-1][1]
        span = self.store.get(first.pack, first.start, last.start + last.length - first.start)
        if span is None:
            raise Damaged(f"{first.pack} is missing from the store. Bring it back from a backup.")
        for object_id, (pack, start, length) in run:
            yield self.cipher.open(span[start - first.start : start - first.start + length], object_id, pack)


def _pack_label(name: str) -> bytes:
    return b"pack " + name.rpartition("/")[2].encode()


def _continues(first: Location, last: Location, following: Location) -> bool:
    return following.pack == first.pack and last.start <= following.start <= last.start + last.length + _GAP_BYTES


class PackWriter:
    """Gathers new objects into packs, from any number of threads. They are durable once `flush` returns."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.added_bytes = 0
        self._lock = threading.Lock()
        self._taken: set[bytes] = set()
        self._sealed: dict[bytes, bytes] = {}
        self._size = 0

    def add(self, data: bytes) -> bytes:
        object_id = self.repository.cipher.identify(data)
        with self._lock:
            if object_id in self.repository.index or object_id in self._taken:
                return object_id
            self._taken.add(object_id)
        sealed = self.repository.cipher.seal(data, object_id)
        with self._lock:
            self._sealed[object_id] = sealed
            self._size += len(sealed)
            full = self._size >= PACK_BYTES
        if full:
            self.flush()
        return object_id

    def flush(self) -> None:
        with self._lock:
            sealed, self._sealed, self._size = self._sealed, {}, 0
        if sealed:
            size = self.repository.put_pack(sealed)
            with self._lock:
                self.added_bytes += size
