"""Contracts in `[hosts]`, with real curl against an awkward service. Effects are counted in the service's record."""

import json
import shlex

import pytest

from deadreckon.projections.decide import matching
from support.awkward_web import AwkwardWeb
from support.rig import eventually
from support.scripts import DONE, shell, use

pytestmark = pytest.mark.slow

SETTINGS = """
[hosts.localhost]
error_if = { field = "ok", equals = false }
errors = [{ status = 503, means = "try-later" }, { field = "error", equals = "no_channel", means = "not-happened" }]

[hosts.localhost.routes."POST /boxes/{box}/mail"]
settle_within = 0.3
lookup = { url = "URL/sent?box={arguments.box}&to={arguments.to}", receipts = "data", match = ["to", "subject"] }

[hosts.localhost.routes."POST /rows"]
batch = "rows"
settle_within = 0.3
lookup = { url = "URL/rows", receipts = "data", match = ["sku"] }
"""
TO = "a&b #1@example.com"
LOST, DROPPED = (1, None, None), (0, None, None)


@pytest.fixture
def web(rig):
    with AwkwardWeb() as server:
        (rig.root / "deadreckon.toml").write_text(SETTINGS.replace("URL", server.url))
        yield server


def post(web, path, **fields):
    return f"curl -sS -o /dev/null --json {shlex.quote(json.dumps(fields))} {web.url}{path}"


def mail(web, subject, **more):
    return post(web, "/boxes/main/mail", box="main", to=TO, subject=subject, **more)


def bundle_of(rig):
    rig.cli("audit", "export", "t", "--output", str(rig.root / "t.audit"))
    return (rig.root / "t.audit").read_text()


def requests(task):
    return [op["state"] for op in task["operations"] if op["tool"] == "http.write"]


def test_errors_mean_what_the_contract_says_and_their_text_stays_out_of_the_log(rig, web):
    long = {"padding": "REPLY-TEXT" * 5000}
    web.plan += [(0, 503, long), (0, 200, long | {"ok": False, "error": "no_channel"}), (1, 200, long | {"ok": True})]
    web.plan += [(1, 200, long | {"ok": False})]

    task = rig.cli(*rig.task([*[shell(post(web, "/chat", text="hi"))] * 5, DONE], tools=None), status=3).json

    assert (task["status"], requests(task)) == ("needs_decision", ["failed", "failed", "confirmed", "unknown"])
    assert web.values("text") == ["hi", "hi"]
    assert "REPLY-TEXT" not in bundle_of(rig)


def test_a_lookup_by_content_passes_over_a_look_alike_and_nothing_of_the_request_is_in_a_bundle(rig, web):
    web.add({"box": "main", "to": TO, "subject": "SUBJECT-ONE"})
    web.plan += [DROPPED, LOST]
    (rig.workspace / "send").write_text(mail(web, "SUBJECT-ONE", text="BODY-TEXT"))

    task = rig.cli(*rig.task([*[shell("sh send")] * 3, DONE], tools=None)).json

    assert (task["status"], requests(task), len(web.record)) == ("completed", ["failed", "confirmed"], 2)
    assert set(web.reads) == {"/sent?box=main&to=a%26b%20%231%40example.com"}
    bundle = bundle_of(rig)
    sought = [("subject", "subject-one"), ("to", TO)]
    unkeyed = [matching.mark(b"", sought), matching.mark(b"", "entry-1")]
    assert '"likenesses"' in bundle and "\nvalue " not in bundle
    assert [word for word in ("SUBJECT-ONE", "BODY-TEXT", "ENTRY-TEXT", "entry-2", *unkeyed) if word in bundle] == []


def test_only_the_rest_of_a_batch_passes_and_that_is_found_in_its_turn(rig, web, model):
    def rows(*skus):
        return shell(post(web, "/rows", rows=[{"sku": each} for each in skus]))

    web.plan += [(2, 500, None), (2, None, None)]
    model.script = [rows(1, 2, 3, 4), rows(1, 2, 3, 4), rows(2, 3, 4), rows(3, 4), rows(3, 4), DONE]

    task = rig.cli(*rig.task("openai:m", tools=None)).json

    assert (web.values("sku"), requests(task), task["inbox"]) == ([1, 2, 3, 4], ["failed", "confirmed"], [])
    assert "these happened: 1-2" in json.dumps(model.requests[1]["messages"])


@pytest.mark.matrix
def test_a_body_that_is_too_large_is_never_taken_for_absent(rig, web):
    (rig.workspace / "big").write_text(json.dumps({"to": TO, "subject": "s", "text": "x" * 2**20}))
    web.plan.append(DROPPED)
    send = f"curl -sS --json @big {web.url}/boxes/main/mail"

    task = rig.cli(*rig.task([shell(f"{send}; {send}"), DONE], tools=None), status=3).json

    assert (task["status"], requests(task), web.record) == ("needs_decision", ["unknown"], [])
    assert "too large" in json.dumps(task["inbox"])


def test_a_job_s_lost_form_is_found_and_a_late_duplicate_changes_the_status(rig, web):
    (settings := rig.root / "deadreckon.toml").write_text(settings.read_text().replace("0.3", "4", 1))
    web.plan += [LOST, (2, 201, {"id": "entry-2"})]
    web.lags["entry-3"] = 3
    form = f"curl -sS -d box=main -d to=x -d subject=job {web.url}/boxes/main/mail; >sent"
    wait = shell("until test -e sent; do sleep 0.05; done")
    script = [use("start_job", command=form), wait, shell(mail(web, "twice"), repeat_of="op-1"), DONE]

    def in_doubt():
        task = rig.cli("show", "t", "--json").json
        return task if task["status"] == "completed_with_doubts" else None

    rig.start(*rig.task(script, tools=None)).process.wait()

    task = eventually(in_doubt, "the last check")
    assert (requests(task), web.values("subject")) == (["confirmed", "confirmed"], ["job", "twice", "twice"])
    assert [op["duplicates"] for op in task["operations"] if op["tool"] == "http.write"] == [0, 1]
