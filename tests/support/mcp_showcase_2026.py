"""`mcp_showcase`, with what the conformance suite asks of a server for 2026-07-28. It prints its URL."""

import socket
import warnings

import anyio
import mcp_showcase as showcase
import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import PromptsListChanged, ToolsListChanged


def form(field, kind="string"):
    schema = {"type": "object", "properties": {field: {"type": kind}}, "required": [field]}
    return {"method": "elicitation/create", "params": {"message": f"{field}?", "requestedSchema": schema}}


SAMPLE = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": showcase.text("a question")}], "maxTokens": 100},
}
ROOTS = {"method": "roots/list", "params": {}}
ASKS = "test_input_required_result_"
ROUNDS = {
    f"{ASKS}elicitation": [{"user_name": form("name")}],
    f"{ASKS}sampling": [{"capital_question": SAMPLE}],
    f"{ASKS}list_roots": [{"client_roots": ROOTS}],
    f"{ASKS}request_state": [{"confirm": form("ok", "boolean")}],
    f"{ASKS}tampered_state": [{"confirm": form("ok", "boolean")}],
    f"{ASKS}multiple_inputs": [{"user_name": form("name"), "greeting": SAMPLE, "client_roots": ROOTS}],
    f"{ASKS}multi_round": [{"step1": form("name")}, {"step2": form("color")}],
    f"{ASKS}capabilities": [{"capital_question": SAMPLE}],
    "test_streaming_elicitation": [{"user_name": form("name")}],
}
CHANGES = {"test_trigger_tool_change": ToolsListChanged(), "test_trigger_prompt_change": PromptsListChanged()}
HEADER_SCHEMA = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
KEYWORDS = {
    "$defs": {"address": showcase.ADDRESS | {"$anchor": "addressDef"}},
    "allOf": [{"anyOf": [{"required": ["name"]}, {"required": ["address"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["name"]},
    "else": {"maxProperties": 1},
}
bus = InMemorySubscriptionBus()


def still_needed(params, rounds):
    if (state := params.request_state or "0") not in map(str, range(len(rounds))):
        raise MCPError(types.INVALID_PARAMS, "that is not our state")
    at = int(state) + (rounds[int(state)].keys() <= (params.input_responses or {}).keys())
    if at == len(rounds):
        return None
    return types.InputRequiredResult.model_validate({"inputRequests": rounds[at], "requestState": str(at)})


async def list_tools(context, params):
    more = [*ROUNDS, *CHANGES, "test_missing_capability", "test_logging_tool"]
    schemas = dict.fromkeys(more, showcase.OPEN_SCHEMA) | {"test_header": HEADER_SCHEMA}
    listed = (await showcase.list_tools(context, params))["tools"]
    for tool in listed:
        tool["inputSchema"] = tool["inputSchema"] | (KEYWORDS if tool["name"] == "json_schema_2020_12_tool" else {})
    return {"tools": listed + [{"name": n, "description": n, "inputSchema": each} for n, each in schemas.items()]}


async def call_tool(context, params):
    name = params.name
    if name in ROUNDS:
        return still_needed(params, ROUNDS[name]) or {"content": [showcase.text("Hello, Alice! state-ok")]}
    if name == "test_missing_capability" and context.session.client_capabilities.sampling is None:
        required = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "it needs sampling", required)
    if name in CHANGES:
        await bus.publish(CHANGES[name])
    if name == "test_logging_tool":
        await context.session.send_log_message("info", "at work")
    return await showcase.call_tool(context, params)


async def list_prompts(context, params):
    listed = (await showcase.list_prompts(context, params))["prompts"]
    return {"prompts": [*listed, {"name": f"{ASKS}prompt", "description": "It asks."}]}


async def get_prompt(context, params):
    if params.name != f"{ASKS}prompt":
        return await showcase.get_prompt(context, params)
    done = {"messages": [{"role": "user", "content": showcase.text("with context")}]}
    return still_needed(params, [{"user_context": form("context")}]) or done


async def read_resource(context, params):
    try:
        return await showcase.read_resource(context, params)
    except MCPError as error:
        raise MCPError(error.code, error.message, {"uri": params.uri}) from None


async def list_templates(_, __):
    return {"resourceTemplates": []}


def typed(handler, model):
    """The SDK's classes add the result type and the cache fields."""

    async def handle(context, params):
        result = await handler(context, params)
        return model.model_validate(result) if isinstance(result, dict) else result

    return handle


async def main():
    warnings.simplefilter("ignore")  # logging is deprecated
    server = Server(
        "showcase",
        version="1",
        on_list_tools=typed(list_tools, types.ListToolsResult),
        on_call_tool=typed(call_tool, types.CallToolResult),
        on_list_resources=typed(showcase.list_resources, types.ListResourcesResult),
        on_list_resource_templates=typed(list_templates, types.ListResourceTemplatesResult),
        on_read_resource=typed(read_resource, types.ReadResourceResult),
        on_list_prompts=typed(list_prompts, types.ListPromptsResult),
        on_get_prompt=typed(get_prompt, types.GetPromptResult),
        on_completion=typed(showcase.complete, types.CompleteResult),
        on_subscriptions_listen=ListenHandler(bus),
    )
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    await uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).serve([listener])


if __name__ == "__main__":
    anyio.run(main)
