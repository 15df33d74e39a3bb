"""Old tasks go, with all that they stored. Their ids stay known, and what is still in doubt stays whole."""

import io
import signal
import sys
import time

import anyio
import pytest
from msgspec.structs import replace

import deadreckon
from deadreckon import tool
from deadreckon.client import administration, audit, runs, tasks
from deadreckon.client.control import ControlClient
from deadreckon.config import settings
from deadreckon.console.task_list import TaskList
from deadreckon.errors import Refused, StoreError, UsageError
from deadreckon.schemas.values import Retention, Setup
from deadreckon.services.control.store import erasure
from support.bench import simulated
from support.rig import eventually
from support.scripts import DONE, shell, use, write

DAY = 86_400
LARGE = "x" * 40_000


@tool
async def pay():
    raise TimeoutError


@tool(approval=True)
async def publish():
    return "published"


@tool(key_ttl=60)
async def fetch():
    return LARGE


async def finish(bench, task, *script, **setup):
    bench.scripts_by_prompt[task] = [*script, DONE]
    await bench.command("submit", task=task, prompt=task, setup=Setup("script:bench", pool="p", **setup))
    await bench.until(lambda state: state.leases.epoch and state.leases.current is None, task)


def client_of(bench):
    return ControlClient(bench.user.context)


async def prune(bench, age="5s", folder=None, dry_run=False):
    return await administration.prune(client_of(bench), age, folder and str(folder), dry_run, lambda *_: None)


def left_of(bench, task):
    """Events, objects, its key, and folders."""
    objects = [name for name in bench.world.store.objects if name.startswith(f"tasks/{task}/")]
    folders = list(bench.root.glob(f"*/workspaces/{task}*"))
    return bench.types(task), len(objects), bench.hub.context.home.task_key(task).exists(), folders


GONE = ["task_erased"], 0, False, []


@simulated
async def test_an_old_task_goes_with_its_events_objects_key_and_folder_and_a_young_one_stays(bench):
    await bench.join_pool("host", fetch)
    (source := bench.root / "source").mkdir()
    await finish(bench, "old", write("a.txt", "a"), use("fetch"), source=str(source))
    await finish(bench, "Own", write("mine.txt", "mine"), workspace=str(bench.workspace))
    await anyio.sleep(60)
    await finish(bench, "young")
    before = left_of(bench, "old")
    stored = sum(map(len, bench.world.store.objects.values()))
    assert all(before)

    planned = await prune(bench, "30s", dry_run=True)
    assert [each.id for each in planned.pruned] == ["old", "Own"]
    assert left_of(bench, "old") == before
    assert await prune(bench, "30s") == replace(planned, dry_run=False)
    assert planned.pruned[0].events == len(before[0])
    assert (planned.stored_bytes, bench.world.store.objects) == (stored, {})
    await anyio.sleep(3)
    assert left_of(bench, "old") == left_of(bench, "Own") == GONE
    assert (bench.workspace / "mine.txt").read_text() == "mine"

    assert [each.id for each in await tasks.listing(client_of(bench))] == ["young"]
    assert await bench.sql("SELECT task, status, prompt FROM tasks WHERE task <> 'young' ORDER BY 1") == [
        ["Own", "completed", ""],
        ["old", "completed", ""],
    ]
    listed = TaskList(ControlClient((await bench.world.start(bench.settings, follows=False)).context))
    async with listed.watching():
        await listed.catch_up()
        assert [each.id for each in listed.rows("")] == ["young"]
    assert (await prune(bench, "30s")).tasks == 0


@simulated
async def test_a_pruned_id_is_still_known_and_its_repeat_does_nothing(bench):
    await bench.join_pool("host", fetch)
    await finish(bench, "nightly", use("fetch"))
    await anyio.sleep(10)
    await prune(bench)
    client, asked = client_of(bench), len(bench.requests)

    assert await runs.start(client, "nightly", {"model": "script:bench", "pool": "p"}, "nightly") == "nightly"
    shown = await tasks.show(client, "nightly")
    assert (shown.status, shown.reason.startswith("pruned by tester"), shown.inbox) == ("completed", True, [])
    with pytest.raises(UsageError, match="another prompt, and has been pruned"):
        await runs.start(client, "something else", {"model": "script:bench", "pool": "p"}, "nightly")
    with pytest.raises(Refused, match="It finished, and was pruned"):
        await bench.command("submit", task="nightly", prompt="nightly", setup=Setup("script:bench", pool="p"))
    with pytest.raises(Refused, match="was pruned"):
        await bench.command("send", task="nightly", text="again")
    await anyio.sleep(10)
    assert (bench.types("nightly"), len(bench.requests)) == (["task_erased"], asked)


