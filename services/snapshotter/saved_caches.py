"""Keeps a folder's stat cache in the home: for the task's next lease, and for the next task on the same tree."""

from contextlib import suppress
from pathlib import Path

from deadreckon.host.home import Home
from deadreckon.snapshots import cache
from deadreckon.snapshots.cache import StatCache
from deadreckon.storage.repository import Repository

# Saving takes time in step with the tree, so it waits until reading the files again would take longer.
_WORTH_BYTES = 16 * 1024 * 1024
_WORTH_FILES = 1000


class SavedCaches:
    """Both files are named after the task that wrote them, so that its erasure takes them."""

    def __init__(self, home: Home, repository: Repository, task: str, folder: Path) -> None:
        self._repository, self._own = repository, home.stat_cache(task, folder)
        tree = repository.shared.tree if repository.shared else ""
        self._of_tree = home.stat_cache(task, folder / tree)
        self._others = f"*-{home.folder_key(folder / tree)}"
        self._is_saved, self.unsaved_bytes, self._files = False, 0, 0

    def _of_earlier_tasks(self) -> list[Path]:
        return list(self._of_tree.parent.glob(self._others)) if self._repository.shared else []

    def load(self) -> StatCache:
        found = cache.load(self._own, self._repository.cipher)
        for path in self._of_earlier_tasks() if found is None else ():
            found = found or cache.load(path, self._repository.naming)
        self._is_saved = found is not None
        return found or StatCache()

    def note(self, known: StatCache, read_bytes: int, read_files: int, *, is_of_base: bool) -> None:
        """After a scan. The one for later tasks is of a first snapshot, and shows nothing that it wrote."""
        repository = self._repository
        self.unsaved_bytes, self._files = self.unsaved_bytes + read_bytes, self._files + read_files
        is_worth = self.unsaved_bytes > _WORTH_BYTES or self._files > _WORTH_FILES
        if not (is_worth or (self.unsaved_bytes and not self._is_saved)):
            return
        self._is_saved, self.unsaved_bytes, self._files = True, 0, 0
        with suppress(OSError):
            if not is_of_base:
                cache.save(known, self._own, repository.cipher, repository)
                return
            for earlier in self._of_earlier_tasks():
                earlier.unlink(missing_ok=True)
            cache.save(known, self._of_tree, repository.naming, repository)
