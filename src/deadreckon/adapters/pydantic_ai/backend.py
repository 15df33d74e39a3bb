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

from deadreckon.adapters.ledgered import taking_turn
from deadreckon.adapters.odd_text import escaped
from deadreckon.adapters.pydantic_ai.run_names import RunNames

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
        run_names, identity = RunNames(), self.operation.operation_id
        place = run_names.place(params.run_context)
        if isinstance(identity, ModelRequestId):
            with taking_turn(run_names.task):
                payload = await self._turn(run_names, f"{place}turn", params)
            if not identity.streaming:  # it may have been recorded by a run that streamed
                payload = payload.get("response", payload)
        elif isinstance(identity, CapabilityOperationId):
            payload = await run_names.task.step(run_names.take(place + self.unit), self._execute, params)
        else:
            if isinstance(params, EventStreamHandlerParams):  # those of parallel calls come in any order
                place += f"{params.event.event_kind}/{getattr(params.event, 'tool_call_id', '')}/"
            name = run_names.take(place + self.unit)
            if (payload := await run_names.task.recall(name, _MISSING)) is _MISSING:
                payload = await run_names.task.record(name, await self._execute(params))
        return self.operation.result_codec.load(payload)

    async def _execute(self, params: object) -> Any:
        with durable_unit_scope():
            result = await self.operation.handler(params)
            if isinstance(response := getattr(result, "response", result), ModelResponse):
                _keep_arguments(response)
            return self.operation.result_codec.dump(escaped(result))

    async def _turn(self, run_names: RunNames, stem: str, params: Any) -> Any:
        name = run_names.take(stem)
        if (payload := await run_names.task.recall(name, kind="turn")) is not None:
            return payload
        asked = {key: escaped(getattr(params, key)) for key in ("messages", "model_request_parameters")}
        try:
            payload = await self._execute(replace(params, **asked))
        except BaseException:
            # A fallback's answer takes this name, so that a later run does not ask the first model again.
            run_names.give_back(stem)
            raise
        usage = payload.get("response", payload)["usage"]
        tokens = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
        return await run_names.task.record(name, payload, kind="turn", tokens=tokens)


class Backend(DurableOperationBackend[None]):
    def __init__(self, agent: str) -> None:
        self._namer = JournalOperationNamer(agent)

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> _Recorded:
        return _Recorded(operation, self._namer.operation_name(operation.operation_id))

    def config_for_tool(self, operation: object, *, tool: object | None, tool_name: str) -> None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()
