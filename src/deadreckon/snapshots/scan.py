"""Takes a snapshot of a folder. It never writes there (NOTHING-DESTROYED), and follows no link."""

import errno
import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deadreckon.errors import WorkspaceError, WorkspaceGone
from deadreckon.schemas.values import Snapshot
from deadreckon.snapshots import attributes, tree
from deadreckon.snapshots.cache import Listing, Seen, StatCache, trusted
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.reading import Signature, read_file, signature
from deadreckon.snapshots.tree import Entry, LeftOut, Manifest, join
from deadreckon.storage.batches import in_batches
from deadreckon.storage.files import closing
from deadreckon.storage.repository import PackWriter, Repository

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_SKIPPED = {errno.EACCES: "not readable", errno.EPERM: "not readable", errno.ENAMETOOLONG: "past the longest path"}


def take(
    repository: Repository, folder: Path, cache: StatCache, exclusions: Exclusions, progress: Progress
) -> Snapshot:
    """Snapshot the folder and bring the cache up to date. Anyone may have changed anything, so all is looked at."""
    try:
        root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise WorkspaceGone(f"the workspace {folder} is gone") from error
    try:
        return _Scan(repository, root, cache, exclusions, progress).run()
    except OSError as error:
        raise WorkspaceError(f"cannot read {tree.shown(error.filename or '')} in {folder}: {error.strerror}") from error
    finally:
        os.close(root)


class _Scan:
    def __init__(
        self, repository: Repository, root: int, cache: StatCache, exclusions: Exclusions, progress: Progress
    ) -> None:
        self.root, self.cache, self.progress = root, cache, progress
        self.writer = PackWriter(repository)
        self.exclusions, self.same_terms = exclusions, cache.terms == exclusions
        self.longest_path = os.fpathconf(root, "PC_PATH_MAX") - 1
        self.started_ns = time.time_ns()
        self.listings: dict[bytes, Listing] = {}
        self.changed: set[bytes] = set()
        self.to_read: list[tuple[bytes, bytes, int]] = []
        self.read: list[tuple[bytes, Signature]] = []
        self.linked: dict[tuple[int, int], list[tuple[bytes, bytes]]] = {}
        self.unstable: set[bytes] = set()

    def run(self) -> Snapshot:
        self._walk()
        self.progress.total_bytes += sum(size for _, _, size in self.to_read)
        in_batches(self.to_read, lambda item: item[2], self._read_files)
        self._find_unstable()
        self._name_inodes()
        root = self._write_nodes()
        excluded = tuple(sorted(path for listing in self.listings.values() for path in listing.excluded))
        skipped = tuple(sorted(item for listing in self.listings.values() for item in listing.skipped))
        left_out = self.writer.add(msgspec.msgpack.encode(LeftOut(excluded, skipped)))
        unstable = tuple(sorted(self.unstable))
        snapshot_id = self.writer.add(msgspec.msgpack.encode(Manifest(tree.FORMAT_VERSION, root, left_out, unstable)))
        self.writer.flush()
        # Only now: a cache must never name a chunk that is not stored.
        self.cache.listings, self.cache.terms = self.listings, self.exclusions
        return Snapshot(
            id=snapshot_id.hex(),
            entries=root.below,
            size=root.size,
            added_bytes=self.writer.added_bytes,
            stored_bytes=self.writer.repository.stored_bytes,
            excluded=len(excluded),
            skipped=tree.sample([f"{tree.shown(path)} ({why})" for path, why in skipped]),
            unstable=tree.sample([tree.shown(path) for path in unstable]),
        )

    def _walk(self) -> None:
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
            with closing(descriptor):
                pending += reversed(self._list(path, descriptor))

    def _list(self, path: bytes, descriptor: int) -> list[bytes]:
        """Fill in one folder's listing, and return its subfolders."""
        before = self.cache.listings.get(path) or Listing()
        status = os.fstat(descriptor)
        listing = self.listings[path] = Listing()
        if before.own is not None and before.own.signature == signature(status):
            listing.own = before.own
        else:
            name, mode = path.rpartition(b"/")[2], stat.S_IMODE(status.st_mode)
            entry = Entry(name, "folder", mode, status.st_mtime_ns, xattrs=attributes.read(descriptor))
            listing.own = Seen(entry, trusted(signature(status), self.started_ns))
            self.changed.add(path)
        # Always listed: not every disk changes a folder's time when a name comes or goes.
        names = set(os.fsencode("/".join(os.listdir(descriptor))).split(b"/")) - {b""}
        if self.same_terms:
            listing.children = _unchanged(before.children, names, descriptor)
        subfolders = []
        for name in sorted(names - listing.children.keys()):
            try:
                status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                if self._take(path, name, status, before.children.get(name), descriptor):
                    subfolders.append(join(path, name))
            except OSError as error:
                self._leave_out(path, name, error)
        return subfolders

    def _take(self, folder: bytes, name: bytes, status: os.stat_result, seen: Seen | None, descriptor: int) -> bool:
        """Note one entry. True if it is a folder to go into."""
        listing, path, mode = self.listings[folder], join(folder, name), status.st_mode
        if path in self.exclusions.private:
            return False
        if self.exclusions.matches(path):
            listing.excluded.append(path)
        elif len(path) > self.longest_path:
            listing.skipped.append((path, f"its path is past the limit of {self.longest_path} bytes"))
        elif stat.S_ISDIR(mode):
            if not self.exclusions.is_tagged(name, descriptor):
                return True
            listing.excluded.append(path)
        elif stat.S_ISREG(mode):
            if status.st_nlink > 1:
                self.linked.setdefault((status.st_dev, status.st_ino), []).append((folder, name))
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
                entry, read_at, has_writer = read_file(self.root, join(folder, name), self.writer)
            except OSError as error:
                self._leave_out(folder, name, error)
                continue
            children = self.listings[folder].children
            children[name] = Seen(entry, None if has_writer else trusted(read_at, self.started_ns))
            self.read.append((join(folder, name), read_at))
            self.progress.advance(size)

    def _find_unstable(self) -> None:
        """Files that belong together, like a database and its journal, agree only if none moved on meanwhile."""
        for path, read_at in self.read:
            with suppress(OSError):
                if signature(os.stat(path, dir_fd=self.root, follow_symlinks=False)) == read_at:
                    continue
            self.unstable.add(path)

    def _name_inodes(self) -> None:
        for places in self.linked.values():
            places = [(folder, name) for folder, name in places if name in self.listings[folder].children]
            # Names are one file only if they hold the same: some disks give two files one number.
            by_content: dict[tuple[bytes, ...], list[bytes]] = {}
            for folder, name in sorted(places, key=lambda place: join(*place)):
                by_content.setdefault(self.listings[folder].children[name].entry.content, []).append(join(folder, name))
            for folder, name in places:
                seen = self.listings[folder].children[name]
                first = paths[0] if len(paths := by_content[seen.entry.content]) > 1 else b""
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


def _unchanged(known: dict[bytes, Seen], names: set[bytes], folder: int) -> dict[bytes, Seen]:
    """The hot loop of a walk: which entries need no closer look?"""
    lstat = os.lstat
    try:
        return {
            name: seen
            for name, seen in known.items()
            if seen.signature and name in names and not seen.linked
            if seen.signature == signature(lstat(name, dir_fd=folder))
        }
    except OSError:
        return {}
