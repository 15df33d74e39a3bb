"""Several people at one task, with real processes."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import browsing
from support.scripts import DONE, shell, use

pytestmark = pytest.mark.slow

TIMES_OUT = """
from deadreckon import tool
@tool(effect="external")
def mail():
    with open(__file__ + ".sent", "a") as sent:
        sent.write("x")
    raise TimeoutError
"""


def test_a_denial_that_comes_too_late_says_so_until_it_is_dismissed(rig, service):
    rig.cli(*rig.task([use("approved", text="a"), use("approved", text="b"), DONE]), status=3)
    with browsing(rig, "inbox") as page:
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


def test_a_question_after_a_retry_has_an_empty_form_and_takes_no_earlier_answer(rig):
    tools = rig.tools(TIMES_OUT)
    rig.start("up", "--tools", tools)
    rig.cli(*rig.task([use("mail"), DONE], "--pool", "default", tools=None), status=3)
    with browsing(rig, "tasks/t/ledger") as page:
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

        again = page.request.fetch(first.value)
        assert (again.status, "is about attempt 1" in again.text()) == (409, True)
    rig.cli("resolve", "t", "op-1", "--as", "not-happened", "--retry", "--note", "as before", status=1)
    assert [each.read_text() for each in rig.root.rglob("*.sent")] == ["xx"]


def test_crashes_are_counted_and_plain_resumes_and_questions_are_not(rig, service):
    script = [shell("echo noise; echo 1 > a"), *(use("keyed", text=text) for text in "ab"), use("bare", text="c")]
    gates = [service.hold(text, "after") for text in "abc"]
    run = rig.start(*rig.task([*script, DONE]))
    with browsing(rig, "tasks?group=attention", width=360) as page:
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
