"""Rewinds and forks. Effects are judged by the service's own record."""

import os
import random
import shutil
import time
from pathlib import Path

import anyio
import pytest

from deadreckon.client.control import ControlClient
from deadreckon.errors import NotFound, Refused, Unavailable
from deadreckon.projections.decide.commands import Circumstances, decide
from deadreckon.projections.state import memory, rewinding
from deadreckon.projections.state.task import Job, Lease, Task
from deadreckon.projections.views.timeline import describe
from deadreckon.schemas.commands import Rewind
from deadreckon.schemas.work import Erase, Erased, Fork
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter
from support.bench import simulate, simulated
from support.remote import Remote
from support.rig import ledger
from support.scripts import DONE, call, turn, use, write
from support.trees import git, walk

SCRIPT = [
    write("a", "1"),
    turn(call("pay", text="rent"), call("write_file", path="b", content="2"), call("pay", text="gas")),
    write("a", "3"),
    use("mail", text="hello"),
    DONE,
]


def files(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir()}


async def fork(bench, at, new="f", parent="t", **more):
    await ControlClient(bench.user.context).ask_control(Fork(parent, at, new, **more), type(None))


async def work_on(bench, task):
    services = (
        lambda c: Snapshotter(c).run,
        lambda c: Agent(c, open_model=lambda _: bench).run,
        lambda c: Executor(c).run,
    )
    bench.worker = await bench.world.start(bench.settings, *services, scope=task)


async def recovered(bench, task="t"):
    await work_on(bench, task)
    return await bench.until(lambda state: not state.leases.recovery_wanted and state.leases.current is not None, task)


async def let_go(bench, task="t"):
    bench.worker.kill()
    await bench.until(lambda state: state.leases.current is None and not state.ledger.in_flight, task)


async def up_to_the_unknown(bench):
    """Returns the service, and the files as they were seen on disk at each position."""
    remote, seen = Remote(bench, None, None, "500 after"), {}
    await bench.submit(SCRIPT, remote.tool("keyed", "pay"), remote.tool("bare", "mail"), workspace=True)
    seen[1] = {}
    worker = await bench.start_worker()
    worker.connection.on_append.append(
        lambda moment, _: seen.update({len(bench.events()): files(bench.workspace)}) if moment == "after" else None
    )
    assert await bench.rest() == "needs_decision"
    await let_go(bench)
    assert remote.effects == ["rent", "gas", "hello"]
    return remote, lambda n: seen[max(at for at in seen if at <= n)]


@pytest.mark.parametrize("way", ["rewind", "fork"])
@pytest.mark.slow
def test_at_every_position_the_files_match_and_no_effect_happens_twice(tmp_path, way):
    lengths = []

    async def story(bench, n):
        remote, files_at = await up_to_the_unknown(bench)
        lengths.append(bench.task.chain.n)
        task = "t" if way == "rewind" else "f"
        await (bench.command("rewind", to=n) if way == "rewind" else fork(bench, n))
        asked, state = len(bench.requests), await recovered(bench, task)
        assert files(state.files.path) == files_at(n), n
        await anyio.sleep(60)
        assert len(bench.requests) == asked, "the model waits for a person's word"

        await bench.command("resume", task=task)
        await bench.until(lambda _: len(bench.requests) > asked, task)
        assert 'mail({"text":"hello"}): outcome unknown' in bench.heard()
        if await bench.rest(task) == "needs_decision":  # the unknown holds every new outside action
            assert remote.effects == ["rent", "gas", "hello"], n
            await bench.command("resolve", op="op-6", verdict="happened", note="it is in the sent folder")
            await bench.until(lambda state: state.ledger.operations["op-6"].state == "confirmed", task)
        assert await bench.rest(task) in ("completed", "completed_with_doubts")
        assert (remote.effects, len(remote.requests)) == (["rent", "gas", "hello"], 3), n
        assert files(state.files.path)["a"] == "3"

    n = 1
    while not lengths or n <= lengths[0]:
        simulate(tmp_path / str(n), lambda bench, n=n: story(bench, n))
        n += 1
    assert n > 20


def position(bench, kind, count=1, task="t"):
    return [event.envelope.n for event in bench.events(task) if event.envelope.type == kind][count - 1]


