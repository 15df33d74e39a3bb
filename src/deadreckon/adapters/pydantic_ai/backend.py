"""Model requests as turns, and the durable operations of other capabilities as steps."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import ModelResponse, ToolCallPart
from pydantic_ai.durable_exec import (
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    EventStreamHandlerParams,
    JournalOperationNamer,
    ModelRequestId,
    durable_unit_scope,
)

from deadreckon.adapters.odd_text import escaped
from deadreckon.adapters.pydantic_ai.journal import Journal

_MISSING = object()


def _keep_arguments(response: ModelResponse) -> None:
    """Spelled out in a dict, a lone surrogate would reach the tool as other text. In JSON it stays what it was."""
    for part in response.parts:
        if isinstance(part, ToolCallPart) and isinstance(part.args, dict) and escaped(part.args) is not part.args:
            part.args = json.dumps(part.args)


@dataclass
class _Recorded:
    operation: DurableOperation[Any, Any, Any]
    unit: str

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        journal, identity = Journal(), self.operation.operation_id
        place = journal.place(params.run_context)
        if isinstance(identity, ModelRequestId):
            payload = await self._turn(journal, f"{place}turn", params)
            if not identity.streaming:  # it may have been recorded by a run that streamed
                payload = payload.get("response", payload)
        elif isinstance(identity, CapabilityOperationId):
            payload = await journal.task.step(journal.take(place + self.unit), self._execute, params)
        else:
            if isinstance(params, EventStreamHandlerParams):  # those of parallel calls come in any order
                place += f"{params.event.event_kind}/{getattr(params.event, 'tool_call_id', '')}/"
            name = journal.take(place + self.unit)
            if (payload := await journal.task.recall(name, _MISSING)) is _MISSING:
                payload = await journal.task.record(name, await self._execute(params))
        return self.operation.result_codec.load(payload)

    async def _execute(self, params: object) -> Any:
        with durable_unit_scope():
            result = await self.operation.handler(params)
            if isinstance(response := getattr(result, "response", result), ModelResponse):
                _keep_arguments(response)
            return self.operation.result_codec.dump(escaped(result))

    async def _turn(self, journal: Journal, stem: str, params: Any) -> Any:
        name = journal.take(stem)
        if (payload := await journal.task.recall(name, kind="turn")) is not None:
            return payload
        asked = {key: escaped(getattr(params, key)) for key in ("messages", "model_request_parameters")}
        try:
            payload = await self._execute(replace(params, **asked))
        except BaseException:
            # A fallback's answer takes this name, so that a later run does not ask the first model again.
            journal.give_back(stem)
            raise
        usage = payload.get("response", payload)["usage"]
        tokens = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
        return await journal.task.record(name, payload, kind="turn", tokens=tokens)


class Backend(DurableOperationBackend[None]):
    def __init__(self, agent: str) -> None:
        self._namer = JournalOperationNamer(agent)

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> _Recorded:
        return _Recorded(operation, self._namer.operation_name(operation.operation_id))

    def config_for_tool(self, operation: object, *, tool: object | None, tool_name: str) -> None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()
