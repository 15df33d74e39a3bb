"""What people type or store is taken for what it says, or refused with one of our errors."""

import codecs
import gzip
import hashlib
import json
import math
import re
import tempfile
import tomllib
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import click
import msgspec

from deadreckon.cli.options import parsed_items
from deadreckon.client.tasks import seconds_in
from deadreckon.config import hosts as host_tables
from deadreckon.config import settings, variables
from deadreckon.errors import Damaged, ToolError, UsageError
from deadreckon.fleet import backup_file
from deadreckon.gateway.routes import parse_target
from deadreckon.mcp import surrogates
from deadreckon.projections.decide import cron, hosts, placeholders
from deadreckon.projections.views import toml_text
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Policy
from deadreckon.snapshots.exclusions import Exclusions
from fuzz import mutation, parsers
from support.bundles import START

WORDS = (
    *(bytes([each]) for each in b'\0\n "#$*,-./0:?@L[\\]{|}~%\xff'),
    *(
        b"31",
        b"60",
        b"5L",
        b"LW",
        b"#5",
        b"/0",
        b"FEB",
        b"${",
        b"$${",
        b":-",
        b"{key}",
        b"{arguments.a}",
        b"&#",
        b"%2f",
    ),
    *(b"/..", b"/.", b"::", b"\\ud83d", b"\\ude00", b"\\\\", b"9" * 4400, b"[" * 600, b"\x91" * 3000, b"x" * 70),
    *(each.encode() for each in "²٣İßé\u2028"),
)
EXTREMES = (*mutation.NUMBERS, math.inf, math.nan, 0.5, True, [], {}, [[]], [{}], "", "*", "\0", "~x/y", "${", "{a}")
# Shortly before the clocks change, by an hour and by half of one.
MOMENTS = [("Europe/Berlin", 1774745000), ("Europe/Berlin", 1792886000), ("Australia/Lord_Howe", 1775312000)]


def _text(data):
    return data.decode(errors="surrogateescape")  # as arguments and variables arrive


def cron_line(data):
    for name, now in MOMENTS:
        line = cron.checked(_text(data), zone := ZoneInfo(name), now)
        times = list(islice(cron.times(line, zone, now), 4))
        for before, at in pairwise([now, *times]):
            assert before < at == cron.next_time(line, zone, before), "the next time depends on when one asks"
        assert cron.latest_due(line, zone, now, times[-1]) == (times[-1], len(times) - 1), "missed times are miscounted"
    return line


def duration(data):
    seconds = seconds_in(_text(data))
    assert 0 <= seconds < math.inf and math.isclose(seconds_in(f"{seconds / 604_800:.20f}w"), seconds, abs_tol=1e-9)
    return seconds


def items(data):
    numbers = parsed_items(_text(data[:100]))
    assert set(map(int, re.findall(rb"\d+", data[:100]))) <= set(numbers), "an item that was named is missing"
    return numbers


def _policy(table):
    return host_tables.in_policy(Policy(), table, Path("deadreckon.toml"))


def host_name(data):
    """A rule that could never match would be a hole."""
    _policy({(name := data.decode(errors="replace")): {}})
    if not name.startswith("unix:"):
        example = re.sub(r"[*?]", "a", re.sub(r":\*$", "", name))
        target = parse_target(example.encode(), 443)
        assert target and hosts.names(name, Address(target.name)), "a name was taken that matches nothing"
    return name


def route(data):
    """As one that needs approval, and as one with a contract."""
    name = data.decode(errors="replace")
    has_names = bool(hosts.NAMED_SEGMENT.search(name))
    policy = _policy({"a.test": {"routes": {name: {"approval": True}}} if has_names else {"approval": [name]}})
    is_plain = not re.search(r"(?i)\[|%(25)?5b", name)  # brackets are a choice of letters, as in any glob
    if is_plain and (example := re.fullmatch(r"(?:(\S+) +)?(/.*)", hosts.as_glob(name).replace("*", "x"))):
        method, path = (example[1] or "POST").upper(), example[2]
        guarded = hosts.contract(policy, Address("a.test:443")).approval
        assert hosts.on_route(guarded, method, path), "a route was taken that does not match what it spells"
        assert not has_names or hosts.segments(name, method, path), "a route does not find its segments"
    return name


def settings_file(data):
    with tempfile.NamedTemporaryFile(suffix=".toml") as file:
        Path(file.name).write_bytes(data)
        values = settings.read_file(Path(file.name))
    if policy := values.get("policy"):
        assert msgspec.json.decode(msgspec.json.encode(policy), type=Policy) == policy, "the log would change it"
    return values


