"""One contract for each port, over the real thing and over what stands for it in memory."""

import json
import threading

import anyio
import pytest

from deadreckon.bus.ports import Conflict, Message, NoAnswer, NoResponders, Stored
from deadreckon.errors import DeadreckonError, Unavailable, UsageError
from deadreckon.log.jetstream import JetStream
from deadreckon.runtime.machine import RealMachine
from deadreckon.storage.locations import open_store
from deadreckon.storage.store import FolderStore
from deadreckon.testing.simulator.clock import SimulatedMachine
from deadreckon.testing.simulator.network import Connection, Network
from deadreckon.testing.simulator.store import MemoryStore
from support.buses import connected

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["nats", "memory"])
async def ports(request):
    if request.param == "memory":
        connection = Connection(Network())
        yield connection, connection
        return
    async with connected(request.getfixturevalue("nats_url")) as bus:
        await JetStream(bus).prepare()
        yield bus, JetStream(bus)


async def test_an_append_is_stored_only_after_the_expected_message(ports):
    _, stream = ports
    first = await stream.append("a", b"1", "x", 0)
    other = await stream.append("ab", b"2", "x", 0)
    for stale in (0, other, 99):
        with pytest.raises(Conflict):
            await stream.append("a", b"lost", "x", stale)
    third = await stream.append("a", b"3", "x", first)

    assert await stream.read("a", 0) == [Stored("a", first, b"1"), Stored("a", third, b"3")]
    assert [stored.data for stored in await stream.read(None, first)] == [b"2", b"3"]
    assert [stored.data for stored in await stream.read(None, 0, 2)] == [b"1", b"2"]
    assert await stream.read("a", third) == await stream.read("none", 0) == []
    assert (await stream.last("ab"), await stream.last("none")) == (Stored("ab", other, b"2"), None)
    assert (await stream.last(None)).seq == third
    assert await stream.tasks() == {"a": 2, "ab": 1}
    assert (await stream.tasks("a"), await stream.tasks("none")) == ({"a": 2}, {})


async def test_the_last_messages_of_many_tasks_come_together(ports):
    _, stream = ports
    assert await stream.lasts(["a"]) == []
    first = await stream.append("a", b"1", "x", 0)
    large = [Stored(f"b{i}", 0, bytes([i]) * 900_000) for i in range(11)]  # more than a page
    large = [each._replace(seq=await stream.append(each.task, each.data, "x", 0)) for each in large]
    last = Stored("a", await stream.append("a", b"2", "x", first), b"2")
    await stream.append("other", b"3", "x", 0)

    assert await stream.lasts(["a", "none", *(each.task for each in large)]) == [*large, last]
    assert await stream.lasts([]) == await stream.lasts(["none"]) == []


async def test_one_of_many_racing_appends_wins(ports):
    _, stream = ports
    winners = []

    async def race(i):
        try:
            await stream.append("a", b"%d" % i, "x", 0)
            winners.append(b"%d" % i)
        except Conflict:
            pass

    async with anyio.create_task_group() as group:
        for i in range(20):
            group.start_soon(race, i)

    assert [stored.data for stored in await stream.read("a", 0)] == winners
    assert len(winners) == 1


async def test_only_stored_messages_are_delivered(ports):
    _, stream = ports
    async with stream.deliveries("a") as deliveries:
        first = await stream.append("a", b"1", "x", 0)
        await stream.append("b", b"other", "x", 0)
        with pytest.raises(Conflict):
            await stream.append("a", b"refused", "x", 0)
        second = await stream.append("a", b"2", "x", first)

        assert await anext(deliveries) == Stored("a", first, b"1", 0)
        assert await anext(deliveries) == Stored("a", second, b"2", first)


async def test_a_removed_message_is_gone_and_the_rest_keep_their_places(ports):
    _, stream = ports
    first = await stream.append("a", b"1", "x", 0)
    second = await stream.append("a", b"2", "x", first)
    for _ in range(2):
        await stream.remove(first)

    assert await stream.read("a", 0) == await stream.read(None, 0) == [Stored("a", second, b"2")]
    assert (await stream.append("a", b"3", "x", second), await stream.replicas()) == (3, (1, 1))


async def test_a_poll_hears_everyone(ports):
    bus, _ = ports
    assert await bus.poll("s.one.two", b"", 30) == []
    async with bus.subscribe("s.>") as first, bus.subscribe("s.*.two") as second, anyio.create_task_group() as group:

        async def answer(messages, text):
            await bus.publish((await anext(messages)).reply, text)

        group.start_soon(answer, first, b"1")
        group.start_soon(answer, second, b"2")
        assert sorted(reply.data for reply in await bus.poll("s.one.two", b"", 2)) == [b"1", b"2"]


