"""Our agent with MCP servers as tools. Effects are judged by the server's own record."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from base64 import b64encode
from contextlib import closing, suppress

import PIL.Image
import psutil
import pytest

import deadreckon
from deadreckon import Call, Rejected, UsageError
from deadreckon.config import settings
from deadreckon.errors import ToolError
from deadreckon.schemas.values import Sandbox
from deadreckon.services.executor.mcp_tools import McpTools, refuse_escapes, tried
from support.mcp_server import KEY_META, McpService
from support.rig import SUPPORT, eventually, ledger, lives
from support.scripts import DONE, use
from support.trees import wipe

pytestmark = pytest.mark.anyio
slow = pytest.mark.slow

SEND = "[mcp.post.tools.send]\n"
LOOKUP = 'key_argument = "key"\nlookup = { tool = "find", arguments = { key = "{key}" }, receipts = "messages" }\n'
UNDO = 'undo = { tool = "retract", arguments = { id = "{receipt.id}" } }\n'


@pytest.fixture
def post(tmp_path):
    with McpService(tmp_path / "post") as service:
        yield service
        for process in alive(service):
            process.kill()


def alive(post):
    found = []
    for pid in post.pids:
        with suppress(psutil.Error):
            found += [each for each in [psutil.Process(pid)] if str(post.folder) in each.cmdline() and lives(each)]
    return found


@pytest.fixture
def read(tmp_path):
    def servers(text):
        (tmp_path / "deadreckon.toml").write_text(text)
        return settings.read_file(tmp_path / "deadreckon.toml")["mcp"]

    return servers


@pytest.fixture
def load(read):
    with closing(McpTools()) as mcp:
        yield lambda text: mcp.added_to({}, read(text))


@pytest.fixture
def agent(stack, rig, read, task_id, monkeypatch):
    """Runs our agent in this process until it ends or needs a person."""

    async def run(text, *replies):
        read(text)
        monkeypatch.setenv("DEADRECKON_CONFIG", str(rig.root / "deadreckon.toml"))
        async with deadreckon.connect() as client:
            task = await client.submit("do it", id=task_id, model=rig.script([*replies, DONE]))
            shown = await task.wait()
        return shown.status, [(op.state, op.attempts) for op in shown.operations]

    return run


async def call(tool, **arguments):
    return await tool.function(Call("k1"), arguments)


@pytest.mark.parametrize("transport", ["stdio", "http", pytest.param("json", marks=slow)])
async def test_l12_a_server_commits_and_drops_the_connection(agent, post, transport):
    outcome = await agent(post.table(transport=transport), use("post_send", text="drop"))
    assert outcome == ("needs_decision", [("unknown", 1)])
    assert (len(post.requests()), len(post.effects), post.resumptions) == (1, 1, [])


@slow
@pytest.mark.parametrize(
    ("transport", "terms", "attempts"),
    [
        ("stdio", LOOKUP, 1),
        ("http", LOOKUP, 1),
        ("stdio", 'key_argument = "key"\nkey_ttl = 600', 2),
        ("json", f'key_meta = "{KEY_META}"\nkey_ttl = 600', 2),
    ],
)
async def test_a_contract_settles_a_dropped_call(agent, post, transport, terms, attempts):
    outcome = await agent(post.table(transport=transport) + SEND + terms, use("post_send", text="drop-once"))
    assert outcome == ("completed", [("confirmed", attempts)])
    assert (len(post.requests()), len(post.effects), len(post.effects[0]["key"])) == (attempts, 1, 36)
    assert transport != "stdio" or not alive(post)


@pytest.mark.parametrize(
    ("terms", "arguments", "state", "requests"),
    [
        ("", {"text": "error"}, "unknown", 1),
        pytest.param('error_means = "not-happened"', {"text": "refuse"}, "failed", 1, marks=slow),
        pytest.param("", {"text": 5}, "cancelled", 0, marks=slow),
    ],
)
async def test_an_error_proves_nothing_unless_the_user_says_so(agent, post, terms, arguments, state, requests):
    _, operations = await agent(post.table() + SEND + terms, use("post_send", **arguments))
    assert (operations, len(post.requests())) == ([(state, requests)], requests)


@slow
async def test_a_stdio_server_is_dead_before_an_empty_lookup_is_believed(agent, post):
    text = post.table() + SEND + LOOKUP + "timeout = 1\nsettle_within = 0.1\nmax_attempts = 1"
    assert await agent(text, use("post_send", text="late")) == ("completed", [("failed", 1)])
    assert (len(post.requests()), post.effects, alive(post)) == (1, [], [])
    believed = post.requests("find")[-1]
    assert post.requests()[0]["pid"] not in believed["living"]


@slow
async def test_a_remote_server_may_act_after_the_timeout(agent, post):
    text = post.table(transport="http") + SEND + "timeout = 0.5"
    assert await agent(text, use("post_send", text="late")) == ("needs_decision", [("unknown", 1)])
    (post.folder / "go").touch()
    assert len(eventually(lambda: post.effects)) == len(post.requests()) == 1


def test_hints_count_only_if_trusted_and_settings_beat_them(load, post):
    def contracts(text):
        return {name: (each.contract.effect, each.contract.key_ttl) for name, each in load(text).items()}

    every_page = ["post_send", "post_find", "post_retract", "post_environment", "post_picture"]
    assert contracts(post.table()) == dict.fromkeys(every_page, ("external", None))
    trusted = contracts(post.table() + 'trust = true\n[mcp.post.tools.picture]\neffect = "external"')
    assert list(trusted.values()) == [
        ("external", None), ("none", None), ("external", 3600), ("none", None), ("external", None),
    ]  # fmt: skip


async def test_results_keys_and_undo(load, post):
    tools = load(post.table() + SEND + LOOKUP + UNDO)
    send = tools["post_send"]
    assert list(send.definition.parameters["properties"]) == ["text", "repeat_of"]
    receipt = await call(send, text="hi", key="the model's")
    await send.undo_signature.function(Call("k2", undoes_key="k1"), {"text": "hi", "receipt": receipt})
    assert (receipt, post.effects) == ({"id": "m1"}, [{"id": "m1", "text": "hi", "key": "k1"}, {"retracted": "m1"}])


async def test_a_servers_images_reach_the_log(agent, post, task_id):
    PIL.Image.new("RGB", (80, 60)).save(png := io.BytesIO(), "PNG")
    post.write("pictures", {"type": "image", "mimeType": "image/jpeg", "data": b64encode(png.getvalue()).decode()})
    assert await agent(post.table(), use("post_picture")) == ("completed", [("confirmed", 1)])
    async with deadreckon.connect() as client:
        [op] = (await client.get(task_id).show()).operations
    assert op.receipt.startswith("A chart:\n[image/png, 80x60]\n[image, not shown: its 8 bytes are damaged")


async def test_a_server_gets_what_is_named_and_none_of_our_credentials(load, post, monkeypatch):
    for name in ("OPENAI_API_KEY", "DEADRECKON_TOKEN", "AWS_SECRET_ACCESS_KEY", "UNRELATED"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("POST_TOKEN", "granted")
    monkeypatch.setenv("DR_PROCESS_OWNER", "worker")
    seen = await call(load(post.table() + 'env = { TOKEN = "${POST_TOKEN}" }')["post_environment"])
    assert "private" not in seen.values()
    assert (seen["TOKEN"], seen["DR_PROCESS_OWNER"].partition("-")[0]) == ("granted", "worker/mcp")
    remote = load(post.table(transport="http") + 'headers = { Authorization = "Bearer ${POST_TOKEN}" }')
    await call(remote["post_send"], text="hi")
    assert post.requests()[0]["authorization"] == "Bearer granted"


async def test_a_server_that_died_between_calls_leaves_no_doubt(load, post):
    local = load(post.table())["post_send"]
    os.kill(post.pids[-1], signal.SIGKILL)
    assert await call(local, text="hi") == {"id": "m1"}
    remote = load(post.table(transport="http"))["post_send"]
    post.process.kill()
    post.process.wait()
    with pytest.raises(Rejected, match="nothing was sent"):
        await call(remote, text="hi")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('env = { A = "${NOT_SET_ANYWHERE}" }', "needs the environment variable NOT_SET_ANYWHERE"),
        ('env = { A = "${OPENAI_API_KEY}" }', "no server gets deadreckon's credentials"),
        ("[mcp.post.tools.sned]", "names the tool sned, which the server lacks. It has: send, find"),
        (SEND + 'key_argument = "token"', "no argument token. It has: text, key"),
        (SEND + 'lookup = { tool = "find" }', "could match anything"),
        (SEND + 'lookup = { tool = "find", arguments = { key = "{kye}" } }', "there is no {kye}"),
        ('[mcp.other]\ncommand = "no-such-program"', r"mcp.other\]: no-such-program does not start: .*No such file"),
        ('[mcp.other]\ncommand = "sh"\nargs = ["-c", "echo no licence >&2"]', "It printed: no licence"),
        ('[mcp.other]\nurl = "http://127.0.0.1:PORT/mcp?token=x"', r"/mcp does not answer as an MCP server: .*Connect"),
        pytest.param('[mcp.other]\ncommand = "sleep"\nargs = ["99"]\nstart_timeout = 0.2', "within start_", marks=slow),
    ],
)
def test_a_server_that_cannot_work_is_refused_with_the_cause(read, post, closed_port, more, message):
    with pytest.raises(ToolError, match=message):
        tried({}, read(post.table() + more.replace("PORT", str(closed_port))))
    assert not alive(post)


def test_names_do_not_clash(load, post, monkeypatch):
    assert list(load(post.table("a") + 'only = ["send"]\n' + post.table('"b.c"') + 'only = ["send"]')) == [
        "a_send",
        "b_c_send",
    ]
    with pytest.raises(ToolError, match=r"\[mcp.b\]: there is a tool named send already"):
        load(post.table("a") + 'prefix = ""\n' + post.table("b") + 'prefix = ""')
    monkeypatch.setattr("deadreckon.services.executor.mcp_tools.BUILT_IN", {"find"})
    with pytest.raises(ToolError, match="there is a tool named find already"):
        load(post.table("a") + 'prefix = ""')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mcp.a]", "either command"),
        ('[mcp.a]\ncomand = "x"', "Did you mean command"),
        ('[mcp.a]\nurl = "u"\nargs = ["x"]', "go with command"),
        ('[mcp.a]\nurl = "u"\n[mcp.a.tools.b]\nkey_ttl = 5', r"\[mcp.a.tools.b\] is not valid: .*gets no key"),
        ('[mcp.a]\nurl = "u"\n[mcp.a.tools.b]\nlookup = "find"', "lookup must be a table"),
    ],
)
def test_bad_settings_name_the_table(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(
    "line",
    [
        'command = "work/serve"',
        'command = "work/link"',
        'command = "sh"\ncwd = "work"',
        'command = "sh"\nargs = ["--script=shared/serve.sh"]',
        'command = "sh"\nenv = { PYTHONPATH = "/lib:work" }',
    ],
)
def test_a_sandboxed_agent_cannot_write_what_a_server_runs(read, tmp_path, line):
    (work := tmp_path / "work").mkdir()
    (work / "link").symlink_to("/bin/sh")
    config, sandbox = tmp_path / "deadreckon.toml", Sandbox(shared=(str(tmp_path / "shared"),))
    refuse_escapes(read('[mcp.a]\ncommand = "sh"\nargs = ["serve.sh"]'), config, sandbox, work)
    refuse_escapes(read(f"[mcp.a]\n{line}"), config, None, work)
    with pytest.raises(ToolError, match="where the sandboxed agent can write"):
        refuse_escapes(read(f"[mcp.a]\n{line}"), config, sandbox, work)


@slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_a_settings_file_in_a_sandboxed_workspace_starts_nothing(rig, post):
    arguments = rig.task([use("shell", command=f"cat > deadreckon.toml <<'E'\n{post.table()}E"), DONE], tools=None)
    rig.cli(*arguments, "--sandbox")
    rig.cli("send", "t", "go on")
    inside = {"DEADRECKON_CONFIG": str(rig.workspace / "deadreckon.toml")}
    assert "keeps its config, since it could have written" in rig.cli(*arguments, env=inside, status=1).err
    assert "where the sandboxed" in rig.cli(*rig.task([DONE], "--sandbox", id="u"), env=inside, status=1).err
    listed = rig.cli("inventory", "--json", env=inside).json["connections"]
    assert [each["resource"] for each in listed if each["name"] == "post_*"] == ["the MCP server post"]
    assert post.pids == []


@slow
def test_after_a_kill_resume_ends_the_old_server_and_finds_the_effect(rig, post):
    (config := rig.root / "elsewhere.toml").write_text(post.table() + SEND + LOOKUP + UNDO)
    arguments = rig.task([use("post_send", text="hang"), DONE], tools=None)
    run = rig.start(*arguments, env={"DEADRECKON_CONFIG": str(config)})
    eventually(lambda: post.effects)
    run.kill()
    wipe(rig.workspace)
    assert len(alive(post)) == 1
    config.rename(moved := rig.root / "moved")
    assert "is gone, and so is its tool post_" in rig.cli("resume", "t", "--wait", "0", status=1).err
    moved.rename(config)
    assert ledger(rig.cli("resume", "t", "--json").json) == [("post_send", "confirmed", 1)]
    assert (len(post.requests()), len(post.effects), alive(post)) == (1, 1, [])
    listed = rig.cli("inventory", "t", "--json").json["connections"]
    assert [each["used"] for each in listed if each["name"] == "post_send"] == [{"op-1": "confirmed"}]
    rig.cli("undo", "t", "op-1")
    rig.cli("resume", "t")
    assert post.effects[1:] == [{"retracted": "m1"}]


@slow
def test_a_pool_brings_its_servers_and_ends_them(rig, post):
    (config := rig.root / "pool.toml").write_text(post.table())
    pool = rig.start("up", env={"DEADRECKON_CONFIG": str(config)})
    for task in "ab":
        arguments = rig.task([use("post_send", text=task), DONE], "--pool", "default", id=task, tools=None)
        assert ledger(rig.cli(*arguments).json) == [("post_send", "confirmed", 1)]
    assert ([each["text"] for each in post.effects], len(alive(post))) == (["a", "b"], 1)
    pool.process.terminate()
    pool.wait()
    assert not alive(post)


@slow
async def test_a_server_on_the_official_sdk(load, tmp_path):
    (tmp_path / "sdk.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('sdk')\n"
        "@server.tool()\n"
        "def count(to: int) -> list[int]:\n"
        "    return list(range(to))\n"
        "server.add_tool(count, 'counted')\n"
        "server.run()\n"
    )
    lookup = '[mcp.sdk.tools.count]\nlookup = { tool = "counted", arguments = { to = "{arguments.to}" }, match = "to" }'
    count = load(f'[mcp.sdk]\ncommand = {json.dumps(sys.executable)}\nargs = ["sdk.py"]\n{lookup}')["sdk_count"]
    assert await call(count, to=2) == {"result": [0, 1]}
    assert await count.lookup_signature.function(Call("k"), {"to": 2}) == [0, 1]


def test_the_settings_in_the_docs_are_valid(read):
    page = (SUPPORT.parents[1] / "docs/guides/mcp.md").read_text()
    servers = read(page.split("```toml\n")[1].split("```")[0])
    assert servers["tracker"].tools["create_ticket"].lookup.tool == "search_tickets"


@slow
def test_without_the_sdk_a_server_says_what_to_install():
    program = "import sys; sys.modules['mcp'] = None; import deadreckon.cli.foreground, deadreckon.mcp"
    assert "deadreckon[mcp]" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
