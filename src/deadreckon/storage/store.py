"""The object store's interface, and the store as a local folder. Objects are written once and never changed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from deadreckon.errors import Denied, StoreError
from deadreckon.storage import disk_names, files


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


def bytes_under(store: Store, prefix: str) -> int:
    return sum(each.size for each in store.listing(prefix).values())


class Confined:
    """A store as one role may use it. This catches our own mistakes; only the store itself can stop an intruder."""

    def __init__(self, inner: Store, readable: tuple[str, ...], writable: tuple[str, ...]) -> None:
        self.inner, self._readable, self._writable = inner, readable, writable

    @property
    def folder(self) -> Path | None:
        return self.inner.folder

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


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def _translated(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot {verb} the store at {self.folder}: {error.strerror}. Make room or mend it."
            raise StoreError(message) from error

    def _paths(self, name: str) -> list[str]:
        """Where it is written; and, for an id with capitals, where release 0.1.0 wrote it."""
        parts = name.split("/", 2)
        if len(parts) == 3:
            parts[1] = disk_names.name_of(parts[1])
        return [f"{self.folder}/{each}" for each in dict.fromkeys(("/".join(parts), name))]

    def put(self, name: str, data: bytes) -> bool:
        with self._translated("write to"):
            return files.write_file(Path(self._paths(name)[0]), data, replace=False)

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        with self._translated("read"):
            for path in self._paths(name):
                with suppress(FileNotFoundError), open(path, "rb") as file:
                    file.seek(start)
                    return file.read(length)
        return None

    def listing(self, prefix: str) -> dict[str, Listed]:
        listed: dict[str, Listed] = {}
        with self._translated("read"):
            for path in self._paths(prefix):
                with suppress(FileNotFoundError):
                    listed = _list(Path(path), prefix) | listed
        return listed

    def delete(self, name: str) -> None:
        with self._translated("delete from"):
            for path in self._paths(name):
                with suppress(FileNotFoundError):
                    os.unlink(path)
                    return

    def remove_if_empty(self, prefix: str) -> None:
        """Unlike a prefix on S3, an empty folder takes room. Nobody may be writing there."""
        for path in self._paths(prefix):
            with suppress(OSError):
                os.rmdir(path)


def _list(folder: Path, prefix: str) -> dict[str, Listed]:
    listed = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_file():
                    listed[prefix + entry.name] = Listed(entry.stat().st_size, entry.stat().st_mtime)
    # A writer may have died between naming an object and syncing its folder; callers rely on what they list.
    files.sync_folder(folder)
    return listed