@simulated
async def test_the_model_is_told_what_stands_and_what_can_be_undone(bench):
    remote, _ = await up_to_the_unknown(bench)
    (bench.workspace / "mine").write_text("a person's work")
    await bench.command("rewind", to=position(bench, "operation_confirmed", 2))
    bench.script[2:] = [DONE]
    assert await bench.restart() == "completed_with_doubts"

    assert bench.results()[2:] == [
        "Not run: you were taken back to before this call.",
        "You were taken back to before the result of op-4. The note that follows says what became of it.",
    ]
    assert 'op-4 pay({"text":"gas"}): DONE and still stands; a person can undo it' in bench.heard()
    assert "rent" not in bench.heard()
    saved = [kept.snapshot for kept in bench.task.files.snapshots.values() if kept.saved]
    assert files(await bench.export(saved[0]))["mine"] == "a person's work"
    await bench.command("undo", op="op-4")
    await bench.until(lambda state: state.ledger.operations["op-4"].undone_by)
    assert remote.undone == [2]


@simulated
async def test_a_rewind_can_be_taken_back_and_reuses_no_id(bench):
    await bench.run([write("a", "1"), write("a", "2"), DONE], workspace=True)
    await let_go(bench)
    end, conversation = bench.task.chain.n, memory.conversation(bench.task)
    await bench.command("rewind", to=position(bench, "operation_confirmed"))
    bench.script[1] = write("a", "other")
    await bench.restart()
    assert (files(bench.workspace), list(bench.task.ledger.operations)) == ({"a": "other"}, ["op-1", "op-2", "op-3"])

    await let_go(bench)
    await bench.command("rewind", to=end)
    await bench.start_worker()
    assert await bench.rest() == "completed"
    assert (files(bench.workspace), memory.conversation(bench.task)[:-1]) == ({"a": "2"}, conversation)


@simulated
async def test_a_rewind_cancels_what_was_approved_and_resends_nothing(bench):
    remote = Remote(bench, "request lost")
    tools = remote.tool("keyed", "pay"), remote.tool("keyed", "wire", approval=True)
    await bench.submit([turn(call("pay"), call("wire")), DONE], *tools)
    await bench.start_worker()
    await bench.until(lambda _: remote.requests)
    with pytest.raises(Refused, match="a worker has t"):
        await bench.command("rewind", to=1)
    await let_go(bench)
    await bench.command("approve", op="op-2")
    await bench.command("rewind", to=1)
    bench.script[0] = DONE
    assert await bench.restart() == "completed_with_doubts"
    assert (bench.ledger, len(remote.requests)) == ([("pay", "unknown", 1), ("wire", "cancelled", 0)], 1)


@simulated
async def test_a_reply_that_was_under_way_at_a_rewind_is_dropped(bench):
    asked, released = anyio.Event(), anyio.Event()

    async def slow(_):
        asked.set()
        await released.wait()
        return {"text": "stale"}

    await bench.submit([use("sleep", seconds=1), slow], pool="p")
    await bench.world.start(bench.settings, lambda c: Agent(c, ["pool-p"], lambda _: bench).run)
    bench.worker = await bench.world.start(bench.settings, lambda c: Executor(c, "p").run)
    await asked.wait()
    await let_go(bench)
    await bench.command("rewind", to=1)
    bench.script[0] = DONE
    await bench.command("resume")
    released.set()
    await bench.world.start(bench.settings, lambda c: Executor(c, "p").run)
    assert (await bench.rest(), bench.task.life.answer.text) == ("completed", "done")


@simulated
async def test_only_its_owner_attempts_an_inherited_operation(bench):
    remote = Remote(bench, "request lost")
    await bench.submit([use("send"), DONE], remote.tool("settled"))
    await bench.start_worker()
    await bench.until(lambda _: remote.requests)
    await fork(bench, 1)  # while it is in flight
    await let_go(bench)
    await bench.command("resume", task="f")
    await work_on(bench, "f")
    assert await bench.rest("f") == "needs_decision"
    await anyio.sleep(600)
    assert remote.lookups and len(remote.requests) == 1
    assert bench.inbox[0].commands[0].startswith("deadreckon resolve t op-1")
    with pytest.raises(Refused, match="only t may attempt"):
        await bench.command("resolve", task="f", op="op-1", verdict="not-happened", retry=True, note="n")

    await bench.command("resolve", op="op-1", verdict="not-happened", retry=True, note="nothing there")
    await bench.start_worker()
    await bench.until(lambda state: state.life.is_closed, "f")
    assert (remote.effects, bench.ledger) == (["pay"], [("send", "confirmed", 1), ("send", "cancelled", 0)])
    with pytest.raises(Refused, match="deadreckon undo t op-1"):
        await bench.command("undo", task="f", op="op-1")


