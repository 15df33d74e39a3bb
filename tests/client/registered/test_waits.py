"""`sleep` and `receive`, and when a waiting program leaves its worker."""

import asyncio
import time

import anyio
import pytest

from deadreckon import BadMessage, NoResult, UsageError, program
from support.served import event, serving, unloaded

pytestmark = pytest.mark.anyio


async def test_messages_that_come_early_or_twice_are_received_once_and_in_order(client, task_id):
    @program
    async def collect(task):
        return [await task.receive(f"m{n}", "hook") for n in range(4)] + [await task.receive("plain")]

    handle = await client.start(collect, id=task_id, pool=task_id)
    await handle.send("no topic")
    for number in (0, 1, 0, 1):
        await handle.send({"n": number}, "hook", id=f"delivery/{number}")
    await handle.send("for nobody", "other")
    async with serving(client, task_id, collect):
        await unloaded(handle)
        for number in (1, 2, 3):
            await handle.send({"n": number}, "hook", id=f"delivery/{number}")
        assert await handle.result() == [{"n": 0}, {"n": 1}, {"n": 2}, {"n": 3}, "no topic"]


async def test_a_sleep_keeps_its_first_deadline_and_needs_no_worker(client, task_id):
    @program
    async def nap(task):
        await task.sleep("nap", 2)
        return time.time()

    async with serving(client, task_id, nap):
        handle = await client.start(nap, id=task_id)
        began = await event(handle, "wait_started")
    async with serving(client, task_id, nap):
        assert await handle.result() >= began.time.timestamp() + 1.99
    assert [each.type async for each in handle.events()].count("wait_started") == 1


async def test_a_timeout_is_met_again_and_a_late_message_is_kept_for_the_next_wait(client, task_id):
    outcomes = []

    @program
    async def impatient(task):
        try:
            outcomes.append(await task.receive("first", "ci", timeout=0))
        except TimeoutError:
            outcomes.append("timeout")
        return await task.receive("second", "ci")

    async with serving(client, task_id, impatient):
        handle = await client.start(impatient, id=task_id)
        await unloaded(handle)
        await handle.send("late", "ci")
        assert await handle.result() == "late"
    assert outcomes == ["timeout", "timeout"]


async def test_a_timeout_that_ends_the_program_is_waited_anew_after_a_resume(client, task_id):
    @program
    def impatient(task):
        return task.receive("verdict", "ci", timeout=0)

    async with serving(client, task_id, impatient):
        handle = await client.start(impatient, id=task_id)
        with pytest.raises(NoResult, match="its time ran out"):
            await handle.result()
        await handle.send("green", "ci")
        assert (await handle.show()).status == "failed"
        await handle.resume()
        assert await handle.result() == "green"


@pytest.mark.parametrize("comes_in_time", [True, False])
async def test_downtime_does_not_change_who_wins_a_race(client, task_id, comes_in_time):
    @program
    async def race(task):
        timer, message = (asyncio.create_task(each) for each in (task.sleep("timer", 1.5), task.receive("message")))
        done, pending = await asyncio.wait([timer, message], return_when=asyncio.FIRST_COMPLETED)
        for each in pending:
            each.cancel()
        await asyncio.wait([timer, message])
        return "message" if timer not in done else f"timer, then {await task.receive('after')}"

    async with serving(client, task_id, race):
        handle = await client.start(race, id=task_id)
        await event(handle, "wait_started", name="message")
    deadline = (await event(handle, "wait_started", name="timer")).time.timestamp() + 1.5
    await anyio.sleep(0 if comes_in_time else max(0, deadline - time.time() + 0.01))
    await handle.send("hello")
    came_in_time = (await event(handle, "message_sent")).time.timestamp() < deadline
    await anyio.sleep(max(0, deadline - time.time()))
    async with serving(client, task_id, race):
        assert await handle.result() == ("message" if came_in_time else "timer, then hello")


async def test_a_busy_loop_still_hears_of_the_first_wait_before_the_second(client, task_id):
    @program
    async def race(task):
        waits = [asyncio.create_task(task.sleep(name, seconds)) for name, seconds in (("first", 0), ("second", 0.05))]
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_soon(time.sleep, 0.5)
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(waits)
        return [each in done for each in waits]

    assert await (await client.start(race, id=task_id)).result() == [True, False]


async def _in_task_group(task):
    async with asyncio.TaskGroup() as group:
        group.create_task(task.receive("a"))
        group.create_task(task.receive("b"))


async def _in_anyio(task):
    async with anyio.create_task_group() as group:
        group.start_soon(task.receive, "a")
        group.start_soon(task.receive, "b")


async def _in_wait(task):
    await asyncio.wait([asyncio.create_task(task.receive(name)) for name in "ab"])


async def _in_gather(task):
    await asyncio.gather(task.receive("a"), task.gather(task.receive("b")))


def _on_threads(task):
    task.gather(lambda: task.receive("a"), lambda: task.receive("b"))


async def test_a_program_leaves_its_worker_however_its_branches_are_joined(client, task_id):
    programs = [program(each) for each in (_in_task_group, _in_anyio, _in_wait, _in_gather, _on_threads)]
    async with serving(client, task_id, *programs):
        handles = [await client.start(each, id=task_id + each.name) for each in programs]
        for handle in handles:
            assert sorted((await unloaded(handle)).body["unloaded"]["waits"]) == ["a", "b"]
            await handle.send("one")
            await handle.send("two")
            await handle.result()


async def _wait_for(task):
    await asyncio.wait_for(task.receive("never"), 1.6)


async def _timeout(task):
    async with asyncio.timeout(1.6):
        await asyncio.gather(task.receive("never"))


async def _fail_after(task):
    with anyio.fail_after(1.6):
        await task.receive("never")


async def _unrecorded_work(task):
    async def work():
        await asyncio.sleep(1.6)
        raise TimeoutError

    await asyncio.gather(task.receive("never"), work())


def _unrecorded_thread(task):
    def work():
        time.sleep(1.6)
        return task.record("worked", True)

    task.gather(lambda: task.receive("never", timeout=1.7), work)


async def test_a_program_that_waits_for_something_else_too_stays_loaded(client, task_id):
    programs = [program(each) for each in (_wait_for, _timeout, _fail_after, _unrecorded_work, _unrecorded_thread)]
    async with serving(client, task_id, *programs):
        for handle in [await client.start(each, id=task_id + each.name) for each in programs]:
            with pytest.raises(NoResult, match="Timeout"):
                await handle.result()
            assert [each.type async for each in handle.events()].count("lease_acquired") == 1


async def test_a_block_sleeps_and_receives_too(client, task_id):
    async with client.task(task_id) as task:
        await task.sleep("nap", 0.01)
        for text in ("3", "three"):
            await client.get(task_id).send(text, "count")
        assert await task.receive("first", "count", returns=int) == 3
        with pytest.raises(BadMessage) as misfit:
            await task.receive("second", "count", returns=int)
        assert misfit.value.content == "three"
        for wrong, words in [
            (lambda: task.sleep("nap", 1), "has used the name"),
            (lambda: task.sleep("long", float("inf")), "a number of seconds"),
            (lambda: task.sleep(5, "nap"), "a number of seconds"),
            (lambda: task.receive("dotted", "a.b"), "not a valid topic"),
        ]:
            with pytest.raises(UsageError, match=words):
                await wrong()
