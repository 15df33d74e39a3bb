"""An unfinished task of each framework, and of the MCP proxy. commands.py has those of `wrap`."""

import json

from frozen import proxied
from frozen.scenes.stage import KILLED, PROGRAMS, ROOT, expect, file, op, posted, program, rig
from support.model_server import ModelServer
from support.scripts import DONE, call, use


def frameworks():
    """Each is killed between an outside action and its result."""
    posts = [use("post", text=text) for text in ("first", "cut off", "last")]
    replies = [use("note", text="before"), *posts, use("note", text="after"), DONE]
    (PROGRAMS / "frameworks.json").write_text(json.dumps(replies))
    for task in ("pydantic-ai", "langgraph", "openai-agents"):
        with ModelServer() as model:
            model.script, script = replies, f"on_{task.replace('-', '_')}.py"
            env = {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "test-only", "DIE_AFTER": "cut off"}
            program(script, task, ROOT / task, **env).wait(KILLED)
        operations, snapshots = [op("note"), posted("first"), op("post", "unknown")], [{"files": {"before": file("")}}]
        expect(task, "waiting", operations, snapshots=snapshots, prompt=..., turns=3)


def mcp_proxy():
    """The server drops two calls after it has acted. A lookup finds the first."""
    (ROOT / "mailbox").mkdir()
    proxied.ask(rig, call("post_send", text="drop"), call("bare_send", text="drop"))
    expect("proxy", "needs_decision", [op("post_send"), op("bare_send", "unknown")], prompt=...)


SCENES = frameworks, mcp_proxy