@simulated
async def test_a_fork_outlives_its_parents_clean_up_and_erasure(bench):
    deep = bench.workspace / "deep/er"
    deep.mkdir(parents=True)
    (deep / "large").write_bytes(random.Random(1).randbytes(9_000_000))
    with open(deep / "sparse", "wb") as sparse:
        sparse.write(b"head")
        sparse.seek(5_000_000)
        sparse.write(b"tail")
    os.link(deep / "large", bench.workspace / "twin")
    (bench.workspace / "link").symlink_to("deep")
    (bench.workspace / "empty").touch()
    long = "x" * 100_000
    script = [*(write(f"long{i}", long) for i in range(20)), {"text": long}]
    await bench.run(script, workspace=True, compact_at=400_000)
    await let_go(bench)
    before, conversation = walk(bench.workspace), memory.conversation(bench.task)
    assert bench.task.memory.compaction is not None

    await fork(bench, bench.task.chain.n)
    assert bench.types("f").count("history_inherited") > 2
    await bench.gc()
    await ControlClient(bench.user.context).ask_control(Erase("t", "gone"), Erased)
    state = await recovered(bench, "f")
    await bench.rest("f")
    assert walk(state.files.path) == before
    assert [entry for entry in memory.conversation(state) if isinstance(entry, memory.Turn)] == [
        entry for entry in conversation if isinstance(entry, memory.Turn)
    ]

    await let_go(bench, "f")
    shutil.rmtree(bench.settings.home / "cache", ignore_errors=True)
    bench.script.append(DONE)
    await bench.command("send", task="f", text="go on")
    await work_on(bench, "f")
    assert await bench.rest("f") == "completed"
    assert bench.requests[-1][1][-3].text == long
    assert [e.body.action for e in bench.events("f") if e.envelope.type == "workspace_recovered"][-1] == "unchanged"


@simulated
async def test_a_fork_that_was_cut_off_does_nothing_until_it_is_finished(bench):
    await up_to_the_unknown(bench)
    bench.worker = bench.hub
    bench.kill_at("after", "history_inherited")
    with pytest.raises(Unavailable):
        await fork(bench, 9)
    await bench.start_hub()
    await bench.until(lambda state: state.life.stage == "forking", "f")
    assert "deadreckon fork t --at 9 --id f" in bench.standing.reason
    with pytest.raises(Refused, match="not whole"):
        await bench.command("resume", task="f")
    with pytest.raises(Refused, match="there is a task f"):
        await fork(bench, 8)

    for _ in range(2):
        await fork(bench, 9)
    assert bench.types("f").count("task_forked") == 1
    await fork(bench, position(bench, "task_forked", task="f"), "g", parent="f")
    state = await recovered(bench, "g")
    assert (files(state.files.path), state.ledger.operations["op-6"].owner) == ({"a": "1"}, "t")


@simulated
async def test_positions_that_cannot_be_gone_back_to(bench):
    await bench.run([write("a", "1"), write("a", "2"), DONE], workspace=True)
    await let_go(bench)
    await bench.gc()
    await fork(bench, bench.task.chain.n)
    for task, n, message in (("t", 999, "no event 999"), ("t", 1, "have expired"), ("f", 1, "fork t")):
        with pytest.raises(NotFound, match=message):
            await bench.command("rewind", task=task, to=n)
        with pytest.raises(NotFound, match=message):
            await fork(bench, n, "g", parent=task)


@simulated
async def test_a_forks_folder_is_outside_its_parents_and_is_never_silently_another(bench):
    await bench.run([write("a", "1"), DONE], workspace=True)
    with pytest.raises(Refused, match="lies in the workspace of t"):
        await fork(bench, 1, workspace=str(bench.workspace / "inner"))
    for _ in range(2):
        await fork(bench, 1, workspace=str(bench.root / "one"))
    with pytest.raises(Refused, match="with another workspace"):
        await fork(bench, 1, workspace=str(bench.root / "two"))


