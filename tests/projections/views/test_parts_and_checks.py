"""Wherever people look: a batch that happened in part stands, and a last check can still change the status."""

import json

import pytest

from deadreckon import Rejected, tool
from deadreckon.adapters.mcp_proxy import ledger_tool
from deadreckon.cli import views
from deadreckon.client import history, inventories, reports
from deadreckon.client.control import ControlClient
from deadreckon.projections.views import documents, listing, outlines, summary, timeline
from deadreckon.schemas import events as ev
from deadreckon.services.projector import shipped
from support.awkward import bulk_sender, post_office
from support.bench import simulated
from support.console import opened
from support.scripts import DONE, use

ANN = "ann@example.com"
MAILS = [{"to": ANN, "subject": subject} for subject in "abcd"]
SEND_ALL = [use("send_many", mails=MAILS), DONE]


def summarized(bench):
    return summary.summarize(bench.task, bench.world.machine.now(), None)


async def for_the_agent(bench):
    class Handle:
        id = "t"

        async def show(self):
            return summarized(bench)

    [row] = json.loads((await ledger_tool.read(Handle(), None))["content"][0]["text"])["operations"]
    return row


async def by_a_person(bench):
    await bench.run(SEND_ALL, bulk_sender(post_office(bench, "half"), has_lookup=False))
    await bench.command("resolve", op="op-1", verdict="partly", items=(1, 2), note="looked")


async def by_a_lookup(bench):
    await bench.run(SEND_ALL, bulk_sender(post_office(bench, "half"), settle_within=60, max_attempts=1))


async def with_its_rest_refused(bench):
    rules = [{"status": 400, "means": "not-happened"}]
    await bench.run(SEND_ALL, bulk_sender(post_office(bench, "half", "400"), has_lookup=False, errors=rules))
    await bench.command("resolve", op="op-1", verdict="partly", items=(1, 2), retry=True, note="looked")


@pytest.mark.parametrize("halve", [by_a_person, by_a_lookup, with_its_rest_refused])
@simulated
async def test_a_batch_that_happened_in_part_stands_everywhere(bench, halve):
    await halve(bench)
    assert await bench.rest() == "completed"
    client, shown = ControlClient(bench.user.context), summarized(bench)

    [op] = shown.operations
    assert (op.state, op.partly, op.items, op.items_done) == ("failed", True, 4, [1, 2])
    assert " partly " in views.details(shown) and "items 1-2 of 4 happened" in views.details(shown)
    row = await for_the_agent(bench)
    assert (row["state"], row["items_done"]) == ("partly", [1, 2]) and "1-2 of 4" in row["means"]
    report = await reports.report(client, "t")
    assert [(each.standing, each.remains, each.partly) for each in report.changes] == [("stands", True, True)]
    text = documents.render(outlines.of_report(report), "text")
    assert "REMAINS IN PART: op-1" in text and "these happened: 1-2" in text
    [used] = [each for each in (await inventories.of_task(client, "t")).connections if each.kind == "tool"]
    assert used.used == {"op-1": "partly"}
    assert [row[4] for row in await bench.sql(shipped.find("outside-actions").sql)] == ["partly"]
    assert [*map(list, await bench.sql("SELECT partly, items, items_done::INT[] FROM operations"))] == [
        [True, 4, [1, 2]]
    ]
    async with opened(bench) as console:
        [row] = (await console.get("tasks/t/ledger"))["rows"]
        assert row["state"] == "partly" and "these happened: 1-2" in row["result"]

    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    for standing in ((await history.fork(client, "t", "f", 1))[1], await history.rewind(client, "t", 1)):
        assert ["DONE IN PART" in each.text and "these happened: 1-2" in each.text for each in standing] == [True]
    assert [(each.standing, each.partly) for each in (await reports.report(client, "f")).changes] == [("stands", True)]
    assert [op.partly for op in summary.summarize(await client.task("f"), 0, None).operations] == [True]
    bench.script = [DONE] * 3
    await bench.restart()
    assert "DONE IN PART" in bench.heard() and "did not happen" not in bench.heard()


@simulated
async def test_a_part_still_stands_when_its_rest_is_put_off_and_then_stopped(bench):
    rules = [{"status": 429, "means": "try-later"}]
    office = post_office(bench, "half", "429 for long")
    send_many = bulk_sender(office, settle_within=60, errors=rules)
    await bench.submit(SEND_ALL, send_many)
    await bench.start_worker()
    await bench.until(lambda task: "attempt_refused" in bench.types())
    await bench.command("stop")
    await bench.rest()

    [change] = (await reports.report(ControlClient(bench.user.context), "t")).changes
    assert (change.remains, office.effects) == (True, ["a", "b"]) and "these happened: 1-2" in change.text


@simulated
async def test_a_persons_word_that_a_part_of_any_call_happened_is_not_ruled_out(bench):
    await bench.run(SEND_ALL, bulk_sender(post_office(bench, "half"), has_lookup=False, batch=None))
    await bench.command("resolve", op="op-1", verdict="partly", note="a and b went out")
    await bench.rest()

    [change] = (await reports.report(ControlClient(bench.user.context), "t")).changes
    assert change.remains and "a and b went out" in change.text
    assert "a and b went out" in (await for_the_agent(bench))["note"]


