"""OpenAI's Responses API. The server stores nothing: the encrypted reasoning items travel in our log."""

import json
from collections.abc import Iterator
from typing import Any

from deadreckon.services.agent.apis import common
from deadreckon.services.agent.apis.common import Body, Reader, StreamError, Written
from deadreckon.services.agent.apis.tool_schemas import fitted
from deadreckon.services.agent.model import Answer, Ending, Message, PastCall, PastReply, Request

_ENDINGS: dict[str, Ending] = {
    "completed": "whole",
    **dict.fromkeys(("max_output_tokens", "max_tokens"), "cut"),
    **dict.fromkeys(("content_filter", "refusal"), "refused"),
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


def write(name: str, request: Request, messages: list[Message]) -> Written:
    body: Body = {"store": False, "include": ["reasoning.encrypted_content"]}
    body |= {"prompt_cache_key": request.cache_key} if request.form.cached else {}
    body |= {**_options(request.options), "model": name, "stream": True, "instructions": request.system}
    body["input"] = list(_items(messages))
    if request.tools:
        # Here tools are strict unless they say otherwise, and a strict one can have no optional argument.
        body["tools"] = [
            {"type": "function", "name": t.name, "description": t.description, "parameters": fitted(t.parameters)}
            | {"strict": False}
            for t in request.tools
        ]
    return Written(body)


def _options(given: Body) -> Body:
    """`openai:NAME` may mean either API, so the common options of Chat Completions hold here too."""
    renamed = dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens")
    options = {renamed.get(name, name): value for name, value in given.items()}
    if "reasoning_effort" in options and "reasoning" not in options:
        options["reasoning"] = {"effort": options.pop("reasoning_effort")}
    return options


def _items(messages: list[Message]) -> Iterator[Body]:
    for message in messages:
        if isinstance(message, str):
            yield {"role": "user", "content": message}
            continue
        yield from _assistant(message)
        for call in message.calls:
            pictures = [{"type": "input_image", "image_url": each.url, "detail": "auto"} for each in call.pictures]
            output = [{"type": "input_text", "text": call.result}, *pictures] if pictures else call.result
            yield {"type": "function_call_output", "call_id": call.id, "output": output}


def _assistant(reply: PastReply) -> list[Body]:
    def stated(call: PastCall) -> Body:
        return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}

    if reply.raw is None:
        said = [{"type": "message", "role": "assistant", "content": reply.text}] if reply.text.strip() else []
        return [*said, *map(stated, reply.calls)]
    rewritten = {call.id: stated(call) for call in reply.calls if call.rewritten}
    return [item | rewritten.get(item.get("call_id"), {}) for item in reply.raw]


def _returnable(items: list[Body]) -> list[Body]:
    """The server refuses a reasoning item that nothing follows, or that it would have to look up by its id."""
    items = [item for item in items if item.get("type") != "message" or _text_of(item).strip()]
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    kept = [i for i in items if i.get("type") != "reasoning" or i.get("encrypted_content") or i.get("content")]
    if len(kept) == len(items):
        return items
    # An id ties an item to the reasoning that it came with.
    return [{k: v for k, v in item.items() if k != "id"} for item in items if item.get("type") != "reasoning"]


def _text_of(message: Body, kind: str = "output_text", field: str = "text") -> str:
    return "".join(part.get(field) or "" for part in message.get("content") or () if part.get("type") == kind)


class ResponsesReader(Reader):
    def __init__(self, turn: int | None) -> None:
        super().__init__(turn)
        self._done: list[Body] = []
        self._response: Body | None = None

    def take(self, event: Body) -> str:
        match kind := event.get("type"):
            case "response.output_text.delta":
                return str(event["delta"])
            case "response.output_item.done":
                self._done.append(event["item"])
            case "error":
                raise StreamError(event)
            case str() if kind in _LAST_EVENTS:
                self._response = response = {"status": kind.removeprefix("response.")} | event["response"]
                if response.get("error"):
                    raise StreamError(response["error"])
        return ""

    def finish(self) -> Answer:
        if (response := self._response) is None:
            raise common.broke_off()
        self._note_price_terms(response, "service_tier")
        items = max(self._done, response.get("output") or [], key=len)
        for item in items:
            if item.get("type") == "function_call":
                item["arguments"] = item.get("arguments") or "{}"
                item["call_id"] = self._add_call(item.get("call_id"), item.get("name"), item["arguments"])
        messages = [item for item in items if item.get("type") == "message"]
        final = [item for item in messages if item.get("phase") != "commentary"]
        refusal = "".join(_text_of(item, "refusal", "refusal") for item in messages)
        label: Any = (response.get("incomplete_details") or {}).get("reason") or response["status"]
        if label == "completed" and any(item.get("status") == "incomplete" for item in items):
            label = "max_output_tokens"
        ending, reason = common.ending_of("refusal" if refusal else label, _ENDINGS, refusal)
        if ending == "whole" and messages and not final and not self._calls:
            ending, reason = "broken", "the reply only said what was to come"
        text = "\n\n".join(map(_text_of, messages if self._calls or not final else final))
        usage = common.openai_usage(response.get("usage"), "input_tokens", "output_tokens")
        return Answer(text, self._calls, _returnable(items), usage, ending, reason)
