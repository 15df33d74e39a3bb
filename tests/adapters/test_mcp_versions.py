"""The proxy between agents and servers that speak MCP with a handshake ("old") or without ("new", 2026-07-28)."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import anyio
import httpx2
import pytest

from support.mcp_server import McpService
from support.rig import SUPPORT

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")]
slow, matrix = pytest.mark.slow, pytest.mark.matrix

NEW, URI = "2026-07-28", "bank://caf\u00e9"
MODES = {"old": "legacy", "new": "auto"}
SAID = ["yes", "rent", "file:///work"]
YES = {"action": "accept", "content": {"word": "yes"}}


class Bank(McpService):
    def __init__(self, folder, kind):
        super().__init__(folder)
        self.arguments = [str(SUPPORT / "mcp_bank.py"), str(folder), kind]

    def table(self, name="bank", transport="stdio"):
        if transport == "stdio":
            where = f"command = {json.dumps(sys.executable)}\nargs = {json.dumps(self.arguments)}"
        else:
            self.process = subprocess.Popen([sys.executable, *self.arguments, "--http"], stdout=subprocess.PIPE)
            where = f'url = "{self.process.stdout.readline().decode().strip()}"'
        return f"[mcp.{name}]\n{where}\ntrust = true\n"


class Person:
    """What an agent's host answers and hears."""

    def __init__(self, kind):
        from mcp import types

        self.kind, self.logs, self.heard = kind, [], []

        async def elicit(*_):
            return types.ElicitResult(**YES)

        async def sample(*_):
            return types.CreateMessageResult(role="assistant", content=types.TextContent(text="rent"), model="m")

        async def roots(*_):
            return types.ListRootsResult(roots=[types.Root(uri="file:///work")])

        async def log(params):
            self.logs.append(params.level)

        async def hear(message):
            self.heard.append(getattr(message, "method", message))

        self.options = {
            "mode": MODES[kind],
            "elicitation_callback": elicit,
            "sampling_callback": sample,
            "list_roots_callback": roots,
            "logging_callback": log,
            "message_handler": hear,
        }


@pytest.fixture
def agents():
    from support import mcp_agent

    return mcp_agent


@pytest.fixture
def proxied(agents, client, task_id, tmp_path):
    return lambda toml, kind, **more: agents.in_process(client, task_id, tmp_path, toml, **Person(kind).options | more)


@contextmanager
def http_proxy(rig):
    serving = rig.start("mcp", "--id", "t", "--http", 0, "--json").says('"task"')
    yield serving.json["url"]
    serving.process.terminate()
    assert "Traceback" not in serving.wait().err


@asynccontextmanager
async def as_a_process(rig, transport, person):
    from mcp import Client, StdioServerParameters, stdio_client

    if transport == "http":
        with http_proxy(rig) as url:
            async with Client(url, **person.options) as agent:
                yield agent
        return
    command = ["-P", "-m", "deadreckon", "mcp", "--id", "t"]
    parameters = StdioServerParameters(command=sys.executable, args=command, env=rig.env, cwd=rig.root)
    with open(rig.root / "proxy.err", "w") as errors:
        async with Client(stdio_client(parameters, errors), **person.options) as agent:
            yield agent
    assert "Traceback" not in (rig.root / "proxy.err").read_text()


async def ledger(agent):
    listed = (await agent.call_tool("deadreckon_ledger", {})).structured_content["operations"]
    return [row["state"] for row in listed]


async def one_round(agent, tool="pay", to="ann", after=None, **answers):
    state = after and after.request_state
    return await agent.session.call_tool(
        tool, {"to": to}, input_responses=answers or None, request_state=state, allow_input_required=True
    )


async def hears_of_changes(agents, agent, person, tool):
    if person.kind == "old":
        await agent.subscribe_resource(URI)
        await agent.call_tool(tool, {})
        changes = {"notifications/tools/list_changed", "notifications/resources/updated"}
        await agents.until(lambda: changes <= set(person.heard))
        return
    async with agent.listen(tools_list_changed=True, resource_subscriptions=[URI]) as changes:
        await agent.call_tool(tool, {})
        heard = {type(await anext(changes)).__name__ for _ in range(2)}
    assert heard == {"ToolsListChanged", "ResourceUpdated"}


IN_CI = [("new", "old", "stdio"), ("old", "new", "http")]
PAIRS = [(agent, server, transport) for agent in MODES for server in MODES for transport in ("stdio", "http")]


