"""Knows which names of a large tree have changed since its last scan, or that it cannot know.

inotify reports a write to the folder through which it was made. So a file with several links has a watch of its own.
It reports a write through a mapping only when that ends. So a file that may be open gets a `stat` at each scan.
"""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from deadreckon.snapshots import inotify, open_files
from deadreckon.snapshots.cache import StatCache, trusted
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.inotify import Inotify
from deadreckon.snapshots.looking import Names, NeedsWalk, OnFolder
from deadreckon.snapshots.reading import Signature, signature
from deadreckon.snapshots.tree import join

LARGE_TREE_ENTRIES = 2000
"""A smaller tree is walked in a few milliseconds, and a user has only so many watches."""
_MOST_OPENED = 1000
# Here every change passes through this kernel. On an overlay, the end of a mapping is not reported.
_LOCAL_DISKS = (b"ext2", b"ext3", b"ext4", b"xfs", b"btrfs", b"f2fs", b"zfs", b"bcachefs", b"tmpfs")
_WRITES = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE
_NAMES = inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO
_TAG = b"CACHEDIR.TAG"

Stats = dict[bytes, Signature | None]
"""By path, as of the last scan."""


def _place(root: int) -> tuple[int, int, bytes]:
    """The folder, and what is mounted."""
    status = os.fstat(root)
    return status.st_dev, status.st_ino, Path("/proc/self/mountinfo").read_bytes()


def _is_on_one_local_disk(root: int, mounts: bytes) -> bool:
    folder, kind, longest = os.fsencode(os.readlink(f"/proc/self/fd/{root}")).rstrip(b"/") + b"/", b"", 0
    for line in mounts.splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4]).rstrip(b"/") + b"/"
        if folder.startswith(point) and len(point) >= longest:
            kind, longest = line.partition(b" - ")[2].split()[0], len(point)
        elif point.startswith(folder):
            return False
    return kind in _LOCAL_DISKS


