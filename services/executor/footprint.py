"""Journals which files a tool or a step changes, so that a recovery can tell its changes from anyone else's.

Python's audit hook names each path before it is changed. What was left there is noted once the file is closed.
"""

import fcntl
import hashlib
import inspect
import json
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from deadreckon.host import WORK_THREAD
from deadreckon.host.markers import file_state
from deadreckon.projections.decide.workspace import Footprint, Touch
from deadreckon.schemas.work import FileState
from deadreckon.services.executor.builtin.file_replacing import TEMPORARY
from deadreckon.services.executor.lease import Lease
from deadreckon.snapshots.cache import TICK_NS
from deadreckon.storage import files

_BEAT_SECONDS = 0.02
SLACK_NS = 100_000_000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, where its arguments have a path that changes, and the folder that this is relative to.
_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
    "open": ((0, None),),
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((0, 2), (1, 3)),
    "os.symlink": ((1, 2),),
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.chmod": ((0, 2),),
    "os.chown": ((0, 3),),
    "os.utime": ((0, 3),),
    "os.truncate": ((0, None),),
    "os.setxattr": ((0, None),),
    "os.removexattr": ((0, None),),
    "sqlite3.connect": ((0, None),),
}
_ACT_ON_THE_NAME = ("os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir")
_NEW_PROCESS = ("subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn")
_HEARD = frozenset((*_CHANGES, *_NEW_PROCESS, "socket.connect", "time.sleep", "os.kill"))

_current: ContextVar["FootprintJournal | None"] = ContextVar("journal", default=None)
_journalling: ContextVar[bool] = ContextVar("journalling", default=False)
_open_journals: list["FootprintJournal"] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HEARD and _open_journals and not _journalling.get():
        changes = event in _CHANGES and (event != "open" or (arguments[2] & _WRITING and type(arguments[0]) is not int))
        if (journal := _current.get()) is not None:
            journal.hear(event, arguments if changes else None)
        elif changes or event in _NEW_PROCESS:
            for journal in _may_have_started(threading.current_thread()):
                journal.hear(event, arguments if changes else None)


def _may_have_started(thread: threading.Thread) -> list["FootprintJournal"]:
    """A thread inherits no context. One that is younger than the only work in a folder is that work's."""
    journals = [] if thread.name == WORK_THREAD else _open_journals[:]
    roots = [journal.root for journal in journals]
    return [journal for journal in journals if thread not in journal.older_threads and roots.count(journal.root) == 1]


@cache
def _listen() -> None:
    sys.addaudithook(_audit)


def _path_of(descriptor: int) -> bytes:
    if hasattr(fcntl, "F_GETPATH"):
        return bytes(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))).rstrip(b"\0")
    return os.readlink(b"/proc/self/fd/%d" % descriptor)


def _open_for_writing() -> set[int]:
    inodes = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                inodes.add(os.fstat(descriptor).st_ino)
    return inodes


