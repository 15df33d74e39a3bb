"""Retention and maintenance, beside writers and when killed."""

import random
import subprocess

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from deadreckon import Call, tool
from deadreckon.errors import Damaged, Refused, StoreError, Unavailable
from deadreckon.schemas.values import Retention
from support.bench import simulate, simulated
from support.scripts import DONE, use, write
from support.trees import contents, walk, wipe


def noise(seed, size=40_000):
    return random.Random(seed).randbytes(size)


@tool(effect="workspace")
def put(call: Call, name: str, seed: int | None):
    path = call.workspace / name
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True) if seed is None else path.write_bytes(noise(seed))


def versions(*seeds, name="f"):
    return [use("put", name=name, seed=seed) for seed in seeds]


def stored(bench):
    return sum(map(len, bench.world.store.objects.values()))


def kept(bench):
    return {n: each.snapshot for n, each in bench.task.files.snapshots.items() if not each.expired}


async def kept_files(bench, name="f"):
    return [
        (path.read_bytes() if path.exists() else None)
        for s in kept(bench).values()
        for path in [await bench.export(s) / name]
    ]


@pytest.mark.slow
@simulated
async def test_keep_last_age_and_pins(bench):
    await bench.run([*versions(1, 2, 3), use("sleep", seconds=3000), *versions(4, 5), DONE], put, workspace=True)
    positions, before = list(kept(bench)), dict(bench.world.store.objects)
    await bench.command("pin", at=positions[1] + 1)

    assert (await bench.gc(keep_days=1)).expired_snapshots == (await bench.gc(keep_last=6)).expired_snapshots == 0
    planned = await bench.gc(dry_run=True, keep_days=1000 / 86_400)
    assert (bench.world.store.objects, len(kept(bench))) == (before, 6)
    done = await bench.gc(keep_days=1000 / 86_400)
    assert (planned.expired_snapshots, planned.freed_bytes) == (3, pytest.approx(done.freed_bytes, rel=0.02))
    assert await kept_files(bench) == [noise(1), noise(4), noise(5)]
    with pytest.raises(Refused, match="expired"):
        await bench.command("pin", at=positions[2])

    await bench.command("pin", at=positions[1], pinned=False)
    await bench.gc(keep_last=0)
    assert await kept_files(bench) == [noise(5)], "the current recovery point always stays"
    assert stored(bench) < 42_000
    assert await bench.sql("SELECT snapshots, pack_bytes, blob_bytes FROM storage") == [[1, stored(bench), 0]]
    assert await bench.sql("SELECT n FROM snapshots WHERE NOT expired OR pinned") == [[positions[-1]]]
    events = len(bench.events())
    assert ((await bench.gc()).removed_objects, len(bench.events())) == (0, events), "a second pass has nothing to do"


@simulated
async def test_a_mostly_dead_pack_is_repacked(bench):
    @tool(effect="workspace")
    def fill(call: Call):
        for seed in range(10):
            (call.workspace / str(seed)).write_bytes(noise(seed))

    removals = (use("put", name=str(seed), seed=None) for seed in range(8))
    await bench.run([use("fill"), *removals, DONE], fill, put, workspace=True)

    await bench.gc()

    assert stored(bench) < 83_000
    assert walk(await bench.export(bench.task.files.snapshot)) == walk(bench.workspace)


@simulated
async def test_orphans_go_and_what_events_refer_to_stays(bench):
    @tool(effect="workspace")
    def large(call: Call):
        (call.workspace / "f").write_bytes(noise(call.attempt))
        return "x" * 100_000

    await bench.submit([use("large"), DONE], large, workspace=True)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    wipe(bench.workspace)
    await bench.restart()
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    bench.world.store.objects["tasks/t/packs/.tmp-litter"] = b"x"

    assert (await bench.gc(keep_last=9)).removed_objects == 2

    kinds = sorted(name.removeprefix("tasks/t/").split("/")[0] for name in bench.world.store.objects)
    assert kinds == ["bases", "blobs", "packs"]
    assert await bench.user.context.unpack("t", bench.task.ledger.operations["op-1"].receipt, "read") == "x" * 100_000
    assert await bench.sql("SELECT blob_bytes FROM storage") == [[100_000]]


