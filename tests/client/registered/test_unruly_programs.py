"""What one program does, or a deploy does to it, must not wedge it or its neighbours in a real worker."""

import pytest

from support.rig import eventually

pytestmark = pytest.mark.slow

APP = """
import asyncio
from deadreckon import program
class Declined(Exception): ...
def charge():
    raise Declined("no funds")
async def interrupt():
    raise KeyboardInterrupt
@program
async def catching(task):
    try:
        await task.step("charge", charge)
    except Declined as error:
        return [str(error), await task.receive("go", topic="ci")]
@program
async def greedy(task):
    while True:
        try:
            return await task.receive("go", topic="ci")
        except BaseException:
            pass
@program
def plain_greedy(task):
    while True:
        try:
            return task.receive("go", topic="ci")
        except BaseException:
            pass
@program
async def interrupted(task):
    await asyncio.gather(interrupt())
@program
def plain_interrupted(task):
    raise KeyboardInterrupt
"""


@pytest.fixture
def worker(rig):
    (rig.root / "app.py").write_text(APP)
    return rig.start("up", "--tools", "app.py").says("ready")


def start(rig, program):
    rig.cli("start", program, "--id", program, "--pool", "default", "--detach")


def until_unloaded(rig, task):
    eventually(lambda: any("unloaded" in event["body"] for event in rig.events(task)))


def result_after_message(rig, task):
    rig.cli("send", task, "green", "--topic", "ci")
    return rig.cli("resume", task, "--json").json["result"]


def test_a_program_that_swallows_its_unloading_or_raises_ctrl_c_holds_up_no_other(rig, worker):
    for program in ("greedy", "plain_greedy", "interrupted", "plain_interrupted"):
        start(rig, program)

    for program in ("interrupted", "plain_interrupted"):
        eventually(lambda program=program: rig.show(program)["status"] == "failed")
        assert "KeyboardInterrupt" in rig.show(program)["reason"]
    for program in ("greedy", "plain_greedy"):
        worker.says(f"{program}: a run that is over goes on")
        until_unloaded(rig, program)
        assert result_after_message(rig, program) == "green"


def test_a_caught_error_of_the_programs_own_class_is_caught_again_after_an_edit(rig, worker):
    start(rig, "catching")
    until_unloaded(rig, "catching")
    assert rig.cli("send", "catching", "wakes nothing", "--topic", "other").err == ""

    (rig.root / "app.py").write_text(APP.replace("no funds", "it ran again"))

    assert result_after_message(rig, "catching") == ["no funds", "green"]