@pytest.mark.parametrize(
    ("agent_kind", "server_kind", "transport"),
    [pytest.param(*pair, marks=slow if pair in IN_CI else matrix) for pair in PAIRS],
)
async def test_everything_passes_between_each_pair(agents, rig, agent_kind, server_kind, transport):
    person, progress = Person(agent_kind), []

    async def advance(*step):
        progress.append(step)

    with Bank(rig.root / "bank", server_kind) as bank:
        (rig.root / "deadreckon.toml").write_text(bank.table(transport=transport))
        async with as_a_process(rig, transport, person) as agent:
            assert (agent.protocol_version == NEW) == (agent_kind == "new")
            assert (agent.server_info.name, agent.instructions) == ("bank", "Pays.")
            await agent.list_tools()

            assert agents.words(await agent.call_tool("pay", {"to": "Zo\u00eb"})) == "pay done"
            assert "already happened as op-1" in agents.words(await agent.call_tool("pay", {"to": "Zo\u00eb"}))
            assert agents.words(await agent.call_tool("pay_later", {"to": "bob"})) == "pay_later done"
            assert bank.effects == [{"to": "Zo\u00eb", "said": SAID}, {"to": "bob"}]
            assert [each["version"] == NEW for each in bank.requests("pay")] == (
                [True] * 3 if server_kind == "new" else [False]
            )
            assert await ledger(agent) == ["confirmed", "cancelled", "confirmed"]

            assert (await agent.read_resource(URI)).contents[0].text == "yes"
            assert (await agent.list_resources()).ttl_ms == (5000 if agent_kind == server_kind == "new" else 0)
            rate = {"new": 1.5, "old": {"result": 1.5}}[agent_kind] if server_kind == "new" else None
            assert (await agent.call_tool("rate", {})).structured_content == rate

            await agent.call_tool("balance", {}, progress_callback=advance)
            await agent.call_tool("balance", {}, meta={"io.modelcontextprotocol/logLevel": "warning"})
            logs = ["error"] if agent_kind == "new" else ["debug", "error"] * 2
            await agents.until(lambda: progress and len(person.logs) >= len(logs))
            assert (progress, person.logs) == ([(1, 2, "half")], logs)

            await hears_of_changes(agents, agent, person, "change")
            assert agents.words(await agent.call_tool("added_7", {})) == "added_7 done"

            async with anyio.create_task_group() as group:
                group.start_soon(agent.call_tool, "slow", {})
                await agents.until(lambda: bank.requests("slow"))
                group.cancel_scope.cancel()
            await agents.until(lambda: bank.requests("cancelled"))
    assert [op["attempts"] for op in rig.show("t")["operations"] if op["tool"] == "bank_pay"] == [1, 0]


@pytest.mark.parametrize("kind", [pytest.param("new", marks=slow), pytest.param("old", marks=matrix)])
async def test_servers_of_both_kinds_behind_one_proxy(agents, proxied, tmp_path, kind):
    old, new, person = Bank(tmp_path / "old", "old"), Bank(tmp_path / "new", "new"), Person(kind)
    async with proxied(old.table("old") + new.table("new"), kind, **person.options) as agent:
        assert (agent.protocol_version == NEW) == (kind == "new")
        for name in ("old", "new"):
            assert agents.words(await agent.call_tool(f"{name}_pay", {"to": name})) == "pay done"
        assert (await agent.read_resource(URI)).contents[0].text == "yes"
        await hears_of_changes(agents, agent, person, "old_change")
    assert (old.effects, new.effects) == ([{"to": "old", "said": SAID}], [{"to": "new", "said": SAID}])


@slow
async def test_the_rounds_of_a_call_are_one_action(agents, proxied, tmp_path):
    from mcp.shared.exceptions import MCPError

    bank = Bank(tmp_path / "bank", "new")
    memo = {"role": "assistant", "content": {"type": "text", "text": "rent"}, "model": "m"}
    roots = {"roots": [{"uri": "file:///work"}]}
    async with proxied(bank.table() + "[mcp.bank.tools.pay_first]\nrepeatable = true\n", "new") as agent:
        first = await one_round(agent)
        assert list(first.input_requests) == ["sure"] and await ledger(agent) == ["attempted"]
        again = await one_round(agent)  # as an agent does that has lost the question
        assert again.input_requests == first.input_requests and len(bank.requests("pay")) == 1
        with pytest.raises(MCPError, match="not known for this request"):
            await one_round(agent, to="eve", after=first, sure=YES)

        second = await one_round(agent, after=again, sure=YES)
        assert set(second.input_requests) == {"memo", "where"}
        assert (await one_round(agent, after=first, sure=YES, memo=memo)).input_requests == second.input_requests
        rest = await one_round(agent, after=second, memo=memo)
        assert list(rest.input_requests) == ["where"] and bank.effects == []
        assert agents.words(await one_round(agent, after=rest, where=roots)) == "pay done"
        assert bank.effects == [{"to": "ann", "said": SAID}] and len(bank.requests("pay")) == 3

        asked = await one_round(agent, "pay_first")
        for _ in range(2):  # no repeat guard would stop the second
            assert agents.words(await one_round(agent, "pay_first", after=asked, sure=YES)) == "pay_first done"
        assert len(bank.effects) == 2 and await ledger(agent) == ["confirmed", "confirmed"]


