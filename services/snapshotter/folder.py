"""One task's folder on this host. Methods block, and run one at a time."""

import filecmp
import os
import shutil
import stat
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from msgspec.structs import replace

from deadreckon.errors import Damaged, DeadreckonError, StoreError, WorkspaceError, WorkspaceGone
from deadreckon.host import markers, processes, system
from deadreckon.host.home import Home
from deadreckon.schemas import work
from deadreckon.schemas.commands import Problem
from deadreckon.schemas.events import ShadowCompared
from deadreckon.schemas.values import Snapshot, shorten
from deadreckon.schemas.work import Change, Found, Place
from deadreckon.services.snapshotter.saved_caches import SavedCaches
from deadreckon.snapshots import cache, cloning, detaching, git_state, scan, tree, upkeep
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.snapshots.tree import Entry, Manifest
from deadreckon.snapshots.watching import Watch
from deadreckon.storage import files
from deadreckon.storage.repository import Repository

_SETTLE_SECONDS = 0.05
_SETTLE_TRIES = 600


class Folder:
    def __init__(self, home: Home, repository: Repository, place: Place, worker: str) -> None:
        self.repository, self.place, self.progress = repository, place, Progress()
        """The caller sets these anew for each request."""
        self._home, self._path, self._worker = home, Path(place.path), worker
        self.watch, self.in_use = Watch(), threading.Lock()
        self._saved_caches = SavedCaches(home, repository, place.task, self._path)
        self._cache: StatCache | None = None
        self._indexed: tuple[int, int] | None = None
        self._entries = 0

    def stop_watching(self) -> None:
        """Unless it is in use. The one method that may be called meanwhile."""
        if self.in_use.acquire(blocking=False):
            self.watch.close()
            self.in_use.release()

    def _private(self, folder: Path | None = None) -> frozenset[bytes]:
        return markers.private_paths(folder or self._path, self._home.path, self.repository.store.folder)

    def _known(self, *, fresh: bool = False) -> StatCache:
        """The cache, checked against the store under each new lease and after each clean-up has begun."""
        if fresh or self._cache is None or self._indexed != (self.place.epoch, self.place.generation):
            self.repository.refresh_index(self.place.retired)
            self._cache = self._cache or self._saved_caches.load()
            cache.forget_unstored(self._cache, self.repository)
            self.watch.doubt()
            self._indexed = self.place.epoch, self.place.generation
        return self._cache

    def _exclusions(self, folder: Path | None = None) -> Exclusions:
        return Exclusions(self.place.exclude, self._private(folder), self.place.cachedir_tag)

    def _take(self, at_rest: bool = False) -> Snapshot:
        if at_rest:
            self.watch.close()
        snapshot = self._scan(self._path, self._known(), self._saved_caches, None if at_rest else self.watch)
        self._entries = snapshot.entries
        return replace(snapshot, generation=self.place.generation)

    def _scan(self, folder: Path, known: StatCache, saved: SavedCaches, watch: Watch | None) -> Snapshot:
        """What the task was given goes to a base. All that it may have written stays under its own key."""
        repository, progress = self.repository, self.progress
        base, before = repository.first_base if self.place.is_new else "", (progress.done_bytes, progress.done_files)
        snapshot = scan.take(repository, folder, known, self._exclusions(folder), progress, watch, base)
        saved.note(known, progress.done_bytes - before[0], progress.done_files - before[1], is_of_base=bool(base))
        return snapshot

    def _take_settled(self, at_rest: bool) -> Snapshot:
        """Wait out a removal that is under way: `rm -rf` takes the root last, and half a tree must not be committed."""
        entries, added = self._entries, 0
        for _ in range(_SETTLE_TRIES):
            snapshot = self._take(at_rest)
            added += snapshot.added_bytes
            if snapshot.entries >= entries:
                break
            entries = snapshot.entries
            time.sleep(_SETTLE_SECONDS)
        return replace(snapshot, added_bytes=added)

    def _mark(self, snapshot: str | None, *, restoring: bool) -> None:
        markers.write(self._home, self._path, self.place.task, self.place.epoch, snapshot, restoring=restoring)

    def _own_marker(self) -> markers.Marker | None:
        return markers.read_own(self._home, self._path, self.place.task)

    def _check_fence(self) -> None:
        if (marker := self._own_marker()) is not None and marker.epochs[self.place.task] > self.place.epoch:
            raise WorkspaceError(f"{self._path} now belongs to a later lease")

    def authorize(self, _: work.Authorize) -> None:
        with suppress(StoreError) if self.place.mode != "enabled" else nullcontext():
            self._known(fresh=True)

    def inspect(self, request: work.Inspect) -> Found:
        committed, snapshot, paths = request.committed, None, []
        vacant = markers.is_vacant(self._path, self._private())
        if not vacant and committed.git is not None and (committed.git_only or self.place.mode == "disabled"):
            git = git_state.capture(self.repository, self._path, self._exclusions(), committed.git)
            snapshot = git_state.pointer(git, self.place.generation)
            differing = git_state.changed_paths(self.repository, self._path, committed.git, git)
            paths = [Change(path, "changed") for path in differing] if git != committed.git else []
        elif not vacant:
            snapshot = self._take()
            paths = self._differences(committed.id, snapshot.id) if snapshot.id != committed.id else []
        changes = tuple(
            replace(each, at_ns=self._changed_at(each.path), now=markers.file_state(self._at(each.path)))
            for each in paths
        )
        if (marker := self._own_marker()) is None:
            return Found(snapshot, changes)
        rebooted = marker.boot != system.boot_id()
        return Found(snapshot, changes, marker.epochs[self.place.task], marker.restoring, rebooted)

    def _differences(self, old: str, new: str) -> list[Change]:
        try:
            roots = [tree.load_manifest(self.repository, snapshot).root for snapshot in (old, new)]
            return [
                Change(d.path, d.kind, committed_ns=_modified_ns(d.old))
                for d in tree.differences(self.repository, *roots)
                if not tree.only_touched(d)
            ]
        except Damaged:
            return [Change(b"", "changed")]  # the folder may be the best copy that is left

    def _at(self, path: bytes) -> bytes:
        return os.path.join(os.fsencode(self._path), path)

    def _changed_at(self, path: bytes) -> int:
        """For a path that is gone, its nearest folder tells."""
        for nearest in (*tree.lineage(path), b""):
            with suppress(OSError):
                return os.lstat(self._at(nearest)).st_ctime_ns
        return 0

    def checkpoint(self, request: work.Checkpoint) -> work.Taken:
        self._check_fence()
        if request.adopt and markers.identity(self._path) is None:
            raise WorkspaceError(f"the workspace {self._path} is missing. Put it back, and resume the task.")
        mode, snapshot, problem = self.place.mode, None, None
        try:
            if mode != "disabled":
                snapshot = self._take() if request.adopt else self._take_settled(request.at_rest)
        except StoreError as error:
            if mode == "enabled":
                raise
            problem = Problem(error.code, str(error))
        if snapshot is None or mode == "shadow" or request.with_git:
            git = git_state.capture(self.repository, self._path, self._exclusions(), request.last_git)
            snapshot = git_state.pointer(git, self.place.generation) if snapshot is None else replace(snapshot, git=git)
        if request.adopt:
            self._mark(snapshot.id, restoring=False)
        elif self._own_marker() is None:  # checked last, since it may have gone during the walk
            raise WorkspaceGone(f"the workspace {self._path} was replaced")
        return work.Taken(snapshot, problem)

    def save(self, _: work.Save) -> Snapshot | None:
        return None if markers.is_vacant(self._path, self._private()) else self._take()

    def find_intact(self, request: work.FindIntact) -> str | None:
        self._known(fresh=True)
        return upkeep.newest_intact(self.repository, request.candidates)

    def _changed_meanwhile(self) -> WorkspaceError:
        return WorkspaceError(f"{self._path} changed just before its restore. Leave it alone, and resume the task.")

    def _as_saved(self, saved: str | None, target: str | None) -> Manifest | None:
        """What is in the folder, provided that it is still what was saved."""
        self._check_fence()
        if markers.is_vacant(self._path, self._private()):
            return None
        # A snapshotter that died in this very restore has left its own work, and the request has come again.
        marker = self._own_marker()
        left = marker and marker.restoring and (marker.epochs[self.place.task], marker.snapshot)
        ours = left == (self.place.epoch, target)
        if (now := self._take()).entries and now.id != saved and not ours and now.id != target:
            raise self._changed_meanwhile()
        return tree.load_manifest(self.repository, now.id)

    def _replace(self, target: Manifest, target_id: str | None, current: Manifest | None) -> list[str]:
        """Leaves the marker at `restoring`."""

        def begin() -> None:
            self._path.mkdir(parents=True, exist_ok=True)
            self._mark(target_id, restoring=True)

        exclusions = self._exclusions()
        known, before = self._known(), self.progress.done_bytes
        self.watch.doubt()
        dropped = restore(self.repository, self._path, target, current, known, exclusions, self.progress, begin)
        self._saved_caches.unsaved_bytes += self.progress.done_bytes - before
        return dropped

    def _roll_back(self, request: work.Restore, only: frozenset[bytes]) -> list[str]:
        """It sets no marker: if this is cut off, the whole folder must not be taken for half restored."""
        self._check_fence()
        now = self._take().id
        since_saved = {change.path for change in self._differences(request.saved or now, now)}
        if only & since_saved & {change.path for change in self._differences(request.target, now)}:
            raise self._changed_meanwhile()
        target, current = (tree.load_manifest(self.repository, each) for each in (request.target, now))
        cache, exclusions = self._known(), self._exclusions()
        return restore(self.repository, self._path, target, current, cache, exclusions, self.progress, only=only)

    def restore(self, request: work.Restore) -> list[str]:
        if request.only is not None:
            return list(tree.sample(self._roll_back(request, frozenset(request.only))))
        current = self._as_saved(request.saved, request.target)
        target = tree.load_manifest(self.repository, request.target)
        left_out = tree.load_left_out(self.repository, target)
        dropped = self._replace(target, request.target, current)
        if request.original is not None:
            detaching.detach(self._path, Path(request.original), trusted=request.trusted)
        self._mark(request.target, restoring=False)
        return self._missing(target, left_out, dropped)

    def list_left_out(self, request: work.ListLeftOut) -> list[str]:
        self._known()
        target = tree.load_manifest(self.repository, request.target)
        return self._missing(target, tree.load_left_out(self.repository, target), [])

    def _missing(self, target: Manifest, left_out: tree.LeftOut, dropped: list[str]) -> list[str]:
        missing = [f"{tree.shown(path)} ({why})" for path, why in left_out.skipped] + dropped
        unstable = map(tree.shown, target.unstable)
        missing += [f"the exact state of {name}, which changed while it was read" for name in unstable]
        gone = [path for path in left_out.excluded if not os.path.lexists(self._at(path))]
        return [*tree.sample(missing), *tree.sample([f"{tree.shown(path)} (excluded)" for path in gone])]

    def rebuild(self, request: work.Rebuild) -> work.Rebuilt:
        area = self._home.cache / f"scratch-{self._home.folder_key(self._path)}"
        shutil.rmtree(area, ignore_errors=True)  # of a rebuild that was killed
        files.make_folder(area)
        with tempfile.TemporaryDirectory(dir=area) as scratch:
            (built := Path(scratch, "git")).mkdir()
            losses, comparison = git_state.reconstruct(self.repository, request.git, built), None
            if request.compare_with is not None:
                comparison = _compare(self.repository, request.compare_with, built, self.progress)
            if request.accept_losses or not losses:
                self._move_in(built, self._as_saved(request.saved, None))
        return work.Rebuilt(tuple(losses), comparison)

    def _move_in(self, built: Path, current: Manifest | None) -> None:
        if current is not None:
            self._replace(replace(current, root=tree.emptied(self.repository, current.root)), None, current)
        self._path.mkdir(parents=True, exist_ok=True)
        self._mark(None, restoring=True)
        _move_beside(built, self._path)
        self._mark(None, restoring=False)

    def seed(self, request: work.Seed) -> None:
        """Fill a folder that the worker owns, and in which no tool has run yet."""
        self._check_fence()
        source = Path(request.source)
        if self._path.exists():  # a temporary folder is removed with the read-only ones in it too
            with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".") as doomed:
                self._path.rename(Path(doomed, "half-seeded"))
        if not source.is_absolute() or not source.is_dir() or _is_bare_repository(source):
            owner = {processes.OWNER_VARIABLE: f"{self._worker}/clone"}
            return cloning.clone(self.repository, request.source, self._path, owner)
        self._known()
        saved = SavedCaches(self._home, self.repository, self.place.task, source)
        cache.forget_unstored(known := saved.load(), self.repository)
        copied = self._scan(source, known, saved, None)
        self._replace(tree.load_manifest(self.repository, copied.id), copied.id, None)
        detaching.detach(self._path, source, trusted=request.trusted)
        return self._mark(copied.id, restoring=False)


