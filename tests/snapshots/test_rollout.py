"""Rollout modes, fallbacks, and what Git reconstruction loses."""

import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from deadreckon import Call, tool
from deadreckon.schemas import limits
from support.bench import simulated
from support.scripts import DONE, use, write
from support.trees import GIT_ENVIRONMENT, contents, git, walk, wipe

pytestmark = pytest.mark.slow


@tool(effect="external", repeatable=True)
def sh(call: Call, command: str):
    subprocess.run(command, shell=True, check=True, cwd=call.workspace, env=os.environ | GIT_ENVIRONMENT)


WORK = "echo 2 >tracked; git commit -qam local; echo 3 >tracked; echo new >'new file'; mkdir out; echo built >out/app"
BY_GIT = {".gitignore": "out\n.venv\n", "tracked": "3\n", "new file": "new\n"}


def files(bench):
    return {path: content for path, (_, _, content) in walk(bench.workspace, ignore=[".git"]).items() if content}


def texts(bench):
    return {os.fsdecode(path): (bench.workspace / os.fsdecode(path)).read_text() for path in files(bench)}


async def crash(bench, mode, *script, repository=True):
    """Do the script's work, and die just after its last commit."""
    if repository:
        git(bench.root, "init", "-q", "--bare", "remote")
        git(bench.workspace, "init", "-q", "-b", "main")
        (bench.workspace / ".gitignore").write_text(BY_GIT[".gitignore"])
        (bench.workspace / "tracked").write_text("1\n")
        sh(
            Call("", workspace=bench.workspace),
            "git add . && git commit -qm base && git remote add origin ../remote && git push -q origin main",
        )
    await bench.submit([*script, DONE], sh, workspace=True, snapshots=mode)
    await bench.start_worker()
    bench.kill_at("after", "operation_confirmed", len(script))
    await bench.death()


@pytest.mark.parametrize("now", ["disabled", "shadow", "enabled"])
@pytest.mark.parametrize("then", ["disabled", "shadow", "enabled"])
@simulated
async def test_a_task_recovers_in_each_mode_and_across_a_change(bench, then, now):
    await crash(bench, then, use("sh", command=WORK))
    head = git(bench.workspace, "rev-parse", "HEAD")
    assert any("/blobs/" not in name for name in bench.world.store.objects) == (then != "disabled")
    wipe(bench.workspace)

    assert await bench.restart(setup=replace(bench.task.setup, snapshots=now)) == "completed"

    by_snapshot = then == "enabled" or (then, now) == ("shadow", "enabled")
    assert texts(bench) == BY_GIT | ({"out/app": "built\n"} if by_snapshot else {})
    assert ("rebuilt from Git" in bench.heard()) != by_snapshot
    assert (git(bench.workspace, "rev-parse", "HEAD"), git(bench.workspace, "branch")) == (head, "* main\n")
    assert bench.task.files.snapshot.git_only == (now == "disabled")


@simulated
async def test_the_mode_can_be_set_for_all_of_a_workers_tasks(bench):
    bench.settings = replace(bench.settings, snapshots="disabled")
    await crash(bench, None, write("a", "1"))
    assert (bench.task.files.snapshot.git_only, bench.world.store.objects) == (True, {})


@pytest.mark.parametrize("mode", ["disabled", "shadow"])
@simulated
async def test_recording_git_state_writes_nothing_and_a_persons_edits_are_kept(bench, mode):
    await crash(bench, mode, use("sh", command=WORK + "; : >empty; git add empty; : >another"))
    before = walk(bench.workspace)
    assert b"new file" not in bench.task.files.snapshot.git.patch.sealed != b""
    assert await bench.restart() == "completed"
    assert (walk(bench.workspace), bench.heard()) == (before, "do it")

    bench.script.append(DONE)
    bench.worker.kill()
    (bench.workspace / "mine").write_text("x")
    await bench.command("send", text="go on")
    assert await bench.restart() == "completed"
    assert "were kept: mine (" in bench.heard()


@simulated
async def test_shadow_mode_reports_what_git_lost_and_one_query_says_whether_to_promote(bench):
    await crash(bench, "shadow", use("sh", command=WORK))
    assert await bench.sql("SELECT safe, comparisons FROM promotion") == [[False, 0]]
    wipe(bench.workspace)
    await bench.restart()

    assert await bench.sql("SELECT lost_by_git_paths FROM shadow") == [[["out/app"]]]
    assert await bench.sql("SELECT safe, comparisons, lost_by_git FROM promotion") == [[True, 1, 1]]

    bench.world.store.full = True
    bench.script += [write("later", "x"), DONE]
    await bench.command("send", text="go on")
    assert await bench.rest() == "completed", "a snapshot that fails holds nothing up, since Git decides"
    assert await bench.sql("SELECT safe FROM promotion") == [[False]]
    assert await bench.sql("SELECT DISTINCT kind, blocking FROM failed_checkpoints") == [["store", False]]


@simulated
async def test_shadow_mode_reports_a_snapshot_that_does_not_come_back(bench):
    await crash(bench, "shadow", use("sh", command=WORK))
    wipe(bench.workspace)
    bench.world.store.objects.popitem()

    assert (await bench.restart(), texts(bench)) == ("completed", BY_GIT)
    assert await bench.sql("SELECT safe, failed_restores FROM promotion") == [[False, 1]]


