"""How far each task's log has come, kept in the home and apart from the server's files.

A server that loses its newest events starts as if nothing were wrong, and a shortened hash chain is still whole.
Each task has a file that only grows, a line for each event that this home appended, so writers need no lock.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from deadreckon.concurrency.threads import SpareThreads
from deadreckon.config.settings import Settings
from deadreckon.host.background import server_label
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas.events import LostAttempt
from deadreckon.storage import files

_TAIL_BYTES = 4096
_DIGEST_CHARS = 16
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Mark(Struct, frozen=True, array_like=True, omit_defaults=True):
    era: int
    """The epoch of the task's last hold. A hold answers for all that was lost before it."""
    n: int
    seq: int
    digest: str
    attempt: LostAttempt | None = None

    def names(self, data: bytes) -> bool:
        return envelope.digest(data).startswith(self.digest)


def mark_of(era: int, n: int, seq: int, digest: str, attempt: LostAttempt | None = None) -> Mark:
    return Mark(era, n, seq, digest[:_DIGEST_CHARS], attempt)


def _line(mark: Mark) -> bytes:
    """It begins with its line break, so that a torn line spoils no other."""
    body = msgspec.json.encode(mark)
    return b"\n%08x%s" % (zlib.crc32(body), body)


def _parsed(data: bytes) -> Iterator[Mark]:
    for line in data.split(b"\n"):
        if line[8:] and line[:8] == b"%08x" % zlib.crc32(body := line[8:]):
            with suppress(ValueError):  # damage may fit its checksum
                yield msgspec.json.decode(body, type=Mark)


def _read(path: Path, last_bytes: int | None = None) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if last_bytes is not None:
            file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes))
        return file.read()
    return b""


def folder_for(settings: Settings) -> Path:
    """One home may be used with several servers, and with several accounts of one."""
    label = server_label(settings)
    if settings.nats_url:
        login = urlsplit("//" + settings.nats_url.split(",")[0].rpartition("://")[2]).username
        label += "-" + hashlib.sha256(repr((login, settings.nats_credentials)).encode()).hexdigest()[:6]
    return settings.home / "marks" / f"stream{label}"


@lru_cache(maxsize=1024)
def _path(folder: Path, task: str, suffix: str) -> Path:
    """Two ids that differ only in case get two files on any disk."""
    return folder / f"{re.sub('[A-Z]', lambda upper: '+' + upper[0].lower(), task)}.{suffix}"


class Marks:
    def __init__(self, folder: Path, *, durable: bool = True) -> None:
        self._folder, self._durable, self._threads = folder, durable, SpareThreads()
        self._path = partial(_path, folder)
        self._newest, self._surveyed = folder / "newest", folder / "surveyed"

    def tasks(self) -> list[str]:
        stems = {path.stem for suffix in ("marks", "event") for path in self._folder.glob(f"*.{suffix}")}
        return sorted(filter(subjects.is_name, (re.sub(r"\+(.)", lambda low: low[1].upper(), s) for s in stems)))

    def _write(self, path: Path, flags: int, data: bytes) -> None:
        try:
            descriptor = os.open(path, flags, 0o600)
        except FileNotFoundError:
            files.make_folder(self._folder)
            descriptor = os.open(path, flags, 0o600)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)

    def add(self, task: str, mark: Mark) -> None:
        """It outlasts a kill at once, and a power cut after `sync`."""
        self._write(self._path(task, "marks"), _APPEND, _line(mark))

    async def sync(self, task: str, *, with_name: bool) -> None:
        if self._durable:
            await self._threads.run(partial(self._sync, task, with_name))

    def _sync(self, task: str, with_name: bool) -> None:
        descriptor = os.open(self._path(task, "marks"), os.O_RDONLY)
        try:
            files.sync(descriptor)
        finally:
            os.close(descriptor)
        if with_name:
            with suppress(FileNotFoundError), open(self._path(task, "event"), "rb") as first:
                files.sync(first.fileno())
            files.sync_folder(self._folder)

    def furthest(self, task: str) -> Mark | None:
        path = self._path(task, "marks")
        found = [*_parsed(_read(path, _TAIL_BYTES))] or [*_parsed(_read(path))]
        return max(reversed(found), key=lambda mark: (mark.era, mark.n), default=None)

    def attempts(self, task: str) -> list[LostAttempt]:
        return [mark.attempt for mark in _parsed(_read(self._path(task, "marks"))) if mark.attempt]

    def keep(self, task: str, data: bytes) -> None:
        """The event without which the id would be free again: the task's first, or else its tombstone."""
        files.write_file(self._path(task, "event"), data, durable=False)

    def kept(self, task: str) -> envelope.Event | None:
        with suppress(envelope.Unreadable):
            return envelope.decode(_read(self._path(task, "event")))
        return None

    def erase(self, task: str, tombstone: bytes) -> None:
        if _read(self._path(task, "event")) != tombstone:
            self.keep(task, tombstone)
        self._path(task, "marks").unlink(missing_ok=True)

    def set_newest(self, mark: Mark) -> None:
        """Of all tasks. While the stream has it, and no new gap, no survey is needed."""
        self._write(self._newest, os.O_WRONLY | os.O_CREAT, _line(Mark(0, 0, mark.seq, mark.digest)) + b"\n")

    def newest(self) -> Mark | None:
        return next(_parsed(_read(self._newest)), None)

    def was_surveyed(self, gaps: int) -> bool:
        return _read(self._surveyed) == b"%d" % gaps

    def begin_survey(self) -> None:
        self._surveyed.unlink(missing_ok=True)

    def end_survey(self, gaps: int) -> None:
        files.write_file(self._surveyed, b"%d" % gaps, durable=False)
