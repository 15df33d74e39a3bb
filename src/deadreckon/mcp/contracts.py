"""Makes tools of a server's tool descriptions and the user's settings, however the session is held."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mcp import MCPError, types
from mcp.types import CallToolResult

from deadreckon.config.variables import refuse_forms
from deadreckon.errors import ToolError, describe
from deadreckon.mcp import results
from deadreckon.mcp.schemas import Schema, ServerTool, without
from deadreckon.projections.decide import error_meanings, matching, placeholders
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.mcp import MCP_RESOURCE, McpCall, McpLookup, McpServer, McpTool
from deadreckon.schemas.values import shorten
from deadreckon.tools import contract_terms
from deadreckon.tools.definition import AlreadyDone, Call, ErrorReply, Rejected, Signature, Uncertain
from deadreckon.tools.dynamic import DynamicTool

CallTool = Callable[[str, dict[str, Any], dict[str, Any] | None], Awaitable[CallToolResult]]
"""Sends one tools/call, once: the server's name for the tool, the arguments, and _meta.

It raises Rejected only if nothing was sent. Any other exception leaves the outcome unknown.
"""


def tool_name(server_name: str, server: McpServer, name: str) -> str:
    """The name in the ledger and for the model. It depends on no other tool, so it is the same on every run."""
    full = (f"{server_name}_" if server.prefix is None else server.prefix) + name
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", full)
    return plain if len(plain) <= 64 else f"{plain[:55]}_{digest(full.encode())[:8]}"


def _hinted(described: types.Tool, server: McpServer, stated: McpTool, *, for_proxy: bool) -> dict[str, Any]:
    hints = described.annotations
    own_terms = stated.effect, stated.key_ttl, stated.lookup, stated.undo, stated.on_unknown, stated.when, stated.batch
    if hints is None or any(own_terms) or stated.idempotent is not None:
        return {}
    by_default = for_proxy and server.trust is None and not (hints.destructive_hint or stated.key_argument)
    if hints.read_only_hint and (server.trust or by_default):
        return {"effect": "none"}
    return {"idempotent": True} if hints.idempotent_hint and server.trust else {}


def _arguments(companion: McpCall | McpLookup, sources: dict[str, Any]) -> Any:
    try:
        return placeholders.filled(companion.arguments, sources)
    except placeholders.Missing as path:
        raise Rejected(f"{companion.tool} needs {{{path}}}, and there is no such value") from None


def _check_placeholders(where: str, companion: McpCall | McpLookup, offered: Sequence[str]) -> None:
    # A dollar sign may stand before a placeholder, as in "${arguments.amount}".
    refuse_forms(where, str(placeholders.replaced(companion.arguments, lambda _: None)))
    if unknown := sorted(placeholders.sources_of(companion.arguments).difference(offered)):
        choices = ", ".join(f"{{{each}}}" for each in offered)
        raise ToolError(f"{where}: there is no {{{unknown[0]}}} for {companion.tool}. There are: {choices}.")


def _listing(where: str, lookup: McpLookup, batch: str | None) -> matching.Listing | None:
    """None if the server itself picks the receipts, by the key."""
    if lookup.match is None and batch is None and "key" in placeholders.sources_of(lookup.arguments):
        return None
    if problem := matching.problem_with(lookup, in_batch=batch is not None):
        raise ToolError(f"{where}: {problem}. A lookup with no match must be given {{key}} in its arguments.")
    return matching.Listing(lookup, [lookup.tool, lookup.arguments])


def _check_lookup(where: str, name: str, stated: McpTool, lookup: McpLookup, schema: Schema) -> None:
    # A tool that both reads and acts is told which by a value of the lookup's own, such as method = "GET".
    copied = (isinstance(each, str) and placeholders.is_placeholder(each) for each in lookup.arguments.values())
    if lookup.tool == name and all(copied):
        raise ToolError(f"{where}: its lookup would do the action itself. Name the tool that lists what it has done.")
    # Only a slip is refused. The server may have renamed the argument, and its other tools must still be offered.
    contract_terms.require_matched(where, schema | {"additionalProperties": True}, lookup, stated.batch)


def _check_settings(where: str, name: str, server: McpServer, stated: McpTool, schema: Schema) -> None:
    if stated.key_argument is not None:
        contract_terms.require_argument(where, schema, stated.key_argument)
    if stated.lookup is not None and server.tools.get(stated.lookup.tool, McpTool()).approval:
        raise ToolError(
            f"{where}: its lookup would call {stated.lookup.tool} without the approval which that tool needs. "
            "Look up with another tool, or drop that approval."
        )
    refuse_forms(f"{where} key_meta", stated.key_meta or "")
    if REPEAT_ARGUMENT in (schema.get("properties") or {}):
        raise ToolError(f"{where}: the argument name {REPEAT_ARGUMENT} is reserved. Leave the tool out with `only`.")
    if stated.lookup is not None:
        _check_placeholders(where, stated.lookup, ("key", "arguments"))
        _check_lookup(where, name, stated, stated.lookup, schema)
    if stated.undo is not None:
        _check_placeholders(where, stated.undo, ("key", "arguments", "receipt"))


class _Calls:
    """The call, the lookup and the undo of one tool."""

    def __init__(self, server: McpServer, name: str, call_tool: CallTool, attempt: CallTool, *, verbatim: bool) -> None:
        self._server, self._name, self._call_tool, self._attempt = server, name, call_tool, attempt
        self._verbatim, self._stated = verbatim, self._terms_of(name)

    def _terms_of(self, name: str) -> McpTool:
        return self._server.tools.get(name, McpTool())

    async def _send(self, by: CallTool, name: str, key: str | None, arguments: dict[str, Any]) -> CallToolResult:
        """Only what the server has answered is an ErrorReply, so that no rule can fit a lost connection."""
        its, meta = self._terms_of(name), None
        if key is not None:
            arguments = arguments | ({its.key_argument: key} if its.key_argument else {})
            meta = {its.key_meta: key} if its.key_meta else None
        try:
            result = await by(name, arguments, meta)
        except (Rejected, Uncertain, ErrorReply):
            raise
        except Exception as error:
            if isinstance(error, MCPError) and results.is_answer(error):
                raise ErrorReply(results.reply_of_error(error)) from error
            raise Uncertain(describe(error)) from error
        sign = its.error_if or self._server.error_if
        if result.is_error or (sign is not None and error_meanings.shows(sign, results.reply_of(result))):
            raise ErrorReply(results.reply_of(result), is_harmless=its.error_means == "not-happened")
        return result

    def _receipt(self, result: CallToolResult) -> Any:
        if self._verbatim:
            return result.model_dump(by_alias=True, mode="json", exclude_none=True)
        return results.receipt_of(result)

    async def perform(self, call: Call, arguments: dict[str, Any]) -> Any:
        return self._receipt(await self._send(self._attempt, self._name, call.key, arguments))

    async def look_up(self, call: Call, arguments: dict[str, Any]) -> Any:
        lookup = self._stated.lookup
        assert lookup is not None
        asked = _arguments(lookup, {"key": call.key, "arguments": arguments})
        try:
            found = results.data_of(await self._send(self._call_tool, lookup.tool, None, asked))
        except ErrorReply as error:
            raise ErrorReply(error.reply._replace(text=f"{lookup.tool} reported an error: {error}")) from error
        if lookup.receipts is None:
            return found["result"] if isinstance(found, dict) and found.keys() == {"result"} else found
        try:
            return placeholders.at(found, lookup.receipts)
        except placeholders.Missing:
            raise Uncertain(f"the result of {lookup.tool} has no field {lookup.receipts}") from None

    async def take_back(self, call: Call, arguments: dict[str, Any]) -> Any:
        undo = self._stated.undo
        assert undo is not None
        earlier = results.data_in(arguments.get("receipt"), self._verbatim)
        sent = _arguments(undo, {"key": call.undoes_key, "arguments": arguments, "receipt": earlier})
        try:
            return self._receipt(await self._send(self._call_tool, undo.tool, call.key, sent))
        except ErrorReply as error:  # the ledger has no contract for an undo, so the rules of its tool apply here
            meant = error_meanings.outcome_of((*self._terms_of(undo.tool).errors, *self._server.errors), error.reply)
            if meant is None:
                raise
            if meant.already_done:
                raise AlreadyDone(error) from error
            raise (Rejected if meant.kind == "refusal" else Uncertain)(error, retry_after=meant.retry_after) from error


def make_tool(
    server_name: str,
    server: McpServer,
    described: types.Tool,
    call_tool: CallTool,
    attempt: CallTool | None = None,
    *,
    verbatim: bool = False,
) -> ServerTool:
    """With `verbatim`, as for the proxy, the receipt of a call is the whole CallToolResult as JSON.

    `attempt` takes the place of `call_tool` for the call itself, and not for its lookup or undo.
    """
    stated, where = server.tools.get(described.name, McpTool()), f"[mcp.{server_name}.tools.{described.name}]"
    rules = (*stated.errors, *server.errors)
    terms: dict[str, Any] = {"resource": MCP_RESOURCE + server_name}
    terms |= _hinted(described, server, stated, for_proxy=verbatim) | stated.terms
    terms |= {"errors": rules} if rules and stated.effect != "workspace" else {}
    _check_settings(where, described.name, server, stated, described.input_schema)
    calls = _Calls(server, described.name, call_tool, attempt or call_tool, verbatim=verbatim)
    tool = ServerTool(
        tool_name(server_name, server, described.name),
        calls.perform,
        description=stated.description or described.description or "",
        parameters=without(described.input_schema, stated.key_argument),
        **terms,
    )
    tool.served_as(server_name, described.name)
    tool.refusal_is_known = "not-happened" in (stated.error_means, *(rule.means for rule in rules))
    if stated.lookup is not None:
        tool.lookup_signature = tool.companion(calls.look_up, "lookup", Signature)
        tool.listing = _listing(where, stated.lookup, stated.batch)
    if stated.undo is not None:
        tool.undo_signature = tool.companion(calls.take_back, "undo", Signature)
    _ = tool.contract  # refuses one that makes no sense
    return tool


def make_tools(
    server_name: str, server: McpServer, listed: Sequence[types.Tool], call_tool: CallTool, *, verbatim: bool = False
) -> dict[str, ServerTool]:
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
        return make_tool(server_name, server, types.Tool(name=name, input_schema={"type": "object"}), unconnected)

    named = {tool.name: tool for tool in map(made, server.tools if server.only is None else server.only)}
    rest = tool_name(server_name, server, "") or f"{server_name}:"
    return named | ({f"{rest}*": made("*")} if server.only is None else {})
