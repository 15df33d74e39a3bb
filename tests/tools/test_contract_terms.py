"""What errors, listings and mistyped terms come to."""

import io
from datetime import UTC, datetime
from email.message import Message
from types import SimpleNamespace
from urllib.error import HTTPError

import httpx2
import pytest
from botocore.exceptions import ClientError

from deadreckon import Call, tool
from deadreckon.config import settings
from deadreckon.errors import ToolError, UsageError
from deadreckon.projections.decide import cases, error_meanings, matching, placeholders, receipts
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.decide.error_meanings import Reply
from deadreckon.services.executor import replies

RULES = [
    {"status": 429, "means": "try-later"},
    {"field": "error.code", "equals": ["card_declined", 7], "means": "not-happened"},
    {"status": [400, 409], "text": "Already  refunded", "means": "already-done"},
    {"status": 422, "means": "unknown"},
    {"status": "4xx", "means": "not-happened"},
]


def made(**terms):
    def act(to: str, rows: list[dict], tags: set[str], mode: str = "live"):
        pass

    return tool(**terms)(act)


def by_httpx(status, body, **headers):
    request = httpx2.Request("POST", "http://localhost/")
    try:
        httpx2.Response(status, json=body, headers=headers, request=request).raise_for_status()
    except httpx2.HTTPStatusError as error:
        return error


def by_urllib(status):
    (headers := Message())["Retry-After"] = "9"
    return HTTPError("http://localhost/", status, "", headers, io.BytesIO())


@pytest.mark.parametrize(
    ("error", "kind", "pause"),
    [
        (by_httpx(429, {}, **{"Retry-After": "7"}), "refusal", 7),
        (by_httpx(429, {"error": {"retry_after_seconds": 3}}), "refusal", 3),
        (by_httpx(429, {}, **{"Retry-After": "soon"}), "refusal", 0),
        (by_httpx(500, {"error": {"code": "CARD_DECLINED"}}), "refusal", None),
        (by_httpx(409, {"message": "it was already refunded"}), "done", None),
        (by_httpx(409, {"message": "another request is in flight"}), "error", None),
        (by_httpx(408, {}), "error", None),
        (by_httpx(422, {}), "error", None),
        (by_httpx(502, {"status": 404}), "error", None),
        (by_urllib(429), "refusal", 9),
        (ClientError({"ResponseMetadata": {"HTTPStatusCode": 403}}, "Put"), "refusal", None),
        (RuntimeError({"error": {"status": "404"}}), "refusal", None),
        (RuntimeError("409 already refunded"), "done", None),
        (TimeoutError("400 ms have passed"), "error", None),
        (ConnectionResetError(104, "reset"), "error", None),
    ],
)
def test_an_exception_is_read_as_its_library_carries_the_answer(error, kind, pause):
    outcome = replies.interpreted(made(errors=RULES).contract, Outcome("error", "raised", raised=error))
    assert ("done" if outcome.already_done else outcome.kind, outcome.retry_after) == (kind, pause)


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("429 Too Many Requests", 429),
        ("Error executing tool pay: 400 Bad Request", 400),
        ("Request failed with status code 404", 404),
        ("HTTP/1.1 503", 503),
        ("400 rows were written before the disk failed", None),
        ("the charge of 400 failed halfway", None),
        ("timeout: 450", None),
        ("HTTP 500 after a try that got HTTP 429", None),
        ("saved, but indexing of 'Login returns HTTP 429' timed out", None),
        ("GitHub API error: 403 Forbidden", 403),
        ("Client error '404 Not Found' for url", 404),
        ("404.5 is the balance", None),
    ],
)
def test_only_what_is_plainly_a_status_counts_as_one(text, status):
    assert error_meanings.status_of(Reply(text)) == status


def test_an_error_that_repeats_the_callers_json_or_follows_a_redirect_fits_no_rule():
    assert error_meanings.data_in('Error executing tool pay: 404 Not Found: {"status": 404}') == {"status": 404}
    assert isinstance(error_meanings.data_in('saved, but could not index {"status": 404}'), str)
    (error := by_httpx(429, {})).response.history = [httpx2.Response(303)]
    assert replies.interpreted(made(errors=RULES).contract, Outcome("error", "raised", raised=error)).kind == "error"


