"""One request and its reply, between a command and a server outside."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from deadreckon.gateway import pushes
from deadreckon.gateway.messages import Refusal, Replay, Reply, Request, whole
from deadreckon.gateway.reporter import Reporter
from deadreckon.gateway.upstream import Upstream, reason
from deadreckon.gateway.wire import CalledOff, Wire
from deadreckon.projections.decide.hosts import is_push
from deadreckon.schemas.gateway import (
    KEPT_REPLY_BYTES,
    KEY_HEADER,
    READ_BODY_BYTES,
    Advertised,
    Answered,
    Missed,
    Passage,
    Ref,
    Sending,
)
from deadreckon.schemas.values import Host, shorten

WAIT_FOR_ABANDONED = 30.0
_REPORT_STREAM_AFTER = 1.0
_WAIT_FOR_WHOLE_REPLY = 30.0
# Many short replies come in chunks. Held this long, they reach the command only once they are in the log.
_HOLD_STREAM_FOR = 0.05


@dataclass(eq=False)
class Turn:
    """A request's place among all that this process is handling for an address."""

    name: str
    client: Wire
    began: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)

    def wait_for_abandoned(self) -> None:
        """This may be the retry of one of them, which the ledger can judge only when it knows how that one ended."""
        deadline = time.monotonic() + WAIT_FOR_ABANDONED
        turns = _turns.copy()
        for earlier in turns[: turns.index(self)]:
            if earlier.name == self.name and earlier.client.has_hung_up():
                earlier.ended.wait(deadline - time.monotonic())

    def is_stale(self) -> bool:
        """Its client has gone, and a retry may have stopped waiting for it."""
        return time.monotonic() >= self.began + WAIT_FOR_ABANDONED and self.client.has_hung_up()


_turns: list[Turn] = []


@contextmanager
def taking_turn(name: str, client: Wire) -> Iterator[Turn]:
    _turns.append(turn := Turn(name, client))
    try:
        yield turn
    finally:
        _turns.remove(turn)
        turn.ended.set()


