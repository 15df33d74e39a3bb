"""The `sql` command: its shipped queries, its formats and its limits."""

import csv
import dataclasses
import io
import json
import subprocess
import sys
from unittest.mock import ANY

import anyio
import duckdb
import pytest

from deadreckon import tool
from deadreckon.client import queries
from deadreckon.client.control import ControlClient
from deadreckon.errors import UsageError
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Usage
from deadreckon.services.projector import shipped
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, call, turn, use, write
from support.trees import walk


async def an_eventful_task(bench):
    """Five replies, a crash, a duplicate, a grant, a denial, a person's verdict, an unknown and an open approval."""

    async def metered(request, on_text, answer=bench.answer):
        return dataclasses.replace(await answer(request, on_text), usage=Usage(100, 7, 40, 0, 2, 0.25))

    @tool(effect="none")
    async def think():
        await anyio.sleep(12)

    bench.answer = metered
    twice, paid, mailed = Remote(bench, "late commit"), Remote(bench), Remote(bench, "500 after", "500 after")
    tools = (
        think,
        twice.tool("settled", "ticket", settle_within=60),
        paid.tool("keyed", "pay", approval=True),
        mailed.tool(name="mail"),
    )
    script = [
        turn(call("write_file", path="a", content="1"), call("think"), call("ticket")),
        turn(call("pay", text="rent"), call("pay", text="yacht")),
        use("mail", text="first"),
        use("mail", text="second"),
        use("pay", text="gas"),
    ]
    await bench.submit(script, *tools, workspace=True)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    await bench.restart()
    await bench.until(lambda task: task.ledger.operations["op-3"].duplicates)
    await bench.command("approve", op="op-4", actor="ada")
    await bench.command("deny", op="op-5", actor="bo", note="too dear")
    await bench.rest()
    await bench.command("resolve", op="op-6", verdict="happened", note="it is in the outbox", actor="ada")
    await bench.rest()
    await bench.command("resolve", op="op-7", verdict="unknown", note="no way to tell", actor="bo")
    await bench.rest()
    async with bench.user.context.log.open("t") as log:
        await log.append("tester", lambda _: ev.CheckpointFailed("store", "the disk is full", blocking=False))
    assert (twice.effects, paid.effects, mailed.effects) == (["pay", "pay"], ["rent"], ["first", "second"])


@simulated
async def test_every_shipped_query_answers_rightly(bench):
    await an_eventful_task(bench)
    events = bench.events()

    def first(kind):
        return next(event for event in events if event.envelope.type == kind)

    def waited(answer):
        asked = next(e for e in events if e.envelope.type == "approval_requested" and e.body.op == answer.body.op)
        return pytest.approx(answer.at - asked.at, abs=0.06)

    def action(op, name, state, **args):
        return [ANY, "t", op, name, state, args, None if state == "unknown" else ANY, None, None]

    took = pytest.approx([e.body.seconds for e in events if e.envelope.type == "recovery_finished"][1], abs=0.001)
    packs = sum(map(len, bench.world.store.objects.values()))
    logged = sum(len(event.data) for event in events)
    expected = {
        "attention": [["t", "needs_decision", ANY, ANY, None]],
        "unknowns": [["t", "op-7", "mail", {"text": "second"}, ANY, "bo resolved it as unknown: no way to tell"]],
        "outside-actions": [
            action("op-7", "mail", "unknown", text="second"),
            action("op-6", "mail", "confirmed", text="first"),
            action("op-4", "pay", "confirmed", text="rent"),
            action("op-3", "ticket", "confirmed"),
        ],
        "hosts": [],
        "duplicates": [["t", "op-3", "ticket", 2, False, {}]],
        "pending-approvals": [["t", "op-8", "pay", {"text": "gas"}, "pay needs approval", ANY]],
        "approvers": [["ada", 1, 0, waited(first("approval_granted"))], ["bo", 0, 1, waited(first("approval_denied"))]],
        "resolved-by-people": [
            [ANY, "t", "op-6", "mail", "ada", "ada resolved it as happened: it is in the outbox"],
            [ANY, "t", "op-7", "mail", "bo", "bo resolved it as unknown: no way to tell"],
        ],
        "tool-reliability": [
            ["mail", 2, 0, 0, 2, 0],
            ["ticket", 2, 1, 0, 1, 1],
            ["write_file", 2, 1, 0, 1, 1],
            ["pay", 1, 1, 0, 0, 0],
            ["think", 1, 1, 0, 0, 0],
        ],
        "slow-tools": [["think", 1, *[pytest.approx(12, abs=0.1)] * 3], ANY, ANY, ANY, ANY],
        "tokens-by-day": [[f"{events[0].envelope.time:%Y-%m-%d}", "script:bench", 5, 500, 35, 200, 10, 1.25]],
        "costly-tasks": [["t", "script:bench", 5, 500, 35, 1.25, 1.25, None]],
        "recoveries": [["recovered", "rolled_back", 1, took, took]],
        "failures-by-phase": [["snapshot", "store", 1, 1, "the disk is full"]],
        "largest-tasks": [["t", len(bench.task.files.snapshots), packs, 0, logged, packs + logged]],
    }

    assert {query.name: await bench.sql(query.sql) for query in shipped.queries()} == expected

    bench.config.write_text('[policy]\nrequire_approval = ["pay"]')
    await bench.restart()
    await bench.command("stop")
    assert await bench.sql("SELECT op, outcome, decided_by, note FROM approvals ORDER BY n") == [
        ["op-4", "granted", "ada", None],
        ["op-5", "denied", "bo", "too dear"],
        ["op-8", "superseded", None, None],
        ["op-8", "withdrawn", None, None],
    ]