class Watch:
    """Its methods run one at a time."""

    def __init__(self, from_entries: int = LARGE_TREE_ENTRIES, most_watches: int | None = None) -> None:
        """By default it leaves half of the user's watches to editors and other tasks."""
        self._from_entries, self._most_watches = from_entries, most_watches
        self._queues: _Queues | None = None
        self.wanted_from: int | None = from_entries
        """The size past which it should begin. None once that has failed."""
        self._unsure: Names | None = None
        """None unless the last scan ended well."""
        self._is_doubted = False

    @property
    def has_begun(self) -> bool:
        return self._queues is not None

    def begin(self, root: int) -> None:
        self.wanted_from = None
        with suppress(OSError):
            if _is_on_one_local_disk(root, _place(root)[2]):
                self._queues = _Queues(root, self._most_watches or inotify.most_watches() // 2)

    def doubt(self) -> None:
        """The next scan walks."""
        self._is_doubted = True

    def close(self) -> None:
        self._give_up()
        self.wanted_from = self._from_entries

    def _give_up(self) -> None:
        queues, self._queues, self._unsure = self._queues, None, None
        if queues is not None:
            queues.close()

    def changes(self, root: int, cache: StatCache, exclusions: Exclusions) -> Names | None:
        """None if only a walk can tell. What it reports is forgotten, so a scan that fails is followed by a walk."""
        unsure, is_doubted, self._unsure, self._is_doubted = self._unsure, self._is_doubted, None, False
        if self._queues is not None and (unsure is None or self._queues.place != _place(root)):
            self.close()
        if (
            self._queues is None
            or unsure is None
            or is_doubted
            or cache.terms != exclusions.terms
            or cache.omissions is None
        ):
            return None
        try:
            self._queues.report(root, cache, exclusions, unsure)
        except NeedsWalk:
            return None
        return unsure

    @contextmanager
    def walking(self) -> Iterator[OnFolder | None]:
        if (queues := self._queues) is None:
            yield None
            return
        with queues.walking():
            yield queues.on_folder
        if queues.is_short_of_watches:
            self._give_up()

    def caught_up(self, unsure: Names) -> None:
        self._unsure = unsure


class _Queues:
    def __init__(self, root: int, most_watches: int) -> None:
        self.place, self._most_watches = _place(root), most_watches
        # Opens have a queue of their own, since a search of the tree overflows it and loses no change by that.
        with ExitStack() as stack:
            self._changes = Inotify()
            stack.callback(self._changes.close)
            self._opens = Inotify()
            stack.callback(self._opens.close)
            self.close = stack.pop_all().close
        self.is_short_of_watches = False
        self._folders: dict[bytes, tuple[int, int]] = {}
        """Each one's watch in either queue."""
        self._before_walk: dict[bytes, tuple[int, int]] = {}
        self._changed_in: dict[int, bytes] = {}
        self._opened_in: dict[int, bytes] = {}
        self._linked: dict[int, list[bytes]] = {}
        self._unwatched: Stats = {}
        self._opened: Stats = {}
        self._has_walked = False

    @contextmanager
    def walking(self) -> Iterator[None]:
        for _ in self._changes.events():
            pass
        self._before_walk, self._folders = self._folders, {}
        yield
        changed_in = {watches[0]: path for path, watches in self._folders.items()}
        opened_in = {watches[1]: path for path, watches in self._folders.items()}
        for watch in self._changed_in.keys() - changed_in.keys():
            self._changes.remove(watch)
        for watch in self._opened_in.keys() - opened_in.keys():
            self._opens.remove(watch)
        self.is_short_of_watches |= len(changed_in) < len(self._folders)  # it met a folder twice, as it was moved
        self._changed_in, self._opened_in, self._before_walk, self._has_walked = changed_in, opened_in, {}, True

    def on_folder(self, path: bytes, descriptor: int, is_unchanged: bool) -> bool:
        if is_unchanged and path in self._before_walk:
            self._folders[path] = self._before_walk[path]
            return False
        self.is_short_of_watches |= 2 * len(self._folders) >= self._most_watches
        if not self.is_short_of_watches:
            link = b"/proc/self/fd/%d" % descriptor
            try:
                self._folders[path] = self._changes.add(link, _WRITES | _NAMES), self._opens.add(link, inotify.OPEN)
            except OSError:
                self.is_short_of_watches = True
        return True

    def report(self, root: int, cache: StatCache, exclusions: Exclusions, names: Names) -> None:
        """Adds to `names`. In this order, a file that is closed meanwhile is among the open ones or has its event."""
        has_walked, self._has_walked = self._has_walked, False
        if has_walked:
            self._watch_linked(root, cache)
        if not self._note_opens() or has_walked or len(self._opened) > _MOST_OPENED:
            self._find_open_files(cache)
        self._note_changes(root, exclusions, names)
        for path in (join(folder, name) for folder, theirs in names.items() for name in theirs):
            self._opened.setdefault(path, None)  # its writer may still have it
        _poll(root, self._opened, names)
        _poll(root, self._unwatched, names)
        for path in (path for paths in self._linked.values() for path in paths) if has_walked else ():
            _add(names, path)  # it may have changed between the walk and its watch

    def _watch_linked(self, root: int, cache: StatCache) -> None:
        before, self._linked, self._unwatched = self._linked, {}, {}
        room = self._most_watches - 2 * len(self._folders)
        for folder, listing in cache.listings.items():
            for name, _, _ in (each for part in listing.parts for each in part.linked):
                path = join(folder, name)
                try:
                    if len(self._linked) >= room:
                        raise OSError(errno.ENOSPC, "no more watches")
                    mask = _WRITES | inotify.OPEN | inotify.DONT_FOLLOW
                    watch = self._changes.add(b"/proc/self/fd/%d/%s" % (root, path), mask)
                    self._linked.setdefault(watch, []).append(path)
                except OSError:
                    self._unwatched[path] = None
        for watch in before.keys() - self._linked.keys():
            self._changes.remove(watch)

    def _note_opens(self) -> bool:
        """False if some were lost."""
        is_whole = True
        for watch, mask, _, name in self._opens.events():
            is_whole = is_whole and not mask & inotify.OVERFLOW
            if name and not mask & inotify.IS_FOLDER and (folder := self._opened_in.get(watch)) is not None:
                self._opened.setdefault(join(folder, name), None)
        return is_whole

    def _find_open_files(self, cache: StatCache) -> None:
        held = open_files.inodes()
        parts = ((folder, part) for folder, listing in cache.listings.items() for part in listing.parts)
        paths = [join(folder, name) for folder, part in parts for name, inode in part.inodes() if inode in held]
        self._opened = {path: self._opened.get(path) for path in paths}

    def _note_changes(self, root: int, exclusions: Exclusions, names: Names) -> None:
        made = _NewNames()
        for watch, mask, cookie, name in self._changes.events():
            if mask & (inotify.OVERFLOW | inotify.UNMOUNT):
                raise NeedsWalk
            for path in self._linked.get(watch, ()):
                self._opened.setdefault(path, None) if mask & inotify.OPEN else _add(names, path)
            if (folder := self._changed_in.get(watch)) is None:
                continue
            path = join(folder, name)
            if not (name and (path in exclusions.private or exclusions.matches(path))):
                if not name or mask & inotify.IS_FOLDER or (name == _TAG and exclusions.cachedir_tag):
                    raise NeedsWalk
                made.note(path, mask, cookie)
            names.setdefault(folder, set()).add(name)
        made.check(root)


def _add(names: Names, path: bytes) -> None:
    folder, _, name = path.rpartition(b"/")
    names.setdefault(folder, set()).add(name)


def _poll(root: int, stats: Stats, names: Names) -> None:
    now_ns = time.time_ns()
    for path, before in list(stats.items()):
        try:
            if (now := signature(os.lstat(path, dir_fd=root))) != before:
                stats[path] = trusted(now, now_ns)
                _add(names, path)
        except OSError:  # its folder reports that
            del stats[path]


class _NewNames:
    """A name that came and went may have been a link, through which another file was changed."""

    def __init__(self) -> None:
        self._paths: set[bytes] = set()
        self._moving: set[int] = set()

    def note(self, path: bytes, mask: int, cookie: int) -> None:
        if path in self._paths and mask & (inotify.DELETE | inotify.MOVED_TO):
            raise NeedsWalk
        if path in self._paths and mask & inotify.MOVED_FROM:
            self._paths.remove(path)
            self._moving.add(cookie)
        elif mask & inotify.CREATE or (mask & inotify.MOVED_TO and cookie in self._moving):
            self._paths.add(path)
            self._moving.discard(cookie)

    def check(self, root: int) -> None:
        try:
            if self._moving or any(os.lstat(path, dir_fd=root).st_nlink > 1 for path in self._paths):
                raise NeedsWalk
        except OSError:
            raise NeedsWalk from None