class Exchange:
    def __init__(self, request: Request, client: Wire, upstream: Upstream, reporter: Reporter) -> None:
        self._request, self._client, self._upstream, self._reporter = request, client, upstream, reporter
        self._address = upstream.route.address
        self._is_push = is_push(request.method, request.path)
        self._held = b""
        self._is_missed = False

    def read(self) -> Reply:
        reply = self._reply_to_read()
        self._held = reply.head
        if reply.status == 200 and (path := pushes.push_path_advertised_by(self._request)):
            reply.keeps = pushes.LIST_BYTES
            pieces = [reply.head]
            while not reply.is_complete and len(reply.body) < reply.keeps:
                pieces.append(reply.next_piece(on_behalf_of=self._client))
            self._held = b"".join(pieces)
            if reply.is_complete and (refs := pushes.advertised_refs(reply.start_of_body())) is not None:
                self._reporter.tell(Advertised(self._address, path, refs))
        self._client.send(self._held)
        while not reply.is_complete:
            self._client.send(reply.next_piece(on_behalf_of=self._client))
        return reply

    def _reply_to_read(self) -> Reply:
        while True:
            was_used = False
            try:
                server = self._upstream.quiet()
                was_used = self._upstream.is_used
                return self._reply(server, self._send(server), self._client)
            except CalledOff:
                raise
            except OSError as error:
                self._upstream.close()
                if not was_used:
                    raise self._failure(f"{self._address.name} did not answer a read: {reason(error)}.") from None

    def _send(self, server: Wire) -> bool:
        """False if the server answered before it had all of it."""
        self._upstream.is_used = True
        route = self._upstream.route
        if route.proxy and self._upstream.speaks_to_proxy:
            origin = b"http://" + route.target.authority.removesuffix(":80").encode()
            return self._request.send(server, origin, route.proxy.login)
        return self._request.send(server)

    def _reply(self, server: Wire, is_whole: bool, on_behalf_of: Wire | None) -> Reply:
        reply = Reply.read(server, self._request.line.method, on_behalf_of)
        reply.is_last |= not is_whole
        return reply

    @staticmethod
    def _failure(text: str) -> Refusal:
        return Refusal(502, text, is_failure=True)

    def write(self, contract: Host, turn: Turn, *, with_headers: bool) -> Reply:
        """A reply's headers may hold a login, so the ledger is told them only if it may have to give them again."""
        request, name = self._request, self._address.name
        turn.wait_for_abandoned()
        if turn.is_stale():
            raise Refusal(408, f"A write to {name} was not sent, because its client had given up long before.")
        was_awaited = not self._client.has_hung_up()
        passage = self._reporter.ask(self._sending(contract))
        if passage.after_lookup and was_awaited and self._client.has_hung_up():  # its retry may have passed meanwhile
            problem = "its client gave up while the lookup was asked"
            self._reporter.tell(Answered(passage.op, passage.attempt, problem=problem, sent=False, missed=True))
            raise Refusal(408, f"A write to {name} was not sent, because {problem}.")
        if passage.is_read:
            return self.read()
        if passage.reply is not None:
            self._held = passage.reply
            self._pass_on_held()
            if self._is_missed:
                self._reporter.tell(Missed(passage.op))
            raise Replay
        request.put(passage.headers)
        if b"br" in (encodings := request.words("accept-encoding")):  # we could not read such a reply for the model
            request.put({"Accept-Encoding": b", ".join(each for each in encodings if each != b"br").decode("latin-1")})
        reply = self._reply_to_write(passage)
        error = self._read_start(reply, passage)
        self._is_missed |= self._client.has_hung_up()
        answered = self._answered(passage, reply, error)
        self._reporter.tell(replace(answered, headers=reply.lasting_headers()) if with_headers else answered)
        try:
            self._pass_on_held()
            while not (reply.is_complete or error or self._is_missed):
                self._held = reply.next_piece(on_behalf_of=self._client)
                self._pass_on_held()
        except OSError as late:
            error, self._is_missed = late, True
        if self._is_missed and not answered.missed:
            self._reporter.tell(Missed(passage.op))
        if error or not reply.is_complete:
            raise error or CalledOff
        return reply

    def _sending(self, contract: Host) -> Sending:
        request = self._request
        return Sending(
            self._address,
            "https" if self._upstream.is_secure else "http",
            request.method,
            request.path,
            request.digest.hexdigest(),
            request.size,
            request.header(contract.key_header or KEY_HEADER) or None,
            self._refs(),
            request.query,
            None if self._is_push else request.whole_body(READ_BODY_BYTES),
            request.header("content-type"),
        )

    def _refs(self) -> tuple[Ref, ...]:
        return pushes.pushed_refs(self._request.start_of_body(pushes.LIST_BYTES)) if self._is_push else ()

    def _reply_to_write(self, passage: Passage) -> Reply:
        server, sent_before = None, 0
        try:
            # These two schemes log a connection in, not a request.
            is_bound = self._request.header("authorization").lower().startswith(("ntlm ", "negotiate "))
            if self._reporter.is_closed:
                raise CalledOff
            server = self._upstream.quiet() if is_bound else self._upstream.fresh()
            sent_before = server.bytes_sent
            is_whole = self._send(server)
            with suppress(CalledOff):
                return self._reply(server, is_whole, self._client)
            if self._client.has_hung_up():  # a retry may come at any time, and through another process
                self._reporter.tell(Missed(passage.op))
            return self._reply(server, is_whole, None)
        except OSError as error:
            problem, sent = reason(error), server is not None and server.bytes_sent > sent_before
        missed = self._client.has_hung_up()
        self._reporter.tell(Answered(passage.op, passage.attempt, problem=problem, sent=sent, missed=missed))
        outcome = "got no answer, and may have taken effect" if sent else "was not sent"
        raise self._failure(f"A write to {self._address.name} {outcome}: {problem}.")

    def _read_start(self, reply: Reply, passage: Passage) -> OSError | None:
        """Reads as much as the ledger is told. The piece that would complete the reply stays held."""
        self._held = reply.head
        is_judged = passage.whole_from is not None and reply.status >= passage.whole_from
        reply.keeps = pushes.LIST_BYTES if self._is_push else READ_BODY_BYTES if is_judged else KEPT_REPLY_BYTES
        began = time.monotonic()
        report_at = None if self._is_push else began + (_WAIT_FOR_WHOLE_REPLY if is_judged else _REPORT_STREAM_AFTER)
        hold_until = began + (_HOLD_STREAM_FOR if reply.remaining is None else _REPORT_STREAM_AFTER)
        try:
            while not reply.is_complete:
                now = time.monotonic()
                if report_at and (now >= report_at or len(reply.body) >= reply.keeps):
                    break
                if now >= hold_until:
                    self._pass_on_held()
                self._held += reply.next_piece(report_at if now >= hold_until else hold_until)
        except OSError as error:
            return error
        return None

    def _pass_on_held(self) -> None:
        held, self._held = self._held, b""
        if held and not self._is_missed:
            self._is_missed = True
            with suppress(OSError):
                if not self._client.has_hung_up():
                    self._client.send(held)
                    self._is_missed = False

    def _answered(self, passage: Passage, reply: Reply, error: OSError | None) -> Answered:
        body = reply.start_of_body()
        problem, broke_off = (f"the reply broke off: {reason(error)}", True) if error else (None, False)
        took_some = False
        if self._is_push and reply.status == 200:
            if (refused := pushes.rejections(body)) is None:
                problem, broke_off = problem or "the reply has no report on the push", True
            else:
                problem, broke_off = shorten(f"the server rejected {', '.join(refused)}") if refused else None, False
                took_some = bool(refused) and refused != [pushes.WHOLE_PACK] and len(refused) < len(self._refs())
        start = body[:KEPT_REPLY_BYTES] if self._is_push else body
        is_whole = reply.is_complete and start == whole(
            bytes(reply.body), reply.words(b"content-encoding"), reply.keeps
        )
        told = reply.status, start, problem, True, self._is_missed, broke_off, took_some, is_whole
        return Answered(passage.op, passage.attempt, *told)
