"""The tables [mcp.NAME] of deadreckon.toml. docs/guides/mcp.md explains each setting."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from deadreckon.schemas.answers import ErrorRule, Filled, Matching, Sign
from deadreckon.schemas.contracts import Case, Effect, OnUnknown, Route
from deadreckon.schemas.values import Count, Seconds

MCP_RESOURCE = "the MCP server "
"""With the server's name, the resource of a tool that states none."""
_NOT_TERMS = ("key_argument", "key_meta", "lookup", "undo", "error_means", "description", "errors", "error_if")


class McpCall(Struct, frozen=True, kw_only=True):
    """A call of another tool of the same server. An argument may be "{key}", "{arguments.X}" or "{receipt.X}"."""

    tool: Filled
    arguments: dict[str, Any] = field(default_factory=dict)


class McpLookup(Matching, frozen=True, kw_only=True):
    tool: Filled
    arguments: dict[str, Any] = field(default_factory=dict)
    receipts: Filled | None = None
    """The field of the result that holds the list, if the result is not the list itself."""


class McpTool(Struct, frozen=True, kw_only=True):
    effect: Effect | None = None
    key_ttl: Seconds | None = None
    settle_within: Seconds | None = None
    max_pause: Seconds | None = None
    timeout: Seconds | None = None
    max_attempts: Count | None = None
    approval: bool | None = None
    on_unknown: OnUnknown | None = None
    repeatable: bool | None = None
    parallel: bool | None = None
    idempotent: bool | None = None
    batch: Filled | None = None
    errors: tuple[ErrorRule, ...] = ()
    error_if: Sign | None = None
    when: tuple[Case, ...] | None = None
    resource: str | None = None
    revoked_by: str | None = None
    activity_log: str | None = None
    reversible: bool | None = None
    permits: str | None = None
    route: Route | None = None
    description: str | None = None
    key_argument: Filled | None = None
    key_meta: Filled | None = None
    lookup: McpLookup | None = None
    undo: McpCall | None = None
    error_means: Literal["unknown", "not-happened"] = "unknown"

    def __post_init__(self) -> None:
        needs_key = any(each.key_ttl is not None and not each.idempotent for each in (self, *(self.when or ())))  # type: ignore[attr-defined]
        if needs_key and not (self.key_argument or self.key_meta):
            raise ValueError(
                "key_ttl allows a resend, but the server gets no key. Add key_argument or key_meta, "
                "or idempotent = true if a repeat has no further effect"
            )
        if self.parallel and not (self.key_ttl or self.idempotent or self.settle_within or self.effect == "none"):
            raise ValueError("calls that run side by side must be settled with no person. Add key_ttl or settle_within")
        if self.settle_within is not None and self.lookup is None:
            raise ValueError("settle_within says when an empty lookup can be believed. Add lookup, or drop it")

    @property
    def terms(self) -> dict[str, Any]:
        """The options of @tool that are stated."""
        stated = {name: getattr(self, name) for name in self.__struct_fields__ if name not in _NOT_TERMS}
        return {name: value for name, value in stated.items() if value is not None}


class McpServer(Struct, frozen=True, kw_only=True):
    command: Filled | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: Filled | None = None
    url: Filled | None = None
    headers: dict[str, str] = field(default_factory=dict)
    trust: bool | None = None
    """Whether the server's own hints count. If nothing is said, the proxy believes only that a tool reads."""
    errors: tuple[ErrorRule, ...] = ()
    error_if: Sign | None = None
    prefix: Annotated[str, Meta(pattern="^[A-Za-z0-9_-]{0,32}$")] | None = None
    only: tuple[str, ...] | None = None
    start_timeout: Seconds = 60.0
    tools: dict[str, McpTool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command, for a server to start, or url, for one that runs")
        if self.url is not None and (self.args or self.env or self.cwd):
            raise ValueError("args, env and cwd go with command. With url, use headers")
        if self.command is not None and self.headers:
            raise ValueError("headers go with url. With command, use env")