@pytest.mark.parametrize(("has_lookup", "known", "numbers"), [(False, [], "NUMBERS"), (True, [1, 2], "1-2")])
@simulated
async def test_the_inbox_numbers_a_batchs_items_and_the_console_can_say_partly(bench, has_lookup, known, numbers):
    office = post_office(bench, "half")
    send_many = bulk_sender(office, has_lookup=has_lookup)
    await bench.run(SEND_ALL, send_many)

    [item] = bench.inbox
    assert [each.number for each in item.items if each.happened] == known
    assert f'deadreckon resolve t op-1 --as partly --items {numbers} --retry --note "..."' in item.commands
    assert any("not-happened" in each for each in item.commands) != has_lookup
    assert f'   4  ?         {{"to":"{ANN}","subject":"d"}}' in views.inbox_item(item).replace('": "', '":"').replace(
        '", "', '","'
    )
    async with opened(bench) as console:
        answer = {"op": "op-1", "verdict": "partly", "items": [1, 2], "retry": True, "note": "looked"}
        assert (await console.send("/api/tasks/t/resolve", answer)).status_code == 200
    assert (await bench.rest(), office.effects) == ("completed", list("abcd"))


@simulated
async def test_the_items_of_a_batch_that_is_too_large_for_the_log_are_still_numbered(bench):
    mails = [{"to": ANN, "subject": f"{n} " + "x" * 1000} for n in range(60)]
    await bench.run(
        [use("send_many", mails=mails), DONE], bulk_sender(post_office(bench, "500 before"), has_lookup=False)
    )

    assert [each.number for each in bench.inbox[0].items] == list(range(1, 61))
    assert "and 10 more items" in views.inbox_item(bench.inbox[0])


@simulated
async def test_a_check_that_is_owed_shows_and_what_it_finds_changes_the_status_everywhere(bench):
    await bench.run(SEND_ALL, bulk_sender(post_office(bench, "twice", lag=100), settle_within=120))

    async def statuses(console):
        [[in_sql]] = await bench.sql("SELECT status FROM tasks")
        [row] = (await console.get("tasks"))["rows"]
        return {listing.entry(bench.task, bench.world.machine.now()).status, in_sql, row["status"]}

    async with opened(bench) as console:
        shown, due = summarized(bench), bench.task.ledger.operations["op-1"].changed_at + 120
        assert shown.last_check_due == shown.operations[0].last_check_due
        assert shown.last_check_due.timestamp() == pytest.approx(due, abs=0.01)
        assert "last check of op-1 for a duplicate is still owed" in views.details(shown)
        assert ((await console.get("tasks/t"))["last_check_due"], await statuses(console)) == (due, {"completed"})

        await bench.last_checks()
        assert await statuses(console) == {"completed_with_doubts"}
        assert summarized(bench).last_check_due is None and (await console.get("inbox"))["total"] == 1
    assert [row[0] for row in await bench.sql(shipped.find("attention").sql)] == ["t"]


@simulated
async def test_the_agents_ledger_says_when_a_verdict_is_due(bench):
    await bench.submit(SEND_ALL, bulk_sender(post_office(bench, "half"), settle_within=240))
    await bench.start_worker()
    await bench.until(lambda task: any(op.lookups for op in task.ledger.open.values()))

    row, due = await for_the_agent(bench), summarized(bench).operations[0].verdict_due
    assert due.timestamp() == pytest.approx(bench.task.ledger.operations["op-1"].changed_at + 240, abs=0.01)
    assert row["verdict_due"] == due.isoformat() and f"due at {due:%Y-%m-%d %H:%M:%S} UTC" in row["means"]
    assert row["means"].startswith("the items 1-2 of 4, counted from 1, happened; the rest may or may not")


@simulated
async def test_an_inventory_has_what_depends_on_an_argument(bench):
    cases = [
        {"arguments": {"method": "GET"}, "effect": "none"},
        {"arguments": {"stage": ["live", "canary"]}, "approval": True},
    ]

    @tool(when=cases)
    async def request(method: str, stage: str = "live"): ...

    @tool(approval=True, when=[{"arguments": {"to": "me"}, "approval": False}])
    async def mail(to: str): ...

    @tool(idempotent=True)
    async def close(id: str):
        raise Rejected("no")

    await bench.run(
        [use("close", id="1"), DONE], request, mail, close, bulk_sender(post_office(bench), has_lookup=False)
    )
    found = (await inventories.of_task(ControlClient(bench.user.context), "t")).connections
    tools = {each.name: each for each in found if each.kind == "tool"}

    assert tools["request"].notes == [
        "Some calls need an approval.",
        'If method is "GET": effect = "none".',
        'If stage is "live" or "canary": approval = true.',
    ]
    assert tools["mail"].notes[0] == "Some calls need an approval." and "in part" in tools["send_many"].notes[0]
    assert all(each.permits == "change" and "effect" not in each.undeclared for each in tools.values())
    assert tools["close"].used == {"op-1": "failed"}


@simulated
async def test_a_missed_reply_of_a_call_is_not_told_as_a_commands(bench):
    await bench.run(SEND_ALL, bulk_sender(post_office(bench), has_lookup=False))
    async with bench.user.context.log.open("t") as log:
        await log.append("tester", lambda _: ev.ReplyMissed("op-1"))

    assert timeline.describe(bench.task, bench.events()[-1]).endswith(
        "its caller stopped waiting, and did not get the result"
    )
