"""One connection from a command: finds out where it leads and what it speaks."""

import re
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from deadreckon.gateway import handshakes
from deadreckon.gateway.certificates import Authority
from deadreckon.gateway.exchanges import Exchange, Turn, taking_turn
from deadreckon.gateway.messages import (
    END_OF_HEAD,
    HEAD_BYTES,
    REQUEST_LINE,
    BadReply,
    Refusal,
    Replay,
    Request,
    RequestLine,
    malformed,
)
from deadreckon.gateway.reads import SAFE_METHODS, asks_a_model, is_agents_own, is_read
from deadreckon.gateway.reporter import Reporter
from deadreckon.gateway.routes import Route, Routes, Target, parse_target
from deadreckon.gateway.upstream import Upstream, reason
from deadreckon.gateway.wire import CalledOff, Wire, first_to_speak, splice
from deadreckon.projections.decide import hosts
from deadreckon.schemas.gateway import Address, Prompting, Reaching, Terms
from deadreckon.schemas.values import Host, Policy

_URL = re.compile(rb"(?is)(https?|wss?)://([^/?#]*)(.*)")
_REQUEST_TO_PROXY = re.compile(rb"\S+ https?://[^\r\n]+ HTTP/1\.[01]\r?\n|CONNECT \S+ HTTP/1\.[01]\r?\n")
_START_OF_REQUEST_LINE = re.compile(rb"[A-Za-z-]*|[A-Za-z-]+ ((/|\*|http)[^\n]*)?")
_MOMENT = 1.0


@dataclass(frozen=True)
class Shared:
    """By the connections of one command."""

    terms: Terms
    policy: Callable[[], Policy]
    """A job may outlive the one in its terms."""
    reporter: Reporter
    routes: Routes
    authority: Authority
    roots: Path
    distrust: handshakes.Distrust
    is_own: Callable[[str, int], bool]
    command_ended: int
    """A descriptor that becomes readable, as does the next."""
    patience_ended: int


def after_distrust(policy: Policy, address: Address) -> str:
    refused = f"A client did not accept the certificate that deadreckon's gateway showed it for {address.name}"
    if hosts.contract(policy, address).approval:
        return f"{refused}. {_needs_approval(address)} Use a client that takes its roots from SSL_CERT_FILE."
    return f"{refused}, and sent nothing. Try again: it will now be connected directly."


def _needs_approval(address: Address) -> str:
    return f"Some requests to {address.name} need approval, so a connection that the gateway cannot read is refused."


