"""How the keeper of a job reaches the ledger: through the worker that holds the task's lease, if one does."""

import hmac
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from deadreckon.host import system
from deadreckon.projections.decide import hosts
from deadreckon.schemas.gateway import Accounts, Advertised, AnyReport, Passage, Reaching, Sending
from deadreckon.schemas.values import Policy
from deadreckon.storage import files

logger = logging.getLogger(__name__)

_NOTICE, _KEPT = "desk.notice", "kept"
_PATIENCE_SECONDS = 120.0
_GLANCE_SECONDS = 0.25
_HELD = "This job's task is not running, so its writes are held and nothing was sent. Try again once the task runs."


class _Notice(msgspec.Struct, frozen=True):
    """Where the desk is. One that has closed leaves only the policy."""

    policy: Policy
    port: int = 0
    secret: bytes = b""
    pid: int = 0
    stamp: str = ""


class _Question(msgspec.Struct, frozen=True):
    op: str
    report: AnyReport | None
    """None only asks for what was kept to be delivered."""


class _Answer(msgspec.Struct, frozen=True):
    passage: Passage
    policy: Policy


def _notice(spool: Path) -> _Notice | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode((spool / _NOTICE).read_bytes(), type=_Notice)
    return None


def _framed(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return len(data).to_bytes(4) + data


def _exactly(connection: socket.socket, size: int, is_worth_waiting: Callable[[], bool]) -> bytes:
    data = bytearray()
    while len(data) < size:
        try:
            data += (part := connection.recv(min(size - len(data), 65536)))
            if not part:
                raise ConnectionResetError
        except TimeoutError:
            if not is_worth_waiting():
                raise
    return bytes(data)


def _frame(connection: socket.socket, is_worth_waiting: Callable[[], bool]) -> bytes:
    return _exactly(connection, int.from_bytes(_exactly(connection, 4, is_worth_waiting)), is_worth_waiting)


def kept(spool: Path) -> list[Path]:
    """The reports that wait for a desk, oldest first."""
    return sorted((spool / _KEPT).glob("[0-9]*.report"))


class Desk:
    """Open it while the lease is held. Neither opening nor closing waits for the accounts.

    A kept report that is answered with a refusal counts as not recorded, and stays for the next desk.
    """

    def __init__(self, spool: Path, accounts_of: Callable[[str], Accounts], policy: Callable[[], Policy]) -> None:
        self._spool, self._accounts_of, self._policy = spool, accounts_of, policy
        self._delivering, self._offered, self._is_open = threading.Lock(), set[Path](), True
        self.delivered = threading.Event()
        """Set once the reports that were kept before it opened have been delivered."""
        files.make_folder(spool)
        self._listener = socket.create_server(("127.0.0.1", 0))
        port, pid = self._listener.getsockname()[1], os.getpid()
        self._notice = _Notice(policy(), port, secrets.token_bytes(32), pid, system.process_stamp(pid))
        files.write_file(spool / _NOTICE, msgspec.msgpack.encode(self._notice), durable=False)
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        with suppress(OSError):
            if _notice(self._spool) == self._notice:  # else our successor's
                files.write_file(self._spool / _NOTICE, msgspec.msgpack.encode(_Notice(self._policy())), durable=False)
        with suppress(OSError):  # which wakes `accept` on every system
            socket.create_connection(("127.0.0.1", self._notice.port), _GLANCE_SECONDS).close()

    def _serve(self) -> None:
        with self._listener:
            try:
                self._deliver()
            finally:
                self.delivered.set()
            while self._is_open:
                try:
                    threading.Thread(target=self._attend, args=self._listener.accept()[:1], daemon=True).start()
                except OSError:  # such as no descriptor to spare
                    time.sleep(_GLANCE_SECONDS)

    def _deliver(self) -> None:
        with self._delivering:
            for path in kept(self._spool):
                if self._is_open and path not in self._offered:
                    self._offered.add(path)
                    try:
                        question = msgspec.msgpack.decode(path.read_bytes(), type=_Question)
                        if isinstance(question.report, Reaching):
                            question = _Question(question.op, msgspec.structs.replace(question.report, is_past=True))
                        if self._passage(question).refusal is None:
                            path.unlink()
                    except (OSError, LookupError, msgspec.DecodeError) as error:
                        logger.warning("a job's report in %s cannot be delivered: %r", path, error)

    def _passage(self, question: _Question) -> Passage:
        return self._accounts_of(question.op)(question.report) if question.report else Passage()

    def _attend(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, msgspec.DecodeError):
            connection.settimeout(_PATIENCE_SECONDS)
            secret = self._notice.secret
            if hmac.compare_digest(_exactly(connection, len(secret), bool), secret):
                question = msgspec.msgpack.decode(_frame(connection, bool), type=_Question)
                self._deliver()
                if self._is_open:
                    connection.sendall(_framed(_Answer(self._passage(question), self._policy())))


class DeskClient:
    """A job's accounts. With no desk it decides by the last policy that it knows, and keeps what it must report."""

    def __init__(self, spool: Path, op: str, policy: Policy) -> None:
        self._spool, self._op, self._policy = spool, op, policy
        self._seen, self._keeping = _notice(spool), threading.Lock()

    def policy(self) -> Policy:
        if (notice := _notice(self._spool)) not in (None, self._seen):
            assert notice is not None
            self._seen, self._policy = notice, notice.policy
        return self._policy

    def __call__(self, report: AnyReport) -> Passage:
        passage = self._ask(report)
        if isinstance(report, Sending):
            return passage or Passage(_HELD, 503)
        if isinstance(report, Advertised):  # by the time of a later desk it may be untrue
            return passage or Passage()
        if isinstance(report, Reaching):
            return passage or self._refusal(report) or self._keep(report)
        return passage if passage and passage.refusal is None else self._keep(report)

    def _ask(self, report: AnyReport | None) -> Passage | None:
        notice, deadline = _notice(self._spool), time.monotonic() + _PATIENCE_SECONDS
        # A dead worker's port may be anybody's by now.
        if notice is None or not notice.port or system.process_stamp(notice.pid) != notice.stamp:
            return None

        def is_worth_waiting() -> bool:
            return time.monotonic() < deadline and _notice(self._spool) == notice

        with suppress(OSError, msgspec.DecodeError), socket.create_connection(("127.0.0.1", notice.port), 5) as desk:
            desk.sendall(notice.secret + _framed(_Question(self._op, report)))
            desk.settimeout(_GLANCE_SECONDS)
            answer = msgspec.msgpack.decode(_frame(desk, is_worth_waiting), type=_Answer)
            self._seen, self._policy = notice, answer.policy
            return answer.passage
        return None

    def _refusal(self, report: Reaching) -> Passage | None:
        policy = self.policy()
        if hosts.is_denied(policy, report.address):
            return Passage(f"The policy denies {report.address.name}.", 403)
        if report.how == "connection" and hosts.contract(policy, report.address).approval:
            return Passage(f"{report.address.name} needs approval, and this job's task is not running.", 503)
        return None

    def _keep(self, report: AnyReport) -> Passage:
        try:
            with self._keeping:
                files.make_folder(self._spool / _KEPT)
                turn = max((int(path.name.partition("-")[0]) for path in kept(self._spool)), default=0) + 1
                path = self._spool / _KEPT / f"{turn:012}-{secrets.token_hex(4)}.report"
                files.write_file(path, msgspec.msgpack.encode(_Question(self._op, report)))
        except OSError as error:
            return Passage(f"It could not be recorded in {self._spool}: {error.strerror}.", 503)
        # A desk may have opened, and looked, since we asked.
        threading.Thread(target=self._ask, args=(None,)).start()
        return Passage()
