"""The object store's interface. Objects are written once and never changed."""

from pathlib import Path
from typing import NamedTuple, Protocol

from deadreckon.errors import Denied


class Listed(NamedTuple):
    size: int
    written_at: float


class Store(Protocol):
    """Methods block, may be called from any thread, and raise StoreError when the store is out of order."""

    @property
    def folder(self) -> Path | None:
        """Where it lies on this host, so that snapshots can leave it out."""

    def put(self, name: str, data: bytes) -> bool:
        """Store durably. False if the name is taken, in which case nothing changes."""

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        """None if there is no such object. A range past the end comes back short."""

    def listing(self, prefix: str) -> dict[str, Listed]:
        """The objects directly under a prefix that ends in a slash. One that begins with a dot is litter."""

    def delete(self, name: str) -> None:
        """For the janitor alone. Harmless if the object is gone."""


class Confined:
    """A store as one role may use it. This catches our own mistakes; only the store itself can stop an intruder."""

    def __init__(self, inner: Store, readable: tuple[str, ...], writable: tuple[str, ...]) -> None:
        self.inner, self._readable, self._writable = inner, readable, writable
        self.folder = inner.folder

    def _checked(self, name: str, allowed: tuple[str, ...]) -> str:
        if not name.startswith(allowed):
            raise Denied(f"this role has no such access to {name}")
        return name

    def put(self, name: str, data: bytes) -> bool:
        return self.inner.put(self._checked(name, self._writable), data)

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self.inner.get(self._checked(name, self._readable), start, length)

    def listing(self, prefix: str) -> dict[str, Listed]:
        return self.inner.listing(self._checked(prefix, self._readable))

    def delete(self, name: str) -> None:
        raise Denied(f"only the janitor may delete {name}")
