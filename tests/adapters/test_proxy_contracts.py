"""Contracts in TOML, behind the proxy, against a service that cooperates as little as real ones do."""

from contextlib import suppress

import anyio
import psutil
import pytest

import deadreckon
from support.awkward import Awkward
from support.rig import lives
from support.served import event

pytestmark = pytest.mark.anyio
slow = pytest.mark.slow

ANN = "ann@example.com"
ERRORS = """errors = [
  { status = 429, means = "try-later" },
  { status = 409, text = "already recalled", means = "already-done" },
  { status = "4xx", means = "not-happened" },
]
"""
SEARCH = 'tool = "search", arguments = { to = "{arguments.to}" }, receipts = "mails"'


def looked_up(settle_within=None):
    lag = f"settle_within = {settle_within}\n" if settle_within else ""
    return f'{ERRORS}[mcp.mail.tools.send]\nlookup = {{ {SEARCH}, match = ["to", "subject"] }}\n{lag}'


@pytest.fixture
def office(tmp_path):
    return Awkward(tmp_path / "mail").set()


@pytest.fixture
def proxied(client, task_id, tmp_path, office):
    from support import mcp_agent

    return lambda toml="", client=client: mcp_agent.in_process(client, task_id, tmp_path, office.table() + toml)


async def call(agent, tool, progress=None, **arguments):
    result = await agent.call_tool(tool, arguments, progress_callback=progress)
    return result.is_error, "\n".join(block.text for block in result.content)


def send(agent, subject="hello", **more):
    return call(agent, "send", **{"to": ANN, "subject": subject} | more)


async def until(client, task_id, condition):
    with anyio.fail_after(60):
        while not condition(summary := await client.get(task_id).show()):
            await anyio.sleep(0.05)
    return summary


async def test_each_error_means_what_the_contract_says(proxied, office, client, task_id):
    office.set("429", None, "400", "500 after", None, "500 after")
    async with proxied(ERRORS + "[mcp.mail.tools.recall]\nidempotent = true\n") as agent:
        assert await send(agent, "a") == (False, '{"ok": true, "result": {"id": "m1"}}')
        flagged, text = await send(agent, "b")
        assert flagged and "no such recipient" in text
        flagged, text = await call(agent, "recall", id="m1")
        assert not flagged and "already done" in text
        flagged, text = await send(agent, "c")
        assert not flagged and "outcome unknown" in text
    states = [op.state for op in (await client.get(task_id).show()).operations]
    assert (states, office.effects) == (["confirmed", "failed", "confirmed", "unknown"], ["a", "recall m1", "c"])


async def test_a_read_by_its_hint_is_sent_each_time_even_behind_a_doubt(proxied, office):
    office.set("500 after")
    async with proxied() as agent:
        assert await call(agent, "search", to=ANN) == (False, '{"ok": true, "mails": []}')
        assert "outcome unknown" in (await send(agent))[1]
        assert '"m1"' in (await call(agent, "search", to=ANN))[1]


@slow
async def test_a_hint_never_skips_an_approval(proxied):
    async with proxied("[mcp.mail.tools.search]\napproval = true\n") as agent:
        flagged, text = await call(agent, "search", to=ANN)
    assert flagged and "needs a person's approval" in text


@slow
async def test_look_alikes_confirm_nothing_and_the_wait_has_progress(proxied, office):
    office.set(None, "500 before", lag=0.5).add(ANN, "hello", age=86_400)
    heard = []

    async def progress(*news):
        heard.append(news[-1])

    async with proxied(looked_up(1.5)) as agent:
        assert '"m2"' in (await send(agent))[1]
        assert await send(agent, repeat_of="op-1", progress=progress) == (False, '{"ok": true, "result": {"id": "m3"}}')
        assert not (await send(agent, "another"))[0]
    assert (office.effects, heard) == (["hello", "hello", "another"], ["finding out whether the call took effect"])


@slow
@pytest.mark.parametrize("is_held", [True, False])
async def test_a_far_verdict_asks_nobody_and_the_twin_gets_the_receipt(proxied, office, client, task_id, is_held):
    office.set("500 after", lag=3600)
    async with deadreckon.connect(wait=0) as impatient, proxied(looked_up(240), impatient) as agent:
        flagged, text = await send(agent)
        assert not flagged and "outcome unknown" in text and "The verdict on op-1 is due in 2" in text
        assert "Ask the user" not in text and not (await client.get(task_id).show()).inbox
        if is_held:
            flagged, text = await send(agent, "hello again")
            assert flagged and "drop it" in text and "same call again" not in text
        office.set()
        await until(client, task_id, lambda summary: summary.operations[0].state == "confirmed")
        for _ in range(2):
            flagged, text = await send(agent, "hello again")
            assert flagged and 'repeat_of="op-1"' in text and '"m1"' in text
        assert not (await send(agent, "bye"))[0]
        assert not (await send(agent, "hello again", repeat_of="op-1"))[0]
    assert office.effects == ["hello", "bye", "hello again"]


