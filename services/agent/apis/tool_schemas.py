"""Fits a tool's schema to what providers take. A call is still checked against the tool's own."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from deadreckon.errors import ToolError
from deadreckon.schemas.contracts import ToolDefinition
from deadreckon.schemas.values import Api

Schema = dict[str, Any]

_BRANCHES = ("anyOf", "oneOf", "allOf")
_NOT_AT_THE_TOP = (*_BRANCHES, "$ref", "not", "enum", "const")
_HOLD_SCHEMAS = (*_BRANCHES, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else", "contains")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANTHROPIC_ARGUMENT = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def fitted(schema: Schema) -> Schema:
    if any(key in schema for key in _NOT_AT_THE_TOP):
        schema = _flattened(schema)
    top: Schema = _with_items(schema | {"type": "object"})
    return top


def _with_items(schema: Any) -> Any:
    """OpenAI refuses an array that does not say what it holds."""
    if isinstance(schema, list):
        return [_with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = schema | {key: _with_items(schema[key]) for key in _HOLD_SCHEMAS if key in schema}
    for key in _NAME_SCHEMAS:
        if isinstance(schema.get(key), dict):
            result[key] = {name: _with_items(each) for name, each in schema[key].items()}
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
    return result | {"items": {}} if "array" in kinds and not isinstance(schema.get("items"), dict) else result


def _parts(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """The schema, and all that apply to the same object through its branches."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        yield from _parts(target, root, seen)
    for branches in (schema[key] for key in _BRANCHES if isinstance(schema.get(key), list)):
        for branch in branches:
            yield from _parts(branch, root, seen)


def _flattened(schema: Schema) -> Schema:
    """One object with every branch's arguments. The rule that it cannot state goes into its description."""
    variants: dict[str, list[Any]] = {}
    for part in _parts(schema, schema, set()):
        for name, variant in (part.get("properties") or {}).items():
            if variant not in variants.setdefault(name, []):
                variants[name].append(variant)
    properties = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in variants.items()}
    rule = json.dumps({key: schema[key] for key in _NOT_AT_THE_TOP if key in schema}, ensure_ascii=False)
    description = f"{schema.get('description', '')} The arguments must also fit: {rule}".strip()
    rest = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_TOP}
    return rest | {"properties": properties, "description": description}


def check(api: Api, tools: Iterable[ToolDefinition]) -> None:
    """Refuse a tool that cannot be made to fit, since it would fail every request."""
    for tool in tools if api == "messages" else ():
        for name in fitted(tool.parameters).get("properties") or ():
            if not _ANTHROPIC_ARGUMENT.fullmatch(name):
                raise ToolError(
                    f"the tool {tool.name} has an argument named {name!r}, and Anthropic's API takes only 1 to 64 of "
                    "A-Z, a-z, 0-9, _, . and -. Rename it, leave the tool out, or use another provider."
                )
