"""Takes a snapshot of a folder. It never writes there (NOTHING-DESTROYED), and follows no link."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deadreckon.errors import WorkspaceError, WorkspaceGone
from deadreckon.schemas.values import Snapshot
from deadreckon.snapshots import tree
from deadreckon.snapshots.cache import Listing, Omissions, Part, Seen, StatCache, encode, trusted
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.looking import Look, NeedsWalk, Unread
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.reading import Signature, read_file, signature
from deadreckon.snapshots.tree import Entry, LeftOut, Manifest, join
from deadreckon.snapshots.watching import Watch
from deadreckon.storage.batches import in_batches
from deadreckon.storage.repository import PackWriter, Repository

# What is read is held decoded until its part is whole.
_FILES_AT_ONCE = 8192
_decode_read = msgspec.msgpack.Decoder(list[tuple[bytes, Signature]]).decode


def take(
    repository: Repository,
    folder: Path,
    cache: StatCache,
    exclusions: Exclusions,
    progress: Progress,
    watch: Watch | None = None,
    base: str = "",
) -> Snapshot:
    """Snapshot the folder and bring the cache up to date. All is looked at, unless the watch knows what changed."""
    try:
        root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise WorkspaceGone(f"the workspace {folder} is gone") from error
    try:
        look = _look(root, cache, exclusions, progress, watch)
        snapshot = _Storing(PackWriter(repository, base), look).run()
        if watch is not None:
            watch.caught_up(look.unsure)
        return snapshot
    except OSError as error:
        raise WorkspaceError(f"cannot read {tree.shown(error.filename or '')} in {folder}: {error.strerror}") from error
    finally:
        os.close(root)


def _look(root: int, cache: StatCache, exclusions: Exclusions, progress: Progress, watch: Watch | None) -> Look:
    if watch is not None and (changes := watch.changes(root, cache, exclusions)) is not None:
        with suppress(NeedsWalk):
            return Look(root, cache, exclusions, progress).at(changes)
    if watch is None or not watch.has_begun:
        try:
            return Look(root, cache, exclusions, progress).walk(most=watch.wanted_from if watch else None)
        except NeedsWalk:  # it is large enough for a watch, which must be there before the walk
            assert watch is not None
            watch.begin(root)
    with watch.walking() as on_folder:
        return Look(root, cache, exclusions, progress).walk(on_folder)


def _waves(unread: Sequence[Unread]) -> Iterator[Sequence[Unread]]:
    start = count = 0
    for end, each in enumerate(unread, 1):
        count += len(each.files)
        if count >= _FILES_AT_ONCE or end == len(unread):
            yield unread[start:end]
            start, count = end, 0


class _Storing:
    """Reads what a look has found changed, and stores it with the nodes above it."""

    def __init__(self, writer: PackWriter, look: Look) -> None:
        self.writer, self.look, self.cache = writer, look, look.cache
        self.read: list[bytes] = []
        """Each file's path and signature, encoded."""

    def run(self) -> Snapshot:
        look, cache = self.look, self.cache
        look.progress.total_bytes += sum(size for each in look.unread for _, size in each.files)
        for wave in _waves(look.unread):
            self._read(wave)
        self._find_unstable()
        if look.is_whole:
            self._name_inodes()
        root = self._write_nodes()
        omissions = cache.omissions if cache.omissions and not look.omits_otherwise else self._write_omissions()
        unstable = tuple(sorted(look.unstable))
        snapshot_id = self.writer.add(encode(Manifest(tree.FORMAT_VERSION, root, omissions.id, unstable)))
        self.writer.flush()
        # Only now: a cache must never name a chunk that is not stored.
        if look.is_whole:
            cache.listings.clear()
        cache.listings.update(look.listings)
        cache.terms, cache.omissions = look.exclusions.terms, omissions
        return Snapshot(
            id=snapshot_id.hex(),
            entries=root.below,
            size=root.size,
            added_bytes=self.writer.added_bytes,
            stored_bytes=self.writer.repository.stored_bytes,
            excluded=omissions.excluded,
            skipped=omissions.skipped,
            unstable=tree.sample([tree.shown(path) for path in unstable]),
        )

    def _read(self, wave: Sequence[Unread]) -> None:
        look, found, failed = self.look, dict[bytes, Seen](), dict[bytes, OSError]()

        def read(batch: Sequence[tuple[bytes, int]]) -> None:
            signed = []
            for path, size in batch:
                try:
                    entry, read_at, has_writer = read_file(look.root, path, self.writer)
                except OSError as error:
                    failed[path] = error
                    continue
                found[path] = entry, None if has_writer else trusted(read_at, look.started_ns)
                signed.append((path, read_at))
                look.progress.advance(size)
            look.progress.done_files += len(signed)
            self.read.append(encode(signed))

        paths = [(join(each.folder, name), size) for each in wave for name, size in each.files]
        in_batches(paths, lambda item: item[1], read, self.writer.repository.store)
        for folder, part, files in wave:
            for name, _ in files:
                if (error := failed.get(join(folder, name))) is not None:
                    look.leave_out(folder, part, name, error)
            look.settle(folder, part, {name: found.get(join(folder, name), (None, None)) for name, _ in files})

    def _find_unstable(self) -> None:
        """Files that belong together, like a database and its journal, agree only if none moved on meanwhile."""
        for path, read_at in (each for batch in self.read for each in _decode_read(batch)):
            with suppress(OSError):
                if signature(os.stat(path, dir_fd=self.look.root, follow_symlinks=False)) == read_at:
                    continue
            self.look.unstable.add(path)

    def _name_inodes(self) -> None:
        parts = [(path, part) for path, listing in self.look.listings.items() for part in listing.parts]
        counts: dict[tuple[int, int], int] = {}
        for _, device, inode in (each for _, part in parts for each in part.linked):
            counts[device, inode] = counts.get((device, inode), 0) + 1
        parts = [(f, part) for f, part in parts if part.names_inodes or any(counts[e[1:]] > 1 for e in part.linked)]
        # Names are one file only if they hold the same: some disks give two files one number.
        files: dict[tuple[int, int, tuple[bytes, ...]], list[bytes]] = {}
        for folder, part in parts:
            entries = part.entries()
            for name, device, inode in (each for each in part.linked if each[0] in entries):
                files.setdefault((device, inode, entries[name].content), []).append(join(folder, name))
        first = {path: min(paths) for paths in files.values() if paths[1:] for path in paths}
        for folder, part in parts:
            entries = part.entries()
            named = [replace(entry, inode=first.get(join(folder, name), b"")) for name, entry in entries.items()]
            if named != list(entries.values()):
                part = self.look.to_change(folder, named[0].name)
                part.node, part.names_inodes = encode(named), any(entry.inode for entry in named)

    def _write_nodes(self) -> Entry:
        """Children before parents. A part in which nothing changed keeps its node."""
        look = self.look
        above = {folder for path in look.changed for folder in tree.lineage(path)}
        for path in sorted(above | {b""}, key=len, reverse=True):
            if path not in look.changed:
                continue
            listing, before = look.listings[path], self.cache.listings.get(path)
            for part in (part for part in listing.parts if not part.id):
                self._write_node(path, part)
            assert listing.own is not None
            size, below = sum(part.size for part in listing.parts), sum(part.below for part in listing.parts)
            listing.own = replace(listing.own, content=tuple(p.id for p in listing.parts), size=size, below=below)
            if path and (before is None or before.own != listing.own):
                look.to_change(*path.rpartition(b"/")[::2])
        root = self._listing(b"").own
        assert root is not None
        return root

    def _listing(self, path: bytes) -> Listing:
        return self.look.listings.get(path) or self.cache.listings[path]

    def _write_node(self, folder: bytes, part: Part) -> None:
        by_name = {name: entry for name, entry in part.entries().items() if entry.kind != "folder"}
        by_name |= {name: own for name in part.folders if (own := self._listing(join(folder, name)).own)}
        entries = [by_name[name] for name in sorted(by_name)]
        part.node = encode(entries)
        part.id = self.writer.add(part.node)
        part.size, part.below = sum(e.size for e in entries), sum(e.below + 1 for e in entries)

    def _write_omissions(self) -> Omissions:
        listings = self.look.listings if self.look.is_whole else self.cache.listings | self.look.listings
        parts = [
            (path, part) for path, each in listings.items() for part in each.parts if part.excluded or part.skipped
        ]
        excluded = tuple(sorted(join(path, name) for path, part in parts for name in part.excluded))
        skipped = tuple(sorted((join(path, name), why) for path, part in parts for name, why in part.skipped))
        shown = tree.sample([f"{tree.shown(path)} ({why})" for path, why in skipped])
        return Omissions(self.writer.add(encode(LeftOut(excluded, skipped))), len(excluded), shown)
