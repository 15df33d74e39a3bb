"""A tree is stored once for its owner's tasks and forks. What a task writes is its own."""

import random
import secrets

import anyio
import pytest

from deadreckon import Call, tool
from deadreckon.client import administration
from deadreckon.client.control import ControlClient
from deadreckon.errors import Damaged, Denied
from deadreckon.schemas import work
from deadreckon.schemas.values import Retention, Setup
from deadreckon.services.control.store import bases
from deadreckon.storage.repository import Repository
from support.bench import simulated
from support.scripts import DONE, use
from support.trees import walk

SIZE = 200_000


def noise(seed):
    return random.Random(seed).randbytes(SIZE)


@tool(effect="workspace")
def put(call: Call, name: str, seed: int):
    (call.workspace / name).write_bytes(noise(seed))


async def prepare(bench):
    (bench.workspace / "given").write_bytes(noise(0))
    await bench.join_pool("host", put)


async def finish(bench, task, *script, actor="tester", **setup):
    bench.scripts_by_prompt[task] = [*script, DONE]
    setup = Setup("script:bench", pool="p", source=str(bench.workspace), **setup)
    await bench.command("submit", actor, task, prompt=task, setup=setup)
    return await bench.until(lambda state: state.leases.epoch and state.leases.current is None, task)


async def fork(bench, parent, new, actor="tester"):
    context = bench.user.context
    client, at = ControlClient(context), (await ControlClient(context).task(parent)).chain.n
    client._identity = {"actor": actor}
    await client.ask_control(work.Fork(parent, at, new), type(None))
    return await bench.until(lambda state: state.leases.epoch and state.leases.current is None, new)


def trees(bench, prefix=""):
    """How many times `SIZE` the store holds there."""
    return sum(len(data) for name, data in bench.world.store.objects.items() if name.startswith(prefix)) // SIZE


async def files_of(bench, task):
    state = await ControlClient(bench.user.context).task(task)
    folder = await bench.export(state.files.snapshot, task)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def erase(bench, task):
    said = []
    erased = await administration.erase(ControlClient(bench.user.context, said.append), task, "why", False)
    return erased.sharers, "\n".join(said)


async def clean(bench, task, scrub=False):
    request = work.Clean(task, Retention(1, 0, 0), scrub=scrub)
    return await ControlClient(bench.user.context).ask_control(request, work.Cleaned)


@simulated
async def test_tasks_share_the_tree_and_the_last_one_takes_it_along(bench):
    await prepare(bench)
    for n, task in enumerate("abc", 1):
        await finish(bench, task, use("put", name="own", seed=n))
    assert [trees(bench, prefix) for prefix in ("bases/", "tasks/a/", "tasks/b/", "tasks/c/")] == [1, 1, 1, 1]

    sharers, said = await erase(bench, "a")
    assert (sharers, "until these tasks are erased or pruned: b, c" in said) == (("b", "c"), True)
    await clean(bench, "b")
    assert await files_of(bench, "b") == {"given": noise(0), "own": noise(2)}
    await anyio.sleep(60)
    await bench.command("pin", task="c", at=max(bench.task.files.snapshots))
    pruned = await administration.prune(ControlClient(bench.user.context), "5s", None, False, lambda *_: None)
    assert pruned.stored_bytes // SIZE == 1, "the base stays"
    assert (trees(bench), await files_of(bench, "c")) == (2, {"given": noise(0), "own": noise(3)})

    assert (await erase(bench, "c"))[0] == ()
    assert bench.world.store.objects == {}
    assert list((bench.settings.home / "keys").glob("*/*")) == []


@pytest.mark.parametrize("differs", ["owner", "exclusions", "age", "erasure"])
@simulated
async def test_a_task_gets_no_base_that_it_should_not_read_or_keep_alive(bench, differs, monkeypatch):
    await prepare(bench)
    await finish(bench, "a")
    if differs == "age":
        monkeypatch.setattr(bases, "HANDED_ON_SECONDS", 0)
    if differs == "erasure":
        await finish(bench, "later")
        await erase(bench, "a")
    await finish(
        bench, "b", actor="other" if differs == "owner" else "tester", exclude=("*.env",) * (differs == "exclusions")
    )

    theirs = next(iter(bench.world.store.objects))
    assert trees(bench, "bases/") == 2
    async with bench.user.context.grants.repository("b", "read") as repository:
        with pytest.raises(Denied):
            repository.store.get(theirs)


