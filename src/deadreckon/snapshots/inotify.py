"""Linux's inotify, which Python does not offer."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MODIFY, ATTRIB, CLOSE_WRITE, OPEN = 0x2, 0x4, 0x8, 0x20
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
UNMOUNT, OVERFLOW, IS_FOLDER = 0x2000, 0x4000, 0x40000000
DONT_FOLLOW = 0x2000000

_HEADER = struct.Struct("iIII")
_READ_BYTES = 64 * 1024


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def most_watches() -> int:
    """For all of this user's processes together."""
    return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())


class Inotify:
    def __init__(self) -> None:
        if not hasattr(_libc(), "inotify_init1"):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        self._file = open(_checked(_libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)), "rb", buffering=0)  # noqa: SIM115
        self._add = _libc().inotify_add_watch

    def add(self, path: bytes, mask: int) -> int:
        """The same number for the same inode."""
        return _checked(self._add(self._file.fileno(), path, mask))

    def remove(self, watch: int) -> None:
        with suppress(OSError):  # it went with its inode
            _checked(_libc().inotify_rm_watch(self._file.fileno(), watch))

    def events(self) -> Iterator[tuple[int, int, int, bytes]]:
        """The watch, mask, cookie and name of each that is queued. A read that is not full has emptied the queue."""
        while data := self._file.read(_READ_BYTES):
            at = 0
            while at < len(data):
                watch, mask, cookie, length = _HEADER.unpack_from(data, at)
                at += _HEADER.size + length
                yield watch, mask, cookie, data[at - length : at].rstrip(b"\0")
            if len(data) < _READ_BYTES // 2:
                return

    def close(self) -> None:
        self._file.close()
