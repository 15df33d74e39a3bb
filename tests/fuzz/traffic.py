"""What the gateway reads inside traffic is what a server would read, and a part never passes for the whole."""

import functools
import gzip
import json
import re
import ssl
from contextlib import closing, suppress
from urllib.parse import parse_qs

import msgspec

from deadreckon.gateway import handshakes, pushes, reads
from deadreckon.gateway.messages import Request, RequestLine
from deadreckon.gateway.wire import Wire
from deadreckon.projections.decide import error_meanings, hosts, request_terms
from deadreckon.schemas.answers import ErrorRule
from deadreckon.schemas.gateway import Address, Sending, Write
from deadreckon.schemas.values import Case, Host, HostRoute, Policy
from deadreckon.services.executor import request_arguments, request_records
from fuzz import mutation, parsers, wires

SHOP, TOKEN, FORM = Address("shop.test:443"), "sk9Zq7Xw2Lp4Vb8Nc3Rt", "application/x-www-form-urlencoded"
ROUTES = {
    "POST /boxes/{box}/mail": HostRoute(batch="items", when=(Case(arguments={"to": "ann"}, approval=True),)),
    "GET /reset/{id}": HostRoute(approval=True),
}
POLICY = Policy(hosts={"shop.test": Host(approval=("* /admin/*",), reads=("POST /search",), routes=ROUTES)})
WORDS = (
    *(bytes([each]) for each in b'\0\1\2\n "#&=[]{},./%;\\\xff'),
    *(b"0000", b"0001", b"0004", b"ng ", b"[]", b"[0]", b"%2f", b"%2e", b"%ff", b"/..", b"/admin/", b"/graphql", b"to"),
    *(b"mutation", b"\\u006d", b'"query":"mutation{a}",', b"\\ud800", b"1e999", b"NaN", b"[" * 300, b"[a]" * 300),
    *(b"&#" + b"9" * 4400, b"9" * 4400, b"0001-01-01T00:00+23:59", b"\xef\xbb\xbf", "İ²٣".encode(), TOKEN.encode()),
)


def _in_records(message):
    return b"".join(b"\x16\x03\x01" + len(each).to_bytes(2) + each for each in mutation.pieces(message))