async def test_requests(ports):
    bus, _ = ports
    with pytest.raises(NoResponders):
        await bus.request("s.one", b"", 30)
    async with bus.subscribe("s.*", "q") as messages, anyio.create_task_group() as group:
        with pytest.raises(NoAnswer):
            await bus.request("s.one", b"ignored", 0.01)
        assert (await anext(messages)).data == b"ignored"

        async def echo():
            message = await anext(messages)
            await bus.publish(message.reply, message.subject.encode() + message.data)

        group.start_soon(echo)
        assert await bus.request("s.two", b"!", 30) == b"s.two!"


async def test_a_message_past_the_servers_limit_does_not_drop_the_connection(nats_url):
    async with connected(nats_url) as bus:
        stream = JetStream(bus)
        await stream.prepare()
        with pytest.raises(UsageError, match="limit"):
            await stream.append("a", bytes(2**20 - 10), "x", 0)
        assert await stream.append("a", b"1", "x", 0) == 1


async def test_no_subject_or_header_can_add_a_command(nats_url):
    async with connected(nats_url) as bus, bus.subscribe(">") as heard:
        with pytest.raises(Unavailable):
            await bus.request("a 0\r\n\r\nPUB b", b"", 30)
        bus.send("c", b"", {"Type": "x\r\nOther: y"})

        assert await anext(heard) == Message("c", b"", "", {"Type": "x Other: y"})


async def test_long_histories_come_in_pages(nats_url):
    async with connected(nats_url) as bus:
        stream, seq = JetStream(bus), 0
        await stream.prepare()
        for _ in range(12):
            seq = await stream.append("a", bytes(900_000), "x", seq)
        page = await stream.read("a", 0)
        assert 1 < len(page) < 12
        while more := await stream.read("a", page[-1].seq):
            page += more
        assert [stored.seq for stored in page] == list(range(1, 13))


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("discard", "old"),
        ("max_age", 10**12),
        ("persist_mode", "async"),
        ("max_msgs_per_subject", 5),
        ("storage", "memory"),
    ],
)
async def test_a_stream_that_could_lose_events_is_refused(nats_url, setting, value):
    async with connected(nats_url) as bus:
        config = {"name": "DEADRECKON", "subjects": ["deadreckon.events.*"], "discard": "new", setting: value}
        assert "error" not in json.loads(
            await bus.request("$JS.API.STREAM.CREATE.DEADRECKON", json.dumps(config).encode(), 30)
        )
        with pytest.raises(DeadreckonError, match=setting):
            await JetStream(bus).prepare()


@pytest.mark.parametrize("kind", ["folder", "memory", "s3", pytest.param("versioned s3", marks=pytest.mark.slow)])
def test_store(kind, tmp_path, request):
    store = FolderStore(tmp_path) if kind == "folder" else MemoryStore()
    if "s3" in kind:
        store = open_store(request.getfixturevalue("s3").new_store(versioned=kind != "s3"))
    assert (store.get("a/x"), store.listing("a/")) == (None, {})
    assert store.put("a/x", b"0123456789")
    assert not store.put("a/x", b"an overwrite")
    store.put("a/deeper/y", b"")
    store.put("ab/z", b"")

    assert {name: listed.size for name, listed in store.listing("a/").items()} == {"a/x": 10}
    assert [store.get("a/x"), store.get("a/x", 8), store.get("a/x", 2, 3)] == [b"0123456789", b"89", b"234"]
    assert (store.get("a/x", 8, 99), store.get("a/x", 99), store.get("ab/z")) == (b"89", b"", b"")

    store.put("a/xy", b"")
    store.delete("a/x")
    store.delete("a/x")
    assert (store.get("a/x"), list(store.listing("a/"))) == (None, ["a/xy"])


@pytest.mark.parametrize("machine", [RealMachine(), SimulatedMachine(1)], ids=["real", "simulated"])
async def test_machine(machine):
    async def seven():
        return 7

    before = machine.now()
    assert (await machine.in_thread(lambda: 7), await machine.in_tool_loop(seven)) == (7, 7)
    with pytest.raises(ZeroDivisionError):
        await machine.in_thread(lambda: 1 / 0)
    assert machine.now() > before
    assert len({machine.random_bytes(16) for _ in range(9)}) == 9


async def test_a_thread_that_hangs_holds_nothing_up_and_none_finds_what_another_left():
    machine, release, local = RealMachine(), threading.Event(), threading.local()
    async with anyio.create_task_group() as group:
        for _ in range(100):
            group.start_soon(machine.in_thread, release.wait)
        for mine in range(3):
            assert await machine.in_thread(lambda mine=mine: vars(local).setdefault("owner", mine)) == mine
        release.set()
