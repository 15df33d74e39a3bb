"""Whose a server is: the task's own, ours, or somebody else's."""

import os
import re
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from deadreckon.gateway import listeners
from deadreckon.gateway.listeners import Number
from deadreckon.host import nats_server, processes
from deadreckon.host.home import Home
from deadreckon.projections.decide import hosts

_NAME_SECONDS = 30.0
_INODES_KEPT = 4096
_SCANS = 3


class Names:
    """Looks names up. It remembers the numbers that a name has had, since a command may have been told any of them."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, set[Number]]] = {}

    def numbers(self, host: str) -> set[Number]:
        host = host.strip("[]").lower()
        with suppress(ValueError):
            return {listeners.number(host)}
        if f".{host}".removesuffix(".").endswith(".localhost"):
            return {listeners.number("127.0.0.1"), listeners.number("::1")}
        good_until, found = self._known.get(host, (0.0, set()))
        if time.monotonic() >= good_until:
            with suppress(OSError, UnicodeError):
                answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
                found = found | {listeners.number(str(answer[4][0])) for answer in answers}
            self._known[host] = time.monotonic() + _NAME_SECONDS, found
        return found


class OurServers:
    """The NATS servers and consoles, through which a command could approve or resolve."""

    def __init__(self, home: Home, forbidden: Iterable[str], names: Names) -> None:
        self._home, self._names = home, names
        self._forbidden = [hosts.host_and_port(each) for each in forbidden]

    def include(self, host: str, port: int) -> bool:
        names = [name for name, its_port in self._forbidden if its_port in ("", str(port))]
        # These two may have started after the command did.
        if port == urlsplit(nats_server.url(self._home) or "").port or self._home.console_lock(port).is_held():
            names.append("localhost")
        return any(name == host or self._places(name) & self._places(host) for name in names)

    def _places(self, host: str) -> set[Number | None]:
        """All of this machine's addresses are one place, since a server may listen on them all."""
        return {None if listeners.is_local(each) else each for each in self._names.numbers(host)}


def _sockets_of(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    yield int(target[8:-1])


class TaskServers:
    """Those that the task's commands and jobs have started. In doubt, a server is not among them."""

    def __init__(self, mark: str, names: Names) -> None:
        self._mark, self._names = mark, names
        self._limit = re.compile(rb"Max file locks +%d " % processes.task_limit(mark))
        self._known: dict[int, bool] = {}

    def _is_marked(self, pid: int) -> bool:
        with suppress(OSError):
            if self._limit.search(Path(f"/proc/{pid}/limits").read_bytes()):
                return True
        with suppress(psutil.Error, OSError):
            return psutil.Process(pid).environ().get(processes.TASK_VARIABLE) == self._mark
        return False

    def _members(self) -> Iterator[int]:
        """The newest first. A server that forks and exits while we look is found by the next scan."""
        seen: dict[int, bool] = {0: False}

        def belongs(pid: int) -> bool:
            if pid not in seen:
                seen[pid] = False
                with suppress(psutil.Error):
                    seen[pid] = self._is_marked(pid) or belongs(psutil.Process(pid).ppid())
            return seen[pid]

        for _ in range(_SCANS):
            yield from filter(belongs, sorted(set(psutil.pids()) - seen.keys(), reverse=True))

    def _holds(self, inode: int, caller: int | None) -> bool:
        if (known := self._known.get(inode)) is None:
            known = caller is not None and inode in _sockets_of(caller)
            known = known or any(inode in _sockets_of(pid) for pid in self._members())
            if len(self._known) >= _INODES_KEPT:
                self._known.clear()
            self._known[inode] = known
        return known

    def hold(self, inodes: list[int], caller: int | None = None) -> bool:
        """Whether there are some, and all are the task's. `caller` is known to be one of its processes."""
        return bool(inodes) and all(self._holds(inode, caller) for inode in inodes)

    def listen_at(self, host: str, port: int) -> bool:
        with suppress(OSError):
            if sys.platform != "linux":
                return self._by_their_own_account(host, port)
            if listeners.on_port(os.getpid(), port):  # else the name need not be looked up
                numbers = self._local_numbers(host)
                return self.hold([inode for each in numbers for inode in listeners.on_tcp(os.getpid(), each, port)])
        return False

    def _local_numbers(self, host: str) -> set[Number]:
        numbers = self._names.numbers(host)
        return numbers if all(map(listeners.is_local, numbers)) else set()

    def _by_their_own_account(self, host: str, port: int) -> bool:
        """Elsewhere, only root may list all sockets."""
        for pid in self._members():
            with suppress(psutil.Error):
                bound = [each.laddr for each in psutil.Process(pid).net_connections("tcp") if each.status == "LISTEN"]
                if numbers := {listeners.number(each.ip) for each in bound if each and each.port == port}:
                    return bool(numbers & self._local_numbers(host))
        return False
