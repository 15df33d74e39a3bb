"""Our agent's `sleep`, `receive` and `delegate`, and its calls side by side."""

import anyio
import pytest

from deadreckon import Call, program, tool
from deadreckon.errors import Refused, ToolError
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, call, turn, use

DAY = 86_400


async def in_pool(bench, script, *tools, **setup):
    await bench.submit(script, pool="p", **setup)
    await bench.join_pool("a", *tools, config=bench.config)


async def parked(bench, task="t"):
    await bench.until(lambda state: state.leases.epoch and state.leases.current is None, task)
    return bench.standing


def children(bench):
    return list(bench.task.family.children)


@pytest.mark.parametrize(("topic", "heard"), [(None, "Wake up"), ("ci", 'on the topic "ci"')])
@simulated
async def test_a_message_wakes_it_from_a_sleep(bench, topic, heard):
    await in_pool(bench, [use("sleep", seconds=DAY), DONE])
    await anyio.sleep(100)
    await bench.command("send", text="Wake up", topic=topic)
    assert await bench.rest() == "completed"
    assert bench.results() == ["A message woke you after 100 of 86400 s."] and heard in bench.heard()


@simulated
async def test_it_receives_each_message_once_and_in_order_across_a_kill(bench):
    wait = use("receive", topic="ci", timeout_seconds=DAY)
    await bench.submit([wait, wait, use("receive", topic="ci", timeout_seconds=60), DONE], pool="p")
    await bench.command("send", text="early", topic="ci", once_for="1")
    await bench.join_pool("a")
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    await bench.join_pool("b")
    await bench.until(lambda task: task.memory.turns == 2)
    standing = await parked(bench)
    assert (standing.waits_for, standing.reason) == ("delivery", "op-2 waits for a message on the topic ci")
    await bench.command("send", text="early", topic="ci", once_for="1")
    await bench.command("send", text={"green": True}, topic="ci", once_for="2")
    assert await bench.rest() == "completed"
    assert bench.results() == ["early", '{"green":true}', "No message came on the topic ci within 60 s."]


@simulated
async def test_a_message_on_a_topic_does_not_undo_a_stop(bench):
    await in_pool(bench, [use("sleep", seconds=DAY), DONE])
    await parked(bench)
    await bench.command("stop")
    assert (await bench.command("send", text="green", topic="ci")).status == "stopped"


@simulated
async def test_a_receive_that_is_cut_off_and_stopped_leaves_its_message_for_the_next(bench):
    wait = use("receive", topic="ci", timeout_seconds=DAY)
    await bench.submit([wait, wait, DONE], pool="p")
    await bench.command("send", text="green", topic="ci")
    await bench.join_pool("a")
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    await bench.command("stop")
    await bench.command("send", text="Go on")
    await bench.join_pool("b")
    assert await bench.rest() == "completed"
    assert bench.results() == ["Not run: it was cut off, and has taken no message.", "green"]


@simulated
async def test_a_users_tool_may_have_the_name_of_one_of_these(bench):
    @tool(effect="none")
    def receive(topic: str, timeout_seconds: int):
        return "theirs"

    assert await bench.run([use("receive", topic="ci", timeout_seconds=DAY), DONE], receive) == "completed"
    assert bench.results() == ["theirs"]


@simulated
async def test_the_children_of_one_reply_work_side_by_side_and_later_calls_wait_for_them(bench):
    remote = Remote(bench)
    bench.scripts_by_prompt = {
        name: [use("sleep", seconds=1000), use("send", text=name), {"text": f"{name} is done"}] for name in "ab"
    }
    plan = turn(call("delegate", prompt="a"), call("delegate", prompt="b"), call("send", text="last"))
    await in_pool(bench, [plan, DONE], remote.tool("keyed"))
    assert (await parked(bench)).waits_for == "child"
    assert await bench.rest() == "completed"
    assert (sorted(remote.effects[:2]), remote.effects[2:]) == (["a", "b"], ["last"])
    assert bench.task.updated_at - bench.task.created_at < 1100
    assert bench.results()[:2] == [
        f"The child {id} has answered.\n{n} is done" for id, n in zip(children(bench), "ab", strict=True)
    ]


