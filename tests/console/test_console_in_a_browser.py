"""Several people at one task, with real processes."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import carry_out
from support.rig import eventually
from support.scripts import DONE, shell, use, write
from support.trees import contents

pytestmark = pytest.mark.in_ci("plain")

TIMES_OUT = """
from deadreckon import tool
@tool(effect="external")
def mail():
    with open(__file__ + ".sent", "a") as sent:
        sent.write("x")
    raise TimeoutError
"""
FETCH = "([url, options]) => fetch(url, options).then(async (answer) => [answer.status, await answer.text()])"


def test_a_denial_that_comes_too_late_says_so_until_it_is_dismissed(desk, rig, service):
    rig.cli(*rig.task([use("approved", text="a"), use("approved", text="b"), DONE]), status=3)
    with desk.browsing("inbox") as page:
        held = []
        page.route("**/deny", lambda route: held.append(route))
        with page.expect_request("**/deny"):
            page.get_by_role("button", name="Deny").click()
        rig.cli("approve", "t", "op-1", "--by", "colleague", "--resume", status=3)
        expect(page.get_by_role("heading", name="op-2 approved")).to_be_visible()
        held[0].continue_()
        expect(page.get_by_role("alert")).to_have_text(re.compile("Deny was not recorded.*by colleague.*too late"))
        page.get_by_role("button", name="Dismiss").click()

        page.get_by_role("button", name="Deny").hover()
        rig.cli("approve", "t", "op-2", "--by", "colleague", "--resume")
        expect(page.get_by_role("alert")).to_contain_text("Too late: t op-2 was settled elsewhere")
    assert service.texts() == ["a", "b"]


def test_a_question_after_a_retry_has_an_empty_form_and_takes_no_earlier_answer(desk, rig):
    tools = rig.tools(TIMES_OUT)
    rig.start("up", "--tools", tools)
    rig.cli(*rig.task([use("mail"), DONE], "--pool", "default", tools=None), status=3)
    with desk.browsing("tasks/t/ledger") as page:
        page.get_by_label("try once more").check()
        page.get_by_label("What you checked").fill("   ")
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_role("alert")).to_contain_text("the note is blank")

        page.get_by_label("What you checked").fill("not in the sent folder")
        with page.expect_request("**/resolve") as first:
            page.get_by_role("button", name="Resolve").press("Enter")
        expect(page.get_by_label("Evidence")).to_contain_text("attempt 2")
        page.keyboard.press("Enter")
        expect(page.get_by_label("What you checked")).to_be_empty()
        expect(page.get_by_role("radio", checked=True)).to_have_count(0)
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.get_by_label("Decisions")).to_contain_text(
            "tester resolved it as not-happened, and asked for a retry"
        )

        sent = {"method": "POST", "headers": first.value.headers, "body": first.value.post_data}
        status, text = page.evaluate(FETCH, [first.value.url, sent])
        assert (status, "is about attempt 1" in text) == (409, True)
    rig.cli("resolve", "t", "op-1", "--as", "not-happened", "--retry", "--note", "as before", status=1)
    assert [each.read_text() for each in rig.root.rglob("*.sent")] == ["xx"]


def test_crashes_are_counted_and_plain_resumes_and_questions_are_not(desk, rig, service):
    script = [shell("echo noise; echo 1 > a"), *(use("keyed", text=text) for text in "ab"), use("bare", text="c")]
    gates = [service.hold(text, "after") for text in "abc"]
    run = rig.start(*rig.task([*script, DONE]))
    with desk.browsing("tasks?group=attention", width=360) as page:
        for gate in gates:
            gate.reached()
            run.kill()
            expect(page.get_by_role("link", name="t", exact=True)).to_be_visible()
            run = rig.start("resume", "t")
        run.wait(3)
        rig.cli("resume", "t", status=3)
        rig.cli("resolve", "t", "op-4", "--as", "happened", "--note", "it is there")
        expect(page.get_by_role("row").last).to_contain_text(re.compile("Needs a person.*will not go on by itself"))
        expect(page.get_by_text("Deciding as tester")).to_be_visible()
        rig.cli("resume", "t")
        rig.cli("undo", "t", "op-2", "--resume")

        page.get_by_role("link", name="Recoveries").click()
        expect(page.locator(".tiles dd").nth(1)).to_have_text("3")
        expect(page.locator(".tiles dd").first).to_have_text("3")
        phases = [f"{phase}: 0 of 3 failed" for phase in ("authorization", "replay", "restore")]
        phases += ["fallback: not run", "reconcile: 0 of 3 failed"]
        expect(page.get_by_role("img", name="; ".join(phases))).to_be_visible()

        page.goto(page.url.replace("recoveries", "tasks/t"))
        expect(page.locator(".marked", has_text="Recovery finished")).to_have_count(3)
        expect(page.locator(".lines time").first).to_have_text(re.compile(r"[A-Z][a-z]{2} \d\d"))
        page.get_by_role("link", name="Files").click()
        expect(page.get_by_role("list", name="Steps")).to_contain_text("op-1 shell echo noise; echo 1 > a")
        page.get_by_role("link", name="Ledger").click()
        expect(page.locator(".badge.turn")).to_have_text("Undone")
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_task_with_no_pool_is_steered_and_taken_back_from_the_page_alone(desk, rig, service):
    script = [write("a", "1"), use("keyed", text="pay"), use("bare", text="mail"), write("a", "2"), DONE]
    rig.cli(*rig.task([*script, {"text": "heard you"}]))
    with desk.browsing("tasks/t") as page:
        assert "not a valid id" in carry_out(page, "Fork", {"Id of the fork": "a b"})
        first_write = page.locator(".lines > li", has_text="Operation confirmed").last
        first_write.locator("summary").click()
        forked = carry_out(page, "Fork", {"Id of the fork": "f"}, first_write)
        assert "The fork is f" in forked and re.findall(r"Not taken back: (op-\d)", forked) == ["op-2", "op-3"]

        page.get_by_role("link", name="Ledger").click()
        ledger = page.locator(".ledger")
        assert "blank" in carry_out(page, "Mark as undone", {"What you did": " "}, ledger)
        carry_out(page, "Mark as undone", {"What you did": "recalled it"}, ledger)
        assert "waits to be resumed" in carry_out(page, "Undo", within=ledger)
        carry_out(page, "Send a message", {"Message": "one more thing"})
        carry_out(page, "Resume")
        expect(page.locator("aside")).to_contain_text("heard you")
        expect(ledger.locator(".badge.turn")).to_have_count(2)
        assert service.texts() == ["pay", "mail", "undo 1"]

        page.get_by_role("link", name="Timeline").click()
        first_write.locator("summary").click()
        expect(page.locator(".lines > li").first).to_contain_text("Lease released")
        carry_out(page, "Rewind", within=first_write)
        eventually(lambda: contents(rig.workspace) == {"a": "1"})
        eventually(lambda: [each.read_text() for each in rig.home.glob("workspaces/f/a")] == ["1"])


def test_the_three_stops_and_a_schedule_that_nothing_fires(desk, rig):
    jobs = [use("start_job", command=f"sleep {seconds}") for seconds in (601, 602)]
    rig.cli(*rig.task([*jobs, use("approved", text="pay"), DONE]), status=3)
    rig.cli("schedule", "add", "nightly", "0 3 * * *", "--", "run", "tidy up", "--model", rig.script([DONE]))
    with desk.browsing("tasks/t", width=360) as page:
        carry_out(page, "Stop job", within=page.locator(".activities li").first)
        assert not rig.running("sleep", "601") and rig.running("sleep", "602")
        assert "job-2 is still running" in carry_out(page, "Stop", {"Note": "wrong account"})
        expect(page.locator(".head")).to_contain_text("Stopped by tester: wrong account")
        carry_out(page, "Stop everything")
        expect(page.locator(".facts")).to_contain_text("Access withdrawn")
        assert not rig.running("sleep", "602")

        page.get_by_role("link", name="Schedules").click()
        expect(page.get_by_role("row").last).to_contain_text(re.compile("nightly.*Not live.*deadreckon up"))
        assert page.evaluate("document.documentElement.scrollWidth") == 360