@simulated
async def test_w10_a_paused_writer_that_chose_to_reuse_a_chunk(bench):
    await bench.submit([*versions(1, 2, 1), DONE], put, workspace=True)
    worker, paused = await bench.start_worker(), anyio.Event()
    confirmations = []

    def pause(*point):
        confirmations.extend([point] if point == ("before", "operation_confirmed") else [])
        if len(confirmations) == 3 and not paused.is_set():
            worker.connection.up = False
            paused.set()

    worker.connection.on_append.append(pause)
    await paused.wait()
    assert stored(bench) < 90_000, "the third snapshot reuses the first one's chunk"
    await bench.gc()
    await bench.gc()
    assert stored(bench) < 42_000, "and that chunk is gone"
    worker.connection.up = True

    assert (await bench.rest(), bench.task.leases.epoch) == ("completed", 1)
    assert await kept_files(bench) == [noise(2), noise(1)]


@simulated
async def test_a_reader_follows_objects_that_were_repacked_under_it(bench):
    await bench.run([*versions(1, name="a"), *versions(*range(2, 14)), DONE], put, workspace=True)
    async with bench.user.context.grants.repository("t", "read") as repository:
        repository.refresh_index()
        chunk = repository.naming.identify(noise(1))
        old_pack = repository.locate(chunk).pack
        await bench.gc(keep_last=99)

        assert (repository.get(chunk), repository.locate(chunk).pack != old_pack) == (noise(1), True)


def flip_a_byte_in_the_largest_pack(store, offset=100):
    name = max(store.objects, key=lambda name: len(store.objects[name]))
    data = bytearray(store.objects[name])
    data[offset] ^= 1
    store.objects[name] = bytes(data)


@pytest.mark.parametrize("offset", [100, 40_080], ids=["a chunk", "a folder node"])
@simulated
async def test_a_scrub_finds_damage_and_the_next_checkpoint_mends_it(bench, offset):
    await bench.run([*versions(1), DONE, DONE], put, workspace=True)
    assert (await bench.gc(scrub=True)).damage == ()
    flip_a_byte_in_the_largest_pack(bench.world.store, offset)

    if offset == 100:
        assert "is damaged" in (await bench.gc(scrub=True)).damage[0]
    else:
        with pytest.raises(Damaged):
            await bench.gc(scrub=True)
    await bench.command("send", text="go on")
    await bench.rest()
    await bench.gc()

    assert (await bench.gc(scrub=True)).damage == ()
    assert await kept_files(bench) == [noise(1)]


@simulated
async def test_the_schedule(bench):
    bench.hub.kill()
    bench.settings = replace(bench.settings, gc_hours=0.25, retention=Retention(2, 0, 0))
    await bench.start_hub()
    await bench.run([*versions(1, 2, 3), DONE], put, workspace=True)
    assert len(kept(bench)) == 4

    await bench.until(lambda task: task.files.generation and not task.files.retired)

    assert await kept_files(bench) == [noise(2), noise(3)]


async def clean_and_die(bench, operations):
    """The janitor's process dies after so many deletes."""
    store, hub, left = bench.world.store, bench.hub, [operations]

    def counted(method):
        def call(*arguments):
            left[0] -= 1
            if left[0] < 0 and hub.connection.up:
                hub.kill()
                raise StoreError("killed")
            return method(*arguments)

        return call

    async def clean():
        try:
            await bench.gc(keep_last=2)
        except Unavailable:
            assert not hub.connection.up
        group.cancel_scope.cancel()

    store.delete = counted(store.delete)
    async with anyio.create_task_group() as group:
        group.start_soon(clean)
        await bench.until(lambda _: not hub.connection.up)
        group.cancel_scope.cancel()
    del store.delete
    if not hub.connection.up:
        bench.hub = await bench.start_hub()


