"""The capability that a user adds to an agent."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import pydantic_ai
from pydantic_ai import (
    AbstractToolset,
    AgentRunResult,
    CombinedToolset,
    FunctionToolset,
    RunContext,
    ToolCallPart,
    ToolDefinition,
)
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, RawToolArgs, WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
)
from pydantic_ai.models import Model
from pydantic_core import from_json, to_json

from deadreckon.adapters import ledgered
from deadreckon.adapters.ledgered import HAS_ITS_OWN, VERSION, Matching, checked_version
from deadreckon.adapters.odd_text import escaped
from deadreckon.adapters.pydantic_ai.backend import Backend
from deadreckon.adapters.pydantic_ai.run_names import RunNames
from deadreckon.adapters.pydantic_ai.toolset import LedgeredToolset
from deadreckon.client.program.checks import checked_tool
from deadreckon.client.program.task_base import enclosing
from deadreckon.errors import UsageError
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.envelope import digest
from deadreckon.tools.definition import Tool


def _declaration(tool: Tool[..., Any]) -> pydantic_ai.Tool[Any]:
    """Shows a `@tool` to the model. The ledger runs it."""

    def refuse(**_: object) -> NoReturn:
        raise UsageError(f"{tool.name} needs a ledger. Run the agent in client.task(...), and not inside another tool.")

    schema = tool.definition.parameters
    own = ledgered.split_repeat(schema["properties"])[0]
    return pydantic_ai.Tool.from_schema(refuse, tool.name, tool.description, schema | {"properties": own})


class Durability(BaseDurabilityCapability[Any]):
    """Records the agent's turns and tool calls in the enclosing `client.task(...)`.

    Outside one it records nothing, and refuses to run an agent that has a tool which needs approval.
    `tools` are `@deadreckon.tool`s to give the agent, and `contracts` are for the tools that it has already.
    The other options are those of every durability capability.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="deadreckon",
        durable_unit_noun="operation",
        durable_container_noun="task",
        codec=JSON_CODEC,
        wrapped_toolset_kinds=frozenset(),  # LedgeredToolset takes them all
    )

    def __init__(
        self,
        *,
        tools: Iterable[Tool[..., Any]] = (),
        contracts: ledgered.Contracts | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._handed_over = {tool.name: tool for tool in map(checked_tool, tools)}
        matching = Matching(contracts)
        self._contracts, self._need_approval = matching.contracts, matching.need_approval
        for tool in self._handed_over.values():
            matching.cannot_bind(tool.name, HAS_ITS_OWN)
            if tool.contract.approval:
                self._need_approval.add(tool.name)
        self._toolset = FunctionToolset[Any](list(map(_declaration, self._handed_over.values())), id="deadreckon")

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"
        return super(Durability, named).for_agent(agent)

    def _bind_to_agent(self, agent: AbstractAgent[Any, Any]) -> None:
        """Toolsets need no registration, and so no ids."""

    @property
    def in_durable_context(self) -> bool:
        """What runs inside a tool, another agent included, is part of that tool's operation."""
        return enclosing.get() is not None and not self.in_durable_unit

    def _is_ledgered(self, definition: ToolDefinition) -> bool:
        """A tool of the kind "external" is run by the program, after the run has ended."""
        return self.in_durable_context and definition.durable is not False and definition.kind != "external"

    def get_durable_operation_backend(self) -> Backend:
        return Backend(self.name)

    def get_default_run_id(self) -> str | None:
        return RunNames().next_run_id(self.name) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        if self._handed_over:  # not by get_toolset, which is asked before this capability is bound and copied
            toolset = CombinedToolset([toolset, self._toolset])
        if not self.in_durable_context:
            return toolset
        matching = Matching(self._contracts)
        return LedgeredToolset(toolset, matching, self._handed_over, self._is_ledgered, self._tool_run_context_scope)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if self.in_durable_context:
            run_names, asked = RunNames(), digest(to_json(escaped(ctx.prompt), bytes_mode="base64"))
            # A run's first record gives the format of all the others.
            name, start = run_names.take(f"{run_names.place(ctx)}prompt"), {"version": VERSION, "prompt": asked}
            if checked_version(name, await run_names.task.record(name, start)) != start:
                raise UsageError(
                    f"the run {ctx.run_id} was recorded with another prompt. Get a prompt that changes from "
                    "task.step(...), and give a fixed run_id= to runs that do not always start in the same order."
                )
        elif self._need_approval:
            raise UsageError(
                f"{', '.join(sorted(self._need_approval))} needs approval, which only a task can give. Run the agent "
                "inside `with client.task(...)`. If another agent's tool runs it, mark that tool durable=False."
            )
        return await super().wrap_run(ctx, handler=handler)

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: RawToolArgs
    ) -> RawToolArgs:
        with suppress(ValueError, TypeError):  # validation tells the model what is wrong with its JSON
            parsed = from_json(args) if isinstance(args, str) else args
            if self._is_ledgered(tool_def) and isinstance(parsed, dict) and REPEAT_ARGUMENT in parsed:
                own = ledgered.split_repeat(parsed)[0]
                return to_json(own).decode() if isinstance(args, str) else own
        return args
