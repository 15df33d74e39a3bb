"""`deadreckon mcp`, judged by the servers' own records."""

import asyncio
import json
import signal
import sys

import anyio
import httpx2
import pytest

from support import mcp_server
from support.mcp_server import McpService
from support.rig import SUPPORT

pytestmark = pytest.mark.anyio
slow = pytest.mark.slow

KEYED = '[mcp.post.tools.send]\nkey_argument = "key"\nkey_ttl = 600\n'
LOOKED_UP = """[mcp.post.tools.send]
key_argument = "key"
lookup = { tool = "find", arguments = { key = "{key}" }, receipts = "messages" }
"""
SHOWCASE = (
    f"[mcp.show]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps([str(SUPPORT / 'mcp_showcase.py')])}\n"
)


@pytest.fixture
def agents():
    from support import mcp_agent

    return mcp_agent


@pytest.fixture
def post(tmp_path):
    with McpService(tmp_path / "post") as service:
        yield service


@pytest.fixture
def proxied(agents, client, task_id, tmp_path):
    return lambda toml, **options: agents.in_process(client, task_id, tmp_path, toml, **options)


async def send(agent, text, **more):
    result = await agent.call_tool("send", {"text": text, **more})
    return result.is_error, "\n".join(block.text for block in result.content)


async def ledger(agent):
    listed = (await agent.call_tool("deadreckon_ledger", {})).structured_content["operations"]
    return [(row["op"], row["state"]) for row in listed]


async def test_a_key_is_passed_and_a_repeat_gets_the_first_result(proxied, post, client, task_id):
    async with proxied(post.table() + KEYED) as agent:
        listed = {each.name: each for each in (await agent.list_tools()).tools}
        assert list(listed["send"].input_schema["properties"]) == ["text", "repeat_of"]
        assert await send(agent, "hello") == (False, '{"id": "m1"}')
        flagged, again = await send(agent, "hello")
        assert not flagged and "already happened as op-1" in again and again.endswith('{"id": "m1"}')
        assert await send(agent, "hello", repeat_of="op-1") == (False, '{"id": "m2"}')
        assert await ledger(agent) == [("op-1", "confirmed"), ("op-2", "cancelled"), ("op-3", "confirmed")]
        assert "'text' is a required" in (await agent.call_tool("send", {})).content[0].text

    confirmed = [op.key for op in (await client.get(task_id).show()).operations if op.state == "confirmed"]
    assert [effect["key"] for effect in post.effects] == confirmed


@pytest.mark.parametrize("transport", ["stdio", pytest.param("http", marks=slow), pytest.param("json", marks=slow)])
async def test_l12_a_server_commits_and_drops_the_connection(proxied, post, client, task_id, transport):
    async with proxied(post.table(transport=transport) + "trust = true\n") as agent:
        for _ in range(2):
            flagged, text = await send(agent, "drop")
            assert not flagged and text.startswith("op-1: outcome unknown")
        flagged, text = await send(agent, "next")
        assert flagged and "held" in text and f"deadreckon resolve {task_id} op-1" in text
        assert (await agent.call_tool("picture", {})).content[1].data == "iVBORw0KGgo="
        assert await ledger(agent) == [("op-1", "unknown"), ("op-2", "intended")]
        assert (len(post.requests()), post.resumptions) == (1, [])

        await client.get(task_id).resolve("op-1", "happened", "seen in the mailbox")
        assert "already happened as op-1" in (await send(agent, "drop"))[1]
        assert 'repeat_of="op-1"' in (await send(agent, "next"))[1]
        assert await send(agent, "next", repeat_of="op-1") == (False, '{"id": "m2"}')
    assert [effect["text"] for effect in post.effects] == ["drop", "next"]


