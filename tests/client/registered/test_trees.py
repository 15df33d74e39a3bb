"""What people read of a tree of tasks, and what stops, rewinds, forks and erasure do to one."""

import anyio
import pytest

import deadreckon
from deadreckon import ChildFailed, program, tool
from deadreckon.cli import views
from deadreckon.client import administration, decisions, history, tasks
from deadreckon.errors import NotFound, Refused
from deadreckon.projections.state.memory import conversation
from deadreckon.projections.views import documents, outlines
from deadreckon.schemas import bundle
from support.bundles import verify
from support.rig import PATIENCE
from support.scripts import DONE, use
from support.served import event, serving, unloaded

pytestmark = pytest.mark.anyio
LARGE = "x" * 40_000


@tool(key_ttl=60, resource="billing")
def bill(n: int):
    return n


@bill.undo
def void(receipt):
    return receipt


@tool
def pay():
    raise TimeoutError


@program
async def leaf(task, doubt: bool):
    await task.call("bill", bill, n=7)
    if doubt:
        await task.call("pay", pay)
    return LARGE


@program
async def branch(task, doubt: bool):
    return await (await task.spawn("leaf", leaf, doubt=doubt)).result()


@program
async def root(task, doubt: bool = False, items: int = 0):
    await task.map("bills", bill, [{"n": n} for n in range(items)])
    return {"size": len(await (await task.spawn("branch", branch, doubt=doubt)).result())}


@program
async def idle(task):
    return await task.receive("go", "ci", timeout=3600)


@program
async def parent_of_idle(task):
    try:
        return await (await task.spawn("idle", idle)).result()
    except ChildFailed as error:
        return str(error)


async def below(handle):
    return [each.task for each in (await handle.report()).descendants]


async def let_go(handle):
    with anyio.fail_after(PATIENCE):
        while any([(await state(handle, each)).leases.current for each in [handle.id, *await below(handle)]]):
            await anyio.sleep(0.05)


async def erase(handle):
    await let_go(handle)
    return await handle._use(administration.erase, "why", False)


async def state(handle, task_id=None):
    return await handle._use(lambda client, own: client.task(task_id or own))


async def test_a_doubt_in_a_grandchild_shows_in_all_that_is_read_of_the_root(client, task_id):
    async with serving(client, task_id, root):
        handle = await client.start(root, id=task_id, doubt=True, items=12)
        shown, report = await handle.wait(), await handle.report()
        middle, last = await below(handle)
        resolve = f'deadreckon resolve {last} op-2 --as happened|not-happened|unknown --note "..."'

        assert report.status == "needs_decision"
        assert [(each.task, each.tool, each.standing, each.commands) for each in report.changes[12:]] == [
            (last, "bill", "stands", [f"deadreckon undo {last} op-1"]),
            (last, "pay", "unknown", []),
        ]
        assert [(each.task, each.commands[0]) for each in report.needs] == [(last, resolve)]
        assert {each.task for each in report.access} == {task_id, middle, last}
        text = documents.render(outlines.of_report(report), "text")
        assert f"{last}: UNKNOWN: op-2 pay" in text
        assert "12 items of the map bills" in text
        assert text.count("REMAINS") == 2

        assert [(each.id, each.status) for each in shown.children] == [(middle, "needs_decision")]
        assert (shown.tree.descendants, shown.tree.doubts) == (2, 1)
        assert resolve in (text := views.details(shown))
        assert "map bills: 12 confirmed" in text
        assert text.count(" bill ") == 1
        assert {each.id: each.parent for each in await client.tasks()}[last] == middle

        used = {each.name: each.used for each in (await handle.inventory()).connections if each.kind == "tool"}
        assert used.keys() == {"bill", "pay"}
        assert used["pay"] == {f"{last} op-2": "unknown"}
        assert len(used["bill"]) == 13

        query = "SELECT task, tool, parent FROM operations WHERE effect = 'external' AND NOT contained"
        _, rows = await handle._use(lambda client, own: client.sql(query, own))
        assert sorted(rows) == [[task_id, "bill", "bills"]] * 12 + [[last, "bill", None], [last, "pay", None]]
        with pytest.raises(NotFound, match=f"started {middle}, which is needs_decision"):
            await handle._use(tasks.result, "op-13")
        with pytest.raises(Refused, match="only started a child"):
            await handle.undo("op-13", "gone", by_hand=True)


