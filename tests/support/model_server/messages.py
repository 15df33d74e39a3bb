"""Anthropic's Messages API."""

import json
import re
import secrets

from support.model_server import parts, rules
from support.model_server.answer import halves, named_event
from support.model_server.rules import Rejected, require

# A test holds this to the SDK's list.
PARAMETERS = {
    *("cache_control", "container", "diagnostics", "inference_geo", "max_tokens", "messages", "metadata", "model"),
    *("output_config", "service_tier", "speed", "stop_sequences", "stream", "system", "thinking", "tool_choice"),
    *("tools", "user_profile_id", "workspace_id"),
}
_SAMPLING = ("temperature", "top_p", "top_k")  # gone from the SDK, but older models take them
_THINKING = ("thinking", "redacted_thinking")
_BINDS_EARLY = ("claude-fable-5-1", "claude-fable-5-2", "claude-mythos-5-2")
_OPENAI_BLOCKS = ("image_url", "input_image", "input_text", "output_text", "refusal")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_UNANSWERED = "`tool_use` ids were found without `tool_result` blocks immediately after: {}."
_UNASKED = "unexpected `tool_use_id` found in `tool_result` blocks: {}."


class Messages:
    path = "/messages"
    caches_unasked = False

    def __init__(self):
        self.rotate_key()

    def rotate_key(self):
        self._key = secrets.token_hex()
        self._prefixes = {}
        """What came before each thinking block that went out. A script may bring its own signatures."""

    def turn(self, body):
        return 1 + sum(message["role"] == "assistant" for message in body["messages"])

    def overflow(self, size, window):
        return Rejected(f"prompt is too long: {size} tokens > {window} maximum")

    def error(self, fault):
        usual = _ERROR_TYPES.get(
            fault["status"], "invalid_request_error" if fault["status"] // 100 == 4 else "api_error"
        )
        error = {"type": fault.get("type") or usual, "message": fault["message"]}
        return {"type": "error", "error": error, "request_id": "req_1"}

    def error_event(self, fault, start):
        return named_event("error", error=self.error(fault)["error"])

    def check(self, body):
        for name in body:
            require(name in PARAMETERS or name in _SAMPLING, f"{name}: Extra inputs are not permitted")
            require(name not in _SAMPLING or _version(body) < (4, 7), f"`{name}` is deprecated for this model.")
        require(isinstance(body.get("max_tokens"), int), "max_tokens: Field required")
        _check_tools(body.get("tools") or ())
        require(body["messages"], "messages: at least one message is required")
        for n, message in enumerate(body["messages"]):
            _check_message(message, f"messages.{n}")
        require(body["messages"][-1]["role"] == "user", "The conversation must end with a user message.")
        require(len(parts.cache_marks(body)) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
        conversation = parts.conversation(body)
        rules.check_texts(conversation)
        ids = [part["id"] for part in conversation if part["type"] == "tool_use"]
        require(len(set(ids)) == len(ids), "`tool_use` ids must be unique")
        rules.check_pairs(conversation, _UNANSWERED, _UNASKED)
        has_many_images = len(list(parts.encoded_images(body))) > 20
        rules.check_images(body, 5 * 2**20, 2000 if has_many_images else 8000)
        self._check_thinking(body)

    def _check_thinking(self, body):
        binds = _version(body) >= (5, 5) or body["model"].startswith(_BINDS_EARLY)
        digests, position = parts.prefix_digests(body), len(parts.blocks(body.get("system")))
        for n, message in enumerate(body["messages"]):
            content = parts.blocks(message["content"])
            for k, block in enumerate(content):
                if block["type"] in _THINKING:
                    invalid = f"messages.{n}.content.{k}: Invalid `signature` in `{block['type']}` block"
                    require(prefixes := self._prefixes.get(_signed(block)), invalid)
                    is_in_place = not binds or digests[position] in prefixes
                    require(is_in_place, f"{invalid}. The block is bound to a different conversation.")
            position += len(content)

    def _blocks(self, answer):
        """Each block's start, and its deltas."""
        reply, prefix = answer.reply, parts.prefix_digests(answer.request)[-1]
        blocks = list(reply.get("blocks", ()))
        if "thinking" in reply:
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(reply["thinking"])]
            deltas.append({"type": "signature_delta", "signature": parts.digest(self._key, prefix, reply["thinking"])})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if "text" in reply:
            deltas = [{"type": "text_delta", "text": half} for half in halves(reply["text"])]
            blocks.append(({"type": "text", "text": ""}, deltas))
        for call_id, name, arguments, extra in answer.calls("toolu"):
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
            blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}, **extra}, deltas))
        for start, deltas in blocks:
            if start["type"] in _THINKING:
                self._prefixes.setdefault(_signed(_joined(start, deltas)), set()).add(prefix)
        return blocks

    def whole(self, answer):
        content = [_joined(*block) for block in self._blocks(answer)]
        return _message(answer) | {"content": content, **_ending(answer.reply), **_usage(answer.usage)}

    def stream(self, answer):
        begun = _message(answer) | _usage(answer.usage and answer.usage | {"output": 1, "reasoning": 0})
        events = [named_event("message_start", message=begun), named_event("ping")]
        for index, (start, deltas) in enumerate(self._blocks(answer)):
            events.append(named_event("content_block_start", index=index, content_block=start))
            events += [named_event("content_block_delta", index=index, delta=delta) for delta in deltas]
            events.append(named_event("content_block_stop", index=index))
        usage = {"usage": _output_usage(answer.usage)} if answer.usage else {}
        end = named_event("message_delta", delta=_ending(answer.reply), **usage) + named_event("message_stop")
        return "".join(events), end


