"""The model stand-in: the makers' own SDKs read what it sends, and it refuses what they refuse."""

import base64
import http.client
import io
import json
from functools import cache

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent, message_create_params
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from PIL import Image
from pydantic import TypeAdapter

from support.model_server import ModelServer, chat, conversation, messages, responses
from support.scripts import DONE, call, use

CHAT, RESPONSES, MESSAGES = APIS = ("chat/completions", "responses", "messages")
OPENAI = (CHAT, RESPONSES)
every_api = pytest.mark.parametrize("api", APIS)
OBJECT = {"type": "object", "properties": {"a": {"type": "string"}}}
USAGE = {"input": 100, "output": 20, "cached": 60, "cache_write": 30, "reasoning": 5}
FULL = {"thinking": "hmm", "text": "hello", "calls": [call("f", a="1"), call("f", a="2")], "usage": USAGE}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def server():
    with ModelServer() as made:
        made.script = [FULL, DONE, DONE]
        yield made


def send(server, api, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
    try:
        connection.request("POST", f"/v1/{api}", json.dumps(body))
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.headers
    finally:
        connection.close()


def post(server, api, body):
    status, text, _ = send(server, api, body)
    assert status == 200, text
    return json.loads(text)


def refusal(server, api, body, status=400):
    got, text, _ = send(server, api, body)
    assert got == status, text
    error = (
        ErrorResponse.model_validate_json(text).error if api == MESSAGES else ErrorObject(**json.loads(text)["error"])
    )
    return error.message


def events(server, api, body):
    lines = send(server, api, body | {"stream": True})[1].splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def tool(api, schema=OBJECT, name="f"):
    return {
        CHAT: {"type": "function", "function": {"name": name, "parameters": schema}},
        RESPONSES: {"type": "function", "name": name, "parameters": schema, "strict": False},
        MESSAGES: {"name": name, "input_schema": schema},
    }[api]


def user(content="hi"):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def request(api, *history, **fields):
    listed = list(history) or [user()]
    own = {CHAT: {}, RESPONSES: {"store": False}, MESSAGES: {"max_tokens": 99}}[api]
    return {"model": "m", "tools": [tool(api)], "input" if api == RESPONSES else "messages": listed, **own, **fields}


def called(api, *ids):
    if api == RESPONSES:
        return [{"type": "function_call", "call_id": each, "name": "f", "arguments": "{}"} for each in ids]
    if api == MESSAGES:
        return [assistant([{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in ids])]
    calls = [{"id": each, "type": "function", "function": {"name": "f", "arguments": "{}"}} for each in ids]
    return [assistant(None) | {"tool_calls": calls}]


def results(api, *ids, content="ok"):
    if api == RESPONSES:
        return [{"type": "function_call_output", "call_id": each, "output": content} for each in ids]
    if api == MESSAGES:
        return [user([{"type": "tool_result", "tool_use_id": each, "content": content} for each in ids])]
    return [{"role": "tool", "tool_call_id": each, "content": content} for each in ids]


def exchange(api, *ids, content="ok"):
    return [user(), *called(api, *ids), *results(api, *ids, content=content)]


def text(api, words):
    return {"type": "input_text" if api == RESPONSES else "text", "text": words}


def png(width=1):
    Image.new("L", (width, 1)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def image(api, data=None, media_type="image/png"):
    encoded = data if isinstance(data, str) else base64.b64encode(data or png()).decode()
    url = f"data:{media_type};base64,{encoded}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": encoded}},
    }[api]


def tokens(api, answer):
    """All input tokens, and those from the cache."""
    usage = answer["usage"]
    if api == MESSAGES:
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached + usage["cache_creation_input_tokens"], cached
    name = "prompt_tokens" if api == CHAT else "input_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)


@cache
def sdk_types(api):
    whole, event = {
        CHAT: (ChatCompletion, ChatCompletionChunk),
        RESPONSES: (Response, ResponseStreamEvent),
        MESSAGES: (Message, RawMessageStreamEvent),
    }[api]
    return TypeAdapter(whole), TypeAdapter(event)


