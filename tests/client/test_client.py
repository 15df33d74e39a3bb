"""`deadreckon.connect()`, in this process, on a real embedded stack."""

import asyncio
import contextlib
import contextvars
import os
import threading
import time

import pytest

import deadreckon
from deadreckon import (
    ApprovalNeeded,
    Call,
    CallFailed,
    DynamicTool,
    OutcomeUnknown,
    Rejected,
    Stopped,
    UsageError,
    tool,
)
from deadreckon.bus import rpc
from deadreckon.services.agent.script_model import ScriptModel
from support.scripts import DONE, use, write
from support.trees import contents, wipe

pytestmark = pytest.mark.anyio


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool(key_ttl=60)
    def send(call: Call, text: str, copies: int = 1):
        sent.append(text)
        return {"id": len(sent)}

    return send


def ledger(summary):
    return [(op.name, op.state, op.attempts) for op in summary.operations]


async def test_a_second_run_gets_receipts_turns_steps_and_files_back(client, task_id, tmp_path, send, sent):
    asked, folder = [], tmp_path / "work"

    async def model(prompt):
        asked.append(prompt)
        return {"text": ("hi",), "usage": {"prompt_tokens": 7, "completion_tokens": 2}}

    async def program(**more):
        async with client.task(task_id, workspace=folder) as task:
            reply = await task.turn("ask", model, "hello")
            size = await task.step("write", lambda: (task.workspace / "a").write_text("x" * len(asked)))
            receipts = [await task.call(name, send, text="pay", **more) for name in ("first", "second")]
            task.answer = "paid"
            return reply["text"], size, receipts

    first = await program()
    before = contents(folder)
    wipe(folder)
    assert await program(copies=1) == first == (["hi"], 1, [{"id": 1}, {"id": 2}])
    assert (asked, sent, contents(folder)) == (["hello"], ["pay", "pay"], before)
    shown = await client.get(task_id).show()
    assert (shown.status, shown.answer, shown.turns, shown.tokens["input"]) == ("completed", "paid", 1, 7)
    assert await client.sql(f"SELECT op, state FROM operations WHERE task = '{task_id}' ORDER BY op") == [
        {"op": "op-1", "state": "confirmed"},
        {"op": "op-2", "state": "confirmed"},
    ]
    with pytest.raises(UsageError, match="'first' stands for op-1"):
        await program(copies=2)


async def test_a_task_that_is_left_open_keeps_its_files_and_asks_nobody(client, task_id, tmp_path, send, sent):
    folder = tmp_path / "work"
    for message in ("one", "two"):
        async with client.task(task_id, workspace=folder) as task:
            task.leave_open()
            await task.call(message, send, text=message)
            (folder / message).write_text("outside any step")
        wipe(folder)
        shown = await client.get(task_id).show()
        assert (shown.status, shown.answer, shown.inbox) == ("waiting", None, [])
    async with client.task(task_id, workspace=folder):
        assert (sent, sorted(contents(folder))) == (["one", "two"], ["one", "two"])
    assert (await client.get(task_id).show()).status == "completed"


async def test_an_unknown_is_hard_to_swallow_and_holds_other_actions(client, task_id, send, sent):
    @tool
    def mail():
        sent.append("mail")
        raise TimeoutError("no reply")

    async def program():
        async with client.task(task_id) as task:
            try:
                await task.call("mail", mail)
            except Exception:
                sent.append("swallowed")
            return await task.call("pay", send, text="pay")

    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match=f"deadreckon resolve {task_id} op-1"):
            await program()
    with pytest.raises(OutcomeUnknown, match=r"'pay' .* is held"):
        async with client.task(task_id) as task:
            await task.call("pay", send, text="pay")
    handle = client.get(task_id)
    assert (sent, (await handle.show()).status) == (["mail"], "needs_decision")
    await handle.stop()
    await handle.send("go on")
    assert (await handle.show()).status == "needs_decision"
    await handle.resolve("op-1", "happened", "it is in the sent folder")
    await program()
    assert (sent, (await handle.show()).status) == (["mail", "pay"], "completed")


