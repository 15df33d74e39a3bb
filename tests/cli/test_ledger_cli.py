"""The ledger through the command line, with real processes and real time."""

import pytest

from support.rig import ledger
from support.scripts import DONE, call, turn, use


@pytest.mark.slow
def test_the_inbox_and_its_commands(rig, service):
    gate = service.hold("mail", "after")
    script = [
        use("keyed", text="a"),
        turn(call("approved", text="b"), call("approved", text="c")),
        use("bare", text="mail"),
        DONE,
    ]
    assert "bare declares no contract" in rig.cli(*rig.task(script, workspace=False), status=3).err
    assert "deadreckon approve t op-2" in rig.cli("inbox").out

    rig.cli("deny", "t", "op-3", "--by", "ada", "--note", "too much")
    run = rig.start("approve", "t", "op-2", "--resume")
    gate.reached()
    run.kill()

    (item,) = rig.cli("inbox", "--json").json
    assert (item["op"], item["kind"], item["age_seconds"] >= 0) == ("op-4", "unknown", True)
    assert "the lease ended with no result" in item["evidence"][0]
    assert 'effect="none"' in item["hint"]
    rig.cli("undo", "t", "op-1", "--resume", status=3)
    task = rig.cli(
        "resolve", "t", "op-4", "--as", "unknown", "--note", "no way to tell", "--resume", "--json", status=3
    ).json

    assert task["status"] == "completed_with_doubts"
    assert service.texts() == ["a", "b", "mail", "undo 1"]
    assert task["operations"][2]["reason"] == "denied by ada: too much"
    assert rig.cli("inbox", "--json").json == []


def test_a_duplicate_that_a_lookup_sees_shows_in_the_exit_status(rig, service):
    tools = rig.tools("""
from support.service_tools import find, post
@tool(effect="external")
def delivered_twice(call: Call):
    post(call, "pay")
    return post(call, "pay")
delivered_twice.lookup(find)
""")
    run = rig.cli(*rig.task([use("delivered_twice"), DONE], tools=tools, workspace=False), status=3)

    assert (run.json["status"], run.json["operations"][0]["duplicates"]) == ("completed_with_doubts", 1)
    assert "took effect 2 times" in run.err


def test_a_run_does_not_stay_for_a_verdict_that_is_further_off_than_its_wait(rig, service):
    tools = rig.tools("""
@tool(settle_within=3600)
def send():
    raise ConnectionResetError
send.lookup(lambda: [])
""")
    run = rig.cli(*rig.task([use("send"), DONE], tools=tools, workspace=False), status=4)

    assert (run.json["status"], ledger(run.json)) == ("waiting", [("send", "unknown", 1)])
    assert "deadreckon resume t" in run.err


@pytest.mark.slow
def test_threads_that_outlive_their_timeout_cause_no_second_write(rig, service):
    tools = rig.tools("""
import asyncio, threading
from support.service_tools import find, post
looks = threading.Semaphore(0)

def write_after_two_empty_looks(call, text):
    looks.acquire(), looks.acquire()
    return post(call, text)

def look(call: Call):
    found = find(call)
    if not found:
        looks.release()
    return found

@tool(settle_within=0.01, timeout=2)
def blocking(call: Call):
    return write_after_two_empty_looks(call, "sync")

@tool(settle_within=0.01, timeout=2)
async def offloading(call: Call):
    return await asyncio.to_thread(write_after_two_empty_looks, call, "async")

blocking.lookup(look), offloading.lookup(look)
""")
    task = rig.cli(*rig.task([use("blocking"), use("offloading"), DONE], tools=tools, workspace=False)).json

    assert ledger(task) == [("blocking", "confirmed", 1), ("offloading", "confirmed", 1)]
    assert service.texts() == ["sync", "async"]
