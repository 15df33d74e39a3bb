"""Trees of tasks, when a log loses events or a control is gone."""

import anyio

from deadreckon.bus.roster import Roster
from deadreckon.runtime import survey
from deadreckon.services.control.families import Families
from support.bench import simulated
from support.scripts import DONE, use


async def delegating(bench):
    async def first_turn(messages):
        return use("delegate", prompt="help") if messages[0] == "do it" else use("sleep", seconds=500)

    await bench.submit([first_turn, DONE], pool="p")
    await bench.join_pool("a")


async def sleeping_child(bench):
    await delegating(bench)
    (child,) = (await bench.until(lambda task: task.family.children)).family.children
    await bench.until(lambda task: task.family.children[child].status == "waiting")
    return child


async def lose_its_tail(bench, task="t", first="model_replied"):
    network = bench.world.network
    lost = network.messages[task][bench.types(task).index(first) :]
    network.messages[task][:] = [each for each in network.messages[task] if each not in lost]
    network.messages[None][:] = [each for each in network.messages[None] if each not in lost]
    network.restarts += 1
    await survey.survey(bench.user.context.log)


@simulated
async def test_a_child_that_outlasts_the_record_of_its_start_is_taken_back(bench):
    child = await sleeping_child(bench)

    await lose_its_tail(bench)

    task = await bench.until(lambda task: task.chain.hold and task.family.children)
    assert (list(task.family.children), [item.kind for item in bench.inbox]) == ([child], ["held"])
    await bench.command("stop")
    await bench.until(lambda task: task.life.stopped, child)


@simulated
async def test_no_child_is_made_from_a_start_that_is_lost_meanwhile(bench, monkeypatch):
    make, losses = Families._make, []

    async def after_a_loss(families, parent, child, task):
        if not losses:
            await anyio.sleep(1)
            losses.append(await lose_its_tail(bench))
            await anyio.sleep(5)
        await make(families, parent, child, task)

    monkeypatch.setattr(Families, "_make", after_a_loss)
    await delegating(bench)
    await anyio.sleep(20)

    await bench.until(lambda task: task.chain.hold)
    assert [task for task, events in bench.world.network.messages.items() if task and events] == ["t"]
    assert [item.kind for item in bench.inbox] == ["held", "unknown"]


@simulated
async def test_a_parent_hears_of_a_child_whose_log_has_become_shorter(bench):
    child = await sleeping_child(bench)

    await lose_its_tail(bench, child, "lease_acquired")

    await anyio.sleep(10)
    assert (await bench.until(lambda _: True)).family.children[child].status == "needs_decision"


@simulated
async def test_a_parent_hears_of_a_child_that_ended_while_it_fell_to_a_dead_control(bench, monkeypatch):
    is_ours, elsewhere = Roster.is_ours, []

    def with_the_child_elsewhere(roster, task):
        me = roster._describe()
        return (
            (task, me.worker) == ("t", bench.hub.context.worker)
            if me.service == "control" and elsewhere
            else is_ours(roster, task)
        )

    monkeypatch.setattr(Roster, "is_ours", with_the_child_elsewhere)
    bench.hub.kill()
    bench.hub = await bench.start_hub()
    elsewhere.append(child := await sleeping_child(bench))
    await bench.command("send", task=child, text="wake up")
    await bench.until(lambda task: task.life.is_closed and task.leases.current is None, child)

    await bench.start_hub()

    await anyio.sleep(10)
    assert (await bench.until(lambda _: True)).family.children[child].status == "completed"
