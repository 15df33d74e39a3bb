"""Makes a folder equal to a snapshot, touching only what differs and writing through no link."""

import errno
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import TypeVar

import msgspec

from deadreckon import fault_points
from deadreckon.errors import Damaged, WorkspaceError
from deadreckon.snapshots import attributes, tree
from deadreckon.snapshots.cache import TICK_NS, Seen, StatCache, encode, trusted
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.looking import FOLDER_FLAGS
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.reading import Signature, data_ranges, signature
from deadreckon.snapshots.tree import Difference, Entry, Manifest
from deadreckon.storage.batches import in_batches
from deadreckon.storage.files import closing
from deadreckon.storage.repository import Location, Repository

T = TypeVar("T")

# What a disk answers if it has no such thing as links or modes.
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)
_NOWHERE = Location("", 0, 0)


def restore(
    repository: Repository,
    folder: Path,
    target: Manifest,
    current: Manifest | None,
    cache: StatCache,
    exclusions: Exclusions,
    progress: Progress,
    begin: Callable[[], None] = lambda: None,
    only: Collection[bytes] | None = None,
) -> list[str]:
    """Returns what could not be put back. With `only`, all other paths stay as they are.

    `current` must hold all that is in the folder and is not excluded (NOTHING-DESTROYED).
    """
    with repository.reading_a_whole_tree():
        differences = list(tree.differences(repository, current.root if current else None, target.root))
        staying = set(exclusions.private)
        if current is not None:
            staying.update(tree.load_left_out(repository, current).excluded)
            excluded_then = set(tree.load_left_out(repository, target).excluded)
            staying.update(d.path for d in differences if d.path in excluded_then and d.new is None)
        if staying:
            differences = [d for d in differences if staying.isdisjoint(tree.lineage(d.path))]
        if only is not None:
            staying.update(d.path for d in differences if d.path not in only and not tree.only_touched(d))
            differences = [d for d in differences if d.path not in staying]
        job = _Restore(repository, staying, progress)
        for path, _, new in differences:
            if new is not None and new.kind != "folder" and path in job.occupied:
                raise WorkspaceError(
                    f"cannot restore the file {tree.shown(path)} in {folder}: a folder with excluded paths is in its "
                    "place. Move that away, and try again."
                )
        for _, _, new in differences:  # find a missing pack before anything is touched
            for chunk in new.content if new is not None and new.kind == "file" else ():
                repository.locate(chunk)
        try:
            begin()
            folder.mkdir(parents=True, exist_ok=True)
            with closing(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as job.root:
                job.run(differences)
                job.remember(cache, differences)
            return job.dropped
        except OSError as error:
            problem = f"cannot restore {tree.shown(error.filename or '')} in {folder}: {error.strerror}"
            remedy = "No snapshot holds what is in it; move it away" if error.errno == errno.ENOTEMPTY else "Mend that"
            raise WorkspaceError(f"{problem}. {remedy}, and try again.") from error


def _is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == "folder"


class _Restore:
    root: int

    def __init__(self, repository: Repository, staying: set[bytes], progress: Progress) -> None:
        self.repository, self.staying, self.progress = repository, staying, progress
        self.occupied = {folder for path in staying for folder in tree.lineage(path)}
        """What stays, and the folders on the way to it."""
        self.merged: set[bytes] = set()
        self.renamed: dict[bytes, bytes] = {}
        self.dropped: list[str] = []
        self.written: dict[bytes, bytes] = {}
        """Each file's signature, encoded."""

    def run(self, differences: list[Difference]) -> None:
        for path, old, _ in differences:
            if old is not None and old.kind == "folder" and old.mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(path or b".", old.mode | stat.S_IRWXU, dir_fd=self.root)
        for path, old, new in reversed(differences):
            if old is not None and not (_is_folder(old) and _is_folder(new)):
                self._remove(path, old)
        wanted = [(path, new) for path, _, new in differences if new is not None]
        for path, old, new in differences:
            if path and _is_folder(new) and not _is_folder(old):
                self._make_folder(path)
        self._write_files([each for each in wanted if each[1].kind == "file"])
        # Symbolic links come last, so that nothing can be written through one.
        for path, entry in wanted:
            if entry.kind == "link":
                self._make_link(path, entry)
        for path, entry in reversed(wanted):
            if entry.kind == "folder":
                self._finish_folder(path, entry)

    def _clear(self, path: bytes) -> None:
        """Remove a FIFO or a socket: no snapshot holds one, and it holds no bytes."""
        with suppress(FileNotFoundError):
            mode = os.stat(path, dir_fd=self.root, follow_symlinks=False).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                os.unlink(path, dir_fd=self.root)

    def _create(self, path: bytes, make: Callable[[bytes], T]) -> T:
        """A disk that folds case or Unicode takes two names for one. The second then gets a name of its own."""
        with suppress(FileExistsError):
            return make(path)
        self._clear(path)
        try:
            return make(path)
        except FileExistsError:
            if not self._clashes(path):
                raise
        for number in count(2):
            with suppress(FileExistsError):
                made = make(other := b"%s~%d" % (path, number))
                break
        self.renamed[path] = other
        self.dropped.append(f"the name {tree.shown(path)}, which this disk takes for another: see {tree.shown(other)}")
        return made

    def _clashes(self, path: bytes) -> bool:
        """Whether what exists at this path is there under another spelling."""
        folder, _, name = path.rpartition(b"/")
        return os.fsdecode(name) not in self._names_in(folder) or not self.merged.isdisjoint(tree.lineage(folder))

    def _names_in(self, folder: bytes) -> list[str]:
        with closing(os.open(folder or b".", FOLDER_FLAGS, dir_fd=self.root)) as descriptor:
            return os.listdir(descriptor)

    def _make_link(self, path: bytes, entry: Entry) -> None:
        def make(name: bytes) -> None:
            os.symlink(entry.content[0], name, dir_fd=self.root)
            os.utime(name, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=self.root, follow_symlinks=False)

        self._create(path, make)

    def _remove(self, path: bytes, entry: Entry) -> None:
        self.progress.advance()
        if entry.kind != "folder":
            os.unlink(path, dir_fd=self.root)
        elif path not in self.occupied:
            for name in self._names_in(path):
                self._clear(tree.join(path, os.fsencode(name)))
            os.rmdir(path, dir_fd=self.root)

    def _make_folder(self, path: bytes) -> None:
        try:
            os.mkdir(path, 0o700, dir_fd=self.root)
        except FileExistsError:
            if path in self.occupied:
                return
            if self._clashes(path) and stat.S_ISDIR(os.lstat(path, dir_fd=self.root).st_mode):
                self.merged.add(path)
                self.dropped.append(f"the name {tree.shown(path)}, which this disk takes for another folder's")
            else:
                self._clear(path)
                os.mkdir(path, 0o700, dir_fd=self.root)

    def _write_files(self, files: list[tuple[bytes, Entry]]) -> None:
        paths = {path for path, _ in files} & {entry.inode for _, entry in files}
        sources: dict[bytes, bytes] = {}
        originals, further_names = [], []
        for file in files:
            path, entry = file
            if entry.inode and entry.inode not in paths and self._is_plain_path(entry.inode):
                sources.setdefault(entry.inode, entry.inode)
            if entry.inode and sources.setdefault(entry.inode, path) != path:
                further_names.append(file)
            else:
                originals.append(file)
        self.progress.total_bytes += sum(entry.size for _, entry in originals)
        locate = self.repository.locate
        originals.sort(key=lambda item: locate(item[1].content[0]) if item[1].content else _NOWHERE)
        in_batches(originals, lambda item: item[1].size, self._write_batch, self.repository.store)
        for path, entry in further_names:
            source = self.renamed.get(sources[entry.inode], sources[entry.inode])
            link = partial(os.link, source, src_dir_fd=self.root, dst_dir_fd=self.root, follow_symlinks=False)
            try:
                self._create(path, link)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                self._write_batch([(path, entry)])
                self.dropped.append(f"the hard link {tree.shown(path)}, which is now a copy")

    def _is_plain_path(self, path: bytes) -> bool:
        """Whether this path from a snapshot names a file inside the root, with no link on the way."""
        walked = b""
        for name in path.split(b"/"):
            walked = tree.join(walked, name)
            try:
                mode = os.stat(walked, dir_fd=self.root, follow_symlinks=False).st_mode
            except (OSError, ValueError):
                return False
            if name in (b"", b".", b"..") or stat.S_ISLNK(mode) or walked in self.staying:
                return False
        return stat.S_ISREG(mode)

    def _write_batch(self, batch: Sequence[tuple[bytes, Entry]]) -> None:
        chunks = self.repository.get_many(chunk for _, entry in batch for chunk in entry.content)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        for path, entry in batch:
            descriptor = self._create(path, lambda name: os.open(name, flags, 0o600, dir_fd=self.root))
            try:
                self._fill(descriptor, path, entry, chunks)
                self._set_attributes(descriptor, path, entry)
                self.written[path] = encode(signature(os.fstat(descriptor)))
            except BaseException:
                os.unlink(self.renamed.get(path, path), dir_fd=self.root)  # never leave a wrong file
                raise
            finally:
                os.close(descriptor)

    @fault_points.around("restored_file")
    def _fill(self, descriptor: int, path: bytes, entry: Entry, chunks: Iterator[bytes]) -> None:
        remaining = len(entry.content)
        for position, end in data_ranges(entry.size, entry.holes):
            while position < end and remaining:
                data, remaining = memoryview(next(chunks)), remaining - 1
                self.progress.advance(len(data))
                while data:
                    written = os.pwrite(descriptor, data, position)
                    data, position = data[written:], position + written
            if position != end:
                remaining = -1
                break
        if remaining:
            raise Damaged(f"the chunks of {tree.shown(path)} in the snapshot do not add up to its size")
        if entry.holes:
            os.ftruncate(descriptor, entry.size)

    def _finish_folder(self, path: bytes, entry: Entry) -> None:
        descriptor = os.open(path or b".", FOLDER_FLAGS, dir_fd=self.root)
        try:
            for name in dict(attributes.read(descriptor)).keys() - dict(entry.xattrs).keys():
                with suppress(OSError):
                    attributes.remove(descriptor, name)
            self._set_attributes(descriptor, path, entry)
        except PermissionError:  # another user's folder that we may write in, such as a mount point
            self.dropped.append(f"the mode and time of {tree.shown(path)}")
        finally:
            os.close(descriptor)

    def _set_attributes(self, descriptor: int, path: bytes, entry: Entry) -> None:
        for name, value in entry.xattrs:
            try:
                attributes.write(descriptor, name, value)
            except OSError:
                self.dropped.append(f"the attribute {tree.shown(name)} of {tree.shown(path)}")
        try:
            os.fchmod(descriptor, entry.mode)
        except OSError as error:
            if error.errno not in _UNSUPPORTED or (entry.kind == "folder" and error.errno == errno.EPERM):
                raise
            self.dropped.append(f"the mode of {tree.shown(path)}")
        os.utime(descriptor, ns=(entry.mtime_ns, entry.mtime_ns))

    def remember(self, cache: StatCache, differences: list[Difference]) -> None:
        """Spare the next scan from reading what was just written."""
        time.sleep(TICK_NS / 1e9)  # so that any later write gets a later time
        now_ns, decode = time.time_ns(), msgspec.msgpack.Decoder(Signature).decode

        def seen(files: dict[bytes, Difference], name: bytes) -> Seen:
            return files[name].new, trusted(decode(self.written[files[name].path]), now_ns)

        for folder, theirs in groupby(differences, lambda each: each.path.rpartition(b"/")[0]):
            written = (each for each in theirs if each.path in self.written and each.path not in self.renamed)
            if files := {
                d.new.name: d for d in written if d.new and not d.new.inode and not (d.new.xattrs and self.dropped)
            }:
                cache.learn(folder, files, partial(seen, files))