def _name_for_openssl(data):
    """In a list, which is empty if it does not get that far."""
    names, incoming, context = [], ssl.MemoryBIO(), _server_context()
    context.sni_callback = lambda _tls, name, _context: names.append(name)
    incoming.write(data)
    with suppress(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names


@functools.cache
def _server_context():
    return ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def hello(data):
    """Both as records, and as a message to put in records."""
    if handshakes.parse_hello(data) is not None:
        assert handshakes.has_whole_hello(data), "a hello was read before it was whole"
    message = b"\1" + len(data).to_bytes(3) + data
    one, several = b"\x16\x03\x01" + len(message).to_bytes(2) + message, _in_records(message)
    found = handshakes.parse_hello(one)
    assert found == handshakes.parse_hello(several), "how the records were split changed the hello"
    assert handshakes.has_whole_hello(several) and not handshakes.has_whole_hello(several[:-1])
    if found and found.server_name and b"xn--" not in data.lower():
        assert all((name or "").lower() == found.server_name for name in _name_for_openssl(one)), "another name"
    elif not found and data.isascii():  # the ssl module complains of other names
        assert not _name_for_openssl(one), "OpenSSL reads a hello that we do not"
    return found


def _packets(lines):
    return b"".join(line if re.fullmatch(rb"000[0-4]", line) else b"%04x%s" % (len(line) + 4, line) for line in lines)


def git(data):
    """Both as packets, and as lines to put in packets. Returns what the three readers make of the lines."""
    lines = data.split(b"\n")
    for read in (pushes.pushed_refs, pushes.advertised_refs, pushes.rejections):
        msgspec.json.encode(read(data))
    body = _packets(lines)
    found = pushes.pushed_refs(body), pushes.advertised_refs(body), pushes.rejections(body)
    if b"0000" not in lines:
        assert found[0] == (), "a push with no end passed for whole"
    if lines[-1] != b"0000":
        assert found[1] is None, "a list with no end passed for whole"
    for ref in found[0]:
        assert f"{ref.old} {ref.new} {ref.name}" in data.decode(errors="backslashreplace"), "a ref was made up"
    if lines[0].startswith(b"unpack"):
        banded = [packet for each in mutation.pieces(body) for packet in (b"\1" + each, b"\2progress")]
        assert pushes.rejections(_packets([*banded, b"0000"])) == found[2], "bands changed the report"
        assert found[2] != [] or not any(re.match(rb"ng \w", line) for line in lines), "a rejection was missed"
    return found


def is_read(method, target, content_type, body, coding=b"identity"):
    head = b"Host: a\r\nContent-Type: %s\r\nContent-Encoding: %s\r\n" % (content_type.encode(), coding)
    with closing(Request(RequestLine(method.encode(), target, b"HTTP/1.1"))) as request:
        request.receive(Wire(wires.Peer([head + b"Content-Length: %d\r\n\r\n" % len(body) + body]), -1))
        reads.asks_a_model(request)
        reads.is_agents_own(request, SHOP, {})
        return reads.is_read(request, SHOP, hosts.contract(POLICY, SHOP)), request


def _graphql_texts(body, content_type):
    """Every one that some server might run: of two fields with one name, some take the first."""
    if content_type == "application/graphql":
        return [body.decode()]
    sent = json.loads(body, object_pairs_hook=tuple)
    return [value for each in (sent if isinstance(sent, list) else [sent]) for name, value in each if name == "query"]


def _check_arguments(sending, write):
    if (given := request_records.arguments_of(sending, write.routes)) is None:
        assert not (write.fits or write.misfits or write.items), "a case was judged without the arguments"
        return
    assert json.loads(msgspec.json.encode(given.values)) == given.values, "the arguments cannot be stored"
    request_arguments.named(given.values, ["arguments.to", "item.sku", "arguments.items.-1"], "items")
    for name, values in parse_qs(sending.query.decode(), keep_blank_values=True).items():
        if "[" not in name and len(set(values)) > 1:
            assert not request_arguments.is_clear(given, [name]), "a name with two values passed for clear"


def request(data):
    """A method and a target, a type of content, and a body. Returns whether it only reads, and its record."""
    line, content_type, body = (*data.split(b"\n", 2), b"", b"")[:3]
    method, _, target = line.partition(b" ")
    if (
        not re.fullmatch(rb"[A-Z]+", method)
        or not re.fullmatch(rb"[!-~]*", content_type)
        or re.search(rb"[\0- \x7f]", target)
    ):
        return None
    asked = method.decode(), target, content_type.decode()
    only_reads, parsed = is_read(*asked, body)
    sending = Sending(SHOP, "https", asked[0], parsed.path, "d", len(body), None, (), parsed.query, body, asked[2])
    write = request_records.recordable(sending, POLICY, bytes(32), lambda _: False)
    record = msgspec.json.encode(write)
    assert msgspec.json.decode(record, type=Write) == write, "the log would change the record"
    assert TOKEN.encode() not in record, "a token was recorded"
    request_terms.of(POLICY, write)
    assert not (only_reads and write.needs_approval) or body == b"0000", (
        "a request that needs approval passed as a read"
    )
    if only_reads and not is_read(*asked, b"?")[0] and body != b"0000":
        texts = _graphql_texts(body, asked[2].partition(";")[0])
        assert not any(re.search(r"\bmutation\b", str(text)) for text in texts), "a mutation passed as a read"
        hidden = gzip.compress(body + b" " * 2**20 + b"mutation{a}", 1)
        assert not is_read(*asked, hidden, b"gzip")[0], "the start of a body passed for all of it"
    _check_arguments(sending, write)
    return only_reads, write


def answer(data):
    """A service's error. Returns what it means."""
    text = data.decode(errors="replace")
    reply = error_meanings.Reply(text, error_meanings.data_in(text))
    assert (status := error_meanings.status_of(reply)) is None or 100 <= status < 600, "a status was made up"
    rules = ErrorRule(field="error.type", equals="twin", means="already-done"), ErrorRule(status=429, means="try-later")
    return error_meanings.outcome_of(rules, reply)


def _field(data, width=2):
    return len(data).to_bytes(width) + data


_EXTENSIONS = b"\0\0" + _field(_field(b"\0" + _field(b"Shop.test"))) + b"\0\x10" + _field(_field(b"\2h2\x08http/1.1"))
_HELLO = b"\3\3" + bytes(32) + b"\0" + _field(b"\0\x2f\0\x35") + b"\1\0" + _field(_EXTENSIONS)
_OLD, _NEW = b"0" * 40, b"a" * 40
EXAMPLES = {
    hello: [_HELLO, _in_records(b"\1" + _field(_HELLO, 3))],
    git: [
        b"%s %s refs/heads/a\0 report-status\n%s %s refs/tags/b\n0000\nPACK" % (_OLD, _NEW, _NEW, _OLD),
        b"# service=git-receive-pack\n0000\n%s refs/heads/a\0 atomic\n%s .have\n0000" % (_NEW, _NEW),
        b"unpack ok\nok refs/heads/a\nng refs/tags/b hook declined\n0000",
        b"# service=git-receive-pack\n0000\n%s refs/heads/a\n0001" % _NEW,
    ],
    request: [
        b'POST /boxes/7/mail?box=7\napplication/json\n{"to": "Ann", "items": [{"sku": 1}, {"sku": "2.50"}]}',
        b"POST /boxes/%s/mail?a=1&a=2\n%s\nto=ann&items[0][sku]=1&items[1][sku]=2" % (TOKEN.encode(), FORM.encode()),
        b'POST /graphql\napplication/json\n[{"query": "query A { a }", "variables": {"b": 1}}]',
        b'POST /graphql\napplication/json\n{"query": "{ a }", "query": "{ b }"}',
        b"POST /graphql\napplication/graphql\n# a\n{ a }",
        b"GET /reset/7\n\n",
        b'POST /v1/chat/completions\n\n{"model": "m", "messages": []}',
    ],
    answer: [b'HTTP 429 Too Many: {"retry_after": 3, "error": {"type": "busy"}}', b'{"error": {"type": "Twin"}}'],
}


def seeds():
    return parsers.named(EXAMPLES)


def mutate(data, random):
    return mutation.edit(data, random, WORDS)


def check(data):
    return parsers.run(EXAMPLES, data)