EDIT = st.tuples(st.sampled_from(["a", "b", "d/c"]), st.none() | st.integers(0, 3))


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(EDIT, min_size=8, max_size=25),
    st.lists(
        st.tuples(st.floats(0, 0.03), st.sampled_from(["gc", "gc", "killed gc", "kill", "wipe"]), st.integers(0, 3)),
        min_size=4,
        max_size=12,
    ),
)
def test_random_edits_checkpoints_clean_ups_and_restores_agree_with_a_walk(tmp_path_factory, edits, moves):
    async def story(bench):
        walks, expected = {}, {}

        @tool(effect="workspace")
        def edit(call: Call, name: str, seed: int | None):
            put(call, name, seed)
            walks[call.op] = walk(call.workspace)

        await bench.submit([*(use("edit", name=name, seed=seed) for name, seed in edits), DONE], edit, workspace=True)
        await bench.start_worker()
        await bench.until(lambda task: task.files.snapshot)
        for delay, move, number in moves:
            await anyio.sleep(delay)
            if move == "gc":
                await bench.gc(keep_last=number)
            elif move == "killed gc":
                await clean_and_die(bench, number)
            else:
                bench.worker.kill()
                if move == "wipe" and bench.workspace.exists():
                    wipe(bench.workspace)
                await bench.command("resume", files="restore")
                await bench.start_worker()
        assert await bench.rest() == "completed"
        await bench.gc(keep_last=4)

        for name, seed in edits:
            expected[name] = None if seed is None else noise(seed)
        for name, data in expected.items():
            assert ((bench.workspace / name).read_bytes() if (bench.workspace / name).exists() else None) == data
        for n, snapshot in kept(bench).items():
            restored, op = await bench.export(snapshot), getattr(bench.events()[n - 1].body, "op", None)
            assert op is None or walk(restored) == walks[op]
        assert walk(await bench.export(bench.task.files.snapshot)) == walk(bench.workspace)

    simulate(tmp_path_factory.mktemp("world"), story)


@pytest.mark.slow
def test_gc_diff_tar_and_key_rotation_from_the_command_line(rig):
    script = [write("a", "one\n"), write("a", "two\n"), write("d/b", "new\n"), DONE]
    rig.cli(*rig.task(script, tools=None))
    _, first, second, _ = (row["n"] for row in rig.sql("SELECT n FROM snapshots ORDER BY n"))
    assert [(row["path"], row["change"]) for row in rig.cli("diff", "t", first, "--json").json] == [
        ("a", "changed"),
        ("d", "added"),
        ("d/b", "added"),
    ]
    assert rig.cli("diff", "t", first, second, "-p").out.splitlines()[-2:] == ["-one", "+two"]

    old_master = (rig.home / "keys/master.key").read_bytes()
    rig.cli("rotate-key")
    assert old_master not in (rig.home / "keys/master.key").read_bytes()
    rig.cli("pin", "t", "--at", second)
    assert rig.cli("gc", "--keep-last", 1, "--keep-days", 0, "--grace", 0, "--scrub", "--json").json["freed_bytes"] > 0

    assert "has expired" in rig.cli("restore", "t", "--at", first, "--to", "x", status=1).err
    rig.cli("restore", "t", "--at", second, "--to", "x.tar.gz")
    subprocess.run("mkdir x && tar xzf x.tar.gz -C x", shell=True, cwd=rig.root, check=True)
    assert contents(rig.root / "x") == {"a": "two\n"}

    (rig.home / "keys/master.key").write_bytes(old_master)
    assert "does not open the key of t" in rig.cli("restore", "t", "--to", "y", status=1).err
    assert not (rig.root / "y").exists()
