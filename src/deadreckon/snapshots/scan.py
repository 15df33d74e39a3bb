"""Takes a snapshot of a folder. It never writes there (NOTHING-DESTROYED), and follows no link."""

import errno
import fnmatch
import os
import re
import stat
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deadreckon.errors import WorkspaceError, WorkspaceGone
from deadreckon.schemas.values import Snapshot
from deadreckon.snapshots import tree
from deadreckon.snapshots.cache import Listing, Seen, StatCache, trusted
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.reading import Signature, read_file, read_xattrs, signature
from deadreckon.snapshots.tree import Entry, LeftOut, Manifest, join
from deadreckon.storage.batches import in_batches
from deadreckon.storage.packing import PackWriter
from deadreckon.storage.repository import Repository

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_CACHEDIR_SIGNATURE = b"Signature: 8a477f597d28d172789f06886806bc55"
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_SKIPPED = {errno.EACCES: "not readable", errno.EPERM: "not readable", errno.ENAMETOOLONG: "past the longest path"}


@dataclass(frozen=True)
class Exclusions:
    patterns: tuple[str, ...] = ()
    """Globs. One with a slash matches a path from the root; one without matches a name at any depth."""
    private: frozenset[bytes] = frozenset()
    """Paths of our own, such as the home, which are never read, restored or removed."""
    cachedir_tag: bool = False
    """Also leave out folders that hold a CACHEDIR.TAG."""


def _matcher(patterns: list[str]) -> re.Pattern[bytes] | None:
    return re.compile(os.fsencode("|".join(map(fnmatch.translate, patterns)))) if patterns else None


def take(
    repository: Repository,
    folder: Path,
    cache: StatCache,
    exclusions: Exclusions,
    progress: Progress,
    only: Collection[bytes] | None = None,
) -> Snapshot:
    """Snapshot the folder and bring the cache up to date. With `only`, all else is taken from the cache."""
    try:
        root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise WorkspaceGone(f"the workspace {folder} is gone") from error
    try:
        return _Scan(repository, root, cache, exclusions, progress).run(only)
    except OSError as error:
        name = tree.shown(os.fsencode(error.filename or ""))
        raise WorkspaceError(f"cannot read {name} in {folder}: {error.strerror}") from error
    finally:
        os.close(root)