def test_the_parameters_are_those_of_the_sdks():
    assert set(completion_create_params.CompletionCreateParamsStreaming.__annotations__) == chat.PARAMETERS
    assert set(response_create_params.ResponseCreateParamsStreaming.__annotations__) == responses.PARAMETERS
    assert set(message_create_params.MessageCreateParamsStreaming.__annotations__) == messages.PARAMETERS


@every_api
def test_every_event_and_whole_reply_is_of_the_sdks_type(server, api):
    replies = [FULL, {}, {"refusal": "no"}, FULL | {"cut": True}, {"text": "a", "phase": "commentary"}]
    if api == RESPONSES:
        replies += [{"finish": finish} for finish in ("content_filter", "failed:server_error", "cancelled")]
    whole, event = sdk_types(api)
    options = {"stream_options": {"include_usage": True}} if api == CHAT else {}
    for reply in replies:
        server.script = [reply]
        whole.validate_python(post(server, api, request(api)), strict=True)
        streamed = [each for each in events(server, api, request(api, **options)) if each.get("type") != "ping"]
        assert len([event.validate_python(each, strict=True) for each in streamed]) >= 3


def test_the_sdk_reads_a_chat_stream(server):
    body = request(CHAT, tools=[tool(CHAT)], stream_options={"include_usage": True})
    body["tools"][0]["function"] |= {"strict": True, "parameters": OBJECT | {"required": ["a"]}}
    body["tools"][0]["function"]["parameters"]["additionalProperties"] = False
    with openai_client(server) as client, client.chat.completions.stream(**body) as stream:
        final = stream.get_final_completion()

    message, usage = final.choices[0].message, final.usage
    assert (message.content, message.reasoning_content, final.choices[0].finish_reason) == (
        "hello",
        "hmm",
        "tool_calls",
    )
    calls = [(each.id, each.function.parsed_arguments) for each in message.tool_calls]
    assert calls == [("call_1_0", {"a": "1"}), ("call_1_1", {"a": "2"})]
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens) == (100, 60, 20)
    assert not any("usage" in each for each in events(server, CHAT, request(CHAT))), "only for those who ask"


def test_the_sdk_reads_a_responses_stream_and_only_finished_reasoning_goes_back(server):
    with openai_client(server) as client, client.responses.stream(**request(RESPONSES)) as stream:
        seen, final = list(stream), stream.get_final_response()

    assert (final.output_text, final.output[0].summary[0].text, final.usage.input_tokens) == ("hello", "hmm", 100)
    assert [(each.call_id, each.arguments) for each in final.output[2:]] == [
        ("call_1_0", '{"a": "1"}'),
        ("call_1_1", '{"a": "2"}'),
    ]
    added, done = ([e.item.to_dict() for e in seen if e.type == f"response.output_item.{k}"] for k in ("added", "done"))
    rest = [*done[1:], *results(RESPONSES, "call_1_0", "call_1_1")]
    post(server, RESPONSES, request(RESPONSES, user(), done[0], *rest))
    assert "could not be verified" in refusal(server, RESPONSES, request(RESPONSES, user(), added[0], *rest))
    assert (server.answered, server.paths) == ([1, 2], ["/v1/responses"] * 3)


def test_the_sdk_reads_a_messages_stream_and_its_blocks_go_back(server):
    with anthropic_client(server) as client, client.messages.stream(**request(MESSAGES)) as stream:
        final = stream.get_final_message()

    thinking, said, *calls = final.content
    assert (thinking.thinking, said.text, final.stop_reason) == ("hmm", "hello", "tool_use")
    assert [(each.id, each.input) for each in calls] == [("toolu_1_0", {"a": "1"}), ("toolu_1_1", {"a": "2"})]
    assert (final.usage.input_tokens, final.usage.cache_read_input_tokens, final.usage.output_tokens) == (10, 60, 20)
    reply = assistant([block.to_dict() for block in final.content])
    post(server, MESSAGES, request(MESSAGES, user(), reply, *results(MESSAGES, "toolu_1_0", "toolu_1_1")))
    assert server.answered == [1, 2]


