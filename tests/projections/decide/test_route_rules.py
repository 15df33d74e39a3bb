"""What `[hosts]` makes of one request and its reply, and what a change that the task could have made leaves of that."""

import json
import tomllib
from pathlib import Path

import pytest

from deadreckon.config.hosts import in_policy
from deadreckon.projections.decide import answers, hosts, request_terms, tightening
from deadreckon.schemas.gateway import Address, Answered, Sending
from deadreckon.schemas.values import HostLookup, Policy
from deadreckon.services.executor import host_lookup, request_arguments, request_records
from deadreckon.tools.definition import Uncertain

API, FORM = Address("api.example.com:443"), "application/x-www-form-urlencoded"
HOST, MAIL = '[hosts."api.example.com"]\n', '[hosts."api.example.com".routes."POST /mail"]\n'
LOOKUP = 'lookup = { url = "https://api.example.com/sent", match = ["to"] }\n'


def policy(text):
    return in_policy(Policy(), tomllib.loads(text).get("hosts", {}), Path("deadreckon.toml"))


def sending(body="{}", target="POST /mail", kind=FORM):
    method, path, query = target.replace("?", " ").split(" ")[:3] + [""] * ("?" not in target)
    data = body if body is None else body.encode()
    return Sending(API, "https", method, path, "d", 1, query=query.encode(), body=data, content_type=kind)


def write(rules, *request):
    return request_records.recordable(sending(*request), rules, b"secret", lambda _: False)


def terms(rules, *request):
    return request_terms.of(rules, write(rules, *request))


def verdict(rules, status, reply="", **more):
    outcome = answers.outcome(rules, write(rules), Answered("op-1", 1, status, reply.encode(), **more))
    assert "TOKEN" not in outcome.value
    return "done" if outcome.already_done else outcome.kind


ERRORS = f"""{HOST}error_if = {{ field = "ok", equals = false }}
errors = [{{ status = 503, means = "try-later" }}, {{ status = 422, means = "unknown" }},
  {{ field = "error", equals = "no_channel", means = "not-happened" }}, {{ status = 429, means = "try-later" }}]
{MAIL}errors = [{{ status = 503, text = "queued", means = "unknown" }}, {{ text = "already", means = "already-done" }}]
"""


@pytest.mark.parametrize(
    ("status", "reply", "expected"),
    [
        (503, "TOKEN", "refusal"),
        (503, "it is Queued, TOKEN", "error"),
        (500, "TOKEN", "error"),
        (422, "", "error"),
        (404, "", "refusal"),
        (409, "already sent, TOKEN", "done"),
        (200, '{"ok": true, "note": "already"}', "receipt"),
        (200, '\ufeff{"ok": false, "error": "TOKEN"}', "error"),
        (200, '{"ok": false, "error": "no_channel"}', "refusal"),
        (200, '{"ok": false, "status": 429}', "refusal"),
        (204, "", "receipt"),
        (None, "", "error"),
    ],
)
def test_a_route_s_rules_come_before_the_host_s_and_those_before_the_status(status, reply, expected):
    assert verdict(policy(ERRORS), status, reply) == expected


@pytest.mark.parametrize("lack", [{"is_whole": False}, {"broke_off": True, "problem": "cut"}])
def test_a_reply_that_is_not_whole_settles_nothing_that_its_body_could_decide(lack):
    assert [verdict(policy(ERRORS), status, '{"a": 1', **lack) for status in (200, 503)] == ["error", "error"]
    by_status = policy(
        HOST + 'errors = [{ status = 400, text = "x", means = "unknown" }, { status = 503, means = "try-later" }]'
    )
    assert [verdict(by_status, status, **lack) for status in (200, 503, 400)] == ["receipt", "refusal", "error"]


def test_already_done_does_not_confirm_a_batch():
    assert verdict(policy(ERRORS + 'batch = "rows"'), 409, "already") == "error"


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (['{"to": "a"}', "POST /r/x%2Fy/mail?dry=1"], {"to": "a", "dry": "1", "repo": "x/y"}),
        (
            ["to=a+b%40c&m[n]=1&l[]=x&r[0][a]=1&r[1][a]=2"],
            {"to": "a b@c", "m": {"n": "1"}, "l": ["x"], "r": [{"a": "1"}, {"a": "2"}]},
        ),
        (["\ufeff [1]"], {"body": [1]}),
        (["to=a&to=b"], {"to": ["a", "b"]}),
        (["to=a&cc=b", "POST /mail?to=c"], {"cc": "b"}),
        ([""], {}),
        *[
            ([each], None)
            for each in (None, '{"to": ', '{"a": 1, "a": 2}', "to=%FF", "words", "a=1&a[b]=2", "[" * 9999)
        ],
        (["--x\r\nname=to", "POST /mail", "multipart/form-data"], None),
    ],
)
def test_a_request_s_arguments(request_, expected):
    given = request_records.arguments_of(sending(*request_), ("POST /r/{repo}/mail",))
    assert (given and given.values) == expected


