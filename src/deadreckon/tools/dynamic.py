"""Tools whose arguments are known only as JSON, such as a framework's or an MCP server's."""

from collections.abc import Callable
from typing import Any

from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.tools.arguments import canonical_json, converted
from deadreckon.tools.defaults import Default, recordable
from deadreckon.tools.definition import Call, InvalidArguments, Signature, Tool, tool

Function = Callable[[Call, dict[str, Any]], Any]


class RawSignature(Signature):
    """Of a function that takes the `Call`, and all the arguments as one dict."""

    def __init__(self, function: Function) -> None:
        self.function, self.call_parameter, self.parameters, self.takes_any = function, None, {}, True

    def bind(self, call: Call, arguments: dict[str, Any]) -> Callable[[], Any]:
        return lambda: self.function(call, arguments)


class _Borrowed(Signature):
    """Another tool's lookup or undo, which expects that tool's types and defaults, and would misread plain JSON."""

    def __init__(self, companion: Signature, lender: Signature) -> None:
        vars(self).update(vars(companion))
        self._lent = [each for each in lender.parameters.values() if self.takes_any or each.name in self.parameters]

    def bind(self, call: Call, arguments: dict[str, Any]) -> Callable[[], Any]:
        def run() -> Any:
            typed = {
                each.name: converted(arguments[each.name], each.annotation) if each.name in arguments else each.default
                for each in self._lent
                if each.name in arguments or each.default is not each.empty
            }
            return Signature.bind(self, call, arguments | typed)()

        return run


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
        self.lookup_signature, self.undo_signature = (
            _Borrowed(each, model.signature) if each and not isinstance(model, DynamicTool) else each
            for each in (model.lookup_signature, model.undo_signature)
        )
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
        return arguments, canonical_json(arguments)

    def defaults(self, stated: dict[str, Any], received: dict[str, Any]) -> list[Default]:
        """Its function fills them in itself, so they are known only from its schema."""
        properties = self._schema["properties"].items()
        defaults = {name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each}
        return [found for name, value in defaults.items() if name not in stated for found in recordable([name], value)]

    def in_effect(self, received: dict[str, Any]) -> bytes:
        return canonical_json({path[0]: value for path, value in self.defaults(received, received)} | received)