@pytest.mark.parametrize(
    ("api", "reply", "expected"),
    [
        (CHAT, {"cut": True}, '"finish_reason": "length"'),
        (CHAT, {"finish": "novel"}, '"finish_reason": "novel"'),
        (CHAT, {"refusal": "no"}, '"refusal": "o"'),
        (CHAT, {"chunks": [{"tool_calls": [{"index": 7}]}]}, '"delta": {"tool_calls": [{"index": 7}]}'),
        (RESPONSES, {"cut": True}, '"incomplete_details": {"reason": "max_output_tokens"}'),
        (RESPONSES, {"finish": "failed:server_error"}, "event: response.failed"),
        (RESPONSES, {"finish": "cancelled"}, '"status": "cancelled"'),
        (RESPONSES, {"refusal": "no"}, '{"type": "refusal", "refusal": "no"}'),
        (RESPONSES, {"text": "a", "phase": "commentary"}, '"phase": "commentary"'),
        (MESSAGES, {"cut": True}, '"stop_reason": "max_tokens"'),
        (MESSAGES, {"finish": "pause_turn"}, '"stop_reason": "pause_turn"'),
        (MESSAGES, {"refusal": "no"}, '"stop_reason": "refusal"'),
    ],
)
def test_each_ending_has_its_apis_form(server, api, reply, expected):
    server.script = [reply]
    assert expected in send(server, api, request(api, stream=True))[1]


