"""Tasks at rest cost nothing, and the catalog never changes an answer."""

import anyio
import pytest
from msgspec.structs import replace

from deadreckon import tool
from deadreckon.cli import read_commands
from deadreckon.client import runs
from deadreckon.client.control import ControlClient
from deadreckon.console.task_list import TaskList
from deadreckon.log import catalog
from deadreckon.projections.views import inbox, summary
from deadreckon.schemas import subjects, work
from deadreckon.schemas.values import Setup
from deadreckon.services.control.store import janitor
from deadreckon.storage import cache_files
from support.bench import simulated
from support.scripts import DONE, use

DAY = 86_400


@tool(approval=True)
async def pay():
    return "paid"


async def park(bench, task, *script, prompt="do it"):
    bench.script = list(script)
    await bench.command("submit", task=task, prompt=prompt, setup=Setup("script:bench", pool="p"))
    await bench.until(lambda state: state.leases.epoch and state.leases.current is None, task)


async def three_tasks(bench):
    await bench.join_pool("host", pay)
    await park(bench, "done", DONE, prompt="a private matter")
    await park(bench, "asks", use("pay"), DONE)
    await park(bench, "sleeps", use("sleep", seconds=600), DONE)
    await bench.sql("SELECT 1")
    bench.projector.kill()
    return catalog.path_for(bench.settings)


async def newcomer(bench):
    return ControlClient((await bench.world.start(bench.settings, follows=False)).context)


def folded(client):
    return {task.id for task in client.context.log.folded()}


async def listed(bench):
    """Checks a new process's entries against whole folds, and returns the tasks that it opened for them."""
    client = await newcomer(bench)
    entries, opened = await client.entries(), folded(client)
    tasks, now = [await client.task(task) for task in await client.ids()], bench.world.machine.now()
    assert {each.id: (each.overview(), each.items(now)) for each in entries} == {
        task.id: (summary.overview(task, now), inbox.items(task, now)) for task in tasks
    }
    return opened


@simulated
async def test_only_what_changed_since_the_catalog_is_folded(bench):
    await three_tasks(bench)
    assert await listed(bench) == set()

    await park(bench, "new", use("pay"), DONE)
    await bench.command("approve", task="asks", op="op-1")
    await bench.until(lambda task: task.life.is_closed and task.leases.current is None, "asks")
    assert await listed(bench) == {"new", "asks"}

    bench.projector = None
    await bench.sql("SELECT 1")
    assert await listed(bench) == set()


@simulated
async def test_an_entry_lapses_with_its_timer(bench):
    await three_tasks(bench)
    for process in (bench.worker, bench.hub):
        process.kill()
    await anyio.sleep(601)

    assert await listed(bench) == {"sleeps"}


@pytest.mark.parametrize("fault", ["gone", "cut", "altered", "release", "shorter", "other stream"])
@simulated
async def test_a_catalog_that_does_not_count_is_ignored(bench, fault, monkeypatch):
    path, network = await three_tasks(bench), bench.world.network
    for process in bench.world.processes:
        process.kill()
    data, messages = path.read_bytes(), network.messages[None]
    if fault == "gone":
        path.unlink()
    elif fault in ("cut", "altered"):
        path.write_bytes(data[:-9] if fault == "cut" else data.replace(b"a private", b"b private"))
    elif fault == "release":
        monkeypatch.setattr(cache_files, "code_version", lambda: 1)
    else:
        network.messages, network.last_seq = {None: []}, 0
        for stored in messages[:-1] if fault == "shorter" else sorted(messages, key=lambda each: each.task != "sleeps"):
            network.store(stored.task, stored.data)
    await bench.start_hub()

    assert await listed(bench) == {"done", "asks", "sleeps"}


@simulated
async def test_a_message_that_was_removed_is_noticed(bench):
    await three_tasks(bench)
    await bench.user.connection.remove(bench.world.network.messages["done"][2].seq)

    assert await listed(bench) == {"done"}


@simulated
async def test_with_no_catalog_many_tasks_are_read_in_one_pass(bench):
    await bench.join_pool("host", pay)
    for number in range(10):
        await park(bench, f"t{number}", use("pay") if number % 2 else DONE)

    assert await listed(bench) == set()


@simulated
async def test_an_erased_task_leaves_the_catalog(bench, capfd):
    path = await three_tasks(bench)
    assert b"a private matter" in path.read_bytes()
    await ControlClient(bench.user.context).ask_control(work.Erase("done", "asked to"), work.Erased)
    await read_commands.list_tasks.callback.__wrapped__(await newcomer(bench), as_json=False)
    printed = capfd.readouterr().out
    assert printed.splitlines()[1].split()[:2] == ["done", "erased"]
    assert "private" not in printed

    bench.projector = None
    await bench.sql("SELECT 1")

    assert b"a private matter" not in path.read_bytes()
    assert await listed(bench) == set()


@pytest.mark.parametrize("short_tail", [0, 500])
@simulated
async def test_run_and_the_board_read_only_the_tasks_that_concern_them(bench, short_tail, monkeypatch):
    monkeypatch.setattr(catalog, "_SHORT_TAIL", short_tail)
    await three_tasks(bench)
    await park(bench, "later", use("pay"), prompt="a private matter")
    client, read = await newcomer(bench), []
    stream = client.context.log.stream
    whole, stream.read = stream.read, lambda task, *rest: read.append(task) or whole(task, *rest)

    unfinished, _ = await runs.by_prompt(client, "a private matter", Setup(""))

    assert (unfinished.id, set(read)) == ("later", {None, "done", "later"})
    assert await runs.by_prompt(client, "something new", Setup("")) == (None, None)
    async with (board := TaskList(client)).watching():
        assert board.unread == {"asks", "sleeps", "later"}
        await board.catch_up()
        assert {row.id: row.status for row in board.rows("")}["done"] == "completed"


@simulated
async def test_after_a_restart_only_a_timer_is_folded_and_it_is_not_held(bench):
    await three_tasks(bench)
    for process in (bench.worker, bench.hub):
        process.kill()
    services = [await bench.start_hub(), await bench.join_pool("host", pay, evict_seconds=DAY)]
    await anyio.sleep(10)

    for process in services:
        folded = process.context.log._tasks
        assert {name: task.users for name, task in folded.items() if name != subjects.SCHEDULES} == {"sleeps": 0}
    assert await bench.rest("sleeps") == "completed"


@simulated
async def test_the_janitor_goes_on_where_it_was_cut_off(bench):
    cleaned = []

    async def clean(request):
        cleaned.append(request.task)
        await anyio.sleep(1)
        return work.Cleaned(request.task)

    for task in "cab":
        await bench.command("submit", task=task, prompt="do it", setup=Setup("script:bench"))
        await bench.command("stop", task=task)
    context = (await bench.world.start(replace(bench.settings, gc_hours=0.01))).context
    await anyio.sleep(40)
    for seconds in (1.5, 10):
        with anyio.move_on_after(seconds):
            await janitor.keep_schedule(context, clean, prune=anyio.lowlevel.checkpoint)

    assert cleaned == ["a", "b", "b", "c"]
