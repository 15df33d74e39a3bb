"""Finding a task, what it cost, and the inbox's items that have no form."""

import re

from playwright.sync_api import expect

from support.browser import carry_out, go
from support.scripts import DONE, use


def test_a_search_finds_each_word_and_a_task_shows_what_it_cost(desk, rig, model):
    model.script = [{"text": "done", "usage": {"input": 10_000, "output": 1000}}]
    prompts = {"mail-1": "Send the report", "long": "word " * 2000 + "Straße", "other": "Mail the invoice"}
    for task, prompt in prompts.items():
        cost = rig.cli("run", prompt, "--id", task, "--model", "openai:gpt-5.5", "--json").json["cost"]
    with desk.browsing("tasks") as page:
        for words, found in (("mail report", "mail-1"), ("strasse", "long"), (" mail-1", "mail-1"), ("invo", "other")):
            page.get_by_role("searchbox").clear()
            expect(page.locator(".tasks a.id")).to_have_count(3)
            page.get_by_role("searchbox").press_sequentially(words)
            expect(page.locator(".tasks a.id")).to_have_text([found])
            expect(page.get_by_role("searchbox")).to_have_value(words)
        page.get_by_role("link", name="other").click()
        assert 0 < cost < 1
        expect(page.locator(".facts")).to_contain_text(f"Tokens10,000 in, 1,000 outCost${cost:.4f}")


def test_an_approved_task_with_no_worker_comes_first_and_is_resumed_from_the_inbox(desk, rig, service):
    rig.cli(*rig.task([use("approved", text="pay"), DONE]), status=3)
    with desk.browsing("inbox") as page:
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_role("heading", name="It will not go on by itself")).to_be_visible()
        rig.cli(*rig.task([DONE], id="later", workspace=False))
        go(page, "tasks")
        expect(page.locator(".tasks a.id")).to_have_text(["t", "later"])
        expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile("Needs a person.*no worker has it"))
        go(page, "inbox")
        carry_out(page, "Resume", within=page.get_by_role("article"))
        expect(page.get_by_text("Nothing needs a person")).to_be_visible()
        go(page, "tasks/t")
        expect(page.locator(".title")).to_contain_text("Completed")
    assert service.texts() == ["pay"]


def test_a_schedule_that_loses_runs_is_in_the_inbox_until_it_is_removed(desk, rig):
    rig.cli("schedule", "add", "often", "* * * * * *", "--", "run", "tidy up", "--model", rig.script([DONE]))
    with desk.browsing("inbox", width=360) as page:
        expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox1")
        [item] = rig.cli("inbox", "--json").json
        expect(page.locator("article .about p")).to_have_text([item["text"]], ignore_case=True)
        expect(page.locator("article code")).to_have_text(item["commands"])
        for width in (700, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        page.get_by_role("link", name="schedule often").click()
        carry_out(page, "Remove", within=page.get_by_role("row", name="often"))
        expect(page.get_by_text("No schedules")).to_be_visible()
        expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox")
    assert rig.cli("schedule", "list", "--json").json == []
