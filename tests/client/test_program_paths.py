"""A program that is run again takes the same path, or stops before a new outside action."""

import asyncio
import contextlib
import os
import sys
import textwrap

import pytest

import deadreckon
from deadreckon import ApprovalNeeded, DeadreckonError, NeedsDecision, UsageError, tool
from deadreckon.client.program import entering

pytestmark = pytest.mark.anyio


class Killed(BaseException):
    """Leaves the log as a kill between two calls does."""


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool(key_ttl=60)
    def send(text: str):
        sent.append(text)

    return send


@pytest.fixture
def refund(sent):
    @tool(approval=True)
    def refund(order: int):
        sent.append(f"refund {order}")

    return refund


@pytest.fixture
def run(client, task_id):
    async def run(program, *, killed=False):
        with contextlib.suppress(Killed):
            async with client.task(task_id) as task:
                await program(task)
                if killed:
                    raise Killed
        return await client.get(task_id).show()

    return run


def kinds(summary):
    return [item.kind for item in summary.inbox]


@pytest.mark.parametrize("form", ["step", "turn"])
async def test_a_name_is_used_once_a_run(run, form):
    async def program(task):
        for page in range(3):
            await getattr(task, form)("page", int, page)

    with pytest.raises(UsageError, match="a name of its own"):
        await run(program)


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined with {code}")
        self.code, self.card = code, card


@pytest.mark.parametrize("killed", [True, False])
@pytest.mark.parametrize("error", [Declined(51, card="visa"), FileNotFoundError(2, "gone", "a.txt"), KeyError("k")])
async def test_an_error_that_was_caught_comes_again(run, send, sent, error, killed):
    caught = []

    def check():
        if not sent:
            raise error

    async def program(task):
        try:
            await task.step("check", check)
            await task.call("card", send, text="card")
        except type(error) as seen:
            caught.append((str(seen), vars(seen)))
            await task.call("transfer", send, text="transfer")

    await run(program, killed=killed)

    assert ((await run(program)).status, sent) == ("completed", ["transfer"])
    assert caught == [(str(error), vars(error))] * 2


async def test_a_timeout_that_was_caught_comes_again(run, send, sent):
    async def program(task):
        try:
            await asyncio.wait_for(task.step("quote", asyncio.sleep, 0 if sent else 60), 0.2)
            await task.call("quoted", send, text="quoted")
        except TimeoutError:
            await task.call("estimate", send, text="estimate")

    await run(program, killed=True)

    assert ((await run(program)).status, sent) == ("completed", ["estimate"])


@pytest.mark.slow
@pytest.mark.parametrize("slow", ["call", "second step"])
async def test_a_timeout_around_a_call_or_several_steps_comes_again_after_a_clean_end(run, send, sent, slow):
    @tool(key_ttl=60)
    async def quote():
        await expired.wait()

    async def program(task):
        try:
            async with asyncio.timeout(2.5 if slow == "second step" else 1):
                if slow == "call":
                    await task.call("quote", quote)
                else:
                    await task.step("first", asyncio.sleep, 2.3)
                    await task.step("second", asyncio.sleep, 0 if sent else 60)
            await task.call("ship", send, text="ship")
        except TimeoutError:
            expired.set()
            await task.call("refund", send, text="refund")

    expired = asyncio.Event()
    await run(program)

    assert ((await run(program)).status, sent) == ("completed", ["refund"])


async def test_a_timeout_that_does_not_come_again_stops_the_run(run, send, sent):
    async def program(task):
        try:
            await asyncio.wait_for(task.step("quote", asyncio.sleep, 0 if sent else 60), None if sent else 0.2)
            await task.call("quoted", send, text="quoted")
        except TimeoutError:
            await task.call("estimate", send, text="estimate")

    await run(program)
    with pytest.raises(NeedsDecision, match="'quote' was not cancelled"):
        await run(program)
    assert sent == ["estimate"]


@pytest.mark.parametrize("how", ["as_completed", "wait"])
async def test_results_come_again_in_the_order_in_which_they_finished(run, send, sent, how):
    async def program(task):
        decided = asyncio.Event()
        quotes = [asyncio.create_task(task.step("a", decided.wait)), asyncio.create_task(task.step("b", str, "b"))]
        if how == "wait":
            (first,), _ = await asyncio.wait(quotes, return_when=asyncio.FIRST_COMPLETED)
        else:
            first = next(asyncio.as_completed(quotes))
        winner = await first
        decided.set()
        await asyncio.gather(*quotes)
        await task.call(f"buy-{winner}", send, text=str(winner))

    await run(program)

    assert ((await run(program)).status, sent) == ("completed", ["b"])


