"""The examples of programs, as real servers and workers that are replaced in the middle."""

import hmac
import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

import deadreckon
from support.docs import ROOT, blocks, python_blocks
from support.ports import free_ports
from support.rig import PATIENCE, eventually
from support.scripts import use

pytestmark = pytest.mark.slow


def uvicorn(rig, example, app):
    (port,) = free_ports(1)
    command = [sys.executable, "-B", "-m", "uvicorn", "--app-dir", ROOT / "examples" / example, "--port", str(port)]
    server = rig.launch([*command, app]).says("Uvicorn running")
    return server, httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)


def result_of(rig, task):
    """A client that only waits."""
    with deadreckon.connect(home=rig.home) as client:
        return client.get(task).result()


def said_in(request):
    items = [item for item in request["input"] if item.get("role") == "user"]
    return [item["content"] if isinstance(item["content"], str) else item["content"][0]["text"] for item in items]


def shop(request):
    if request["input"][-1].get("type") == "function_call_output":
        return {"text": "It is refunded."}
    said = said_in(request)
    return use("refund", order=said[-1][7:]) if said[-1].startswith("refund ") else {"text": f"Heard {', '.join(said)}"}


def say(http, chat, id, text=None):
    with http.stream("POST", f"/chats/{chat}", json={"id": id, "text": text or id}) as response:
        yield from map(json.loads, response.raise_for_status().iter_lines())


def outcome(*message):
    return list(say(*message))[-1]


def replies(http, chat):
    return [each["reply"] for each in http.get(f"/chats/{chat}").json()]


@pytest.fixture
def chat_server(rig, model, service):
    model.play, rig.env["PAYMENTS_URL"] = shop, service.url
    return lambda: uvicorn(rig, "chat", "server:app")


def test_the_chat_answers_each_message_once_and_in_order(rig, model, service, chat_server):
    _, http = chat_server()
    gate, first = model.hold(1), say(http, "a", "one")
    tokens = [next(first)["token"]]  # while the model is still in the middle of its reply
    with ThreadPoolExecutor() as threads:
        second, retried = (threads.submit(outcome, http, "a", text) for text in ("two", "one"))
        eventually(lambda: [event["type"] for event in rig.events("chat-a")].count("message_sent") == 2)
        others = threads.map(lambda n: outcome(http, f"other-{n}", f"m{n}"), range(5))
        assert list(others) == [{"reply": f"Heard m{n}"} for n in range(5)]
        gate.open()
        *more, last = first
        assert "".join(tokens + [line["token"] for line in more]) == last["reply"] == "Heard one"
        assert (retried.result(), second.result()) == (last, {"reply": "Heard one, two"})
    assert list(say(http, "a", "one")) == [last]
    assert replies(http, "a") == ["Heard one", "Heard one, two"] and len(model.requests) == 7

    for n, fault in enumerate([(400, "no"), {"status": 200}]):
        model.faults = [fault]
        assert outcome(http, "other-0", f"bad{n}")["reply"].startswith("Sorry")
    assert outcome(http, "other-0", "good") == {"reply": "Heard m0, bad0, bad1, good"}

    for n in range(22):
        reply = outcome(http, "long", str(n))["reply"]
    assert reply == f"Heard {', '.join(map(str, range(1, 22)))}" and len(replies(http, "long")) == 22

    assert http.get("/chats/nobody").status_code == 404
    assert http.post("/chats/a", content="{").status_code == http.get("/chats/a.b").status_code == 400
    assert not model.rejected


