"""The bodies of providers' requests. No SDK is needed, so a replay builds them with the code that sent them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from deadreckon.services.agent.model import Message, PastReply, Request

Body = dict[str, Any]

_MAX_TOKENS = 16_384
_DIGEST_CHARS = 16


def digest(body: Body) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:_DIGEST_CHARS]


async def openai_body(name: str, request: Request) -> Body:
    body: Body = {"stream_options": {"include_usage": True}, **request.options, "model": name, "stream": True}
    body["messages"] = [{"role": "system", "content": request.system}, *_openai_messages(await request.messages())]
    if request.tools:
        described = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in request.tools)
        body["tools"] = [{"type": "function", "function": function} for function in described]
    return body


def anthropic_caches() -> bool:
    """Other servers that speak Anthropic's protocol may refuse `cache_control`."""
    return not os.environ.get("ANTHROPIC_BASE_URL")


async def anthropic_body(name: str, request: Request, *, cached: bool) -> Body:
    caching = {"cache_control": {"type": "ephemeral"}} if cached else {}
    body: Body = {"max_tokens": _MAX_TOKENS, **caching, **request.options}
    body |= {"model": name, "stream": True, "system": request.system}
    body["messages"] = _anthropic_messages(await request.messages())
    if request.tools:
        body["tools"] = [
            {"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools
        ]
    return body


def _openai_assistant(reply: PastReply) -> dict[str, Any]:
    message: dict[str, Any] = dict(reply.raw) if reply.raw else {"role": "assistant", "content": reply.text}
    originals = message.get("tool_calls") or [None] * len(reply.calls)
    if reply.calls:
        message["tool_calls"] = []
    for original, call in zip(originals, reply.calls, strict=False):
        if original is None or call.rewritten:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            original = (original or {"id": call.id, "type": "function"}) | {"function": function}
        message["tool_calls"].append(original)
    return message


def _openai_messages(messages: list[Message]) -> Iterator[dict[str, Any]]:
    for message in messages:
        if isinstance(message, str):
            yield {"role": "user", "content": message}
        else:
            yield _openai_assistant(message)
            yield from ({"role": "tool", "tool_call_id": call.id, "content": call.result} for call in message.calls)


def _anthropic_id(call_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)  # another provider may have chosen it


def _anthropic_assistant(reply: PastReply) -> list[dict[str, Any]]:
    if reply.raw is None:
        blocks: list[dict[str, Any]] = [{"type": "text", "text": reply.text}]
        blocks += [
            {"type": "tool_use", "id": _anthropic_id(c.id), "name": c.name, "input": c.arguments} for c in reply.calls
        ]
    else:
        rewritten = {call.id: {"name": call.name, "input": call.arguments} for call in reply.calls if call.rewritten}
        blocks = [block | rewritten.get(block.get("id"), {}) for block in reply.raw]
    # The API sends empty text blocks, and refuses to take them back.
    return [block for block in blocks if block.get("type") != "text" or block.get("text", "").strip()]


def _anthropic_messages(messages: list[Message]) -> list[dict[str, Any]]:
    wire: list[dict[str, Any]] = []

    def add(role: str, blocks: list[dict[str, Any]]) -> None:
        if wire and wire[-1]["role"] == role:
            wire[-1]["content"] += blocks
        elif blocks:
            wire.append({"role": role, "content": blocks})

    for message in messages:
        if isinstance(message, str):
            add("user", [{"type": "text", "text": message}])
            continue
        add("assistant", _anthropic_assistant(message))
        for call in message.calls:
            result = {
                "tool_use_id": _anthropic_id(call.id),
                "content": call.result or "[empty]",
                "is_error": call.error,
            }
            add("user", [{"type": "tool_result", **result}])
    return wire
