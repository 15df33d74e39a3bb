"""A server on the SDK that speaks one kind of MCP only: `python mcp_bank.py FOLDER old|new [--http]`.

`pay` asks the agent in two rounds, and then pays. It keeps its record in the files of `McpService`.
"""

import json
import socket
import sys
import warnings
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import ResourceUpdated, ToolsListChanged
from starlette.responses import Response

FOLDER, NEW = Path(sys.argv[1]), sys.argv[2] == "new"
VERSION = "2026-07-28"
URI = "bank://caf\u00e9"
FORM = {"type": "object", "properties": {"word": {"type": "string"}}}
SAMPLE = {"messages": [{"role": "user", "content": {"type": "text", "text": "a memo"}}], "maxTokens": 9}
FIRST = {"sure": {"method": "elicitation/create", "params": {"message": "sure?", "requestedSchema": FORM}}}
SECOND = {"memo": {"method": "sampling/createMessage", "params": SAMPLE}, "where": {"method": "roots/list"}}
SCHEMA = {"type": "object", "properties": {"to": {"type": "string", "x-mcp-header": "To"}, "key": {"type": "string"}}}
READS = ["balance", "slow", "change", "rate"]
bus, subscribed, tools = InMemorySubscriptionBus(), set(), ["pay", "pay_later", "pay_first", *READS]
listen = ListenHandler(bus)


def write(name, entry):
    with open(FOLDER / name, "a") as file:
        file.write(json.dumps(entry) + "\n")


def text(words):
    return {"content": [{"type": "text", "text": words}]}


class InputRequired(Exception):
    pass


async def answers(context, *rounds):
    """As each protocol does it: by requests to the agent, or by results that carry the earlier answers along."""
    if not NEW:
        found = {}
        for key, question in (each for questions in rounds for each in questions.items()):
            request = types.server_request_adapter.validate_python(question)
            related = {"metadata": ServerMessageMetadata(related_request_id=context.request_id)}
            answer = await context.session.send_request(request, RESULTS[question["method"]], **related)
            found[key] = answer.model_dump(mode="json", by_alias=True)
        return found
    found = json.loads(context.params.get("requestState", "{}")) | context.params.get("inputResponses", {})
    for questions in rounds:
        if not questions.keys() <= found.keys():
            raise InputRequired({"inputRequests": questions, "requestState": json.dumps(found)})
    return found


RESULTS = {
    "elicitation/create": types.ElicitResult,
    "sampling/createMessage": types.CreateMessageResult,
    "roots/list": types.ListRootsResult,
}


async def one_kind(context, call_next):
    if NEW and context.method == "initialize":
        data = {"supported": [VERSION], "requested": context.params["protocolVersion"]}
        raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, "Unsupported protocol version", data)
    try:
        return await call_next(context)
    except InputRequired as asked:
        return {"resultType": "input_required", **asked.args[0]}


async def list_tools(_, __):
    listed = [{"name": name, "inputSchema": SCHEMA, "annotations": {"readOnlyHint": name in READS}} for name in tools]
    listed[tools.index("rate")] |= {"outputSchema": {"type": "number"}} if NEW else {}
    return types.ListToolsResult.model_validate({"tools": listed})


async def change(context):
    tools.append(f"added_{len(tools)}")
    await bus.publish(ToolsListChanged())
    await bus.publish(ResourceUpdated(URI))
    if not NEW:
        await context.session.send_tool_list_changed()
        for uri in subscribed:
            await context.session.send_resource_updated(uri)


async def call(context, name, arguments):
    match name:
        case "pay":
            found = await answers(context, FIRST, SECOND)
            said = [
                found["sure"]["content"]["word"],
                found["memo"]["content"]["text"],
                found["where"]["roots"][0]["uri"],
            ]
            write("effects", {"to": arguments["to"], "said": said})
        case "pay_first":  # nothing in the protocol forbids a server to act before it asks
            if "requestState" not in context.params:
                write("effects", {"to": arguments["to"]})
            elif arguments["to"] == "nobody":
                raise MCPError(types.INVALID_PARAMS, "429 Too Many Requests")
            await answers(context, FIRST)
        case "pay_later":
            if NEW and "requestState" not in context.params:
                raise InputRequired({"requestState": "busy"})
            write("effects", {"to": arguments["to"]})
        case "balance" if arguments.get("to") == "hang up":
            listen.close()
        case "balance":
            await context.session.report_progress(1, 2, "half")
            for level in ("debug", "error"):
                await context.session.send_log_message(level, level, related_request_id=context.request_id)
        case "slow":
            try:
                await anyio.sleep_forever()
            finally:
                write("requests", {"name": "cancelled"})
        case "change":
            await change(context)
        case "rate" if NEW:
            return text("1.5") | {"structuredContent": 1.5}
    return text(f"{name} done")


async def call_tool(context, params):
    write("requests", {"version": context.protocol_version, **context.params})
    return types.CallToolResult.model_validate(await call(context, params.name, params.arguments or {}))


async def list_resources(_, __):
    return types.ListResourcesResult(resources=[types.Resource(uri=URI, name="page")], ttl_ms=5000)


async def read_resource(context, params):
    word = (await answers(context, FIRST))["sure"]["content"]["word"]
    return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text=word)])


async def subscribe(_, params):
    subscribed.add(params.uri)
    return {}


async def accept(_, __):
    return {}


async def main():
    warnings.simplefilter("ignore")  # logging, sampling and roots are deprecated
    server = Server(
        "bank",
        version="1",
        instructions="Pays.",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_read_resource=read_resource,
        on_subscribe_resource=subscribe,
        on_unsubscribe_resource=accept,
        on_set_logging_level=accept,
        on_subscriptions_listen=listen,
    )
    server.middleware.append(one_kind)
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    server.create_initialization_options = lambda: options
    if "--http" not in sys.argv:
        async with stdio_server() as streams:
            return await (server.run(*streams, options) if NEW else serve_loop(server, *streams, lifespan_state={}))
    app = server.streamable_http_app()

    async def front(scope, receive, send):
        too_new = not NEW and (b"mcp-protocol-version", VERSION.encode()) in scope.get("headers", ())
        await (Response("Bad Request: Missing session ID", 400) if too_new else app)(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    return await uvicorn.Server(uvicorn.Config(front, log_level="error")).serve([listener])


anyio.run(main)