async def test_every_try_of_a_step_that_was_given_up_fails_again(client, task_id, tmp_path, send, sent):
    def reserve():
        if not sent:
            raise OSError("down")

    for _ in range(2):
        async with client.task(task_id, workspace=tmp_path / "work") as task:
            for _ in range(3):
                with contextlib.suppress(OSError):
                    await task.step("reserve", reserve)
                    await task.call("ship", send, text="ship")
                    break
            else:
                await task.call("refund", send, text="refund")

    assert sent == ["refund"]


def test_a_step_that_wrote_and_then_failed_the_block_leaves_its_line_once(stack, task_id, tmp_path):
    def append(*errors):
        with open(tmp_path / "work/lines", "a") as file:
            file.write("line\n")
        if errors:
            raise errors[0]

    with deadreckon.connect() as client:
        with pytest.raises(OSError, match="full"), client.task(task_id, workspace=tmp_path / "work") as task:
            task.step("append", append, OSError("full"))
        (tmp_path / "work/notes").write_text("a person's")
        with client.task(task_id, workspace=tmp_path / "work") as task:
            task.step("append", append)

    assert [(tmp_path / "work" / name).read_text() for name in ("lines", "notes")] == ["line\n", "a person's"]


@pytest.mark.parametrize("killed", [True, False])
async def test_an_error_that_cannot_be_made_again_stops_the_run_if_it_does_not_come(run, send, sent, killed):
    def check():
        if not sent:
            raise RuntimeError(object())

    async def program(task):
        try:
            await task.step("check", check)
            await task.call("card", send, text="card")
        except RuntimeError:
            await task.call("transfer", send, text="transfer")

    await run(program, killed=killed)
    with pytest.raises(NeedsDecision, match="'check' has succeeded"):
        await run(program)
    assert sent == ["transfer"]


async def test_a_step_that_is_tried_again_or_ended_the_block_is_not_bound_to_fail(run, send, sent):
    outcomes = [OSError("1"), None, OSError("2"), None]

    def flaky():
        if error := outcomes.pop(0):
            raise error

    async def program(task):
        for _ in range(2):
            with contextlib.suppress(OSError):
                await task.step("first", flaky)
                break
        await task.call("a", send, text="a")
        await task.step("second", flaky)
        await task.call("b", send, text="b")

    with pytest.raises(OSError, match="2"):
        await run(program)

    assert ((await run(program)).status, sent) == ("completed", ["a", "b"])


async def test_another_branch_is_stopped_until_a_person_accepts_it(run, send, sent, client, task_id):
    def branch(name):
        return lambda task: task.call(name, send, text=name)

    await run(branch("card"), killed=True)
    with pytest.raises(NeedsDecision, match="came to 'transfer' without 'card'"):
        await run(branch("transfer"))

    shown = await client.get(task_id).show()
    assert (shown.status, kinds(shown), sent) == ("needs_decision", ["path"], ["card"])
    assert (await run(lambda task: task.recall("only a look"))).status != "completed"
    with pytest.raises(NeedsDecision):
        await run(branch("transfer"))
    await client.get(task_id).accept("the code has changed")
    assert ((await run(branch("transfer"))).status, sent) == ("completed", ["card", "transfer"])
    assert ((await run(branch("next message"))).status, len(sent)) == ("completed", 3)


async def test_branches_side_by_side_nested_calls_and_a_programs_own_checkpoints_stay_on_the_path(run, send, sent):
    async def chain(task, name, length):
        for n in range(length):
            await asyncio.sleep(0.1 if name == "slow" else 0)
            await task.call(f"{name}-{n}", send, text=f"{name}-{n}")

    async def program(task, length):
        if await task.recall("prepared") is None:
            await task.call("prepare", send, text="prepare")
            await task.record("prepared", True)
        await task.step("outer", task.call, "inner", send, text="inner")
        await asyncio.gather(chain(task, "quick", length), chain(task, "slow", 2))

    await run(lambda task: program(task, 1), killed=True)

    assert (await run(lambda task: program(task, 2))).status == "completed"
    assert sorted(sent) == ["inner", "prepare", "quick-0", "quick-1", "slow-0", "slow-1"]


