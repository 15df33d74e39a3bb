"""A command's requests and connections, as each view shows them."""

import asyncio
import json
import tomllib
from contextlib import suppress

import anyio
import pytest

from deadreckon.cli import views
from deadreckon.client import decisions, history, inventories, reports, tasks
from deadreckon.client.control import ControlClient
from deadreckon.errors import Refused
from deadreckon.projections.views import documents, inbox, outlines, timeline
from deadreckon.services.projector import metrics, shipped
from support import bundles, reporting_commands
from support.bench import simulated
from support.console import opened
from support.reporting_commands import API, DATABASE, FORGE, INDEX, cut_off
from support.scripts import DONE, shell

BUSY = [
    shell(f"read {INDEX}"),
    shell(f"read {API}; post /tickets; post /bad 422; post /never unsent"),
    shell(f"push; connect {DATABASE}"),
    shell("post /pay 500"),
    DONE,
]
PUSHED = "moves refs/heads/main from aaaaaaaaaaaa to bbbbbbbbbbbb"


@pytest.fixture(autouse=True)
def commands(monkeypatch):
    reporting_commands.install(monkeypatch)


def client_of(bench):
    return ControlClient(bench.user.context)


async def shipped_query(bench, name):
    return await bench.sql(next(query.sql for query in shipped.queries() if query.name == name))


async def kinds_of(notices):
    kinds = []
    with suppress(TimeoutError):
        while True:
            kinds.append(json.loads((await asyncio.wait_for(anext(notices), 1)).data)["kind"])
    return kinds


@simulated
async def test_show_events_and_the_console_put_requests_under_their_commands(bench):
    assert await bench.run(BUSY, workspace=True) == "completed_with_doubts"

    shown = await tasks.show(client_of(bench), "t")
    sent = [(op.id, op.parent, op.request.status) for op in shown.operations if op.request]
    assert sent == [
        ("op-3", "op-2", 201),
        ("op-4", "op-2", 422),
        ("op-5", "op-2", None),
        ("op-7", "op-6", 201),
        ("op-9", "op-8", 500),
    ]
    assert [line if line[0] == " " else line.split()[0] for line in views.ledger(shown.operations).split("\n")] == [
        "OP",
        "op-1",
        f"  read from {INDEX}",
        "op-2",
        f"  read from {API}",
        "  op-3 POST https://api.test/tickets  confirmed: status 201",
        "  op-4 POST https://api.test/bad  failed: status 422",
        "  op-5 POST https://api.test/never  failed: no connection",
        "op-6",
        f"  connected to {DATABASE}",
        "  op-7 POST https://forge.test/r.git/git-receive-pack  confirmed: status 201",
        f"    {PUSHED}",
        "op-8",
        "  op-9 POST https://api.test/pay  unknown: status 500",
    ]
    assert {timeline.describe(bench.task, event) for event in bench.events()} >= {
        f"op-1 shell  reads from {INDEX}",
        "op-3 POST https://api.test/tickets  from op-2: 12 bytes",
        "op-3 POST https://api.test/tickets  sent by op-2: 12 bytes",
        "op-6 shell  the workspace was committed before it wrote outside",
        f"op-6 shell  connects to {DATABASE}",
    }
    async with opened(bench) as console:
        rows = (await console.get("tasks/t/ledger"))["rows"]
        (call,) = (await console.get("tasks/t/transcript"))["rows"][3]["calls"]
    assert [(row["op"], row["parent"], row["outside"]) for row in rows[1:3]] == [
        ("op-2", None, False),
        ("op-3", "op-2", True),
    ]
    assert call["reached"] == [f"connected to {DATABASE}"]
    assert [(row["op"], row["args"]) for row in call["requests"]["rows"]] == [("op-7", PUSHED)]
    verdict = bundles.verify(await bundles.export(bench))
    assert (verdict.ok, [(op.id, op.parent, op.request.status) for op in verdict.operations if op.request]) == (
        True,
        sent,
    )


