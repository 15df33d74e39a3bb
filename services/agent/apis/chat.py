"""Chat Completions, which most servers other than the makers' own speak."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from deadreckon.schemas.contracts import ToolDefinition
from deadreckon.services.agent.apis import common
from deadreckon.services.agent.apis.common import Body, Reader, Written
from deadreckon.services.agent.apis.tool_schemas import fitted
from deadreckon.services.agent.model import Answer, Ending, Message, PastReply, Request

MOST_TOOLS = 128
OTHER_TOOLS = "deadreckon_other_tool"
_OTHER_TOOLS = ToolDefinition(
    OTHER_TOOLS,
    "Call one of the further tools that the system message lists.",
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name", "arguments"],
    },
)
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("stop", "tool_calls", "eos", "eos_token", "end_turn", "stop_sequence"), "whole"),
    **dict.fromkeys(("length", "max_tokens"), "cut"),
    **dict.fromkeys(("content_filter", "refusal"), "refused"),
    "model_length": "overflow",
}
# These are repeated whole in a stream's chunks; all other text comes in pieces.
_LABELS = frozenset({"role", "id", "type", "format", "name", "signature", "thought_signature", "channel"})


def write(name: str, request: Request, messages: list[Message]) -> Written:
    caching = common.CACHE_CONTROL if "claude" in name.lower() else {"prompt_cache_key": request.cache_key}
    body: Body = {"stream_options": {"include_usage": True}, **(caching if request.form.cached else {})}
    body |= {**request.options, "model": name, "stream": True}
    system, tools = request.system, request.tools
    if len(tools) > MOST_TOOLS:
        tools, further = [*tools[: MOST_TOOLS - 1], _OTHER_TOOLS], tools[MOST_TOOLS - 1 :]
        listed = "\n".join(json.dumps(_function(tool), ensure_ascii=False) for tool in further)
        system += f"\nThese further tools are called through {OTHER_TOOLS}:\n{listed}"
    body["messages"] = [{"role": "system", "content": system}, *_messages(messages)]
    if tools:
        body["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
    return Written(body)


def _function(tool: ToolDefinition) -> Body:
    return {"name": tool.name, "description": tool.description, "parameters": fitted(tool.parameters)}


def _assistant(reply: PastReply) -> Body:
    message: Body = dict(reply.raw) if reply.raw else {"role": "assistant", "content": reply.text}
    originals = message.get("tool_calls") or [None] * len(reply.calls)
    if reply.calls:
        message["tool_calls"] = []
    for original, call in zip(originals, reply.calls, strict=False):
        if original is None or call.rewritten:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            original = (original or {"id": call.id, "type": "function"}) | {"function": function}
        message["tool_calls"].append(original)
    return message


def _messages(messages: list[Message]) -> Iterator[Body]:
    for message in messages:
        if isinstance(message, str):
            yield {"role": "user", "content": message}
        elif message.calls or message.text.strip():
            yield _assistant(message)
            yield from ({"role": "tool", "tool_call_id": call.id, "content": call.result} for call in message.calls)
            parts: list[Body] = []
            for call in message.calls:
                for picture in call.pictures:
                    parts.append({"type": "text", "text": f"An image from the result of {call.id}:"})
                    parts.append({"type": "image_url", "image_url": {"url": picture.url}})
            if parts:  # a tool's own message cannot hold them
                yield {"role": "user", "content": parts}


def _merge(whole: Body, delta: Body) -> None:
    for key, part in delta.items():
        present = whole.get(key)
        if isinstance(part, str) and isinstance(present, str):
            whole[key] = (part or present) if key in _LABELS else present + part
        elif isinstance(part, dict) and isinstance(present, dict):
            _merge(present, part)
        elif isinstance(part, list):
            whole[key] = present if isinstance(present, list) else []
            for item in part:
                _merge_item(whole[key], item)
        elif part is not None:
            whole[key] = part


def _merge_item(items: list[Any], item: Any) -> None:
    def continues(earlier: Any) -> bool:
        if not isinstance(earlier, dict) or earlier.get("index") != item.get("index"):
            return False
        return all(not item.get(key) or earlier.get(key) in (None, "", item[key]) for key in ("id", "type"))

    in_pieces = isinstance(item, dict) and ("index" in item or "function" in item)
    earlier = next(filter(continues, reversed(items)), None) if in_pieces else None
    if earlier is None or _begins_another_call(earlier.get("function") or {}, item.get("function") or {}):
        items.append(item)
    else:
        _merge(earlier, item)


def _begins_another_call(earlier: Body, piece: Body) -> bool:
    """Some servers put every call at index 0 with no id, and some repeat the name in each piece."""
    if not piece.get("name") or not earlier.get("name"):
        return False
    return piece["name"] != earlier["name"] or _as_object(earlier.get("arguments")) is not None


def _as_object(arguments: Any) -> Body | None:
    with suppress(ValueError, RecursionError):
        closed = isinstance(arguments, str) and arguments.rstrip().endswith("}")
        arguments = json.loads(arguments) if closed else arguments
    return arguments if isinstance(arguments, dict) else None


def _is_echo(earlier: Body, call: Body) -> bool:
    """A last piece that only repeated the name is no call, and must not run with its defaults."""
    same_place = earlier.get("index") == call.get("index") and call.get("id") in (None, "", earlier.get("id"))
    function = call.get("function") or {}
    same_name = same_place and function.get("name") == earlier["function"].get("name")
    return same_name and function.get("arguments") in (None, "")


class ChatReader(Reader):
    def __init__(self, turn: int | None) -> None:
        super().__init__(turn)
        self._message: Body = {"role": "assistant"}
        self._usage: Body = {}
        self._finish: object = None

    def take(self, event: Body) -> str:
        self._usage = event.get("usage") or self._usage
        self._note_price_terms(event, "service_tier")
        choice: Body = next((each for each in event.get("choices") or () if not each.get("index")), {})
        _merge(self._message, delta := choice.get("delta") or {})
        if self._finish is None or _ENDINGS.get(str(self._finish)) == "whole":  # a bad ending is not taken back
            self._finish = choice.get("finish_reason") or self._finish
        return content if isinstance(content := delta.get("content"), str) else ""

    def finish(self) -> Answer:
        if self._finish is None and not self._usage:  # with its tokens counted, it is paid for
            raise common.broke_off()
        message, calls = self._message, list[Body]()
        for call in self._message.pop("tool_calls", None) or ():
            call["function"] = call.get("function") or {}
            calls += [] if calls and _is_echo(calls[-1], call) else [call]
        for call in calls:
            self._complete(call)
        message |= {"tool_calls": calls} if calls else {}
        text = message.setdefault("content", None if calls else "") or ""
        if isinstance(text, list):
            text = "".join(part.get("text") or "" for part in text if part.get("type") == "text")
        refusal = message.get("refusal")
        ending, reason = common.ending_of("refusal" if refusal else self._finish, _ENDINGS, refusal)
        if self._finish == "tool_calls" and not calls and not refusal:
            ending, reason = "broken", "the reply announced a tool call, and held none"
        usage = common.openai_usage(self._usage, "prompt_tokens", "completion_tokens")
        return Answer(str(text), self._calls, message, usage, ending, reason)

    def _complete(self, call: Body) -> None:
        call.pop("index", None)
        call.setdefault("type", "function")
        function = call["function"]
        name, arguments = function.get("name"), function.get("arguments") or "{}"
        function["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments)
        if name == OTHER_TOOLS and (inner := _as_object(arguments)) is not None:
            name, arguments = inner.get("name"), inner.get("arguments", {})
        call["id"] = self._add_call(call.get("id"), name, arguments)
