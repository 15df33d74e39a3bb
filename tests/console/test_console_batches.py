from pathlib import Path

import pytest

import support
from support.awkward import Awkward
from support.scripts import DONE, use

TOOLS = """
import sys

sys.path.insert(0, {folder!r})
from awkward import Awkward

from deadreckon import tool


@tool(batch="mails", error_if=dict(field="ok", equals=False))
def send_many(mails: list[dict]):
    return Awkward({record!r}).send_many(mails)
"""


@pytest.mark.in_ci("plain")
def test_a_browser_says_which_items_of_a_batch_happened_and_only_the_rest_is_sent(desk, rig, tmp_path):
    from playwright.sync_api import expect

    office = Awkward(tmp_path / "mail").set("half")
    tools = rig.tools(TOOLS.format(folder=str(Path(support.__file__).parent), record=str(office.folder)))
    mails = [{"to": "ann@example.com", "subject": subject} for subject in ("<b>a</b>", "b", "c", "d")]
    rig.cli(*rig.task([use("send_many", mails=mails), DONE], tools=tools, workspace=False), status=3)

    with desk.browsing("tasks") as page:
        page.get_by_role("link", name="Inbox").click()
        page.get_by_label("send the rest").check()
        page.get_by_label("What you checked").fill("two are in the sent folder")
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_role("alert")).to_contain_text("Tick some of the items")
        for subject in ("<b>a</b>", '"b"'):
            page.get_by_role("checkbox", name=subject).check()
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_text("resolve is recorded")).to_be_visible()

    rig.cli("resume", "t")
    assert (office.effects, office.requests[1]) == ([each["subject"] for each in mails], {"mails": mails[2:]})