@pytest.mark.parametrize(
    ("tags", "approval", "key_ttl"),
    [
        (["public"], True, 60),
        (["Press", "public"], True, 60),
        (["team", "public"], True, None),
        (["team"], False, None),
    ],
)
def test_a_case_that_fits_a_part_of_a_list_only_tightens(tags, approval, key_ttl):
    when = [{"arguments": {"tags": ["public", "press"]}, "approval": True, "key_ttl": 60}]
    contract = cases.for_arguments(made(when=when).contract, {"tags": tags})
    assert (contract.approval, contract.key_ttl) == (approval, key_ttl)


@pytest.mark.parametrize(
    ("lookup", "words"),
    [
        ('tool = "list", match = ["to", "subjet"]', "no argument subjet"),
        ('tool = "send", match = "to"', "action itself"),
    ],
)
def test_a_slip_in_a_servers_lookup_is_refused(tmp_path, lookup, words):
    from mcp import types

    from deadreckon.mcp.contracts import make_tool

    described = types.Tool(name="send", input_schema={"type": "object", "properties": {"to": {}, "subject": {}}})
    with pytest.raises(ToolError, match=words):
        make_tool("s", read(tmp_path, f"[mcp.s.tools.send]\nlookup = {{ {lookup} }}"), described, None)


def test_no_rule_reads_a_result_that_is_no_error():
    contract = made(errors=RULES, error_if={"field": "ok", "equals": False}).contract
    kinds = [
        replies.interpreted(contract, Outcome("receipt", value)).kind
        for value in ({"status": 404}, {"ok": True, "status": 404}, '{"ok": false, "status": 404}', {"ok": False}, b"")
    ]
    assert kinds == ["receipt", "receipt", "refusal", "error", "receipt"]


@pytest.mark.parametrize(
    ("ours", "theirs", "is_same"),
    [
        ("Hello  World\n", "hello world", True),
        ("42.50", 42.5, True),
        (100, 100.0, True),
        ("b@x.org; A@x.org", ["a@x.org", "b@x.org"], True),
        ({"a": 1, "b": [2]}, {"b": 2, "a": "1"}, True),
        ("Re\u0301sume\u0301", "R\u00e9sum\u00e9", True),
        ("Q&A", "Q&amp;A", True),
        ("2027-01-15T12:00:00Z", "2027-01-15 13:00:00.000+01:00", True),
        ("007", 7, False),
        (100, 1, False),
        ("yes, no", "no, yes", False),
    ],
)
def test_values_that_a_service_gives_back_for_each_other(ours, theirs, is_same):
    assert (placeholders.comparable(ours) == placeholders.comparable(theirs)) == is_same


NOON = datetime(2027, 1, 15, 12, 0, 30, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("stamp", "verdict"),
    [
        (int(NOON), "receipt"),
        (NOON * 1000 + 400, "receipt"),
        ("2027-01-15T13:00:31+01:00", "receipt"),
        ("Fri, 15 Jan 2027 12:00:31 GMT", "receipt"),
        ("2027-01-14T12:00:31Z", "absent"),
        ("2027-01-10", "absent"),
        ("2027-01-15", "doubt"),
        ("2027-01-15T04:00:31", "doubt"),
        (NOON - 20, "doubt"),
        (NOON + 86_400, "doubt"),
        (12.5, "doubt"),
        ("just now", "doubt"),
        (None, "doubt"),
    ],
)
def test_with_no_earlier_listing_only_a_time_that_is_clear_decides(stamp, verdict):
    act = made(settle_within=10)
    act.lookup(match="to", time="at")(by_key)
    attempt = SimpleNamespace(contract=act.contract, over_at=NOON + 1)
    op = SimpleNamespace(earlier=None, sent_since=NOON + 0.4, attempts=[attempt])
    search = matching.search(act.listing, {"key": "k", "arguments": {"to": "ann"}}, None)
    found = receipts.sift(op, search, [{"id": 1, "to": "ann", "at": stamp}], [])
    assert ("receipt" if found.receipts else "doubt" if found.doubt else "absent") == verdict


