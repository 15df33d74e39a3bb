"""Reads one file into chunks."""

import errno
import fcntl
import os
import signal
import stat
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Protocol

from pyfastcdc import FastCDC

from deadreckon.snapshots import attributes
from deadreckon.snapshots.tree import Entry
from deadreckon.storage.files import closing
from deadreckon.storage.repository import PackWriter

MIN_CHUNK_BYTES = 256 * 1024
AVERAGE_CHUNK_BYTES = 1024 * 1024
MAX_CHUNK_BYTES = 4 * 1024 * 1024
_TRIES = 3

Signature = tuple[int, int, int, int]


signature: Callable[[os.stat_result], Signature] = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")


def _has_writer(descriptor: int) -> bool:
    """A process that has mapped the file can change it with no change to its times. Linux then refuses a read lease."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal for a broken lease would end us
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def data_ranges(size: int, holes: tuple[tuple[int, int], ...]) -> Iterator[tuple[int, int]]:
    """Start and end of each stretch between the holes."""
    position = 0
    for start, length in (*holes, (size, 0)):
        if start > position:
            yield position, start
        position = start + length


def _holes(descriptor: int, status: os.stat_result) -> tuple[tuple[int, int], ...]:
    if status.st_blocks * 512 >= status.st_size:
        return ()
    holes, position = [], 0
    while position < status.st_size:
        try:
            data = min(os.lseek(descriptor, position, os.SEEK_DATA), status.st_size)
        except OSError as error:
            if error.errno != errno.ENXIO:
                return ()
            data = status.st_size
        if data > position:
            holes.append((position, data - position))
        try:
            position = os.lseek(descriptor, data, os.SEEK_HOLE) if data < status.st_size else data
        except OSError:  # truncated meanwhile, which the caller notices
            break
    return tuple(holes)


class _Range:
    """Exactly so many bytes of a file, padded with zeros if it shrinks meanwhile."""

    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self._descriptor, self._position, self._end = descriptor, start, end

    def read(self, n: int) -> bytes:
        wanted = min(n, self._end - self._position)
        data = b""
        while missing := wanted - len(data):
            data += os.pread(self._descriptor, missing, self._position + len(data)) or bytes(missing)
        self._position += wanted
        return data


class Source(Protocol):
    def read(self, n: int) -> bytes: ...


def chunks(source: Source, length: int, writer: PackWriter) -> Iterator[bytes]:
    if length <= MIN_CHUNK_BYTES:
        yield writer.add(source.read(length))
        return
    seed = writer.repository.naming.chunker_seed
    chunker = FastCDC(AVERAGE_CHUNK_BYTES, min_size=MIN_CHUNK_BYTES, max_size=MAX_CHUNK_BYTES, seed=seed)
    whole = length <= 2 * MAX_CHUNK_BYTES
    for chunk in chunker.cut_buf(source.read(length)) if whole else chunker.cut_stream(source):
        yield writer.add(chunk.data)


def read_file(root: int, path: bytes, writer: PackWriter) -> tuple[Entry, Signature, bool]:
    """The file, its signature from before the read, which the caller checks again, and whether it had a writer."""
    # O_NONBLOCK: it may have become a FIFO since the walk saw it.
    with closing(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=root)) as descriptor:
        for _ in range(_TRIES):
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise FileNotFoundError(errno.ENOENT, "no longer a file")
            has_writer, holes = _has_writer(descriptor), _holes(descriptor, status)
            content = tuple(
                chunk
                for start, end in data_ranges(status.st_size, holes)
                for chunk in chunks(_Range(descriptor, start, end), end - start, writer)
            )
            xattrs = attributes.read(descriptor)
            if signature(os.fstat(descriptor)) == signature(status):
                break
    name, mode = path.rpartition(b"/")[2], stat.S_IMODE(status.st_mode)
    entry = Entry(name, "file", mode, status.st_mtime_ns, status.st_size, content, 0, xattrs, holes)
    return entry, signature(status), has_writer
