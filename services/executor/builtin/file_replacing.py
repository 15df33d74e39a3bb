"""Gives a file new contents by rename, so that a full disk leaves the old one whole. All else about it stays."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deadreckon.snapshots import attributes

TEMPORARY = ".deadreckon-write"


@contextmanager
def _renamed_to(name: str, folder: int) -> Iterator[None]:
    def clear() -> None:
        with suppress(FileNotFoundError):
            os.unlink(TEMPORARY, dir_fd=folder)

    clear()
    try:
        yield
        os.replace(TEMPORARY, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        clear()


def _copy_attributes(old: int, new: int) -> None:
    status = os.fstat(old)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(PermissionError):  # only root may give a file away
            os.fchown(new, owner, group)
    for name, _ in attributes.read(new):  # an access list that the folder hands down
        attributes.remove(new, name)
    for name, value in attributes.read(old):
        attributes.write(new, name, value)
    os.fchmod(new, stat.S_IMODE(status.st_mode))


def replace(name: str, folder: int, data: bytes, old: int | None) -> None:
    """`old` is a descriptor of the file that is there, if there is one."""
    flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if old is None else 0o600
    with _renamed_to(name, folder), open(os.open(TEMPORARY, flags, mode, dir_fd=folder), "wb") as file:
        file.write(data)
        file.flush()
        if old is not None:
            _copy_attributes(old, file.fileno())


def relink(name: str, folder: int, source: str, source_folder: int) -> None:
    with _renamed_to(name, folder):
        os.link(source, TEMPORARY, src_dir_fd=source_folder, dst_dir_fd=folder, follow_symlinks=False)


def names_of(status: os.stat_result, root: Path) -> Iterator[Path]:
    """The hard links to a file that lie under `root`."""
    for folder, _, names in os.walk(root):
        for name in names:
            with suppress(OSError):
                if os.path.samestat(status, os.lstat(path := Path(folder, name))):
                    yield path
