"""The built-in tools that read and write files. They stay inside the workspace."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from msgspec import Meta

from deadreckon.host import sandbox
from deadreckon.host.sandbox import Jail
from deadreckon.schemas import limits
from deadreckon.storage.jsonable import as_text
from deadreckon.tools import Rejected, Tool, tool

_TEMPORARY = ".deadreckon-write"
_PAGE_BYTES = limits.INLINE_BYTES // 2

Offset = Annotated[int, Meta(ge=0, lt=2**62)]


def page(data: bytes, offset: int, size: int) -> str:
    """One page of something long, ending on a whole character. `data` begins at `offset`."""
    end = min(len(data), _PAGE_BYTES)
    while _PAGE_BYTES - 3 < end < len(data) and data[end] & 0xC0 == 0x80:
        end -= 1
    more = f"\n[{size - offset - end} more bytes; go on with offset={offset + end}]" if offset + end < size else ""
    return as_text(data[:end]) + more


def read_page(file: BinaryIO, offset: int) -> str:
    with file:
        file.seek(offset)
        return page(file.read(_PAGE_BYTES + 1), offset, os.fstat(file.fileno()).st_size)


@contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Rejected(f"{path}: {error.strerror}") from error


class Files:
    def __init__(self, root: Path, private: frozenset[bytes], jail: Jail | None = None) -> None:
        self._root = Path(os.path.realpath(root))
        self.private = private
        self._private = [self._root / os.fsdecode(path) for path in private] + list(jail.hidden if jail else ())
        self._private = [path for path in self._private if path.is_relative_to(self._root)]
        self._guarded = jail.guarded if jail else ()
        self._shown = sandbox.WORKSPACE if jail else self._root

    def _resolve(self, path: str) -> Path:
        if "\0" in path:
            raise Rejected("a path cannot hold a NUL character")
        given = Path(path).relative_to(self._shown) if Path(path).is_relative_to(self._shown) else path
        real = Path(os.path.realpath(self._root / given))
        if not real.is_relative_to(self._root) or any(real.is_relative_to(own) for own in self._private):
            raise Rejected(f"{path} is outside the workspace {self._shown}")
        with _refusing(path):
            if real.exists() and not real.is_file():
                raise Rejected(f"{path} is {'a folder' if real.is_dir() else 'not a plain file'}")
        return real

    def touched_by(self, tool_name: str, arguments: dict[str, Any]) -> tuple[bytes, ...] | None:
        """The only paths that this call can change, if it is one of ours."""
        if tool_name not in ("write_file", "edit_file"):
            return None
        try:
            relative = self._resolve(arguments["path"]).relative_to(self._root)
        except Rejected:
            return ()
        return os.fsencode(relative), os.fsencode(relative.with_name(_TEMPORARY))

    @contextmanager
    def _parent(self, path: Path, *, make: bool = False) -> Iterator[int]:
        """Opened a step at a time, since a job may have put a link in the way after the path was checked."""
        folder = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in path.relative_to(self._root).parts[:-1]:
                with suppress(FileExistsError):
                    if make:
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)

    def _open(self, path: Path) -> BinaryIO:
        with self._parent(path) as folder:
            return open(os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb")

    def _replace(self, path: Path, data: bytes) -> None:
        """By rename, so that a full disk leaves the old file whole."""
        if not self._root.is_dir():
            raise FileNotFoundError(2, "the workspace is gone")
        if path in self._guarded or (path.exists() and not os.access(path, os.W_OK)):
            raise PermissionError(13, "the file is read-only")
        with self._parent(path, make=True) as folder:
            with suppress(FileNotFoundError):
                os.unlink(_TEMPORARY, dir_fd=folder)
            try:
                with open(
                    os.open(_TEMPORARY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb"
                ) as file:
                    file.write(data)
                    with suppress(FileNotFoundError):
                        old = os.lstat(path.name, dir_fd=folder)
                        if os.geteuid() == 0:
                            os.fchown(file.fileno(), old.st_uid, old.st_gid)
                        os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                os.replace(_TEMPORARY, path.name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(_TEMPORARY, dir_fd=folder)

    def tools(self) -> list[Tool[..., Any]]:
        @tool(effect="none")
        def read_file(path: str, offset: Offset = 0) -> str:
            """Read a file in the workspace. A long file comes in pages; offset is in bytes."""
            with _refusing(path):
                return read_page(self._open(self._resolve(path)), offset)

        @tool(effect="workspace")
        def write_file(path: str, content: str) -> str:
            """Create or replace a file in the workspace, with any folders that it needs."""
            with _refusing(path):
                self._replace(self._resolve(path), content.encode())
            return f"Wrote {len(content.encode())} bytes to {path}."

        @tool(effect="workspace")
        def edit_file(path: str, old: str, new: str) -> str:
            """Replace the one place in a file where `old` stands with `new`."""
            real = self._resolve(path)
            with _refusing(path), self._open(real) as file:
                if os.fstat(file.fileno()).st_size > limits.VALUE_BYTES:
                    raise Rejected(f"{path} is past the limit of {limits.VALUE_BYTES} bytes. Use the shell.")
                self._replace(real, _edited(file.read(), old.encode(), new.encode()))
            return f"Edited {path}."

        return [read_file, write_file, edit_file]


def _edited(data: bytes, old: bytes, new: bytes) -> bytes:
    if old not in data and b"\r" not in old:  # models write \n whatever the file has
        old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    if not old or (count := data.count(old)) == 0:
        raise Rejected("`old` is not in the file. Read the file, and copy the text exactly.")
    if count > 1:
        raise Rejected(f"`old` stands in {count} places. Add lines around it until it stands in one.")
    return data.replace(old, new)
