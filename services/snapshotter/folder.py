"""One task's folder on this host. Methods block, and run one at a time."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from deadreckon.errors import WorkspaceError, WorkspaceGone
from deadreckon.host import markers, processes
from deadreckon.host.home import Home
from deadreckon.schemas.values import Snapshot
from deadreckon.schemas.work import Change, Checkpoint, FolderRequest, Found, Inspect, Restore, Seed
from deadreckon.snapshots import cache, scan, tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.snapshots.scan import Exclusions
from deadreckon.storage.repository import Repository

_CACHE_SAVED_EVERY_SECONDS = 30.0
_CACHE_WORTH_BYTES = 16 * 1024 * 1024


class Folder:
    def __init__(self, home: Home, repository: Repository, task: str, path: Path, worker: str) -> None:
        self._home, self._repository, self._task, self._path, self._worker = home, repository, task, path, worker
        self._cache_path = home.cache / f"{task}-{home.folder_key(path)}"
        self._cache: StatCache | None = None
        self._cache_saved_at = float("-inf")

    def _private(self, folder: Path) -> frozenset[bytes]:
        return markers.private_paths(folder, self._home.path, self._repository.store.folder)

    def _exclusions(self, patterns: tuple[str, ...]) -> Exclusions:
        return Exclusions(patterns, self._private(self._path))

    def _fresh_cache(self) -> StatCache:
        """The cache, checked against what the store holds now."""
        self._repository.refresh_index()
        self._cache = self._cache or cache.load(self._cache_path, self._repository)
        cache.forget_unstored(self._cache, self._repository)
        return self._cache

    def _keep_cache(self, progress: Progress) -> None:
        due = time.monotonic() - self._cache_saved_at > _CACHE_SAVED_EVERY_SECONDS
        if self._cache is not None and progress.done_bytes and (due or progress.done_bytes > _CACHE_WORTH_BYTES):
            self._cache_saved_at = time.monotonic()
            with suppress(OSError):
                cache.save(self._cache, self._cache_path, self._repository)

    def _take(
        self, known: StatCache, patterns: tuple[str, ...], progress: Progress, only: tuple[bytes, ...] | None = None
    ) -> Snapshot:
        snapshot = scan.take(self._repository, self._path, known, self._exclusions(patterns), progress, only)
        self._keep_cache(progress)
        return snapshot

    def _mark(self, request: FolderRequest, snapshot: str | None, *, restoring: bool) -> None:
        markers.write(self._home, self._path, self._task, request.epoch, snapshot, restoring=restoring)

    def _own_marker(self) -> markers.Marker | None:
        marker = markers.read(self._home, self._path)
        ours = marker is not None and self._task in marker.epochs and marker.identity == markers.identity(self._path)
        return marker if ours else None

    def _check_fence(self, request: FolderRequest) -> None:
        marker = self._own_marker()
        if marker is not None and marker.epochs[self._task] > request.epoch:
            raise WorkspaceError(f"{self._path} now belongs to a later lease")

    def inspect(self, request: Inspect, progress: Progress) -> Found:
        vacant = markers.is_vacant(self._path, self._private(self._path))
        snapshot = None if vacant else self._take(self._fresh_cache(), request.exclude, progress)
        changes = self._changes(request.committed, snapshot.id) if snapshot else ()
        if (marker := self._own_marker()) is None:
            return Found(snapshot, changes)
        rebooted = marker.boot != markers.boot_id()
        return Found(snapshot, changes, marker.epochs[self._task], marker.restoring, rebooted)

    def _changes(self, old: str, new: str) -> tuple[Change, ...]:
        roots = (tree.load_manifest(self._repository, snapshot).root for snapshot in (old, new))
        return tuple(
            Change(d.path, "removed" if d.new is None else "changed" if d.old else "added", self._changed_at(d.path))
            for d in tree.differences(self._repository, *roots)
            if not tree.only_touched(d)
        )

    def _changed_at(self, path: bytes) -> int:
        """For a path that is gone, its nearest folder tells."""
        while True:
            try:
                return os.lstat(os.path.join(os.fsencode(self._path), path)).st_ctime_ns
            except OSError:
                if not path:
                    return 0
                path = path.rpartition(b"/")[0]

    def checkpoint(self, request: Checkpoint, progress: Progress) -> Snapshot:
        self._check_fence(request)
        if request.adopt:
            if markers.identity(self._path) is None:
                raise WorkspaceError(f"the workspace {self._path} is missing. Put it back, and resume the task.")
            snapshot = self._take(self._fresh_cache(), request.exclude, progress)
            self._mark(request, snapshot.id, restoring=False)
            return snapshot
        known = self._cache or self._fresh_cache()
        snapshot = self._take(
            known, request.exclude, progress, request.only if known.snapshot == request.parent else None
        )
        if self._own_marker() is None:  # checked last, since it may have gone during the walk
            raise WorkspaceGone(f"the workspace {self._path} was replaced")
        return snapshot

    def save(self, progress: Progress) -> Snapshot | None:
        if markers.identity(self._path) is None:
            return None
        return self._take(self._fresh_cache(), (), progress)

    def restore(self, request: Restore, progress: Progress) -> list[str]:
        self._check_fence(request)
        now = self.save(progress)
        if now is not None and now.entries and now.id != request.saved:
            raise WorkspaceError(f"{self._path} keeps changing. End whatever writes to it, and resume the task.")
        return self._replace(request, request.target, now.id if now else None, progress)

    def _replace(self, request: FolderRequest, target_id: str, current_id: str | None, progress: Progress) -> list[str]:
        known = self._fresh_cache()
        target = tree.load_manifest(self._repository, target_id)
        current = tree.load_manifest(self._repository, current_id) if current_id else None
        self._path.mkdir(parents=True, exist_ok=True)
        self._mark(request, target_id, restoring=True)
        dropped = restore(self._repository, self._path, target, current, known, self._exclusions(()), progress)
        self._mark(request, target_id, restoring=False)
        self._keep_cache(progress)
        return dropped

    def seed(self, request: Seed, progress: Progress) -> None:
        """Fill a folder that the worker owns, and in which no tool has run yet."""
        self._check_fence(request)
        source = Path(request.source)
        current = self.save(progress)
        if source.is_absolute() and source.is_dir() and not _is_bare_repository(source):
            exclusions = Exclusions(request.exclude, self._private(source))
            copied = scan.take(self._repository, source, StatCache(), exclusions, progress)
            self._replace(request, copied.id, current.id if current else None, progress)
            return
        if current is not None:
            shutil.rmtree(self._path)
        self._clone(request.source)

    def _clone(self, url: str) -> None:
        environment = processes.command_environment(os.environ)
        environment |= {"GIT_TERMINAL_PROMPT": "0", processes.OWNER_VARIABLE: f"{self._worker}/clone"}
        command = ["git", "clone", "--quiet", "--no-hardlinks", "--", url, str(self._path)]
        try:
            clone = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        except FileNotFoundError as error:
            raise WorkspaceError("--from with a Git URL needs git. Install it, and resume the task.") from error
        if clone.returncode:
            words = " ".join(clone.stderr.decode(errors="replace").split())
            raise WorkspaceError(f"git could not clone the source: {words}")


def _is_bare_repository(folder: Path) -> bool:
    return (folder / "HEAD").is_file() and (folder / "objects").is_dir() and (folder / "refs").is_dir()