class _Scan:
    def __init__(
        self, repository: Repository, root: int, cache: StatCache, exclusions: Exclusions, progress: Progress
    ) -> None:
        self.root, self.cache, self.progress = root, cache, progress
        self.writer = PackWriter(repository)
        self.private, self.cachedir_tag = exclusions.private, exclusions.cachedir_tag
        self.terms = exclusions
        # A tag inside a folder changes what its parent holds, with no change to the parent.
        self.same_terms = cache.terms == exclusions and not exclusions.cachedir_tag
        patterns = [pattern.rstrip("/") for pattern in exclusions.patterns]
        self.excluded_names = _matcher([pattern for pattern in patterns if "/" not in pattern])
        self.excluded_paths = _matcher([pattern.lstrip("/") for pattern in patterns if "/" in pattern])
        self.longest_path = os.fpathconf(root, "PC_PATH_MAX") - 1
        self.started_ns = time.time_ns()
        self.listings: dict[bytes, Listing] = {}
        self.changed: set[bytes] = set()
        self.to_read: list[tuple[bytes, bytes, int]] = []
        self.read: list[tuple[bytes, Signature]] = []
        self.linked: dict[int, list[tuple[bytes, bytes]]] = {}
        self.unstable: set[bytes] = set()

    def run(self, only: Collection[bytes] | None) -> Snapshot:
        partial = (
            only is not None
            and self.cache.snapshot is not None
            and self.cache.terms == self.terms
            and not self._needs_walk(only)
        )
        self._walk(_by_folder(only) if only is not None and partial else None)
        self.progress.total_bytes += sum(size for _, _, size in self.to_read)
        in_batches(self.to_read, lambda item: item[2], self._read_files)
        self._find_unstable()
        if not partial:
            self._name_inodes()
        root = self._write_nodes()
        left_out, excluded, skipped = self._write_left_out(partial)
        unstable = tuple(sorted(self.unstable))
        snapshot_id = self.writer.add(msgspec.msgpack.encode(Manifest(tree.FORMAT_VERSION, root, left_out, unstable)))
        self.writer.flush()
        # Only now: a cache must never name a chunk that is not stored.
        if partial:
            self.cache.listings.update(self.listings)
        else:
            self.cache.listings = self.listings
        self.cache.snapshot, self.cache.left_out = (
            None if unstable else snapshot_id.hex(),
            (left_out, excluded, skipped),
        )
        self.cache.terms = self.terms
        return Snapshot(
            id=snapshot_id.hex(),
            entries=root.below,
            size=root.size,
            added_bytes=self.writer.added_bytes,
            stored_bytes=self.writer.repository.stored_bytes,
            excluded=excluded,
            skipped=skipped,
            unstable=tree.sample([tree.shown(path) for path in unstable]),
        )

    def _write_left_out(self, partial: bool) -> tuple[bytes, int, tuple[str, ...]]:
        def as_before(path: bytes, listing: Listing) -> bool:
            before = self.cache.listings.get(path) or Listing()
            return (set(listing.excluded), set(listing.skipped)) == (set(before.excluded), set(before.skipped))

        if partial and self.cache.left_out and all(as_before(*item) for item in self.listings.items()):
            return self.cache.left_out
        listings = (self.cache.listings | self.listings if partial else self.listings).values()
        excluded = tuple(sorted(path for listing in listings for path in listing.excluded))
        skipped = tuple(sorted(item for listing in listings for item in listing.skipped))
        object_id = self.writer.add(msgspec.msgpack.encode(LeftOut(excluded, skipped)))
        return object_id, len(excluded), tree.sample([f"{tree.shown(path)} ({why})" for path, why in skipped])

    def _needs_walk(self, paths: Collection[bytes]) -> bool:
        """A change to one name of a file bears on its other names, and a new tag on its whole folder."""
        for folder, _, name in (path.rpartition(b"/") for path in paths):
            seen = self.cache.listings.get(folder, Listing()).children.get(name)
            if (seen is not None and seen.linked) or name == b"CACHEDIR.TAG":
                return True
        return False

    def _walk(self, only: dict[bytes, set[bytes]] | None) -> None:
        pending = [b""]
        while pending:
            self.progress.advance()
            path = pending.pop()
            try:
                descriptor = os.open(path or b".", FOLDER_FLAGS, dir_fd=self.root)
            except OSError as error:
                if not path:
                    raise
                self._leave_out(*path.rpartition(b"/")[::2], error)
                continue
            try:
                names = only.get(path) if only is not None and path in self.cache.listings else None
                pending += reversed(self._list(path, descriptor, names))
            finally:
                os.close(descriptor)

    def _list(self, path: bytes, descriptor: int, only: set[bytes] | None) -> list[bytes]:
        """Fill in one folder's listing, and return its subfolders."""
        before = self.cache.listings.get(path) or Listing()
        status = os.fstat(descriptor)
        listing = self.listings[path] = Listing()
        if only is not None:
            relisted = {join(path, name) for name in only}
            listing.children = {name: seen for name, seen in before.children.items() if name not in only}
            listing.excluded = [other for other in before.excluded if other not in relisted]
            listing.skipped = [item for item in before.skipped if item[0] not in relisted]
        if before.own is not None and before.own.signature == signature(status):
            listing.own = before.own
        else:
            name, mode = path.rpartition(b"/")[2], stat.S_IMODE(status.st_mode)
            entry = Entry(name, "folder", mode, status.st_mtime_ns, xattrs=read_xattrs(descriptor))
            listing.own = Seen(entry, trusted(signature(status), self.started_ns))
            self.changed.add(path)
        if only is not None:
            names = sorted(only)
        elif listing.own is before.own and self.same_terms and not before.skipped:  # no name has come or gone
            listing.children, listing.excluded = before.children.copy(), before.excluded
            names = _changed_names(before.children, descriptor)
        else:
            names = sorted(map(os.fsencode, os.listdir(descriptor)))
        subfolders = []
        for name in names:
            listing.children.pop(name, None)
            try:
                status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                if self._take(path, name, status, before.children.get(name), descriptor):
                    subfolders.append(join(path, name))
            except OSError as error:
                # A name that we were given, and did not list, need not exist.
                if only is None or error.errno != errno.ENOENT:
                    self._leave_out(path, name, error)
        return subfolders

    def _take(self, folder: bytes, name: bytes, status: os.stat_result, seen: Seen | None, descriptor: int) -> bool:
        """Note one entry. True if it is a folder to go into."""
        listing, path, mode = self.listings[folder], join(folder, name), status.st_mode
        if path in self.private:
            return False
        if (self.excluded_names and self.excluded_names.match(name)) or (
            self.excluded_paths and self.excluded_paths.match(path)
        ):
            listing.excluded.append(path)
        elif len(path) > self.longest_path:
            listing.skipped.append((path, f"its path is past the limit of {self.longest_path} bytes"))
        elif stat.S_ISDIR(mode):
            if not (self.cachedir_tag and _is_tagged(name, descriptor)):
                return True
            listing.excluded.append(path)
        elif stat.S_ISREG(mode):
            if status.st_nlink > 1:
                self.linked.setdefault(status.st_ino, []).append((folder, name))
            if seen is not None and seen.signature == signature(status):
                listing.children[name] = seen
            else:
                self.to_read.append((folder, name, status.st_size))
        elif seen is not None and seen.signature == signature(status):
            listing.children[name] = seen
        elif stat.S_ISLNK(mode):
            entry = Entry(name, "link", 0, status.st_mtime_ns, content=(os.readlink(name, dir_fd=descriptor),))
            listing.children[name] = Seen(entry, trusted(signature(status), self.started_ns))
            self.changed.add(folder)
        else:
            kind = "a FIFO" if stat.S_ISFIFO(mode) else "a socket" if stat.S_ISSOCK(mode) else "a device"
            listing.skipped.append((path, kind))
        return False

    def _leave_out(self, folder: bytes, name: bytes, error: OSError) -> None:
        if error.errno in _VANISHED:
            self.unstable.add(join(folder, name))
        elif error.errno in _SKIPPED:
            self.listings[folder].skipped.append((join(folder, name), _SKIPPED[error.errno]))
        else:
            raise error

    def _read_files(self, batch: Sequence[tuple[bytes, bytes, int]]) -> None:
        for folder, name, size in batch:
            self.changed.add(folder)
            try:
                entry, read_at = read_file(self.root, join(folder, name), self.writer)
            except OSError as error:
                self._leave_out(folder, name, error)
                continue
            self.listings[folder].children[name] = Seen(entry, trusted(read_at, self.started_ns))
            self.read.append((join(folder, name), read_at))
            self.progress.advance(size)

    def _find_unstable(self) -> None:
        """Files that belong together, like a database and its journal, agree only if none moved on meanwhile."""
        for path, read_at in self.read:
            try:
                if signature(os.stat(path, dir_fd=self.root, follow_symlinks=False)) == read_at:
                    continue
            except OSError:
                pass
            self.unstable.add(path)

    def _name_inodes(self) -> None:
        for places in self.linked.values():
            places = [(folder, name) for folder, name in places if name in self.listings[folder].children]
            first = min(join(*place) for place in places) if len(places) > 1 else b""
            for folder, name in places:
                seen = self.listings[folder].children[name]
                if seen.entry.inode != first or not seen.linked:
                    self.listings[folder].children[name] = Seen(replace(seen.entry, inode=first), seen.signature, True)
                    self.changed.add(folder)

    def _write_nodes(self) -> Entry:
        """Children before parents. A folder in which nothing changed keeps its node."""
        for path, listing in reversed(self.listings.items()):
            before = self.cache.listings.get(path)
            own = listing.own
            assert own is not None
            if path in self.changed or before is None or listing.children.keys() != before.children.keys():
                entries = [listing.children[name].entry for name in sorted(listing.children)]
                node = self.writer.add(msgspec.msgpack.encode(entries))
                size, below = sum(e.size for e in entries), sum(e.below + 1 for e in entries)
                own = listing.own = Seen(replace(own.entry, content=(node,), size=size, below=below), own.signature)
                self.changed.add(path.rpartition(b"/")[0])
            if path:
                self.listings[path.rpartition(b"/")[0]].children[own.entry.name] = Seen(own.entry, None)
        assert own is not None
        return own.entry


def _changed_names(known: dict[bytes, Seen], folder: int) -> list[bytes]:
    """The hot loop of a walk: which entries need a closer look?"""
    lstat = os.lstat
    try:
        return [
            name
            for name, seen in known.items()
            if seen.linked or seen.signature is None or seen.signature != signature(lstat(name, dir_fd=folder))
        ]
    except OSError:
        return list(known)


def _is_tagged(name: bytes, parent: int) -> bool:
    try:
        descriptor = os.open(name + b"/CACHEDIR.TAG", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        with open(descriptor, "rb") as tag:
            return tag.read(len(_CACHEDIR_SIGNATURE)) == _CACHEDIR_SIGNATURE
    except OSError:
        return False


def _by_folder(paths: Collection[bytes]) -> dict[bytes, set[bytes]]:
    """For each folder on the way to these paths, the names in it to look at."""
    names: dict[bytes, set[bytes]] = {b"": set()}
    for path in paths:
        while path:
            path, _, name = path.rpartition(b"/")
            names.setdefault(path, set()).add(name)
    return names
