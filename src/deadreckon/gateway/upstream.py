"""The gateway's connection to a server."""

import errno
import os
import select
import socket
import ssl
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from deadreckon.gateway.messages import Reply
from deadreckon.gateway.routes import Route
from deadreckon.gateway.wire import CalledOff, Wire, wait

_HEAD_START = 0.25
# No server closes a connection as idle so soon after it accepted it.
_FRESH_FOR = 1.0
_CERTIFICATE_REQUEST = (22, 13)


class Unreachable(OSError):
    """Its text may be shown."""


class WantsCertificate(ssl.SSLError):
    pass


def reason(error: OSError) -> str:
    """In words that hold nothing of the request."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    if isinstance(error, ssl.SSLError) and getattr(error, "reason", None):
        return f"TLS failed ({error.reason.lower().replace('_', ' ')})"
    if isinstance(error, CalledOff):
        return "the command ended, and the gateway stopped waiting"
    text = error.strerror or " ".join(map(str, error.args))
    return text[:1].lower() + text[1:]


class _Verifier:
    def __init__(self, roots: Path) -> None:
        self._lock = threading.Lock()
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        self._context.load_verify_locations(roots)
        # A server may ask for a certificate and object only later, in HTTP. The ssl module has no public sign of it.
        self._context._msg_callback = self._notice  # type: ignore[attr-defined]
        self._unobserved = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @staticmethod
    def _notice(tls: Any, _direction: str, _version: int, content: int, kind: int, _data: bytes) -> None:
        if (content, kind) == _CERTIFICATE_REQUEST:
            tls.wants_certificate = True

    def shake_hands(self, wire: Wire, name: str, protocols: list[str]) -> None:
        def wrap(incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO) -> ssl.SSLObject:
            with self._lock:
                self._context.set_alpn_protocols(protocols)
                try:
                    return self._context.wrap_bio(incoming, outgoing, server_hostname=name.removesuffix("."))
                except ValueError:
                    raise ssl.SSLError("its name is not valid in TLS") from None

        tls = wire.start_tls(wrap)
        if hasattr(tls, "wants_certificate"):
            raise WantsCertificate("it asks for a client certificate")
        tls.context = self._unobserved  # or each record would cost a call


_verifier = lru_cache(maxsize=8)(_Verifier)
_loading = threading.Lock()


class Upstream:
    """Connects again when it must, in the same way."""

    def __init__(self, route: Route, is_tunnel: bool, stop: int) -> None:
        self.route = route
        self._is_tunnel = is_tunnel
        self._stop = stop
        self._tls: tuple[_Verifier, str, list[str]] | None = None
        self._wire: Wire | None = None
        self._opened = 0.0
        self.is_used = False

    @property
    def speaks_to_proxy(self) -> bool:
        return self.route.proxy is not None and not self._is_tunnel

    @property
    def is_secure(self) -> bool:
        return self._tls is not None

    def stop_on(self, stop: int) -> None:
        self._stop = stop
        if self._wire:
            self._wire.stop = stop

    def current(self) -> Wire:
        return self._wire or self._open()

    def quiet(self) -> Wire:
        """One that looks open, though the server may be closing it just now."""
        return self._wire if self._wire and self._wire.is_quiet() else self._open()

    def fresh(self) -> Wire:
        """One that the server is not about to close, so that a failure on it says something about the request."""
        return self._open() if self.is_used or time.monotonic() > self._opened + _FRESH_FOR else self.quiet()

    def secure(self, roots: Path, name: str, protocols: list[str]) -> str | None:
        """Returns the protocol that the server chose. After an error, the next connection is without TLS."""
        try:
            with _loading:
                verifier = _verifier(roots)
            self._tls = None
            wire = self.current()
            verifier.shake_hands(wire, name, protocols)
        except OSError:
            self.close()
            raise
        self._tls = (verifier, name, protocols)
        return wire.tls.selected_alpn_protocol() if wire.tls else None

    def start_over(self) -> None:
        self.close()
        self._tls = None

    def close(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire = None

    def _open(self) -> Wire:
        self.close()
        target, proxy = self.route.target, self.route.proxy
        try:
            self._wire = wire = Wire(
                _connect(self.route.numbers, (proxy or self.route).target.port, self._stop), self._stop
            )
            if proxy and self._is_tunnel:
                authority = target.authority.encode()
                wire.send(b"CONNECT %s HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (authority, authority, proxy.login))
                if (status := Reply.read(wire, b"CONNECT").status) // 100 != 2:
                    raise Unreachable(f"it answered {status}")
            if self._tls:
                verifier, name, protocols = self._tls
                verifier.shake_hands(wire, name, protocols)
        except OSError as error:
            self.close()
            if proxy and not isinstance(error, CalledOff | ssl.SSLError):
                raise Unreachable(f"the proxy {proxy.target.authority} failed: {reason(error)}") from None
            raise
        self._opened, self.is_used = time.monotonic(), False
        return wire


def _connect(numbers: tuple[str, ...], port: int, stop: int) -> socket.socket:
    """Each number gets a short head start, so that a dead one, often in IPv6, does not stall the rest."""
    untried = list(numbers)
    trying: dict[int, socket.socket] = {}
    errors: list[OSError] = []
    try:
        while untried or trying:
            if untried:
                try:
                    started = _start_connecting(untried.pop(0), port)
                except OSError as error:
                    errors.append(error)
                    continue
                trying[started.fileno()] = started
            deadline = time.monotonic() + _HEAD_START if untried else None
            for fd in wait([(each, select.POLLOUT) for each in trying.values()], stop, deadline):
                if not (code := trying[fd].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return trying.pop(fd)
                errors.append(OSError(code, os.strerror(code)))
                trying.pop(fd).close()
        raise next((error for error in errors if isinstance(error, ConnectionRefusedError)), errors[0])
    finally:
        for each in trying.values():
            with suppress(OSError):
                each.close()


def _start_connecting(number: str, port: int) -> socket.socket:
    started = socket.socket(socket.AF_INET6 if ":" in number else socket.AF_INET)
    started.setblocking(False)
    if (code := started.connect_ex((number, port))) not in (0, errno.EINPROGRESS):
        started.close()
        raise OSError(code, os.strerror(code))
    return started
