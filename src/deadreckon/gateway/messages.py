"""HTTP/1 on a wire. A request is parsed strictly and kept whole; a reply passes as it is, and we only find its end."""

import hashlib
import re
import select
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from http.client import responses
from typing import NamedTuple

import h11
import zstandard

from deadreckon.gateway.wire import PIECE_BYTES, CalledOff, Wire, wait

HEAD_BYTES = 256 * 1024
_BODY_BYTES_IN_MEMORY = 1024 * 1024
_MOST_MEMBERS = 256
REQUEST_LINE = re.compile(rb"([\w!#$%&'*+.^`|~-]+) ([^\r\n]+) (HTTP/1\.[01])\r?\n")
_OF_THIS_TRANSFER = re.compile(rb"(?i)(connection|keep-alive|content-length|(content|transfer)-encoding|trailer)\s*:")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_ORIGIN = re.compile(rb"(?i)^[a-z][a-z0-9+.-]*://[^/?]*/?")
END_OF_HEAD = re.compile(rb"\n\r?\n")


class Refusal(Exception):
    """The gateway's own answer to a request."""

    def __init__(self, status: int, text: str, *, is_failure: bool = False) -> None:
        self.status, self.text, self.is_failure = status, text, is_failure

    def as_reply(self) -> bytes:
        """A failure's body breaks off. Without us it would have failed the client, and curl exits 0 on a whole 502."""
        body = f"deadreckon: {self.text}\n".encode(errors="replace")
        head = f"HTTP/1.1 {self.status} {responses.get(self.status, 'Refused')}\r\nConnection: close\r\n"
        head += f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body) + self.is_failure}\r\n\r\n"
        return head.encode() + body


class Replay(Exception):
    """The request has had its reply from the ledger, which closes the connection."""


def malformed(what: str) -> Refusal:
    return Refusal(400, f"A request was not sent, because {what}.")


class BadReply(OSError):
    pass


class RequestLine(NamedTuple):
    method: bytes
    target: bytes
    version: bytes


def _words(values: Iterable[bytes]) -> list[bytes]:
    return [word for value in values for part in value.lower().split(b",") if (word := part.strip())]


class Request:
    def __init__(self, line: RequestLine) -> None:
        self.line = line
        self.method = line.method.decode()
        path, _, self.query = _ORIGIN.sub(b"/", line.target).partition(b"?")  # a tunnel may carry a whole URL
        self.path = path.decode(errors="backslashreplace")
        self.headers: list[tuple[bytes, bytes]] = []
        self._trailers: list[tuple[bytes, bytes]] = []
        self._body = tempfile.SpooledTemporaryFile(_BODY_BYTES_IN_MEMORY)  # noqa: SIM115
        self.size = 0
        self.digest = hashlib.sha256(self.query + b"\n")

    def close(self) -> None:
        with suppress(OSError):
            self._body.close()

    def receive(self, client: Wire) -> None:
        """All that follows the request line."""
        if re.search(rb"[\0- \x7f]", self.line.target):  # servers differ on where such a path ends
            raise malformed("its URL has a space or a control character. Escape it, as in %20")
        parser = h11.Connection(h11.SERVER, HEAD_BYTES)
        parser.receive_data(b"%s / %s\r\n" % (self.line.method, self.line.version))  # h11 refuses targets in UTF-8
        try:
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Request):
                    self.headers = event.headers.raw_items()
                elif isinstance(event, h11.Data):
                    self._keep(event.data)
                else:
                    if parser.they_are_waiting_for_100_continue:
                        client.send(parser.send(h11.InformationalResponse(status_code=100, headers=[])))
                    if not (data := client.receive()):
                        raise CalledOff
                    parser.receive_data(data)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise malformed(f"its headers are longer than {HEAD_BYTES // 1024} KiB") from None
            raise malformed("its headers or the framing of its body are not valid HTTP/1.1") from None
        self._trailers = event.headers.raw_items()
        client.unread(parser.trailing_data[0])
        self.drop("proxy-connection", "proxy-authorization")
        if self.words("upgrade") == [b"h2c"]:  # an offer that the client does not depend on
            self.drop("upgrade", "http2-settings", "connection")
        if self.header("transfer-encoding"):
            self.drop("content-length")

    def _keep(self, data: bytes) -> None:
        try:
            self._body.write(data)
            self._body.flush()
        except OSError as error:
            text = f"A request was not sent, because its body could not be kept in {tempfile.gettempdir()}"
            raise Refusal(507, f"{text}: {error.strerror}.", is_failure=True) from None
        self.digest.update(data)
        self.size += len(data)

    def _values(self, name: str) -> list[bytes]:
        wanted = name.lower().encode()
        return [value for its_name, value in self.headers if its_name.lower() == wanted]

    def header(self, name: str) -> str:
        return b", ".join(self._values(name)).decode("latin-1")

    def words(self, name: str) -> list[bytes]:
        return _words(self._values(name))

    def drop(self, *names: str) -> None:
        dropped = {name.lower().encode() for name in names}
        self.headers = [(name, value) for name, value in self.headers if name.lower() not in dropped]

    def put(self, headers: Mapping[str, str]) -> None:
        self.drop(*headers)
        self.headers += [(name.encode(), value.encode()) for name, value in headers.items()]

    @property
    def is_last(self) -> bool:
        return _is_last(self.line.version, self.words("connection"))

    def start_of_body(self, limit: int) -> bytes:
        self._body.seek(0)
        return decoded(self._body.read(limit), self.words("content-encoding"), limit)

    def whole_body(self, limit: int) -> bytes | None:
        self._body.seek(0)
        return whole(self._body.read(limit), self.words("content-encoding"), limit) if self.size < limit else None

    def send(self, server: Wire, origin: bytes = b"", login: bytes = b"") -> bool:
        """Says whether all of it went. A server may answer before it has read it, and then close or stop reading."""
        for piece in self._pieces(origin, login):
            server.queue(piece)
            try:
                while not server.flush():
                    if _has_answered(server):
                        return False
                    wait([(server.socket, select.POLLIN | select.POLLOUT)], server.stop)
            except ConnectionError:
                return False
        return True

    def _pieces(self, origin: bytes, login: bytes) -> Iterator[bytes]:
        method, target, version = self.line
        head = b"%s %s%s %s\r\n%s%s\r\n" % (method, origin, target, version, _lines(self.headers), login)
        is_chunked = bool(self.header("transfer-encoding"))
        self._body.seek(0)
        while data := self._body.read(PIECE_BYTES):
            yield head + (b"%x\r\n%s\r\n" % (len(data), data) if is_chunked else data)
            head = b""
        yield head + (b"0\r\n%s\r\n" % _lines(self._trailers) if is_chunked else b"")