def test_only_the_fields_that_the_contract_names_are_kept():
    values = {"card": "4242", "m": {"to": "a", "pin": 1}, "rows": [{"sku": 1, "note": "x"}, {"note": "y"}]}
    kept = request_arguments.named(values, {"key", "arguments.m.to", "item.sku"}, "rows")
    assert kept == {"m": {"to": "a"}, "rows": [{"sku": 1}, {}]}


def test_a_value_in_a_lookup_s_url_stays_a_value(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "t")
    lookup = HostLookup(url="https://shop/{arguments.a}/x?q={arguments.a}&n={arguments.n}&t=${SHOP_TOKEN}")
    encoded = "%40evil%2F..%3F%23%26%24%7BSHOP_TOKEN%7D%20%C3%A9"
    url = host_lookup.url_of(lookup, {"arguments": {"a": "@evil/..?#&${SHOP_TOKEN} é", "n": True}})
    assert url == f"https://shop/{encoded}/x?q={encoded}&n=true&t=t"
    for value in ("..", "", None, ["a"]):
        with pytest.raises(Uncertain, match=r"no plain value for \{arguments.a\}"):
            host_lookup.url_of(lookup, {"arguments": {"a": value, "n": 1}})


def test_a_named_segment_is_one_segment_and_the_log_s_path_need_not_show_it():
    rules = policy('[hosts."api.example.com".routes."POST /hooks/{id}"]\nidempotent = true')
    assert [terms(rules, "", f"POST {path}").is_idempotent for path in ("/hooks/1/", "/hooks/1/fire")] == [True, False]
    rules = policy('[hosts."api.example.com".routes."POST /hooks/xq7zk2vb9wp4jt6m"]\nidempotent = true')
    recorded = write(rules, "", "POST /hooks/xq7zk2vb9wp4jt6m")
    assert ("xq7" in recorded.path, request_terms.of(rules, recorded).is_idempotent) == (False, True)


CASES = f"""{HOST}key_header = "Key"
{MAIL}{LOOKUP}settle_within = 5
when = [{{ arguments.via = "a", key_ttl = 60 }}, {{ arguments.via = "b", idempotent = true, settle_within = 90 }},
  {{ arguments.via = "c", lookup = false }}, {{ arguments.dry = true, effect = "none" }},
  {{ arguments.audience = ["public", "press"], approval = true }}]
"""
WEAKEST = None, False, None, False, False, True


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (["{}"], (None, True, 5, False, False, False)),
        (["via=A"], (60, True, 5, False, False, False)),
        (['{"via": "b"}'], (3600, True, 90, True, False, False)),
        (["", "POST /mail?via=c"], (None, False, None, False, False, False)),
        (["dry=true"], (None, False, None, False, True, False)),
        (["dry=true&audience=press"], (None, False, None, False, False, True)),
        ([None], WEAKEST),
        (["audience=team&audience=press&via=a"], WEAKEST),
        (["audience=team&dry=true", "POST /mail?audience=press"], WEAKEST),
    ],
)
def test_cases_and_in_doubt_the_weakest(request_, expected):
    rules = policy(CASES)
    found = terms(rules, *request_)
    promised = found.contract.key_ttl, found.contract.lookup, found.contract.settle_within
    assert (*promised, found.is_idempotent, found.only_reads, write(rules, *request_).needs_approval) == expected


def test_a_case_that_came_after_the_request_may_hold_for_it():
    earlier = write(policy(MAIL + LOOKUP), "audience=team")
    assert (hosts.needs_approval(policy(CASES), earlier), request_terms.of(policy(CASES), earlier).lookup) == (
        True,
        None,
    )


def test_a_key_s_lifetime_means_nothing_if_no_key_is_sent():
    assert terms(policy(MAIL + "when = { arguments.a = 1, key_ttl = 60 }"), "a=1").contract.key_ttl is None


def test_a_route_that_may_need_approval_guards_its_host_and_no_case_lifts_the_host_s_own():
    assert hosts.is_guarded(policy(CASES))
    assert hosts.contract(policy(CASES), API).approval == ("POST /mail",)
    excused = MAIL + "approval = true\nwhen = { arguments.a = 1, approval = false }\n"
    assert [write(policy(excused), body).needs_approval for body in ("a=1", "a=2", None)] == [False, True, True]
    assert write(policy(HOST + "approval = true\n" + excused), "a=1").needs_approval


