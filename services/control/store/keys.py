"""Each task's repository key, kept wrapped by the master key. No key ever appears in an event.

The keys of its bases are wrapped with it and kept nowhere else, so a base's key goes with its last task's.
"""

import os
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from deadreckon.errors import Damaged
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Shared
from deadreckon.storage import files
from deadreckon.storage.cipher import KEY_BYTES, Cipher, check_version


def _task_of(path: Path) -> str:
    return path.name if subjects.is_name(path.name) else path.name.rpartition("-")[0]


def _split(unwrapped: bytes) -> tuple[bytes, Shared | None]:
    key, rest = unwrapped[:KEY_BYTES], unwrapped[KEY_BYTES:]
    return key, msgspec.msgpack.decode(rest, type=Shared) if rest else None


class Keys:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._master = home.keys / "master.key"
        self._tasks = home.keys / "tasks"
        self._renamed = False

    @contextmanager
    def _locked(self, *, shared: bool = True) -> Iterator[None]:
        with Lock(self._home.keys / ".lock") as lock:
            lock.acquire(shared=shared, wait=True)
            if not self._renamed:
                self._rename_old_files()
            yield

    def _rename_old_files(self) -> None:
        """Release 0.1.0 named each by the bare id. If the disk folds case, that takes another id's place."""
        for path in list(self._tasks.glob("*[A-Z]*")):
            if subjects.is_name(path.name):
                with suppress(FileNotFoundError):  # another control was first
                    path.rename(self._home.task_key(path.name))
                files.sync_folder(self._tasks)
        self._renamed = True

    def _read(self, path: Path, what: object) -> bytes:
        if not path.exists():
            raise Damaged(f"{what} is missing, and snapshots cannot be read without it. Bring it back from a backup.")
        return path.read_bytes()

    def _masters(self) -> list[Cipher]:
        """The current one first. There are more only while a rotation is unfinished."""
        data = self._read(self._master, self._master)
        return [Cipher(data[start : start + KEY_BYTES]) for start in range(0, max(1, len(data)), KEY_BYTES)]

    def _unwrap(self, task: str, masters: list[Cipher] | None = None) -> bytes:
        what = f"the key of {task} ({self._home.task_key(task)})"
        wrapped = self._read(self._home.task_key(task), what)
        check_version(wrapped, what)
        for master in masters or self._masters():
            with suppress(Damaged):
                return master.open(wrapped, task.encode(), what)
        raise Damaged(f"{self._master} does not open {what}. Bring both back from one backup.")

    def folder_id(self) -> str:
        """Tells one folder of keys from another."""
        return files.read_or_create(self._home.keys / ".id", os.urandom(8).hex().encode()).decode()

    def destroy(self, task: str) -> None:
        """Whatever copy of the task's objects survives anywhere can then no longer be read."""
        with self._locked():
            self._home.task_key(task).unlink(missing_ok=True)
            if self._tasks.exists():
                files.sync_folder(self._tasks)

    def create(self, task: str) -> None:
        """Harmless if the task has a key already."""
        with self._locked():
            if not self._tasks.exists():  # a new master key would orphan the keys that the lost one wrapped
                files.read_or_create(self._master, os.urandom(KEY_BYTES))
            wrapped = self._masters()[0].seal(os.urandom(KEY_BYTES), task.encode())
            files.read_or_create(self._home.task_key(task), wrapped)

    def get(self, task: str) -> tuple[bytes, Shared | None]:
        with self._locked():
            return _split(self._unwrap(task))

    def share(self, task: str, choose: Callable[[Shared | None, Shared | None], Shared], beside: str | None) -> None:
        """`choose` is given what the task has, and what the one `beside` it has. No key is destroyed meanwhile."""
        with self._locked(shared=False):
            (key, own), theirs = _split(self._unwrap(task)), None
            with suppress(Damaged):
                theirs = _split(self._unwrap(beside))[1] if beside else None
            if (chosen := choose(own, theirs)) != own:
                wrapped = self._masters()[0].seal(key + msgspec.msgpack.encode(chosen), task.encode())
                files.write_file(self._home.task_key(task), wrapped)

    def holders(self, bases: Set[str]) -> dict[str, list[str]]:
        """The tasks that have each of these. A key that cannot be opened counts as having them all."""
        found: dict[str, list[str]] = {base: [] for base in bases}
        with self._locked():
            masters = self._masters()
            for task in sorted(map(_task_of, self._tasks.glob("[!.]*"))):
                try:
                    shared = _split(self._unwrap(task, masters))[1]
                    held = bases & {base.name for base in shared.bases} if shared else set()
                except Damaged:
                    held = bases
                for base in held:
                    found[base].append(task)
        return found

    def rotate(self) -> int:
        """Wrap every task's key with a new master key. At each moment of it, every one can be opened."""
        with self._locked(shared=False):
            keys = {task: self._unwrap(task) for task in map(_task_of, self._tasks.glob("[!.]*"))}
            new = os.urandom(KEY_BYTES)
            files.write_file(self._master, new + (self._master.read_bytes() if keys else b""))
            for task, key in keys.items():
                files.write_file(self._home.task_key(task), Cipher(new).seal(key, task.encode()))
            files.write_file(self._master, new)
            return len(keys)