@simulated
async def test_a_doubt_a_pin_and_a_question_keep_a_task_until_they_are_settled(bench):
    await bench.join_pool("host", pay, publish)
    await finish(bench, "doubt", use("pay"))
    await bench.command("stop", task="doubt")
    await finish(bench, "asks", use("publish"))
    await finish(bench, "pinned", write("a.txt", "a"), workspace=str(bench.workspace))
    at = max(bench.task.files.snapshots)
    await bench.command("pin", task="pinned", at=at)
    await anyio.sleep(60)

    done = await prune(bench)
    assert (done.pruned, sorted(each.id for each in done.kept)) == ([], ["doubt", "pinned"])
    why = {each.id: each.kept for each in done.kept}
    assert "op-1 (pay) may have happened" in why["doubt"]
    assert f"deadreckon pin pinned --at {at} --remove" in why["pinned"]

    await bench.command("resolve", task="doubt", op="op-1", verdict="happened", note="it is on the statement")
    await bench.command("pin", task="pinned", at=at, pinned=False)
    await anyio.sleep(60)
    assert sorted(each.id for each in (await prune(bench)).pruned) == ["doubt", "pinned"]
    assert (await tasks.show(client_of(bench), "doubt")).status == "stopped"


async def with_a_child(bench, task, *childs_script):
    bench.scripts_by_prompt[f"help {task}"] = [*childs_script, DONE]
    await finish(bench, task, use("delegate", prompt=f"help {task}"))
    await anyio.sleep(10)
    return next(iter((await client_of(bench).task(task)).family.children))


@simulated
async def test_a_tree_goes_whole_or_not_at_all_and_can_leave_a_bundle(bench):
    await bench.join_pool("host", pay, fetch)
    sound, doubtful = await with_a_child(bench, "a", use("fetch")), await with_a_child(bench, "b", use("pay"))
    await bench.command("stop", task="b", scope="all")
    await anyio.sleep(60)

    done = await prune(bench, folder=bench.root / "bundles")
    assert [(each.id, each.tasks) for each in done.pruned] == [("a", 2)]
    assert [(each.id, f"deadreckon show {doubtful}" in each.kept) for each in done.kept] == [("b", True)]
    assert left_of(bench, "a") == left_of(bench, sound) == GONE
    (bundle,) = (bench.root / "bundles").iterdir()
    verdict = audit.verify(io.BytesIO(bundle.read_bytes()), "it")
    assert (verdict.ok, [each.task for each in verdict.descendants]) == (True, [sound])
    assert verdict.head == bench.events("a")[0].envelope.prev


@simulated
async def test_a_task_that_is_continued_while_its_bundle_is_written_stays(bench, monkeypatch):
    await bench.join_pool("host")
    await finish(bench, "t", DONE)
    await anyio.sleep(10)
    export = audit.export

    async def meanwhile(*arguments):
        await export(*arguments)
        await bench.command("send", text="one more thing")
        await anyio.sleep(10)

    monkeypatch.setattr(audit, "export", meanwhile)
    assert [each.kept for each in (await prune(bench, folder=bench.root / "bundles")).kept] == [
        "t has had an event since"
    ]


@simulated
async def test_the_next_prune_finishes_one_that_met_an_outage_of_the_store(bench, monkeypatch):
    await bench.join_pool("host", fetch)
    await finish(bench, "t", use("fetch"))
    await anyio.sleep(10)

    def refuse(*_):
        raise StoreError("it is locked")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="so prune again: it is locked"):
        patch.setattr(erasure, "_empty", refuse)
        await prune(bench)
    assert left_of(bench, "t")[1]
    await prune(bench, "30d")
    assert left_of(bench, "t") == GONE


@simulated
async def test_the_janitor_follows_the_rule_of_the_home(bench):
    await bench.join_pool("host", fetch)
    await finish(bench, "t", use("fetch"))
    bench.hub.kill()
    bench.settings = replace(bench.settings, gc_hours=0.02)
    bench.hub = await bench.start_hub()
    await anyio.sleep(200)
    assert len(bench.types("t")) > 1
    (bench.settings.home / "deadreckon.toml").write_text('[retention]\nprune_days = 0.001\naudit_folder = "kept"')
    await anyio.sleep(200)
    assert left_of(bench, "t") == GONE
    (bundle,) = (bench.settings.home / "kept").iterdir()
    assert audit.verify(io.BytesIO(bundle.read_bytes()), "it").ok


