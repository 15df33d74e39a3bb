"""A team's console: the work is a pool's, and with a token the console is on another machine."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import carry_out, go
from support.rig import SERVICE_TOOLS, eventually
from support.scripts import DONE, use, write

PAYS = [write("a", "1"), use("keyed", text="book"), use("approved", text="pay"), DONE]


def on_pool(rig, script, *more, id="t"):
    return rig.task(script, "--pool", "default", "--from", rig.workspace, *more, id=id, tools=None, workspace=False)


def buttons(page):
    return page.locator("main").get_by_role("button")


@pytest.mark.in_ci("tokens+tls+s3")
def test_a_pools_task_is_decided_steered_and_taken_back(desk, rig, service):
    rig.start("up", "--tools", SERVICE_TOOLS).says("ready")
    rig.cli(*on_pool(rig, [*PAYS, write("b", "2"), {"text": "heard you"}]), status=3)
    with desk.browsing("tasks/t/ledger", is_remote=True) as page:
        expect(page.get_by_text("Deciding as tester")).to_be_visible()
        page.get_by_label("Note").fill("the invoice is right")
        page.get_by_role("button", name="Approve").click()
        expect(page.locator(".title")).to_contain_text("Completed")
        expect(page.get_by_label("Decisions")).to_contain_text("approved by tester: the invoice is right")

        assert "waits to be resumed" not in carry_out(page, "Undo", {"Note": "twice"}, page.locator(".ledger"))
        expect(page.get_by_role("row", name="op-2 keyed")).to_contain_text(re.compile("Undone.*tester asked.*twice"))
        carry_out(page, "Send a message", {"Message": "one more thing"})
        expect(page.locator("aside")).to_contain_text("heard you")
        assert service.texts() == ["book", "pay", "undo 1"]

        page.get_by_role("link", name="Files").click()
        page.get_by_role("list", name="Steps").locator("summary").first.click()
        expect(page.locator(".patch")).to_contain_text("+2")
        assert "The fork is f" in carry_out(page, "Fork", {"Id of the fork": "f"})

        page.get_by_role("link", name="Timeline").click()
        expect(page.locator(".lines > li").first).to_contain_text("Lease released")
        paid = page.locator(".lines > li", has_text=re.compile("Operation confirmed.*op-3"))
        paid.locator("summary").click()
        carry_out(page, "Rewind", within=paid)
        expect(page.get_by_label("Timeline")).to_contain_text("b (removed)")
        eventually(lambda: sorted(each.name for each in rig.home.glob("workspaces/[tf]/[ab]")) == ["a", "a", "b"])

        carry_out(page, "Resume")
        expect(page.locator(".title")).to_contain_text("Completed")
    assert service.texts() == ["book", "pay", "undo 1"]


def test_the_three_stops_reach_a_pools_worker(desk, rig):
    rig.start("up", "--tools", SERVICE_TOOLS).says("ready")
    jobs = [use("start_job", command=f"sleep {seconds}") for seconds in (601, 602)]
    rig.cli(*on_pool(rig, [*jobs, use("approved", text="pay"), DONE]), status=3)
    with desk.browsing("tasks/t", is_remote=True) as page:
        carry_out(page, "Stop job", within=page.locator(".activities li").first)
        assert not rig.running("sleep", "601") and rig.running("sleep", "602")
        assert "job-2 is still running" in carry_out(page, "Stop", {"Note": "wrong account"})
        carry_out(page, "Stop everything")
        assert not rig.running("sleep", "602")
        go(page, "tasks")
        expect(page.get_by_role("row").last).to_contain_text(re.compile("Stopped.*stopped by tester"))


def test_each_role_sees_only_its_controls_and_is_told_why(desk, rig, service):
    rig.start("up", "--tools", SERVICE_TOOLS).says("ready")
    tokens = {role: desk.token(f"may-{role}", role) for role in ("submit", "approve", "audit")}
    owner = {"DEADRECKON_TOKEN": tokens["submit"]}
    rig.cli(*on_pool(rig, PAYS), env=owner, status=3)
    rig.cli(*on_pool(rig, [DONE], id="other"))
    rig.cli("schedule", "add", "yearly", "@yearly", "--", "run", "tidy", "--model", rig.script([DONE]), env=owner)

    with desk.browsing("tasks/t/ledger", token=tokens["audit"], is_remote=True) as page:
        expect(page.get_by_text("Reading as may-audit (audit)")).to_be_visible()
        expect(page.locator("aside")).to_contain_text("needs the role approve. The token of may-audit has: audit.")
        expect(buttons(page)).to_have_count(0)
        page.get_by_role("link", name="Schedules").click()
        expect(page.get_by_role("row", name="yearly")).to_be_visible()
        expect(buttons(page)).to_have_count(0)
        page.get_by_role("link", name="Recoveries").click()
        expect(page.get_by_text("No recoveries in this span")).to_be_visible()

    with desk.browsing("tasks", token=tokens["submit"], is_remote=True) as page:
        expect(page.locator(".tasks a.id")).to_have_text(["t"])
        go(page, "tasks/t/ledger")
        expect(buttons(page)).to_have_text(["Send a message", "Rewind", "Fork", "Stop", "Stop everything"])
        assert "is taken, and not by may-submit" in carry_out(page, "Fork", {"Id of the fork": "other"})
        page.get_by_role("link", name="Report").click()
        expect(page.locator(".findings").nth(1)).to_contain_text("op-2")
        page.get_by_role("link", name="Schedules").click()
        carry_out(page, "Remove", within=page.get_by_role("row", name="yearly"))
        expect(page.get_by_text("No schedules")).to_be_visible()

    with desk.browsing("tasks/t/ledger", token=tokens["approve"], is_remote=True) as page:
        expect(page.get_by_text("Deciding as may-approve (approve)")).to_be_visible()
        expect(buttons(page)).to_have_text(["Stop", "Stop everything", "Approve", "Deny", "Undo"])
        expect(page.get_by_role("link", name="Recoveries")).to_have_count(0)
        page.get_by_role("link", name="Files").click()
        page.get_by_role("list", name="Steps").locator("summary").first.click()
        expect(page.get_by_role("alert")).to_contain_text("needs the role audit")

        rig.cli("token", "revoke", "may-approve")
        expect(page.locator(".banner")).to_contain_text("revoked")
    assert service.texts() == ["book"]


def test_a_revoked_token_is_not_taken_for_a_wrong_link(desk, rig, service):
    rig.cli(*rig.task(PAYS), status=3)
    with desk.browsing("inbox", token=desk.token("leaver", "approve")) as page:
        expect(page.get_by_text("Deciding as leaver")).to_be_visible()
        rig.cli("token", "revoke", "leaver")
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_role("alert")).to_contain_text("This token was revoked")
        page.get_by_role("link", name="Schedules").click()
        expect(page.locator(".empty")).to_contain_text("This token was revoked")
    assert rig.show()["status"] == "needs_decision"
