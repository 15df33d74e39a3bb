"""The servers' tools, as one agent is shown them."""

import math
from dataclasses import dataclass
from functools import partial

from mcp import types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from deadreckon.adapters.ledgered import split_repeat, validated
from deadreckon.adapters.mcp_proxy import ledger_tool
from deadreckon.adapters.mcp_proxy.agent import Asking
from deadreckon.adapters.mcp_proxy.dialect import Json
from deadreckon.adapters.mcp_proxy.link import Link, Unreachable
from deadreckon.errors import ToolError
from deadreckon.mcp.contracts import CallTool, make_tool, make_tools
from deadreckon.tools.definition import InvalidArguments, Rejected
from deadreckon.tools.dynamic import DynamicTool


async def send(
    link: Link, name: str, arguments: Json, meta: Json | None, asking: Asking | None = None, answer_by: float = math.inf
) -> Json:
    try:
        await link.probe()
        return await link.request(
            "tools/call", {"name": name, "arguments": arguments, "_meta": meta}, asking, answer_by
        )
    except Unreachable as error:
        raise Rejected(error.message, retry_after=0) from error


async def call_tool(link: Link, name: str, arguments: Json, meta: Json | None) -> types.CallToolResult:
    return types.CallToolResult.model_validate(await send(link, name, arguments, meta))


@dataclass(frozen=True)
class ServedTool:
    link: Link
    described: types.Tool
    raw: Json
    tool: DynamicTool

    def through(self, attempt: CallTool) -> DynamicTool:
        """The tool, with its attempts sent by that function."""
        link = self.link
        return make_tool(link.name, link.server, self.described, partial(call_tool, link), attempt, verbatim=True)

    def takes(self, arguments: Json) -> bool:
        try:
            validated(self.tool, split_repeat(arguments)[0])
        except InvalidArguments:
            return False
        return True

    def shown(self, name: str) -> Json:
        shown = self.raw | {"name": name, "inputSchema": self.tool.definition.parameters}
        shown |= {"description": self.tool.description} if self.tool.description else {}
        shown.pop("execution", None)
        if self.tool.contract.effect != "none":
            # A client takes a result that does not fit for an error, and "outcome unknown" fits no schema.
            shown.pop("outputSchema", None)
        return shown


async def served_tools(links: list[Link]) -> dict[str, ServedTool]:
    """By the names that the agent calls."""
    entries: dict[str, ServedTool] = {}
    recorded_as: set[str] = set()
    try:
        for link in links:
            raws = await link.listed("tools/list", "tools") if link.offers("tools") else []
            listed = [types.Tool.model_validate(raw) for raw in raws]
            tools = make_tools(link.name, link.server, listed, partial(call_tool, link), verbatim=True)
            for raw, described in zip(raws, listed, strict=True):
                if (tool := tools.get(described.name)) is None:
                    continue
                name = described.name if len(links) == 1 and link.server.prefix is None else tool.name
                if tool.name in recorded_as or name == ledger_tool.NAME:
                    raise ToolError(f"two tools are named {tool.name}. Set `prefix` or `only` in [mcp.{link.name}].")
                recorded_as.add(tool.name)
                entries[name] = ServedTool(link, described, raw, tool)
    except (ToolError, ValidationError) as error:
        raise MCPError(types.INTERNAL_ERROR, f"deadreckon cannot offer the tools: {error}") from error
    return entries
