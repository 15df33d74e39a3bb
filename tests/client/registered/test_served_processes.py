"""Registered programs in real workers, which are really killed."""

import json
import signal
import sys

import pytest

from deadreckon.schemas import limits
from support.each_event import OF_RECOVERY
from support.rig import SUPPORT, eventually, ledger

PROGRAMS = SUPPORT / "served_programs.py"
HUB = ("serve", "nats", "reconciler", "projector")
WORKER = ("serve", "control", "agent", "executor", "snapshotter", "--tools", PROGRAMS)


def start(program, *more, id="t", **arguments):
    return ["start", program, "--id", id, "--tools", PROGRAMS, "--args", json.dumps(arguments), "--json", *more]


def in_pool(program, **arguments):
    return start(program, "--pool", "default", "--detach", **arguments)


def kill_at_each_event(rig, commands):
    """The worker has control too, which makes children. Nothing is restarted but the worker's process."""
    rig.start(*HUB).says("ready")
    control = rig.start("serve", "control").says("ready")
    for command in commands:
        rig.cli(*command)
    follower = rig.start("events", "t", "--follow").says("task_submitted")
    follower.process.send_signal(signal.SIGSTOP)  # or it would start a control of its own
    control.kill()
    (kills := rig.root / "kills").touch()
    while True:
        worker = rig.launch([sys.executable, "-m", "support.each_event", kills, *WORKER])
        worker.wait(-signal.SIGKILL)
        if kills.read_text().splitlines()[-1].startswith("t after:exchange_closed"):
            return [line.split()[:2] for line in kills.read_text().splitlines()]


@pytest.mark.matrix
def test_a_program_that_is_killed_at_each_of_its_events_finishes_by_itself(rig, service):
    sends = [("send", "t", text, "--topic", "ci", "--message-id", text) for text in ("red", "green", "red")]
    kills = kill_at_each_event(rig, [in_pool("release", version="7"), *sends])

    task = rig.show()
    assert (task["status"], task["result"]) == ("completed", ["red", "green", 1])
    assert sorted(service.texts()) == ["bill 0", "bill 1", "tag 7"]
    assert len(service.requests) > 3
    types = {event["type"] for event in rig.events()} - {"task_submitted", "message_sent"}
    assert types - {point.partition(":")[2] for _, point in kills} <= OF_RECOVERY


@pytest.mark.matrix
def test_so_does_a_tree_three_deep(rig, service):
    kills = kill_at_each_event(rig, [in_pool("level", left=3)])

    assert (rig.show()["result"], service.texts()) == (3, ["leaf"])
    assert [task["status"] for task in rig.cli("list", "--json").json] == ["completed"] * 4
    assert len({task for task, _ in kills}) == 4


@pytest.mark.slow
def test_a_map_that_dies_midway_does_only_the_rest(rig, service):
    rig.crash("after:operation_confirmed:117", *start("bill", count=200))
    rig.cli(*start("bill", count=200))

    assert sorted(service.texts()) == sorted(f"bill {n}" for n in range(200))
    assert len(service.requests) < 200 + limits.CALLS_AT_ONCE


@pytest.mark.slow
def test_start_has_the_exit_statuses_of_run_and_hosts_a_tree_itself(rig, service):
    assert rig.cli(*start("level", left=2)).json["answer"] == "2"
    assert rig.cli(*start("refund", id="r"), status=3).json["inbox"][0]["kind"] == "approval"
    assert ledger(rig.cli("approve", "r", "op-1", "--resume", "--json").json) == [("approved", "confirmed", 1)]
    for arguments, words in [
        (start("nope", id="x"), "there is no program 'nope'. There are: release, level"),
        (start("keyed", id="x"), "keyed is a tool"),
        (start("level", id="x", left="two"), "Expected `int`, got `str`"),
        (start("level", left=3), "this differs"),
        (["start", "level", "--args", "[1]"], "it is a JSON object"),
    ]:
        refused = rig.cli(*arguments, status=2)
        assert words in refused.err + refused.out
    assert "x" not in [task["id"] for task in rig.cli("list", "--json").json]


@pytest.mark.slow
def test_a_program_that_kills_its_worker_is_parked_and_others_go_on(rig, service):
    rig.start("serve", "nats", "control", "reconciler", "projector").says("ready")
    worker = ("serve", "agent", "executor", "snapshotter", "--tools", PROGRAMS)
    for name in ("innocent", "lethal"):
        rig.cli(*start(name, "--pool", "default", "--detach", id=name))
    for death in range(limits.DEATHS_TO_PARK):
        if death < limits.DEATHS_TO_SUSPECT:
            service.hold("innocent", "before")
        rig.start(*worker).wait(-signal.SIGKILL)
        service._holds.clear()
    rig.start(*worker).says("ready")

    eventually(lambda: rig.show("innocent")["status"] == "completed")
    (item,) = rig.cli("inbox", "--json").json
    assert (item["task"], item["kind"], item["commands"][0]) == ("lethal", "parked", "deadreckon resume lethal")
    assert service.texts().count("lethal") == limits.DEATHS_TO_PARK


@pytest.mark.slow
def test_an_edit_that_does_not_load_fails_no_task(rig):
    source = "@program\nasync def version(task):\n    await task.receive('go')\n    return {}\n"
    pool = rig.start("up", "--tools", rig.tools(source.format(1))).says("ready")
    for task, edit, expected in [("broken", "(", 1), ("mended", "2", 2)]:
        rig.tools(source.format(edit))
        rig.cli("start", "version", "--id", task, "--pool", "default", "--detach")
        assert rig.cli("send", task, "now", "--resume", "--json").json["result"] == expected
    assert "Programs run as they were before that edit" in pool.err