def _version(body):
    found = re.match(r"claude-[a-z]+-(\d+)(?:-(\d\d?)(?!\d))?", body["model"])
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def _signed(block):
    return block.get("thinking"), block.get("signature"), block.get("data")


def _check_tools(tools):
    rules.check_tool_names([tool["name"] for tool in tools], 128)
    for n, tool in enumerate(tools):
        schema, where = tool["input_schema"], f"tools.{n}.custom.input_schema"
        require(
            not {"oneOf", "allOf", "anyOf"} & schema.keys(),
            f"{where}: input_schema does not support oneOf, allOf, or anyOf at the top level",
        )
        require(schema.get("type") == "object", f"{where}.type: Input should be 'object'")
        pattern = "[a-zA-Z0-9_.-]{1,64}"
        for key in schema.get("properties") or ():
            require(re.fullmatch(pattern, key), f"{where}.properties: Property keys should match pattern '^{pattern}$'")


def _check_message(message, where):
    role, content = message["role"], parts.blocks(message["content"])
    for name in message:
        require(name in ("role", "content") or role == "system", f"{where}.{name}: Extra inputs are not permitted")
    require(role in ("user", "assistant", "system"), f"{where}: Unexpected role {role!r}")
    require(content, f"{where}: all messages must have non-empty content")
    require(content[-1]["type"] not in _THINKING, f"{where}: The final block in a message cannot be `thinking`.")
    for block in parts.every_block(content):
        kind = block["type"]
        require(kind not in _OPENAI_BLOCKS, f"{where}: Input tag '{kind}' does not match any of the expected tags")
        owner = (
            "user" if kind in ("image", "tool_result") else "assistant" if kind in ("tool_use", *_THINKING) else role
        )
        require(role == owner, f"{where}: `{kind}` blocks can only be in `{owner}` messages")
        if kind in _THINKING:
            require("cache_control" not in block, f"{where}.{kind}.cache_control: Extra inputs are not permitted")
        elif kind == "tool_use":
            is_plain = re.fullmatch("[a-zA-Z0-9_-]+", block["id"])
            require(is_plain, f"{where}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
            require(isinstance(block["input"], dict), f"{where}.tool_use.input: Input should be a valid dictionary")
    for block in content:
        is_blank = block["type"] == "text" and block["text"].isspace()
        require(not is_blank, f"{where}: text content blocks must contain non-whitespace text")


def _joined(start, deltas):
    block = dict(start)
    for delta in deltas:
        for key in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
            block[key] = block.get(key, "") + delta[key]
    try:
        arguments = block.pop("partial_json", None)
        return block | {"input": json.loads(arguments)} if arguments else block
    except ValueError:  # a whole message has no way to hold half of an object
        return block


def _message(answer):
    begun = {"id": f"msg_{answer.index}", "type": "message", "role": "assistant", "model": answer.request["model"]}
    return begun | {"content": [], "stop_reason": None, "stop_sequence": None}


def _ending(reply):
    usual = "max_tokens" if reply.get("cut") else "tool_use" if reply.get("calls") else "end_turn"
    if "refusal" not in reply:
        return {"stop_reason": reply.get("finish") or usual, "stop_sequence": None}
    details = {"type": "refusal", "category": None, "explanation": reply["refusal"]}
    return {"stop_reason": reply.get("finish") or "refusal", "stop_sequence": None, "stop_details": details}


def _output_usage(usage):
    return {"output_tokens": usage["output"], "output_tokens_details": {"thinking_tokens": usage["reasoning"]}}


def _usage(usage):
    if not usage:
        return {}
    inputs = {
        "input_tokens": usage["input"] - usage["cached"] - usage["cache_write"],
        "cache_read_input_tokens": usage["cached"],
        "cache_creation_input_tokens": usage["cache_write"],
    }
    return {"usage": inputs | _output_usage(usage)}