async def test_an_approved_call_is_not_dropped_by_a_run_that_does_something_else(
    run, refund, send, sent, client, task_id
):
    with pytest.raises(ApprovalNeeded):
        await run(lambda task: task.call("refund-1", refund, order=1))
    await client.get(task_id).approve("op-1")

    shown = await run(lambda task: task.call("reply-2", send, text="hello"))

    assert (shown.status, [item.op for item in shown.inbox if item.op], sent) == ("waiting", ["op-1"], ["hello"])
    assert await client.sql(f"SELECT needs_attention FROM tasks WHERE task = '{task_id}'") == [
        {"needs_attention": True}
    ]
    with pytest.raises(ApprovalNeeded, match=r"'refund-3' .* is held, since 'refund-1'"):
        await run(lambda task: task.call("refund-3", refund, order=1))
    shown = await run(lambda task: task.call("refund-1", refund, order=1))
    assert (shown.status, shown.inbox, sent) == ("completed", [], ["hello", "refund 1"])


async def test_one_run_can_ask_about_several_calls_of_a_tool(run, refund):
    async def program(task):
        for order in (1, 2):
            with contextlib.suppress(ApprovalNeeded):
                await task.call(f"refund-{order}", refund, order=order)

    assert kinds(await run(program)) == ["approval", "approval"]


async def test_a_finished_program_stays_finished_when_a_later_run_is_refused(run, send, client, task_id):
    await run(lambda task: task.call("a", send, text="one"))
    with pytest.raises(UsageError, match="stands for op-1"):
        await run(lambda task: task.call("a", send, text="two"))

    assert (await client.get(task_id).show()).status == "completed"


@pytest.mark.parametrize(("code", "status"), [(0, "completed"), (None, "completed"), (2, "failed"), ("no", "failed")])
def test_an_exit_in_the_block_ends_the_task(stack, task_id, code, status):
    with deadreckon.connect() as client:
        with pytest.raises(SystemExit), client.task(task_id):
            sys.exit(code)
        assert client.get(task_id).show().status == status


@pytest.mark.parametrize("limit", [{"max_turns": 1}, {"max_tokens": 5}, {"max_cost": 1}])
async def test_limits_hold_for_a_program(stack, task_id, limit):
    asked = []

    def ask():
        asked.append(1)
        return {"usage": {"input_tokens": 5, "output_tokens": 1}}

    async def program(**settings):
        async with deadreckon.connect(**settings) as client, client.task(task_id) as task:
            for n in range(4):
                await task.turn(f"turn-{n}", ask)

    for settings in (limit, {}):
        with pytest.raises(DeadreckonError, match=f"raise the setting {next(iter(limit))}"):
            await program(**settings)
    assert len(asked) == 1
    await program(**dict.fromkeys(limit, float("inf") if "max_cost" in limit else 99))
    assert len(asked) == 4


async def test_turns_side_by_side_do_not_pass_the_limit(stack, task_id):
    asked = []

    async def ask():
        asked.append(1)
        await asyncio.sleep(0.05)

    with pytest.raises(DeadreckonError, match="limit of 2 turns"):
        async with deadreckon.connect(max_turns=2) as client, client.task(task_id) as task:
            await asyncio.gather(*(task.turn(f"turn-{n}", ask) for n in range(5)))
    assert len(asked) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.timeout(30)
