"""A request to any of the APIs, as text for people."""

import json
from collections.abc import Iterator
from textwrap import indent
from typing import Any

from deadreckon.services.agent.apis.common import Body

_SHOWN_APART = ("system", "instructions", "messages", "input", "tools")


def sections(body: Body) -> Iterator[str]:
    """Everything but the headings is indented, so that no text can pass for one."""

    def section(heading: str, lines: list[str]) -> str:
        return f"[{heading}]\n" + indent("\n".join(lines), "  ")

    options = {name: value for name, value in body.items() if name not in _SHOWN_APART}
    yield section("options", [_json(options)])
    if tools := body.get("tools"):
        names = ", ".join(str(tool.get("function", tool).get("name")) for tool in tools)
        yield section("tools; --json has their definitions", [names])
    if system := body.get("system") or body.get("instructions"):
        yield section("system", [_block(system)])
    for item in body.get("messages") or body["input"]:
        if "role" in item:
            yield section(item["role"], list(_lines(item)))
        else:
            yield section("tool" if "output" in item else "assistant", [_block(item)])


def _lines(message: dict[str, Any]) -> Iterator[str]:
    content = message.get("content") or []
    if "tool_call_id" in message:
        yield f"result of {message['tool_call_id']}:"
    yield from map(_block, content if isinstance(content, list) else [content])
    for call in message.get("tool_calls") or ():
        yield f"call {call['id']}: {call['function'].get('name')} {call['function']['arguments']}"
    shown = "role", "type", "content", "tool_calls", "tool_call_id"
    if rest := {name: value for name, value in message.items() if name not in shown}:
        yield _json(rest)


def _block(block: Any) -> str:
    match block:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case [*blocks]:
            return "\n".join(map(_block, blocks))
        case {"type": "image" | "image_url" | "input_image"}:
            return "[an image; --json has it]"
        case {"type": "tool_use", "id": call, "name": name, "input": arguments}:
            return f"call {call}: {name} {_json(arguments)}"
        case {"type": "function_call", "call_id": call, "name": name, "arguments": arguments}:
            return f"call {call}: {name} {arguments}"
        case {"tool_use_id": call, "content": result} | {"call_id": call, "output": result}:
            return f"result of {call}:\n{_block(result)}"
    return _json(block)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
