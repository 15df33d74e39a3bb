"""Durable, private files."""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

TEMPORARY = ".tmp-"


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # as network file systems answer
                raise
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Like mkdir -p, but each new folder is private and survives a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)


def for_the_user_alone(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def write_file(path: Path, data: bytes, *, replace: bool = True, durable: bool = True) -> bool:
    """Write all of it or none of it, for the user's eyes only. False if it exists and `replace` is off."""
    make_folder(path.parent)
    temporary = path.with_name(TEMPORARY + secrets.token_hex(8))
    try:
        with open(temporary, "xb", opener=for_the_user_alone) as file:
            file.write(data)
            file.flush()
            if durable:
                sync(file.fileno())
        try:
            (os.replace if replace else os.link)(temporary, path)
            written = True
        except FileExistsError:
            written = False
    finally:
        with suppress(FileNotFoundError):
            temporary.unlink()
    if durable:  # also when another writer won: it may have died before this step
        sync_folder(path.parent)
    return written


@contextmanager
def appearing(path: Path) -> Iterator[BinaryIO]:
    """A file too large for `write_file`. It appears only when it is whole, and only its owner can read it."""
    temporary = path.with_name(TEMPORARY + secrets.token_hex(8))
    try:
        with open(temporary, "xb", opener=for_the_user_alone) as file:
            yield file
            file.flush()
            sync(file.fileno())
        temporary.rename(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def read_or_create(path: Path, initial: bytes) -> bytes:
    """The file's contents, which are `initial` unless another process was first."""
    if not path.exists():
        write_file(path, initial, replace=False)
    return path.read_bytes()