@slow
async def test_only_the_rest_of_a_batch_is_sent(proxied, office):
    office.set("half")
    lookup = '{ tool = "search", arguments = { to = "*" }, receipts = "mails", match = "{item}" }'
    toml = f'[mcp.mail.tools.send_many]\nbatch = "mails"\nsettle_within = 0.3\nlookup = {lookup}\n'
    async with proxied(toml) as agent:
        flagged, text = await call(agent, "send_many", mails=[{"to": ANN, "subject": each} for each in "abcd"])
    assert not flagged and "All 4 items of op-1 happened" in text and office.effects == list("abcd")


@slow
async def test_a_duplicate_is_told_at_once_or_after_the_lag(proxied, office, client, task_id):
    office.set("twice")
    async with proxied(looked_up(1.5)) as agent:
        assert "took effect 2 times" in (await send(agent, "a"))[1]
        await client.get(task_id).resolve("op-1", "happened", "removed")
        office.set("twice", lag=1)
        assert "took effect" not in (await send(agent, "b"))[1]
        summary = await until(client, task_id, lambda summary: summary.status == "needs_decision")
        assert [(item.kind, item.op) for item in summary.inbox] == [("duplicate", "op-2")]
        assert "op-2 mail_send" in (await send(agent, "c"))[1]


@slow
async def test_a_key_that_is_honoured_for_one_value_of_an_argument(proxied, office):
    office.set("500 after", None, "500 after")
    when = 'when = [{ arguments = { to = "keyed@example.com" }, key_ttl = 600 }]'
    async with proxied(f'[mcp.mail.tools.send]\nkey_argument = "key"\n{when}\n') as agent:
        assert '"m1"' in (await send(agent, "a", to="keyed@example.com"))[1]
        assert "outcome unknown" in (await send(agent, "b"))[1]
    assert (office.effects, len(office.requests)) == (["a", "b"], 3)


@slow
@pytest.mark.parametrize(("toml", "listed_field"), [(ERRORS, "subject"), ("", "title")])
async def test_a_call_that_follows_a_renamed_field_is_sent(proxied, office, toml, listed_field):
    async with proxied(toml) as agent:
        await agent.list_tools()
        office.set(field="title", listed_field=listed_field)
        assert "is a required" in (await call(agent, "send", to=ANN))[1]
        assert not (await call(agent, "send", to=ANN, title="hello"))[0]
    assert office.effects == ["hello"]


@slow
async def test_a_service_that_puts_a_call_off_for_long_does_not_hang_the_agent(proxied, office, client):
    office.set("429 for long")
    async with deadreckon.connect(wait=0) as impatient, proxied(ERRORS, impatient) as agent:
        flagged, text = await send(agent)
    assert flagged and "later try" in text and "Too Many Requests" in text and office.effects == []


@slow
async def test_a_retry_that_a_person_orders_is_sent_with_no_further_call(proxied, office, client, task_id):
    office.set("500 before")
    async with proxied() as agent:
        assert "outcome unknown" in (await send(agent))[1]
        with anyio.fail_after(60):
            while (await client._use(lambda ours: ours.task(task_id))).leases.current is not None:
                await anyio.sleep(0.05)
        await client.get(task_id).resolve("op-1", "not-happened", "looked", retry=True)
        await until(client, task_id, lambda summary: summary.operations[0].state == "confirmed")
    assert office.effects == ["hello"]


@slow
async def test_an_agent_that_gives_up_during_the_check_and_rewords_gets_the_receipt(proxied, office, client, task_id):
    from support import mcp_agent

    (slow_reads := office.folder / "slow").touch()
    async with proxied(looked_up()) as agent:
        async with anyio.create_task_group() as group:
            group.start_soon(send, agent)
            await mcp_agent.until((office.folder / "slowed").exists)
            group.cancel_scope.cancel()
        with anyio.fail_after(30):
            await event(client.get(task_id), "reply_missed")
        slow_reads.unlink()
        flagged, text = await send(agent, "hello again")
    assert flagged and 'repeat_of="op-1"' in text and office.effects == ["hello"]


@slow
async def test_the_server_of_a_killed_proxy_is_ended_and_its_call_is_settled_with_no_person(rig, office):
    from support import mcp_agent

    office.set("hang")
    (rig.root / "deadreckon.toml").write_text(office.table() + looked_up(0.5))
    with suppress(Exception):
        async with mcp_agent.over_stdio(rig, "--id", "t") as agent, anyio.create_task_group() as group:
            group.start_soon(send, agent)
            await mcp_agent.until(lambda: office.requests)
            (server,) = (each for each in psutil.Process().children(True) if str(office.folder) in each.cmdline())
            server.parent().kill()
    async with mcp_agent.over_stdio(rig, "--id", "t") as agent:
        assert '"m1"' in (await send(agent))[1]
    assert (lives(server), office.effects) == (False, ["hello"])
