"""A marker, kept outside the tree, says which task a folder holds and whether a restore was under way."""

import ctypes
import fcntl
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from deadreckon.host import system
from deadreckon.host.home import Home
from deadreckon.schemas.work import FileState
from deadreckon.storage import files
from deadreckon.storage.disk_names import as_listed

_VERSION = 1
_FS_IOC_GETVERSION = 0x80087601
_LIBC = ctypes.CDLL(None)
_AT_EMPTY_PATH = 0x1000
_STATX_BTIME = 0x800


class Marker(Struct, frozen=True):
    v: int
    task: str
    epochs: dict[str, int]
    """The last lease here of each task that has worked on these files, taking turns."""
    snapshot: str | None
    """What the folder held when this lease took it over."""
    restoring: bool
    identity: str | None
    boot: str


def _birth_time(descriptor: int) -> str:
    """By statx, which Python does not offer. Overlay file systems give this, and no generation number."""
    statx, result = getattr(_LIBC, "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, result):
        return ""
    return result.raw[80:92].hex() if int.from_bytes(result.raw[:4], sys.byteorder) & _STATX_BTIME else ""


def identity(folder: Path) -> str | None:
    """Tells a folder from another made at the same path. The inode number alone is reused at once."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with files.closing(descriptor):
        status = os.fstat(descriptor)
        generation = str(getattr(status, "st_birthtime", ""))
        if sys.platform == "linux":
            with suppress(OSError):
                generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8)).hex()
            generation = generation or _birth_time(descriptor)
        return f"{status.st_ino}:{generation}"


def file_state(path: bytes) -> FileState | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):
        return FileState(status.st_mode)
    return FileState(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def read(home: Home, folder: Path) -> Marker | None:
    try:
        return msgspec.json.decode(files.read_versioned(home.markers / home.folder_key(folder), _VERSION), type=Marker)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def read_own(home: Home, folder: Path, task: str) -> Marker | None:
    """The marker, if this very folder is one that the task has worked in."""
    marker = read(home, folder)
    return marker if marker is not None and task in marker.epochs and marker.identity == identity(folder) else None


def write(home: Home, folder: Path, task: str, epoch: int, snapshot: str | None, *, restoring: bool) -> None:
    earlier, current = read(home, folder), identity(folder)
    carries_on = earlier is not None and earlier.identity == current and not (restoring or earlier.restoring)
    epochs = (earlier.epochs if earlier and carries_on else {}) | {task: epoch}
    marker = Marker(_VERSION, task, epochs, snapshot, restoring, current, system.boot_id())
    files.write_file(home.markers / home.folder_key(folder), msgspec.json.encode(marker))


def private_paths(folder: Path, *own: Path | None) -> frozenset[bytes]:
    """Those of our own folders that lie inside this one, relative to it."""
    folder, *real = (as_listed(Path(os.path.realpath(path))) for path in (folder, *own) if path is not None)
    return frozenset(os.fsencode(path.relative_to(folder)) for path in real if path.is_relative_to(folder))


def is_vacant(folder: Path, private: frozenset[bytes]) -> bool:
    """Whether the folder is missing, or holds nothing but the way to our own folders."""
    pending = [b""]
    while pending:
        relative = pending.pop()
        with suppress(FileNotFoundError), os.scandir(os.path.join(os.fsencode(folder), relative)) as entries:
            for path in (os.path.join(relative, entry.name) for entry in entries):  # as a rule the first one tells
                if path in private:
                    continue
                if not any(own.startswith(path + b"/") for own in private):
                    return False
                pending.append(path)
    return True
