"""Only a whole, accepted reply counts, and the history stays one that the provider takes."""

import io
import json
from typing import Literal

import PIL.Image
import pytest

from deadreckon import tool
from deadreckon.errors import ToolError
from deadreckon.services.agent import providers
from deadreckon.tools.dynamic import DynamicTool
from support.asking import CHAT, MESSAGES, RESPONSES, each_api, extends, in_order
from support.model_server import conversation
from support.scripts import DONE, call, turn, use

NAP = use("sleep", seconds=0)


@pytest.fixture
def deleted():
    return []


@pytest.fixture
def delete_branches(deleted):
    @tool(effect="external")
    def delete_branches(matching: str = "*"):
        deleted.append(matching)

    return delete_branches


def kinds(request):
    return [part["type"] for part in conversation(request)]


@pytest.mark.parametrize(
    ("spec", "url", "api"),
    [
        ("openai:m", None, "responses"),
        ("openai:m", "https://eu.api.openai.com/v1/", "responses"),
        ("openai:m", "https://api.openai.com.example.com/v1", "chat"),
        ("openai:m", "http://127.0.0.1:11434/v1", "chat"),
        ("openai-chat:m", None, "chat"),
        ("openai-responses:m", "http://127.0.0.1:8080/v1", "responses"),
    ],
)
def test_the_name_and_the_address_choose_the_api(monkeypatch, spec, url, api):
    monkeypatch.setenv("OPENAI_BASE_URL", url or "")
    assert providers.endpoint(spec).api == api


@pytest.mark.parametrize(
    ("spec", "ending", "words"),
    [
        (CHAT, {"refusal": "I will not"}, "I will not"),
        (CHAT, {"finish": "content_filter"}, "content_filter"),
        (RESPONSES, {"refusal": "I will not"}, "I will not"),
        (RESPONSES, {"finish": "content_filter"}, "content_filter"),
        (RESPONSES, {"finish": "failed:bio_policy"}, "broke off with"),
        (MESSAGES, {"refusal": "I will not"}, "I will not"),
    ],
)
def test_a_refusal_runs_no_call_and_fails_the_task_until_it_is_reworded(
    agent, model, delete_branches, deleted, spec, ending, words
):
    model.script = [[use("delete_branches") | {"text": "Sure"} | ending, DONE]]

    task = agent.run(spec, delete_branches)

    assert (task.status, task.answer, deleted, len(model.requests)) == ("failed", None, [], 1)
    assert words in task.reason
    assert (agent.run(spec, delete_branches, send="then just say so").answer, model.rejected) == ("done", [])


@pytest.mark.parametrize(
    ("spec", "reply"),
    [
        *((spec, reply) for spec in (CHAT, RESPONSES, MESSAGES) for reply in ({}, {"thinking": "hm", "text": " \n"})),
        *((spec, use("delete_branches") | {"finish": "novel"}) for spec in (CHAT, RESPONSES, MESSAGES)),
        (CHAT, {"text": "half", "finish": "error"}),
        (CHAT, {"text": "half", "finish": "abort"}),
        (CHAT, {"text": "I will call it", "finish": "tool_calls"}),
        (CHAT, turn(*[call("delete_branches")] * 129)),
        (RESPONSES, use("delete_branches") | {"finish": "cancelled"}),
        (RESPONSES, {"text": "I will look first", "phase": "commentary"}),
    ],
)
def test_an_unusable_reply_is_paid_for_and_asked_again(agent, model, delete_branches, deleted, spec, reply):
    model.script = [[reply, DONE]]

    task = agent.run(spec, delete_branches)

    assert (task.answer, task.turns, task.tokens["input"], deleted, model.rejected) == ("done", 1, 200, [], [])
    assert extends(model.requests[1], model.requests[0])


def test_a_model_that_stays_empty_fails_the_task_with_the_reason(agent, model):
    model.script = [{}]

    task = agent.run(MESSAGES)

    assert (task.status, len(model.requests), model.rejected) == ("failed", 3, [])
    assert "the reply was empty" in task.reason
    model.script = [DONE]
    assert agent.run(MESSAGES).answer == "done"


@each_api
@pytest.mark.parametrize("ending", [{"cut": True}, {"usage": {"output": 50}}], ids=["said", "unsaid"])
def test_no_call_of_a_cut_reply_runs(agent, model, delete_branches, deleted, spec, ending):
    calls = turn(call("delete_branches", matching="old"), {"tool": "delete_branches", "args": ""})
    model.play = in_order([calls | {"thinking": "hm"} | ending, {"text": "half"} | ending, DONE])

    task = agent.run(spec, delete_branches, model_options={"max_tokens": 50})

    assert (task.answer, deleted, model.rejected) == ("done", [], [])
    assert "None of its tool calls was run" in json.dumps(model.requests[1])


def piece(name=None, arguments=None, **more):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    return {"tool_calls": [{"index": 0, "function": function, **more}]}


NAME, A, B = "delete_branches", '{"matching": "a"}', '{"matching": "b"}'


