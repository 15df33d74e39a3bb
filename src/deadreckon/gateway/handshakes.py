"""What a client offers in TLS, and which clients will not have our certificate."""

import math
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_HELLO_BYTES = 64 * 1024
_SERVER_NAME, _PROTOCOLS = 0, 16
_LONG_SILENCE = 10.0
_Client = tuple[str, bytes]
"""An address, and a kind of client."""


class Hello(NamedTuple):
    server_name: str | None
    protocols: tuple[bytes, ...]
    ciphers: bytes

    @property
    def kind_of_client(self) -> bytes:
        """Tells wget from curl, though not one run of curl from the next."""
        return self.ciphers + b",".join(self.protocols)


def is_tls(data: bytes) -> bool:
    return data.startswith(b"\x16\x03")


def _split(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A field that starts with its length, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise IndexError
    return data[width:end], data[end:]


def _fields(data: bytes, tag_width: int, width: int) -> Iterator[tuple[int, bytes]]:
    while data:
        tag = int.from_bytes(data[:tag_width])
        field, data = _split(data[tag_width:], width)
        yield tag, field


def _first_message(data: bytes) -> bytes | None:
    joined = b""
    try:
        for _, record in _fields(data, 3, 2):
            joined += record
            if len(joined) >= 4 + int.from_bytes(joined[1:4]):
                return _split(joined[1:], 3)[0]
    except IndexError:
        pass
    return None


def has_whole_hello(data: bytes) -> bool:
    return len(data) > _HELLO_BYTES or _first_message(data) is not None


def parse_hello(data: bytes) -> Hello | None:
    try:
        _session, rest = _split((_first_message(data) or b"")[34:], 1)
        ciphers, rest = _split(rest, 2)
        _compression, rest = _split(rest, 1)
        extensions = dict(_fields(rest[2:], 2, 2))
        name = dict(_fields(extensions.get(_SERVER_NAME, b"")[2:], 1, 2)).get(0, b"")
        protocols = tuple(each for _, each in _fields(extensions.get(_PROTOCOLS, b"")[2:], 0, 1))
    except IndexError:
        return None
    server_name = name.decode().lower() if re.fullmatch(rb"[\w.:-]+", name) else None
    return Hello(server_name, protocols, re.sub(rb"(?s)^(.)\1", b"", ciphers))  # browsers put a random pair first


class _Memory:
    def __init__(self) -> None:
        self.refused: set[str] = set()
        self.refusing: set[_Client] = set()
        self.trusting: set[_Client] = set()


_memory_of = lru_cache(maxsize=4096)(lambda task: _Memory())


class Distrust:
    """One command's view of where its task's clients have refused our certificate.

    Node and wget refuse by closing without a word, as other clients do that only wanted a spare connection. That counts
    against one kind of client, and only if it sends that host no request before the command ends, or for a long time.
    """

    def __init__(self, task: str) -> None:
        self._memory = _memory_of(task)
        self._accepted: set[_Client] = set()
        self._silent_since: dict[_Client, float] = {}

    def applies(self, name: str, hello: Hello) -> bool:
        client = (name, hello.kind_of_client)
        is_long_silent = time.monotonic() - self._silent_since.get(client, math.inf) > _LONG_SILENCE
        if is_long_silent and client not in self._accepted and client not in self._memory.trusting:
            return True
        return name in self._memory.refused or client in self._memory.refusing

    def accepted(self, name: str, hello: Hello) -> None:
        self._accepted.add((name, hello.kind_of_client))
        self._memory.trusting.add((name, hello.kind_of_client))

    def refused(self, name: str) -> None:
        self._memory.refused.add(name)

    def closed_silently(self, name: str, hello: Hello, *, in_handshake: bool) -> None:
        self._silent_since.setdefault((name, hello.kind_of_client), time.monotonic())
        if in_handshake:
            self._memory.trusting.discard((name, hello.kind_of_client))

    def conclude(self) -> list[str]:
        """The addresses whose silent closes count as refusals. A client that trusted us before is excused once."""
        silent = set(self._silent_since) - self._accepted
        refusing = silent - self._memory.trusting
        self._memory.trusting -= silent
        self._memory.refusing |= refusing
        return sorted({name for name, _ in refusing})
