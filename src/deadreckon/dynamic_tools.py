"""Tools whose arguments are known only as JSON, such as a framework's or an MCP server's."""

from collections.abc import Callable
from typing import Any

import msgspec

from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.tools import Call, InvalidArguments, Signature, Tool, canonical_form, tool

Function = Callable[[Call, dict[str, Any]], Any]


class RawSignature(Signature):
    """Of a function that takes the `Call`, and all the arguments as one dict."""

    def __init__(self, function: Function) -> None:
        self.function, self.call_parameter, self.parameters, self.takes_any = function, None, {}, True

    def bind(self, call: Call, arguments: dict[str, Any]) -> Callable[[], Any]:
        return lambda: self.function(call, arguments)


class DynamicTool(Tool[..., Any]):
    """`function(call, arguments)` as a tool. The contract is that of `like`, with its lookup, undo and revoke, or else
    `terms`, which are those of `@tool`. With neither it is external, with no way to recover.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        *,
        like: Tool[..., Any] | None = None,
        description: str = "",
        parameters: dict[str, Any] | None = None,
        **terms: Any,
    ) -> None:
        named = tool(name=name, **terms)(lambda: None)  # checks the name and the terms
        model = like or named
        self.function, self.name, self.description = function, name, description
        self.signature = RawSignature(function)
        self.lookup_signature, self.undo_signature = model.lookup_signature, model.undo_signature
        self.revoke_signature = model.revoke_signature
        self._contract: Contract = model._contract
        self._reach: Reach = model._reach
        self._schema = {"type": "object", "properties": {}} | (parameters or {})

    def _companion(self, function: Callable[..., Any], role: str, offered: set[str]) -> Signature:
        return super()._companion(function, role, Signature(function).required())

    def raw_lookup(self, function: Function) -> None:
        """Like `lookup`, for a function that takes the `Call` and the arguments as one dict."""
        self.lookup(lambda: None)
        self.lookup_signature = RawSignature(function)

    def raw_undo(self, function: Function) -> None:
        """Like `undo`. The receipt is among the arguments, as "receipt"."""
        self.undo(lambda: None)
        self.undo_signature = RawSignature(function)

    def validate(self, arguments: object) -> tuple[dict[str, Any], bytes]:
        if not isinstance(arguments, dict):
            raise InvalidArguments("they must be a JSON object")
        return arguments, msgspec.json.encode(canonical_form(arguments), order="sorted")
