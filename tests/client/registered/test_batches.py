"""`gather` and `map`: which calls run together, and how failures are told."""

import asyncio
import threading

import anyio
import pytest

import deadreckon
from deadreckon import BatchFailed, NoResult, OutcomeUnknown, Rejected, UsageError, program, tool
from support.served import serving

pytestmark = pytest.mark.anyio


async def most_in_flight(handle):
    now = most = 0
    async for each in handle.events():
        now += {"attempt_started": 1, "operation_confirmed": -1}.get(each.type, 0)
        most = max(most, now)
    return most


@pytest.mark.parametrize(("concurrency", "together"), [(None, 8), (3, 3), (20, 20)])
async def test_keyed_calls_run_together_up_to_the_limit(client, task_id, concurrency, together):
    meeting = threading.Barrier(together, timeout=30)

    @tool(key_ttl=60)
    def bill(n: int) -> int:
        meeting.wait()
        return 2 * n

    async with client.task(task_id) as task:
        if concurrency is None:
            results = await asyncio.gather(*(task.call(f"bill-{n}", bill, n=n) for n in range(2 * together)))
        else:
            results = await task.map("bill", bill, [{"n": n} for n in range(2 * together)], concurrency=concurrency)
    assert results == [2 * n for n in range(2 * together)]
    assert await most_in_flight(client.get(task_id)) == together


@pytest.mark.parametrize(("parallel", "together"), [(False, 1), (True, 3)])
async def test_calls_that_a_model_chose_run_together_only_if_the_tool_says_so(client, task_id, parallel, together):
    meeting, sent = threading.Barrier(together, timeout=30), []

    @tool(key_ttl=60, parallel=parallel)
    def bill(n: int):
        meeting.wait()
        sent.append(n)

    async with client.task(task_id) as task:
        await task.gather(*(task.perform(f"bill-{n}", bill, {"n": n}, guard_repeats=True) for n in range(3)))
    assert await most_in_flight(client.get(task_id)) == together
    assert parallel or sent == [0, 1, 2]


async def test_a_later_call_joins_one_that_began_alone(client, task_id):
    begun, meeting = asyncio.Event(), asyncio.Barrier(3)

    @tool(key_ttl=60)
    async def bill(n: int) -> int:
        begun.set()
        await meeting.wait()
        return n

    with anyio.fail_after(30):
        async with client.task(task_id) as task:
            first = asyncio.create_task(task.call("first", bill, n=1))
            await begun.wait()
            results = await asyncio.gather(first, task.call("second", bill, n=2), task.call("third", bill, n=3))
    assert results == [1, 2, 3]


async def test_a_slow_item_keeps_no_other_waiting(client, task_id):
    last_is_done = anyio.Event()

    @tool(key_ttl=60)
    async def bill(n: int):
        await last_is_done.wait() if n == 0 else n == 19 and last_is_done.set()

    with anyio.fail_after(60):
        async with client.task(task_id) as task:
            await task.map("bill", bill, [{"n": n} for n in range(20)], concurrency=2)


async def test_calls_that_only_a_person_could_settle_go_one_at_a_time(client, task_id):
    sent = []

    @tool
    def mail(n: int):
        sent.append(n)
        if n == 2:
            raise TimeoutError

    with pytest.raises(OutcomeUnknown):
        async with client.task(task_id) as task:
            await task.map("mail", mail, [{"n": n} for n in range(12)])
    assert sent == [0, 1, 2]
    assert await most_in_flight(client.get(task_id)) == 1


async def test_failures_come_item_by_item_and_a_resume_does_only_those(client, task_id):
    sent, broken, seen = [], {1, 3}, []

    @tool(key_ttl=60)
    def bill(n: int):
        if n in broken:
            raise Rejected(f"no address for {n}")
        sent.append(n)
        return n

    @program
    def monthly(task):
        try:
            return task.map("bill", bill, [{"n": n} for n in range(5)], concurrency=2)
        except BatchFailed as error:
            seen.append(({index: each.name for index, each in error.failures.items()}, error.results[::2]))
            raise

    async with serving(client, task_id, monthly):
        handle = await client.start(monthly, id=task_id)
        with pytest.raises(NoResult, match=r"2 of the 5 items of 'bill' failed \(item 1: .*no address for 1"):
            await handle.result()
        await handle.wait()
        broken.clear()
        await handle.resume()
        assert await handle.result() == [0, 1, 2, 3, 4]
    assert seen == [({1: "bill[1]", 3: "bill[3]"}, [0, 2, 4])]
    assert sorted(sent) == [0, 1, 2, 3, 4]


def test_gather_and_map_of_steps_give_errors_in_place_if_asked(stack, task_id):
    with deadreckon.connect() as client, client.task(task_id) as task:
        first, second = task.map("invert", lambda n: 1 / n, [{"n": 2}, {"n": 0}], return_exceptions=True)
        assert (first, type(second)) == (0.5, ZeroDivisionError)
        assert task.gather(lambda: task.step("a", str, 1), lambda: task.step("b", str, 2)) == ["1", "2"]
        assert task.gather() == task.map("none", str, []) == []


async def test_a_mistake_in_any_item_is_refused_before_the_first_is_sent(client, task_id):
    sent = []

    @tool(key_ttl=60)
    def bill(n: int):
        sent.append(n)

    async with client.task(task_id) as task:
        for items, options, words in [
            ([{"n": 1}, {"n": "two"}], {}, r"bill\[1\]"),
            ([1, 2], {}, "a dict of arguments"),
            ({1, 2}, {}, "same order in every run"),
            ([], {"concurrency": 0}, "from 1 to 64"),
        ]:
            with pytest.raises(UsageError, match=words):
                await task.map("bill", bill, items, **options)
        with pytest.raises(UsageError, match="one by one"):
            await task.gather([])
    assert not sent


async def test_a_list_that_has_shifted_since_the_last_run_sends_nothing(client, task_id):
    sent = []

    @tool(key_ttl=60)
    def bill(n: int):
        sent.append(n)

    with pytest.raises(KeyboardInterrupt):
        async with client.task(task_id) as task:
            await task.map("bill", bill, [{"n": n} for n in (1, 2)])
            raise KeyboardInterrupt
    with pytest.raises(UsageError, match=r"'bill\[1\]' stands for op-2"):
        async with client.task(task_id) as task:
            await task.map("bill", bill, [{"n": n} for n in (1, 0, 2)], return_exceptions=True)
    assert sorted(sent) == [1, 2]


async def test_no_commit_holds_half_of_a_steps_work(client, task_id, tmp_path):
    @tool(key_ttl=60)
    async def bill(n: int):
        await anyio.sleep(0.01)

    async with client.task(task_id, workspace=tmp_path / "work") as task:

        async def append(n):
            for half in "()":
                with open(task.workspace / "journal", "a") as journal:
                    journal.write(half)
                await anyio.sleep(0.03)
            if n == 1:
                raise ValueError
            return await task.call(f"inner-{n}", bill, n=n)

        items = [{"n": n} for n in range(4)]
        await task.gather(task.map("bill", bill, items), task.map("append", append, items, return_exceptions=True))
    handle = client.get(task_id)
    commits = [each.n async for each in handle.events() if each.type in ("operation_confirmed", "step_recorded")]
    assert len(commits) == 10
    for n in commits:
        await handle.restore(folder := tmp_path / str(n), at=n)
        assert not "".join(each.read_text() for each in folder.iterdir()).replace("()", "")
