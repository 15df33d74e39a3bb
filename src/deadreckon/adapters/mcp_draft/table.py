"""Lays the proposals out as TOML. What a person must confirm is a comment, under its question."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import msgspec
from mcp import types
from msgspec import Struct
from msgspec.structs import fields, replace

from deadreckon.adapters.mcp_draft import proposals
from deadreckon.adapters.mcp_draft.proposals import Proposal, Terms
from deadreckon.adapters.mcp_draft.shapes import Shape, of_tools
from deadreckon.errors import ToolError
from deadreckon.log.masking import Mask
from deadreckon.mcp import contracts
from deadreckon.projections.views import toml_text
from deadreckon.schemas.mcp import McpServer, McpTool
from deadreckon.schemas.wording import some_of

_WIDTH = 118
_KEPT = ("cwd", "trust", "errors", "error_if", "prefix", "only", "start_timeout")


def comment(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False)


def _stated(value: Any) -> Any:
    """As a person would type it, with no defaults."""
    if isinstance(value, Struct):
        given = ((each, getattr(value, each.name)) for each in fields(value))
        return {each.name: _stated(found) for each, found in given if found not in (each.default, {})}
    return [_stated(each) for each in value] if isinstance(value, tuple) else value


def _asking(question: str | None, lines: list[str]) -> list[str]:
    if question is None:
        return lines
    return [*(f"# CONFIRM: {each}" for each in question.split("\n")), *(f"#{line}" for line in lines)]


def _proposed(offers: Sequence[Proposal]) -> list[str]:
    return [line for each in offers for line in _asking(each.question, toml_text.lines(each.terms))]


def _listed(names: Sequence[str]) -> str:
    return some_of([toml_text.key(name) for name in names], 40)


async def _never_called(*_: object) -> NoReturn:
    raise AssertionError("a draft calls no tool")


class Table:
    def __init__(self, name: str, server: McpServer, listed: Sequence[types.Tool], mask: Mask) -> None:
        self._name, self._server, self._mask = name, server, mask
        self._tools = {tool.name: tool for tool in listed}
        shapes = of_tools([tool for tool in self._tools.values() if not mask.finds_in(tool.name)])
        self._reads = [each for each in shapes if self._only_reads(each)]
        self._writes = [each for each in shapes if each not in self._reads]
        by_full_name: dict[str, str] = {}
        self._wanted = [each for each in self._tools if server.only is None or each in server.only]
        for each in self._wanted:
            if self._loads(each, {}):
                by_full_name.setdefault(contracts.tool_name(name, server, each), each)
        self._offered = list(by_full_name.values())

    def _only_reads(self, shape: Shape) -> bool:
        stated = self._server.tools.get(shape.name, McpTool()).effect
        return shape.may_read if stated is None else stated == "none"

    def _loads(self, tool: str, terms: Terms) -> bool:
        try:
            server = replace(self._server, tools=self._server.tools | {tool: msgspec.convert(terms, McpTool)})
            contracts.make_tool(self._name, server, self._tools[tool], _never_called)
        except (ToolError, msgspec.ValidationError):
            return False
        return not self._mask.finds_in(terms)

    def _is_new(self, shape: Shape) -> bool:
        return shape.name in self._offered and not _stated(self._server.tools.get(shape.name, McpTool()))

    def _server_lines(self, address: Terms) -> Iterator[str]:
        stated = {term: each for term, each in _stated(self._server).items() if term in _KEPT}
        yield toml_text.header("mcp", self._name)
        yield from toml_text.lines({term: each for term, each in address.items() if each})
        if self._server.env and not address.get("env"):
            yield from comment('It gets few of your variables. To pass one, write env = { TOKEN = "${TOKEN}" }')
        if left_out := [each for each in self._wanted if each not in self._offered]:
            why = "since each has the argument repeat_of, or a name that a model could not tell from another's"
            yield from comment(f"These are left out, {why}: {_listed(self._mask.value(left_out))}.")
            stated["only"] = [each for each in self._offered if not self._mask.finds_in(each)]
        yield from toml_text.lines(stated)
        yield from _proposed(
            [each for each in proposals.for_server(self._writes) if stated.keys().isdisjoint(each.terms)]
        )

    def _read_lines(self) -> list[str]:
        by_question: dict[str | None, list[str]] = {None: []}
        for read in filter(self._is_new, self._reads):
            offer = proposals.for_read(read, self._server.trust is not False)
            lines = [f"{toml_text.key(read.name)}.{line}" for line in toml_text.lines(offer.terms)]
            by_question.setdefault(offer.question, []).extend(lines)
        lines = [line for question, its in by_question.items() for line in _asking(question, its)]
        return [toml_text.header("mcp", self._name, "tools"), *lines] if lines else []

    def blocks(self, address: Terms) -> Iterator[list[str]]:
        yield list(self._server_lines(address))
        yield self._read_lines()
        for tool, stated in self._server.tools.items():
            if terms := _stated(stated):
                yield [toml_text.header("mcp", self._name, "tools", tool), *toml_text.lines(terms)]
        bare = []
        for write in filter(self._is_new, self._writes):
            offers = proposals.for_write(write, self._reads, self._writes, self._server.trust is not False)
            if lines := _proposed([each for each in offers if self._loads(write.name, each.terms)]):
                yield [toml_text.header("mcp", self._name, "tools", write.name), *lines]
            else:
                bare.append(write.name)
        if bare:
            yield comment(f"Nothing to propose, so a person settles each lost call: {_listed(bare)}.")
