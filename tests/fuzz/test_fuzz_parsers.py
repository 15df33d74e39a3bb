"""The harnesses of the gateway's parsers and of typed text: that each can fail, and what they found."""

import gzip
import zlib

import pytest
import zstandard

from deadreckon.config import variables
from deadreckon.errors import Damaged, UsageError
from deadreckon.fleet import backup_file
from deadreckon.gateway import handshakes, pushes, reads
from deadreckon.gateway.messages import Reply, Request, whole
from deadreckon.gateway.routes import parse_target
from deadreckon.mcp import surrogates
from deadreckon.projections.decide import cron, hosts, placeholders
from deadreckon.schemas.gateway import Sending
from deadreckon.services.executor import request_arguments, request_records
from fuzz import messages, records, texts, traffic, wires

DIGITS = b"9" * 4400
TUNNEL = b"CONNECT a.test:80 HTTP/1.1\r\n\r\n"


def post(target):
    return b"POST %s HTTP/1.1\r\nHost: a.test\r\n\r\n" % target


@pytest.mark.parametrize("target", [messages, traffic, texts, records])
def test_each_parser_takes_its_first_example(target):
    for parser, examples in target.EXAMPLES.items():
        assert parser(examples[0]) or parser is messages.bodies, parser.__name__


@pytest.mark.parametrize(
    ("target", "owner", "name", "fault", "words"),
    [
        (messages, Request, "_keep", lambda *_: None, "what is no request"),
        (messages, reads, "SAFE_METHODS", ("GET", "PUT"), "ledger was not told"),
        (messages, Reply, "_keep", lambda *_: None, "h11 frames"),
        (messages, Reply, "lasting_headers", lambda _: b"", "other headers"),
        (messages, messages, "whole", messages.decoded, "cut short"),
        (traffic, handshakes, "_first_message", lambda data: data[9:], "before it was whole|records were split"),
        (traffic, pushes, "rejections", lambda _: [], "rejection was missed"),
        (traffic, reads, "may_be_on_route", lambda *_: False, "needs approval passed as a read"),
        (traffic, request_records, "_reads_as_words", lambda _: True, "token was recorded"),
        (traffic, request_arguments, "is_clear", lambda *_: True, "two values"),
        (records, records.marks, "_parsed", lambda _: [], "spoilt the next"),
        (records, records.listings, "_span", lambda _: (1.0, 2.0), "outside its span"),
        (texts, cron, "latest_due", lambda *_: None, "miscounted"),
        (texts, hosts, "names", lambda *_: False, "matches nothing"),
        (texts, variables, "literal", lambda text: text, "literal text"),
        (texts, surrogates, "_spelled_out", lambda data: data, "half of a pair"),
        (texts, backup_file, "records", lambda _: [], "altered backup"),
    ],
)
def test_a_harness_notices_a_planted_fault(monkeypatch, target, owner, name, fault, words):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=words):
        for seed in target.seeds():
            target.check(seed)


@pytest.mark.parametrize("sent", [post(b"http://a.test/pay#/chat/completions"), TUNNEL + post(b"http://a.test/pay")])
def test_the_ledger_is_told_the_path_that_the_server_reads(sent):
    assert [each.path for each in wires.serve([sent])[2] if isinstance(each, Sending)] == ["/pay"]
    assert len(messages.requests(sent)) == 1


def test_a_request_that_names_only_a_fragment_is_not_sent_to_the_root():
    answer, forwarded, _ = wires.serve([TUNNEL + post(b"#pay")])
    assert not any(forwarded) and b"HTTP/1.1 400" in answer and b"no path" in answer


@pytest.mark.parametrize("odd", [b" ", b"\t", b"\v", b"\0"])
def test_a_url_with_a_space_or_a_control_character_is_not_sent(odd):
    answer, forwarded, _ = wires.serve([post(b"http://a.test/pay" + odd)])
    assert forwarded == [] and answer.startswith(b"HTTP/1.1 400") and b"Escape it" in answer


def test_a_host_of_only_dots_is_no_target():
    assert parse_target(b".", 80) is None


