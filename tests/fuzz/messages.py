"""The gateway reads HTTP as others do, however the bytes are split, and forwards only what it has accounted for."""

import gzip
import hashlib
import re
import zlib
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote_from_bytes, urlsplit

import h11
import zstandard

from deadreckon.gateway.messages import BadReply, Reply, decoded, whole
from deadreckon.gateway.routes import parse_target
from deadreckon.gateway.wire import Wire
from deadreckon.schemas.gateway import Reaching, Sending
from fuzz import mutation, parsers, wires

LIMIT = 2000
WORDS = (
    *(bytes([each]) for each in b"\r\n\t\v\0 ,;:#?@[]%/.01-\xff"),
    *(b"\r\n", b"\r\n ", b"\r\n\r\n", b"0\r\n\r\n", b"f" * 17, b"65536", b"::1", b"chunked", b"http://a.test"),
    *(b"GET", b"HEAD", b"POST", b"CONNECT", b"HTTP/1.0", b"100", b"101", b"204", b"304", b"https", b"localhost"),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"Connection: close\r\n", b"Upgrade: h2c\r\n"),
    *(b"Expect: 100-continue\r\n", b"Content-Encoding: gzip\r\n", b"HTTP/1.1 103 Early\r\n\r\n"),
)
_OF_ONE_HOP = (b"proxy-", b"upgrade", b"http2-settings", b"connection", b"content-length", b"accept-encoding")


class Asked(NamedTuple):
    method: bytes
    target: bytes
    headers: list
    body: bytes


def _message(parser):
    """The head and the body of the next one. None unless it is whole and valid."""
    head, body = None, b""
    with suppress(h11.RemoteProtocolError):
        while isinstance(
            event := parser.next_event(), h11.Request | h11.InformationalResponse | h11.Response | h11.Data
        ):
            head, body = (head, body + event.data) if isinstance(event, h11.Data) else (event, body)
        if isinstance(event, h11.EndOfMessage):
            return head, bytes(body)
    return None


def _requests_in(data):
    """As h11 reads them, and what is left over. It would refuse a target that is not ASCII, which servers take."""
    found = []
    while line := re.match(rb"\s*(\S+) ([^\0- \x7f]+) ([^\n]+\n)", data):
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(b"%s / %s%s" % (line[1], line[3], data[line.end() :]))
        if not (message := _message(parser)):
            break
        headers = [each for each in message[0].headers if not each[0].startswith(_OF_ONE_HOP)]
        found.append(Asked(line[1], line[2], headers, message[1]))
        data = parser.trailing_data[0]
    return found, data


def _path_and_query(target):
    """As a server reads them."""
    text = target.decode("latin-1")
    text = re.sub(r"(?i)^[a-z][a-z0-9+.-]*://[^/?#]*/?", "/", text).partition("#")[0]
    return tuple(each.encode("latin-1") for each in text.partition("?")[::2])


def _forwarded(heard):
    found = [_requests_in(each) for each in heard]
    assert not any(rest for _, rest in found), "a server was sent what is no request"
    return [request for requests, _ in found for request in requests]


def requests(data):
    """What a client sends. Returns the requests that were forwarded."""
    answers, heard, reports = wires.serve([data])
    split_answers, split_heard, split_reports = wires.serve(mutation.pieces(data))
    for status in re.finditer(rb"HTTP/1\.1 [45]\d\d ", answers + split_answers):
        assert re.match(rb"(?s).*?\r\n\r\ndeadreckon: \w+ \w+", status.string[status.end() :]), "no reason is given"
    if any(isinstance(each, Reaching) and each.how == "connection" for each in (*reports, *split_reports)):
        return None  # the ledger knows that anything may pass
    forwarded = _forwarded(heard)
    assert forwarded == _forwarded(split_heard), "how the bytes were split changed what was forwarded"
    sent = _requests_in(re.sub(rb"(?s)^\s*CONNECT .*?\n\r?\n", b"", data))[0]
    for ours, theirs in zip(forwarded, sent, strict=False):
        assert ours._replace(target=b"") == theirs._replace(target=b""), "a request was changed"
        assert _path_and_query(ours.target) == _path_and_query(theirs.target), "a target was changed"
    told = [(each.method, each.path, each.digest) for each in reports if isinstance(each, Sending)]
    for each in forwarded:
        path, query = _path_and_query(each.target)
        digest = hashlib.sha256(query + b"\n" + each.body).hexdigest()
        if each.method in (b"POST", b"PUT", b"DELETE"):
            record = each.method.decode(), path.decode(errors="backslashreplace"), digest
            assert record in told, "the ledger was not told of a write as the server reads it"
    return forwarded


class Framing(NamedTuple):
    status: int
    body: bytes
    rest: bytes


def _our_reply(method, pieces):
    server = Wire(wires.Peer(pieces), -1)
    try:
        reply, passed = Reply.read(server, method), b""
        reply.keeps = 2**20
        while not reply.is_complete:
            passed += reply.next_piece()
    except (BadReply, ConnectionAbortedError) as error:
        assert str(error), "no reason is given"
        return None, None
    rest = b"".join(iter(server.take, b""))
    assert b"".join(pieces).endswith(reply.head + passed + rest), "a reply was changed"
    return Framing(reply.status, bytes(reply.body), rest), reply


