import json
import os
import signal
import subprocess
import sys
import time
from types import NoneType

import duckdb
import pytest
from msgspec.structs import replace

from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError
from deadreckon.schemas import limits, subjects, work
from deadreckon.services.projector import segments, service
from deadreckon.services.projector.service import Projector
from support.bench import simulated
from support.remote import Remote
from support.rig import crash_at, eventually
from support.scripts import DONE, call, turn, use, write
from support.trees import wipe

# Answers each line of SQL with a line of JSON. Its first statement is the one of docs/guides/sql.md.
NOTEBOOK = """
import duckdb, json, sys
for query in sys.stdin:
    try:
        if query == "open\\n":
            duckdb.execute(open(sys.argv[1]).read())
        print(json.dumps(query == "open\\n" or duckdb.execute(query).fetchall()), flush=True)
    except duckdb.Error as error:
        print(json.dumps(type(error).__name__), flush=True)
"""
# A commit for every three events, so that a short stream has many commits and merges.
SMALL_COMMITS = """
import runpy, sys
from deadreckon.log.jetstream import JetStream
from deadreckon.services.projector import service
JetStream.read.__defaults__, service._EVENTS_PER_COMMIT, service._GATHER_SECONDS = (3,), 3, 0
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


async def start(bench):
    return await bench.world.start(bench.settings, lambda context: Projector(context).run)


async def rows(bench, query):
    return (await ControlClient(bench.user.context).sql(query))[1]


def views(home):
    """Every row of every view, as another DuckDB sees it."""
    with duckdb.connect() as connection:
        connection.execute((home / "projections/stream/views.sql").read_text())
        names = [name for (name,) in connection.execute("SHOW TABLES").fetchall()]
        return {name: connection.execute(f"FROM {name} ORDER BY ALL").fetchall() for name in names}


async def everything(bench):
    await rows(bench, "SELECT 1")
    return views(bench.root / "home")


def manifest(home):
    return json.loads((home / "projections/stream/manifest.json").read_text())


async def ask(bench, request, result=NoneType):
    return await ControlClient(bench.user.context).ask_control(request, result)


@simulated
async def test_the_views_of_a_task_that_crashed(bench):
    await start(bench)
    assert [view for view, found in (await everything(bench)).items() if found] == ["promotion"]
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
    grown = await everything(bench)
    wipe(bench.root / "home/projections")
    assert await everything(bench) == grown


@pytest.mark.slow
@simulated
async def test_restarts_redeliveries_and_rebuilds_give_the_same_rows(bench, monkeypatch):
    monkeypatch.setattr(service, "_TASKS_KEPT", 0)
    home, network, remote = bench.root / "home", bench.world.network, Remote(bench, "reply lost")
    script = [step for i in range(5) for step in (turn(call("pay", text=f"{i}"), call("sleep", seconds=0)), DONE)]
    await bench.run(script, remote.tool("keyed", "pay", approval=True))
    projector = await start(bench)
    for i in range(10):
        if i % 2:
            await bench.command("send", text="more")
        else:
            await bench.command("deny" if i == 4 else "approve", op=f"op-{i + 1}")
        if i == 9:
            bench.script.append(DONE)
        await bench.rest()
        for stored in network.messages["t"][-30:]:
            network.route(subjects.committed("t"), stored)
        network.loses_deliveries = i == 6
        assert await rows(bench, "SELECT count(*) FROM events") == [[len(bench.events())]]
        if i % 4 == 0:
            projector.kill()
            projector = await start(bench)
    grown = await everything(bench)
    assert all(grown[view] for view in ("approvals", "evidence", "attempts", "messages", "token_use", "storage"))
    assert 1 < len(manifest(home)["tables"]["events"]) < 10, "some were merged"

    wipe(home / "projections")
    assert await everything(bench) == grown

    next((home / "projections/stream").glob("operations-*")).write_bytes(b"damaged")
    with pytest.raises(DeadreckonError, match="deadreckon projections rebuild"):
        await rows(bench, "FROM tasks")
    assert (await ask(bench, work.Reproject(), work.Reprojected)).events == len(bench.events())
    assert await everything(bench) == grown

    old = manifest(home)
    (home / "projections/stream/manifest.json").write_text(json.dumps(old | {"version": old["version"] - 1}))
    projector.kill()
    await start(bench)
    assert await everything(bench) == grown
    assert manifest(home)["tables"]["events"] != old["tables"]["events"]


@simulated
async def test_a_home_whose_name_is_a_glob_and_holds_a_quote(bench):
    await bench.run([DONE])
    settings = replace(bench.settings, home=bench.root / "it's [my] home*")
    await bench.world.start(settings, lambda context: Projector(context).run)

    assert await rows(bench, "SELECT status FROM tasks") == [["completed"]]


@simulated
async def test_a_fork_and_a_rewind_count_nothing_twice(bench):
    remote = Remote(bench)
    script = [turn(call("pay", text="rent"), call("write_file", path="a", content="1")), write("a", "2"), DONE]
    await bench.run(script, remote.tool("keyed", "pay"), workspace=True)
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    await start(bench)
    totals = "SELECT (FROM attempts SELECT count(*)), (FROM operations SELECT sum(attempts)), count(*) FROM token_use"
    assert await rows(bench, totals) == [[3, 3, 3]]
    paid, written, _ = (event.envelope.n for event in bench.events() if event.envelope.type == "operation_confirmed")
    end = bench.task.chain.n

    await ask(bench, work.Fork("t", written, "f"))
    await bench.command("rewind", to=paid)

    assert await rows(bench, totals) == [[3, 3, 3]]
    assert await rows(bench, "SELECT task, forked_from, forked_at FROM tasks ORDER BY 1") == [
        ["f", "t", written],
        ["t", None, None],
    ]
    assert await rows(bench, "SELECT op, owner, state FROM operations WHERE task = 'f' ORDER BY 1") == [
        ["op-1", "t", "confirmed"],
        ["op-2", "t", "confirmed"],
    ]
    transcript = "SELECT coalesce(op, role), inherited, rewound FROM messages WHERE task = '{}' ORDER BY n, part"
    said = ["user", "assistant", "op-1", "op-2", "assistant", "op-3", "assistant"]
    assert await rows(bench, transcript.format("f")) == [[each, True, False] for each in said[:4]]
    assert await rows(bench, transcript.format("t")) == [[each, False, i > 2] for i, each in enumerate(said)]
    assert await rows(bench, "SELECT entries, added_bytes FROM snapshots WHERE cause = 'task_rewound'") == [[0, 0]]

    await bench.command("send", text="forget this")
    await bench.command("rewind", to=end)

    assert await rows(bench, "SELECT text FROM messages WHERE rewound") == [["forget this"]]
    grown = await everything(bench)
    wipe(bench.root / "home/projections")
    assert await everything(bench) == grown


@simulated
async def test_another_process_reads_across_merges_until_an_erasure(bench, monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENTS_BEFORE_MERGING", 2)
    monkeypatch.setattr(segments, "_SWEEP_SECONDS", 0)
    home, count = bench.root / "home", "SELECT count(*), count(DISTINCT task) FROM events JOIN tasks USING (task)"
    folder = home / "projections/stream"
    await start(bench)

    async def grow(*tasks):
        for task in tasks:
            await bench.submit([DONE], task=task)
            await rows(bench, "SELECT 1")

    await grow("a")
    command = [sys.executable, "-c", NOTEBOOK, folder / "views.sql"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as notebook:

        def read(query):
            print(query, file=notebook.stdin, flush=True)
            return json.loads(notebook.stdout.readline())

        assert (read("open"), read(count)) == (True, [[1, 1]])
        (first,) = manifest(home)["tables"]["events"]
        long_ago = time.time() - 2 * limits.SQL_SEGMENT_GRACE_SECONDS
        os.utime(folder / first["file"], (long_ago, long_ago))
        await grow("b", "c")
        assert first not in manifest(home)["tables"]["events"], "it was merged"
        assert read(count) == [[1, 1]]

        os.utime(folder / first["file"], (long_ago, long_ago))
        await grow("d")
        assert (read(count), read("open"), read(count)) == ("IOException", True, [[4, 4]])

        await bench.command("stop", task="a")
        await ask(bench, work.Erase("a", "private"), work.Erased)
        await rows(bench, "SELECT 1")
        assert (read(count), read("open")) == ("IOException", True)
        assert read("SELECT task FROM messages ORDER BY 1") == [["b"], ["c"], ["d"]]
    every_file = f"read_parquet('{folder}/*.parquet', union_by_name = true)"
    assert duckdb.sql(f"FROM {every_file} AS r WHERE task = 'a' AND r::VARCHAR LIKE '%do it%'").fetchall() == []


@pytest.mark.slow
def test_each_event_counts_once_wherever_the_projector_is_killed(rig):
    rig.cli(*rig.task([*(write(f"{i}", "text") for i in range(16)), DONE], tools=None))
    events = rig.events()
    rig.sql("SELECT 1")
    unharmed = views(rig.home)
    assert [row[1] for row in unharmed["events"]] == [event["n"] for event in events]
    rig.kill_everything()
    wipe(rig.home / "projections")
    rig.start("serve", "nats", "--json").says("{")

    positions = []
    for point in (
        "after:projection:2",
        "after:segment:9",
        "before:segment:33",
        "after:segment:16",
        "after:projection:1",
    ):
        command = [sys.executable, "-c", SMALL_COMMITS, *crash_at(point).launcher[1:], "serve", "projector"]
        rig.launch(command).wait(-signal.SIGKILL)
        positions.append(manifest(rig.home)["seq"])
    assert positions == sorted(set(positions)), "each went on from the last"
    assert positions[-1] < len(events)

    rig.start("serve", "projector")
    eventually((rig.home / "projections/stream/views.sql").exists, "the projector's catching up")
    assert views(rig.home) == unharmed
