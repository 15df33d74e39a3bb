"""What recovery does with each state in which it can find a folder."""

import os
import shutil
import time

import anyio
import pytest
from msgspec.structs import replace

from deadreckon import Call, tool
from deadreckon.host import system
from deadreckon.schemas.values import Setup
from support.bench import simulated
from support.scripts import DONE, use, write
from support.trees import contents, wipe

SCRIPT = [write("a", "1"), write("a", "2"), write("b", "3"), DONE]


async def cut_off(bench, *point, **setup):
    await bench.submit(SCRIPT, **setup or {"workspace": True})
    await bench.start_worker()
    bench.kill_at(*point)
    await bench.death()


async def saved_files(bench):
    (saved,) = [kept for kept in bench.task.files.snapshots.values() if kept.saved]
    return contents(await bench.export(saved.snapshot))


@simulated
async def test_an_emptied_folder_is_restored(bench):
    await cut_off(bench, "after", "operation_confirmed", 2)
    (bench.workspace / "a").unlink()

    assert await bench.restart() == "completed"
    assert contents(bench.workspace) == {"a": "2", "b": "3"}


@simulated
async def test_a_persons_file_beside_a_cut_off_write_is_kept(bench):
    await cut_off(bench, "before", "operation_confirmed", 3)
    (bench.workspace / "mine").write_text("x")

    assert await bench.restart() == "completed"
    assert (contents(bench.workspace), bench.ledger[2][2]) == ({"a": "2", "b": "3", "mine": "x"}, 2)


@pytest.mark.parametrize(("choice", "expected"), [("keep", {"b": "edited", "mine": "x"}), ("restore", {})])
@simulated
async def test_a_persons_edit_of_a_cut_off_write_is_not_rolled_back_unasked(bench, choice, expected):
    await cut_off(bench, "before", "operation_confirmed", 3)
    (bench.workspace / "mine").write_text("x")
    (bench.workspace / "b").write_text("edited")

    assert await bench.restart() == "needs_decision"
    assert bench.inbox[0].evidence == ["b (added)", "mine (added)"]
    assert await bench.restart() == "needs_decision"
    assert (bench.workspace / "mine").exists()

    assert await bench.restart(files=choice) == "completed"
    assert contents(bench.workspace) == {"a": "2", "b": "3"} | expected
    if choice == "restore":
        assert (await saved_files(bench))["mine"] == "x"


@simulated
async def test_a_stale_copy_from_an_earlier_lease_is_restored(bench):
    (source := bench.root / "source").mkdir()
    (source / "seed").write_text("0")
    await cut_off(bench, "after", "operation_confirmed", 1, source=str(source))
    await bench.start_worker("other")
    bench.kill_at("after", "operation_confirmed", 1)
    await bench.death()

    await bench.start_worker("home")

    assert await bench.rest() == "completed"
    assert contents(bench.root / "home/workspaces/t") == {"seed": "0", "a": "2", "b": "3"}
    assert contents(source) == {"seed": "0"}


@simulated
async def test_another_folder_at_the_same_path_is_not_taken_for_the_tasks_own(bench):
    await cut_off(bench, "after", "operation_confirmed", 2)
    bench.workspace.rename(bench.root / "old")
    bench.workspace.mkdir()
    (bench.workspace / "a").write_text("a fresh checkout")

    assert await bench.restart() == "needs_decision"
    assert await bench.restart(files="restore") == "completed"
    assert contents(bench.workspace) == {"a": "2", "b": "3"}
    assert await saved_files(bench) == {"a": "a fresh checkout"}


@simulated
async def test_an_older_copy_put_in_its_place_is_restored(bench):
    await cut_off(bench, "after", "operation_confirmed", 1)
    shutil.copytree(bench.workspace, bench.root / "backup")
    await bench.start_worker()
    bench.kill_at("after", "operation_confirmed", 1)
    await bench.death()
    wipe(bench.workspace)
    (bench.root / "backup").rename(bench.workspace)

    assert await bench.restart() == "completed"
    assert contents(bench.workspace) == {"a": "2", "b": "3"}


@simulated
async def test_writes_lost_in_a_power_cut_are_not_taken_for_a_persons_edits(bench, monkeypatch):
    bench.world.machine.skip(time.time() + 3600 - bench.world.machine.now())  # commits come after all file times
    await cut_off(bench, "after", "operation_confirmed", 2)
    os.truncate(bench.workspace / "a", 0)
    monkeypatch.setattr(system, "boot_id", lambda: "another boot")

    assert await bench.restart() == "needs_decision"
    assert "restarted" in bench.standing.reason


@simulated
async def test_a_workspace_deleted_under_a_live_task_is_not_committed_as_empty(bench):
    effects = []

    @tool
    def pay(call: Call):
        effects.append("paid")
        wipe(call.workspace)
        return "receipt"

    assert await bench.run([write("a", "1"), use("pay"), DONE], pay, workspace=True) == "completed"
    assert (contents(bench.workspace), effects) == ({"a": "1"}, ["paid"])
    assert "files written by op-2 (pay) are lost" in bench.heard()


@pytest.mark.parametrize("killed", [False, True])
@simulated
async def test_a_receipt_is_not_lost_for_want_of_a_snapshot(bench, killed):
    effects = []

    @tool
    def pay(call: Call, n: int):
        effects.append(n)
        (call.workspace / f"receipt-{n}").write_text("x")
        bench.world.store.full = n == 1
        return "receipt"

    await bench.submit([use("pay", n=1), use("pay", n=2), DONE], pay, workspace=True)
    await bench.start_worker()
    await anyio.sleep(300)
    await bench.until(lambda task: task.leases.stall)
    assert (bench.standing.status, effects) == ("waiting", [1])
    assert "it is full" in bench.standing.reason

    if killed:
        bench.worker.kill()
    bench.world.store.full = False

    assert await (bench.restart() if killed else bench.rest()) == "completed"
    assert (effects, bench.results()[0][:7]) == ([1, 2], "receipt")


@simulated
async def test_a_missing_pack_fails_loudly_and_no_tool_runs_on_old_files(bench):
    await cut_off(bench, "after", "operation_confirmed", 2)
    wipe(bench.workspace)
    name, pack = bench.world.store.objects.popitem()

    assert await bench.restart() == "needs_decision"
    assert "missing" in bench.standing.reason
    assert (len(bench.requests), bench.workspace.exists()) == (2, False)

    bench.world.store.objects[name] = pack
    assert await bench.restart() == "completed"


@simulated
async def test_a_task_can_move_to_another_path_and_the_model_is_warned(bench):
    await cut_off(bench, "after", "operation_confirmed", 2)

    assert await bench.restart(setup=replace(bench.task.setup, workspace=str(bench.root / "moved"))) == "completed"
    assert contents(bench.root / "moved") == {"a": "2", "b": "3"}
    assert "venv" in bench.heard()


@simulated
async def test_a_pools_worker_makes_a_new_tasks_folder_only_where_the_pool_may_work(bench):
    bench.script = [write("a", "1"), DONE]
    await bench.join_pool("host", folders=(str(bench.workspace),))
    for task, folder in {"t": bench.workspace / "new", "u": bench.root / "elsewhere"}.items():
        await bench.command("submit", task=task, prompt="x", setup=Setup("openai:x", pool="p", workspace=str(folder)))
        await bench.rest(task)

    assert (bench.workspace / "new/a").read_text() == "1"
    assert "task_failed" in bench.types("u") and not (bench.root / "elsewhere").exists()