@pytest.mark.parametrize(
    "rest", [b"Content-Length:\r\n 1\r\n\r\na", b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nA: b\r\n \r\n\r\n"]
)
def test_a_reply_with_folded_lines_ends_where_its_client_thinks(rest):
    assert messages.replies(b"HTTP/1.1 200 OK\r\n" + rest + b"next") == (200, b"a", b"next")


@pytest.mark.parametrize(("coding", "compress"), [(b"gzip", gzip.compress), (b"zstd", zstandard.compress)])
def test_a_compressed_body_is_whole_only_with_all_of_its_members(coding, compress):
    body = compress(b"amount=1") + compress(b"000")
    assert whole(body, [coding], 100) == b"amount=1000"
    assert whole(body[:-1], [coding], 100) is None


def test_deflate_has_only_one_member():
    assert whole(zlib.compress(b"a") * 2, [b"deflate"], 100) is None


def test_graphql_is_a_read_only_if_all_of_it_was_seen():
    asked = "POST", b"/graphql", "application/graphql"
    assert traffic.is_read(*asked, gzip.compress(b"{a}"), b"gzip")[0]
    assert not traffic.is_read(*asked, gzip.compress(b"{a}" + b" " * 2**20 + b"mutation{a}"), b"gzip")[0]
    assert not traffic.request(b'POST /graphql\n\n{"query": "mutation{a}", "query": "{a}"}')[0]


@pytest.mark.parametrize("path", [b"/reset/%2e", b"/reset/a%2f..%2f..", b"/admin/%2e%2e"])
def test_escaped_dots_do_not_lead_round_an_approval(path):
    only_reads, write = traffic.request(b"GET " + path)
    assert write.needs_approval and not only_reads


def test_only_a_flush_ends_a_list_of_refs():
    listed = b"# service=git-receive-pack\n0000\n%s refs/heads/a\n" % (b"a" * 40)
    assert [traffic.git(listed + end)[1] for end in (b"0001", b"0000")] == [None, {"refs/heads/a": "a" * 40}]


@pytest.mark.parametrize("route", ["POST /a/./b", "POST /a/c/../b", "POST /a/%2562", "PUT /%2fa/{id}"])
def test_a_route_matches_the_path_that_it_spells(route):
    assert texts.route(route.encode()) == route


@pytest.mark.parametrize("route", [b"POST /{id}/..", b"POST /a/{box}/../{id}"])
def test_a_route_whose_dots_take_a_name_away_is_refused(route):
    assert isinstance(refusal := texts.check(b"route\n" + route), UsageError) and 'without ".."' in str(refusal)


def test_a_character_with_thousands_of_digits_is_compared_as_text():
    assert placeholders.comparable(text := f"&#{DIGITS.decode()};") == text


def test_what_is_no_escape_is_left_alone_in_mcp_json():
    assert surrogates.readable_request(rb'"\ud8zz"') == rb'"\ud8zz"'


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (b"cron_line\n%s * * * *" % DIGITS, UsageError, "a number that cannot be read"),
        (b"settings_file\nmax_turns = " + DIGITS, UsageError, "not valid TOML"),
        (b'settings_file\ntools = ["a\\u0000.py"]', UsageError, "NUL"),
        (b"backup\n" + texts.framed([b"\x81\xa1a" + b"\x91" * 30_000]), Damaged, "not a whole backup"),
    ],
    ids=["cron", "number", "path", "backup"],
)
def test_odd_text_is_refused_with_a_reason(data, error, words):
    assert isinstance(refusal := texts.check(data), error) and words in str(refusal)


@pytest.mark.parametrize("damage", [b"7", b"*", b'["\xff"]'])
def test_damage_that_fits_its_checksum_is_no_mark(damage):
    assert records.torn_marks(b"%08x%s" % (zlib.crc32(damage), damage)) == records.MARKS[2:]


def test_a_deep_value_is_compared_in_little_room():
    values = ["it's", "IT'S", "its"]
    for _ in range(24):
        values = [{"a": each} for each in values]
    one, same, other = map(placeholders.comparable, values)
    assert one == same != other and len(one) < 10_000
