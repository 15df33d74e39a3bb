"""The SDK's tools on the ledger, and a block's contracts held against every tool that a run could reach."""

import copy
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, ModelBehaviorError
from agents import tool as sdk
from agents._run_state_agent_identity import _iter_agent_graph
from agents.tool_context import ToolContext

from deadreckon.adapters import ledgered
from deadreckon.adapters.ledgered import HAS_ITS_OWN, Matching
from deadreckon.adapters.odd_text import escaped
from deadreckon.adapters.openai_agents.scope import Scope
from deadreckon.client.bridge import inside_tool
from deadreckon.errors import UsageError
from deadreckon.tools.definition import Tool, Uncertain

_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.HostedMCPTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


class Ours:
    """Stands for a deadreckon tool in the SDK's list, until a run puts it on the ledger."""

    def __init__(self, tool: Tool[..., Any]) -> None:
        self.tool = tool

    async def __call__(self, context: ToolContext[Any], arguments: str) -> Any:
        raise UsageError(f"{self.tool.name} is a deadreckon tool, so its agent runs only inside `with durable(task):`")


def as_function_tool(tool: Tool[..., Any]) -> FunctionTool:
    """A deadreckon tool, for an agent's `tools`."""
    definition = tool.definition
    return FunctionTool(tool.name, definition.description, definition.parameters, Ours(tool), strict_json_schema=False)


def is_agent(tool: FunctionTool) -> bool:
    origin = sdk.get_function_tool_origin(tool)
    return origin is not None and origin.type == agents.ToolOriginType.AGENT_AS_TOOL


def on_the_ledger(scope: Scope, tool: agents.Tool) -> agents.Tool:
    if isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and tool.executor is None):
        scope.matching.check()  # it may run in this very turn
        return tool
    if not isinstance(tool, FunctionTool):
        raise UsageError(f"a {type(tool).__name__} would act outside the ledger. Offer it as a function tool.")
    if tool.needs_approval is not False:
        raise UsageError(
            f"{tool.name} has needs_approval, whose answer a crash would lose. "
            f'Drop that, and pass contracts={{"{tool.qualified_name}": {{"approval": True}}}} to durable.'
        )
    inner, outer = _raising(tool), _raising(tool)
    if is_agent(tool):
        outer.on_invoke_tool = _nested(scope, inner)
        return outer
    if tool._mcp_server_ref is not None:
        _raise_error_results(tool._mcp_server_ref())
    name, schema, contracts = tool.qualified_name, tool.params_json_schema, dict(scope.matching.contracts)
    if tool.timeout_seconds and isinstance(terms := contracts.get(name, {}), Mapping):
        contracts[name] = {"timeout": tool.timeout_seconds, **terms}

    def ours(context: Any, validated: object = None) -> Tool[..., Any]:
        if isinstance(inner.on_invoke_tool, Ours):
            return inner.on_invoke_tool.tool
        return ledgered.tool_for(name, lambda given: _invoke(inner, context, given), contracts, schema, validated)

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        scope.matching.before_call(name)
        try:
            arguments, validated = _checked_arguments(inner, scope.as_sent.get(context.tool_call_id, text))
        except ModelBehaviorError as error:
            return _instead_of_a_result(context, f"Not run: {error}")
        outcome = await ledgered.perform(scope.task, _call_name(scope, context), ours(context, validated), arguments)
        return outcome.value if outcome.confirmed else _instead_of_a_result(context, outcome.text)

    if not isinstance(inner.on_invoke_tool, Ours):
        outer.params_json_schema = ledgered.schema_for(ours(None), schema, strict=tool.strict_json_schema)
    outer.on_invoke_tool = invoke
    return outer


def _raising(tool: FunctionTool) -> FunctionTool:
    """The SDK turns an exception or a timeout into text, which would be recorded as a receipt."""
    copied = sdk.set_function_tool_failure_error_function(copy.copy(tool), None)
    copied.timeout_seconds = None
    return copied


def _call_name(scope: Scope, context: ToolContext[Any]) -> str:
    """The id comes from a recorded turn, so it is the same in every run."""
    return f"{scope.path}/turn-{scope.turns}/{ledgered.ledger_name(context.tool_call_id)}"