def _move_beside(source: Path, target: Path) -> None:
    """What is in `target` already is excluded or our own, and stays."""
    for entry in source.iterdir():
        if not os.path.lexists(place := target / entry.name):
            shutil.move(entry, place)
        elif all(each.is_dir() and not each.is_symlink() for each in (entry, place)):
            _move_beside(entry, place)


def _modified_ns(entry: Entry | None) -> int | None:
    return None if entry is None else 0 if entry.kind == "folder" else entry.mtime_ns


def _is_bare_repository(folder: Path) -> bool:
    return (folder / "HEAD").is_file() and (folder / "objects").is_dir() and (folder / "refs").is_dir()


def _files(root: Path) -> dict[bytes, int]:
    """What Git could be expected to know of each file or link: its kind, and whether it is executable."""
    found, pending = {}, [b""]
    while pending:
        folder = pending.pop()
        with os.scandir(os.path.join(os.fsencode(root), folder)) as entries:
            for entry in entries:
                path, mode = tree.join(folder, entry.name), entry.stat(follow_symlinks=False).st_mode
                if path != b".git" and stat.S_ISDIR(mode):
                    pending.append(path)
                elif path != b".git":
                    found[path] = stat.S_IFMT(mode) | mode & stat.S_IXUSR
    return found


def _compare(repository: Repository, snapshot_id: str, by_git: Path, progress: Progress) -> ShadowCompared:
    """For shadow mode: the snapshot, restored beside what Git rebuilt, against that."""
    aside = by_git.with_name("aside")
    try:
        manifest = tree.load_manifest(repository, snapshot_id)
        dropped = restore(repository, aside, manifest, None, StatCache(), Exclusions(), progress)
        ours, gits = _files(aside), _files(by_git)
    except (DeadreckonError, OSError) as error:
        return ShadowCompared(shorten(str(error)))

    def same(path: bytes) -> bool:
        a, b = (os.path.join(os.fsencode(root), path) for root in (aside, by_git))
        if gits.get(path) != ours[path]:
            return False
        return os.readlink(a) == os.readlink(b) if stat.S_ISLNK(ours[path]) else filecmp.cmp(a, b, shallow=False)

    # Every chunk of the snapshot was verified, so where the two differ it is Git that is wrong.
    lost_by_git = [tree.shown(path) for path in sorted(ours) if not same(path)]
    lost_by_snapshot = [tree.shown(path) for path in sorted(gits.keys() - ours.keys())]
    error_text = f"it could not set {dropped[0]}" if dropped else None
    counts = len(lost_by_git), len(lost_by_snapshot)
    return ShadowCompared(error_text, *counts, tree.sample(lost_by_git), tree.sample(lost_by_snapshot))
