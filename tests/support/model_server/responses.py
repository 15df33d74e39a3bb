"""OpenAI's Responses API."""

import secrets

from support.model_server import openai_rules, parts, rules
from support.model_server.answer import halves, named_event
from support.model_server.rules import Rejected, require

# A test holds this to the SDK's list.
PARAMETERS = {
    *("access_programs", "background", "background_options", "context_management", "conversation", "image"),
    *("include", "input", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "model", "moderation"),
    *("parallel_tool_calls", "previous_response_id", "prompt", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "reasoning", "safety_identifier", "service_tier", "storage_routing", "store"),
    *("stream", "stream_options", "temperature", "text", "tool_choice", "tools", "top_logprobs", "top_p"),
    *("truncation", "user"),
}
_REQUIRED = {
    "message": ("role", "content"),
    "reasoning": ("id", "summary"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}
_INPUT_BLOCKS = ("input_text", "input_image", "input_file", "input_audio")
_OUTPUT_BLOCKS = ("output_text", "refusal")
_UNANSWERED = "No tool output found for function call {}."
_UNASKED = "No tool call found for function call output with call_id {}."


class Responses:
    path = "/responses"
    caches_unasked = True
    error = staticmethod(openai_rules.error)

    def __init__(self):
        self._reply_of, self._reasoning_of = {}, {}
        self.rotate_key()

    def rotate_key(self):
        self._key = secrets.token_hex()

    def _encrypted(self, item_id):
        return f"gAAAA{parts.digest(self._key, item_id)}"

    def turn(self, body):
        """A reply is a run of the model's items, and their ids tell two adjacent ones apart."""
        turn, is_in_reply, previous = 1, False, None
        for item in parts.entries(body):
            is_models, reply = parts.role(item) == "assistant", self._reply_of.get(item.get("id"))
            turn += is_models and (not is_in_reply or (None not in (reply, previous) and reply != previous))
            is_in_reply, previous = is_models, reply
        return turn

    def overflow(self, size, window):
        message = "Your input exceeds the context window of this model. Please adjust your input and try again."
        return Rejected(message, "context_length_exceeded")

    def check(self, body):
        openai_rules.check_request(body, PARAMETERS, (body.get("reasoning") or {}).get("effort"))
        openai_rules.check_known(body.get("stream_options"), ("include_obfuscation",), "stream_options.")
        require(not body.get("previous_response_id"), "Previous response not found.", "previous_response_not_found")
        functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
        openai_rules.check_functions(functions, strict_by_default=True)
        items = parts.entries(body)
        require(items, "Missing required parameter: 'input'.", "missing_required_parameter")
        for n, item in enumerate(items):
            _check_item(item, f"input[{n}]")
        self._check_reasoning(items, is_stored=body.get("store") is not False)
        conversation = parts.conversation(body)
        rules.check_texts(conversation)
        rules.check_pairs(conversation, _UNANSWERED, _UNASKED)

    def _check_reasoning(self, items, is_stored):
        seen = set()
        for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
            if not (item_id := item.get("id")):
                continue
            require(item_id not in seen, f"Duplicate item found with id {item_id}.")
            seen.add(item_id)
            named = f"Item '{item_id}' of type '{item.get('type', 'message')}' was provided without its required"
            if needed := self._reasoning_of.get(item_id):
                require(needed in seen, f"{named} 'reasoning' item: '{needed}'.")
            if item.get("type") != "reasoning":
                continue
            if encrypted := item.get("encrypted_content"):
                unverified = f"The encrypted content for item {item_id} could not be verified."
                require(encrypted == self._encrypted(item_id), unverified, "invalid_encrypted_content")
            else:
                lost = f"Item with id '{item_id}' not found. Items are not persisted when `store` is set to false."
                require(is_stored and item_id in self._reply_of, lost)
            is_its_own = not following.get("id") or self._reasoning_of.get(following["id"]) == item_id
            require(parts.role(following) == "assistant" and is_its_own, f"{named} following item.")

    def _output(self, answer):
        reply, items = answer.reply, []
        content = [{"type": "output_text", "text": reply["text"], "annotations": []}] if "text" in reply else []
        content += [{"type": "refusal", "refusal": reply["refusal"]}] if "refusal" in reply else []
        if content:
            message = {"type": "message", "id": f"msg_{answer.index}", "role": "assistant", "status": "completed"}
            items.append(message | {"content": content} | ({"phase": reply["phase"]} if "phase" in reply else {}))
        for n, (call_id, name, arguments, extra) in enumerate(answer.calls("call")):
            call = {"type": "function_call", "id": f"fc_{answer.index}_{n}", "status": "completed"}
            items.append(call | {"call_id": call_id, "name": name, "arguments": arguments, **extra})
        if items and reply.get("cut"):
            items[-1]["status"] = "incomplete"
        if "thinking" in reply:
            item_id = f"rs_{answer.index}"
            self._reasoning_of |= {item["id"]: item_id for item in items}
            summary = [{"type": "summary_text", "text": reply["thinking"]}] if reply["thinking"] else []
            reasoning = {"type": "reasoning", "id": item_id, "summary": summary}
            items.insert(0, reasoning | {"encrypted_content": self._encrypted(item_id)})
        self._reply_of |= {item["id"]: answer.index for item in items}
        return items

    def whole(self, answer):
        return {
            "id": f"resp_{answer.index}",
            "object": "response",
            "created_at": 1,
            "model": answer.request["model"],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "output": self._output(answer),
            "usage": _usage(answer.usage),
            "error": None,
            "incomplete_details": None,
            **_ending(answer.reply),
        }

    def stream(self, answer):
        whole = self.whole(answer)
        begun = whole | {"status": "in_progress", "output": [], "usage": None, "error": None}
        begun["incomplete_details"] = None
        events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(whole["output"]):
            events += [(kind, fields | {"output_index": index}) for kind, fields in _item_events(item)]
        ending = "incomplete" if whole["status"] == "cancelled" else whole["status"]  # it has no event of its own
        events.append((ending, {"response": whole | {"output": [_half_encrypted(item) for item in whole["output"]]}}))
        *start, end = (
            named_event(f"response.{k}", sequence_number=n, **fields) for n, (k, fields) in enumerate(events)
        )
        return "".join(start), end

    def error_event(self, fault, start):
        code = fault.get("code") or self.error(fault)["error"]["type"]
        return named_event(
            "error", code=code, message=fault["message"], param=None, sequence_number=start.count("\n\n")
        )


def _check_item(item, where):
    kind = item.get("type", "message")
    require(kind in _REQUIRED, f"Invalid value for '{where}.type': {kind!r}.")
    for name in _REQUIRED[kind]:
        require(item.get(name) is not None, f"Missing required parameter: '{where}.{name}'.")
    for name in ("tool_calls", "tool_call_id", "cache_control"):
        require(name not in item, f"Unknown parameter: '{where}.{name}'.", "unknown_parameter")
    if "call_id" in item:
        openai_rules.check_call_id(item["call_id"], 64)
    if kind == "function_call" and item.get("id"):
        require(item["id"].startswith("fc"), f"Invalid '{where}.id'. Expected an ID that begins with 'fc'.")
    if kind == "message":
        require(item["role"] in ("user", "assistant", "system", "developer"), f"Invalid value for '{where}.role'.")
        require(item["content"] or item["role"] != "assistant", f"Invalid '{where}': an empty assistant message.")
    content = item["content"] if kind == "message" else item.get("output")
    allowed = _OUTPUT_BLOCKS if parts.role({"type": kind} | item) == "assistant" else _INPUT_BLOCKS
    for block in content if isinstance(content, list) else ():
        require(block["type"] in allowed, f"Invalid value in '{where}': '{block['type']}'. Supported are {allowed}.")
        require("cache_control" not in block, f"Unknown parameter: 'cache_control' in '{where}'.", "unknown_parameter")


def _ending(reply):
    finish = reply.get("finish") or ("max_output_tokens" if reply.get("cut") else None)
    if finish in (None, "cancelled"):
        return {"status": finish or "completed"}
    if finish.startswith("failed:"):
        error = {"code": finish.removeprefix("failed:"), "message": "The model failed to generate a response."}
        return {"status": "failed", "error": error}
    return {"status": "incomplete", "incomplete_details": {"reason": finish}}


def _usage(usage):
    return usage and {
        "input_tokens": usage["input"],
        "output_tokens": usage["output"],
        "total_tokens": usage["input"] + usage["output"],
        "input_tokens_details": {"cached_tokens": usage["cached"], "cache_write_tokens": usage["cache_write"]},
        "output_tokens_details": {"reasoning_tokens": usage["reasoning"]},
    }


def _half_encrypted(item):
    """The SDK promises the whole of it only in output_item.done."""
    return item | {"encrypted_content": halves(item["encrypted_content"])[0]} if item["type"] == "reasoning" else item


def _item_events(item):
    def words(kind, key, text, **fields):
        yield from ((f"{kind}.delta", {"delta": half, **fields}) for half in halves(text))
        yield f"{kind}.done", {key: text, **fields}

    def listed(kind, part, words_kind, key, where, **fields):
        yield f"{kind}.added", {"part": part | {key: ""}, **where}
        yield from words(words_kind, key, part[key], **where, **fields)
        yield f"{kind}.done", {"part": part, **where}

    empty = {
        "reasoning": {"summary": []},
        "message": {"content": [], "status": "in_progress"},
        "function_call": {"arguments": "", "status": "in_progress"},
    }
    yield "output_item.added", {"item": _half_encrypted(item) | empty[item["type"]]}
    for n, part in enumerate(item.get("summary", ())):
        where = {"item_id": item["id"], "summary_index": n}
        yield from listed("reasoning_summary_part", part, "reasoning_summary_text", "text", where)
    for n, part in enumerate(item.get("content", ())):
        where = {"item_id": item["id"], "content_index": n}
        if part["type"] == "refusal":
            yield from listed("content_part", part, "refusal", "refusal", where)
        else:
            yield from listed("content_part", part, "output_text", "text", where, logprobs=[])
    if item["type"] == "function_call":
        yield from words("function_call_arguments", "arguments", item["arguments"], item_id=item["id"])
    yield "output_item.done", {"item": item}