@simulated
async def test_sql_has_requests_and_the_addresses_that_were_reached(bench):
    await bench.run(BUSY, workspace=True)
    await history.fork(client_of(bench), "t", "f")

    columns = "op, parent, method, host, path, status, state, refs ->> '$[0].name'"
    assert await bench.sql(f"SELECT {columns} FROM operations WHERE task = 't' AND parent IS NOT NULL ORDER BY op") == [
        ["op-3", "op-2", "POST", API, "/tickets", 201, "confirmed", None],
        ["op-4", "op-2", "POST", API, "/bad", 422, "failed", None],
        ["op-5", "op-2", "POST", API, "/never", None, "failed", None],
        ["op-7", "op-6", "POST", FORGE, "/r.git/git-receive-pack", 201, "confirmed", "refs/heads/main"],
        ["op-9", "op-8", "POST", API, "/pay", 500, "unknown", None],
    ]
    assert await shipped_query(bench, "hosts") == [
        [API, "read", 1, 1],
        [API, "write", 2, 1],
        [FORGE, "write", 1, 1],
        [INDEX, "read", 1, 1],
        [DATABASE, "connection", 1, 1],
    ]
    assert {row[2] for row in await shipped_query(bench, "outside-actions")} == {"op-3", "op-6", "op-7", "op-9"}


@simulated
async def test_the_report_the_inventory_and_a_rewind_list_what_was_done_and_no_more(bench):
    bench.config.write_text('[policy]\ndeny_hosts = ["*.bad"]\n[hosts."api.test"]\napproval = ["DELETE"]\n')
    await bench.run(BUSY, workspace=True)
    client = client_of(bench)

    report, inventory = await reports.report(client, "t"), await inventories.of_task(client, "t")

    assert [(each.op, each.standing, each.remains, each.resource) for each in report.changes] == [
        ("op-3", "stands", True, API),
        ("op-6", "stands", True, DATABASE),
        ("op-7", "stands", True, FORGE),
        ("op-9", "unknown", True, API),
    ]
    assert PUSHED in documents.render(outlines.of_report(report), "text")
    assert not [each for each in report.access if "http.write" in each.subject]
    assert [(each.name, each.reached, each.undeclared) for each in inventory.connections if each.kind == "host"] == [
        (API, ["read", "written"], []),
        (FORGE, ["written"], []),
        (INDEX, ["read"], []),
        (DATABASE, ["connected"], []),
    ]
    assert [(each.name, each.rules) for each in inventory.host_rules] == [
        ("*.bad", ["It is denied."]),
        ("api.test", ["These need an approval: DELETE."]),
    ]
    with pytest.raises(Refused, match="op-3 must be reversed by hand"):
        await bench.command("undo", op="op-3")
    await bench.command("undo_by_hand", op="op-3", note="closed it")
    assert (await reports.report(client, "t")).changes[0].standing == "undone"
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    standing = await history.rewind(client, "t", 2)
    assert [(each.op, each.parent) for each in standing] == [("op-6", None), ("op-7", "op-6"), ("op-9", "op-8")]
    assert (DATABASE in standing[0].text, PUSHED in standing[1].text) == (True, True)


@pytest.mark.parametrize(("gateway", "said"), [(True, "It was unwatched"), (False, "with the gateway off")])
@simulated
async def test_a_command_that_nothing_watched_is_named(bench, gateway, said):
    await bench.run([shell("connect" if gateway else f"read {API}"), DONE], workspace=True, gateway=gateway)

    (change,) = (await reports.report(client_of(bench), "t")).changes

    assert (change.standing, change.remains, said in change.text) == ("unrecorded", True, True)
    assert "op-1 (shell)" in (await inventories.of_task(client_of(bench), "t")).caveats[-1]


@simulated
async def test_a_cut_off_command_that_left_no_doubt_is_no_error_and_alerts_nobody(bench):
    async def check():
        shown, report = await tasks.show(client_of(bench), "t"), await reports.report(client_of(bench), "t")
        assert " cut off " in views.ledger(shown.operations)
        assert (report.changes, [need for need in report.needs if need.op]) == ([], [])
        assert "may have changed files outside the workspace: op-1 (shell)" in report.caveats[-1]
        assert await bench.sql("SELECT cut_off FROM operations") == [[True]]
        assert await shipped_query(bench, "unknowns") == []
        figures = await bench.sql(metrics._QUERY.format(now=0, ages="('0s', 0)", token_sums="1 AS input"))
        assert "unknown" not in [family for family, *_ in figures]

    async with bench.user.context.bus.subscribe("deadreckon.notice.>") as notices:
        await bench.submit([shell(f"read {INDEX}; hang"), DONE], workspace=True)
        await bench.start_worker()
        await bench.until(lambda _: "command_reached" in bench.types())
        bench.worker.kill()
        await bench.until(lambda _: "operation_unknown" in bench.types())
        await check()
        assert await bench.restart() == "completed"
        await check()
        assert set(await kinds_of(notices)) == {"unattended", "finished"}
    async with opened(bench) as console:
        lines = [row for row in (await console.get("tasks/t/timeline"))["rows"] if row["type"].startswith("operation")]
    assert [(row["mark"], row["text"]) for row in lines] == [
        (None, "op-1 shell  was cut off, and is itself in no doubt")
    ] * 2


