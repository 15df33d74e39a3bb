"""Every tool of a run as an operation on the ledger.

The framework's own durable toolsets turn a timeout into a `ModelRetry` before an engine sees it, and pass over toolsets
that they do not know. So this wraps them all itself, and borrows only the codec.
"""

import json
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_ai import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    ModelRetry,
    PrefixedToolset,
    RenamedToolset,
    RunContext,
    ToolDefinition,
    WrapperToolset,
)
from pydantic_ai._enqueue import unit_bodies_run_here
from pydantic_ai.durable_exec import JSON_CODEC, CallToolResult, durable_unit_scope
from pydantic_ai.durable_exec._toolset import (
    apply_unit_side_effects,
    record_tool_call_result,
    tool_call_side_effects,
    unwrap_tool_call_result,
)
from pydantic_ai.exceptions import RunCancelled, ToolFailed
from pydantic_ai.toolsets import DynamicToolset, ToolsetTool

from deadreckon.adapters import ledgered
from deadreckon.adapters.ledgered import UNFIT, Matching
from deadreckon.adapters.odd_text import escaped
from deadreckon.adapters.pydantic_ai.run_names import RunNames, delegating_call
from deadreckon.errors import describe
from deadreckon.tools.arguments import fields_of
from deadreckon.tools.definition import Rejected, Tool, Uncertain

_ENVELOPE = "pydantic_ai_v1"
"""The one key of a receipt that holds more than a return value."""
_DID_NOT_RUN = frozenset({"approval_required", "model_retry", "tool_failed", "validation_error"})


class Declared:
    """The tools that an agent has, whether or not it offers them at this step."""

    def __init__(self, ctx: RunContext[Any]) -> None:
        self._ctx = ctx
        self.may_grow = False
        """Whether a function makes a toolset anew at each step."""

    async def names(self, toolset: AbstractToolset[Any]) -> set[str]:
        """As the model would call them."""
        match toolset:
            case CombinedToolset():
                return {name for each in toolset.toolsets for name in await self.names(each)}
            case PrefixedToolset():
                return {f"{toolset.prefix}_{name}" for name in await self.names(toolset.wrapped)}
            case RenamedToolset():
                renamed = {old: new for new, old in toolset.name_map.items()}
                return {renamed.get(name, name) for name in await self.names(toolset.wrapped)}
            case WrapperToolset():
                return await self.names(toolset.wrapped)
            case FunctionToolset():
                return set(toolset.tools)
            case DynamicToolset():
                self.may_grow |= toolset.per_run_step
                return set() if toolset._toolset is None else await self.names(toolset._toolset)
        return set(await toolset.get_tools(self._ctx))


def _hides_an_error(signal: BaseException) -> bool:
    """A timeout, a lost connection and an MCP server's exception all come as a request to try again."""
    if (cause := signal.__cause__ or signal.__context__) is not None:
        return not isinstance(cause, Rejected)
    frames = traceback.walk_tb(signal.__traceback__)
    return any(frame.f_globals.get("__name__") == "pydantic_ai.mcp" for frame, _ in frames)


