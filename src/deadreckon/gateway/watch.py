"""The connection watch: each connection that a command opens to the outside is claimed before it is made."""

import errno
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from deadreckon.gateway import listeners
from deadreckon.gateway.listeners import Number
from deadreckon.gateway.seccomp import Connect, Filter
from deadreckon.gateway.servers import Names, OurServers, TaskServers
from deadreckon.projections.decide import hosts
from deadreckon.schemas.gateway import Accounts, Address, Reaching
from deadreckon.schemas.values import Policy, Sandbox
from deadreckon.storage import files

logger = logging.getLogger(__name__)

OURS = "it is deadreckon's own server or console, and only a person approves or resolves."

_DATAGRAMS = ("UDP", "PING", "RAW")
_LOOKUP_PORTS = (53, 853, 5355)
# The C library asks these for names and users, or logs to them.
_SYSTEM_SOCKETS = (
    "/dev/log",
    "/run/avahi-daemon/socket",
    "/run/nscd/*",
    "/run/nslcd/*",
    "/run/samba/winbindd/pipe",
    "/run/systemd/journal/*",
    "/run/systemd/resolve/*",
    "/run/systemd/userdb/*",
    "/var/lib/sss/pipes/nss",
)
_REFUSAL_SECONDS = 1.0


class _Target(NamedTuple):
    address: Address
    host: Number | None = None
    is_ours: bool = False


@dataclass
class _Claim:
    asking: threading.Lock = field(default_factory=threading.Lock)
    policy: Policy | None = None
    """The one that it was answered under."""
    refusal: str | None = None
    good_until: float = 0.0

    def stands(self, policy: Policy) -> bool:
        return self.policy == policy and time.monotonic() < self.good_until


def _shown(name: bytes) -> str:
    return name.replace(b"\0", b"@").decode(errors="backslashreplace")


