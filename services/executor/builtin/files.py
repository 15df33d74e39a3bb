"""The built-in tools that read and write files. They stay inside the workspace."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from msgspec import Meta

from deadreckon.host import sandbox
from deadreckon.host.sandbox import Jail
from deadreckon.log.masking import Mask
from deadreckon.projections.decide.attempts import Illustrated
from deadreckon.schemas import limits
from deadreckon.services.executor.builtin import file_replacing, text_edits
from deadreckon.services.executor.builtin.file_replacing import TEMPORARY
from deadreckon.storage.disk_names import as_listed
from deadreckon.storage.jsonable import as_text
from deadreckon.tools import images
from deadreckon.tools.definition import Rejected, Tool, tool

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


class FileTools:
    def __init__(
        self,
        root: Path,
        private: frozenset[bytes],
        jail: Jail | None = None,
        mask: Mask | None = None,
        guarded: tuple[Path, ...] = (),
    ) -> None:
        self._root, self._mask = as_listed(Path(os.path.realpath(root))), mask or Mask()
        self.private = private
        self._private = [self._root / os.fsdecode(path) for path in private] + list(
            map(as_listed, jail.hidden if jail else ())
        )
        self._private = [path for path in self._private if path.is_relative_to(self._root)]
        self._guarded = tuple(map(as_listed, guarded))
        self._shown = sandbox.WORKSPACE if jail else self._root

    def _is_inside(self, real: Path) -> bool:
        return real.is_relative_to(self._root) and not any(map(real.is_relative_to, self._private))

    def _resolve(self, path: str) -> Path:
        if "\0" in path:
            raise Rejected("a path cannot hold a NUL character")
        given = Path(path).relative_to(self._shown) if Path(path).is_relative_to(self._shown) else path
        real = as_listed(Path(os.path.realpath(self._root / given)))
        if not self._is_inside(real):
            raise Rejected(f"{path} is outside the workspace {self._shown}")
        with _refusing(path):
            if real.exists() and not real.is_file():
                raise Rejected(f"{path} is {'a folder' if real.is_dir() else 'not a plain file'}")
        return real

    def _unmasked(self, text: str, data: bytes) -> bytes:
        """The model saw masks in place of the secrets in `data`. No other file gets them: that would leak them."""
        try:
            return self._mask.put_back(text.encode(), data)
        except LookupError as error:
            raise Rejected(
                f"{error.args[0]} only stands for a secret, and this file does not show which text to put in its "
                "place. Use edit_file on the lines around it, or copy the file that holds it with the shell."
            ) from None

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

    def _change(self, path: str, change: Callable[[bytes], bytes], *, create: bool = False) -> tuple[bytes, str]:
        """Gives what the file now holds, and a remark for the model."""
        real = self._resolve(path)
        with _refusing(path), ExitStack() as stack:
            if not self._root.is_dir():
                raise FileNotFoundError(2, "the workspace is gone")
            if real in self._guarded:
                raise PermissionError(13, "the file is read-only, since it says what this task may do")
            if self._is_read_only(real):
                raise PermissionError(13, "the file is read-only")
            if real.name == TEMPORARY:
                raise Rejected(f"the file tools use the name {TEMPORARY} themselves. Choose another.")
            old = None if create and not real.exists() else stack.enter_context(self._open(real))
            status = os.fstat(old.fileno()) if old else None
            if status and status.st_size > limits.VALUE_BYTES:
                raise Rejected(f"{path} is past the limit of {limits.VALUE_BYTES} bytes. Use the shell.")
            data = change(old.read() if old else b"")
            others = self._other_names(real, status) if status else []
            folder = stack.enter_context(self._parent(real, make=True))
            file_replacing.replace(real.name, folder, data, old.fileno() if old else None)
            for other in others or ():
                with self._parent(other) as its_folder:
                    file_replacing.relink(other.name, its_folder, real.name, folder)
        if others is None:
            return data, " It had hard links that these tools may not change, and those keep the old contents."
        return data, " Its other hard links changed with it." if others else ""

    def _is_read_only(self, path: Path) -> bool:
        return path in self._guarded or (path.exists() and not os.access(path, os.W_OK))

    def _other_names(self, path: Path, status: os.stat_result) -> list[Path] | None:
        """None if some are not ours to change. Then the file is shared with, say, a package manager's cache."""
        if status.st_nlink <= 1:
            return []
        names = islice(file_replacing.names_of(status, self._root), status.st_nlink)
        ours = [name for name in names if self._is_inside(name) and not self._is_read_only(name)]
        return [name for name in ours if name != path] if len(ours) == status.st_nlink else None

    def tools(self) -> list[Tool[..., Any]]:
        @tool(effect="none")
        def read_file(path: str, offset: Offset = 0) -> str | Illustrated:
            """Read a text file or look at an image in the workspace. A long file comes in pages; offset is in bytes."""
            with _refusing(path), self._open(self._resolve(path)) as file:
                if offset or not images.is_image(file):
                    return read_page(file, offset)
                file.seek(0)
                return Illustrated((file.read(limits.IMAGE_SOURCE_BYTES + 1),), "".join)

        @tool(effect="workspace")
        def write_file(path: str, content: str) -> str:
            """Create or replace a file in the workspace, with any folders that it needs."""
            data, remark = self._change(
                path, lambda data: text_edits.rewritten(data, self._unmasked(content, data)), create=True
            )
            if content.encode() not in (data, self._mask.value(data)):
                remark += " It keeps its line endings and any byte order mark. To change those, delete it first."
            return f"Wrote {len(data)} bytes to {path}.{remark}"

        @tool(effect="workspace")
        def edit_file(path: str, old: str, new: str) -> str:
            """Replace the one place in a file where `old` stands with `new`."""
            _, remark = self._change(
                path, lambda data: text_edits.edited(data, self._unmasked(old, data), self._unmasked(new, data))
            )
            return f"Edited {path}.{remark}"

        return [read_file, write_file, edit_file]