class Session:
    def __init__(self, accepted: socket.socket, shared: Shared) -> None:
        self._shared, self._reporter = shared, shared.reporter
        self._client = Wire(accepted, shared.command_ended)
        self._upstream: Upstream | None = None
        self._is_own = False
        self.is_writing = False

    def run(self) -> None:
        try:
            self._serve_requests(None)
            self._client.end()
        except Refusal as refusal:
            self._reporter.remark(refusal.text)
            self.is_writing = False
            self._refuse(refusal)
        except (BadReply, Replay):
            self._client.end()  # it can tell from the framing if the reply broke off
        except OSError:
            self._client.reset()
        finally:
            self.is_writing = False
            self._client.close()
            if self._upstream:
                self._upstream.close()

    def _refuse(self, refusal: Refusal) -> None:
        with suppress(OSError):
            self._client.send(refusal.as_reply())
            self._client.end()
            while self._client.receive(time.monotonic() + _MOMENT):  # to close on unread bytes would lose the reply
                pass

    def _serve_requests(self, tunnel: Upstream | None) -> None:
        while line := self._next_line():
            if line.method == b"CONNECT" and not tunnel:
                self._serve_connect(line)
                return
            self.is_writing = line.method.decode() not in SAFE_METHODS
            if not (self._serve_in_tunnel(line, tunnel) if tunnel else self._serve_as_proxy(line)):
                return
            self.is_writing = False

    def _next_line(self) -> RequestLine | None:
        data = self._client.look_ahead(
            lambda data: b"\n" in data.lstrip() or len(data) > HEAD_BYTES or data[:1] == b"\x16"
        )
        if not data.strip():
            return None
        if not (match := REQUEST_LINE.match(data, len(data) - len(data.lstrip()))):
            raise malformed("it does not begin with a request line of HTTP/1.1")
        self._client.skip(match.end())
        method, target, version = match.groups()
        if target.startswith(b"#"):
            raise malformed("it names a fragment and no path")
        return RequestLine(method, target.partition(b"#")[0], version)  # urllib sends its proxy the fragment

    def _serve_in_tunnel(self, line: RequestLine, upstream: Upstream) -> bool:
        with taking_turn(upstream.route.address.name, self._client) as turn:
            return self._exchange(line, upstream, turn)

    def _serve_as_proxy(self, line: RequestLine) -> bool:
        url = _URL.fullmatch(line.target)
        scheme = "https" if url and url[1].lower() in (b"https", b"wss") else "http"
        if not url or not (target := parse_target(url[2], 443 if scheme == "https" else 80)):
            raise malformed("it does not name a valid http:// or https:// URL, as a request to a proxy must")
        line = line._replace(target=b"/" + url[3].removeprefix(b"/"))
        with taking_turn(target.name, self._client) as turn:
            upstream = self._upstream
            is_same = upstream and (upstream.route.target, upstream.is_secure) == (target, scheme == "https")
            if not upstream or not is_same or (self._is_own and not upstream.current().is_quiet()):
                upstream = self._open(target, scheme, is_tunnel=scheme == "https")
                if scheme == "https":  # a client that leaves TLS to its proxy
                    self._secure_for_client(upstream)
            if self._is_own:
                return self._relay(line, upstream)
            if hosts.contract(self._shared.policy(), upstream.route.address).tunnel and not upstream.speaks_to_proxy:
                self._reporter.reach(upstream.route.address, "connection")
                return self._relay(line, upstream)
            return self._exchange(line, upstream, turn)

    def _secure_for_client(self, upstream: Upstream) -> None:
        try:
            upstream.secure(self._shared.roots, upstream.route.target.host, ["http/1.1"])
        except OSError as error:
            raise self._unreachable(upstream.route.target, error) from None

    def _relay(self, line: RequestLine, upstream: Upstream) -> bool:
        """As if there were no proxy. But the client may send its next request on this connection to another host."""
        self.is_writing = False
        rest = self._client.take() if self._client.peek() else b""
        head, blank, body = (rest or b"").partition(b"\r\n\r\n")
        head = re.sub(rb"(?i)\r\nproxy-connection:[^\r\n]*", b"", b"%s %s %s\r\n" % line + head)
        server = upstream.current()
        server.queue(head + blank + body)
        return splice(self._client, server, _REQUEST_TO_PROXY.match)

    def _exchange(self, line: RequestLine, upstream: Upstream, turn: Turn) -> bool:
        """Says whether the connection can carry another request."""
        address = upstream.route.address
        contract = hosts.contract(self._shared.policy(), address)
        with closing(Request(line)) as request:
            request.receive(self._client)
            self._check_not_denied(upstream.route)  # the connection may be older than the policy
            exchange = Exchange(request, self._client, upstream, self._reporter)
            is_connection = contract.tunnel or bool(request.header("upgrade"))
            is_wrapped = self._shared.terms.is_wrapped
            is_own = is_wrapped and self._is_of_an_agent(request, address, contract)
            self.is_writing = not (contract.tunnel or is_own or is_read(request, address, contract))
            if is_connection or not self.is_writing:
                self._reporter.reach(address, "connection" if is_connection else "read")
            upstream.stop_on(self._shared.patience_ended if self.is_writing else self._shared.command_ended)
            reply = exchange.write(contract, turn, with_headers=is_wrapped) if self.is_writing else exchange.read()
        self.is_writing = False
        if reply.status == 101:
            self._reporter.reach(address, "connection")
            return splice(self._client, upstream.current())
        return not (request.is_last or reply.is_last)

    def _is_of_an_agent(self, request: Request, address: Address, contract: Host) -> bool:
        """Whether a wrapped command only asks its model, or logs in."""
        terms = self._shared.terms
        if terms.agents_routes is not None and request.path.endswith("/responses") and request.header("upgrade"):
            raise Refusal(426, "")  # the agent then uses HTTP, in which we see each request
        if hosts.may_be_on_route(contract.approval, request.method, request.path):
            return False
        if is_prompt := asks_a_model(request):
            self._reporter.ask(Prompting())
        return is_prompt or is_agents_own(request, address, terms.agents_routes or {})

    def _open(self, target: Target, scheme: str, *, is_tunnel: bool) -> Upstream:
        """Connects, but sends the server nothing."""
        if self._upstream:
            self._upstream.close()
        self._check_not_forbidden(Address(target.name))
        try:
            route = self._shared.routes.find(target, scheme)
        except OSError as error:
            self._check_not_denied(Route(target, Address(target.name), (), None))
            raise self._unreachable(target, error) from None
        self._check_not_forbidden(route.address)
        self._check_not_denied(route)
        stop = self._shared.patience_ended if self.is_writing else self._shared.command_ended
        self._upstream = upstream = Upstream(route, is_tunnel, stop)
        try:
            number = upstream.current().socket.getpeername()[0]
        except OSError as error:
            raise self._unreachable(target, error) from None
        self._reporter.withdraw(target.name)
        # Asked only now, or a server that began to listen in between would pass for a stranger.
        self._is_own = not route.proxy and self._shared.is_own(number, target.port)
        return upstream

    def _check_not_forbidden(self, address: Address) -> None:
        if any(hosts.names(pattern, address) for pattern in self._shared.terms.forbidden):
            text = f"{address.name} belongs to deadreckon itself. A command may not reach it, to approve or resolve."
            raise Refusal(403, text)

    def _check_not_denied(self, route: Route) -> None:
        numbers = () if route.proxy else route.numbers
        if hosts.is_denied(self._shared.policy(), route.address) and not any(
            self._shared.is_own(number, route.target.port) for number in numbers
        ):
            self._reporter.ask(Reaching(route.address, "read"))  # the ledger refuses in its own words

    def _unreachable(self, target: Target, error: OSError) -> Exception:
        if isinstance(error, CalledOff) and not self.is_writing:
            return error
        if isinstance(error, ConnectionRefusedError) and target.is_loopback:
            # Any status would end a loop that waits for a server to come up.
            self._reporter.remark(f"Nothing was listening at {target.name}, so nothing was sent there.", target.name)
            return error
        return Refusal(502, f"Nothing was sent to {target.name}: {reason(error)}.", is_failure=True)

    def _serve_connect(self, line: RequestLine) -> None:
        def end_of(headers: bytes) -> re.Match[bytes] | None:
            return END_OF_HEAD.search(b"\n" + headers)

        end = end_of(self._client.look_ahead(lambda data: end_of(data) or len(data) > HEAD_BYTES))
        if not end or not (target := parse_target(line.target, 443)):
            raise malformed("its CONNECT does not name a valid host and port")
        self._client.skip(end.end() - 1)
        upstream = self._open(target, "http" if target.port == 80 else "https", is_tunnel=True)
        address = upstream.route.address
        is_opaque = self._is_own or hosts.contract(self._shared.policy(), address).tunnel
        if is_opaque and not self._is_own:
            self._reporter.reach(address, "connection")
        self._client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        if is_opaque:
            splice(self._client, upstream.current())
        else:
            self._serve_tunnel(upstream)

    def _serve_tunnel(self, upstream: Upstream) -> None:
        speaker = first_to_speak(self._client, upstream.current())
        if not (said := speaker.peek()) or (speaker is not self._client and said.startswith(b"HTTP/1")):
            return  # a spare connection, which a server may close with a 408
        start = speaker.look_ahead(_shows_protocol, time.monotonic() + _MOMENT) if speaker is self._client else b""
        if handshakes.is_tls(start) and not upstream.is_secure:
            self._serve_tls(upstream)
        elif REQUEST_LINE.match(start) or (b" /" in start and _START_OF_REQUEST_LINE.fullmatch(start)):
            self._serve_requests(upstream)
        else:
            self._pass_through(upstream)

    def _pass_through(self, upstream: Upstream, obstacle: str | None = None) -> None:
        address = upstream.route.address
        try:
            if obstacle and hosts.contract(self._shared.policy(), address).approval:
                raise Refusal(403, f"{_needs_approval(address)} It cannot read this one: {obstacle}.")
            self._reporter.reach(address, "connection")
        except Refusal as refusal:  # this client would not understand a reply in HTTP
            self._reporter.remark(refusal.text)
            raise CalledOff from None
        splice(self._client, upstream.current())

    def _serve_tls(self, upstream: Upstream) -> None:
        hello = handshakes.parse_hello(self._client.look_ahead(handshakes.has_whole_hello))
        if hello is None:
            if not self._client.has_hung_up():
                self._pass_through(upstream, "the client's TLS is of an unknown kind")
            return
        server_name = hello.server_name or upstream.route.target.host
        if obstacle := self._obstacle(upstream, hello, server_name):
            self._pass_through(upstream, obstacle)
        elif self._shake_hands(upstream, hello, server_name):
            self._serve_tunnel(upstream)

    def _obstacle(self, upstream: Upstream, hello: handshakes.Hello, server_name: str) -> str | None:
        """Why the client must speak TLS with the server itself. If there is no reason, we now do."""
        shared, address = self._shared, upstream.route.address
        if hello.protocols and not {b"http/1.1", b"http/1.0"} & set(hello.protocols):
            return "the client does not speak HTTP/1.1"
        if shared.authority.has_expired():
            return "the command has outlived the gateway's certificate"
        if shared.distrust.applies(address.name, hello) and not hosts.contract(shared.policy(), address).approval:
            return "a client refused the gateway's certificate"
        try:
            chosen = upstream.secure(shared.roots, server_name, ["http/1.1"])
            if chosen is None and b"h2" in hello.protocols:
                upstream.start_over()
                if upstream.secure(shared.roots, server_name, ["http/1.1", "h2"]) == "h2":
                    upstream.start_over()
                    return "the server speaks only HTTP/2"
        except CalledOff:
            raise
        except OSError as error:
            if isinstance(error, ssl.SSLCertVerificationError):
                self._reporter.remark(f"The client was left to judge {address.name} for itself: {reason(error)}.")
            return reason(error)
        return None

    def _shake_hands(self, upstream: Upstream, hello: handshakes.Hello, server_name: str) -> bool:
        distrust, client, address = self._shared.distrust, self._client, upstream.route.address
        context = self._shared.authority.context_for(server_name.removesuffix("."))
        if client.has_hung_up():
            return False
        try:
            client.start_tls(lambda incoming, outgoing: context.wrap_bio(incoming, outgoing, server_side=True))
            began = time.monotonic()
            if first_to_speak(client, upstream.current()).peek():
                distrust.accepted(address.name, hello)
                return True
            if client.peek() == b"" and time.monotonic() < began + _MOMENT:
                distrust.closed_silently(address.name, hello, in_handshake=False)
        except ssl.SSLEOFError:
            distrust.closed_silently(address.name, hello, in_handshake=True)
        except ssl.SSLError:
            distrust.refused(address.name)
            self._reporter.remark(after_distrust(self._shared.policy(), address))
        return False


def _shows_protocol(data: bytes) -> bool:
    return len(data) > HEAD_BYTES or (data != b"\x16" and not _START_OF_REQUEST_LINE.fullmatch(data))