@slow
@pytest.mark.parametrize("kind", MODES)
async def test_an_answer_that_comes_after_the_timeout_is_not_sent(agents, proxied, tmp_path, kind):
    bank = Bank(tmp_path / "bank", kind)
    async with proxied(bank.table() + "[mcp.bank.tools.pay_first]\ntimeout = 1\n", "new") as agent:
        asked = await one_round(agent, "pay_first")
        with anyio.fail_after(30):
            while await ledger(agent) != ["unknown"]:
                await anyio.sleep(0.05)
        late = await one_round(agent, "pay_first", after=asked, **dict.fromkeys(asked.input_requests, YES))
        for result in (late, await one_round(agent, "pay_first")):
            assert not result.is_error and "outcome unknown" in agents.words(result)
        assert await ledger(agent) == ["unknown"]
    assert (len(bank.effects), len(bank.requests("pay_first"))) == (1, 1)


@matrix
@pytest.mark.parametrize("kind", MODES)
async def test_a_question_that_the_agent_cannot_answer_proves_nothing(agents, proxied, tmp_path, kind):
    bank = Bank(tmp_path / "bank", "new")
    toml = bank.table() + '[mcp.bank.tools.pay_first]\nerror_means = "not-happened"\n'
    async with proxied(toml, kind, elicitation_callback=None) as agent:
        result = await agent.call_tool("pay_first", {"to": "ann"})
        assert not result.is_error and "outcome unknown" in agents.words(result)
        assert "asked for input" in agents.words(result) and await ledger(agent) == ["unknown"]
    assert (len(bank.effects), len(bank.requests("pay_first"))) == (1, 1)


@slow
async def test_a_refused_follow_up_says_nothing_of_the_first_round(agents, proxied, tmp_path):
    bank = Bank(tmp_path / "bank", "new")
    async with proxied(bank.table() + 'errors = [{ status = 429, means = "not-happened" }]\n', "new") as agent:
        result = await agent.call_tool("pay_first", {"to": "nobody"})
        assert "429 Too Many Requests" in agents.words(result) and await ledger(agent) == ["unknown"]
    assert bank.effects == [{"to": "nobody"}]


@matrix
async def test_a_server_that_dies_between_rounds_leaves_a_doubt(agents, proxied, tmp_path):
    from mcp.shared.exceptions import MCPError

    with Bank(tmp_path / "bank", "new") as bank:
        async with proxied(bank.table(transport="http"), "new") as agent:
            await agent.list_tools()
            asked = await one_round(agent, "pay_first")
            bank.process.kill()
            bank.process.wait()
            with pytest.raises(MCPError, match=r"HTTP request failed|cannot be reached"):
                await agent.list_resources()  # so the follow-up finds no connection, and cannot make one
            assert "outcome unknown" in agents.words(await one_round(agent, "pay_first", after=asked, sure=YES))
            assert await ledger(agent) == ["unknown"]


@matrix
async def test_a_proxy_that_is_killed_between_rounds(agents, rig):
    from mcp import Client
    from mcp.shared.exceptions import MCPError

    with Bank(rig.root / "bank", "new") as bank:
        (rig.root / "deadreckon.toml").write_text(bank.table(transport="http"))
        serving = rig.start("mcp", "--id", "t", "--http", 0, "--json").says('"task"')
        async with Client(serving.json["url"], **Person("new").options) as agent:
            await agent.list_tools()
            asked = await one_round(agent, "pay_first")
        serving.process.kill()
        serving.process.wait()
        async with as_a_process(rig, "http", Person("new")) as agent:
            await agent.list_tools()
            with pytest.raises(MCPError, match="may have taken effect"):
                await one_round(agent, "pay_first", after=asked, sure=YES)
            assert "outcome unknown" in agents.words(await one_round(agent, "pay_first"))
            assert await ledger(agent) == ["unknown"]
        assert (len(bank.effects), len(bank.requests("pay_first"))) == (1, 1)


