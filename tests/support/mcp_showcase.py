"""An MCP server with every feature that the conformance suite asks about. With --http it prints its URL."""

import base64
import json
import socket
import sys
import warnings

import anyio
import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

BYTES = base64.b64encode(bytes(range(256))).decode()
IMAGE = {"type": "image", "data": BYTES, "mimeType": "image/png"}
OPEN_SCHEMA = {"type": "object", "properties": {}}
ADDRESS = {"type": "object", "properties": {"street": {"type": "string"}, "city": {"type": "string"}}}
SCHEMA_2020 = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": ADDRESS},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "additionalProperties": False,
}


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "enclosed"}}


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


FIXED = {
    "test_simple_text": [text("plain words")],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": BYTES, "mimeType": "audio/wav"}],
    "test_embedded_resource": [embedded("test://enclosed")],
    "test_multiple_content_types": [
        text("three kinds \u0000 \U0001f9ed") | {"annotations": {"priority": 0.5}, "_meta": {"mine": [1]}},
        IMAGE,
        embedded("test://enclosed"),
    ],
    "test_reconnection": [text("still here")],
    "json_schema_2020_12_tool": [text("fits")],
}
FORMS = {
    "test_elicitation": {"username": {"type": "string"}, "email": {"type": "string"}},
    "test_elicitation_sep1034_defaults": {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    },
    "test_elicitation_sep1330_enums": {
        "untitledSingle": {"type": "string", "enum": ["option1", "option2"]},
        "titledSingle": {"type": "string", "oneOf": titled("value1", "value2")},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        "untitledMulti": {"type": "array", "items": {"type": "string", "enum": ["option1", "option2"]}},
        "titledMulti": {"type": "array", "items": {"anyOf": titled("value1", "value2")}},
    },
}
tools = [*FIXED, *FORMS, "test_tool_with_logging", "test_tool_with_progress", "test_sampling", "test_error_handling"]
tools += ["add_tools"]
RESOURCES = {"test://static-text": {"text": "a page"}, "test://static-binary": {"blob": BYTES}}
PROMPTS = {
    "test_simple_prompt": lambda _: [text("a prompt")],
    "test_prompt_with_arguments": lambda given: [text(f"{given['arg1']} and {given['arg2']}")],
    "test_prompt_with_embedded_resource": lambda given: [embedded(given["resourceUri"])],
    "test_prompt_with_image": lambda _: [IMAGE, text("what is this?")],
}


async def list_tools(_, __):
    schemas = {"json_schema_2020_12_tool": SCHEMA_2020}
    return {"tools": [{"name": n, "description": n, "inputSchema": schemas.get(n, OPEN_SCHEMA)} for n in tools]}


async def call_tool(context, params):
    name, session, related = params.name, context.session, {"related_request_id": context.request_id}
    if name in FIXED:
        return {"content": FIXED[name]}
    if name == "test_error_handling":
        return {"content": [text("it went wrong")], "isError": True}
    if name in FORMS:
        answer = await session.elicit_form("fill this in", {"type": "object", "properties": FORMS[name]}, **related)
        return {"content": [text(f"{answer.action} {json.dumps(answer.content)}")]}
    if name == "test_sampling":
        question = types.SamplingMessage(role="user", content=types.TextContent(text=params.arguments["prompt"]))
        answer = await session.create_message([question], max_tokens=100, **related)
        return {"content": [text(f"the model said: {answer.content.text}")]}
    if name == "add_tools":
        tools.extend(f"added_{number}" for number in range(params.arguments["count"]))
        await session.send_tool_list_changed()
    for step in (0, 50, 100):
        if name == "test_tool_with_logging":
            await session.send_log_message("info", f"at {step}", **related)
        elif name == "test_tool_with_progress":
            await session.report_progress(step, 100)
    return {"content": [text(name)]}


async def list_resources(_, __):
    return {"resources": [{"uri": uri, "name": uri, "description": uri} for uri in RESOURCES]}


async def read_resource(_, params):
    if params.uri not in RESOURCES and not params.uri.startswith("test://template/"):
        raise MCPError(types.INVALID_PARAMS, f"there is no {params.uri}")
    body = RESOURCES.get(params.uri, {"text": params.uri})
    return {"contents": [{"uri": params.uri, "mimeType": "image/png" if "blob" in body else "text/plain", **body}]}


async def list_prompts(_, __):
    return {"prompts": [{"name": name, "description": name} for name in PROMPTS]}


async def get_prompt(_, params):
    return {"messages": [{"role": "user", "content": block} for block in PROMPTS[params.name](params.arguments)]}


async def complete(_, params):
    return {"completion": {"values": [f"{params.argument.value}-completed"]}}


async def accept(_, __):
    return {}


async def main():
    warnings.simplefilter("ignore")  # later versions of the protocol drop some of these features
    server = Server(
        "showcase",
        version="1",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_read_resource=read_resource,
        on_subscribe_resource=accept,
        on_unsubscribe_resource=accept,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
        on_completion=complete,
        on_set_logging_level=accept,
    )
    if "--http" not in sys.argv:
        async with stdio_server() as streams:
            return await server.run(*streams, server.create_initialization_options())
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    return await uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).serve([listener])


if __name__ == "__main__":
    anyio.run(main)