async def test_a_lost_reply_is_settled_by_the_contract(client, task_id, sent):
    @tool(settle_within=5)
    async def file(call: Call):
        sent.append(call.key)
        raise ConnectionResetError

    @file.lookup
    async def find(call: Call):
        return [{"key": key} for key in sent if key == call.key]

    async with client.task(task_id) as task:
        assert await task.call("file", file) == {"key": sent[0]}
    assert len(sent) == 1


async def test_l1_a_failure_that_was_handled_stands_and_one_that_ended_the_program_is_tried_again(
    client, task_id, send, sent
):
    down = {"card", "ship"}

    @tool
    def act(what: str):
        if what in down:
            raise Rejected(f"{what} is down")
        sent.append(what)

    async def program():
        async with client.task(task_id) as task:
            try:
                await task.call("card", act, what="card")
            except CallFailed:
                await task.call("transfer", send, text="transfer")
            await task.call("ship", act, what="ship")

    with pytest.raises(CallFailed, match="ship is down") as raised:
        await program()
    assert isinstance(raised.value.__cause__, Rejected)
    assert (await client.get(task_id).show()).status == "failed"
    down.clear()
    await program()
    assert sent == ["transfer", "ship"]


async def test_approvals_stops_and_undo(client, task_id, sent):
    @tool(approval=True)
    def wire(amount: int):
        sent.append(amount)

    wire.undo(lambda amount: sent.append(-amount))
    handle = client.get(task_id)

    async def program(name, **options):
        async with client.task(task_id, tools=[wire], **options) as task:
            await task.call(name, wire, amount=10)

    with pytest.raises(ApprovalNeeded, match="deadreckon approve"):
        await program("one")
    waiting = asyncio.create_task(program("one", wait_for_person=60))
    await handle.approve("op-1")
    await waiting
    await handle.undo("op-1")
    await program("one")
    assert sent == [10, -10]

    with pytest.raises(ApprovalNeeded):
        await program("two")
    await handle.stop()
    with pytest.raises(Stopped, match="deadreckon send"):
        await program("two")
    assert sent == [10, -10]


async def test_tools_run_on_the_callers_loop_with_its_context_and_effects_one_at_a_time(client, task_id):
    user, running, seen = contextvars.ContextVar("user"), [], []

    async def act(call, arguments):
        running.append(call.op)
        await asyncio.sleep(0)
        seen.append((arguments["call"], user.get(), threading.current_thread(), len(running)))
        running.pop()

    async def one(task, name):
        user.set(name)
        await task.perform(name, DynamicTool("write_file", act), {"call": name})

    async with client.task(task_id) as task:
        await asyncio.gather(*(one(task, name) for name in "abc"))
        with pytest.raises(CallFailed) as raised:
            await task.perform("again", DynamicTool("write_file", act), {"call": "a"}, guard_repeats=True)
    assert sorted(seen) == [(name, name, threading.current_thread(), 1) for name in "abc"]
    assert "already happened" in raised.value.for_model


async def test_calls_side_by_side_each_run_the_tool_that_they_were_given(client, task_id):
    def mail_to(who):
        @tool
        def mail():
            return who

        return mail

    async with client.task(task_id) as task:
        assert await asyncio.gather(*(task.call(who, mail_to(who)) for who in "abc")) == list("abc")


async def test_two_steps_of_one_name_do_not_both_run(client, task_id):
    async with client.task(task_id) as task:
        with pytest.raises(UsageError, match="a name of its own"):
            await task.step("a", task.step, "a", dict)


async def test_a_caught_approval_still_waits_for_its_person(client, task_id, sent):
    @tool(approval=True)
    def wire():
        sent.append("wire")

    async def program():
        async with client.task(task_id) as task:
            with contextlib.suppress(ApprovalNeeded):
                await task.call("wire", wire)
        return (await client.get(task_id).show()).status

    assert await program() == "needs_decision"
    await client.get(task_id).approve("op-1")
    assert (await program(), sent) == ("completed", ["wire"])