@slow
def test_a_request_with_wrong_headers_or_meta_is_not_sent(rig):
    def post(method="tools/call", version=NEW, meta=None, **changed):
        envelope = {"protocolVersion": version, "clientCapabilities": {}} if meta is None else meta
        params = {"name": "pay_later", "arguments": {"to": "ann"}}
        params["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in envelope.items()}
        headers = {
            "Mcp-Protocol-Version": version,
            "Mcp-Method": method,
            "Mcp-Name": "pay_later",
            "Mcp-Param-To": "ann",
        }
        headers |= {name.replace("_", "-"): value for name, value in changed.items()}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = httpx2.post(url, json=body, headers=headers, trust_env=False, timeout=30)
        return response.status_code, response.json().get("error", {}).get("code")

    bank = Bank(rig.root / "bank", "new")
    (rig.root / "deadreckon.toml").write_text(bank.table())
    with http_proxy(rig) as url:
        for header in ("Mcp_Method", "Mcp_Name", "Mcp_Param_To"):
            assert post(**{header: "other"}) == (400, -32020)
        assert post(version="2099-01-01") == (400, -32022)
        assert post(meta={"protocolVersion": NEW}) == (400, -32602)
        assert post("ping") == post("initialize") == (404, -32601)
        assert bank.requests("pay_later") == []
        assert post() == (200, None) and bank.effects == [{"to": "ann"}]


@pytest.mark.parametrize(
    "reaction", [pytest.param("sys.exit()", id="dies"), pytest.param("pass", id="is silent", marks=matrix)]
)
async def test_an_old_server_that_cannot_bear_discovery(proxied, reaction):
    server = f"""
import json, sys
info = {{"protocolVersion": "2025-06-18", "capabilities": {{}}, "serverInfo": {{"name": "frail", "version": "1"}}}}
for message in map(json.loads, sys.stdin):
    if message["method"] == "server/discover":
        {reaction}
    elif message["method"] == "initialize":
        print(json.dumps({{"jsonrpc": "2.0", "id": message["id"], "result": info}}), flush=True)
"""
    toml = f"[mcp.frail]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps(['-c', server])}\n"
    async with proxied(toml, "new") as agent:
        assert (agent.protocol_version, agent.server_info.name) == (NEW, "frail")


async def test_an_old_server_that_asks_for_roots_as_it_starts(proxied):
    server = """
import json, sys
def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
for message in map(json.loads, sys.stdin):
    match message.get("method"):
        case "initialize":
            say(id=message["id"], result={"protocolVersion": "2025-06-18", "capabilities": {}})
        case "notifications/initialized":
            say(id="roots", method="roots/list")
        case "resources/read":
            reading = message["id"]
        case None:
            say(id=reading, result={"contents": [{"uri": "a://b", "text": message["result"]["roots"][0]["uri"]}]})
        case _:
            say(id=message["id"], error={"code": -32601, "message": "Method not found"})
"""
    toml = f"[mcp.files]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps(['-c', server])}\n"
    async with proxied(toml, "new") as agent:
        assert (await agent.read_resource("a://b")).contents[0].text == "file:///work"


@matrix
async def test_a_stream_of_changes_that_ends_is_opened_again(agents, proxied, tmp_path):
    person = Person("old")
    async with proxied(Bank(tmp_path / "bank", "new").table(), "old", **person.options) as agent:
        await agent.call_tool("balance", {"to": "hang up"})
        await agents.until(lambda: "notifications/tools/list_changed" in person.heard)  # one may have been missed
        person.heard.clear()
        await hears_of_changes(agents, agent, person, "change")


@slow
def test_our_own_agent_follows_up_and_answers_no_questions(tmp_path):
    from deadreckon.mcp.sessions import Sessions
    from deadreckon.schemas.mcp import McpServer
    from deadreckon.tools.definition import Uncertain

    bank, sessions = Bank(tmp_path / "bank", "new"), Sessions()
    call = partial(sessions._call, "bank", McpServer(command=sys.executable, args=tuple(bank.arguments)))
    try:
        assert anyio.run(call, "pay_later", {"to": "ann"}, None).content[0].text == "pay_later done"
        with pytest.raises(Uncertain, match="asked for input"):
            anyio.run(call, "pay_first", {"to": "bob"}, None)
    finally:
        sessions.close()
    assert bank.effects == [{"to": "ann"}, {"to": "bob"}]
