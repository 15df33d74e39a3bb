"""A model that goes in circles is told so, and then a person is asked."""

import pytest

from deadreckon import Rejected, tool
from deadreckon.schemas import events as ev
from support.asking import CHAT
from support.bench import simulated
from support.scripts import DONE, shell, use, write


@tool(effect="none")
def fail(how: str = ""):
    raise Rejected("no such file")


@tool(effect="none")
def look():
    return "pending"


def circled(bench):
    return [(each.body.turns, each.body.ask) for each in bench.events() if isinstance(each.body, ev.ModelCircled)]


@pytest.mark.parametrize(
    "circle", [[use("fail")], [use("fail", how="a"), use("look"), use("missing")]], ids=["one call", "three calls"]
)
@simulated
async def test_the_same_failure_over_and_over_ends_with_a_question(bench, circle):
    assert await bench.run(circle * 200, fail, look) == "needs_decision"

    assert len(bench.requests) < 15
    assert [ask for _, ask in circled(bench)] == [False, True]
    assert "going in circles" in bench.heard()
    ((kind, text, commands),) = [(item.kind, item.text, item.commands) for item in bench.inbox]
    assert (kind, "fail(" in text, commands[0]) == ("circles", True, "deadreckon send t TEXT --resume")

    bench.script[len(bench.requests) + 2] = DONE
    await bench.command("send", text="the file is elsewhere")
    assert (await bench.rest(), bench.inbox) == ("completed", [])


@simulated
async def test_a_restart_does_not_start_the_count_over_and_a_persons_resume_does(bench):
    await bench.submit([use("fail")] * 200, fail)
    await bench.start_worker()
    bench.kill_at("after", "model_replied", 6)
    await bench.death()

    assert (await bench.restart(), len(bench.requests)) == ("needs_decision", 11)
    assert (await bench.restart(), len(bench.requests)) == ("needs_decision", 22)


@simulated
async def test_a_model_that_heeds_the_note_is_told_again_before_anyone_is_asked(bench):
    script = [*[use("fail")] * 5, use("fail", how="new"), *[use("fail", how="other")] * 8, DONE]

    assert (await bench.run(script, fail), circled(bench)) == ("completed", [(3, False), (3, False)])


@pytest.mark.slow
@simulated
async def test_polling_with_sleeps_and_trying_again_after_edits_are_no_circles(bench):
    polling = [use("fail"), use("sleep", seconds=60)] * 20
    editing = [turn for n in range(20) for turn in (write("a", str(n)), use("fail"))]

    assert (await bench.run([*polling, *editing, DONE], fail, workspace=True), circled(bench)) == ("completed", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "turns"),
    [
        ("date +%N; exit 1", "needs_decision", 11),
        ("ls", "needs_decision", 31),
        ("echo >> log", "completed", 36),
        ("seq 20000; exit 1", "needs_decision", 11),
        ("seq 20000", "needs_decision", 31),
        ("echo >> log; wc -l log; exit 1", "completed", 36),
    ],
)
def test_commands_that_fail_or_change_nothing(agent, model, rig, command, status, turns):
    model.script = [*[shell(command)] * 35, DONE]

    task = agent.run(CHAT, workspace=rig.workspace)

    assert (task.status, task.turns) == (status, turns)
