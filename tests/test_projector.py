import json

import pytest

from deadreckon.client import Client
from deadreckon.errors import UsageError
from deadreckon.services.projector.service import Projector
from support.bench import simulated
from support.scripts import DONE, use, write
from support.trees import walk, wipe

VIEWS = (
    "events",
    "tasks",
    "operations",
    "attempts",
    "messages",
    "snapshots",
    "recoveries",
    "storage",
    "recovery_phases",
)


async def start(bench):
    return await bench.world.start(bench.settings, lambda context: Projector(context).run)


async def rows(bench, query):
    return (await Client(bench.user.context).sql(query))[1]


async def everything(bench):
    return {view: await rows(bench, f"SELECT task, * FROM {view} ORDER BY ALL") for view in VIEWS}


@simulated
async def test_the_views_of_a_task_that_crashed(bench):
    await start(bench)
    assert await everything(bench) == {view: [] for view in VIEWS}
    await bench.submit([write("it's", "1"), use("missing"), DONE], workspace=True)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    await bench.restart()

    assert await rows(bench, "SELECT status, answer, turns FROM tasks") == [["completed", "done", 3]]
    assert await rows(bench, "SELECT op, tool, state, args ->> 'path' FROM operations ORDER BY op") == [
        ["op-1", "write_file", "confirmed", "it's"],
        ["op-2", "missing", "cancelled", None],
    ]
    assert await rows(bench, "SELECT attempt, outcome, epoch FROM attempts ORDER BY 1") == [
        [1, "lost", 1],
        [2, "succeeded", 2],
    ]
    roles = await rows(bench, "SELECT role FROM messages ORDER BY n")
    assert [role for (role,) in roles] == ["user", "assistant", "tool", "assistant", "tool", "assistant"]
    assert await rows(bench, "SELECT workspace, outcome FROM recoveries") == [["rolled_back", "recovered"]]
    assert await rows(bench, "SELECT entries FROM snapshots WHERE pinned") == [[1]]
    assert await rows(bench, "SELECT type, body FROM events ORDER BY n") == [
        [event.envelope.type, json.loads(event.data)["body"]] for event in bench.events()
    ]


@simulated
async def test_restarts_and_a_rebuild_give_the_same_rows(bench):
    await bench.run([use("sleep", seconds=0), DONE] * 12)
    projector = await start(bench)
    for i in range(11):
        await bench.command("send", text="more")
        await rows(bench, "FROM tasks")
        await bench.rest()
        if i % 4 == 0:
            projector.kill()
            projector = await start(bench)
    grown = await everything(bench)
    assert len(grown["events"]) == len(bench.events())

    wipe(bench.root / "home/projections")

    assert await everything(bench) == grown


@simulated
async def test_a_query_can_only_read_the_views(bench):
    await bench.run([DONE])
    await start(bench)
    await rows(bench, "FROM tasks")
    folder = bench.root / "home/projections"
    before = walk(folder)
    for query in (
        "DROP VIEW tasks",
        "SELECT 1; SELECT 2",
        "",
        "SELEC 1",
        f"COPY (SELECT 1) TO '{folder}/stream/manifest.json'",
        f"FROM read_blob('{bench.root}/home/keys/master.key')",
        f"FROM read_blob('{folder}/stream/../../keys/master.key')",
    ):
        with pytest.raises(UsageError):
            await rows(bench, query)

    assert walk(folder) == before
    assert await rows(bench, "SELECT 'nan'::DOUBLE, 1.5, DATE '2030-01-02'") == [["nan", 1.5, "2030-01-02"]]
    assert len(await rows(bench, "SELECT repeat('x', 1000) FROM range(3000)")) == 3000, "more than one message holds"
