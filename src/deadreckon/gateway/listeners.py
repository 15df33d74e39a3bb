"""Finds the sockets that listen at an address on this machine. Each is known by its inode."""

import errno
import functools
import ipaddress
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

import psutil

from deadreckon.gateway import seccomp
from deadreckon.storage import files

Number = IPv4Address | IPv6Address

_SOCK_DIAG, _BY_FAMILY, _DUMP, _ERROR, _DONE = 4, 20, 0x301, 2, 3
_LISTENING, _UNCONNECTED = 1 << 10, 1 << 7
_NAME, _FILE, _V6_ONLY = 0, 1, 11
_OPENAT2, _IN_ROOT = 437, 0x10


def number(text: str | bytes) -> Number:
    """As the kernel takes it when it is connected to."""
    found = _unmapped(ipaddress.ip_address(text.partition("%")[0] if isinstance(text, str) else text))
    return ipaddress.ip_address("127.0.0.1" if found.version == 4 else "::1") if found.is_unspecified else found


def _unmapped(found: Number) -> Number:
    return (found.ipv4_mapped if isinstance(found, IPv6Address) else None) or found


@functools.lru_cache(maxsize=1)
def _interfaces(_second: int) -> set[Number]:
    addresses = (each for of_one in psutil.net_if_addrs().values() for each in of_one)
    return {number(each.address) for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)}


def is_local(host: Number) -> bool:
    return host.is_loopback or host in _interfaces(int(time.monotonic()))


def shares_our_network(pid: int) -> bool:
    return os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net")


def _dump(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(request), _BY_FAMILY, _DUMP) + request)
        while True:
            data, at = kernel.recv(65536), 0
            while at < len(data):
                size, kind = struct.unpack_from("=IH", data, at)
                if kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", data, at + 16)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield data[at + 16 : at + size]
                at += (size + 3) & ~3


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while data:
        size, kind = struct.unpack_from("=HH", data)
        found[kind], data = data[4:size], data[(size + 3) & ~3 :]
    return found


def _asked_of_kernel(port: int) -> Iterator[tuple[Number, int, bool]]:
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _LISTENING) + struct.pack("!H46x", port)
        for reply in _dump(request):
            is_dual = size == 16 and _attributes(reply[72:]).get(_V6_ONLY) != b"\1"
            yield ipaddress.ip_address(reply[8 : 8 + size]), struct.unpack_from("=I", reply, 68)[0], is_dual


def _read_from_proc(pid: int, port: int) -> Iterator[tuple[Number, int, bool]]:
    """Slower, but it sees into another network namespace."""
    for table in ("tcp", "tcp6") if os.path.exists("/proc/net/tcp6") else ("tcp",):
        for fields in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()):
            if fields[3] == "0A" and fields[1].endswith(f":{port:04X}"):
                words = (struct.pack("=I", word) for (word,) in struct.iter_unpack("!I", bytes.fromhex(fields[1][:-5])))
                yield ipaddress.ip_address(b"".join(words)), int(fields[9]), table == "tcp6"


def on_port(pid: int, port: int) -> list[tuple[Number, int, bool]]:
    with suppress(OSError):
        if shares_our_network(pid):
            return list(_asked_of_kernel(port))
    return list(_read_from_proc(pid, port))


def on_tcp(pid: int, host: Number, port: int) -> list[int]:
    """Those that may take that process's connection to a local address."""
    found = [(_unmapped(bound), inode, is_dual) for bound, inode, is_dual in on_port(pid, port)]
    exact = [inode for bound, inode, _ in found if bound == host]
    return exact or [
        inode for bound, inode, is_dual in found if bound.is_unspecified and (is_dual or bound.version == host.version)
    ]


def _unix_here() -> Iterator[tuple[int, dict[int, bytes]]]:
    for reply in _dump(struct.pack("=BxxxI4xI8x", socket.AF_UNIX, _LISTENING | _UNCONNECTED, 1 << _NAME | 1 << _FILE)):
        yield struct.unpack_from("=I", reply, 4)[0], _attributes(reply[16:])


def _unix_of(pid: int) -> Iterator[tuple[int, bytes]]:
    for fields in (line.split(None, 7) for line in Path(f"/proc/{pid}/net/unix").read_bytes().splitlines()):
        if len(fields) == 8 and fields[3] == b"00010000":
            yield int(fields[6]), fields[7]


def on_abstract(pid: int, name: bytes) -> list[int]:
    if shares_our_network(pid):
        return [inode for inode, about in _unix_here() if about.get(_NAME) == name]
    return [inode for inode, shown in _unix_of(pid) if shown == name.replace(b"\0", b"@")]


def open_as(pid: int, path: str) -> int:
    """What that process has at an absolute path. A link is followed inside its root, which may be a sandbox's."""
    how = struct.pack("=3Q", os.O_PATH | os.O_CLOEXEC, 0, _IN_ROOT)
    with files.closing(os.open(f"/proc/{pid}/root", os.O_PATH)) as root:
        try:
            return seccomp.call("syscall", _OPENAT2, root, os.fsencode(path), how, len(how))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EAGAIN):
                raise
            return os.open(path.lstrip("/"), os.O_PATH, dir_fd=root)


def takes_connections(file: int) -> bool:
    """A live stream socket turns a datagram socket away with another error than a dead one, and sees nothing."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(f"/proc/self/fd/{file}") not in (0, errno.ECONNREFUSED)


def on_file(pid: int, file: int, base_name: bytes) -> list[int]:
    """None may be found though one listens: it can be in a third network namespace, as Docker's is to a container."""
    status, found = os.fstat(file), []
    for inode, about in _unix_here():
        its_file, its_device = struct.unpack("=II", about.get(_FILE, bytes(8)))
        # Some file systems show `stat` another device.
        is_there = os.makedev(its_device >> 20, its_device & 0xFFFFF) == status.st_dev
        is_named = os.path.basename(about.get(_NAME, b"").rstrip(b"\0")) == base_name
        if its_file == status.st_ino & 0xFFFFFFFF and (is_there or is_named):
            found.append(inode)
    if found or shares_our_network(pid):
        return found
    return [inode for inode, path in _unix_of(pid) if os.path.basename(path) == base_name]
