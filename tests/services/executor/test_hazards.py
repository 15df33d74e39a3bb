"""Ways in which work can outlive its attempt, or a folder change under a live task."""

import signal

import anyio
import pytest
from msgspec.structs import replace

from deadreckon import Call, tool
from support.bench import simulated
from support.remote import Remote
from support.rig import eventually, ledger
from support.scripts import DONE, call, turn, use, write
from support.trees import contents, walk


def test_a_removal_that_is_under_way_is_not_committed(rig):
    for i in range(3000):
        (rig.workspace / f"{i % 30}").mkdir(exist_ok=True)
        (rig.workspace / f"{i % 30}/{i}").touch()
    before = walk(rig.workspace)
    tools = rig.tools("""
import shutil
from deadreckon.snapshots import scan
take = scan.take

@tool(effect="external")
def meanwhile(call: Call):
    def rm_goes_on(*arguments):  # a third of the tree between one walk and the next, and the root last
        for folder in list(call.workspace.iterdir())[:10]:
            shutil.rmtree(folder)
        if not any(call.workspace.iterdir()):
            call.workspace.rmdir()
            scan.take = take
        return take(*arguments)
    scan.take = rm_goes_on
""")

    rig.cli(*rig.task([use("meanwhile"), DONE], tools=tools))

    assert walk(rig.workspace) == before


@simulated
async def test_no_tool_sees_a_folder_that_was_emptied_between_calls(bench):
    async def meanwhile(_):
        (bench.workspace / "a").unlink()
        return use("read_file", path="a")

    assert await bench.run([write("a", "1"), meanwhile, DONE], workspace=True) == "completed"
    assert bench.results()[1] == "1"


@simulated
async def test_a_cut_off_tool_is_not_run_again_on_changes_that_a_person_kept(bench):
    @tool(effect="workspace")
    def append(call: Call):
        with open(call.workspace / "journal", "a") as journal:
            journal.write("once")

    await bench.submit([use("append"), DONE], append, workspace=True)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    (bench.root / "home/spool/t/op-1.footprint").unlink()  # so nobody can tell whose changes they are
    assert await bench.restart() == "needs_decision"

    assert await bench.restart(files="keep") == "completed"
    assert contents(bench.workspace) == {"journal": "once"}
    assert "a person kept the files" in bench.results()[0]


@simulated
async def test_nothing_follows_a_workspace_tool_until_its_thread_ends(bench):
    @tool(effect="workspace", timeout=1)
    async def slow(call: Call):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(30)
            (call.workspace / "a").write_text("stale")

    await bench.run([use("slow"), write("a", "good"), DONE], slow, workspace=True)
    await anyio.sleep(60)

    assert contents(bench.workspace) == {"a": "good"}
    assert "task_stalled" in bench.types()


CHILD_TOOLS = """
import asyncio, subprocess
@tool(settle_within=0.01, timeout=1)
async def awaited():
    await (await asyncio.create_subprocess_exec("sleep", "951")).wait()

@tool(settle_within=0.01)
def untagged():
    subprocess.run(["/bin/sleep", "952"], env={"TEST_RIG": __import__("os").environ["TEST_RIG"]})

awaited.lookup(lambda: []), untagged.lookup(lambda: [])
"""


@pytest.mark.slow
def test_an_attempt_is_not_over_while_a_child_of_it_may_live(rig):
    tools = rig.tools(CHILD_TOOLS)
    runs = {
        name: rig.task([use(name), DONE], "--wait", 3, id=name, tools=tools, workspace=False)
        for name in ("awaited", "untagged")
    }
    killed = rig.start(*runs["untagged"])
    eventually(lambda: rig.running("/bin/sleep", "952"))
    killed.kill()

    for name, run in runs.items():
        assert ledger(rig.cli(*run, status=4).json) == [(name, "unknown", 1)]


def test_ctrl_c_lets_an_outside_call_finish_and_starts_no_other(rig, service):
    tools = rig.tools("""
import os, time
from support.service_tools import post
@tool(effect="external")
def slow(call: Call, text: str):
    receipt = post(call, text)
    while not os.path.exists("go"):
        time.sleep(0.01)
    return receipt
""")
    run = rig.start(*rig.task([turn(call("slow", text="a"), call("slow", text="b")), DONE], tools=tools))
    eventually(service.texts)
    run.process.send_signal(signal.SIGINT)
    run.says("Waiting up to")
    (rig.root / "go").touch()

    run.wait(4)
    assert (ledger(rig.show()), service.texts()) == ([("slow", "confirmed", 1), ("slow", "intended", 0)], ["a"])


@simulated
async def test_a_receipt_is_recorded_before_a_slow_checkpoint_ends(bench):
    @tool
    def pay():
        bench.hub.kill()  # a new grant, and so the checkpoint, must now wait
        bench.worker.context.grants._grants.clear()
        return "receipt"

    await bench.submit([use("pay"), DONE], pay, workspace=True)
    await bench.start_worker()
    await bench.until(lambda task: task.ledger.operations and task.ledger.operations["op-1"].receipt)
    assert "checkpoint_failed" not in bench.types()
    bench.worker.kill()
    await bench.start_hub()

    assert (await bench.restart(), bench.ledger) == ("completed", [("pay", "confirmed", 1)])


@simulated
async def test_a_new_optional_parameter_does_not_blind_the_repeat_guard(bench):
    paid = []
    await bench.run([use("pay", amount=5), DONE] * 2, tool(name="pay")(lambda amount: paid.append(amount)))
    bench.deploy(tool(name="pay")(lambda amount, memo="": paid.append(amount)))
    bench.worker.kill()
    await bench.command("send", text="again")

    assert (await bench.restart(), paid) == ("completed", [5])


@simulated
async def test_a_sleep_counts_from_its_place_in_the_turn(bench):
    await bench.run([turn(call("sleep", seconds=100), call("sleep", seconds=50)), DONE])
    assert 150 <= bench.task.updated_at - bench.task.created_at < 152


@simulated
async def test_an_undo_gets_a_real_receipt_or_does_not_run(bench):
    remote = Remote(bench, "reply lost", "reply lost")
    await bench.run([use("send", text="a"), use("send", text="b"), DONE], remote.tool())
    for op, receipt in (("op-1", None), ("op-2", {"id": 2})):
        await bench.command("resolve", op=op, verdict="happened", note="seen", receipt=receipt)
        await bench.rest()
    for op in ("op-1", "op-2"):
        await bench.command("undo", op=op)

    assert (await bench.rest(), remote.undone) == ("completed", [2])
    assert "without --receipt" in bench.task.ledger.operations["op-3"].reason


@simulated
async def test_a_policy_that_appears_after_the_task_began_applies(bench):
    remote = Remote(bench)
    await bench.submit([use("send"), DONE], remote.tool())
    bench.config.write_text('[policy]\nrequire_approval = ["send"]')
    bench.settings = replace(bench.settings, config=bench.config)
    await bench.command("resume", setup=replace((await bench.until(lambda _: True)).setup, config=None))
    await bench.start_worker()

    assert (await bench.rest(), remote.effects) == ("needs_decision", [])