def behaviour(rules):
    """Each entry is true if it spares a question."""
    found = []
    for body in ('{"to": "a", "rows": [1]}', '{"a": 1}'):
        its, recorded = terms(rules, body), write(rules, body)
        found += [
            its.contract.key_ttl,
            its.lookup,
            its.contract.settle_within,
            its.only_reads,
            not recorded.needs_approval,
        ]
        found += [hosts.is_idempotent(rules, write(rules, body, "PUT /mail"))]
    return found + [verdict(rules, status, '{"ok": false}') != "error" for status in (200, 422, 500)]


SIGN, PUT = 'error_if = { field = "ok", equals = false }\n', MAIL.replace("POST", "PUT")
WIDE = '[hosts."*.example.com"]\n'
NO_LOOKUP = WIDE + 'key_header = "K"\nlookup.url = "https://a/{key}"\nroutes."POST /*".lookup = false\n'
LOOSENINGS = [
    *[
        ("", table + f'errors = {{ status = 500, means = "{means}" }}')
        for table in (HOST, MAIL)
        for means in ("not-happened", "try-later", "already-done")
    ],
    *[(table + each, "") for table in (HOST, MAIL) for each in (SIGN, 'errors = { status = 422, means = "unknown" }')],
    (HOST + SIGN, HOST + SIGN.replace("ok", "never")),
    (HOST + SIGN, HOST + SIGN + MAIL + SIGN.replace("ok", "never")),
    (WIDE + SIGN, WIDE + SIGN + HOST + SIGN.replace("ok", "never")),
    ("", MAIL + "idempotent = true"),
    (PUT + "idempotent = false", ""),
    (PUT + "when = { arguments.a = 1, idempotent = false }", PUT),
    ("", MAIL + LOOKUP),
    (MAIL + LOOKUP, MAIL + LOOKUP + "settle_within = 1"),
    (HOST + 'key_header = "K"\n', HOST + 'key_header = "K"\n' + MAIL + "key_ttl = 60"),
    (MAIL + LOOKUP + "when = { arguments.a = 1, lookup = false }", MAIL + LOOKUP),
    *[("", MAIL + f"when = {{ arguments.a = 1, {each} }}") for each in ('effect = "none"', "idempotent = true")],
    (MAIL + "approval = true", ""),
    (MAIL + "approval = true", MAIL + "approval = true\nwhen = { arguments.a = 1, approval = false }"),
    (MAIL + "when = { arguments.a = 1, approval = true }", MAIL + "when = { arguments.a = 2, approval = true }"),
    (NO_LOOKUP, NO_LOOKUP + MAIL + SIGN),
]


@pytest.mark.parametrize(("old", "new"), LOOSENINGS)
def test_a_change_that_the_task_could_have_made_spares_no_question(old, new):
    def gains(rules):
        return [bool(now) and not then for then, now in zip(behaviour(policy(old)), behaviour(rules), strict=True)]

    kept = tightening.policy(policy(old), policy(new), ())

    assert (any(gains(policy(new))), any(gains(kept))) == (True, False)
    assert tightening.policy(kept, policy(new), ()) == kept != policy(new)


@pytest.mark.parametrize(
    "change", [("/sent", "/none"), ('["to"]', '["cc"]'), ("match", 'id = "x", match'), ("match", 'time = "t", match')]
)
def test_a_changed_lookup_is_withheld(change):
    assert terms(tightening.policy(policy(MAIL + LOOKUP), policy(MAIL + LOOKUP.replace(*change)), ())).lookup is None


def test_a_batch_stays_one():
    for new in ("", MAIL + 'batch = "other"'):
        kept = tightening.policy(policy(MAIL + 'batch = "rows"'), policy(new), ())
        assert len(write(kept, json.dumps({"rows": [1, 2], "other": [3]})).items) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (CASES, CASES),
        (MAIL + LOOKUP, MAIL + LOOKUP + "when = { arguments.a = 1, approval = true }"),
        (MAIL + LOOKUP, MAIL + LOOKUP + PUT + "approval = true"),
        ("", HOST + SIGN + 'errors = { status = 422, means = "unknown" }'),
        (MAIL + "idempotent = true", ""),
    ],
)
def test_a_change_of_a_route_that_only_tightens_is_in_force_at_once(old, new):
    assert tightening.policy(policy(old), policy(new), ()) == policy(new)