@pytest.mark.parametrize(
    "chunks",
    [
        [piece(NAME, A, mark="1"), piece(NAME, B, mark="2")],
        [piece(NAME, "", mark="1"), piece(None, A), piece(NAME, "", mark="2"), piece(None, B[:5]), piece(None, B[5:])],
        [piece(NAME, A[:5], mark="1"), piece(NAME, A[5:]), piece(NAME, B, mark="2"), piece(NAME, "")],
        [piece(NAME, A, mark="1", id="same"), piece(NAME, B, mark="2", id="same")],
        [piece(NAME, json.loads(A), mark="1"), piece(NAME, json.loads(B), mark="2")],
    ],
    ids=["whole", "in pieces", "names repeated", "one id", "objects"],
)
def test_two_calls_at_one_index_are_two_calls(agent, model, delete_branches, deleted, chunks):
    model.script = [{"chunks": chunks, "finish": "tool_calls"}, DONE]

    assert (agent.run(CHAT, delete_branches).answer, deleted, model.rejected) == ("done", ["a", "b"], [])
    assert [each["mark"] for each in model.requests[1]["messages"][2]["tool_calls"]] == ["1", "2"]


@tool(effect="none")
def read(page: int):
    return f"line {page} of the manual, with more words after it\n" * 60


def reading(pages):
    return [use("read", page=page) | {"thinking": f"page {page}"} for page in range(pages)]


def test_thinking_from_before_a_compaction_or_a_change_of_tools_is_left_out(agent, model, delete_branches):
    model.counts, model.play = True, in_order([*reading(8), DONE, NAP | {"thinking": "new"}, DONE])
    assert agent.run(MESSAGES, read, compact_at=4000).answer == "done"
    assert agent.bodies("memory_compacted")
    assert max(kinds(request).count("thinking") for request in model.requests) > 1

    assert agent.run(MESSAGES, read, delete_branches).status == "completed"
    assert (agent.run(MESSAGES, read, delete_branches, send="more").answer, model.rejected) == ("done", [])
    assert [kinds(request).count("thinking") for request in model.requests[-2:]] == [0, 1]


@pytest.mark.parametrize(("spec", "kind"), [(RESPONSES, "reasoning"), (MESSAGES, "thinking")])
def test_reasoning_that_another_account_refuses_is_left_out_from_then_on(agent, model, spec, kind):
    model.script = [NAP | {"thinking": "old"}, DONE, NAP | {"thinking": "new"}, NAP, DONE]
    agent.run(spec)
    model.rotate_keys()

    assert (agent.run(spec, send="more").answer, len(model.rejected)) == ("done", 1)
    assert [kinds(request).count(kind) for request in model.requests] == [0, 1, 1, 0, 1, 1]


def test_a_task_goes_from_each_provider_to_each_other(agent, model):
    order = [CHAT, RESPONSES, MESSAGES, CHAT, MESSAGES, RESPONSES, CHAT]
    odd = {"thinking": "hm", "text": "first", "calls": [call("sleep", seconds=0), {"tool": "no such", "args": "{"}]}
    model.script = [odd, DONE] * len(order)
    for number, spec in enumerate(order):
        assert agent.run(spec, send="again" if number else None).answer == "done"

    assert (model.rejected, len(model.results())) == ([], 2 * len(order))
    assert len(set(model.paths)) == 3


@each_api
@pytest.mark.parametrize(
    "words",
    [
        None,
        "Input is too long for requested model.",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        "Zu viel Text.",
    ],
)
def test_too_long_a_request_is_compacted_however_the_server_says_so(agent, model, spec, words):
    model.play = in_order([*reading(6), DONE])
    model.window, model.faults = (None, [None] * 5 + [(400, words)]) if words else (4000, [])

    assert (agent.run(spec, read).answer, model.rejected) == ("done", [])
    assert {body["cause"] for body in agent.bodies("memory_compacted")} == {"overflow"}


@pytest.mark.parametrize("spec", [CHAT, "openai:gpt-4.1"], ids=["own name", "alias"])
def test_no_reply_to_input_that_the_server_cut_is_used(agent, model, spec):
    model.counts, model.window, model.truncates = True, 4096, True
    model.play = lambda body: (
        {"text": "a summary"}
        if "tools" not in body
        else (use("read", page=len(model.requests)) if len(model.requests) < 20 else DONE)
    )

    task = agent.run(spec, read)

    assert (task.answer, len(agent.bodies("reply_discarded"))) == ("done", len(model.truncated))
    assert len(model.truncated) > 1
    assert not {op.args["page"] - 1 for op in task.operations} & set(model.truncated)


@pytest.mark.parametrize("counts", [[2048, 2900, 3800], [1500, 60, 60], [5000] * 3], ids=["round", "uncached", "fixed"])
def test_odd_counts_are_not_taken_for_a_cut(agent, model, counts):
    replies = [*reading(2), DONE]
    model.script = [reply | {"usage": {"input": count}} for reply, count in zip(replies, counts, strict=True)]

    assert (agent.run(CHAT, read).answer, len(model.requests)) == ("done", 3)