@pytest.mark.parametrize("choice", ["snapshot", "git"])
@simulated
async def test_w9_a_fallback_needs_a_person_and_the_model_is_told_what_it_lost(bench, choice):
    await crash(bench, "enabled", use("sh", command=WORK), write("last", "x"))
    wipe(bench.workspace)
    name, pack = bench.world.store.objects.popitem()
    bench.world.store.objects[name] = bytes([pack[0], pack[1] ^ 1]) + pack[2:]

    assert (await bench.restart(), len(bench.requests)) == ("needs_decision", 2)
    (item,) = bench.inbox
    assert item.commands == ["deadreckon resume t --files snapshot|git"]
    assert "losing any files written by op-2 (write_file)" in item.evidence[0]
    assert await bench.restart(files=choice) == "completed"

    older = (
        BY_GIT | {"out/app": "built\n"}
        if choice == "snapshot"
        else {".gitignore": BY_GIT[".gitignore"], "tracked": "1\n"}
    )
    assert texts(bench) == older
    assert ("op-2 (write_file) are lost" in bench.heard(), "op-1 (sh)" in bench.heard()) == (True, choice == "git")
    assert await bench.sql(
        "SELECT epoch, phase, failure FROM recovery_phases WHERE epoch > 1 AND seconds >= 0 ORDER BY ALL"
    ) == [
        [2, "authorization", None],
        [2, "fallback", "needs_person"],
        [2, "replay", None],
        [2, "restore", "damaged"],
        [3, "authorization", None],
        [3, "fallback", None],
        [3, "reconcile", None],
        [3, "replay", None],
        [3, "restore", "damaged"],
    ]


@simulated
async def test_the_reconcile_and_replay_phases_have_failures_of_their_own(bench):
    await bench.submit([use("sh", command="true"), DONE], sh, workspace=True)
    await bench.start_worker()
    bench.kill_at("after", "attempt_started")
    await bench.death()
    await bench.restart()
    await bench.until(lambda _: bench.types()[-1] == "phases_recorded")
    bench.world.network.store("t", b"junk")

    failures = await bench.sql("SELECT phase, failure FROM recovery_phases WHERE failure IS NOT NULL ORDER BY 1")
    assert failures == [["reconcile", "needs_person"], ["replay", "broken_log"]]


def rewrite_the_remote(bench):
    other = bench.root / "other"
    other.mkdir()
    sh(
        Call("", workspace=other),
        "git init -q -b main; echo theirs >tracked; git add .; git commit -qm new; git push -qf ../remote main",
    )


VENV = f"{sys.executable} -m venv --without-pip .venv"
SITUATIONS = {
    "Local commits, edits and untracked files": (
        "echo 2 >tracked; git commit -qam 2; echo 3 >tracked; echo 4 >new",
        None,
    ),
    "Ignored and generated files": ("mkdir out; echo built >out/app", None),
    "A venv": (VENV, None),
    "Files outside any repository": ("echo 1 >notes", None),
    "A vanished remote": ("echo 2 >tracked", lambda bench: wipe(bench.root / "remote")),
    "A huge diff": (f"head -c {limits.GIT_BYTES + 1} /dev/zero >data; echo 2 >tracked", None),
    "A patch that no longer applies": ("echo 2 >tracked", rewrite_the_remote),
}


@pytest.mark.parametrize("mode", ["disabled", "enabled"])
@pytest.mark.parametrize("situation", SITUATIONS)
@simulated
async def test_the_documented_table_of_what_git_loses(bench, pytestconfig, situation, mode):
    command, meanwhile = SITUATIONS[situation]
    await crash(bench, mode, use("sh", command=command), repository="outside" not in situation)
    before = files(bench)
    wipe(bench.workspace)
    if meanwhile:
        meanwhile(bench)

    asked = await bench.restart() == "needs_decision"
    if asked:
        assert await bench.restart(files="git") == "completed"

    outcome = "Kept" if files(bench) == before else "Lost, once a person accepts it" if asked else "Lost"
    page = (pytestconfig.rootpath / "docs/guides/snapshots.md").read_text()
    row = next(line for line in page.splitlines() if line.startswith(f"| {situation} |"))
    assert row.strip("| ").split(" | ")[1 if mode == "disabled" else 2] == outcome


@simulated
async def test_the_model_is_told_what_a_restore_left_out(bench):
    command = (
        "mkdir -p pkg/__pycache__ target node_modules; touch pkg/__pycache__/a a.log node_modules/b; mkfifo pipe; "
    )
    command += "echo 'Signature: 8a477f597d28d172789f06886806bc55' >target/CACHEDIR.TAG"
    await bench.submit(
        [use("sh", command=command), DONE], sh, workspace=True, cachedir_tag=True, exclude=("__pycache__", "*.log")
    )
    await bench.start_worker()
    bench.kill_at("after", "operation_confirmed")
    await bench.death()
    wipe(bench.workspace)
    await bench.restart()

    assert contents(bench.workspace) == {"node_modules/b": ""}
    assert "pipe (a FIFO); a.log (excluded); pkg/__pycache__ (excluded); target (excluded)" in bench.heard()
