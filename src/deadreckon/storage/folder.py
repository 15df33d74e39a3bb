"""The store as a local folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deadreckon.errors import StoreError
from deadreckon.storage import disk_names, files
from deadreckon.storage.store import Listed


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