@simulated
async def test_a_query_can_only_read_the_views(bench):
    await bench.run([DONE])
    await bench.sql("FROM tasks")
    folder = bench.root / "home/projections"
    before = walk(folder / "stream")
    for query in (
        "DROP VIEW tasks",
        "SELECT 1; SELECT 2",
        "",
        "SELEC 1",
        f"COPY (SELECT 1) TO '{folder}/stream/manifest.json'",
        f"FROM read_blob('{bench.root}/home/keys/master.key')",
        f"FROM read_blob('{folder}/stream/../../keys/master.key')",
        f"FROM enable_logging(storage = 'file', storage_path = '{folder}/stream/log.csv')",
    ):
        with pytest.raises(UsageError):
            await bench.sql(query)
    with pytest.raises(UsageError):
        await queries.parquet(ControlClient(bench.user.context), "DROP VIEW tasks")

    assert walk(folder / "stream") == before
    assert await bench.sql("SELECT 'nan'::DOUBLE, 1.5, DATE '2030-01-02'") == [["nan", 1.5, "2030-01-02"]]
    assert await bench.sql("SELECT to_timestamp(60)") == [["1970-01-01T00:01:00Z"]]
    assert len(await bench.sql("SELECT repeat('x', 1000) FROM range(3000)")) == 3000, "more than one message holds"


@simulated
async def test_a_query_is_bounded(bench, monkeypatch):
    await bench.sql("SELECT 1")
    client, endless = ControlClient(bench.user.context), "SELECT md5(range::VARCHAR) FROM range(1_000_000_000_000)"
    monkeypatch.setattr(limits, "SQL_RESULT_BYTES", 10_000)
    for run in (queries.rows, queries.parquet):
        with pytest.raises(UsageError, match="past the limit of 10000 bytes"):
            await run(client, endless)
    monkeypatch.setattr(limits, "SQL_MEMORY_BYTES", 32 * limits.MIB)
    with pytest.raises(UsageError, match="32 MiB of memory"):
        await client.sql(f"{endless} ORDER BY 1")
    monkeypatch.setattr(limits, "SQL_SECONDS", 0.05)
    with pytest.raises(UsageError, match=r"past the limit of 0\.05 s"):
        await client.sql("SELECT sum(range) FROM range(1_000_000_000_000)")

    assert not (bench.root / "home/projections/stream/export").exists()


def test_text_stays_text_in_csv():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "\uff1d1"]
    plain = ['a,"b"\nc', "a;=1", "é"]
    data = queries.as_csv(["=name"], [[cell] for cell in (*formulas, *plain, -1, True, {"a": "=1"})])

    cells = [cell for (cell,) in csv.reader(io.StringIO(data.decode(), newline=""))]
    assert cells == ["'=name", *(f"'{text}" for text in formulas), *plain, "-1", "true", '{"a":"=1"}']
    assert b'\n"a;=1"\r\n' in data


@pytest.mark.slow
def test_the_commands(rig):
    rig.cli(*rig.task([write("a", "1"), {"text": "=1+1\x1b[2J"}], tools=None))
    rig.cli(*rig.task([DONE], id="other", tools=None, workspace=False))
    query = "SELECT answer, turns, created_at::DATE > '2020-01-01' AS recent FROM tasks; -- of one task"

    assert rig.cli("sql", query, "--task=t").out.split() == ["answer", "turns", "recent", "=1+1\\x1b[2J", "2", "true"]
    assert rig.cli("sql", query, "--task=t", "--format=csv").data.splitlines()[1] == b'"\'=1+1\x1b[2J",2,"true"'
    assert rig.cli("sql", query, "--task=t", "-o", "out.PARQUET", "--json").json["format"] == "parquet"
    assert duckdb.read_parquet(str(rig.root / "out.PARQUET")).fetchall() == [("=1+1\x1b[2J", 2, True)]
    assert [row["tool"] for row in rig.sql("Tool_Reliability")] == ["write_file"]
    assert [each["name"] for each in rig.cli("sql", "--list", "--json").json] == [q.name for q in shipped.queries()]
    piped = subprocess.check_output(
        [sys.executable, "-m", "deadreckon", "sql", "-", "--json"],
        input="\ufeff-- tasks\r\nSELECT count(*) AS n\r\nFROM tasks;\r\n".encode(),
        env=rig.env,
    )
    assert json.loads(piped) == [{"n": 2}]
    assert '"FROM tasks"' in rig.cli("sql", "tasks", status=2).err
    assert "no task 'typo'" in rig.cli("sql", "unknowns", "--task=typo", status=1).err
    assert "--format" in rig.cli("sql", "unknowns", "-o", "out.xlsx", status=2).err

    events = rig.cli("projections", "rebuild", "--json").json["events"]
    with duckdb.connect() as own, open(rig.cli("projections", "path").out.strip()) as script:
        own.execute(script.read())
        assert own.execute("SELECT count(*), count(DISTINCT task) FROM events").fetchall() == [(events, 2)]