def template(data):
    """As a contract's placeholders, as a value to compare, as a `${VARIABLE}`, as TOML and as a glob."""
    text = data.decode(errors="replace")
    with suppress(placeholders.Missing):
        filled = placeholders.filled(text, {"key": "{arguments.a}", "arguments": {"a": ["secret", {"b": 1}]}})
        assert placeholders.used(text) or filled == text, "text with no placeholder was changed"
        assert "secret" not in str(filled) or "secret" in text or "arguments" in text, "a value was filled in again"
    assert placeholders.comparable([text, 1]) == placeholders.comparable(["1.0", text]), "order or form counted"
    assert tomllib.loads(toml_text.lines({text: [text]})[0]) == {text: [text]}, "TOML reads another text"
    if re.fullmatch(r"[^*?\[/]+", text):
        assert Exclusions((text,)).matches(b"a/" + text.encode()), "a plain name does not exclude itself"
    Exclusions((text,)).matches(b"a/b")
    assert variables.expanded("mcp.a", variables.literal(text)) == text, "a literal text was filled in"
    return variables.expanded("mcp.a", text)


def mcp_json(data):
    decoder = codecs.getincrementaldecoder(surrogates.ENCODING)
    mended, split = decoder("replace").decode(data, True), decoder("replace")
    assert "".join(map(split.decode, mutation.pieces(data))) + split.decode(b"", True) == mended, "a split changed it"
    surrogates.readable_request(data)
    try:
        sent = json.loads(data.decode())
    except (ValueError, RecursionError):
        return None
    read = json.dumps(json.loads(mended), ensure_ascii=False)
    assert not re.search("[\ud800-\udfff]", read), "half of a pair is left"
    original = json.dumps(sent, ensure_ascii=False)
    assert read == original or re.search("[\ud800-\udfff]|(?i:\\\\ud)", original + _text(data)), (
        "sound text was changed"
    )
    return read


_RECORDS = [backup_file.Header(1, START), backup_file.Message("t", b"event"), backup_file.Key("a.key", b"secret")]


def framed(parts):
    end = msgspec.msgpack.encode(backup_file.End(hashlib.sha256(b"".join(parts)).hexdigest()))
    return b"deadreckon backup\n" + b"".join(len(each).to_bytes(4) + each for each in (*parts, end))


def _records_in(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        return list(backup_file.records(Path(file.name)))[:-1]


def backup(data):
    """As the file, as what is in its gzip, and as one record under a right digest."""
    with suppress(Damaged, UsageError):
        assert len(_records_in(gzip.compress(framed([data]), 1))) <= 1, "one record became several"
    with suppress(Damaged, UsageError):
        assert _records_in(data) == _RECORDS, "an altered backup passed"
    found = _records_in(gzip.compress(data, 1))
    assert found == _RECORDS, "an altered backup passed"
    return found


_SETTINGS = b"""model = "script:replies.json"
tools = ["tools.py"]
policy = { deny_hosts = ["*.internal"] }
retention = { prune_days = 30, audit_folder = "audits" }
notify = { urls = ["https://hooks.test/a"] }
[mcp.shop]
command = "shop"
tools.pay = { errors = [{ status = 429, means = "try-later" }] }
[hosts."api.test"]
approval = ["POST /v1/charges"]
key_header = "Idempotency-Key"
key_ttl = 86400
lookup = { url = "https://api.test/charges?k={key}", receipts = "data" }
errors = [{ status = 503, means = "try-later" }]
[hosts."api.test".routes."POST /boxes/{box}/mail"]
settle_within = 120
when = [{ arguments = { to = "ann" }, approval = true }]
lookup = { url = "https://api.test/{arguments.box}", headers = { Authorization = "${TOKEN}" }, match = ["to"] }
"""
_PARTS = [msgspec.msgpack.encode(each) for each in _RECORDS]
EXAMPLES = {
    cron_line: [b"30 2 * * SAT,SUN", b"*/20 0,30 1-3 * * *", b"0 0 L * 5#2", b"@daily"],
    duration: [b"1.5 h"],
    items: [b"1,3-5 9"],
    host_name: [b"*.api.test:8443", b"[2001:db8::1]:*", b"127.0.0.1"],
    route: [b"POST /v1/*/refund", b"PUT /boxes/{box}/mail/{id}"],
    settings_file: [_SETTINGS],
    template: [b"to {arguments.a.1.b | key} ${FUZZ_UNSET:-b} $${c}", b"2026-01-01T00:00Z", b"a@b.test; &#99;@d.test"],
    mcp_json: [rb'{"method": "tools/call", "params": {"arguments": ["\ud83d\ude00", "\\ud83d", "\ud83d"]}}'],
    backup: [framed(_PARTS), gzip.compress(framed(_PARTS), mtime=0), *_PARTS[:2]],
}


def seeds():
    return parsers.named(EXAMPLES)


def mutate(data, random):
    name, _, rest = data.partition(b"\n")
    if name == b"settings_file" and random.random() < 0.6:
        with suppress(ValueError, RecursionError):
            mutation.change(document := tomllib.loads(rest.decode()), random, EXTREMES)
            return "\n".join([name.decode(), *toml_text.lines(document)]).encode()
    return mutation.edit(data, random, WORDS)


def check(data):
    """Returns the refusal, if there was one."""
    try:
        return parsers.run(EXAMPLES, data)
    except (UsageError, Damaged, ToolError, click.BadParameter) as refusal:
        assert len(str(refusal).split()) > 3, "no reason is given"
        return refusal