async def test_a_read_is_never_served_from_a_receipt(proxied, post):
    async with proxied(post.table() + "trust = true\n") as agent:
        assert (await agent.call_tool("find", {"key": "k"})).structured_content == {"messages": []}
        await send(agent, "hello", key="k")
    async with proxied(post.table() + "trust = true\n") as agent:
        assert (await agent.call_tool("find", {"key": "k"})).structured_content == {"messages": [{"id": "m1"}]}


@slow
async def test_a_servers_error_is_a_failure_only_if_the_user_says_so(proxied, post):
    async with proxied(post.table() + '[mcp.post.tools.send]\nerror_means = "not-happened"\n') as agent:
        assert await send(agent, "refuse") == (True, "the mailbox is full")
    async with proxied(post.table()) as agent:
        flagged, text = await send(agent, "error")
    assert not flagged and "outcome unknown" in text and text.endswith("the disk failed")


@slow
async def test_an_approval_and_a_stop(proxied, post, client, task_id):
    person = client.get(task_id)
    async with proxied(post.table() + "[mcp.post.tools.send]\napproval = true\n") as agent:
        for _ in range(2):
            flagged, text = await send(agent, "hello")
            assert flagged and f"deadreckon approve {task_id} op-1" in text
    await person.approve("op-1")
    async with proxied(post.table() + "[mcp.post.tools.send]\napproval = true\n") as agent:
        assert post.effects == []
        assert await send(agent, "hello") == (False, '{"id": "m1"}')
    await person.stop()
    async with proxied(post.table()) as agent:
        flagged, text = await send(agent, "more")
        assert flagged and "was stopped" in text and len(post.requests()) == 1
        await person.send("go on")
        assert await send(agent, "more") == (False, '{"id": "m2"}')


@slow
async def test_a_cancelled_action_still_gets_its_result(agents, proxied, post):
    async with proxied(post.table()) as agent:
        async with anyio.create_task_group() as group:
            group.start_soon(send, agent, "late")
            await agents.until(post.requests)
            group.cancel_scope.cancel()
        assert await ledger(agent) == [("op-1", "attempted")]
        (post.folder / "go").touch()
        flagged, text = await send(agent, "late")
        assert not flagged and text.endswith('{"id": "m1"}')
    assert len(post.requests()) == 1


@slow
async def test_a_cancelled_read_is_cut_short(agents, proxied, post):
    async with proxied(post.table() + '[mcp.post.tools.send]\neffect = "none"\n') as agent:
        async with anyio.create_task_group() as group:
            group.start_soon(send, agent, "hang")
            await agents.until(post.requests)
            group.cancel_scope.cancel()
        assert await send(agent, "hello") == (False, '{"id": "m2"}')


@slow
async def test_a_server_that_went_away_between_calls_leaves_no_doubt(proxied, post):
    async with proxied(post.table(transport="http") + "[mcp.post.tools.send]\nmax_attempts = 2\n") as agent:
        await send(agent, "hello")
        post.process.kill()
        post.process.wait()
        flagged, text = await send(agent, "more")
        assert flagged and "cannot be reached" in text
        assert await ledger(agent) == [("op-1", "confirmed"), ("op-2", "failed")]


@slow
async def test_a_timeout_is_unknown_and_frees_the_task(proxied, post):
    toml = post.table() + "[mcp.post.tools.send]\ntimeout = 0.5\n"
    async with proxied(toml) as one, proxied(toml) as other:
        for agent in (one, other):
            flagged, text = await send(agent, "hang")
            assert not flagged and text.startswith("op-1: outcome unknown")
    assert len(post.requests()) == 1


@slow
async def test_the_next_proxy_carries_out_an_undo(agents, proxied, post, client, task_id):
    toml = post.table() + KEYED + 'undo = { tool = "retract", arguments = { id = "{receipt.id}" } }\n'
    async with proxied(toml) as agent:
        await send(agent, "hello")
    await client.get(task_id).undo("op-1")
    async with proxied(toml):
        await agents.until(lambda: post.effects[-1] == {"retracted": "m1"})


