"""A mail is delivered twice, and reads lag. Whatever ran the task, something comes back to look."""

import json
import sys
import threading

import anyio
import pytest

import deadreckon
from support.awkward import Awkward
from support.rig import eventually
from support.scripts import DONE, use

pytestmark = pytest.mark.slow

LAG = 4
TOOLS = f"""
from support.awkward import Awkward

@tool(settle_within={LAG})
def send(to: str, subject: str):
    return Awkward("mail").send(to, subject=subject)

@send.lookup(match=["to", "subject"])
def sent(to: str):
    return Awkward("mail").search(to)

@program
async def child(task):
    await task.call("mail", send, to="ann", subject="hello")

@program
async def parent(task):
    await (await task.spawn("child", child)).result()
"""
BLOCK = """
import deadreckon
from tools import send

with deadreckon.connect() as client, client.task("t") as task:
    task.call("mail", send, to="ann", subject="hello")
"""


@pytest.fixture
def office(rig):
    return Awkward(rig.root / "mail").set("twice", lag=LAG)


def has_status(rig, status):
    return eventually(lambda: rig.show()["status"] == status, status, pause=1)


def test_a_run_leaves_a_process_that_finds_the_duplicate_and_leaves_the_files_alone(rig, office):
    (rig.workspace / "kept").write_text("by the task")
    run = rig.start(*rig.task([use("send", to="ann", subject="hello"), DONE], tools=rig.tools(TOOLS)))
    run.process.wait()
    (rig.workspace / "kept").unlink()

    has_status(rig, "completed_with_doubts")
    assert run.json["answer"] == "done" and [item["kind"] for item in rig.show()["inbox"]] == ["duplicate"]
    assert not list(rig.workspace.iterdir())


def test_a_late_duplicate_of_a_child_changes_its_parents_status(rig, office):
    rig.start("start", "parent", "--id", "t", "--tools", rig.tools(TOOLS)).process.wait()
    has_status(rig, "completed_with_doubts")


def test_a_script_makes_the_check_before_it_ends(rig, office):
    rig.tools(TOOLS)
    rig.launch([sys.executable, "-c", BLOCK]).wait()
    assert rig.show()["status"] == "completed_with_doubts"


@pytest.mark.anyio
async def test_a_proxy_that_ends_leaves_a_process_too(rig, office):
    from support import mcp_agent

    lookup = '{ tool = "search", arguments = { to = "{arguments.to}" }, receipts = "mails", match = "subject" }'
    toml = f"{office.table()}[mcp.mail.tools.send]\nsettle_within = {LAG}\nlookup = {lookup}\n"
    (rig.root / "deadreckon.toml").write_text(toml)
    async with mcp_agent.over_stdio(rig, "--id", "t") as agent:
        await agent.call_tool("send", {"to": "ann", "subject": "hello"})
    has_status(rig, "needs_decision")


@pytest.mark.anyio
async def test_a_late_duplicate_sends_a_notice(client, task_id, tmp_path):
    office = Awkward(tmp_path / "mail").set("twice", lag=1)

    @deadreckon.tool(settle_within=1)
    def send(to: str):
        return office.send(to, subject="hello")

    send.lookup(match="to")(lambda to: office.search(to))

    async def duplicate(engine):
        async with engine.context.bus.subscribe(f"deadreckon.notice.duplicate.{task_id}") as notices:
            listening.set()
            return json.loads((await anext(notices)).data)["op"]

    listening = threading.Event()
    heard = client._engine.run(duplicate)
    await anyio.to_thread.run_sync(listening.wait)
    async with client.task(task_id) as task:
        await task.call("mail", send, to="ann")
    assert await anyio.to_thread.run_sync(heard.result, 60) == "op-1"
