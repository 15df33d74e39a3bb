"""What the commands do, from Python: going back, files, reports, the inbox and the list."""

import tarfile

import pytest

import deadreckon
from deadreckon import tool
from deadreckon.client import audit
from deadreckon.errors import NotFound, Refused
from support.scripts import DONE, use, write
from support.trees import contents

pytestmark = pytest.mark.anyio


def paying(paid, **contract):
    @tool(effect="external", **contract)
    def pay(amount: int):
        paid.append(amount)

    return pay


async def test_a_task_is_compared_restored_forked_rewound_and_accounted_for(client, task_id, stack, tmp_path):
    paid, work, other = [], tmp_path / "work", tmp_path / "other"
    model = stack.script([write("a", "1"), write("a", "2"), use("pay", amount=5), DONE], task_id)
    task = await client.submit("go", id=task_id, model=model, tools=[paying(paid)], workspace=work)
    first, *_ = [event.n async for event in task.events() if event.type == "operation_confirmed"]

    assert [(each.change, each.path) for each in await task.diff()] == [("added", "a")]
    assert "-1\n" in (await task.diff(first, patch=True))[0].patch
    await task.restore(to=tmp_path / "early", at=first)
    assert contents(tmp_path / "early") == {"a": "1"}

    fork = await task.fork(at=first, id=f"{task_id}-b", workspace=other)
    assert (contents(work), contents(other)) == ({"a": "2"}, {"a": "1"})
    assert (await fork.show()).forked_from.at == first

    standing = await task.rewind(to=first)
    assert [(each.tool, each.args, each.state) for each in standing] == [("pay", {"amount": 5}, "confirmed")]
    assert (contents(work), paid) == ({"a": "1"}, [5])

    report = await task.report()
    assert [(path.outcome, path.path) for path in report.files[-1].paths] == [("reverted", "a")]
    assert [each.standing for each in report.changes if each.tool == "pay"] == ["stands"]
    assert "pay" in [each.name for each in (await task.inventory()).connections]
    exported = await task.export_audit(tmp_path / "t.audit")
    with open(tmp_path / "t.audit", "rb") as file:
        assert audit.verify(file, "t.audit", [exported.key]).ok


def test_the_same_with_no_event_loop(stack, task_id, tmp_path):
    work, model = tmp_path / "work", stack.script([write("a", "1"), write("a", "2"), DONE], task_id)
    with deadreckon.connect() as client:
        task = client.submit("go", id=task_id, model=model, workspace=work)
        first, _ = [event.n for event in task.events() if event.type == "operation_confirmed"]
        assert [each.path for each in task.diff()] == ["a"]
        task.restore(to=tmp_path / "last.tar")

        assert (client.get(task_id).rewind(to=first), contents(work)) == ([], {"a": "1"})
        fork = client.get(task_id).fork(id=f"{task_id}-b", workspace=tmp_path / "other")
        fork.resume()
        assert (fork.wait().status, contents(tmp_path / "other"), contents(work)) == (
            "completed",
            {"a": "2"},
            {"a": "1"},
        )

        assert [each.id for each in client.tasks() if each.id.startswith(task_id)] == [fork.id, task_id]
        assert (task.report().task, task.inventory().task, client.inventory().task) == (task_id, task_id, None)
        assert task.export_audit(tmp_path / "t.audit").ok
        assert [item for item in client.inbox() if item.task == fork.id] == []
        with pytest.raises(Refused, match="is not empty"):
            task.restore(to=work)
    with tarfile.open(tmp_path / "last.tar") as archive:
        assert [archive.extractfile(each).read() for each in archive if each.isfile()] == [b"2"]


async def test_a_refused_rewind_leaves_this_process_as_the_worker(client, task_id, stack):
    paid, model = [], stack.script([use("pay", amount=5), DONE], task_id)
    task = await client.submit("go", id=task_id, model=model, tools=[paying(paid, approval=True)])
    await task.wait()
    (item,) = [item for item in await client.inbox() if item.task == task_id]
    assert [each.status for each in await client.tasks() if each.id == task_id] == ["needs_decision"]

    with pytest.raises(NotFound):
        await task.rewind(to=9999)
    await client.get(task_id).approve(item.op)

    assert ((await task.wait()).status, paid) == ("completed", [5])


async def test_a_task_that_waits_for_a_person_can_be_rewound_by_its_own_host(client, task_id, stack):
    paid, model = [], stack.script([use("pay", amount=5), DONE], task_id)
    task = await client.submit("go", id=task_id, model=model, tools=[paying(paid, approval=True)])
    await task.wait()

    assert await task.rewind(to=1) == []
    assert ([op.state for op in (await task.show()).operations], paid) == (["cancelled"], [])
