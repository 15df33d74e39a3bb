"""A program's values and live text, as another client reads them."""

import anyio
import pytest

import deadreckon
from deadreckon import program
from support.served import serving
from support.service_tools import approved

pytestmark = pytest.mark.anyio

LONG = "long " * 10_000


async def test_live_text_comes_in_order_until_its_name_is_recorded(client, task_id):
    @program
    async def talk(task):
        await task.receive("go")
        await task.publish("reply/other", "not this")
        for word in ("one ", "", "two \ud83d ", LONG):
            await task.publish("reply/1", word)
        await task.record("reply/1", {"text": LONG})
        await task.record("reply/0", [2])
        await task.receive("never")

    async with serving(client, task_id, talk), deadreckon.connect() as reader:
        await client.start(talk, id=task_id)
        handle = reader.get(task_id)
        assert await handle.recall("reply/1", "not yet") == "not yet"
        for name, expected in [("reply/1", "one two \\ud83d " + LONG), ("reply/1", "")]:
            async with handle.live(name) as parts:
                await handle.send("go", id="once")
                assert "".join([part async for part in parts]) == expected
        async with handle.live("reply/0") as parts:
            assert [part async for part in parts] == []
        assert await handle.recall("reply/1") == {"text": LONG}
        assert [*(await handle.values("reply/")).items()] == [("reply/1", {"text": LONG}), ("reply/0", [2])]


async def test_live_text_ends_when_a_person_is_needed_and_blocking_code_has_it_too(client, task_id):
    @program
    def ask(task):
        task.publish("reply", task.receive("go"))
        task.call("pay", approved, text="a")

    def read():
        with deadreckon.connect() as reader, (handle := reader.get(task_id)).live("reply") as parts:
            handle.send("one moment")
            return list(parts), handle.recall("reply"), handle.values(), handle.show().status

    async with serving(client, task_id, ask):
        await client.start(ask, id=task_id)
        assert await anyio.to_thread.run_sync(read) == (["one moment"], None, {"go": "one moment"}, "needs_decision")
