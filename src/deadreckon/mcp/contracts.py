"""Makes tools of a server's tool descriptions and the user's settings, however the session is held."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from mcp import types
from mcp.types import CallToolResult
from referencing import Registry
from referencing.exceptions import Unresolvable

from deadreckon.config.variables import refuse_forms
from deadreckon.errors import ToolError
from deadreckon.mcp import results
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.mcp import MCP_RESOURCE, McpCall, McpLookup, McpServer, McpTool
from deadreckon.schemas.values import shorten
from deadreckon.tools.definition import Call, InvalidArguments, Rejected, Signature, Uncertain
from deadreckon.tools.dynamic import DynamicTool

CallTool = Callable[[str, dict[str, Any], dict[str, Any] | None], Awaitable[CallToolResult]]
"""Sends one tools/call, once: the server's name for the tool, the arguments, and _meta.

It raises Rejected only if nothing was sent. Any other exception leaves the outcome unknown.
"""

_IDEMPOTENT_SECONDS = 3600.0
_PLACEHOLDER = re.compile(r"\{(\w+)((?:\.[^.{}]+)*)\}")


def tool_name(server_name: str, server: McpServer, name: str) -> str:
    """The name in the ledger and for the model. It depends on no other tool, so it is the same on every run."""
    full = (f"{server_name}_" if server.prefix is None else server.prefix) + name
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", full)
    return plain if len(plain) <= 64 else f"{plain[:55]}_{digest(full.encode())[:8]}"


def _hinted(described: types.Tool, server: McpServer, stated: McpTool) -> dict[str, Any]:
    hints = described.annotations
    says_how_to_recover = stated.effect or stated.key_ttl or stated.lookup or stated.undo or stated.on_unknown
    if not server.trust or hints is None or says_how_to_recover:
        return {}
    if hints.read_only_hint:
        return {"effect": "none"}
    return {"key_ttl": _IDEMPOTENT_SECONDS} if hints.idempotent_hint else {}


def _without(schema: dict[str, Any], argument: str | None) -> dict[str, Any]:
    properties = {name: each for name, each in (schema.get("properties") or {}).items() if name != argument}
    required = {"required": [name for name in schema["required"] if name != argument]} if "required" in schema else {}
    return schema | {"properties": properties} | required


def _at(value: Any, path: str) -> Any:
    for step in filter(None, path.split(".")):
        value = value[int(step)] if isinstance(value, list) else value[step]
    return value


def _filled(template: Any, read: Callable[[str, str], Any]) -> Any:
    if isinstance(template, dict):
        return {name: _filled(each, read) for name, each in template.items()}
    if isinstance(template, list):
        return [_filled(each, read) for each in template]
    if not isinstance(template, str):
        return template
    if whole := _PLACEHOLDER.fullmatch(template):
        return read(whole[1], whole[2])
    return _PLACEHOLDER.sub(lambda match: str(read(match[1], match[2])), template)


def _arguments(companion: McpCall, sources: dict[str, Any]) -> Any:
    def read(source: str, path: str) -> Any:
        try:
            return _at(sources[source], path)
        except (LookupError, TypeError, ValueError):
            raise Rejected(f"{companion.tool} needs {{{source}{path}}}, and there is no such value") from None

    return _filled(companion.arguments, read)


def _check_placeholders(where: str, companion: McpCall, offered: Sequence[str]) -> None:
    used: set[str] = set()
    # A dollar sign may stand before a placeholder, as in "${arguments.amount}".
    refuse_forms(where, str(_filled(companion.arguments, lambda source, _: used.add(source))))
    choices = ", ".join(f"{{{each}}}" for each in offered)
    if unknown := sorted(used.difference(offered)):
        raise ToolError(f"{where}: there is no {{{unknown[0]}}} for {companion.tool}. There are: {choices}.")
    if not used and isinstance(companion, McpLookup):
        raise ToolError(f"{where}: this lookup would find the same for every call. Give it one of {choices}.")


def _check_settings(where: str, server: McpServer, stated: McpTool, taken: dict[str, Any]) -> None:
    if stated.key_argument is not None and stated.key_argument not in taken:
        raise ToolError(f"{where}: it has no argument {stated.key_argument}. It has: {', '.join(taken) or 'none'}.")
    if stated.lookup is not None and server.tools.get(stated.lookup.tool, McpTool()).approval:
        raise ToolError(
            f"{where}: its lookup would call {stated.lookup.tool} without the approval which that tool needs. "
            "Look up with another tool, or drop that approval."
        )
    refuse_forms(f"{where} key_meta", stated.key_meta or "")
    if REPEAT_ARGUMENT in taken:
        raise ToolError(f"{where}: the argument name {REPEAT_ARGUMENT} is reserved. Leave the tool out with `only`.")
    if stated.lookup is not None:
        _check_placeholders(where, stated.lookup, ("key", "arguments"))
    if stated.undo is not None:
        _check_placeholders(where, stated.undo, ("key", "arguments", "receipt"))


class _ServerTool(DynamicTool):
    def validate(self, arguments: object) -> tuple[dict[str, Any], bytes]:
        """Checked here, since a server's own complaint would not prove that nothing happened."""
        validated = super().validate(arguments)
        kind = validator_for(self._schema, Draft202012Validator)
        with suppress(SchemaError, Unresolvable):  # a schema that we cannot use is the server's to apply
            kind.check_schema(self._schema)
            if error := best_match(kind(self._schema, registry=Registry()).iter_errors(validated[0])):
                raise InvalidArguments(f"{shorten(error.message, 300)} - at `{error.json_path}`")
        return validated


