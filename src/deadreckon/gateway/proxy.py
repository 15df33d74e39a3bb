"""The HTTP proxy through which one command's requests pass, so that its writes are in the ledger before they leave."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from deadreckon.gateway.certificates import current_authority
from deadreckon.gateway.handshakes import Distrust
from deadreckon.gateway.reporter import Reporter
from deadreckon.gateway.roots import roots_for
from deadreckon.gateway.routes import Routes
from deadreckon.gateway.session import Session, Shared, after_distrust
from deadreckon.gateway.wire import CalledOff, wait
from deadreckon.projections.decide.hosts import is_guarded
from deadreckon.schemas.gateway import Accounts, Address, Terms
from deadreckon.schemas.values import Policy

PATIENCE = 30.0
_TO_WIND_UP = 0.5
_TO_REPORT = 30.0


class Gateway:
    """Listens on a fresh port of loopback.

    `environ` is what the command would have had. `is_own(ip, port)` says whether the task's own processes listen there.
    The file of roots is written under `folder`, which commands may share.
    """

    def __init__(
        self,
        terms: Terms,
        accounts: Accounts,
        is_own: Callable[[str, int], bool],
        environ: Mapping[str, str],
        folder: Path,
        policy: Callable[[], Policy] | None = None,
    ) -> None:
        authority, routes = current_authority(), Routes(environ)
        roots = roots_for(environ, authority, folder)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.roots: Path = roots.file
        """A sandbox must show it at the same path. For wget, it must show the rest of its folder too."""
        # Round us, the watch sees only the user's proxy, so no rule for a host could be kept.
        to_proxy = routes.variables(self.port) if routes.are_open or is_guarded(terms.policy) else {}
        self.variables: dict[str, str] = to_proxy and to_proxy | roots.variables
        """To put over the command's environment."""
        (command_ended, self._end_command), (patience_ended, self._end_patience) = os.pipe(), os.pipe()
        self._pipes = [command_ended, self._end_command, patience_ended, self._end_patience]
        reporter, distrust = Reporter(accounts), Distrust(terms.task)
        policy = policy or (lambda: terms.policy)
        self._shared = Shared(
            terms, policy, reporter, routes, authority, roots.file, distrust, is_own, command_ended, patience_ended
        )
        self._sessions: set[Session] = set()
        self._changed = threading.Condition()
        self._closing = threading.Lock()
        self._acceptor = threading.Thread(target=self._accept, name="gateway", daemon=True)
        self._acceptor.start()

    def close(self, patience: float = PATIENCE, *, was_cut_off: bool = False) -> list[str]:
        """Drops reads and tunnels, gives writes `patience` seconds to end, and returns remarks for the model.

        A command that `was_cut_off` may have died in a TLS handshake, which would look like refusing our certificate.
        """
        reporter = self._shared.reporter
        with self._closing:
            if not reporter.is_closed:
                self._wind_up(patience)
                for name in [] if was_cut_off else self._shared.distrust.conclude():
                    reporter.remark(after_distrust(self._shared.policy(), Address(name)))
        return reporter.remarks()

    def _wind_up(self, patience: float) -> None:
        def none_writes() -> bool:
            return not any(session.is_writing for session in self._sessions)

        deadline = time.monotonic() + patience
        os.write(self._end_command, b".")
        self._acceptor.join()
        self._listener.close()
        with self._changed:
            # What has already arrived is still read, and may be a write. Only a name's look-up takes longer than this.
            self._changed.wait_for(lambda: not self._sessions, min(_TO_WIND_UP, patience))
            self._changed.wait_for(none_writes, deadline - time.monotonic())
            self._shared.reporter.is_closed = True
            os.write(self._end_patience, b".")
            self._changed.wait_for(none_writes, _TO_REPORT)
            self._release_pipes()

    def _release_pipes(self) -> None:
        while self._shared.reporter.is_closed and not self._sessions and self._pipes:
            os.close(self._pipes.pop())

    def _accept(self) -> None:
        with suppress(CalledOff):
            while wait([(self._listener, select.POLLIN)], self._shared.command_ended):
                try:
                    self._start(self._listener.accept()[0])
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError:  # out of descriptors, until a connection ends
                    wait([], self._shared.command_ended, time.monotonic() + 0.05)

    def _start(self, accepted: socket.socket) -> None:
        session = Session(accepted, self._shared)
        with self._changed:
            try:
                threading.Thread(target=self._run, args=(session,), name="gateway session", daemon=True).start()
                self._sessions.add(session)
            except RuntimeError:  # out of threads
                accepted.close()

    def _run(self, session: Session) -> None:
        try:
            session.run()
        finally:
            with self._changed:
                self._sessions.remove(session)
                self._changed.notify_all()
                self._release_pipes()