def test_a_projects_file_cannot_have_the_whole_home_pruned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deadreckon.toml").write_text("[retention]\nprune_days = 1")
    environ = {"DEADRECKON_HOME": str(tmp_path / "home")}
    with pytest.raises(UsageError, match=f"Move it to {tmp_path}/home/deadreckon.toml"):
        settings.load(environ)
    assert settings.load(environ | {"DEADRECKON_CONFIG": "deadreckon.toml"}).retention == Retention(prune_days=1)


def disk_use(folder):
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*"))


async def fill(rig, count):
    """Finished tasks, each with a folder of ours, a snapshot and a large value."""
    (source := rig.root / "source").mkdir()
    (source / "notes.txt").write_text("notes")
    model = rig.script([shell("head -c 30000 /dev/urandom | base64 | tee data.txt"), DONE])
    pool = rig.start("up", env={"DEADRECKON_RATE_LIMIT": "10000", "DEADRECKON_WARM_WORKSPACES": "100000"})
    async with deadreckon.connect(home=rig.home) as client, anyio.create_task_group() as group:
        numbers = iter(range(count))

        async def submit():
            for n in numbers:
                await (await client.submit("work", id=f"t{n}", model=model, source=source, pool="default")).wait()

        for _ in range(8):
            group.start_soon(submit)
    eventually(lambda: rig.sql("SELECT count(*) AS n FROM events WHERE type = 'lease_released'")[0]["n"] >= count)
    pool.process.terminate()
    pool.process.wait()
    rig.kill_everything()
    return model


@pytest.mark.anyio
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    "count", [pytest.param(6, marks=pytest.mark.slow), pytest.param(10_000, marks=pytest.mark.matrix)]
)
async def test_a_prune_that_is_killed_halfway_is_finished_by_the_next_and_the_space_comes_back(rig, count, monkeypatch):
    monkeypatch.setattr("os.environ", rig.env)
    model = await fill(rig, count)
    before = {part.name: disk_use(part) for part in rig.home.iterdir() if part.is_dir()}
    began, control = time.monotonic(), rig.start("up", crash=f"after:removal:{count * 5}")
    eventually(lambda: (rig.home / "run/nats.url").exists() and control.err)
    cut_off = rig.start("prune", "--older-than", "0s")
    assert control.process.wait() == -signal.SIGKILL
    rig.kill_everything()
    assert "Pruned" not in cut_off.out

    assert rig.start("prune", "--older-than", "0s").process.wait() == 0
    assert rig.sql("SELECT type, count(*) AS n FROM events GROUP BY 1") == [{"type": "task_erased", "n": count}]
    assert [
        path
        for part in ("store/tasks", "store/bases", "keys/tasks", "keys/trees", "workspaces")
        for path in (rig.home / part).iterdir()
    ] == []
    assert rig.cli("list", "--json").json == []
    again = rig.cli("run", "work", "--id", "t0", "--model", model, "--from", rig.root / "source")
    assert "already finished" in again.err
    rig.cli("doctor")
    rig.kill_everything()
    after = {part.name: disk_use(part) for part in rig.home.iterdir() if part.is_dir()}
    print(f"{time.monotonic() - began:.0f} s", {name: (size, after[name]) for name, size in before.items()})
    # What stays is each tombstone, its copy among the marks, and what the server's last blocks of 8 MiB still hold.
    assert after.pop("nats") < 1000 * count + 2 * 8 * 2**20
    assert sum(after.values()) < 5000 * count + 300_000


@pytest.mark.matrix
def test_a_program_and_a_block_meet_their_pruned_id_and_do_nothing(rig):
    tools = rig.tools("@program\nasync def once(task):\n    open('ran', 'a').write('x')\n    return 1\n")
    start = "start", "once", "--id", "t", "--tools", tools
    rig.cli(*start)
    eventually(lambda: rig.cli("prune", "--older-than", "1s") and not rig.cli("list", "--json").json, "the prune")

    assert "pruned" in rig.cli(*start).err
    assert (rig.root / "ran").read_text() == "x"
    assert "pruned the task" in rig.cli("report", "t").out
    for use_it, error in (("client.get('t').result()", "NoResult"), ("client.task('t').__enter__()", "Refused")):
        source = f"import deadreckon\nwith deadreckon.connect() as client:\n    {use_it}"
        ended = rig.launch([sys.executable, "-c", source])
        assert ended.process.wait() == 1 and f"{error}: t" in ended.err and "pruned" in ended.err
