"""A model that is asked each turn once."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, nullcontext, suppress
from typing import Any, cast

from agents import Model, ModelProvider, ModelResponse, ModelSettings
from agents.items import TResponseOutputItem, TResponseStreamEvent
from agents.usage import deserialize_usage, serialize_usage
from openai.types.responses import Response, ResponseCompletedEvent, ResponseOutputItemDoneEvent, ResponseTextDeltaEvent

from deadreckon.adapters.ledgered import VERSION, checked_version, taking_turn
from deadreckon.adapters.odd_text import escaped
from deadreckon.adapters.openai_agents.scope import Scope, current_scope

Turn = dict[str, Any]


def _next_name(scope: Scope) -> str:
    return f"{scope.path}/turn-{scope.turns + 1}"


def _sendable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The instructions and the input come first, or by name."""
    texts = {key: escaped(kwargs[key]) for key in ("system_instructions", "input") if key in kwargs}
    return (*escaped(args[:2]), *args[2:]), kwargs | texts


async def _recall(scope: Scope) -> Turn | None:
    await scope.check_start()
    return cast(Turn | None, await scope.task.recall(_next_name(scope), kind="turn"))


async def _record(scope: Scope, output: Sequence[TResponseOutputItem], usage: dict[str, Any], id: str | None) -> Turn:
    items = [escaped(item).to_dict(mode="json", warnings=False) for item in output]
    turn = {"version": VERSION, "id": id, "output": items, "usage": usage}
    tokens = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
    return cast(Turn, await scope.task.record(_next_name(scope), turn, kind="turn", tokens=tokens))


def _readable(scope: Scope, item: dict[str, Any]) -> dict[str, Any]:
    """The SDK fails on a lone surrogate in a call's arguments, before a tool could refuse them."""
    if item.get("type") == "function_call":
        with suppress(ValueError, RecursionError):
            if (spelled_out := escaped(arguments := json.loads(item["arguments"]))) is not arguments:
                scope.as_sent[item["call_id"]] = item["arguments"]
                return item | {"arguments": json.dumps(spelled_out)}
    return item


def _take(scope: Scope, turn: Turn) -> Response:
    """Only an answer moves the count on, so that a retry has the name of the try before it."""
    checked_version(_next_name(scope), turn)
    scope.turns, scope.as_sent = scope.turns + 1, {}
    output = [_readable(scope, item) for item in turn["output"]]
    usage = deserialize_usage(turn["usage"])
    counts = {name: getattr(usage, name) for name in ("input_tokens", "output_tokens", "total_tokens")}
    details = {name: getattr(usage, name).to_dict() for name in ("input_tokens_details", "output_tokens_details")}
    # `construct` is how the SDK reads a reply: it keeps fields that it does not know.
    fields: dict[str, Any] = {"id": turn["id"], "output": output, "usage": counts | details}
    return Response.construct(**fields, object="response", status="completed")


def _replayed(response: Response) -> Iterator[TResponseStreamEvent]:
    """Each text comes as one delta."""
    for index, item in enumerate(response.output):
        where: dict[str, Any] = {"output_index": index, "sequence_number": 0}
        for position, part in enumerate(item.content if item.type == "message" else ()):
            if part.type == "output_text":
                place: dict[str, Any] = where | {"item_id": item.id, "content_index": position, "logprobs": []}
                yield ResponseTextDeltaEvent.construct(type="response.output_text.delta", delta=part.text, **place)
        yield ResponseOutputItemDoneEvent.construct(type="response.output_item.done", item=item, **where)
    yield ResponseCompletedEvent.construct(type="response.completed", response=response, sequence_number=0)


class RecordedModel(Model):
    def __init__(self, inner: Model) -> None:
        self.inner: Model = inner.inner if isinstance(inner, RecordedModel) else inner

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        if (scope := current_scope()) is None:
            return await self.inner.get_response(*args, **kwargs)
        live = None
        with taking_turn(scope.task):
            if (turn := await _recall(scope)) is None:
                args, kwargs = _sendable(args, kwargs)
                live = await self.inner.get_response(*args, **kwargs)
                turn = await _record(scope, live.output, serialize_usage(live.usage), live.response_id)
        extras = (live.request_id, live.raw_usage) if live else ()
        return ModelResponse(_take(scope, turn).output, deserialize_usage(turn["usage"]), turn["id"], *extras)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        scope = current_scope()
        with nullcontext() if scope is None else taking_turn(scope.task):
            async with aclosing(self._events(scope, args, kwargs)) as events:
                async for event in events:
                    yield event

    async def _events(
        self, scope: Scope | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AsyncGenerator[TResponseStreamEvent]:
        if scope is not None and (turn := await _recall(scope)) is not None:
            for event in _replayed(_take(scope, turn)):
                yield event
            return
        if scope is not None:
            args, kwargs = _sendable(args, kwargs)
        done = []
        stream = cast(AsyncGenerator[TResponseStreamEvent], self.inner.stream_response(*args, **kwargs))
        async with aclosing(stream):
            async for event in stream:
                if isinstance(event, ResponseOutputItemDoneEvent):
                    done.append(event.item)
                elif isinstance(event, ResponseCompletedEvent) and scope is not None:
                    live = event.response
                    usage = {"requests": 1} | (live.usage.to_dict(mode="json") if live.usage else {})
                    # Some providers leave the items out of the last event.
                    live.output = _take(scope, await _record(scope, live.output or done, usage, live.id)).output
                yield event

    def get_default_model_settings(self) -> ModelSettings | None:
        return self.inner.get_default_model_settings()

    def _get_request_settings(self, *args: Any, **kwargs: Any) -> ModelSettings:
        return self.inner._get_request_settings(*args, **kwargs)

    def get_retry_advice(self, request: Any) -> Any:
        return self.inner.get_retry_advice(request)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self.inner._cleanup_on_run_end(owner)

    async def close(self) -> None:
        await self.inner.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


class RecordedProvider(ModelProvider):
    def __init__(self, inner: ModelProvider, *, owned: bool) -> None:
        self._inner, self._owned = inner, owned

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(self._inner.get_model(model_name))

    async def release(self) -> None:
        """The SDK closes a provider that it made for one run, but takes this one for the user's."""
        if self._owned:
            await self._inner.aclose()


def recorded(model: str | Model | None) -> str | Model | None:
    """A name is left to the provider."""
    return RecordedModel(model) if isinstance(model, Model) else model
