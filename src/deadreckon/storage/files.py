"""Durable, private files."""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from deadreckon.errors import Refused, UsageError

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


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    with closing(os.open(folder, os.O_RDONLY)) as descriptor:
        sync(descriptor)


def make_folder(folder: Path) -> None:
    """Like mkdir -p, but each new folder is private and survives a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)


def for_the_user_alone(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


@contextmanager
def _appearing(path: Path, *, replace: bool, durable: bool) -> Iterator[BinaryIO]:
    temporary = path.with_name(TEMPORARY + secrets.token_hex(8))
    try:
        with open(temporary, "xb", opener=for_the_user_alone) as file:
            yield file
            file.flush()
            if durable:
                sync(file.fileno())
        (os.replace if replace else os.link)(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, data: bytes, *, replace: bool = True, durable: bool = True) -> bool:
    """Write all of it or none of it, for the user's eyes only. False if it exists and `replace` is off."""
    make_folder(path.parent)
    try:
        with _appearing(path, replace=replace, durable=durable) as file:
            file.write(data)
        written = True
    except FileExistsError:
        written = False
    if durable:  # also when another writer won: it may have died before this step
        sync_folder(path.parent)
    return written


@contextmanager
def new_file(path: Path, may_be: str) -> Iterator[BinaryIO]:
    """For a command's output. It replaces nothing, appears only when it is whole, and only its owner can read it."""
    if path.exists():
        raise Refused(f"{path} exists, and may be {may_be}. Name a new file.")
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {path.parent}. Make it, or name another file.")
    with _appearing(path, replace=True, durable=True) as file:
        yield file
    sync_folder(path.parent)


def read_or_create(path: Path, initial: bytes) -> bytes:
    """The file's contents, which are `initial` unless another process was first."""
    if not path.exists():
        write_file(path, initial, replace=False)
    return path.read_bytes()


class _Versioned(msgspec.Struct, frozen=True):
    v: int


def read_versioned(path: Path, version: int) -> bytes:
    """JSON with its format's version as `v`. That is read first, since a later format may have changed all the rest."""
    data = path.read_bytes()
    if (found := msgspec.json.decode(data, type=_Versioned).v) > version:
        raise Refused(f"{path} has format {found}, which is from a later release. Upgrade deadreckon to use it.")
    return data