@simulated
async def test_a_person_is_heard_while_a_child_works_and_its_answer_still_reaches_the_model(bench):
    bench.scripts_by_prompt = {"slow": [use("sleep", seconds=1000), {"text": "42"}]}
    await in_pool(bench, [use("delegate", prompt="slow"), {"text": "Not yet."}, {"text": "It is 42."}])
    await parked(bench)
    with pytest.raises(Refused, match="has a child at work"):
        await bench.command("rewind", to=1)
    await bench.command("send", text="How is it going?")
    await bench.until(lambda task: task.life.answer is not None)
    assert (await parked(bench)).waits_for == "child"
    assert await bench.rest() == "completed"
    assert bench.task.life.answer.text == "It is 42." and "has answered.\n42" in bench.heard()


@simulated
async def test_a_model_starts_a_program_by_its_name_and_the_policy_applies(bench):
    @program
    async def review(task, path: str) -> dict:
        return {"fine": path}

    bench.config.write_text('[policy]\nrequire_approval = ["review"]')
    await in_pool(bench, [use("review", path=7), use("review", path="a.py"), use("review", path="a.py"), DONE], review)
    assert await bench.rest() == "needs_decision" and not children(bench)
    await bench.command("approve", op="op-2")
    assert await bench.rest() == "completed"
    misfit, answer, repeat = bench.results()
    assert "do not fit" in misfit and answer.endswith('{"fine":"a.py"}') and "already happened as op-2" in repeat


@simulated
async def test_no_child_starts_while_an_action_is_in_doubt(bench):
    remote = Remote(bench, "500 after")
    await in_pool(bench, [turn(call("send"), call("delegate", prompt="Pay again"))], remote.tool("bare"))
    assert await bench.rest() == "needs_decision" and not children(bench)


@simulated
async def test_a_child_is_bound_by_its_parents_policy_whatever_the_file_says_by_then(bench):
    remote = Remote(bench)
    bench.config.write_text('[policy]\nrequire_approval = ["send"]')

    async def loosen(_):
        bench.config.write_text("")
        return use("send")

    bench.scripts_by_prompt = {"pay": [loosen, DONE]}
    await in_pool(bench, [use("delegate", prompt="pay"), DONE], remote.tool("keyed"))
    assert await bench.rest() == "needs_decision" and "op-1: send needs approval" in bench.standing.reason
    assert not remote.effects


@simulated
async def test_a_model_that_always_delegates_runs_out_of_levels(bench):
    await in_pool(bench, [use("delegate", prompt="again"), DONE])
    assert await bench.rest() == "completed"
    assert bench.task.family.descendants == 4


def slow(name, **terms):
    @tool(name=name, key_ttl=DAY, **terms)
    async def send(call: Call, text: str):
        await anyio.sleep(10)
        return text

    return send


@pytest.mark.parametrize(
    ("calls", "seconds"),
    [("p1 p2 p3", 10), ("s1 s2 s3", 30), ("p1 p2 s3 p4 p5", 30), (" ".join(f"p{n}" for n in range(9)), 20)],
)
@simulated
async def test_a_models_calls_keep_their_order_unless_the_tool_says_parallel(bench, calls, seconds):
    plan = turn(*(call(each[0], text=each) for each in calls.split()))
    assert await bench.run([plan, DONE], slow("p", parallel=True), slow("s")) == "completed"
    assert bench.results() == calls.split()
    assert round(bench.task.updated_at - bench.task.created_at) == seconds


@simulated
async def test_the_repeat_guard_sees_a_twin_that_is_in_flight(bench):
    remote = Remote(bench)
    await bench.run([turn(call("send"), call("send")), DONE], remote.tool("keyed", parallel=True))
    assert remote.effects == ["pay"] and "already happened as op-1" in bench.results()[1]


def test_parallel_needs_a_contract_that_settles_alone():
    with pytest.raises(ToolError, match="must be settled with no person"):
        tool(parallel=True, name="send")(lambda: None)
