"""Children: what they get from their parents, and what their parents learn of them."""

import json

import anyio
import pytest

import deadreckon
from deadreckon import ChildFailed, NoResult, UsageError, program, tool
from deadreckon.schemas import limits
from support.served import event, serving, unloaded

pytestmark = pytest.mark.anyio


async def first_child(client, handle):
    return client.get((await event(handle, "child_changed")).body["child"])


def script(folder, *replies, name="script"):
    (path := folder / f"{name}.json").write_text(json.dumps(replies))
    return f"script:{path}"


def calls(tool_name, **args):
    return {"calls": [{"tool": tool_name, "args": args}]}


@pytest.mark.parametrize("in_pool", [True, False])
async def test_a_tree_gives_its_results_back_in_their_types(client, task_id, in_pool):
    @program
    def leaf(task, n: int) -> tuple[int, str]:
        return n, "x" * 40_000 * n

    @program
    async def branch(task, count: int) -> list[tuple[int, str]]:
        return await task.map("leaf", leaf, [{"n": n} for n in range(count)])

    @program
    async def root(task):
        child = await task.spawn("branch", branch, count=3)
        return await child.result() == [(n, "x" * 40_000 * n) for n in range(3)]

    async with serving(client, task_id, root if in_pool else program(lambda task: 0, name="idle")):
        assert await (await client.start(root, id=task_id)).result() is True
    assert sum(each.startswith(task_id) for each in await client.ids()) == 5


async def test_a_block_has_children_of_both_kinds_and_waits_for_them(client, task_id, tmp_path):
    done = []

    @program
    async def slow(task):
        await task.sleep("nap", 0.3)
        done.append(task.id)

    with anyio.fail_after(60):
        async with client.task(task_id) as task:
            unawaited = await task.spawn("slow", slow)
            child = await task.spawn("ask", deadreckon.agent, prompt="Hello", model=script(tmp_path, {"text": "Hi"}))
            assert await child.result() == "Hi"
            with pytest.raises(UsageError, match="is neither"):
                await task.spawn("wrong", print)
    assert done == [unawaited.id]
    assert (await client.get(task_id).show()).status == "completed"


async def test_a_child_works_on_a_copy_of_its_parents_files(client, task_id, tmp_path):
    model = script(
        tmp_path, calls("read_file", path="a"), calls("write_file", path="a", content="theirs"), {"text": "ok"}
    )

    @program
    async def root(task):
        await task.step("write", (task.workspace / "a").write_text, "ours")
        child = await task.spawn("edit", deadreckon.agent, prompt="Edit", model=model)
        await child.result()
        return child.id

    with anyio.fail_after(60):
        child = client.get(await (await client.start(root, id=task_id, workspace=tmp_path / "work")).result())
    assert "ours" in (await child.show()).operations[0].receipt
    await child.restore(tmp_path / "copy")
    assert [(tmp_path / each / "a").read_text() for each in ("work", "copy")] == ["ours", "theirs"]


async def test_a_childs_failure_fails_its_parent_until_both_are_resumed(client, task_id):
    errors = [ValueError("no such file")]

    @program
    async def review(task):
        if errors:
            raise errors.pop()
        return "fine"

    @program
    async def root(task):
        return await (await task.spawn("review", review)).result()

    async with serving(client, task_id, root):
        handle = await client.start(root, id=task_id)
        with pytest.raises(NoResult, match=r"ChildFailed: its child .* failed: ValueError: no such file"):
            await handle.result()
        child = await first_child(client, handle)
        assert (await handle.show()).inbox[0].commands == [f"deadreckon resume {each.id}" for each in (child, handle)]
        await child.resume()
        await handle.resume()
        assert await handle.result() == "fine"


