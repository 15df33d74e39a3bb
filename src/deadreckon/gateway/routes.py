"""Where a host is, and whether the way to it leads through the user's own proxy."""

import base64
import ipaddress
import re
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from deadreckon.projections.decide.hosts import host_and_port
from deadreckon.schemas.gateway import Address

_NUMBERS_SECONDS = 5.0
_NO_WAY = (
    "the policy has rules for hosts, and deadreckon can keep them only through an http:// proxy. "
    "Ask the user to name one in http_proxy and https_proxy"
)


class Target(NamedTuple):
    host: str
    """In lower case, and without brackets."""
    port: int

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def name(self) -> str:
        """As the ledger knows it."""
        host = self.host.removesuffix(".")
        if number := _as_number(host):
            host = "localhost" if number.is_loopback or number.is_unspecified else str(number)
        return Target(host, self.port).authority

    @property
    def is_loopback(self) -> bool:
        return f".{self.name}".endswith(f".localhost:{self.port}")


def parse_target(authority: bytes, default_port: int) -> Target | None:
    match = re.fullmatch(rb"(?:.*@)?(?:\[([0-9a-f:.]+)\]|([\w.~-]{1,254}))(?::(\d{0,5}))?", authority.lower())
    if not match or not 0 < (port := int(match[3] or default_port)) < 65536:
        return None
    host = (match[1] or match[2]).decode()
    return Target(host, port) if host.strip(".") else None


def _as_number(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(number, "ipv4_mapped", None) or number


class Proxy(NamedTuple):
    target: Target
    login: bytes
    """A whole header line, or nothing."""


class Route(NamedTuple):
    target: Target
    address: Address
    numbers: tuple[str, ...]
    """Of the proxy, if there is one."""
    proxy: Proxy | None


class Routes:
    def __init__(self, environ: Mapping[str, str]) -> None:
        def setting(name: str) -> str:
            return environ.get(name, environ.get(name.upper(), "")).strip()

        urls = {scheme: setting(f"{scheme}_proxy") or setting("all_proxy") for scheme in ("http", "https")}
        self._proxies = {scheme: _parse_proxy(url) for scheme, url in urls.items() if url}
        self._exceptions = setting("no_proxy").lower().replace(",", " ").split()
        self.are_open = None not in self._proxies.values()
        """Not if the user has a kind of proxy that we cannot pass requests to."""
        self._locks: dict[str, threading.Lock] = {}
        self._looked_up: dict[str, tuple[float, tuple[str, ...]]] = {}

    def _look_up(self, target: Target) -> tuple[str, ...]:
        """An installer opens dozens of connections to one host at once, and they share an answer."""
        with self._locks.setdefault(target.host, threading.Lock()):
            good_until, numbers = self._looked_up.get(target.host, (0.0, ()))
            if time.monotonic() >= good_until:
                numbers = _numbers(target)
                self._looked_up[target.host] = time.monotonic() + _NUMBERS_SECONDS, numbers
            return numbers

    def variables(self, port: int) -> dict[str, str]:
        url = f"http://127.0.0.1:{port}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
        return lower | {name.upper(): value for name, value in lower.items()} | {"NODE_USE_ENV_PROXY": "1"}

    def find(self, target: Target, scheme: str) -> Route:
        is_direct = target.is_loopback or any(_covers(exception, target) for exception in self._exceptions)
        if not is_direct and scheme in self._proxies:
            if not (proxy := self._proxies[scheme]):
                raise OSError(_NO_WAY)
            return Route(target, Address(target.name), self._look_up(proxy.target), proxy)
        numbers = self._look_up(target)
        also = dict.fromkeys(name for number in numbers if (name := Target(number, target.port).name) != target.name)
        return Route(target, Address(target.name, tuple(also)), numbers, None)


def _parse_proxy(url: str) -> Proxy | None:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            login = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
            line = b"Proxy-Authorization: Basic %s\r\n" % login if parts.username else b""
            return Proxy(Target(parts.hostname, parts.port or 80), line)
    return None


def _covers(exception: str, target: Target) -> bool:
    host, port = host_and_port(exception)
    host = host.strip("[]").lstrip("*").strip(".")
    if exception == "*" or port not in ("", str(target.port)):
        return exception == "*"
    if number := _as_number(target.host):
        with suppress(ValueError):
            return number in ipaddress.ip_network(host, strict=False)
    return f".{target.host.removesuffix('.')}".endswith(f".{host}")


def _numbers(target: Target) -> tuple[str, ...]:
    if target.is_loopback and not _as_number(target.host):
        return ("127.0.0.1", "::1")
    found = socket.getaddrinfo(target.host.encode(), target.port, type=socket.SOCK_STREAM)
    return tuple(dict.fromkeys(str(address[0]) for *_, address in found))