async def test_every_failure_of_a_group_that_ended_the_block_is_tried_again(client, task_id, sent):
    @tool
    def act():
        if not sent:
            raise Rejected("down")

    async def program():
        async with client.task(task_id) as task:
            results = await asyncio.gather(*(task.call(name, act) for name in "ab"), return_exceptions=True)
            if any(results):
                raise ExceptionGroup("as a TaskGroup does", results)

    with pytest.raises(ExceptionGroup):
        await program()
    sent.append("up")
    await program()
    assert (await client.get(task_id).show()).status == "completed"


@pytest.mark.parametrize("more_steps", [0, 1])
async def test_a_folder_that_goes_is_an_error_and_no_failure_of_the_task(client, task_id, tmp_path, more_steps):
    with pytest.raises(deadreckon.LeaseLost, match="Run it again"):
        async with client.task(task_id, workspace=tmp_path / "work") as task:
            await task.step("write", (task.workspace / "a").write_text, "x")
            wipe(task.workspace)
            for _ in range(more_steps):
                await task.step("more", dict)
    assert (await client.get(task_id).show()).status == "waiting"


async def test_an_entry_that_is_cancelled_at_the_last_moment_gives_the_lease_back(client, task_id, monkeypatch):
    async def then_cancel(entered):
        await asyncio.wrap_future(entered)
        entry.cancel()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr("deadreckon.client.program.task.awaited", then_cancel)
        entry = asyncio.create_task(client.task(task_id).__aenter__())
        await asyncio.wait([entry])
    assert entry.cancelled()
    async with client.task(task_id) as task:
        assert await task.step("a", int) == 0


async def test_misuse_says_what_to_write(client, task_id, send, tmp_path):
    @tool(effect="none")
    async def nested():
        await task.call("inner", send, text="x")

    with pytest.raises(UsageError, match="enter the task first"):
        await client.task(task_id).call("a", send, text="x")
    async with client.task(task_id) as task:
        await task.step("taken", dict)
        for mistake, message in (
            (lambda: task.call(send, send, text="x"), "the name comes first"),
            (lambda: task.call("a", print), "Put @deadreckon.tool"),
            (lambda: task.call("a", send, txt="x"), r"do not fit send\(text: str, copies: int = 1\)"),
            (lambda: task.call("a", send, text=object()), "has no JSON form"),
            (lambda: task.call("taken", send, text="x"), "names a recorded step"),
            (lambda: task.call("x" * 513, send, text="x"), "1 to 512"),
            (lambda: task.step("a", asyncio.sleep(0)), "not yet called"),
            (lambda: task.step("a", send), "task.call for a tool"),
            (lambda: task.record("a", float("nan")), "not a JSON number"),
        ):
            with pytest.raises(UsageError, match=message):
                await mistake()
        with pytest.raises(CallFailed, match="cannot make a call on the same task"):
            await task.call("outer", nested)
    with pytest.raises(UsageError, match="has ended"):
        await task.call("late", send, text="x")
    with pytest.raises(UsageError, match="cannot gain or lose"):
        async with client.task(task_id, workspace=tmp_path):
            pass
    with pytest.raises(UsageError, match="no option workdir"):
        client.task(task_id, workdir=".")
    for option, value in (("files", "kep"), ("wait_for_person", None), ("tools", send)):
        with pytest.raises(UsageError, match=f"^{option} is "):
            client.task(task_id, **{option: value})


async def test_our_agent_is_submitted_followed_and_steered(client, task_id, rig, sent):
    @tool(approval=True)
    def wire(amount: int):
        sent.append(amount)

    model = rig.script([write("a", "1"), use("wire", amount=5), DONE, {"text": "more"}])
    task = await client.submit("pay", id=task_id, model=model, tools=[wire], workspace=rig.workspace)
    positions = []
    async for event in task.events():
        positions.append(event.n)
        if event.type == "approval_requested":
            await task.approve(event.body["op"])
    assert positions == list(range(1, len(positions) + 1))
    assert (sent, (await task.show()).status, (rig.workspace / "a").read_text()) == ([5], "completed", "1")
    await task.send("go on")
    assert (await task.wait()).answer == "more"
    assert await anext(event.n async for event in task.events(after=7)) == 8
    with pytest.raises(UsageError, match="another prompt"):
        await client.submit("other", id=task_id, model=model)


