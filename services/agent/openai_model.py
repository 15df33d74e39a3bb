"""Chat Completions, through OpenAI's SDK. Replies stay plain JSON, so that unknown fields survive."""

import os
from typing import Any

import openai

from deadreckon.schemas.values import Usage
from deadreckon.services.agent import model, wire
from deadreckon.services.agent.model import Answer, OnText, Request, ToolCall, Transient

# These are repeated whole in a stream's chunks; all other text comes in pieces.
_LABELS = frozenset({"role", "id", "type", "format", "name", "signature", "thought_signature", "channel"})


def merge(whole: dict[str, Any], delta: dict[str, Any]) -> None:
    for key, part in delta.items():
        present = whole.get(key)
        if isinstance(part, str) and isinstance(present, str):
            whole[key] = (part or present) if key in _LABELS else present + part
        elif isinstance(part, dict) and isinstance(present, dict):
            merge(present, part)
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
    if in_pieces and (earlier := next(filter(continues, reversed(items)), None)) is not None:
        merge(earlier, item)
    else:
        items.append(item)


class OpenAIModel:
    def __init__(self, name: str) -> None:
        self._name = name
        key = os.environ.get("OPENAI_API_KEY") or "none"
        self._client = openai.AsyncOpenAI(api_key=key, max_retries=0, timeout=model.REQUEST_SECONDS)

    async def answer(self, request: Request, on_text: OnText) -> Answer:
        body = await wire.openai_body(self._name, request)
        try:
            return await self._stream(body, request.turn, on_text)
        except openai.APIStatusError as error:
            raise model.from_status(
                error.status_code, error.message, error.response.headers, "OPENAI_API_KEY"
            ) from error
        except openai.APIConnectionError as error:
            raise Transient(f"cannot reach the model's server at {self._client.base_url.host}: {error}") from error
        except openai.APIError as error:
            raise model.from_status(200, error.message, {}, "OPENAI_API_KEY") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Transient(f"the model's server sent something that is no reply: {error!r}") from error

    async def _stream(self, body: dict[str, Any], turn: int | None, on_text: OnText) -> Answer:
        message: dict[str, Any] = {"role": "assistant"}
        usage: dict[str, Any] = {}
        finish = None
        stream = await self._client.post(
            "/chat/completions", body=body, cast_to=object, stream=True, stream_cls=openai.AsyncStream[Any]
        )
        async with stream:
            async for chunk in stream:
                usage = chunk.get("usage") or usage
                for choice in (chunk.get("choices") or [])[:1]:
                    delta = choice.get("delta") or {}
                    merge(message, delta)
                    finish = choice.get("finish_reason") or finish
                    if isinstance(delta.get("content"), str) and delta["content"]:
                        await on_text(delta["content"])
        if finish is None:
            raise Transient("the model's reply broke off before its end")
        calls: list[ToolCall] = []
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
            call.setdefault("type", "function")
            call["id"], function = model.unique_id(call.get("id"), calls, turn), call.setdefault("function", {})
            function["arguments"] = function.get("arguments") or "{}"
            calls.append(ToolCall(call["id"], str(function.get("name") or ""), function["arguments"]))
        if not calls:
            message.pop("tool_calls", None)
        message.setdefault("content", None if calls else "")
        text = message["content"] or message.get("refusal") or ""
        if isinstance(text, list):
            text = "".join(part.get("text") or "" for part in text if part.get("type") == "text")
        counted = Usage(model.count(usage.get("prompt_tokens")), model.count(usage.get("completion_tokens")))
        return Answer(str(text), calls, message, counted, finish == "length", wire.digest(body))
