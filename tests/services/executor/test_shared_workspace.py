"""A workspace in which a person and a job also work: what is committed, what goes back, and what stays."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from contextvars import Context
from pathlib import Path

import anyio
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from deadreckon import Call, tool
from deadreckon.host import folder_claim
from support.bench import simulate, simulated
from support.engine import let_file_times_age
from support.scripts import DONE, use, write
from support.trees import contents, git, walk, wipe

PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
KINDS = st.sampled_from(["write", "write", "disguise", "remove", "rename", "chmod", "link"])
CHANGES = st.lists(st.tuples(KINDS, PATHS, PATHS, st.integers(10, 63)), max_size=2)
CALLS = st.tuples(st.sampled_from(["write_file", "write_file", "edit_file", "command"]), PATHS, CHANGES, CHANGES)


def change(root, kind, path, other, number):
    path, other = root / f"{path}.txt", root / f"{other}.txt"
    with suppress(OSError):
        if kind == "write":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"={number}")
        elif kind == "disguise":  # the size and the time stay
            before = path.stat()
            path.write_text(f"={number}".ljust(before.st_size))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif kind == "chmod":
            path.chmod(0o700 + number)
        else:
            {"remove": lambda _: path.unlink(), "rename": path.rename, "link": path.hardlink_to}[kind](other)


@pytest.mark.slow
@settings(max_examples=25, deadline=None, phases=[Phase.generate])
@given(st.lists(CALLS, min_size=3, max_size=6))
def test_every_commit_agrees_with_a_walk_whoever_changed_what(calls):
    """A person works between the calls, and a job during them. File tools name their path, and commands do not."""
    walks, during = [], []

    @tool(effect="external", repeatable=True)
    def command(call: Call, path: str):
        change(call.workspace, "write", path, path, 0)

    async def story(bench):
        def reply(name, path, persons, jobs):
            async def answer(_):
                for each in persons:
                    change(bench.workspace, *each)
                during[:] = jobs
                texts = {"write_file": {"content": "=00"}, "edit_file": {"old": "=", "new": "=0"}}.get(name, {})
                return use(name, path=path if name == "command" else f"{path}.txt", **texts)

            return answer

        def watch(moment, event):
            if (moment, event) == ("after", "attempt_started"):
                for each in during:
                    change(bench.workspace, *each)
                let_file_times_age()
            if moment == "before" and event in ("operation_confirmed", "operation_failed", "exchange_closed"):
                walks.append((len(bench.events()) + 1, walk(bench.workspace)))

        for path in ("a", "a/a", "b/a", "a/b/a"):
            change(bench.workspace, "write", path, path, 99)
        await bench.submit([*(reply(*each) for each in calls), DONE], command, workspace=True)
        (await bench.start_worker()).connection.on_append.append(watch)
        assert await bench.rest() == "completed"
        commits = {n: seen for n, seen in walks if n in bench.task.files.snapshots}
        assert len(walks) == len(calls) + 1 and commits
        for n, seen in walks:
            latest = bench.task.files.snapshots[bench.task.files.snapshot_position(n)].snapshot
            assert walk(await bench.export(latest)) == seen

    with tempfile.TemporaryDirectory() as root:
        simulate(Path(root).resolve(), story)


@simulated
async def test_a_persons_new_file_survives_a_wipe(bench):
    async def meanwhile(_):
        (bench.workspace / "NOTES.md").write_text("mine")
        let_file_times_age()
        return write("src/b.py", "b")

    (bench.workspace / "src").mkdir()
    await bench.submit([meanwhile, write("src/c.py", "c"), DONE], workspace=True)
    await bench.start_worker()
    bench.kill_at("after", "exchange_closed")
    await bench.death()

    assert contents(await bench.export(bench.task.files.snapshot)) == {
        "NOTES.md": "mine",
        "src/b.py": "b",
        "src/c.py": "c",
    }


def as_a_person(function):
    Context().run(function)


async def cut_off(bench, work, **setup):
    """`work` runs as a workspace tool, whose first attempt is never committed."""

    @tool(effect="workspace")
    def build(call: Call):
        work(call.workspace, call.attempt)

    await bench.submit([use("build"), DONE], build, **({} if "source" in setup else {"workspace": True}) | setup)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    # A real kill frees the folder at once, and a simulated one only when the worker has unwound.
    while folder_claim.is_claimed(bench.worker.context.home, Path(bench.task.files.path)):
        await anyio.sleep(0.1)


def append(path, text="line\n"):
    with open(path, "a") as file:
        file.write(text)


@pytest.mark.parametrize("path", ["notes", "new", "journal"])
@simulated
async def test_what_a_person_changes_while_a_tool_runs_is_not_reverted_unasked(bench, path):
    def work(root, attempt):
        append(root / "journal")
        (root / "other").write_text("x")
        if attempt == 1:
            as_a_person(lambda: append(root / path, "mine"))

    (bench.workspace / "notes").write_text("old ")
    await cut_off(bench, work)

    assert await bench.restart() == "needs_decision"
    assert await bench.restart(files="keep") == "completed"
    assert (bench.workspace / path).read_text().endswith("mine")


@simulated
async def test_nor_is_it_reverted_in_a_copy_that_the_worker_made(bench):
    def work(root, _):
        append(root / "journal")
        as_a_person(lambda: append(root / "notes", "mine"))

    (bench.workspace / "notes").write_text("old ")
    await cut_off(bench, work, source=str(bench.workspace))

    assert await bench.restart() == "needs_decision"
    assert (bench.root / "home/workspaces/t/notes").read_text() == "old mine"


@pytest.mark.parametrize("path", ["journal", "notes"])
@simulated
async def test_what_a_person_changed_just_before_a_tool_is_not_reverted_unasked(bench, path):
    def edit(moment, event):
        if (moment, event) == ("before", "attempt_started"):
            append(bench.workspace / path, "mine\n")
            let_file_times_age()

    @tool(effect="workspace")
    def build(call: Call):
        append(call.workspace / "journal")

    await bench.submit([use("build"), DONE], build, workspace=True)
    (await bench.start_worker()).connection.on_append.append(edit)
    bench.kill_at("before", "operation_confirmed")
    await bench.death()

    if path == "journal":
        assert await bench.restart() == "needs_decision"
        assert contents(bench.workspace) == {"journal": "mine\nline\n"}
    else:
        assert await bench.restart() == "completed"
        assert contents(bench.workspace) == {"journal": "line\n", "notes": "mine\n"}


@simulated
async def test_exactly_a_tools_own_changes_go_back(bench):
    def work(root, _):
        (root / "made/deep").mkdir(parents=True, exist_ok=True)
        shutil.rmtree(root / "doomed")
        (root / "old").rename(root / "moved")
        with tempfile.NamedTemporaryFile("w", dir=root, delete=False) as file:
            file.write((root / "count").read_text() + "+")
        os.replace(file.name, root / "count")
        (thread := threading.Thread(target=append, args=[root / "made/deep/journal"])).start()
        thread.join()

    for path in ("doomed/a/b", "old/a/b", "count", "notes"):
        (bench.workspace / path).parent.mkdir(parents=True, exist_ok=True)
        (bench.workspace / path).write_text("0")
    await cut_off(bench, work)
    for _ in range(5):
        let_file_times_age()
    (bench.workspace / "notes").write_text("edited")
    (bench.workspace / "made/mine").write_text("mine")

    assert await bench.restart() == "completed"
    assert contents(bench.workspace) == {
        "made/deep/journal": "line\n",
        "made/mine": "mine",
        "moved/a/b": "0",
        "count": "0+",
        "notes": "edited",
    }
    assert "notes (changed, kept)" in bench.heard()


@simulated
async def test_a_row_that_a_cut_off_tool_inserted_is_there_once(bench):
    def work(root, _):
        with closing(sqlite3.connect(root / "db")) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS t (n)")
            db.execute("INSERT INTO t VALUES (1)")

    await cut_off(bench, work)

    assert await bench.restart() == "completed"
    with closing(sqlite3.connect(bench.workspace / "db")) as db:
        assert db.execute("SELECT count(*) FROM t").fetchone() == (1,)


@simulated
async def test_what_a_tools_child_may_have_written_is_asked_about(bench):
    await cut_off(bench, lambda root, _: subprocess.run("echo line >>journal", shell=True, cwd=root))

    assert await bench.restart() == "needs_decision"
    assert await bench.restart(files="restore") == "completed"
    assert contents(bench.workspace) == {"journal": "line\n"}


async def stored(bench):
    kept = [each.snapshot for each in bench.task.files.snapshots.values() if not each.snapshot.git_only]
    return {path for snapshot in kept for path in contents(await bench.export(snapshot))}


@simulated
async def test_a_rollback_leaves_excluded_paths_in_the_folder_and_out_of_the_store(bench):
    def work(root, _):
        append(root / "journal")
        (root / "made").mkdir(exist_ok=True)
        (root / "made/.env").write_text("newer")

    (bench.workspace / ".env").write_text("key")
    inode = (bench.workspace / ".env").stat().st_ino
    await cut_off(bench, work, exclude=(".env",))

    assert await bench.restart() == "completed"
    assert contents(bench.workspace) == {".env": "key", "journal": "line\n", "made/.env": "newer"}
    assert (await stored(bench), (bench.workspace / ".env").stat().st_ino) == ({"journal"}, inode)


@pytest.mark.parametrize("mode", ["enabled", "shadow", "disabled"])
@simulated
async def test_a_rewind_leaves_excluded_paths_in_the_folder_and_out_of_the_store(bench, mode):
    git(bench.workspace, "init", "-q")
    (bench.workspace / ".env").write_text("key")
    script = [write("a", "1"), write("made/b", "2"), write("made/.env", "newer"), DONE, DONE]
    await bench.run(script, workspace=True, exclude=(".env",), snapshots=mode)
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    await bench.command("rewind", to=bench.types().index("operation_confirmed") + 1)
    await bench.start_worker()
    await bench.until(lambda task: not task.leases.recovery_wanted)

    files = {os.fsdecode(path) for path in walk(bench.workspace, ignore=[".git"])}
    assert files == {".env", "a", "made", "made/.env"}
    for kept in bench.task.files.snapshots.values():
        if not kept.snapshot.git_only:
            assert not list((await bench.export(kept.snapshot)).rglob(".env"))
    if mode == "disabled":  # nor does the patch hold it
        wipe(bench.workspace)
        await bench.restart()
        assert [(bench.workspace / name).exists() for name in ("a", ".env")] == [True, False]


@simulated
async def test_a_tool_that_removes_the_last_file_commits(bench):
    @tool(effect="workspace")
    def clear(call: Call):
        (call.workspace / "a").unlink()

    assert await bench.run([write("a", "1"), use("clear"), DONE], clear, workspace=True) == "completed"
    assert (contents(bench.workspace), bench.task.files.snapshot.entries) == ({}, 0)


@pytest.mark.slow
def test_a_step_that_removes_the_last_file_commits(rig):
    (rig.workspace / "last").write_text("x")
    (program := rig.root / "program.py").write_text(f"""
import os, deadreckon
with deadreckon.connect() as client, client.task("t", workspace={str(rig.workspace)!r}) as task:
    task.step("clear", lambda: os.remove({str(rig.workspace / "last")!r}))
""")

    rig.launch([sys.executable, str(program)]).wait()

    assert (rig.show()["status"], os.listdir(rig.workspace)) == ("completed", [])