@simulated
async def test_an_unknown_request_that_holds_nothing_needs_no_attention(bench):
    async def slowly(_):
        await anyio.sleep(30)
        return DONE

    async with bench.user.context.bus.subscribe("deadreckon.notice.>") as notices:
        await bench.submit([shell("post /pay 500"), slowly], workspace=True)
        await bench.start_worker()
        await bench.until(lambda _: len(bench.requests) == 2)

        assert await bench.sql("SELECT status, needs_attention FROM tasks") == [["running", False]]
        assert await bench.rest() == "completed_with_doubts"
        assert await kinds_of(notices) == ["unknown", "finished"]


@pytest.mark.parametrize(
    ("first", "second", "address"),
    [("post /pay open; hang", "post /other", API), (f"connect {DATABASE}; hang", f"connect {DATABASE}", DATABASE)],
)
@simulated
async def test_the_inbox_shows_what_is_unknown_and_its_scratch_lines_let_the_task_go_on(bench, first, second, address):
    is_request = address == API
    script = [shell(first), shell(second), DONE]
    assert await cut_off(bench, script, "request_intended" if is_request else "command_reached") == "needs_decision"

    (item,) = bench.inbox
    text = views.inbox_item(item)
    assert (first in text, address in text, "--retry" in text) == (True, True, not is_request)
    assert tomllib.loads(item.toml) == {"hosts": {address: {"scratch": True}}}
    assert (str(bench.config) in item.hint, item.hint.endswith("deadreckon resume t")) == (True, True)
    async with opened(bench) as console:
        (card,) = (await console.get("inbox"))["rows"]
    assert (card["toml"], card["request"] is not None) == (item.toml, is_request)

    bench.config.write_text(item.toml)
    await bench.restart()
    await bench.until(lambda task: task.life.is_closed)
    assert (bench.standing.status, bench.inbox) == ("completed", [])
    how = await bench.sql("SELECT host, how FROM reached WHERE op = 'op-1'")
    assert how == [[address, "write" if is_request else "connection"]]


@simulated
async def test_scratch_is_not_offered_where_it_would_settle_nothing(bench):
    await cut_off(bench, [shell(f"connect; connect {DATABASE}; hang"), DONE], "command_reached")

    (item,) = bench.inbox

    assert (item.kind, item.toml, "unwatched" in item.evidence[1]) == ("unknown", None, True)


@simulated
async def test_an_approval_shows_the_push_and_its_command_and_sql_follows_its_end(bench):
    bench.config.write_text('[hosts."forge.test"]\napproval = ["push"]\n')
    assert await bench.run([shell(f"read {FORGE}; push"), DONE], workspace=True) == "needs_decision"

    (item,) = inbox.items(bench.task, 0)

    assert item.text == "op-2 POST https://forge.test/r.git/git-receive-pack waits: it needs approval"
    assert item.evidence == [f"from op-1 shell: read {FORGE}; push", "its body has 300 bytes", f"the push {PUSHED}"]
    assert await bench.sql("SELECT state FROM operations WHERE op = 'op-2'") == [["intended"]]
    await bench.command("approve", op="op-2")
    await bench.until(lambda task: task.life.is_closed)
    assert await bench.sql("SELECT state FROM operations WHERE op = 'op-2'") == [["cancelled"]]
    assert await bench.sql("SELECT how FROM reached") == [["read"]]


@simulated
async def test_a_stop_names_the_request_that_was_in_flight(bench):
    await bench.submit([shell("post /pay open; hang"), DONE], workspace=True)
    await bench.start_worker()
    await bench.until(lambda task: len(task.ledger.in_flight) == 2)

    stopping, _ = await decisions.stop(client_of(bench), "t", "exchange")

    assert [(op.parent, views.title(op)) for op in stopping.in_flight] == [
        (None, "shell"),
        ("op-1", "POST https://api.test/pay"),
    ]