def _checked_arguments(tool: FunctionTool, text: str) -> tuple[dict[str, Any], object]:
    """As sent and as validated. Before the attempt, since an exception inside it would leave the outcome unknown."""
    arguments = sdk._parse_function_tool_json_input(tool_name=tool.name, input_json=text)
    own, invoker = json.dumps(ledgered.split_repeat(arguments)[0]), tool.on_invoke_tool
    if hasattr(invoker, "prepare_arguments") and (prepared := invoker.prepare_arguments(own, tool.name)):
        prepared.owner(own, tool.name)  # a decorated tool's own check, whose error `prepare_arguments` hides
        model = inspect.getclosurevars(prepared.owner).nonlocals["schema"].params_pydantic_model
        return arguments, model.model_validate(json.loads(own))
    return arguments, None


async def _invoke(tool: FunctionTool, context: ToolContext[Any], arguments: dict[str, Any]) -> Any:
    result = await sdk._invoke_function_tool_with_metadata(
        function_tool=tool, context=context, arguments=json.dumps(arguments)
    )
    if result.is_sdk_generated_error:  # of a decorated tool that this one calls
        raise Uncertain(result.output)
    return result.output


def _instead_of_a_result(context: ToolContext[Any], text: str) -> str:
    setattr(context, sdk._DEFAULT_FAILURE_HANDLED_ATTR, True)  # so that it need not fit the tool's output schema
    return escaped(text)


def _nested(scope: Scope, tool: FunctionTool) -> Callable[[ToolContext[Any], str], Awaitable[Any]]:
    """An agent as a tool is no operation. Its run has turns and calls of its own, under the name of this call."""

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        child = scope.child(_call_name(scope, context))
        try:
            with child.entered():
                return await tool.on_invoke_tool(context, text)
        except ModelBehaviorError as error:
            if child.children:
                raise
            return _instead_of_a_result(context, f"Not run: {error}")

    return invoke


def _raise_error_results(server: Any) -> None:
    """The SDK drops MCP's `isError`. Only the server object sees it, so that is changed, for ledgered calls alone."""
    if getattr(server, "max_retry_attempts", 0):
        raise UsageError(f"the MCP server {server.name} would send a call twice. Drop its max_retry_attempts.")
    call_tool = server.call_tool

    async def raising(*args: Any, **kwargs: Any) -> Any:
        result = await call_tool(*args, **kwargs)
        if inside_tool.get() is not None and result.model_dump(by_alias=True).get("isError"):
            raise Uncertain(" ".join(item.text for item in result.content if item.type == "text"))
        return result

    if getattr(call_tool, "__code__", None) is not raising.__code__:
        server.call_tool = raising


def _match_tools(matching: Matching, tools: Iterable[agents.Tool]) -> None:
    for tool in tools:
        if not isinstance(tool, FunctionTool):
            matching.cannot_bind(tool.name, "does not run on the ledger. Offer it as a function tool")
        elif is_agent(tool):
            matching.cannot_bind(tool.qualified_name, "is an agent. Give contracts to that agent's own tools")
        elif isinstance(tool.on_invoke_tool, Ours):
            matching.cannot_bind(tool.qualified_name, HAS_ITS_OWN)
        else:
            matching.found(tool.qualified_name)


def match_graph(matching: Matching, root: Agent[Any]) -> None:
    """Through handoffs and agents as tools. A tool that is not enabled now counts too."""
    for agent in _iter_agent_graph(root):
        _match_tools(matching, agent.tools)
        for target in agent.handoffs:
            name = target.tool_name if isinstance(target, Handoff) else Handoff.default_tool_name(target)
            matching.cannot_bind(name, "is a handoff. Give contracts to the next agent's own tools")


async def match_agent(matching: Matching, root: Agent[Any], tools: Iterable[agents.Tool], context: Any) -> None:
    """The tools of this turn, and if need be those of the agents that may come later, with their MCP servers'."""
    _match_tools(matching, tools)
    if matching.unmatched:  # a handoff may have chosen an agent that it did not declare
        match_graph(matching, root)
        for agent in _iter_agent_graph(root):
            if matching.unmatched and agent is not root:
                _match_tools(matching, await agent.get_mcp_tools(context))


def refuse_unapproved(matching: Matching, tools: Iterable[agents.Tool]) -> None:
    """For an agent that runs inside a tool, where no contract applies."""
    for tool in tools:
        name = tool.qualified_name if isinstance(tool, FunctionTool) else tool.name
        if name in matching.need_approval:
            raise UsageError(
                f"{name} needs approval, but its agent runs inside a tool, where nothing is recorded or approved. "
                "Offer that agent with agent.as_tool(...), or hand off to it."
            )
        matching.before_call(name)
