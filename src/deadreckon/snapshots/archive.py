"""Writes a snapshot as a POSIX tar file, which needs no deadreckon to open."""

import base64
import io
import os
import tarfile
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import quote

from deadreckon.errors import Damaged
from deadreckon.snapshots import tree
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.reading import data_ranges
from deadreckon.snapshots.tree import Entry, Manifest
from deadreckon.storage.repository import Repository

_ZEROS_BYTES = 1024 * 1024
_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}


def contents(repository: Repository, entry: Entry) -> Iterator[bytes]:
    """A file's bytes in pieces, with its holes filled."""
    chunks, position = repository.get_many(entry.content), 0
    for start, end in (*data_ranges(entry.size, entry.holes), (entry.size, entry.size)):
        while position < end:
            piece = bytes(min(_ZEROS_BYTES, start - position)) if position < start else next(chunks, b"")
            position += len(piece)
            if not piece or position > end:
                raise Damaged(f"the chunks of {tree.shown(entry.name)} in the snapshot do not add up to its size")
            yield piece


class PieceReader(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _attribute(name: bytes, value: bytes) -> tuple[str, str]:
    """A keyword must be UTF-8. Only libarchive's form can hold any other name."""
    try:
        return f"SCHILY.xattr.{name.decode()}", os.fsdecode(value)
    except UnicodeDecodeError:
        return f"LIBARCHIVE.xattr.{quote(name)}", base64.b64encode(value).decode()


def _header(path: bytes, entry: Entry) -> tarfile.TarInfo:
    header = tarfile.TarInfo(os.fsdecode(path))
    header.type, header.mode = _TYPES[entry.kind], 0o777 if entry.kind == "link" else entry.mode
    header.mtime = max(0, entry.mtime_ns // 10**9)
    seconds, nanoseconds = divmod(abs(entry.mtime_ns), 10**9)
    attributes = dict(_attribute(name, value) for name, value in entry.xattrs)
    header.pax_headers = {"mtime": f"{'-' if entry.mtime_ns < 0 else ''}{seconds}.{nanoseconds:09}", **attributes}
    header.linkname = os.fsdecode(entry.content[0]) if entry.kind == "link" else ""
    return header


def write_tar(repository: Repository, manifest: Manifest, output: IO[bytes], progress: Progress) -> None:
    entries = [(path, new) for path, _, new in tree.differences(repository, None, manifest.root) if path and new]
    progress.total_bytes += manifest.root.size
    first_names: dict[bytes, bytes] = {}
    with tarfile.open(fileobj=output, mode="w|", format=tarfile.PAX_FORMAT) as archive:
        # A folder's contents must follow it at once, or tar sets its time too early.
        for path, entry in sorted(entries, key=lambda item: item[0].split(b"/")):
            header = _header(path, entry)
            if entry.inode and first_names.setdefault(entry.inode, path) != path:
                header.type, header.linkname = tarfile.LNKTYPE, os.fsdecode(first_names[entry.inode])
            header.size = entry.size if header.isreg() else 0
            body = io.BufferedReader(PieceReader(contents(repository, entry))) if header.isreg() else None
            archive.addfile(header, body)
            progress.advance(header.size)