def _their_reply(method, data):
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method=method, target="/", headers=[("Host", "a")]))
    parser.send(h11.EndOfMessage())
    parser.receive_data(data)
    parser.receive_data(b"")
    if (message := _message(parser)) is None or re.search(rb"HTTP/[02-9]", data):
        return None, None
    return Framing(message[0].status_code, message[1], parser.trailing_data[0]), message[0]


def _lasting(head):
    passing = (b"connection", b"keep-alive", b"content-length", b"content-encoding", b"transfer-encoding", b"trailer")
    return [(name, value.split()) for name, value in head.headers if name not in passing]


def replies(data):
    """What a server answers. Returns how it is framed after a GET."""
    for method in (b"HEAD", b"GET"):
        ours, reply = _our_reply(method, [data])
        assert ours == _our_reply(method, mutation.pieces(data))[0], "how the bytes were split changed the reply"
        theirs, head = _their_reply(method, data)
        if theirs is not None and (ours is not None or not re.search(rb"\d{20}|[0-9a-fA-F]{17}", data)):
            assert ours == theirs, "h11 frames the reply otherwise"
            _, again = _their_reply(b"HEAD", b"HTTP/1.1 200 OK\r\n%s\r\n" % reply.lasting_headers())
            assert again and _lasting(again) == _lasting(head), "a replay would have other headers"
    return ours


def _unzstd(data):
    body = b""
    while data:
        body += (frame := zstandard.ZstdDecompressor().decompressobj()).decompress(data)
        if not frame.eof:
            raise EOFError
        data = frame.unused_data
    return body


CODINGS = {
    b"gzip": (lambda body: gzip.compress(body, mtime=0), gzip.decompress),
    b"deflate": (zlib.compress, zlib.decompress),
    b"zstd": (zstandard.compress, _unzstd),
}


def bodies(data):
    """Both as a compressed body and as one to compress."""
    for coding, (compress, decompress) in CODINGS.items():
        start, body = decoded(data, [coding], LIMIT), whole(data, [coding], LIMIT)
        assert len(start) <= LIMIT and body in (None, start), "the start of a body is not its start"
        if body:
            with suppress(gzip.BadGzipFile, zlib.error):  # servers mix up these two codings, and we take either
                assert body == decompress(data)[: len(body) if coding == b"deflate" else None], "a part passed for all"
        parts = mutation.pieces(data) if coding != b"deflate" else [data]
        if data and max(len(data), len(packed := b"".join(map(compress, parts)))) < LIMIT:
            assert whole(packed, [coding], LIMIT) == data, "a body was not read whole"
            assert whole(packed[:-1], [coding], LIMIT) is None, "a body that was cut short passed for whole"


def targets(data):
    """An authority, and the user's proxy and its exceptions."""
    authority, proxy, exceptions = parsers.fields(data, 3)
    if (target := parse_target(authority.encode(errors="surrogateescape"), 80)) is None:
        return None
    assert parse_target(target.authority.encode(), 1) == target, "a target is not written as it was read"
    assert parse_target(target.name.encode(), 1), "the ledger's name for a target is no address"
    with suppress(ValueError):
        url = urlsplit("//" + quote_from_bytes(data.partition(b"\n")[0], ":@[]"))
        assert (url.hostname, url.port or 80) == target, "urllib reads another host or port"
    routes = wires.KnownRoutes({"all_proxy": proxy, "no_proxy": exceptions})
    try:
        route = routes.find(target, "http")
    except OSError:
        assert not routes.are_open, "there is no way, though the proxy was taken"
        return None
    assert not route.proxy or re.fullmatch(rb"(Proxy-Authorization: Basic [\w+/=]+\r\n)?", route.proxy.login)
    return route


_POST = b"POST http://a.test/v1/pay?to=1 HTTP/1.1\r\nHost: a.test\r\n"
_CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n3;a=b\r\nabc\r\n2\r\nde\r\n0\r\nSum: 1\r\n\r\n"
_GET = b"GET http://b.test:81/caf\xc3\xa9 HTTP/1.1\r\nHost: b.test\r\nProxy-Connection: keep-alive\r\n\r\n"
EXAMPLES = {
    requests: [
        _POST + b"Content-Length: 3\r\n\r\nabc" + _GET,
        _GET + _POST + _CHUNKS,
        b"CONNECT a.test:80 HTTP/1.1\r\nHost: a.test\r\n\r\nPUT /a HTTP/1.1\r\nHost: a.test\r\n" + _CHUNKS,
    ],
    replies: [
        b"HTTP/1.1 200 OK\r\nETag: a\r\nConnection: keep-alive\r\nContent-Length: 3\r\n\r\nabcHTTP",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 Created\r\nLocation: /a\r\n" + _CHUNKS + b"next",
        b"HTTP/1.0 500\nServer: a\n\nuntil it closes",
        b"HTTP/1.1 200 OK\r\nConnection: a,\r\n b\r\nLink: a,\r\n\tb\r\nContent-Length:\r\n 1\r\n\r\nab",
    ],
    bodies: [compress(b"amount=1&" * 9) for compress, _ in CODINGS.values()],
    targets: [b"ann:pw@A.test.:8080\nhttp://ann:p%40@proxy.test:3128\n.b.test,10.0.0.0/8", b"[::ffff:10.0.0.1]\np\n*"],
}


def seeds():
    return parsers.named(EXAMPLES)


def mutate(data, random):
    return mutation.edit(data, random, WORDS)


def check(data):
    return parsers.run(EXAMPLES, data)