async def test_a_doubt_deep_in_the_tree_shows_in_the_roots_status(client, task_id):
    @tool
    def pay():
        raise TimeoutError

    @program
    async def level(task, left: int):
        if left:
            return await (await task.spawn("next", level, left=left - 1)).result()
        try:
            return await task.call("pay", pay)
        except deadreckon.OutcomeUnknown:
            return "unsure"

    async with serving(client, task_id, level):
        handle = await client.start(level, id=task_id, left=2)
        summary = await handle.wait()
        (item,) = [each for each in await client.inbox() if each.task.startswith(task_id)]
        assert summary.status == "needs_decision"
        assert f"its child {item.task}: op-1 (pay) may have happened" in summary.reason
        await client.get(item.task).resolve("op-1", "unknown", "nobody knows")
        assert (await handle.wait()).status == "completed_with_doubts"
        await client.get(item.task).resolve("op-1", "happened", "found it")
        assert (await handle.wait()).status == "completed"


@pytest.mark.parametrize("everything", [True, False])
async def test_a_stop_of_the_root_stops_the_tree_and_continuing_it_continues_all(client, task_id, everything):
    leaves = anyio.create_memory_object_stream(9)

    @program
    async def level(task, left: int):
        if left:
            return await task.map("next", level, [{"left": left - 1}] * 2)
        await task.step("tell", leaves[0].send_nowait, task.id)
        return await task.receive("go", "ci")

    async with serving(client, task_id, level):
        handle = await client.start(level, id=task_id, left=2)
        ids = [await leaves[1].receive() for _ in range(4)]
        await handle.stop(everything=everything)
        tree = [await client.get(each).show() for each in await client.ids() if each.startswith(task_id)]
        assert [(each.status, each.access.withdrawn) for each in tree] == [("stopped", everything)] * 7
        await handle.send("go on")
        for each in ids:
            await client.get(each).send("green", "ci")
        assert await handle.result() == [["green", "green"]] * 2
    for end in leaves:
        end.close()


async def test_a_child_that_a_person_stops_is_an_error_to_its_parent(client, task_id):
    @program
    async def idle(task):
        await task.receive("never")

    @program
    async def root(task):
        try:
            await (await task.spawn("idle", idle)).result()
        except ChildFailed as error:
            return error.state

    async with serving(client, task_id, root):
        handle = await client.start(root, id=task_id)
        await unloaded(handle)
        await (await first_child(client, handle)).stop()
        assert await handle.result() == "stopped"


async def test_a_tree_has_a_depth_and_a_size(client, task_id, monkeypatch):
    @program
    async def deep(task):
        try:
            return 1 + await (await task.spawn("next", deep)).result()
        except deadreckon.CallFailed as error:
            assert "levels deep" in str(error) or "which is the limit" in str(error)
            return 0

    async with serving(client, task_id, deep):
        assert await (await client.start(deep, id=task_id)).result() == limits.CHILD_LEVELS
        monkeypatch.setattr(limits, "CHILDREN_PER_TREE", 2)
        assert await (await client.start(deep, id=f"{task_id}-small")).result() == 2


async def test_the_roots_limit_counts_the_turns_of_its_children(client, task_id, tmp_path):
    model = script(tmp_path, *[calls("sleep", seconds=n / 1e6) for n in range(9)])

    @program
    async def root(task):
        await task.turn("plan", str)
        await (await task.spawn("work", deadreckon.agent, prompt="Work", model=model)).result()

    async with serving(client, task_id, root):
        handle = await client.start(root, id=task_id, max_turns=4)
        with pytest.raises(NoResult, match="the limit of 4 turns is reached"):
            await handle.result()
        assert (await (await first_child(client, handle)).show()).turns == 3


async def test_a_child_cannot_get_back_a_tool_that_its_parent_lacks(client, task_id, tmp_path):
    paid = []

    @tool
    def pay():
        paid.append(1)

    model = script(tmp_path, calls("pay"), calls("delegate", prompt="Pay", tools=["pay"]), {"text": "done"})
    with anyio.fail_after(60):
        async with client.task(task_id, tools=[pay]) as task:
            child = await task.spawn("a", deadreckon.agent, prompt="Pay", model=model, tools=["delegate"])
            assert await child.result() == "done"
    assert sum(each.startswith(task_id) for each in await client.ids()) == 3
    assert not paid