@pytest.mark.parametrize("deploy", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_the_chats_refund_waits_for_approval_across_a_deploy(rig, model, service, chat_server, deploy):
    old, http = chat_server()
    assert outcome(http, "a", "hello") == {"reply": "Heard hello"}
    assert outcome(http, "a", "m2", "refund 12") == outcome(http, "a", "thanks") == {"status": "needs_decision"}
    old.process.send_signal(deploy)
    old.wait(-deploy)
    _, http = chat_server()
    assert service.requests == []

    rig.cli("approve", "chat-a", "op-1")

    eventually(lambda: len(model.answered) == 4, "both answers")
    assert outcome(http, "a", "thanks") == {"reply": "Heard hello, refund 12, thanks"}
    assert replies(http, "a")[:2] == ["Heard hello", "It is refunded."]
    assert (service.texts(), len(service.requests), len(model.requests)) == (["refund 12"], 1, 4)


def test_the_chat_remembers_a_refund_after_which_the_model_failed(rig, model, service, chat_server):
    _, http = chat_server()
    assert outcome(http, "a", "m1", "refund 12") == {"status": "needs_decision"}
    model.faults = [(400, "no")]
    rig.cli("approve", "chat-a", "op-1")
    assert outcome(http, "a", "well") == {"reply": "Heard refund 12, well"}
    assert "refund 12" in model.results()[0] and service.texts() == ["refund 12"]
    assert outcome(http, "a", "so") == {"reply": "Heard refund 12, well, so"} and len(model.results()) == 1


def planner(request):
    if not (asked := said_in(request)[-1]).startswith("Plan"):
        return {"text": asked.upper()}
    read = re.search(r"upgrade \w+", request["input"][-1].get("output", ""))
    return {"text": read[0]} if read else use("read_file", path=asked.rstrip(".").split()[-1])


def test_the_nightly_job_starts_ci_once_and_goes_on_at_its_webhook(rig, model, service):
    model.play, names = planner, ("api", "web", "cli")
    for name in names:
        (rig.workspace / name).write_text(f"upgrade {name}")
    rig.env |= {"CI_URL": service.url, "CI_SECRET": "shared with CI", "PYTHONDONTWRITEBYTECODE": "1"}
    tools = "--tools", ROOT / "examples/nightly/nightly.py"
    plan = "upgrade api\nupgrade web\nupgrade cli"
    gate = service.hold(plan, "after")
    rig.start("up", *tools)
    rig.cli("start", "nightly", "--id", "t", *tools, "--from", rig.workspace, "--pool", "default", "--detach")
    gate.reached()
    rig.kill_everything()
    _, http = uvicorn(rig, "nightly", "webhook:app")

    def deliver(secret, **fields):
        ended = {"delivery": "d1", "task": service.effects[0]["task"], "run": 1, "passed": False, "log": "no disk"}
        body = json.dumps(ended | fields).encode()
        signature = "sha256=" + hmac.new(secret, body, "sha256").hexdigest()
        return http.post("/ci", content=body, headers={"X-Signature": signature}).status_code

    assert deliver(b"another secret", passed=True) == http.post("/ci", json={}).status_code == 401
    assert [deliver(b"shared with CI") for _ in range(2)] == [204, 204]
    rig.start("up", *tools)

    assert result_of(rig, "t") == "CI run 1 failed. WHY DID CI FAIL?\nNO DISK"
    assert deliver(b"shared with CI", delivery="d2") == 204
    assert [event["type"] for event in rig.events()].count("message_sent") == 1
    assert (service.texts(), len(service.requests), len(model.requests)) == ([plan], 2, 7)
    assert {tool["name"] for request in model.requests for tool in request["tools"]} == {"read_file", "read_result"}


def test_the_manual_of_programs(rig, model):
    app, main, triage = python_blocks("programs.md")
    released = {"ci": "green", "billed": 200, "review": "a.py is fine"}
    (rig.root / "app.py").write_text(app)
    path = f"{Path(sys.executable).parent}:{rig.env['PATH']}"
    rig.launch(["sh", "-ec", blocks("docs/guides/programs.md", "sh")[0]], {"PATH": path}).wait()
    assert result_of(rig, "release-7") == released
    rig.kill_everything()

    (rig.root / "main.py").write_text(f"{app}\n{main}\nimport asyncio\nasyncio.run(main())")
    assert rig.launch([sys.executable, "main.py"]).wait().out == f"{released}\n"

    model.script = [{"text": "The disk is full."}]
    # To us the stand-in is a gateway, and not OpenAI itself.
    (rig.root / "app.py").write_text(f"{app}\n{triage}".replace('"openai:', '"openai-responses:'))
    triaged = rig.cli("start", "triage", "--tools", "app.py", "--args", '{"log": "ENOSPC"}', "--json").json
    assert (triaged["result"], said_in(model.requests[0])) == ("The disk is full.", ["Explain ENOSPC"])
