"""The Messages API, through Anthropic's SDK. Blocks stay plain JSON, so that signatures and unknown fields survive."""

import json
from contextlib import suppress
from typing import Any

import anthropic
import httpx2

from deadreckon.schemas.values import Usage
from deadreckon.services.agent import model, wire
from deadreckon.services.agent.model import Answer, OnText, Request, ToolCall, Transient

_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicModel:
    def __init__(self, name: str) -> None:
        self._name = name
        self._client = anthropic.AsyncAnthropic(max_retries=0, timeout=model.REQUEST_SECONDS)

    async def answer(self, request: Request, on_text: OnText) -> Answer:
        body = await wire.anthropic_body(self._name, request, cached=wire.anthropic_caches())
        try:
            return await self._stream(body, request.turn, on_text)
        except anthropic.APIStatusError as error:
            raise model.from_status(
                error.status_code, error.message, error.response.headers, "ANTHROPIC_API_KEY"
            ) from error
        except (anthropic.APIConnectionError, httpx2.RequestError) as error:
            raise Transient(f"cannot reach the model's server at {self._client.base_url.host}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Transient(f"the model's server sent something that is no reply: {error!r}") from error

    async def _stream(self, body: dict[str, Any], turn: int | None, on_text: OnText) -> Answer:
        blocks: dict[int, dict[str, Any]] = {}
        inputs: dict[int, str] = {}
        usage: dict[str, Any] = {}
        stop_reason, complete = None, False
        stream = await self._client.post(
            "/v1/messages", body=body, cast_to=object, stream=True, stream_cls=anthropic.AsyncStream[Any]
        )
        async with stream:
            async for event in stream:
                match event.get("type"):
                    case "message_start":
                        usage = event["message"].get("usage") or {}
                    case "content_block_start":
                        blocks[event["index"]] = event["content_block"]
                    case "content_block_delta" if event["delta"]["type"] == "input_json_delta":
                        inputs[event["index"]] = inputs.get(event["index"], "") + event["delta"]["partial_json"]
                    case "content_block_delta":
                        _extend(blocks[event["index"]], event["delta"])
                        if event["delta"]["type"] == "text_delta":
                            await on_text(event["delta"]["text"])
                    case "message_delta":
                        stop_reason = event["delta"].get("stop_reason")
                        usage |= {name: value for name, value in (event.get("usage") or {}).items() if value}
                    case "message_stop":
                        complete = True
        if not complete:
            raise Transient("the model's reply broke off before its end")
        calls: list[ToolCall] = []
        for index, block in blocks.items():
            if inputs.get(index):
                with suppress(ValueError, RecursionError):  # the model is told, and the block gets other arguments
                    block["input"] = json.loads(inputs[index])
            if block.get("type") == "tool_use":
                block["id"] = model.unique_id(block.get("id"), calls, turn)
                calls.append(ToolCall(block["id"], str(block.get("name")), inputs.get(index) or block.get("input", {})))
        text = "".join(block.get("text", "") for block in blocks.values() if block.get("type") == "text")
        counted = Usage(sum(model.count(usage.get(n)) for n in _INPUT_COUNTS), model.count(usage.get("output_tokens")))
        cut_short = stop_reason in ("max_tokens", "model_context_window_exceeded", "pause_turn")
        return Answer(text, calls, list(blocks.values()), counted, cut_short, wire.digest(body))


def _extend(block: dict[str, Any], delta: dict[str, Any]) -> None:
    for key, part in delta.items():
        if key == "citation":
            block["citations"] = [*(block.get("citations") or ()), part]
        elif key != "type":
            block[key] = (block.get(key) or "") + part if isinstance(part, str) else part
