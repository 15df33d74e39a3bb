"""Gathers new objects into packs."""

import threading

from deadreckon.storage.repository import Repository

PACK_BYTES = 16 * 1024 * 1024
SMALL_PACK_BYTES = 256 * 1024
PACKS_PER_MERGE = 32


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