async def _doubting(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except (ModelRetry, ToolFailed, ValidationError, RunCancelled) as error:
        if isinstance(error, ValidationError | RunCancelled) or _hides_an_error(error):
            raise Uncertain(describe(error)) from error
        raise


def _receipt(payload: dict[str, Any]) -> Any:
    """The plain return value where that says it all, as a lookup gives it and an undo takes it."""
    value = payload.get("result")
    return value if payload == _returned(value) and not _is_envelope(value) else {_ENVELOPE: payload}


def _returned(value: object) -> dict[str, Any]:
    return {"kind": "tool_return", "result": value, "content_file_digests": []}


def _is_envelope(receipt: object) -> bool:
    return isinstance(receipt, dict) and receipt.keys() == {_ENVELOPE}


def _by_parameter(schema: dict[str, Any], validated: dict[str, Any]) -> dict[str, Any]:
    """The fields of a function's only argument are the tool's parameters."""
    match list(validated.items()):
        case [(name, BaseModel() as only)] if name not in schema["properties"]:
            return {field.keys[0]: field.value for field in fields_of(only) or () if field.keys}
    return validated


def _kept_defaults(
    tool: ToolsetTool[Any], ctx: RunContext[Any], sent: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """What the ledger gives beyond what the model sent, as the function takes it. The rest stays as hooks left it."""
    if given == (own := ledgered.split_repeat(sent)[0]):
        return {}
    validate = partial(tool.args_validator.validate_json, context=ctx.validation_context)
    try:
        now, first = validate(json.dumps(own)), validate(json.dumps(ledgered.split_repeat(given)[0]))
    except ValidationError as error:
        raise Rejected(f"{UNFIT}: {error}") from error
    return {name: value for name, value in first.items() if name not in now or repr(now[name]) != repr(value)}


@dataclass
class LedgeredToolset(WrapperToolset[Any]):
    matching: Matching
    handed_over: Mapping[str, Tool[..., Any]]
    is_ledgered: Callable[[ToolDefinition], bool]
    guard: Callable[[RunContext[Any]], AbstractContextManager[RunContext[Any]]]
    """Refuses, inside a tool, what a later run could not repeat."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        await self._match(ctx, tools)
        return {name: replace(tool, tool_def=self._with_repeat(tool.tool_def)) for name, tool in tools.items()}

    async def _match(self, ctx: RunContext[Any], tools: Mapping[str, ToolsetTool[Any]]) -> None:
        for name, tool in tools.items():
            if not self.is_ledgered(tool.tool_def):
                self.matching.cannot_bind(name, "is off the ledger, being deferred to the program or durable=False")
        self.matching.found(*tools)
        if not self.matching.unmatched:
            return
        declared = Declared(ctx)
        # With a tool under a name that we cannot trace, one that seems hidden may only be renamed.
        if (names := await declared.names(self.wrapped)) >= tools.keys() - self.matching.contracts.keys():
            self.matching.found(*names)
        hosted = ctx.root_capability.get_native_tools() if ctx.root_capability else ()
        # A hosted tool may run in this very turn. Every agent has the one that only searches its tools.
        if not declared.may_grow or any(getattr(each, "kind", None) != "tool_search" for each in hosted):
            self.matching.check()

    async def __aexit__(self, *args: Any) -> bool | None:
        handled = await super().__aexit__(*args)
        if args[0] is None:
            self.matching.check()
        return handled

    def _with_repeat(self, definition: ToolDefinition) -> ToolDefinition:
        if not self.is_ledgered(definition):
            return definition
        name = definition.name
        ours = self.handed_over.get(name) or ledgered.tool_for(name, dict, self.matching.contracts)
        schema = ledgered.schema_for(ours, definition.parameters_json_schema, strict=bool(definition.strict))
        return replace(definition, parameters_json_schema=schema)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        self.matching.before_call(name)
        if not self.is_ledgered(tool.tool_def):
            token = delegating_call.set(RunNames().place(ctx))
            try:
                return await super().call_tool(name, tool_args, ctx, tool)
            finally:
                delegating_call.reset(token)

        run_names = RunNames()
        task, call_name = run_names.task, run_names.take(run_names.place(ctx) + name)
        signal_name = f"{call_name}/signal"

        async def attempt(given: dict[str, Any]) -> Any:
            values = tool_args | _kept_defaults(tool, ctx, arguments, given)
            with durable_unit_scope(), self.guard(ctx) as guarded:
                call = self.wrapped.call_tool(name, values, guarded, tool)
                result = await record_tool_call_result(_doubting(call) if ours.contract.effect == "external" else call)
            payload = JSON_CODEC.dump(CallToolResult, escaped(result))
            if payload["kind"] in _DID_NOT_RUN:
                await task.record(signal_name, payload)
                raise Rejected(payload.get("message") or payload["kind"].replace("_", " "))
            return _receipt(payload)

        schema = tool.tool_def.parameters_json_schema
        schema = schema | {"properties": ledgered.split_repeat(schema.get("properties", {}))[0]}
        # As the model sent them: validation may fill in defaults that differ from run to run.
        arguments = ctx._tool_call.args_as_dict() if ctx._tool_call else tool_args
        validated, contracts = _by_parameter(schema, tool_args), self.matching.contracts
        ours = self.handed_over.get(name) or ledgered.tool_for(name, attempt, contracts, schema, validated)
        with unit_bodies_run_here() as run_here:
            outcome = await ledgered.perform(task, call_name, ours, arguments)
        if outcome.failed:
            if (payload := await task.recall(signal_name)) is None:
                raise ToolFailed(outcome.text)
        elif _is_envelope(outcome.value):
            payload = outcome.value[_ENVELOPE]
        else:
            payload = _returned(outcome.value)
        result = JSON_CODEC.load(CallToolResult, payload)
        await apply_unit_side_effects(ctx, tool_call_side_effects(result), run_here=run_here)
        return unwrap_tool_call_result(result)
