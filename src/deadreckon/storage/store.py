"""The object store's interface. Objects are written once and never changed."""

from pathlib import Path
from typing import Protocol

from deadreckon.errors import UsageError
from deadreckon.storage.folder import FolderStore


class Store(Protocol):
    """Methods block, may be called from any thread, and raise StoreError when the store is out of order."""

    @property
    def folder(self) -> Path | None:
        """Where it lies on this host, so that snapshots can leave it out."""

    def put(self, name: str, data: bytes) -> bool:
        """Store durably. False if the name is taken, in which case nothing changes."""

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        """None if there is no such object. A range past the end comes back short."""

    def sizes(self, prefix: str) -> dict[str, int]:
        """The objects directly under a prefix that ends in a slash, by their full names."""


def open_store(location: str | None, home: Path) -> Store:
    if location is None:
        return FolderStore(home / "store")
    if "://" in location.removeprefix("file://"):
        raise UsageError(f"the store {location!r} is not a folder, and this release stores in folders only")
    return FolderStore(Path(location.removeprefix("file://")))
