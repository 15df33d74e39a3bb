"""Appends that share an fsync, on a real server. Each must fare just as it would alone."""

import asyncio
import json
from collections import Counter

import anyio
import psutil
import pytest

from deadreckon.bus.ports import Conflict
from deadreckon.errors import Unavailable, UsageError
from deadreckon.host import nats_server
from deadreckon.host.home import Home
from deadreckon.log.jetstream import JetStream
from deadreckon.schemas import subjects
from support.buses import connected

pytestmark = pytest.mark.anyio

TASKS = [f"t{number}" for number in range(40)]


@pytest.fixture
async def bus(nats_url):
    async with connected(nats_url) as bus:
        yield bus


@pytest.fixture
async def stream(bus):
    await (stream := JetStream(bus)).prepare()
    return stream


async def everything(stream):
    found = []
    while page := await stream.read(None, found[-1].seq if found else 0):
        found += page
    return found


async def test_appends_that_wait_go_in_one_batch_and_each_learns_its_place(bus, stream):
    async with bus.subscribe(subjects.committed("*")) as committed:
        places = await asyncio.gather(*(stream.append(task, task.encode(), "x", 0) for task in TASKS))
        batches = Counter([(await anext(committed)).headers.get("Nats-Batch-Id") for _ in TASKS])

    assert sorted(batches.values()) == [4, 36]
    assert sorted(zip(places, TASKS, strict=True)) == [
        (each.seq, each.data.decode()) for each in await everything(stream)
    ]


async def test_a_stale_or_oversized_append_fails_alone(stream):
    await stream.append("t20", b"earlier", "x", 0)
    for odd_one, data, error in (("t20", b"stale", Conflict), ("t30", bytes(2**20), UsageError)):
        lasts = {each.task: each.seq for each in await stream.lasts(TASKS) if error is UsageError}
        appends = [stream.append(task, data if task == odd_one else b"fine", "x", lasts.get(task, 0)) for task in TASKS]
        results = dict(zip(TASKS, await asyncio.gather(*appends, return_exceptions=True), strict=True))

        assert isinstance(results.pop(odd_one), error)
        assert results.items() <= {each.task: each.seq for each in await stream.lasts(TASKS)}.items()
    assert Counter(each.data for each in await everything(stream)) == {b"earlier": 1, b"fine": 78}


async def test_two_appends_to_one_task_do_not_pass_on_one_guard(stream):
    results = await asyncio.gather(*(stream.append(task, b"", "x", 0) for task in TASKS * 2), return_exceptions=True)

    assert sum(isinstance(result, Conflict) for result in results) == len(TASKS)
    assert await stream.tasks() == dict.fromkeys(TASKS, 1)


@pytest.mark.parametrize("turns_of_the_loop", range(1, 5))
async def test_callers_that_are_cancelled_hold_nobody_up(stream, turns_of_the_loop):
    calls = {task: asyncio.create_task(stream.append(task, b"", "x", 0)) for task in TASKS}
    for _ in range(turns_of_the_loop):
        await asyncio.sleep(0)
    for task in TASKS[:4] + TASKS[5::2]:
        calls.pop(task).cancel()
    places = dict(zip(calls, await asyncio.gather(*calls.values()), strict=True))

    assert places.items() <= {each.task: each.seq for each in await everything(stream)}.items()
    assert len(set(await asyncio.gather(*(stream.append(f"later-{task}", b"", "x", 0) for task in TASKS)))) == 40


async def test_a_stream_without_batches_takes_them_singly(bus):
    await JetStream(bus).prepare()
    config = json.loads(await bus.request(subjects.stream_api("STREAM.INFO"), b"", 30))["config"]
    await (stream := JetStream(bus)).prepare()
    update = json.dumps(config | {"allow_atomic": False}).encode()
    assert "error" not in json.loads(await bus.request(subjects.stream_api("STREAM.UPDATE"), update, 30))

    assert sorted(await asyncio.gather(*(stream.append(task, b"", "x", 0) for task in TASKS))) == [*range(1, 41)]


async def test_what_was_acknowledged_outlives_sigkill_of_the_server(tmp_path):
    home, acknowledged = Home(tmp_path / "server"), {}

    async def write(stream, task, server, until):
        seq = last.seq if (last := await stream.last(task)) else 0
        while True:
            data = f"{task} after {seq}".encode()
            seq = await stream.append(task, data, "x", seq)
            assert acknowledged.setdefault(seq, data) is data
            if len(acknowledged) == until:
                next(child for child in psutil.Process(server.pid).children() if "nats" in child.name()).kill()

    for until in (150, 450, 700, None):
        with home.lock("nats") as lock:
            lock.acquire(wait=True)
            with nats_server.running(home, lock) as server:
                async with connected(nats_server.url(home)) as bus, anyio.create_task_group() as group:
                    await (stream := JetStream(bus)).prepare()
                    stored = await everything(stream)
                    if until is not None:
                        group.start_soon(bus.stay_connected)
                        writers = (write(stream, task, server, until) for task in TASKS)
                        assert all(
                            isinstance(e, Unavailable) for e in await asyncio.gather(*writers, return_exceptions=True)
                        )
                    group.cancel_scope.cancel()

    assert len(acknowledged) >= 700
    assert acknowledged.items() <= {each.seq: each.data for each in stored}.items()
    lasts = {}
    for each in stored:
        assert each.data == f"{each.task} after {lasts.get(each.task, 0)}".encode()
        lasts[each.task] = each.seq