def broken_requests():
    """Each has the words of the rule that it breaks."""
    for api in APIS:
        unanswered = {CHAT: "must be followed", RESPONSES: "No tool output", MESSAGES: "without `tool_result`"}[api]
        unasked = {CHAT: "must be a response", RESPONSES: "No tool call", MESSAGES: "unexpected `tool_use_id`"}[api]
        yield api, "novel", request(api, novel=1)
        yield api, unanswered, request(api, user(), *called(api, "a"), user())
        yield api, unanswered, request(api, user(), *called(api, "a", "b"), *results(api, "a"))
        yield api, unanswered, request(api, user(), *called(api, "a", "b"), *results(api, "b", "a"))
        yield api, unanswered, request(api, user(), *called(api, "a"), user(), *results(api, "a"))
        yield api, unasked, request(api, user(), *results(api, "a"))
        yield api, "unique", request(api, *exchange(api, "a", "a"))
        yield api, "content" if api != RESPONSES else "empty", request(api, user(), assistant(""), user())
        yield api, "non-empty", request(api, user([text(api, "")]))
        yield api, "non-empty", request(api, *exchange(api, "a", content=[text(api, "")]))
        yield api, "tool name", request(api, tools=[tool(api, name="a.b")])
        yield api, "unique", request(api, tools=[tool(api), tool(api)])
        yield api, "top level", request(api, tools=[tool(api, OBJECT | {"anyOf": [OBJECT]})])
        yield api, "'object'", request(api, tools=[tool(api, {"type": "string"})])
        yield api, "base64", request(api, user([image(api, "not base64!")]))
        yield api, "base64", request(api, user([image(api, b"not an image")]))
        yield api, "does not match", request(api, user([image(api, media_type="image/jpeg")]))
        yield api, "Unsupported image", request(api, user([image(api, media_type="image/bmp")]))
        yield api, "image", request(api, user(), assistant([image(api)]), user())
    for api, longest in ((CHAT, 40), (RESPONSES, 64)):
        bare_list = {"type": "object", "properties": {"a": {"anyOf": [{"type": "array"}]}}}
        yield api, f"maximum length {longest}", request(api, *exchange(api, "a" * (longest + 1)))
        yield api, "empty string", request(api, *exchange(api, ""))
        yield api, "missing items", request(api, tools=[tool(api, bare_list)])
        yield api, "temperature", request(api, model="gpt-5.6", tools=[], temperature=0)
        yield api, "temperature", request(api, model="gpt-6-astra", tools=[], temperature=0)
    yield CHAT, "maximum length 128", request(CHAT, tools=[tool(CHAT, name=f"f{n}") for n in range(129)])
    yield CHAT, "does not take 'image_url'", request(CHAT, *exchange(CHAT, "a", content=[image(CHAT)]))
    yield CHAT, "use /v1/responses", request(CHAT, model="gpt-5.6-sol")
    yield CHAT, "use /v1/responses", request(CHAT, model="gpt-6-luna")
    yield CHAT, "'none' is not supported", request(CHAT, model="gpt-6-astra", reasoning_effort="none")
    yield CHAT, "max_completion_tokens", request(CHAT, model="gpt-6-luna", tools=[], max_tokens=9)
    yield CHAT, "must be followed", request(CHAT, user(), *called(CHAT, "a"), assistant("b"), *results(CHAT, "a"))
    half = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{"}}
    yield CHAT, "not JSON", request(CHAT, user(), assistant(None) | {"tool_calls": [half]}, *results(CHAT, "a"))
    yield RESPONSES, "'messages'", request(RESPONSES, messages=[user()])
    yield RESPONSES, "'max_tokens'", request(RESPONSES, max_tokens=9)
    yield RESPONSES, "include_usage", request(RESPONSES, stream=True, stream_options={"include_usage": True})
    yield RESPONSES, "'name'", request(RESPONSES, tools=[tool(CHAT)])
    yield RESPONSES, "'text'", request(RESPONSES, user([text(CHAT, "a")]))
    function = {"type": "function", "name": "f", "parameters": OBJECT}
    yield RESPONSES, "additionalProperties", request(RESPONSES, tools=[function])
    closed = function | {"parameters": OBJECT | {"additionalProperties": False}}
    yield RESPONSES, "'required'", request(RESPONSES, tools=[closed])
    yield MESSAGES, "max_tokens", request(MESSAGES, max_tokens=None)
    yield MESSAGES, "end with a user", request(MESSAGES, user(), assistant("a"))
    yield MESSAGES, "non-whitespace", request(MESSAGES, user(" \n"))
    yield MESSAGES, "pattern", request(MESSAGES, *exchange(MESSAGES, "functions.f:0"))
    yield MESSAGES, "unique", request(MESSAGES, *exchange(MESSAGES, "a"), *exchange(MESSAGES, "a"))
    yield MESSAGES, "Property keys", request(MESSAGES, tools=[tool(MESSAGES, OBJECT | {"properties": {"$a": {}}})])
    yield MESSAGES, "temperature", request(MESSAGES, model="claude-sonnet-5", temperature=0)
    yield MESSAGES, "maximum of 4", request(MESSAGES, user([text(MESSAGES, "a") | MARK] * 5))
    yield MESSAGES, "8000 pixels", request(MESSAGES, user([image(MESSAGES, png(8001))]))
    yield MESSAGES, "2000 pixels", request(MESSAGES, user([image(MESSAGES, png(2001))] * 21))


@pytest.mark.parametrize(("api", "words", "body"), list(broken_requests()))
def test_a_broken_rule_is_refused_and_recorded(server, api, words, body):
    message = refusal(server, api, body)
    assert words in message
    assert (server.rejected, server.answered) == ([message], [])


def test_requests_at_the_edge_of_the_rules_are_answered(server):
    post(server, CHAT, request(CHAT, *exchange(CHAT, "a" * 40, content=""), temperature=0, **MARK))
    post(server, CHAT, request(CHAT, tools=[tool(CHAT, name=f"f{n}") for n in range(128)]))
    post(server, CHAT, request(CHAT, model="gpt-5.6", reasoning_effort="none", temperature=0))
    post(server, RESPONSES, request(RESPONSES, *exchange(RESPONSES, "a" * 64, "b"), model="gpt-6-astra"))
    post(server, MESSAGES, request(MESSAGES, user([image(MESSAGES, png(8000))]), model="claude-haiku-4-5", top_k=1))
    assert server.answered == [2, 1, 1, 2, 1]


@pytest.mark.parametrize(("api", "megabytes"), [(CHAT, 20), (RESPONSES, 20), (MESSAGES, 4)])
def test_a_large_image_is_refused(server, api, megabytes):
    assert "exceeds" in refusal(server, api, request(api, user([image(api, png() + bytes(megabytes * 2**20))])))


@pytest.mark.parametrize("api", OPENAI)
def test_a_model_that_was_shut_down_is_not_found(server, api):
    assert "does not exist" in refusal(server, api, request(api, model="gpt-5"), 404)


@pytest.mark.parametrize(
    ("name", "binds"), [("claude-opus-5-5", True), ("claude-opus-6", True), ("claude-opus-5", False)]
)
def test_a_thinking_block_is_bound_to_its_text_and_on_later_models_to_its_prefix(server, name, binds):
    def again(*content, first=None, **fields):
        return request(MESSAGES, first or user(), assistant(list(content)), user(), model=name, **fields)

    thinking, said = post(server, MESSAGES, request(MESSAGES, model=name))["content"][:2]

    post(
        server,
        MESSAGES,
        again(thinking, said, first=user([text(MESSAGES, "hi") | MARK]), tools=[tool(MESSAGES) | MARK]),
    )
    for change in ({"system": "new"}, {"tools": [tool(MESSAGES, name="g")]}, {"first": user("other")}):
        status, answer, _ = send(server, MESSAGES, again(thinking, said, **change))
        assert (status, "bound to a different conversation" in answer) == ((400, True) if binds else (200, False))
        post(server, MESSAGES, again(said, **change))
    assert "Invalid `signature`" in refusal(server, MESSAGES, again(thinking | {"thinking": "other"}, said))
    assert "final block" in refusal(server, MESSAGES, again(said, thinking))
    server.rotate_keys()
    assert "Invalid `signature`" in refusal(server, MESSAGES, again(thinking, said))


def test_a_reasoning_item_and_what_came_with_it_need_each_other(server):
    def again(*items, **fields):
        return request(RESPONSES, user(), *items, user(), **fields)

    reasoning, said, first_call, _ = post(server, RESPONSES, request(RESPONSES))["output"]
    bare, result = reasoning | {"encrypted_content": None}, results(RESPONSES, "call_1_0")

    post(server, RESPONSES, again(reasoning, said))
    post(server, RESPONSES, again(bare, said, store=True))
    post(server, RESPONSES, again(first_call | {"id": None}, *result))
    assert "not persisted" in refusal(server, RESPONSES, again(bare, said))
    assert "required following item" in refusal(server, RESPONSES, again(reasoning))
    assert "required 'reasoning' item" in refusal(server, RESPONSES, again(said))
    assert "required 'reasoning' item" in refusal(server, RESPONSES, again(first_call, *result))
    assert "Duplicate" in refusal(server, RESPONSES, again(reasoning, said, said))
    server.rotate_keys()
    assert "could not be verified" in refusal(server, RESPONSES, again(reasoning, said))


@every_api
def test_results_images_and_parts_read_alike(server, api):
    shown = [text(api, "ok")] + ([] if api == CHAT else [image(api)])
    history = [*exchange(api, "a", content=shown), *([user([image(api)])] if api == CHAT else [])]
    post(server, api, request(api, *history))

    assert (server.results(0), server.images(0)) == (["ok"], [("image/png", png())])
    earlier = conversation(request(api, user([text(api, "hi") | MARK])))
    later = conversation(request(api, user([text(api, "hi"), text(api, "more")]), *called(api, "a")))
    assert (later[:1], [part["role"] for part in later]) == (earlier, ["user", "user", "assistant"])
    server.takes_images = False
    assert "image" in refusal(server, api, request(api, *history))


@pytest.mark.parametrize("api", [CHAT, MESSAGES])
def test_a_server_may_refuse_cache_control(server, api):
    server.takes_cache_control = False
    post(server, api, request(api))
    for body in (request(api, **MARK), request(api, user([text(api, "a") | MARK]))):
        assert refusal(server, api, body) == "cache_control: Extra inputs are not permitted"


@every_api
def test_replies_come_from_a_list_or_a_function(server, api):
    server.script = [[{"text": "first"}, {"text": "second", "usage": None}]]
    answers = [post(server, api, request(api)) for _ in range(3)]
    assert ["second" in json.dumps(answer) for answer in answers] == [False, True, True]
    assert [bool(answer.get("usage")) for answer in answers] == [True, False, False]
    assert refusal(server, api, request(api, *exchange(api, "a"))) == "the script has no turn 2"

    server.play = lambda body: {"text": body["model"] * 3}
    assert "mmm" in json.dumps(post(server, api, request(api)))


def test_a_call_never_gets_an_id_that_the_history_holds(server):
    server.script = [DONE, use("f")]
    assert (
        post(server, MESSAGES, request(MESSAGES, *exchange(MESSAGES, "toolu_2_0")))["content"][0]["id"] != "toolu_2_0"
    )


@every_api
def test_faults_and_outages(server, api):
    body, busy = request(api), {"status": 529, "message": "busy"}
    server.faults = [(429, "slow"), busy, busy | {"headers": {"Retry-After": "7"}}, "drop", "cut", "cut"]
    assert [send(server, api, body)[2]["Retry-After"] for _ in range(3)] == ["0", None, "7"]
    for kind in (http.client.RemoteDisconnected, http.client.IncompleteRead):
        with pytest.raises(kind):
            send(server, api, body)
    broken_off = events(server, api, body)
    server.outage = busy
    assert [refusal(server, api, body, 529) for _ in range(2)] == ["busy", "busy"]
    assert (server.answered, server.rejected) == ([], [])

    server.outage = None
    assert 0 < len(broken_off) < len(events(server, api, body))


def test_the_sdks_see_an_error_in_mid_stream(server):
    server.outage = {"status": 200, "message": "busy", "type": "overloaded_error"}
    with openai_client(server) as client, pytest.raises(openai.APIError, match="busy"):
        list(client.chat.completions.create(**request(CHAT), stream=True))
    with anthropic_client(server) as client, pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(client.messages.create(**request(MESSAGES), stream=True))
    last = sdk_types(RESPONSES)[1].validate_python(events(server, RESPONSES, request(RESPONSES))[-1])
    assert (last.type, last.message, server.answered) == ("error", "busy", [])


@every_api
def test_usage_is_counted_and_an_earlier_request_is_cached(server, api):
    server.counts, mark, first = True, MARK if api == MESSAGES else {}, user("word" * 1000)
    server.script = [DONE, DONE]
    longer = request(api, first, assistant("a"), user([image(api)]))

    size, cached = tokens(api, post(server, api, request(api, first, **mark)))
    assert (1000 < size < 1100, cached) == (True, 0)
    longer_size, cached = tokens(api, post(server, api, longer | mark))
    assert (1000 < longer_size - size < 1100, cached) == (True, size)
    assert tokens(api, post(server, api, longer | mark | {"tools": [tool(api, name="g")]}))[1] == 0
    assert tokens(api, post(server, api, longer))[1] == (0 if api == MESSAGES else longer_size)


@pytest.mark.parametrize(
    ("api", "words"),
    [(CHAT, "maximum context length"), (RESPONSES, "context window"), (MESSAGES, "prompt is too long")],
)
def test_a_request_past_the_window_is_refused_or_cut(server, api, words):
    server.window, long = 500, request(api, user("word" * 500))
    post(server, api, request(api))
    assert words in refusal(server, api, long)

    server.truncates = True
    assert (tokens(api, post(server, api, long))[0], server.truncated, server.rejected) == (500, [2], [])