async def test_a_childs_question_stays_the_roots_status_once_their_process_has_left(stack, task_id):
    async with deadreckon.connect() as client:
        with anyio.fail_after(PATIENCE):
            assert (await (await client.start(root, id=task_id, doubt=True)).wait()).status == "needs_decision"
    async with deadreckon.connect() as client:
        shown = await client.get(task_id).show()
        assert [shown.status, shown.children[0].status] == ["needs_decision"] * 2
        await client.get(shown.inbox[0].task).resolve("op-2", "happened", "found it")
        await client.get(task_id).resume()
        with anyio.fail_after(PATIENCE):
            assert await client.get(task_id).result() == {"size": len(LARGE)}


async def test_a_trees_bundle_is_whole_or_says_what_it_lacks(client, task_id, tmp_path):
    async with serving(client, task_id, root):
        await (handle := await client.start(root, id=task_id)).result()
    middle, last = await below(handle)

    async def exported(name):
        verdict = await handle.export_audit(tmp_path / name)
        assert verdict.ok
        assert not verdict.notes
        assert [(each.task, each.values) for each in verdict.descendants] == [(middle, 2), (last, 1)]
        assert [op.tool for each in (verdict, *verdict.descendants) for op in each.operations if op.external] == [
            "bill"
        ]
        return (tmp_path / name).read_bytes().split(bundle.FIRST_LINE + b"\n")

    def found(*parts):
        return [(each.kind, each.task) for each in verify((bundle.FIRST_LINE + b"\n").join(parts)).problems]

    (_, _, _, earlier), (first, one, two, three) = await exported("a"), await exported("b")
    assert found(first, one, two, three) == []
    assert found(first, one, two) == [("child", last)]
    assert found(b"", one) == [("child", middle)]
    assert found(first, one, two, earlier) == [("child", last)]
    assert found(first, one, two, three, three) == [("child", last)]
    assert found(first, one, three, two) == [("child", last)] * 2
    assert found(first, one, two, three.replace(b'"n":7}', b'"n":8}')) == [("altered", last)]
    assert "it is a child of" in verify(bundle.FIRST_LINE + b"\n" + three).notes[0]

    assert await handle._use(tasks.result, "op-1") == LARGE
    rows = await client.sql(f"SELECT parent, program, result FROM tasks WHERE task IN ('{task_id}', '{middle}')")
    assert sorted(rows, key=lambda row: row["program"]) == [
        {"parent": task_id, "program": "branch", "result": None},
        {"parent": None, "program": "root", "result": {"size": len(LARGE)}},
    ]


async def test_a_parent_keeps_an_erased_childs_answer_and_its_own_erasure_takes_the_tree(client, task_id, tmp_path):
    async with serving(client, task_id, root):
        await (handle := await client.start(root, id=task_id)).result()
    middle, last = await below(handle)
    await erase(client.get(last))
    rules = {"grace_seconds": 0}
    cleaned = await handle._use(lambda client, _: administration.gc(client, [middle], rules, dry_run=False, scrub=True))
    assert not cleaned[0].damage
    assert await client.get(middle)._use(tasks.result, "op-1") == LARGE
    assert any(each.startswith(f"{last}: Event") and "1 outside" in each for each in (await handle.report()).caveats)
    assert (await handle.export_audit(tmp_path / "audit")).ok

    assert (await erase(handle)).descendants == (middle, last)
    assert "erased" in (await client.get(middle).show()).reason


async def test_a_doubt_below_refuses_the_erasure_of_the_whole_tree(client, task_id):
    async with serving(client, task_id, root):
        await (handle := await client.start(root, id=task_id, doubt=True)).wait()
        middle, last = await below(handle)
        stopping, has_ended = await handle._use(decisions.stop, "all")
        assert has_ended
        assert [(each.id, each.status) for each in stopping.descendants] == [(middle, "stopped"), (last, "stopped")]
        with pytest.raises(Refused, match=rf"{last}: op-2 \(pay\) may have happened"):
            await erase(handle)
    assert [(await state(handle, each)).life.erasure for each in (task_id, middle, last)] == [None] * 3


