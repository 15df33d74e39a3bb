"""OpenAI's Chat Completions, with what compatible servers add: reasoning_content, cache_control and novel fields."""

import json
from itertools import pairwise

from support.model_server import openai_rules, parts, rules
from support.model_server.answer import halves
from support.model_server.rules import Rejected, require

# A test holds this to the SDK's list. Importing the SDK here would cost every test process seconds.
PARAMETERS = {
    *("audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs", "max_completion_tokens"),
    *("max_tokens", "messages", "metadata", "modalities", "model", "moderation", "n", "parallel_tool_calls"),
    *("prediction", "presence_penalty", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("reasoning_effort", "response_format", "safety_identifier", "seed", "service_tier", "stop", "store", "stream"),
    *("stream_options", "temperature", "tool_choice", "tools", "top_logprobs", "top_p", "user", "verbosity"),
    "web_search_options",
}
_BLOCKS = {
    "system": ("text",),
    "developer": ("text",),
    "user": ("text", "image_url", "input_audio", "file"),
    "assistant": ("text", "refusal"),
    "tool": ("text",),
}
_UNANSWERED = "An assistant message with 'tool_calls' must be followed by tool messages, in order. Unanswered: {}"
_UNASKED = "Messages with role 'tool' must be a response to a preceding message with 'tool_calls': {}"


class Chat:
    path = "/chat/completions"
    caches_unasked = True
    error = staticmethod(openai_rules.error)

    def turn(self, body):
        return 1 + sum(message["role"] == "assistant" for message in body["messages"])

    def overflow(self, size, window):
        return Rejected(
            f"This model's maximum context length is {window} tokens. However, your messages resulted in {size} "
            "tokens. Please reduce the length of the messages.",
            "context_length_exceeded",
        )

    def check(self, body):
        effort, tools = body.get("reasoning_effort"), body.get("tools") or ()
        openai_rules.check_request(body, PARAMETERS | {"cache_control"}, effort)
        if openai_rules.is_reasoning_model(body):
            require(
                not tools or effort == "none",
                f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
            )
            require("max_tokens" not in body, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        too_many = "Invalid 'tools': array too long. Expected an array with maximum length 128."
        require(len(tools) <= 128, too_many, "array_above_max_length")
        openai_rules.check_functions([tool["function"] for tool in tools], strict_by_default=False)
        require(body["messages"], "Invalid 'messages': empty array.", "empty_array")
        for n, message in enumerate(body["messages"]):
            _check_message(message, f"messages[{n}]")
        for message, following in pairwise(body["messages"]):
            if message.get("tool_calls"):
                require(following["role"] == "tool", _UNANSWERED.format(message["tool_calls"][0]["id"]))
        conversation = parts.conversation(body)
        rules.check_texts(conversation)
        rules.check_pairs(conversation, _UNANSWERED, _UNASKED)

    def whole(self, answer):
        reply, calls = answer.reply, list(_calls(answer))
        message = {"role": "assistant", "content": reply.get("text")}
        optional = {"tool_calls": calls, "refusal": reply.get("refusal"), "reasoning_content": reply.get("thinking")}
        message |= {key: value for key, value in optional.items() if value}
        choice = {"index": 0, "message": message, "finish_reason": _finish(reply)}
        return _envelope(answer, "chat.completion", choices=[choice], **_usage(answer))

    def stream(self, answer):
        def chunk(**fields):
            return _event(_envelope(answer, "chat.completion.chunk", **fields))

        reply = answer.reply
        deltas = [{"role": "assistant"}, *reply.get("deltas", ())]
        for key, field in (("thinking", "reasoning_content"), ("text", "content"), ("refusal", "refusal")):
            deltas += [{field: half} for half in halves(reply[key])] if key in reply else []
        deltas += reply["chunks"] if "chunks" in reply else _call_deltas(answer)
        start = "".join(chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None}]) for delta in deltas)
        end = chunk(choices=[{"index": 0, "delta": {}, "finish_reason": _finish(reply)}])
        if answer.usage and (answer.request.get("stream_options") or {}).get("include_usage"):
            end += chunk(choices=[], **_usage(answer))
        return start, end + "data: [DONE]\n\n"

    def error_event(self, fault, start):
        return _event(self.error(fault))


def _check_message(message, where):
    role, calls = message["role"], message.get("tool_calls")
    require(role in _BLOCKS, f"Invalid value for '{where}.role': {role!r}.")
    for block in parts.blocks(message.get("content")):
        require(block["type"] in _BLOCKS[role], f"Invalid '{where}': role '{role}' does not take '{block['type']}'.")
    require(calls != [], f"Invalid '{where}.tool_calls': empty array.", "empty_array")
    if role == "assistant":
        is_filled = message.get("content") or calls or message.get("refusal")
        require(is_filled, f"Invalid '{where}': an assistant message must have content or tool_calls.")
    else:
        require(message.get("content") not in (None, []), f"Invalid value for '{where}.content': expected a string.")
    for call in calls or ():
        openai_rules.check_call_id(call["id"], 40)
        require(call["function"]["name"], f"Invalid '{where}': a function's name is an empty string.")
        try:
            json.loads(call["function"]["arguments"])
        except (ValueError, RecursionError):  # servers that render a chat template parse them
            raise Rejected("the history holds arguments that are not JSON") from None


def _event(value):
    return f"data: {json.dumps(value)}\n\n"


def _envelope(answer, kind, **fields):
    return {"id": f"reply-{answer.turn}", "object": kind, "created": 1, "model": answer.request["model"], **fields}


def _calls(answer):
    for call_id, name, arguments, extra in answer.calls("call"):
        yield {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, **extra}


def _call_deltas(answer):
    for index, call in enumerate(_calls(answer)):
        head, tail = halves(call["function"]["arguments"])
        yield {"tool_calls": [{"index": index, **call, "function": call["function"] | {"arguments": head}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": tail}}]}


def _finish(reply):
    has_calls = reply.get("calls") or any("tool_calls" in delta for delta in reply.get("chunks", ()))
    return reply.get("finish") or ("length" if reply.get("cut") else "tool_calls" if has_calls else "stop")


def _usage(answer):
    if not (usage := answer.usage):
        return {}
    return {
        "usage": {
            "prompt_tokens": usage["input"],
            "completion_tokens": usage["output"],
            "total_tokens": usage["input"] + usage["output"],
            "prompt_tokens_details": {"cached_tokens": usage["cached"], "cache_write_tokens": usage["cache_write"]},
            "completion_tokens_details": {"reasoning_tokens": usage["reasoning"]},
        }
    }
