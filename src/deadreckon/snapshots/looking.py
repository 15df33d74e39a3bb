"""Finds what differs from the cache: by a walk of all, or by a look at the names that a watch has reported."""

import errno
import os
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from msgspec.structs import replace

from deadreckon.snapshots import attributes
from deadreckon.snapshots.cache import Listing, Part, Seen, StatCache, divided, encode, part_of, parts_for, trusted
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.reading import signature
from deadreckon.snapshots.tree import Entry, join
from deadreckon.storage.files import closing

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_SKIPPED = {errno.EACCES: "not readable", errno.EPERM: "not readable", errno.ENAMETOOLONG: "past the longest path"}

Names = dict[bytes, set[bytes]]
"""By their folder."""
OnFolder = Callable[[bytes, int, bool], bool]
"""Hears of a folder before it is listed: its path, its descriptor, and whether it is unchanged."""


class NeedsWalk(Exception):
    """What was found may bear on other paths."""


class Unread(NamedTuple):
    folder: bytes
    part: Part
    files: list[tuple[bytes, int]]
    """Names and sizes."""


class Look:
    """It leaves the cache as it is. A part that is to change is a copy, with no id."""

    def __init__(self, root: int, cache: StatCache, exclusions: Exclusions, progress: Progress) -> None:
        self.root, self.cache, self.exclusions, self.progress = root, cache, exclusions, progress
        self.started_ns = time.time_ns()
        self.is_whole = self.omits_otherwise = False
        self.listings: dict[bytes, Listing] = {}
        self.changed: set[bytes] = set()
        self.unread: list[Unread] = []
        self.unsure: Names = {}
        """What the next scan must look at, though nothing may report it."""
        self.unstable: set[bytes] = set()
        # A tag can change inside a folder whose own times do not.
        self._same_terms = cache.terms == exclusions.terms and not exclusions.cachedir_tag
        self._longest_path = os.fpathconf(root, "PC_PATH_MAX") - 1
        self._count = 0

    def walk(self, on_folder: OnFolder | None = None, most: int | None = None) -> Self:
        """Raises NeedsWalk past the `most` entries."""
        self.is_whole = self.omits_otherwise = True
        pending = [b""]
        while pending:
            path = pending.pop()
            try:
                descriptor = os.open(path or b".", FOLDER_FLAGS, dir_fd=self.root)
            except OSError as error:
                if not path:
                    raise
                self._lose_folder(path, error)
                continue
            try:
                listing = self._list(path, descriptor, on_folder, most=most)
            finally:
                os.close(descriptor)
            pending += [join(path, name) for part in listing.parts[::-1] for name in part.folders[::-1]]
        return self

    def at(self, changes: Names) -> Self:
        for path, names in changes.items():
            before = self.cache.listings.get(path)
            if before is None or before.own is None:
                raise NeedsWalk
            try:
                descriptor = os.open(path or b".", FOLDER_FLAGS, dir_fd=self.root)
            except OSError:
                raise NeedsWalk from None
            with closing(descriptor):
                listing = self._list(path, descriptor, only=names if before.parts[1:] else None)
            if len(listing.parts) != len(before.parts):
                raise NeedsWalk
            for now, then in zip(listing.parts, before.parts, strict=True):
                if (now.folders, now.linked) != (then.folders, then.linked):
                    raise NeedsWalk
                self.omits_otherwise |= (now.excluded, now.skipped) != (then.excluded, then.skipped)
        return self

    def _list(
        self,
        path: bytes,
        descriptor: int,
        on_folder: OnFolder | None = None,
        only: set[bytes] | None = None,
        most: int | None = None,
    ) -> Listing:
        self.progress.advance()
        before, status = self.cache.listings.get(path) or Listing([Part()]), os.fstat(descriptor)
        if on_folder is not None and on_folder(path, descriptor, before.signature == signature(status)):
            status = os.fstat(descriptor)  # it was not watched until now
        listing = self.listings[path] = Listing([], before.own, before.signature)
        if before.own is None or before.signature != signature(status):
            name, mode = path.rpartition(b"/")[2], stat.S_IMODE(status.st_mode)
            listing.own = Entry(name, "folder", mode, status.st_mtime_ns, xattrs=attributes.read(descriptor))
            listing.signature = trusted(signature(status), self.started_ns)
            self.changed.add(path)
        groups = self._listed(descriptor, most) if only is None else _reported(before, only, descriptor)
        is_comparable = self._same_terms and before.own is not None and len(groups) == len(before.parts)
        for index, names in enumerate(groups):
            if names is None or (is_comparable and _is_unchanged(before.parts[index], names, descriptor)):
                listing.parts.append(before.parts[index])
            else:
                earlier = before.parts[index % len(before.parts) :: len(groups)]
                listing.parts.append(self._examine(path, names, earlier, descriptor))
                self.changed.add(path)
        return listing

    def _listed(self, descriptor: int, most: int | None) -> list[list[bytes] | None]:
        """Always, since not every disk changes a folder's time when a name comes or goes."""
        names = os.fsencode("/".join(listed)).split(b"/") if (listed := os.listdir(descriptor)) else []
        self._count += len(names)
        if most is not None and self._count > most:
            raise NeedsWalk
        names.sort()
        return [*divided(names, parts_for(len(names)))]

    def _examine(self, folder: bytes, names: list[bytes], earlier: list[Part], descriptor: int) -> Part:
        part, known = Part(), {name: seen for each in earlier for name, seen in each.seen().items()}
        found: dict[bytes, Seen] = {}
        unread = Unread(folder, part, [])
        for name in names:
            try:
                status = os.lstat(name, dir_fd=descriptor)
                if (seen := self._take(unread, name, status, known.get(name, (None, None)), descriptor)) is not None:
                    found[name] = seen
            except OSError as error:
                self.leave_out(folder, part, name, error)
                found[name] = None, None
        part.names_inodes = any(entry.inode for entry, _ in found.values() if entry)
        self.settle(folder, part, found)
        if unread.files:
            self.unread.append(unread)
        return part

    def _take(self, unread: Unread, name: bytes, status: os.stat_result, seen: Seen, descriptor: int) -> Seen | None:
        """None for a file that must be read."""
        folder, part, files = unread
        path, mode, now = join(folder, name), status.st_mode, trusted(signature(status), self.started_ns)
        is_known = seen[0] is not None and seen[1] == signature(status)
        if path in self.exclusions.private:
            return None, signature(status)
        if self.exclusions.matches(path):
            part.excluded += (name,)
            return None, signature(status)
        if len(path) > self._longest_path:
            part.skipped += ((name, f"its path is past the limit of {self._longest_path} bytes"),)
        elif stat.S_ISDIR(mode) and self.exclusions.is_tagged(name, descriptor):
            part.excluded += (name,)
            return None, None
        elif stat.S_ISDIR(mode):
            if path not in self.cache.listings:  # one that cannot be read is then left out by every look alike
                os.close(os.open(name, FOLDER_FLAGS, dir_fd=descriptor))
            part.folders += (name,)
        elif stat.S_ISREG(mode):
            if status.st_nlink > 1:
                part.linked += ((name, status.st_dev, status.st_ino),)
            if is_known:
                return seen
            if status.st_nlink > 1 and not self.is_whole:
                raise NeedsWalk
            files.append((name, status.st_size))
            return None
        elif stat.S_ISLNK(mode):
            target = seen[0].content if is_known and seen[0] else (os.readlink(name, dir_fd=descriptor),)
            return Entry(name, "link", 0, status.st_mtime_ns, content=target), now
        else:
            kind = "a FIFO" if stat.S_ISFIFO(mode) else "a socket" if stat.S_ISSOCK(mode) else "a device"
            part.skipped += ((name, kind),)
        return None, now

    def settle(self, folder: bytes, part: Part, found: Mapping[bytes, Seen]) -> None:
        part.update(found)
        if unsure := [name for name, (_, signed) in found.items() if signed is None]:
            self.unsure.setdefault(folder, set()).update(unsure)

    def leave_out(self, folder: bytes, part: Part, name: bytes, error: OSError) -> None:
        if error.errno in _VANISHED:
            self.unstable.add(join(folder, name))
        elif error.errno in _SKIPPED:
            part.skipped += ((name, _SKIPPED[error.errno]),)
            self.omits_otherwise = True
        else:
            raise error

    def _lose_folder(self, path: bytes, error: OSError) -> None:
        folder, _, name = path.rpartition(b"/")
        part = self.to_change(folder, name)
        part.folders = tuple(each for each in part.folders if each != name)
        self.leave_out(folder, part, name, error)
        self.settle(folder, part, {name: (None, None)})

    def to_change(self, folder: bytes, name: bytes) -> Part:
        """The part that has this name."""
        if folder not in self.listings:
            before = self.cache.listings[folder]
            self.listings[folder] = replace(before, parts=list(before.parts))
        parts = self.listings[folder].parts
        if parts[index := part_of(name, len(parts))].id:
            parts[index] = replace(parts[index], id=b"")
        self.changed.add(folder)
        return parts[index]


def _reported(before: Listing, names: set[bytes], descriptor: int) -> list[list[bytes] | None]:
    """A large folder is not listed again. None stands for a part that has none of these names."""
    groups: list[list[bytes] | None] = []
    for part, reported in zip(before.parts, divided(names, len(before.parts)), strict=True):
        there = {name for name in reported if _exists(name, descriptor)}
        groups.append(sorted(set(part.listed()).difference(reported) | there) if reported else None)
    count = sum(old.count if new is None else len(new) for new, old in zip(groups, before.parts, strict=True))
    if parts_for(count) != len(groups):
        raise NeedsWalk
    return groups


def _exists(name: bytes, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        with suppress(PermissionError):
            os.lstat(name, dir_fd=descriptor)
        return True
    return False


def _is_unchanged(part: Part, names: list[bytes], folder: int) -> bool:
    """The hot loop of a walk."""
    lstat = os.lstat
    try:
        return part.names == b"/".join(names) and part.signatures == encode(
            [signature(lstat(name, dir_fd=folder)) for name in names]
        )
    except OSError:
        return False