def test_a_call_from_a_forked_child_raises(stack, task_id, send):
    with deadreckon.connect() as client, client.task(task_id) as task:
        if (child := os.fork()) == 0:
            try:
                task.call("a", send, text="a")
            except UsageError:
                os._exit(7)
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def program(rig, body, *arguments, **connect):
    source = "import ctypes, os, sys, deadreckon\nfrom support.service_tools import *\n"
    source += f"with deadreckon.connect(**{connect}) as client, client.task('t', workspace='workspace') as task:\n"
    (rig.root / "app.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
    return rig.launch([sys.executable, "app.py", *arguments])


@pytest.mark.slow
def test_work_that_holds_the_gil_past_the_lease_is_recorded(rig, service):
    body = """
        def crunch():
            open("workspace/lines", "a").write("line\\n")
            return ctypes.PyDLL(None).sleep(3)

        task.step("crunch", crunch)
        task.call("in-a-tool", deadreckon.tool(effect="workspace")(crunch))
        task.call("report", keyed, text="done")
    """
    program(rig, body, lease_seconds=1).wait()

    assert (rig.show()["status"], (rig.workspace / "lines").read_text()) == ("completed", "line\n" * 2)
    assert ([event["type"] for event in rig.events()].count("lease_regained") >= 2, len(service.requests)) == (True, 1)
    rig.cli("audit", "export", "t", "-o", rig.root / "bundle")
    rig.cli("audit", "verify", rig.root / "bundle")


@pytest.mark.slow
def test_a_killed_or_failed_program_needs_attention_with_a_command_that_works(rig, service):
    body = """
        assert sys.argv[1:] == ["an argument", "--api-key", "hunter2", "--max-tokens", "500", "--author", "someone"]
        task.call("a", keyed, text="a")
        if not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        task.call("b", keyed, text="b")
        if not os.path.exists("mended"):
            sys.exit("not yet")
    """
    program(rig, body, "an argument", "--api-key", "hunter2", "--max-tokens", "500", "--author", "someone").wait(-9)
    rig.env["API_KEY"] = "hunter2"
    rig.kill_everything()

    assert [row["task"] for row in rig.sql("attention")] == ["t"]
    (item,) = rig.cli("inbox", "--json").json
    assert "hunter2" not in str(rig.events())
    rig.launch(["sh", "-c", item["commands"][0]]).wait(1)
    assert rig.cli("resume", "t", "--json", status=1).json["status"] == "failed"
    (item,) = rig.cli("inbox", "--json").json
    (rig.root / "mended").touch()
    rig.launch(["sh", "-c", item["commands"][0]]).wait()
    assert (rig.show()["status"], rig.cli("inbox", "--json").json, len(service.requests)) == ("completed", [], 2)


@pytest.mark.parametrize("option", ["--authtoken", "--accesstoken", "--pgpassword", "--secretkey", "--stripe-key"])
def test_a_credential_on_the_command_line_is_not_recorded(monkeypatch, option):
    monkeypatch.setattr(sys, "argv", ["app.py"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "app.py", option, "hunter2", "--author", "someone"])

    command = entering._command(None)

    assert ("hunter2" in command, command.endswith("--author someone")) == (False, True)


@pytest.mark.slow
def test_the_advised_command_starts_where_the_program_did(rig):
    source = "import os, deadreckon\nos.chdir('workspace')\n"
    source += "with deadreckon.connect() as client, client.task('t'):\n"
    source += "    if 'DIE' in os.environ: os.kill(os.getpid(), 9)"
    (rig.root / "app.py").write_text(source)
    rig.launch(["env", "DIE=1", sys.executable, "app.py"]).wait(-9)

    (item,) = rig.cli("inbox", "--json").json
    rig.launch(["sh", "-c", item["commands"][0]]).wait()
    assert rig.show()["status"] == "completed"


@pytest.mark.slow
def test_a_step_that_is_cut_off_leaves_its_line_once(rig):
    body = """
        def append():
            with open("workspace/lines", "a") as file:
                file.write("line\\n")
            if len(sys.argv) > 1:
                os.kill(os.getpid(), 9)

        task.step("append", append)
    """
    program(rig, body, "die").wait(-9)
    assert rig.show()["status"] == "waiting"
    (rig.workspace / "notes").write_text("a person's")
    program(rig, body).wait()

    assert [(rig.workspace / name).read_text() for name in ("lines", "notes")] == ["line\n", "a person's"]


def test_a_step_cannot_hand_on_a_mask_in_place_of_a_secret(stack, task_id, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789abcdefghij")
    refused = pytest.raises(UsageError, match="holds a secret")
    with deadreckon.connect() as client, refused, client.task(task_id, workspace=tmp_path / "work") as task:
        task.step("read", lambda: f"KEY={key}")


@pytest.mark.slow
def test_a_tool_that_gave_up_on_its_process_pool_is_not_tried_again(rig, service):
    body = """
        import multiprocessing
        pool = multiprocessing.get_context("fork").Pool(1)

        @deadreckon.tool(settle_within=0.1)
        def send(call: Call):
            return pool.apply_async(post, (call, "slow")).get(timeout=0.2)

        send.lookup(find)
        task.call("send", send)
    """
    service.hold("slow", "before")

    assert program(rig, body, wait=1).process.wait(60) == 1
    assert (len(service.requests), rig.show()["operations"][0]["attempts"]) == (1, 1)