async def test_a_live_child_keeps_its_failed_parent_from_erasure(client, task_id):
    @program
    async def careless(task):
        await task.spawn("idle", idle)
        raise ValueError

    async with serving(client, task_id, careless):
        handle = await client.start(careless, id=task_id)
        await unloaded(child := client.get((await event(handle, "child_changed")).body["child"]))
        await event(handle, "task_failed")
        with pytest.raises(Refused, match=f"{child.id} is not at rest"):
            await erase(handle)


async def test_waits_and_messages_are_shown_and_a_parent_does_not_wait_for_an_erased_child(client, task_id, tmp_path):
    async with serving(client, task_id, parent_of_idle):
        handle = await client.start(parent_of_idle, id=task_id)
        child = client.get((await event(handle, "child_changed")).body["child"])
        await event(child, "wait_started")
        await child.send({"late": True}, "other")
        shown = await child.show()
        assert [(each.name, each.topic, each.until is not None) for each in shown.waits] == [("go", "ci", True)]
        assert (shown.parent, shown.unread) == (task_id, {"other": 1})
        assert "unread     1 message on the topic other" in views.details(shown)
        await handle.stop()
        assert (await handle.export_audit(tmp_path / "audit")).ok
        await erase(child)
        await handle.send("go on")
        assert "it was erased" in await handle.result()


async def test_going_back_tells_the_person_and_the_model_what_a_child_did(client, stack, task_id, tmp_path):
    (tools := tmp_path / "tools.py").write_text(
        "from deadreckon import program, tool\n"
        "@tool(key_ttl=60)\ndef bill(n: int):\n    return n\n"
        "@program\nasync def billing(task):\n    return await task.call('bill', bill, n=7)\n"
    )

    async def last_note(handle):
        return conversation(await state(handle))[-1].content.text

    with anyio.fail_after(PATIENCE):
        model = stack.script([use("billing"), DONE], task_id)
        handle = await client.submit("go", id=task_id, model=model, tools=[str(tools)])
        (child,) = (done := await handle.wait()).children
        told = f'by the child {child.id}: op-1 bill({{"n":7}}): DONE and still stands'
        assert (await handle._use(history.fork, f"{task_id}-late", done.events))[1] == []
        assert told in await last_note(await handle.fork(id=f"{task_id}-early", at=1))
        with pytest.raises(Refused, match="would be free of"):
            await client.get(child.id).fork(id=f"{task_id}-free")
        assert [(each.task, each.op, each.tool) for each in await handle.rewind(1)] == [(child.id, "op-1", "bill")]
    assert told in await last_note(handle)
    assert any(f"did not reverse {child.id} op-1" in each.text for each in (await handle.report()).needs)


async def test_a_rewind_leaves_stopped_the_children_that_were_stopped_with_it(client, stack, task_id, tmp_path):
    (tools := tmp_path / "tools.py").write_text(
        "from deadreckon import program\n@program\nasync def idle(task):\n    await task.receive('never')\n"
    )
    with anyio.fail_after(PATIENCE):
        replies = stack.script([use("idle"), DONE], task_id)
        handle = await client.submit("go", id=task_id, model=replies, tools=[str(tools)])
        child = client.get((await event(handle, "child_changed")).body["child"])
        await handle.stop()
        await handle.wait()
        await handle.rewind(1)
        stack.script([DONE], task_id)
        await handle.resume()
        assert (await handle.wait()).status == "completed"
        await handle.send("again")
        await handle.stop()
        await handle.send("and again")
    assert (await child.show()).status == "stopped"


async def test_a_parent_waits_again_for_a_child_that_is_rewound(client, stack, task_id):
    @program
    async def asking(task, model: str):
        return await (await task.spawn("ask", deadreckon.agent, prompt="go", model=model)).result()

    with anyio.fail_after(PATIENCE):
        await (handle := await client.start(asking, id=task_id, model=stack.script([DONE], task_id))).result()
        child = client.get(*await below(handle))
        await let_go(handle)
        await child.rewind(1)
        assert (shown := await handle.show()).status == "waiting"
        assert f"deadreckon resume {child.id}" in views.details(shown)
        await child.resume()
        await child.result()
        await handle.result()
