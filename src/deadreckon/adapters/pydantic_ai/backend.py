"""Model requests as turns, and the durable operations of other capabilities as steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai.durable_exec import (
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    EventStreamHandlerParams,
    JournalOperationNamer,
    ModelRequestId,
    durable_unit_scope,
)

from deadreckon.adapters.pydantic_ai.journal import Journal

_MISSING = object()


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
            return self.operation.result_codec.dump(await self.operation.handler(params))

    async def _turn(self, journal: Journal, stem: str, params: object) -> Any:
        name = journal.take(stem)
        if (payload := await journal.task.recall(name)) is not None:
            return payload
        try:
            payload = await self._execute(params)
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
