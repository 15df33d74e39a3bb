"""Has Linux hold each `connect` of a process and its descendants until we answer."""

import ctypes
import errno
import functools
import os
import platform
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from deadreckon.host.processes import Launch
from deadreckon.storage import files

_X86_64, _I386, _AARCH64, _ARM = 0xC000003E, 0x40000003, 0xC00000B7, 0x40000028
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_CONNECTS = ((_X86_64, 42), (_X86_64, 0x40000000 | 42), (_I386, 362), (_AARCH64, 203), (_ARM, 283))
_SOCKETCALL, _SOCKETCALL_CONNECT = (_I386, 102), 3

_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
_KEEP_SPECULATION, _NEW_LISTENER, _ONLY_KILLS_INTERRUPT = 4, 8, 32
_RECEIVE, _SEND, _IS_VALID = 0xC0502100, 0xC0182101, 0x80082102
_SET_FLAGS, _HAND_OVER_THE_CORE, _CONTINUE = 0x40082104, 1, 1
_NOTIFICATION = struct.Struct("=QIIiI8x6Q")
_LONGEST_ADDRESS = 128

_libc = ctypes.CDLL(None, use_errno=True)
_listeners: set[int] = set()
_no_fork = threading.RLock()


def _close_in_child() -> None:
    """Else a fork would keep a dead worker's commands waiting for an answer."""
    global _no_fork
    _no_fork = threading.RLock()
    while _listeners:
        os.close(_listeners.pop())


os.register_at_fork(
    before=lambda: _no_fork.acquire(), after_in_parent=lambda: _no_fork.release(), after_in_child=_close_in_child
)


