"""A parent's log loses the start of a child."""

import anyio

from deadreckon.runtime import survey
from deadreckon.services.control.families import Families
from support.bench import simulated
from support.scripts import DONE, use


async def delegating(bench):
    async def first_turn(messages):
        return use("delegate", prompt="help") if messages[0] == "do it" else use("sleep", seconds=500)

    await bench.submit([first_turn, DONE], pool="p")
    await bench.join_pool("a")


async def lose_the_start(bench):
    network = bench.world.network
    lost = network.messages["t"][bench.types().index("model_replied") :]
    network.messages["t"][:] = [each for each in network.messages["t"] if each not in lost]
    network.messages[None][:] = [each for each in network.messages[None] if each not in lost]
    network.restarts += 1
    await survey.survey(bench.user.context.log)


@simulated
async def test_a_child_that_outlasts_the_record_of_its_start_is_taken_back(bench):
    await delegating(bench)
    (child,) = (await bench.until(lambda task: task.family.children)).family.children
    await bench.until(lambda task: task.family.children[child].status == "waiting")

    await lose_the_start(bench)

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
            losses.append(await lose_the_start(bench))
            await anyio.sleep(5)
        await make(families, parent, child, task)

    monkeypatch.setattr(Families, "_make", after_a_loss)
    await delegating(bench)
    await anyio.sleep(20)

    await bench.until(lambda task: task.chain.hold)
    assert [task for task, events in bench.world.network.messages.items() if task and events] == ["t"]
    assert [item.kind for item in bench.inbox] == ["held", "unknown"]