def _has_answered(server: Wire) -> bool:
    """With a refusal. A server that has begun a success, such as an echo, still wants the rest."""
    data = server.set_aside()
    return data is None or re.match(rb"(?s)(HTTP/1\.\d 1.*?\n\r?\n)*HTTP/1\.\d [3-5]", data) is not None


def _lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers)


def _is_last(version: bytes, connection: list[bytes]) -> bool:
    return b"close" in connection or (version == b"HTTP/1.0" and b"keep-alive" not in connection)


def decoded(data: bytes, encodings: list[bytes], limit: int) -> bytes:
    """The start of a body, of which `data` may be only the start. Empty if it cannot be read."""
    match encodings:
        case [] | [b"identity"]:
            return data[:limit]
        case [b"gzip" | b"x-gzip" | b"deflate"]:
            return _inflated(data, limit)[0]
        case [b"zstd"]:
            with suppress(zstandard.ZstdError):
                return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(limit)
    return b""


def whole(data: bytes, encodings: list[bytes], limit: int) -> bytes | None:
    """None if any of the body cannot be read, or it reaches the limit."""
    body = decoded(data, encodings, limit)
    if max(len(data), len(body)) >= limit or not body:
        return None if data else b""
    if encodings == [b"zstd"]:
        return body if _ends_with_a_frame(data) else None
    return body if encodings in ([], [b"identity"]) or _inflated(data, limit)[1] else None


def _inflated(data: bytes, limit: int) -> tuple[bytes, bool]:
    """And whether that is all of it. A gzip stream may have several members, which servers join."""
    body = bytearray()
    with suppress(zlib.error):
        for _ in range(_MOST_MEMBERS if data.startswith(b"\x1f\x8b") else 1):
            member = zlib.decompressobj(zlib.MAX_WBITS | 32)
            body += member.decompress(data, limit - len(body))
            if not member.eof or len(body) >= limit:
                break
            if not (data := member.unused_data):
                return bytes(body), True
    return bytes(body), False


def _ends_with_a_frame(data: bytes) -> bool:
    """Only for data that is known to be small when unpacked, since this has no limit."""
    decompressor = zstandard.ZstdDecompressor()
    with suppress(zstandard.ZstdError):
        for _ in range(_MOST_MEMBERS):
            (frame := decompressor.decompressobj()).decompress(data)
            if not frame.eof or not (data := frame.unused_data):
                return frame.eof
    return False