def test_the_blocking_form(stack, task_id, send, sent):
    @tool(effect="none")
    async def read():
        return "x" * 100_000

    for _ in range(2):
        with deadreckon.connect() as client, client.task(task_id) as task:
            assert task.call("pay", send, text="pay") == {"id": 1}
            assert len(task.call("read", read)) == 100_000
            assert task.step("pid", lambda: [os.getpid(), len(sent)]) == [os.getpid(), 1]
            assert task.names() == ["pid"]
    with pytest.raises(UsageError, match="client is closed"):
        client.ids()


@pytest.mark.slow
async def test_a_blocked_loop_keeps_its_lease_and_a_second_run_is_refused(rig, send, sent, monkeypatch):
    monkeypatch.setenv("TEST_RIG", rig.env["TEST_RIG"])
    async with deadreckon.connect(home=rig.home, lease_seconds=1) as client, client.task("t") as task:
        time.sleep(2)
        with pytest.raises(deadreckon.DeadreckonError, match="another run has t"):
            async with client.task("t"):
                pass
        await task.call("pay", send, text="pay")
    assert sent == ["pay"]


@pytest.mark.slow
async def test_the_readers_of_the_log_know_such_a_task(client, stack, task_id, send, tmp_path):
    @tool(approval=True)
    def wire():
        return "wired"

    async def program():
        async with client.task(task_id, workspace=tmp_path / "work", wait_for_person=60) as task:
            await task.turn("ask", lambda: {"usage": {"input_tokens": 5, "output_tokens": 1}})
            await task.call("wire", wire)

    with pytest.raises(ApprovalNeeded):
        async with client.task(task_id, workspace=tmp_path / "work") as task:
            await task.call("wire", wire)
    assert "run its program again" in stack.cli("approve", task_id, "op-1").err
    async with client.task(task_id, workspace=tmp_path / "work", tools=[send]) as task:  # a new tool voids no approval
        await task.call("wire", wire)
    await program()

    bundle = tmp_path / "bundle"
    stack.cli("audit", "export", task_id, "-o", bundle)
    stack.cli("audit", "verify", bundle)
    assert "wire" in stack.cli("report", task_id).out and "wire" in stack.cli("inventory", task_id).out
    assert stack.cli("replay", task_id, "--json").json["request"] is None
    assert stack.cli("replay", task_id, "--at", 5, "--json").json["request"] is None
    assert stack.cli("resume", task_id, "--json").json["status"] == "completed"
    assert "program's own" in stack.cli("rewind", task_id, "--to", 3, status=1).err
    assert await client.sql(f"SELECT turn, input_tokens FROM token_use WHERE task = '{task_id}'") == [
        {"turn": 1, "input_tokens": 5}
    ]


async def test_our_agent_in_a_program_waits_for_a_model_that_outlasts_a_held_request(stack, task_id, monkeypatch):
    progress = threading.Semaphore(0)
    told, answer = rpc.Server._progress, ScriptModel.answer

    def noting(self, work, asker):
        progress.release()
        return told(self, work, asker)

    async def slowly(*arguments):
        while progress.acquire(blocking=False):
            pass
        assert await asyncio.to_thread(progress.acquire, timeout=60), "its caller was not told that it goes on"
        return await answer(*arguments)

    monkeypatch.setattr(rpc, "_HOLD_SECONDS", 0.01)
    monkeypatch.setattr(rpc.Server, "_progress", noting)
    monkeypatch.setattr(ScriptModel, "answer", slowly)
    async with deadreckon.connect() as client:
        task = await client.submit("go", id=task_id, model=stack.script([DONE], task_id))
        assert (await task.wait()).status == "completed"


async def test_an_undo_by_hand_is_recorded_and_runs_nothing(client, task_id, send, sent):
    async with client.task(task_id) as task:
        await task.call("pay", send, text="pay")
    await client.get(task_id).undo("op-1", "refunded it at the bank", by_hand=True)

    (op,) = (await client.get(task_id).show()).operations
    assert (op.undone_by, sent) == ("hand", ["pay"])