@slow
async def test_two_proxies_keep_one_ledger(proxied, post):
    async with proxied(post.table()) as one, proxied(post.table()) as other:
        results = await asyncio.gather(*(send(agent, "hello") for agent in (one, other, one)))
    assert [(flagged, text[-12:]) for flagged, text in results] == [(False, '{"id": "m1"}')] * 3
    assert len(post.requests()) == 1


@slow
async def test_all_else_passes_with_several_servers_and_past_the_limit_of_tools(agents, proxied, post, monkeypatch):
    from mcp import types

    monkeypatch.setattr("deadreckon.schemas.limits.TOOLS_PER_TASK", 3)
    heard, progress = [], []

    async def sample(_, asked):
        reply = types.TextContent(text=asked.messages[0].content.text.upper())
        return types.CreateMessageResult(role="assistant", content=reply, model="m")

    async def hear(message):
        heard.append(message.method)

    async def advance(done, *_):
        progress.append(done)

    from support.mcp_showcase import FIXED

    async with proxied(post.table() + SHOWCASE, mode="legacy", sampling_callback=sample, message_handler=hear) as agent:
        mixed = await agent.call_tool("show_test_multiple_content_types", {})
        blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in mixed.content]
        assert blocks == FIXED["test_multiple_content_types"]
        assert agents.words(await agent.call_tool("show_test_sampling", {"prompt": "hi"})) == "the model said: HI"
        await agent.call_tool("show_test_tool_with_progress", {}, progress_callback=advance)
        await agent.call_tool("show_add_tools", {"count": 300})
        await agents.until(lambda: "notifications/tools/list_changed" in heard)
        assert progress == [0, 50, 100]
        assert {"post_send", "show_added_299"} < {each.name for each in (await agent.list_tools()).tools}
        assert agents.words(await agent.call_tool("show_added_299", {})) == "added_299"
        assert "already happened" in agents.words(await agent.call_tool("show_test_multiple_content_types", {}))

        assert "show_test_simple_prompt" in [each.name for each in (await agent.list_prompts()).prompts]
        assert (await agent.get_prompt("show_test_simple_prompt")).messages[0].content.text == "a prompt"
        assert (await agent.read_resource("test://static-text")).contents[0].text == "a page"
        assert (await agent.read_resource("test://template/1/data")).contents[0].text == "test://template/1/data"


def proxy_process(rig):
    [process] = [each for each in rig.processes() if each.cmdline()[2:5] == ["-m", "deadreckon", "mcp"]]
    return process


@slow
@pytest.mark.parametrize(
    ("contract", "requests", "told"),
    [(KEYED, 2, '"m1"'), (LOOKED_UP, 1, '"m1"'), ("", 1, "op-1: outcome unknown")],
    ids=["key", "lookup", "none"],
)
async def test_sigkill_after_the_server_accepted(agents, rig, post, contract, requests, told):
    from mcp.shared.exceptions import MCPError

    (rig.root / "deadreckon.toml").write_text(post.table(transport="http") + contract)

    async def kill():
        await agents.until(lambda: post.effects)
        proxy_process(rig).send_signal(signal.SIGKILL)

    async with agents.over_stdio(rig) as agent, anyio.create_task_group() as group:
        group.start_soon(kill)
        with pytest.raises(MCPError, match="closed"):
            await send(agent, "hang-once")
    async with agents.over_stdio(rig) as agent:
        if contract == LOOKED_UP:  # it is settled without being asked for
            with anyio.fail_after(30):
                while await ledger(agent) != [("op-1", "confirmed")]:
                    await anyio.sleep(0.05)
        flagged, text = await send(agent, "hang-once")

    assert not flagged and told in text
    assert (len(post.effects), len(post.requests())) == (1, requests)


