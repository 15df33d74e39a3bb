"""`${...}` forms and approvals in `[mcp]`, and text that is odd but legal on the wire."""

import json
import re
import subprocess
import sys
from contextlib import closing

import httpx2
import pytest

from deadreckon import Call
from deadreckon.config import settings
from deadreckon.errors import ToolError
from deadreckon.services.executor.mcp_tools import McpTools
from support.mcp_server import McpService

pytestmark = pytest.mark.anyio

LEGAL = "nul \0 line \u2028 end \x85 pair \U0001f600 backslash \\ud83d"


@pytest.fixture
def post(tmp_path):
    with McpService(tmp_path / "post") as service:
        yield service


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "deadreckon.toml").write_text(text)
        return mcp.added_to({}, settings.read_file(tmp_path / "deadreckon.toml")["mcp"])

    with closing(McpTools()) as mcp:
        yield load


async def test_the_forms_of_other_clients_are_filled_in(load, post, monkeypatch):
    monkeypatch.setenv("GIVEN", "a ${B}")
    monkeypatch.setenv("EMPTY", "")
    forms = {
        "${env:GIVEN}": "a ${B}",
        "${GIVEN:-other}": "a ${B}",
        "${EMPTY:-http://localhost:1/a b}": "http://localhost:1/a b",
        "<${NOT_SET_ANYWHERE:-}>": "<>",
        "$${input:x} $${GIVEN} $GIVEN {a}": "${input:x} ${GIVEN} $GIVEN {a}",
    }
    env = ", ".join(f'V{index} = "{form}"' for index, form in enumerate(forms))
    seen = await load(post.table() + f"env = {{ {env} }}")["post_environment"].function(Call("k"), {})
    assert [seen[f"V{index}"] for index in range(len(forms))] == list(forms.values())


@pytest.mark.parametrize(
    ("more", "named"),
    [
        *[
            (f'env = {{ A = "x {form}" }}', form)
            for form in ("${input:x}", "${workspaceFolder}", "${A", "${}", "${A-b}", "${A:?b}", "${config:a.b}")
        ],
        ('env = { A = "${A:-${B}}" }', "${A:-${B}"),
        ('env = { A = "${env:OPENAI_API_KEY:-x}" }', "no server gets deadreckon's credentials"),
        ('env = { "${A}" = "x" }', "${A} is not filled in"),
        ('cwd = "${HOME}/x"', "${HOME}/x is not filled in"),
        ('[mcp.post.tools.send]\nlookup = { tool = "find", arguments = { key = "{key}${env:A}" } }', "${env:A}"),
    ],
)
def test_any_other_form_is_refused_by_name(load, post, more, named):
    with pytest.raises(ToolError, match=re.escape(named)):
        load(post.table() + more)


@pytest.mark.parametrize(
    "more",
    [
        '[mcp.post.tools.send]\nlookup = { tool = "find", arguments = { key = "{key}" } }\n[mcp.post.tools.find]',
        'only = ["send"]\n[mcp.post.tools.send]\nundo = { tool = "retract" }\n[mcp.post.tools.retract]',
    ],
    ids=["lookup", "undo"],
)
def test_an_approval_that_would_be_passed_over_is_refused(load, post, more):
    with pytest.raises(ToolError, match="approval"):
        load(f"{post.table()}{more}\napproval = true")


@pytest.mark.parametrize("transport", ["stdio", "http", "json"])
async def test_a_lone_surrogate_in_a_result_is_spelled_out(client, task_id, tmp_path, post, transport):
    from support import mcp_agent

    text = (LEGAL + " half \ud83d") * 5000  # so that chunks end inside escapes
    post.write("pictures", {"type": "text", "text": text})
    toml = post.table(transport=transport) + "trust = false\n"
    async with mcp_agent.in_process(client, task_id, tmp_path, toml) as agent:
        first, again = [(await agent.call_tool("picture", {})).content for _ in range(2)]
    assert [op.state for op in (await client.get(task_id).show()).operations] == ["confirmed", "cancelled"]
    assert first[1].text == text.replace("\ud83d", "\\ud83d") and again[1:] == first


@pytest.mark.slow
def test_odd_arguments_reach_the_server_exactly_or_not_at_all(rig, post):
    (rig.root / "deadreckon.toml").write_text(post.table())
    command = [sys.executable, "-P", "-m", "deadreckon", "mcp"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=rig.env, cwd=rig.root, **pipes) as proxy:

        def ask(method, **params):
            proxy.stdin.write(json.dumps({"jsonrpc": "2.0", "id": LEGAL, "method": method, "params": params}).encode())
            proxy.stdin.write(b"\n")
            proxy.stdin.flush()
            reply = json.loads(proxy.stdout.readline())
            assert reply["id"] == LEGAL
            return reply["result"]

        ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "a", "version": "1"})
        refused = ask("tools/call", name="send", arguments={"text": "half \ud83d"})
        assert refused["isError"] and "not valid Unicode" in refused["content"][0]["text"]
        exact = {"text": LEGAL, "count": 10**30}
        first, again = (ask("tools/call", name="send", arguments=exact) for _ in range(2))
        assert again["structuredContent"] == first["structuredContent"]
    assert [request["arguments"] for request in post.requests()] == [exact]


@pytest.mark.slow
def test_a_lone_surrogate_in_arguments_over_http(rig, post):
    post.table(transport="http")
    serving = rig.start("mcp", "--url", post.url, "--http", 0, "--json").says('"task"')
    headers = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
    with httpx2.Client(headers=headers, trust_env=False) as http:

        def ask(method, **params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            return http.post(serving.json["url"], content=json.dumps(message))

        who = {"name": "half \ud83d", "version": "1"}
        greeting = ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=who)
        http.headers["mcp-session-id"] = greeting.headers["mcp-session-id"]
        assert "not valid Unicode" in ask("tools/call", name="send", arguments={"text": "half \ud83d"}).text
        assert "m1" in ask("tools/call", name="send", arguments={"text": LEGAL}).text
    assert [effect["text"] for effect in post.effects] == [LEGAL]