@simulated
async def test_a_tree_that_drifts_is_stored_anew_once_its_changes_outweigh_it(bench, monkeypatch):
    monkeypatch.setattr(bases, "_SMALL_BYTES", 1000)
    await prepare(bench)
    (bench.workspace / "more").write_bytes(noise(99))
    added = []
    for n in range(6):
        (bench.workspace / "changing").write_bytes(noise(n + 1))
        before = trees(bench)
        await finish(bench, f"t{n}")
        added.append(trees(bench) - before)
        assert walk(await bench.export(bench.task.files.snapshot, f"t{n}")) == walk(bench.workspace)
    assert added == [3, 1, 1, 1, 1, 3] or added == [3, 1, 1, 1, 3, 1]


@simulated
async def test_forks_freeze_what_their_parent_wrote_once_and_outlive_it(bench):
    await prepare(bench)
    await finish(bench, "a", use("put", name="own", seed=1))
    await fork(bench, "a", "b")
    await fork(bench, "a", "c")
    await fork(bench, "c", "d")
    await clean(bench, "a")
    expected = {"given": noise(0), "own": noise(1)}
    assert (trees(bench), await files_of(bench, "a")) == (2, expected)

    await fork(bench, "a", "theirs", actor="other")
    assert trees(bench) == 4
    assert (await erase(bench, "a"))[0] == ("b", "c", "d")
    for task in ("b", "c", "d", "theirs"):
        assert await files_of(bench, task) == expected
        await erase(bench, task)
    assert bench.world.store.objects == {}


@simulated
async def test_the_fork_of_a_task_with_no_bases_as_in_the_first_release_gets_a_copy(bench, monkeypatch):
    await prepare(bench)
    with monkeypatch.context() as patch:
        patch.setattr(bases.Bases, "give_to_new_task", lambda *_: None)
        await finish(bench, "old")
    await fork(bench, "old", "new")
    assert (trees(bench, "tasks/old/"), trees(bench, "bases/"), (await erase(bench, "old"))[0]) == (1, 1, ())
    assert await files_of(bench, "new") == {"given": noise(0)}


@simulated
async def test_a_child_shares_its_parents_files(bench):
    await prepare(bench)
    bench.scripts_by_prompt["help"] = [use("put", name="childs", seed=1), DONE]
    await finish(bench, "a", use("delegate", prompt="help"))
    await bench.rest("a")
    (child,) = bench.task.family.children
    assert (trees(bench), await files_of(bench, child)) == (2, {"given": noise(0), "childs": noise(1)})


@simulated
async def test_an_erasure_that_is_cut_off_still_takes_the_base(bench, monkeypatch):
    await prepare(bench)
    await finish(bench, "a")

    def die(*_):
        raise Damaged("killed")

    with monkeypatch.context() as patch, pytest.raises(Damaged):
        patch.setattr(bases.Bases, "remove_unheld", die)
        await erase(bench, "a")
    assert trees(bench) == 1
    await erase(bench, "a")
    assert bench.world.store.objects == {}


@simulated
async def test_a_damaged_base_is_mended_by_each_task_for_itself_and_handed_on_no_more(bench):
    await prepare(bench)
    await finish(bench, "a", DONE)
    objects = bench.world.store.objects
    name = max(objects, key=lambda name: len(objects[name]))
    objects[name] = objects[name][:100] + bytes([objects[name][100] ^ 1]) + objects[name][101:]

    assert "is damaged" in (await clean(bench, "a", scrub=True)).damage[0]
    assert name in objects
    await bench.command("send", task="a", text="go on")
    await bench.rest("a")
    await finish(bench, "b")
    assert await files_of(bench, "a") == await files_of(bench, "b") == {"given": noise(0)}


@simulated
async def test_whoever_filled_a_base_cannot_change_another_tasks_files_by_adding_to_it(bench):
    await prepare(bench)
    await finish(bench, "a")
    await finish(bench, "b")
    async with bench.user.context.grants.repository("a", "read") as granted:
        forger = Repository(bench.world.store, "a", secrets.token_bytes(32), granted.shared)
    base, chunk = forger.first_base, forger.naming.identify(noise(0))
    forger.put_pack({chunk: forger.seal(noise(1), chunk, base), bytes(32): noise(2)}, base=base)

    assert await files_of(bench, "b") == {"given": noise(0)}