def by_key(call: Call):
    pass


@pytest.mark.parametrize(
    ("terms", "lookup", "function", "words"),
    [
        ({"errors": [{"means": "not-happened"}]}, {}, by_key, "would fit every answer"),
        ({"errors": [{"status": 400, "means": "failed"}]}, {}, by_key, "not-happened, try-later"),
        ({"errors": [{"status": 400, "txt": "x", "means": "unknown"}]}, {}, by_key, "txt"),
        ({"errors": [{"status": -32602, "means": "unknown"}]}, {}, by_key, "use field and equals"),
        ({"batch": "row"}, {}, by_key, "no argument row"),
        ({"batch": "tags"}, {}, by_key, "is no list"),
        ({"batch": "rows"}, {}, by_key, "tell its items apart"),
        ({"batch": "rows"}, {"match": {"to": "{arguments.to}"}}, by_key, "tell its items apart"),
        ({"when": [{"arguments": {"mood": "x"}, "approval": True}]}, {}, by_key, "no argument mood"),
        ({"when": [{"approval": True}]}, {}, by_key, "A case has arguments"),
        ({"effect": "none", "when": [{"arguments": {"to": "x"}, "key_ttl": 5}]}, {}, by_key, "means nothing"),
        ({}, {}, lambda: [{}], "could match anything"),
        ({}, {"match": []}, by_key, "could match anything"),
        ({}, {"match": {"state": "sent"}}, by_key, "could match anything"),
        ({}, {"time": "at"}, by_key, "could match anything"),
        ({}, {"match": ["too"]}, by_key, "match: it has no argument too"),
        ({}, {"match": {"to": "{ arguments.to }", "m": "{arguments.mode}"}}, by_key, "cannot read to"),
        ({}, {"match": {"to": "{{arguments.to}}"}}, by_key, "cannot read to"),
        ({}, {"match": {"to": "arguments.to", "m": "{arguments.mode}"}}, by_key, "cannot read to"),
        ({}, {"match": "to,mode"}, by_key, "cannot read to,mode"),
        ({}, {"match": {"to": "{item}"}}, by_key, "there is no {item}"),
        ({}, {"match": "to", "since": "at"}, by_key, "since"),
    ],
)
def test_a_term_that_makes_no_sense_is_refused_with_the_cause(terms, lookup, function, words):
    with pytest.raises(ToolError, match=words):
        made(**terms).lookup(**lookup)(function)


def read(tmp_path, toml):
    (path := tmp_path / "deadreckon.toml").write_text(f'[mcp.s]\ncommand = "s"\n{toml}')
    return settings.read_file(path)["mcp"]["s"]


def test_toml_and_python_give_the_same_contract(tmp_path):
    from deadreckon.mcp.contracts import stated_tools

    toml = """
    Errors = { Status = "4XX", Means = "Not Happened" }
    [mcp.s.tools.act]
    batch = "rows"
    idempotent = true
    [[mcp.s.tools.act.errors]]
    status = 429
    means = "try_later"
    retry-after = 5
    [[mcp.s.tools.act.when]]
    arguments.to = ["a", "b"]
    approval = true
    """
    rules = [{"status": 429, "means": "try-later", "retry_after": 5}, {"status": "4XX", "means": "not-happened"}]
    ours = made(batch="rows", idempotent=True, errors=rules, when=[{"arguments": {"to": ["a", "b"]}, "approval": True}])
    assert stated_tools("s", read(tmp_path, toml))["s_act"].contract == ours.contract


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('errors = [{ status = 429, meens = "try-later" }]', "Did you mean means"),
        ('errors = { 429 = "try-later" }', "The settings are: status"),
        ('errors = [{ status = 429, means = "retry" }]', "A rule is like"),
        ("[mcp.s.tools.t]\nwhen = [{ arguments = { a = 1 }, key_ttl = 5 }]", "gets no key"),
        ('[mcp.s.tools.t]\nwhen = [{ platform = "x", approval = true }]', "no setting 'platform'"),
    ],
)
def test_a_mistyped_table_is_refused_with_the_remedy(tmp_path, toml, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, toml)
