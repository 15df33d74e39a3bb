"""The store as a local folder."""

import os
from pathlib import Path

from deadreckon.errors import StoreError
from deadreckon.storage import files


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

    def sizes(self, prefix: str) -> dict[str, int]:
        try:
            with os.scandir(self._folder / prefix) as entries:
                kept = (e for e in entries if e.is_file() and not e.name.startswith(files.TEMPORARY_PREFIX))
                sizes = {prefix + entry.name: entry.stat().st_size for entry in kept}
            # A writer may have died between naming an object and syncing its folder; callers rely on what they list.
            files.sync_folder(self._folder / prefix)
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise self._out_of_order("read", error) from error
        return sizes
