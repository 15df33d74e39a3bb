"""The gateway on sockets that are only lists of bytes. Nothing is looked up or connected to."""

import functools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from deadreckon.gateway import session, upstream
from deadreckon.gateway.reporter import Reporter
from deadreckon.gateway.routes import Routes
from deadreckon.schemas.gateway import Passage
from deadreckon.schemas.values import Policy

NUMBER = "192.0.2.1"


@functools.cache
def _descriptors():
    """One that is never ready, and one that always is, which calls off any wait."""
    (idle, _), (ready, writer) = os.pipe(), os.pipe()
    os.write(writer, b".")
    return idle, ready


class Peer:
    """Says its pieces, and then closes."""

    def __init__(self, pieces=()):
        self.unsaid, self.heard = list(pieces), b""

    def recv(self, _):
        return self.unsaid.pop(0) if self.unsaid else b""

    def send(self, data):
        self.heard += data
        return len(data)

    def fileno(self):
        return _descriptors()[0]

    def getpeername(self):
        return NUMBER, 80

    def _ignore(self, *_):
        pass

    setblocking = setsockopt = shutdown = close = _ignore


class Server(Peer):
    """Answers whatever it is sent."""

    has_ended = False

    def recv(self, count):
        if not (self.unsaid or self.has_ended):
            raise BlockingIOError
        return super().recv(count)

    def send(self, data):
        self.unsaid = [b"HTTP/1.1 204 No Content\r\n\r\n"]
        return super().send(data)

    def shutdown(self, _):
        self.has_ended = True


class KnownRoutes(Routes):
    def _look_up(self, target):
        return (NUMBER,)


def serve(pieces):
    """One connection. Returns what the client heard, what each server heard, and what the ledger was told."""
    client, servers, reports, stop = Peer(pieces), [], [], _descriptors()[1]

    def connect(*_):
        servers.append(Server())
        return servers[-1]

    def tell(report):
        reports.append(report)
        return Passage()

    shared = session.Shared(
        SimpleNamespace(is_wrapped=False, forbidden=()),
        Policy,
        Reporter(tell),
        KnownRoutes({}),
        SimpleNamespace(has_expired=lambda: True),  # so TLS passes through
        Path(os.devnull),
        None,
        lambda *_: False,
        stop,
        stop,
    )
    with mock.patch.object(upstream, "_connect", connect):
        session.Session(client, shared).run()
    return client.heard, [server.heard for server in servers if server.heard], reports