def make_tool(
    server_name: str,
    server: McpServer,
    described: types.Tool,
    call_tool: CallTool,
    attempt: CallTool | None = None,
    *,
    verbatim: bool = False,
) -> DynamicTool:
    """With `verbatim`, the receipt of a call is the whole CallToolResult as JSON, and not a form for a model.

    `attempt` takes the place of `call_tool` for the call itself, and not for its lookup or undo.
    """
    stated, where = server.tools.get(described.name, McpTool()), f"[mcp.{server_name}.tools.{described.name}]"
    terms: dict[str, Any] = {"resource": MCP_RESOURCE + server_name}
    terms |= _hinted(described, server, stated) | stated.terms
    _check_settings(where, server, stated, described.input_schema.get("properties") or {})

    def receipt(result: CallToolResult, *, harmless: bool) -> Any:
        if result.is_error:
            raise (Rejected if harmless else Uncertain)(results.text_of(result) or "the server reported an error")
        if verbatim:
            return result.model_dump(by_alias=True, mode="json", exclude_none=True)
        return results.receipt_of(result)

    async def send(by: CallTool, name: str, its: McpTool, call: Call, arguments: dict[str, Any]) -> CallToolResult:
        keyed = arguments | ({its.key_argument: call.key} if its.key_argument else {})
        return await by(name, keyed, {its.key_meta: call.key} if its.key_meta else None)

    async def perform(call: Call, arguments: dict[str, Any]) -> Any:
        harmless = stated.error_means == "not-happened" or terms.get("effect") == "none"
        return receipt(await send(attempt or call_tool, described.name, stated, call, arguments), harmless=harmless)

    tool = _ServerTool(
        tool_name(server_name, server, described.name),
        perform,
        description=stated.description or described.description or "",
        parameters=_without(described.input_schema, stated.key_argument),
        **terms,
    )
    if (lookup := stated.lookup) is not None:

        async def look_up(call: Call, arguments: dict[str, Any]) -> Any:
            result = await call_tool(lookup.tool, _arguments(lookup, {"key": call.key, "arguments": arguments}), None)
            if result.is_error:
                raise Uncertain(f"{lookup.tool} reported an error: {results.text_of(result)}")
            found = results.data_of(result)
            if lookup.receipts is None:
                return found["result"] if isinstance(found, dict) and found.keys() == {"result"} else found
            try:
                return _at(found, lookup.receipts)
            except (LookupError, TypeError, ValueError):
                raise Uncertain(f"the result of {lookup.tool} has no field {lookup.receipts}") from None

        tool.lookup_signature = tool.companion(look_up, "lookup", Signature)
    if (undo := stated.undo) is not None:

        async def take_back(call: Call, arguments: dict[str, Any]) -> Any:
            earlier = results.data_in(arguments.get("receipt"), verbatim)
            sent = _arguments(undo, {"key": call.undoes_key, "arguments": arguments, "receipt": earlier})
            its = server.tools.get(undo.tool, McpTool())
            result = await send(call_tool, undo.tool, its, call, sent)
            return receipt(result, harmless=its.error_means == "not-happened")

        tool.undo_signature = tool.companion(take_back, "undo", Signature)
    return tool


def make_tools(
    server_name: str, server: McpServer, listed: Sequence[types.Tool], call_tool: CallTool, *, verbatim: bool = False
) -> dict[str, DynamicTool]:
    """By the server's own names. A setting that names a tool that the server lacks is refused."""
    names = [each.name for each in listed]
    companions = [each.tool for stated in server.tools.values() for each in (stated.lookup, stated.undo) if each]
    if missing := [name for name in (*server.tools, *companions, *(server.only or ())) if name not in names]:
        has = shorten(", ".join(names), 600) or "none"
        raise ToolError(f"[mcp.{server_name}] names the tool {missing[0]}, which the server lacks. It has: {has}.")
    for name in companions:
        if server.only is not None and name not in server.only and server.tools.get(name, McpTool()).approval:
            raise ToolError(
                f"[mcp.{server_name}.tools.{name}]: approval would be ignored, since `only` leaves {name} to lookups "
                "and undos, which ask for none. Drop it, or add the tool to `only`."
            )
    offered = [each for each in listed if server.only is None or each.name in server.only]
    return {each.name: make_tool(server_name, server, each, call_tool, verbatim=verbatim) for each in offered}


def stated_tools(server_name: str, server: McpServer) -> dict[str, DynamicTool]:
    """What the settings alone say, for an inventory. They cannot be called. PREFIX* stands for the tools not named."""

    async def unconnected(*_: object) -> CallToolResult:
        raise Rejected("the server was not started")

    def made(name: str) -> DynamicTool:
        schema = {"type": "object", "properties": {server.tools.get(name, McpTool()).key_argument or "": {}}}
        return make_tool(server_name, server, types.Tool(name=name, input_schema=schema), unconnected)

    named = {tool.name: tool for tool in map(made, server.tools if server.only is None else server.only)}
    rest = tool_name(server_name, server, "") or f"{server_name}:"
    return named | ({f"{rest}*": made("*")} if server.only is None else {})