@slow
async def test_a_proxy_that_lost_its_lease_goes_on(agents, rig, post):
    (rig.root / "deadreckon.toml").write_text("lease_seconds = 1\n" + post.table(transport="http"))
    results = []

    async def ask():
        results.append(await send(agent, "late"))

    async with agents.over_stdio(rig, "--id", "t") as agent:
        async with anyio.create_task_group() as group:
            group.start_soon(ask)
            await agents.until(post.requests)
            (paused := proxy_process(rig)).suspend()
            async with agents.over_stdio(rig, "--id", "t") as other:
                assert "outcome unknown" in (await send(other, "late"))[1]
            paused.resume()
        assert not results[0][0] and "outcome unknown" in results[0][1]
        assert await ledger(agent) == [("op-1", "unknown")]
    assert len(post.requests()) == 1


@slow
async def test_a_server_after_the_dashes_gets_the_environment_and_sigterm_ends_it_all(agents, rig, post):
    rig.env["MAIL_TOKEN"] = "${A} ${B:+c} $${"
    async with agents.over_stdio(rig, "--trust", "--", sys.executable, "-I", mcp_server.__file__, post.folder) as agent:
        seen = (await agent.call_tool("environment", {})).structured_content
        assert seen["MAIL_TOKEN"] == "${A} ${B:+c} $${" and "DEADRECKON_HOME" not in seen
        ours = {p.pid for p in rig.processes() if p.pid in post.pids} | {proxy_process(rig).pid}
        assert len(ours) == 2
        proxy_process(rig).terminate()
        await agents.until(lambda: ours.isdisjoint(p.pid for p in rig.processes()))


@slow
async def test_http_answers_only_to_its_own_host_and_origin(rig, post):
    from mcp import Client

    post.table(transport="http")
    serving = rig.start("mcp", "--url", post.url, "--http", 0, "--json").says('"task"')
    url = serving.json["url"]
    async with Client(url) as agent:
        assert await send(agent, "hello") == (False, '{"id": "m1"}')
    for headers, status in [({"Host": "a.example"}, 421), ({"Origin": "http://localhost:1"}, 403)]:
        assert httpx2.post(url, json={}, headers=headers, trust_env=False).status_code == status
    serving.process.terminate()
    serving.wait()
    assert [op["state"] for op in rig.show(serving.json["task"])["operations"]] == ["confirmed"]


@slow
async def test_bad_input_names_the_remedy(rig):
    assert "DEADRECKON_CONFIG" in rig.cli("mcp", status=2).err
    assert "no program 'no-such-server'" in rig.cli("mcp", "--", "no-such-server", status=2).err
    assert "only one of" in rig.cli("mcp", "--server", "a", "--", "true", status=2).err


@slow
async def test_a_server_that_does_not_start_is_named(proxied):
    with pytest.RaisesGroup(
        pytest.RaisesExc(match="server post cannot be reached"), flatten_subgroups=True, allow_unwrapped=True
    ):
        async with proxied('[mcp.post]\ncommand = "false"\n'):
            pass


@slow
async def test_a_receipt_that_only_looks_like_a_result_is_given_as_text(proxied, post, client, task_id):
    page = {"id": "m1", "content": [{"type": "paragraph"}]}
    async with proxied(post.table()) as agent:
        await send(agent, "drop")
        await client.get(task_id).resolve("op-1", "happened", "seen", receipt=page)
        flagged, text = await send(agent, "drop")
    assert not flagged and json.loads(text.splitlines()[-1]) == page


@slow
async def test_a_lookup_by_the_same_tool_is_not_taken_for_the_calls_answer(proxied, post):
    lookup = 'lookup = { tool = "send", arguments = { text = "find", key = "{key}" }, receipts = "messages" }\n'
    async with proxied(post.table() + '[mcp.post.tools.send]\nkey_argument = "key"\n' + lookup) as agent:
        flagged, text = await send(agent, "drop")
    assert (flagged, json.loads(text)) == (False, {"id": "m1"})