class Reply:
    def __init__(self, server: Wire, head: bytes, method: bytes) -> None:
        self._server, self.head = server, head
        self._unfolded = _FOLD.sub(b" ", head)
        self.status = int(head.split(None, 2)[1])
        self.is_chunked = self.words(b"transfer-encoding")[-1:] == [b"chunked"]
        self.remaining: int | None = None
        """Of the body, if its length was given."""
        if method in (b"HEAD", b"CONNECT") or self.status in (204, 304) or self.status < 200:
            self.remaining, self.is_chunked = 0, False
        elif not self.words(b"transfer-encoding") and (lengths := set(self.words(b"content-length"))):
            if len(lengths) > 1 or not re.fullmatch(rb"\d{1,19}", length := lengths.pop()):
                raise BadReply("its reply has no valid length")
            self.remaining = int(length)
        self.is_complete = self.remaining == 0
        self._ends_by_closing = self.remaining is None and not self.is_chunked
        self.is_last = self._ends_by_closing or _is_last(head[:8], self.words(b"connection"))
        self.body = bytearray()
        self.keeps = 0
        """How much of the start of the body to collect."""
        self._left_in_chunk, self._line, self._is_in_trailers = 0, b"", False

    @classmethod
    def read(cls, server: Wire, method: bytes, on_behalf_of: Wire | None = None) -> "Reply":
        """If the wait is called off, nothing is used up."""
        data = b""
        while True:
            data = data.lstrip(b"\r\n")
            if len(data) > HEAD_BYTES and not END_OF_HEAD.search(data):
                raise BadReply(f"the headers of its reply are longer than {HEAD_BYTES // 1024} KiB")
            if len(data) > 12 and not re.match(rb"HTTP/1\.\d \d{3}\s", data):
                raise BadReply("its reply is not HTTP/1")
            if len(data) > 12 and (end := END_OF_HEAD.search(data)):
                reply, data = cls(server, data[: end.end()], method), data[end.end() :]
                if reply.status >= 200 or reply.status == 101:
                    server.unread(data)
                    return reply
                continue
            try:
                more = server.receive(on_behalf_of=on_behalf_of)
            except CalledOff:
                server.unread(data)
                raise
            if not more:
                raise ConnectionAbortedError("it closed the connection without an answer")
            data += more

    def words(self, name: bytes) -> list[bytes]:
        return _words(re.findall(rb"(?im)^%s[ \t]*:(.*)" % name, self._unfolded))

    def lasting_headers(self) -> bytes:
        lines = (line.rstrip(b"\r") for line in self._unfolded.split(b"\n")[1:])
        return b"".join(line + b"\r\n" for line in lines if line and not _OF_THIS_TRANSFER.match(line))

    def start_of_body(self) -> bytes:
        return decoded(bytes(self.body), self.words(b"content-encoding"), self.keeps)

    def next_piece(self, deadline: float | None = None, on_behalf_of: Wire | None = None) -> bytes:
        """As it came, with its framing. Empty at the deadline."""
        data = self._server.receive(deadline, on_behalf_of)
        if not data:
            if data is not None and not self._ends_by_closing:
                raise BadReply("it closed the connection")
            self.is_complete = data is not None
            return b""
        if self.is_chunked:
            end = self._follow_chunks(data)
        else:
            end = len(data) if self.remaining is None else min(len(data), self.remaining)
            self._keep(data, 0, end)
            if self.remaining is not None:
                self.remaining -= end
                self.is_complete = not self.remaining
        self._server.unread(data[end:])
        return data[:end]

    def _keep(self, data: bytes, start: int, end: int) -> None:
        if (room := self.keeps - len(self.body)) > 0:
            self.body += data[start : min(end, start + room)]

    def _follow_chunks(self, data: bytes) -> int:
        """Returns how much of the data belongs to this reply."""
        at = 0
        while at < len(data) and not self.is_complete:
            if self._left_in_chunk:
                end = min(len(data), at + self._left_in_chunk)
                self._keep(data, at, end)
                self._left_in_chunk -= end - at
            else:
                end = data.find(b"\n", at) + 1 or len(data)
                self._line += data[at:end]
                if self._line.endswith(b"\n") or len(self._line) > HEAD_BYTES:
                    self._follow_line()
            at = end
        return at

    def _follow_line(self) -> None:
        line, is_empty, self._line = self._line.strip(), self._line in (b"\r\n", b"\n"), b""
        if self._is_in_trailers:
            self.is_complete = is_empty
        elif size := re.fullmatch(rb"([0-9a-fA-F]{1,16})\s*(;.*)?", line):
            self._left_in_chunk = int(size[1], 16)
            self._is_in_trailers = not self._left_in_chunk
        elif line:
            raise BadReply("its chunks are malformed")