@simulated
async def test_going_back_in_shadow_mode_keeps_what_git_would_lose(bench):
    git(bench.workspace, "init", "-q", "-b", "main")
    (bench.workspace / ".gitignore").write_text(".env\n")
    (bench.workspace / ".env").write_text("mine")
    git(bench.workspace, "add", ".")
    git(bench.workspace, "commit", "-qm", "base")
    git(bench.workspace, "branch", "side")
    await bench.run([write("a", "1"), DONE], workspace=True, snapshots="shadow")
    await let_go(bench)
    await fork(bench, 1)
    await bench.command("rewind", to=1)
    for task in ("t", "f"):
        folder = Path((await recovered(bench, task)).files.path)
        assert sorted(os.listdir(folder)) == [".env", ".git", ".gitignore"]
        assert "side" in git(folder, "branch")


@simulated
async def test_a_person_is_told_of_the_excluded_paths_that_a_rewind_cannot_bring_back(bench):
    (bench.workspace / "data").write_text("mine")
    await bench.run([write("a", "1"), DONE], workspace=True, exclude=("data",))
    (bench.workspace / "data").unlink()
    await let_go(bench)
    await bench.command("rewind", to=1)
    state = await recovered(bench)
    event = bench.events()[position(bench, "workspace_recovered", 2) - 1]
    assert "not brought back: data (excluded)" in describe(state, event)


@simulated
async def test_a_folder_is_not_evicted_before_a_rewind_has_saved_it(bench):
    machine, worker = bench.world.machine, await bench.join_pool("a", evict_seconds=3000)
    machine.skip(time.time() - machine.now() - 600)  # so its files count as written after the last commit
    await bench.submit([write("a", "1"), DONE], pool="p", source=str(bench.workspace))
    await bench.until(lambda state: state.life.is_closed and state.leases.current is None)
    worker.executor.draining.set()  # as when it has no room for the task
    machine.skip(1200)
    await bench.command("rewind", to=1)
    await bench.until(lambda state: state.leases.stall is not None)
    machine.skip(7200)
    await anyio.sleep(61)
    assert files(worker.context.home.workspaces / "t") == {"a": "1"}


def test_a_refused_rewind_names_the_stop_that_frees_the_task():
    task = Task("t")
    task.chain.n, task.chain.seq, task.leases.current = 1, 1, Lease(1, "w")
    task.ledger.jobs["job-1"] = Job("job-1", "op-1", "host", "make")
    rewinding.keep_moment(task)
    with pytest.raises(Refused, match="deadreckon stop t --all"):
        decide(task, Rewind(task="t", request_id="r", to=1), Circumstances("ada", 0.0, "key"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["enabled", "disabled"])
def test_from_the_command_line(rig, service, mode):
    if mode == "disabled":
        rig.launch(["git", "init", "-q", rig.workspace]).wait()
    rig.cli(*rig.task([write("a", "1"), use("keyed", text="pay"), write("a", "2"), DONE], "--snapshots", mode))
    n = next(event["n"] for event in rig.events() if event["type"] == "operation_confirmed")

    forked = rig.cli("fork", "t", "--at", n, "--id", "f", "--workspace", "other", "--json").json
    assert ((rig.root / "other/a").read_text(), forked["status"]) == ("1", "waiting")
    assert [(each["op"], each["undo"]) for each in forked["still_standing"]] == [("op-2", "deadreckon undo t op-2")]
    assert "is not empty" in rig.cli("fork", "t", "--id", "g", "--workspace", "other", status=1).err
    assert rig.cli("resume", "f", "--json").json["status"] == "completed"

    rewound = rig.cli("rewind", "t", "--to", n)
    assert "deadreckon undo t op-2" in rewound.out
    assert ("without ignored files" in rewound.err) == (mode == "disabled")
    assert (rig.workspace / "a").read_text() == "1"
    task = rig.cli("rewind", "t", "--to", n, "--resume", "--json").json
    assert ledger(task)[3:] == [("keyed", "cancelled", 0), ("write_file", "confirmed", 1)]
    assert (service.texts(), (rig.workspace / "a").read_text()) == (["pay"], "2")