def call(function: str, *arguments: object) -> int:
    """A function of the C library's that sets errno."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(getattr(_libc, function)(*words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@functools.cache
def _program() -> bytes:
    """Classic BPF. A rule is a run of comparisons, and one that fails jumps to the next rule."""
    load, equals, finish, notify, allow = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
    number_at, abi_at, first_argument_at = 0, 4, 16
    rules = [[(abi_at, abi), (number_at, number)] for abi, number in (*_CONNECTS, _SOCKETCALL)]
    rules[-1].append((first_argument_at, _SOCKETCALL_CONNECT))
    steps = []
    for rule in rules:
        for done, (offset, value) in enumerate(rule, 1):
            steps += [(load, 0, 0, offset), (equals, 0, 2 * (len(rule) - done) + 1, value)]
        steps.append((finish, 0, 0, notify))
    return b"".join(struct.pack("=HBBI", *step) for step in [*steps, (finish, 0, 0, allow)])


def _filter_this_thread() -> int:
    code = ctypes.create_string_buffer(_program())
    program = struct.pack("HP", len(_program()) // 8, ctypes.addressof(code))
    install = functools.partial(call, "syscall", _SECCOMP[platform.machine()], _SET_FILTER)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    with _no_fork:
        try:
            listener = install(_NEW_LISTENER | _KEEP_SPECULATION | _ONLY_KILLS_INTERRUPT, program)
        except OSError:  # before Linux 5.19 any signal interrupts a held call, which then comes again
            listener = install(_NEW_LISTENER | _KEEP_SPECULATION, program)
        _listeners.add(listener)
    with suppress(OSError):  # since Linux 6.6
        call("ioctl", listener, _SET_FLAGS, _HAND_OVER_THE_CORE)
    return listener


class Connect(NamedTuple):
    """A call that is held."""

    id: int
    pid: int
    """Of the thread that made it."""
    arguments: tuple[int, ...]
    is_indirect: bool

    def read(self) -> tuple[str, bytes]:
        """The kernel's name for the socket's protocol, and the address."""
        with files.closing(os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)) as memory:
            descriptor, pointer, size = self.arguments
            if self.is_indirect:
                descriptor, pointer, size = struct.unpack("=3I", os.pread(memory, 12, pointer))
            # The top byte of a pointer may be a tag.
            address = os.pread(memory, min(size & 0xFFFFFFFF, _LONGEST_ADDRESS), pointer & (2**56 - 1))
        protocol = os.getxattr(f"/proc/{self.pid}/fd/{descriptor & 0xFFFFFFFF}", "system.sockprotoname")
        return protocol.rstrip(b"\0").decode(), address


class Filter:
    """For one process tree. `on_connect` gets each call on one of two threads, and any thread may answer it.

    A filter cannot be taken off, so it goes on a thread of its own, which the process inherits it from.
    """

    def __init__(self, on_connect: Callable[[Connect], None]) -> None:
        self._on_connect = on_connect
        self._listener: int | None = None
        self._closing, self._answering = threading.Event(), threading.Lock()
        self._tried, self._threads = threading.Event(), list[threading.Thread]()
        self._parent_id = 0
        self._was_called = self.answers_work = False

    def launch(self, start: Launch) -> "subprocess.Popen[bytes]":
        started: Future[subprocess.Popen[bytes]] = Future()
        for work in (self._receive, functools.partial(self._be_parent, start, started)):
            (thread := threading.Thread(target=work, daemon=True)).start()
            self._threads.append(thread)
        return started.result()

    def _be_parent(self, start: Launch, started: "Future[subprocess.Popen[bytes]]") -> None:
        self._parent_id = threading.get_native_id()
        try:
            self._listener = _filter_this_thread()
            self._tried.set()
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        self._closing.wait()  # a sandbox dies with this thread
        while self._listener is not None:
            try:
                call("connect", -1, 0, 0)  # nothing else wakes the receivers
            except OSError as error:
                self.answers_work |= error.errno == errno.EBADF

    def _receive(self) -> None:
        self._tried.wait()
        if (listener := self._listener) is None:
            return
        # Until a call is taken, a signal fails it with EINTR. So while one thread is busy, another waits in the kernel.
        spare = threading.Thread(target=self._assist, args=(listener,), daemon=True)
        try:
            for held in self._calls(listener):
                if spare.ident is None:
                    spare.start()
                self._on_connect(held)
            if spare.ident is not None:
                spare.join()
        finally:
            with self._answering, _no_fork:
                self._listener = None
                _listeners.discard(listener)
                os.close(listener)

    def _assist(self, listener: int) -> None:
        for held in self._calls(listener):
            self._on_connect(held)

    def _calls(self, listener: int) -> Iterator[Connect]:
        while True:
            buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
            try:
                call("ioctl", listener, _RECEIVE, buffer)
            except (InterruptedError, FileNotFoundError):  # or the caller was interrupted
                continue
            identity, pid, _, number, abi, *arguments = _NOTIFICATION.unpack(buffer.raw)
            held = Connect(identity, pid, tuple(arguments[:3]), (abi, number) == _SOCKETCALL)
            if pid == self._parent_id:
                self.answer(held)
                if self._closing.is_set():
                    return
                continue
            self._was_called = True
            if self._closing.is_set():
                self.answer(held, errno.ENOSYS)
            else:
                yield held

    def _tell(self, request: int, message: bytes) -> bool:
        with self._answering, suppress(OSError):
            while self._listener is not None:
                with suppress(InterruptedError):
                    return call("ioctl", self._listener, request, message) == 0
        return False

    def is_held(self, held: Connect) -> bool:
        """If not, what was read by its process id may have been another's."""
        return self._tell(_IS_VALID, struct.pack("=Q", held.id))

    def answer(self, held: Connect, error: int = 0) -> None:
        self._tell(_SEND, struct.pack("=QqiI", held.id, 0, -error, 0 if error else _CONTINUE))

    def close(self, *, wait: bool = False) -> None:
        """From now on each `connect` of the tree's fails, and `on_connect` does not run."""
        self._closing.set()
        self._tried.set()
        for thread in self._threads if wait or self._was_called else ():
            thread.join()


@functools.cache
def _trial() -> str | None:
    trial = Filter(lambda held: trial.answer(held))
    try:
        with trial.launch(lambda: subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE)) as child:
            os.close(os.open(f"/proc/{child.pid}/mem", os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM):
            raise
        if error.errno == errno.EBUSY:
            return "another program already watches this one, as WSL's mirrored networking does"
        return f"this system does not allow it ({error})"
    finally:
        trial.close(wait=True)
    return None if trial.answers_work else "it needs Linux 5.5 or later"


def why_unavailable() -> str | None:
    if sys.platform != "linux" or platform.machine() not in _SECCOMP or sys.maxsize < 2**32:
        return "it needs Linux on x86-64 or ARM64"
    try:
        return _trial()
    except OSError:  # a shortage that will pass is no reason to run commands unwatched
        return None
