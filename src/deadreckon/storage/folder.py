"""The store as a local folder."""

import os
from contextlib import suppress
from pathlib import Path

from deadreckon.errors import StoreError
from deadreckon.storage import files
from deadreckon.storage.store import Listed


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def folder(self) -> Path:
        return self._folder

    def _out_of_order(self, verb: str, error: OSError) -> StoreError:
        return StoreError(f"cannot {verb} the store at {self._folder}: {error.strerror}. Make room or mend it.")

    def put(self, name: str, data: bytes) -> bool:
        try:
            return files.write_file(self._folder / name, data, replace=False)
        except OSError as error:
            raise self._out_of_order("write to", error) from error

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                file.seek(start)
                return file.read(length)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._out_of_order("read", error) from error

    def listing(self, prefix: str) -> dict[str, Listed]:
        listed = {}
        try:
            with os.scandir(self._folder / prefix) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        if entry.is_file():
                            listed[prefix + entry.name] = Listed(entry.stat().st_size, entry.stat().st_mtime)
            # A writer may have died between naming an object and syncing its folder; callers rely on what they list.
            files.sync_folder(self._folder / prefix)
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise self._out_of_order("read", error) from error
        return listed

    def delete(self, name: str) -> None:
        try:
            (self._folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise self._out_of_order("delete from", error) from error
