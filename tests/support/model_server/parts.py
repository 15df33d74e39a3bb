"""Reads a request of any of the three APIs as one flat list of parts."""

import hashlib
import json
import math
from itertools import accumulate

IMAGE_TOKENS = 1000
IMAGES = ("image", "image_url", "input_image")
TEXTS = ("text", "input_text", "output_text")
_CALL_IDS = {"function": "id", "tool_use": "id", "function_call": "call_id"}
_RESULT_IDS = {"tool": "tool_call_id", "tool_result": "tool_use_id", "function_call_output": "call_id"}


def conversation(body):
    """The system prompt and then each block, call, result or item, as a dict with its "role" and "type".

    A string counts as a text block, and cache marks are left out, so that a request begins with the one it extends.
    """
    return [_unmarked(part) for part in marked_parts(body)]


def marked_parts(body):
    system = body.get("system") or body.get("instructions")
    parts = [{**block, "role": "system"} for block in blocks(system)]
    return parts + [part for entry in entries(body) for part in _parts(entry)]


def entries(body):
    listed = body.get("messages", body.get("input", []))
    return [{"role": "user", "content": listed}] if isinstance(listed, str) else listed


def blocks(content):
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else content or []


def role(entry):
    return entry.get("role") or ("tool" if entry["type"].endswith("_output") else "assistant")


def _parts(entry):
    if "role" not in entry or entry["role"] == "tool":
        return [{"type": "tool", **entry, "role": role(entry)}]
    rest = {k: v for k, v in entry.items() if v and k not in ("role", "type", "content", "tool_calls")}
    found = [*blocks(entry.get("content")), *(entry.get("tool_calls") or ())]
    return [{**rest, **part, "role": entry["role"]} for part in found or [{"type": "message"}]]


def _unmarked(part):
    bare = {key: value for key, value in part.items() if key != "cache_control"}
    if part.get("type") in _RESULT_IDS and isinstance(part.get("content"), list):
        bare["content"] = [_unmarked(block) for block in part["content"]]
    return bare


def call_id(part):
    return part[_CALL_IDS[part["type"]]] if part["type"] in _CALL_IDS else None


def result_id(part):
    return part[_RESULT_IDS[part["type"]]] if part["type"] in _RESULT_IDS else None


def inside(part):
    """The blocks of a result."""
    return blocks(part.get("content", part.get("output"))) if part["type"] in _RESULT_IDS else []


def every_block(parts):
    return [block for part in parts for block in (part, *inside(part))]


def result_texts(body):
    results = [part for part in conversation(body) if result_id(part) is not None]
    return ["\n".join(block["text"] for block in inside(part) if block["type"] in TEXTS) for part in results]


def encoded_images(body):
    """The media type and base64 of each image that the request itself holds."""
    for block in every_block(conversation(body)):
        if block["type"] == "image" and block["source"]["type"] == "base64":
            yield block["source"]["media_type"], block["source"]["data"]
        elif block["type"] in ("image_url", "input_image"):
            url = block["image_url"]["url"] if block["type"] == "image_url" else block.get("image_url") or ""
            if url.startswith("data:"):
                media_type, _, data = url.removeprefix("data:").partition(";base64,")
                yield media_type, data


def cache_marks(body):
    """For each cache_control, how many parts it covers."""
    parts = marked_parts(body)
    marks = [0 for tool in body.get("tools") or () if tool.get("cache_control")]
    marks += [n for n, part in enumerate(parts, 1) for block in every_block([part]) if block.get("cache_control")]
    return marks + ([len(parts)] if body.get("cache_control") else [])


def digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _tools(body):
    return [_unmarked(tool) for tool in body.get("tools") or ()]


def prefix_digests(body):
    """Entry n stands for the tools and the first n parts."""
    return list(accumulate(conversation(body), digest, initial=digest(_tools(body))))


def tokens(value):
    return math.ceil(len(json.dumps(value, ensure_ascii=False)) / 4) if value else 0


def prefix_tokens(body):
    """Entry n is the size of the tools and the first n parts."""
    return list(accumulate(map(_part_tokens, conversation(body)), initial=tokens(_tools(body))))


def _part_tokens(part):
    if part["type"] in IMAGES:
        return IMAGE_TOKENS
    return tokens(result_id(part)) + sum(map(_part_tokens, inside(part))) if inside(part) else tokens(part)