def test_reasoning_beyond_the_output_limit_is_no_cut(agent, model):
    model.script = [DONE | {"usage": {"output": 1505, "reasoning": 1500}}]

    assert agent.run(CHAT, model_options={"max_tokens": 1000}).answer == "done"


def test_the_threshold_follows_the_window(agent, model):
    """Counted as 150,000 tokens, which is past a small window and far within a large one."""
    model.play = lambda body: (NAP if len(model.requests) % 5 else DONE) | {"usage": {"input": 150_000}}
    agent.run(MESSAGES)
    assert not agent.bodies("memory_compacted")

    agent.run("anthropic:claude-haiku-4-5", send="more")
    assert agent.bodies("memory_compacted")[0]["form"]["window"] == 200_000


@each_api
def test_a_summary_that_was_refused_is_not_used(agent, model, spec):
    replies = in_order([*reading(4), DONE])
    model.play = lambda body: replies(body) if "tools" in body else {"text": "No way", "refusal": "No way"}

    assert agent.run(spec, read, compact_at=800).answer == "done"
    assert "No way" not in json.dumps(model.requests)
    assert "line 0 of the manual" in agent.bodies("memory_compacted")[0]["summary"]["value"]


@each_api
def test_awkward_schemas_and_many_tools_are_made_to_fit(agent, model, spec):
    @tool(effect="none")
    def bare(things: list, pair: tuple[int, str] = (0, ""), nested: dict[str, list] | Literal[0] = 0):
        return things

    branches = [{"properties": {"id": {"type": "integer"}}, "required": ["id"]}, {"$ref": "#/$defs/named"}]
    named = {"properties": {"names": {"type": ["array", "null"]}}, "required": ["names"]}
    schema = {"anyOf": branches, "$defs": {"named": named}}
    either = DynamicTool("either", lambda _, given: given, parameters=schema, effect="none")
    many = [DynamicTool(f"t{n}", lambda _, given, n=n: [n, given], effect="none") for n in range(200)]
    last = call("deadreckon_other_tool", name="t199", arguments={"a": 1}) if spec == CHAT else call("t199", a=1)
    model.script = [turn(call("bare", things=[1]), call("either", id=7), last), DONE]

    assert (agent.run(spec, bare, either, *many).answer, model.rejected) == ("done", [])
    assert model.results() == ["[1]", '{"id":7}', '[199,{"a":1}]']
    (offered,) = [each for each in model.requests[0]["tools"] if each.get("function", each)["name"] == "either"]
    fitted = offered.get("input_schema") or offered.get("function", offered)["parameters"]
    assert fitted["properties"].keys() == {"id", "names"}
    assert all(f't{n}\\"' in text or f't{n}"' in text for text in [json.dumps(model.requests[0])] for n in range(200))


def test_a_tool_that_cannot_be_made_to_fit_is_refused_by_name(agent, model):
    odd = DynamicTool("search", lambda *_: None, parameters={"properties": {"$filter": {}}}, effect="none")

    with pytest.raises(ToolError, match=r"search has an argument named '\$filter'"):
        agent.run(MESSAGES, odd)
    assert model.requests == []


@each_api
@pytest.mark.parametrize("takes_images", [True, False])
def test_an_image_reaches_a_model_that_takes_them(agent, model, rig, spec, takes_images):
    PIL.Image.new("RGB", (80, 60), "red").save(rig.workspace / "shot.png")
    model.takes_images = takes_images
    model.script = [turn(call("read_file", path="shot.png"), call("sleep", seconds=0)), NAP, DONE]

    assert agent.run(spec, workspace=rig.workspace).answer == "done"

    seen = [PIL.Image.open(io.BytesIO(data)).getpixel((0, 0)) for _, data in model.images()]
    assert (seen, len(model.rejected)) == (([(255, 0, 0)], 0) if takes_images else ([], 1))
    assert ("80x60" in model.results()[0], "not shown" in model.results()[0]) == (True, not takes_images)
    assert extends(model.requests[-1], model.requests[-2])


@pytest.mark.slow
def test_a_fork_takes_another_provider_and_keeps_its_images_and_a_rewind_keeps_the_history_valid(rig, model):
    PIL.Image.new("RGB", (80, 60), "red").save(rig.workspace / "shot.png")
    model.script = [use("read_file", path="shot.png") | {"thinking": "a"}, NAP | {"thinking": "b"}, DONE]
    rig.cli(*rig.task(MESSAGES, tools=None))
    looked = next(event["n"] for event in rig.events() if event["type"] == "operation_confirmed")
    rig.cli("rewind", "t", "--to", looked, "--resume")
    (image,) = model.images()

    rig.cli("fork", "t", "--at", looked, "--id", "f", "--model", RESPONSES)
    rig.cli("erase", "t")

    assert rig.cli("resume", "f").out == "done\n"
    assert (model.paths[-1], model.images(), model.rejected) == ("/v1/responses", [image], [])
    assert "is not a model" in rig.cli("fork", "f", "--id", "g", "--model", "gpt", status=2).err