@dataclass
class Watch:
    accounts: Accounts
    policy: Callable[[], Policy]
    names: Names
    own: TaskServers
    ours: OurServers
    gateway_port: int | None
    sandbox: Sandbox | None
    on_refusal: Callable[[str], None]

    def __post_init__(self) -> None:
        self.filter = Filter(self._on_connect)
        self._claims: dict[tuple[str, bool], _Claim] = {}
        self._claiming: set[threading.Thread] = set()

    def close(self) -> None:
        self.filter.close()
        for thread in list(self._claiming):
            thread.join()

    def _on_connect(self, held: Connect) -> None:
        try:
            target = self._target(held)
        except (OSError, ValueError, struct.error):
            target = _Target(Address(""))
        if target is None:
            self.filter.answer(held)
        elif self.filter.is_held(held):
            claim = self._claims.setdefault((target.address.name, target.is_ours), _Claim())
            if claim.stands(self.policy()):
                self.filter.answer(held, errno.EACCES if claim.refusal else 0)
            else:  # the ledger or a name server may be slow
                thread = threading.Thread(target=self._claim, args=(held, target, claim), daemon=True)
                self._claiming.add(thread)
                thread.start()

    def _target(self, held: Connect) -> _Target | None:
        """None if it is nothing outside."""
        protocol, raw = held.read()
        family = struct.unpack_from("=H", raw)[0]
        if protocol.startswith(_DATAGRAMS) or family in (socket.AF_UNSPEC, socket.AF_NETLINK):
            return None
        if family == socket.AF_UNIX:
            return self._abstract(held.pid, raw[2:]) if raw[2:3] == b"\0" else self._file(held.pid, raw[2:])
        if family not in (socket.AF_INET, socket.AF_INET6):
            return _Target(Address(""))
        host = listeners.number(raw[4:8] if family == socket.AF_INET else raw[8:24])
        return self._tcp(held.pid, host, int.from_bytes(raw[2:4]))

    def _tcp(self, pid: int, host: Number, port: int) -> _Target | None:
        if (self.sandbox and not self.sandbox.network) or (host.is_loopback and port == self.gateway_port):
            return None
        name = "localhost" if host.is_loopback else f"[{host}]" if host.version == 6 else str(host)
        target = _Target(Address(f"{name}:{port}"), host)
        if self.ours.include(str(host), port) and (not host.is_loopback or listeners.shares_our_network(pid)):
            return target._replace(is_ours=True)
        if port in _LOOKUP_PORTS:
            return None
        # To a process with a network of its own, this machine's other addresses are remote.
        if not host.is_loopback and not (listeners.is_local(host) and listeners.shares_our_network(pid)):
            return target
        if not (inodes := listeners.on_tcp(pid, host, port)) or self.own.hold(inodes, pid):
            return None
        if not host.is_loopback and inodes == listeners.on_tcp(pid, listeners.number(bytes(len(host.packed))), port):
            return _Target(Address(target.address.name, (f"localhost:{port}",)), host)
        return target

    def _abstract(self, pid: int, name: bytes) -> _Target | None:
        inodes = listeners.on_abstract(pid, name)
        return None if not inodes or self.own.hold(inodes, pid) else _Target(Address(f"unix:{_shown(name)}"))

    def _file(self, pid: int, raw: bytes) -> _Target | None:
        path = os.path.join(os.readlink(f"/proc/{pid}/cwd"), os.fsdecode(raw.partition(b"\0")[0]))
        if path.startswith(("/proc/self/fd/", "/dev/fd/")):  # how programs get round the limit on its length
            descriptor, slash, rest = path.partition("/fd/")[2].partition("/")
            path = os.readlink(f"/proc/{pid}/fd/{descriptor}") + slash + rest
        try:
            opened = listeners.open_as(pid, path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with files.closing(opened) as file:
            real = os.readlink(os.fsencode(f"/proc/self/fd/{file}"))
            name, given = _shown(real), _shown(os.fsencode(os.path.normpath(path)))
            if any(fnmatchcase(each, pattern) for each in (name, given) for pattern in _SYSTEM_SOCKETS):
                return None
            if not listeners.takes_connections(file):
                return None
            if self.own.hold(listeners.on_file(pid, file, os.path.basename(real)), pid):
                return None
        return _Target(Address(f"unix:{name}", () if given == name else (f"unix:{given}",)))

    def _claim(self, held: Connect, target: _Target, claim: _Claim) -> None:
        error = errno.EACCES
        try:
            with claim.asking:
                if not claim.stands(self.policy()):
                    refusal = self._refusal(target)
                    if refusal:
                        where = target.address.name or "an address that could not be read"
                        self.on_refusal(f"A connection to {where} was refused: {refusal}")
                    # What is held now may be free later, and a job can wait that long.
                    claim.refusal, claim.policy = refusal, self.policy()
                    claim.good_until = time.monotonic() + (_REFUSAL_SECONDS if refusal else float("inf"))
                error = errno.EACCES if claim.refusal else 0
        except Exception:
            logger.exception("a connection could not be claimed, and was refused")
        self.filter.answer(held, error)
        self._claiming.discard(threading.current_thread())

    def _refusal(self, target: _Target) -> str | None:
        if target.is_ours:
            return OURS
        policy = self.policy()
        address = self._with_policys_names(target, policy)
        if self.sandbox and self.sandbox.network and not hosts.is_denied(policy, address):
            contract = hosts.contract(policy, address)
            if not contract.tunnel and not contract.scratch:
                return (
                    "in the sandbox, the gateway is the only way out. Use a client that obeys HTTPS_PROXY, or ask the "
                    f'user to set tunnel = true or scratch = true under [hosts."{address.name or "*"}"].'
                )
        return self.accounts(Reaching(address, "connection")).refusal

    def _with_policys_names(self, target: _Target, policy: Policy) -> Address:
        name, also = target.address.name, set(target.address.also)
        port = hosts.host_and_port(name)[1]
        for host, its_port in map(hosts.host_and_port, {*policy.hosts, *policy.deny_hosts}):
            if host.startswith("unix:"):
                also |= {host} if f"unix:{os.path.realpath(host[5:])}" == name else set()
            elif target.host and its_port in ("", "*", port) and not {"*", "?"} & set(host):
                also |= {f"{host.lower()}:{port}"} if target.host in self.names.numbers(host) else set()
        return Address(name, tuple(sorted(also - {name})))
