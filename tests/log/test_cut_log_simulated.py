"""What the simulator has found by cutting the log's tail under services that go on running."""

import anyio
import pytest

from deadreckon import tool
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import Damaged
from deadreckon.runtime import survey
from deadreckon.schemas import events as ev
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, use


def cut_from(bench, event_type):
    network = bench.world.network
    network.lose(network.messages["t"][bench.types().index(event_type)].seq)


@simulated
async def test_an_acknowledgement_from_before_the_cut_is_not_built_on(bench):
    await bench.submit([DONE])
    bench.world.network.loses_deliveries = True
    bench.hub.kill()
    connection, append = bench.user.connection, bench.user.connection.append

    async def acknowledged_late(*arguments):
        connection.append = append
        seq = await append(*arguments)
        bench.world.network.lose(seq)
        await anyio.sleep(5)
        return seq

    connection.append = acknowledged_late
    async with bench.user.context.log.open("t") as task:
        await task.append("tester", lambda _: ev.TaskStalled("worker", "none"))
        assert (task.state.chain.n, bench.types()) == (2, ["task_submitted", "task_stalled"])


@simulated
async def test_a_follower_that_was_away_hears_the_events_that_reuse_lost_sequences(bench):
    await bench.submit([DONE])
    await bench.submit([DONE], task="u")
    follower, heard = await bench.world.start(bench.settings), []
    follower.context.log.on_event.append(lambda stored: heard.append(stored.task))
    follower.connection.up = False
    bench.world.network.lose(2)
    await bench.submit([DONE], task="v")
    follower.connection.up = True
    await anyio.sleep(10)
    assert "v" in heard


@simulated
async def test_a_late_result_is_not_given_to_the_operation_that_has_its_id_now(bench):
    begun, slow = anyio.Event(), anyio.Event()

    @tool(effect="none")
    async def look():
        if not begun.is_set():
            begun.set()
            await slow.wait()
            return "of the lost call"
        slow.set()
        await anyio.sleep(5)
        return "of the new call"

    await bench.submit([use("look"), DONE], pool="p")
    first = await bench.join_pool("a", look)
    await begun.wait()
    cut_from(bench, "model_replied")
    await anyio.sleep(5)
    await bench.join_pool("b", look)
    first.executor.draining.set()
    await first.executor._roster.announce()
    await bench.command("repair", note="looked")
    assert await bench.rest() == "completed"
    assert slow.is_set() and "evidence_recorded" not in bench.types()


@pytest.mark.parametrize("twin_is_in_the_same_turn", [True, False])
@simulated
async def test_the_repeat_guard_knows_a_call_whose_claim_is_lost(bench, twin_is_in_the_same_turn):
    remote, twice = Remote(bench), {"calls": use("send")["calls"] * 2}
    script = [twice, DONE] if twin_is_in_the_same_turn else [use("send"), use("send"), DONE]
    await bench.run(script, remote.tool("keyed"))
    bench.worker.kill()
    cut_from(bench, "attempt_started")
    await survey.survey(bench.user.context.log)
    await bench.command("repair", note="looked")
    await bench.start_worker()
    await anyio.sleep(60)
    assert remote.effects == ["pay"]


@simulated
async def test_a_writer_that_catches_up_across_the_cut_does_not_append_to_another_history(bench):
    await bench.submit([DONE])
    writer = await bench.world.start(bench.settings, follows=False)
    async with writer.context.log.open("t") as task, background_tasks() as group:
        await task.append("tester", lambda _: ev.TaskStalled("worker", "first"))
        writer.connection.up = False

        async def cut_meanwhile():
            await anyio.sleep(5.5)
            bench.world.network.lose(2)
            await survey.survey(bench.user.context.log)
            writer.connection.up = True

        group.start_soon(cut_meanwhile)
        with pytest.raises(Damaged):
            await task.append("tester", lambda _: ev.TaskStalled("worker", "second"))
    assert bench.types() == ["task_submitted", "task_held"]
