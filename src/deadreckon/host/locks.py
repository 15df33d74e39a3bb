"""File locks. The kernel drops one when its process dies, so none outlives a kill -9."""

import fcntl
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from deadreckon.storage import files

on_fork: list[Callable[[], None]] = []
"""Run in a forked child while it still shares its parent's locks. If one fails, the child keeps them."""

_open: dict[int, "Lock"] = {}
_no_fork = threading.RLock()


def _let_go_in_child() -> None:
    """Else a child would keep its dead parent's locks."""
    global _no_fork
    _no_fork = threading.RLock()
    for hook in on_fork:
        hook()
    while _open:
        descriptor, lock = _open.popitem()
        lock.descriptor = None
        os.close(descriptor)


os.register_at_fork(
    before=lambda: _no_fork.acquire(), after_in_parent=lambda: _no_fork.release(), after_in_child=_let_go_in_child
)


def _close(descriptor: int) -> None:
    with _no_fork:
        _open.pop(descriptor, None)
        os.close(descriptor)


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor: int | None = None

    def acquire(self, *, shared: bool = False, wait: bool = False) -> bool:
        files.make_folder(self.path.parent)
        with _no_fork:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            _open[descriptor] = self
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            _close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self.descriptor = descriptor
        return True

    def release(self) -> None:
        if self.descriptor is not None:
            _close(self.descriptor)
            self.descriptor = None

    def is_held(self) -> bool:
        """Whether anyone holds it exclusively. Two who ask at once do not see each other."""
        probe = Lock(self.path)
        if not self.path.exists() or probe.acquire(shared=True):
            probe.release()
            return False
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
