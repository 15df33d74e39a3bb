"""Anthropic's Messages API."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from deadreckon.schemas.values import Usage
from deadreckon.services.agent.apis import common
from deadreckon.services.agent.apis.common import Body, Reader, Written, count
from deadreckon.services.agent.apis.tool_schemas import fitted
from deadreckon.services.agent.model import Answer, Ending, Message, PastCall, PastReply, Request

_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), "whole"),
    **dict.fromkeys(("max_tokens", "pause_turn"), "cut"),
    "refusal": "refused",
    "model_context_window_exceeded": "overflow",
}
_THINKING = ("thinking", "redacted_thinking")


class _Conversation:
    """The messages so far, with a digest of all that a thinking block at this point is bound to."""

    def __init__(self, system: str, tools: list[Body]) -> None:
        self.messages: list[Body] = []
        self._hash = hashlib.sha256()
        self._absorb([system, tools])

    def _absorb(self, value: object) -> None:
        self._hash.update(json.dumps(value, sort_keys=True).encode())

    @property
    def prefix(self) -> str:
        return self._hash.hexdigest()[: common.DIGEST_CHARS]

    def add(self, role: str, blocks: list[Body]) -> None:
        for block in blocks:
            if not self.messages or self.messages[-1]["role"] != role:
                self.messages.append({"role": role, "content": []})
            self.messages[-1]["content"].append(block)
            self._absorb([role, block])


def write(name: str, request: Request, messages: list[Message]) -> Written:
    tools = [
        {"name": t.name, "description": t.description, "input_schema": fitted(t.parameters)} for t in request.tools
    ]
    conversation = _Conversation(request.system, tools)
    for message in messages:
        if isinstance(message, str):
            conversation.add("user", [{"type": "text", "text": message if message.strip() else "[empty]"}])
        else:
            conversation.add("assistant", _assistant(message, conversation.prefix))
            conversation.add("user", [_result(call) for call in message.calls])
    body: Body = {"max_tokens": request.form.max_output, **(common.CACHE_CONTROL if request.form.cached else {})}
    body |= {**request.options, "model": name, "stream": True, "system": request.system}
    body |= {"messages": conversation.messages} | ({"tools": tools} if tools else {})
    return Written(body, conversation.prefix)


def _assistant(reply: PastReply, prefix: str) -> list[Body]:
    if reply.raw is None:
        blocks: list[Body] = [{"type": "text", "text": reply.text}]
        blocks += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.calls]
    else:
        rewritten = {call.id: {"name": call.name, "input": call.arguments} for call in reply.calls if call.rewritten}
        blocks = [block | rewritten.get(block.get("id"), {}) for block in reply.raw]
    if reply.prefix not in (None, prefix):  # a compaction, or other tools: the API would refuse its thinking
        blocks = [block for block in blocks if block.get("type") not in _THINKING]
    # The API sends empty text blocks and thinking that nothing follows, and refuses to take them back.
    blocks = [block for block in blocks if block.get("type") != "text" or block.get("text", "").strip()]
    while blocks and blocks[-1].get("type") in _THINKING:
        blocks.pop()
    return blocks


def _result(call: PastCall) -> Body:
    text = call.result if call.result.strip() else "[empty]"
    pictures = [
        {"type": "image", "source": {"type": "base64", "media_type": picture.media_type, "data": picture.base64}}
        for picture in call.pictures
    ]
    content = [{"type": "text", "text": text}, *pictures] if pictures else text
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": call.error}


def _extend(block: Body, delta: Body) -> None:
    for key, part in delta.items():
        if key == "citation":
            block["citations"] = [*(block.get("citations") or ()), part]
        elif key != "type":
            block[key] = (block.get(key) or "") + part if isinstance(part, str) else part


class MessagesReader(Reader):
    def __init__(self, turn: int | None) -> None:
        super().__init__(turn)
        self._blocks: dict[int, Body] = {}
        self._inputs: dict[int, str] = {}
        self._usage: Body = {}
        self._stop: Body = {}
        self._complete = False

    def take(self, event: Body) -> str:
        match event.get("type"):
            case "message_start":
                self._usage = event["message"].get("usage") or {}
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta" if event["delta"]["type"] == "input_json_delta":
                self._inputs[event["index"]] = self._inputs.get(event["index"], "") + event["delta"]["partial_json"]
            case "content_block_delta":
                _extend(self._blocks[event["index"]], event["delta"])
                return str(event["delta"]["text"]) if event["delta"]["type"] == "text_delta" else ""
            case "message_delta":
                self._stop |= {name: value for name, value in event["delta"].items() if value}
                self._usage |= {name: value for name, value in (event.get("usage") or {}).items() if value}
            case "message_stop":
                self._complete = True
        return ""

    def finish(self) -> Answer:
        if not self._complete:
            raise common.broke_off()
        for index, block in self._blocks.items():
            arguments: Any = self._inputs.get(index)
            if arguments:
                with suppress(ValueError, RecursionError):  # the model is told, and the block gets other arguments
                    block["input"] = json.loads(arguments)
            if block.get("type") == "tool_use":
                block["id"] = self._add_call(block.get("id"), block.get("name"), arguments or block.get("input", {}))
        blocks, label = list(self._blocks.values()), self._stop.get("stop_reason")
        text = "".join(block.get("text", "") for block in blocks if block.get("type") == "text")
        words = (self._stop.get("stop_details") or {}).get("explanation") or (text if label == "refusal" else "")
        ending, reason = common.ending_of(label, _ENDINGS, words)
        if label == "tool_use" and not self._calls:
            ending, reason = "broken", "the reply announced a tool call, and held none"
        return Answer(text, self._calls, blocks, self._counted(), ending, reason)

    def _counted(self) -> Usage:
        usage = self._usage
        self._note_price_terms(usage, "speed")
        if count(usage, "cache_creation", "ephemeral_1h_input_tokens"):
            self.price_terms["cache_ttl"] = "1h"
        cached, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        thinking = count(usage, "output_tokens_details", "thinking_tokens")
        inputs = count(usage, "input_tokens") + cached + written
        return Usage(inputs, count(usage, "output_tokens"), cached, written, thinking)