class FootprintJournal:
    """Lines of JSON. The file's time stops with the process. If it cannot be written, a recovery asks a person."""

    def __init__(self, path: Path, folder: Path, scanned_ns: int, complete: bool) -> None:
        self._path, self.root, self._process = path, os.fsencode(os.path.realpath(folder)) + b"/", os.getpid()
        self._lock, self._over = threading.Lock(), threading.Event()
        self.older_threads = set(threading.enumerate())
        self._under_way: dict[bytes, tuple[int, FileState | None]] = {}
        """For each path, the thread that is changing it and what was there."""
        with suppress(OSError):
            files.make_folder(path.parent)
            path.write_bytes(b"")
            self._write([path.stat().st_mtime_ns, scanned_ns, complete])

    def _write(self, record: list[object]) -> None:
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(json.dumps(record).encode() + b"\n")
        except OSError:
            self._over.set()
            self._path.unlink(missing_ok=True)

    def hear(self, event: str, arguments: tuple[Any, ...] | None) -> None:
        """`arguments` are given if the event changes a file."""
        if self._over.is_set() or os.getpid() != self._process:
            return
        with self._turn(), suppress(OSError, ValueError, TypeError):  # the call is about to fail for the same reason
            self._note_what_is_left()
            if event in _NEW_PROCESS:
                self._write(["process", "", None])
            for path in self._changed_by(event, arguments) if arguments else ():
                if path.startswith(self.root) and path not in self._under_way:
                    self._under_way[path] = threading.get_ident(), (state := file_state(path))
                    self._write(["found", os.fsdecode(path.removeprefix(self.root)), state])

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The events that the journal's own work raises are not heard."""
        token = _journalling.set(True)
        try:
            with self._lock:
                yield
        finally:
            _journalling.reset(token)

    def _changed_by(self, event: str, arguments: tuple[Any, ...]) -> list[bytes]:
        paths = []
        for path_at, folder_at in _CHANGES[event]:
            given, folder = arguments[path_at], -1 if folder_at is None else arguments[folder_at]
            path = _path_of(given) if isinstance(given, int) else os.fsencode(given)
            parent, name = os.path.split(os.path.join(_path_of(folder) if folder >= 0 else b"", path).rstrip(b"/"))
            path = os.path.join(os.path.realpath(parent), name)
            paths.append(path if event in _ACT_ON_THE_NAME else os.path.realpath(path))
        if event == "os.rename" and not os.path.islink(paths[0]):  # a folder takes all that is in it along
            inside = [os.path.join(at, name) for at, folders, names in os.walk(paths[0]) for name in folders + names]
            paths += inside + [paths[1] + path.removeprefix(paths[0]) for path in inside]
        return paths

    def _note_what_is_left(self) -> None:
        """A change is over once it has happened and its file is closed. A later one is somebody else's."""
        begun = [
            path
            for path, (thread, found) in list(self._under_way.items())
            if thread == threading.get_ident() or file_state(path) != found
        ]
        still_open = _open_for_writing() if begun else set()
        for path in begun:
            if (state := file_state(path)) is None or state.inode not in still_open:
                self._under_way.pop(path, None)
                self._write(["left", os.fsdecode(path.removeprefix(self.root)), state])

    def beat(self) -> None:
        while not self._over.wait(_BEAT_SECONDS):
            self._show_life()

    def _show_life(self) -> None:
        with self._turn(), suppress(OSError):
            if not self._over.is_set():
                self._note_what_is_left()
                os.utime(self._path)

    def close(self) -> None:
        self._show_life()
        self._over.set()

    def following(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """The same function, journalled in whichever thread or context it comes to run."""

        async def finish(awaitable: Awaitable[Any]) -> Any:
            with self.listening():
                return await awaitable

        def run() -> Any:
            with self.listening():
                return finish(value) if inspect.isawaitable(value := function()) else value

        return run

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            self._show_life()
            _current.reset(token)


def _path(lease: Lease, name: str) -> Path:
    return lease.spool / f"{name}.footprint"


def step_name(step: str) -> str:
    """In place of an operation's id."""
    return "step-" + hashlib.sha256(step.encode(errors="surrogatepass")).hexdigest()[:24]


@contextmanager
def leaving_footprint(lease: Lease, name: str, *, complete: bool = False) -> Iterator[FootprintJournal]:
    """`complete` says that the work is our own code, which changes nothing that the journal does not hear of."""
    _listen()
    journal = FootprintJournal(_path(lease, name), lease.folder or Path(os.devnull), lease.scanned_ns, complete)
    threading.Thread(target=journal.beat, name="deadreckon-footprint", daemon=True).start()
    _open_journals.append(journal)
    try:
        yield journal
    finally:
        _open_journals.remove(journal)
        journal.close()


@contextmanager
def step_footprint(lease: Lease, step: str) -> Iterator[None]:
    """Around a step's function, in the thread or coroutine that runs it."""
    if lease.folder is None:
        yield
        return
    time.sleep(TICK_NS / 2e9)  # file times are coarse, and what the program wrote just now must be seen to be earlier
    with leaving_footprint(lease, step_name(step)) as journal, journal.listening():
        yield


def forget_step(lease: Lease, step: str) -> None:
    """Once its files are committed or rolled back."""
    _path(lease, step_name(step)).unlink(missing_ok=True)


def read_footprint(lease: Lease, name: str) -> Footprint | None:
    touches: dict[bytes, Touch] = {}
    try:
        head, *records = map(json.loads, _path(lease, name).read_bytes().split(b"\n")[:-1])
        (started_ns, scanned_ns, complete), last_beat_ns = head, _path(lease, name).stat().st_mtime_ns
        for kind, text, fields in (record for record in records if record[0] != "process"):
            path, state = os.fsencode(text), FileState(*fields) if fields else None
            if (earlier := touches.get(path)) is None:
                touches[path] = Touch(state, shared=state is not None and state.changed_ns > scanned_ns)
            elif kind == "found":
                touches[path] = Touch(earlier.found, shared=earlier.shared or state != earlier.left)
            else:
                touches[path] = Touch(earlier.found, earlier.shared, over=True, left=state)
    except (OSError, ValueError, TypeError):
        return None
    has_children = any(record[0] == "process" for record in records)
    return Footprint(started_ns, last_beat_ns + SLACK_NS, touches, complete, has_children, os.fsencode(TEMPORARY))
