"""A worker keeps a task's state between runs, so a program must not be able to change what it was given."""

import pytest

from deadreckon import program, tool
from support.served import serving, unloaded

pytestmark = pytest.mark.anyio


@tool(effect="none")
def fetch(seen: list):
    seen.append("by the tool")
    return {"items": []}


async def test_what_a_run_changes_in_its_values_is_not_there_in_the_next(client, task_id):
    @program
    async def grow(task):
        values = [
            await task.step("step", lambda: {"items": []}),
            await task.record("record", {"items": []}),
            await task.recall("record"),
            await task.call("call", fetch, seen=[]),
            await task.call("call", fetch, seen=[]),
            await task.receive("message"),
        ]
        for value in values:
            value["items"].append("once")
        await task.receive("again")
        return values

    handle = await client.start(grow, id=task_id, pool=task_id)
    await handle.send({"items": []})
    async with serving(client, task_id, grow):
        await unloaded(handle)
        await handle.send("go on")
        assert await handle.result() == [{"items": ["once"]}] * 6
