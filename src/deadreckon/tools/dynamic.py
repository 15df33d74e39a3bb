"""Tools whose arguments are known only as JSON, such as a framework's or an MCP server's."""

from collections.abc import Callable
from typing import Any

from deadreckon.tools import contract_terms
from deadreckon.tools.arguments import converted
from deadreckon.tools.definition import Call, Signature, Tool

Function = Callable[[Call, dict[str, Any]], Any]


class _Borrowed(Signature):
    """Another tool's lookup or undo, which expects that tool's types and defaults, and would misread plain JSON."""

    def __init__(self, companion: Signature, lender: Signature) -> None:
        super().__init__(companion.function)
        self._companion, self.parameters, self.takes_any = companion, companion.parameters, companion.takes_any
        self._lent = [each for each in lender.parameters.values() if self.takes_any or each.name in self.parameters]

    def bind(self, call: Call, arguments: dict[str, Any]) -> Callable[[], Any]:
        def run() -> Any:
            typed = {
                each.name: converted(arguments[each.name], each.annotation) if each.name in arguments else each.default
                for each in self._lent
                if each.name in arguments or each.default is not each.empty
            }
            return self._companion.bind(call, arguments | typed)()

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
        super().__init__(name, function, description, terms)
        self._schema |= parameters or {}
        if parameters and (self._contract.when or self._contract.batch):
            self._contract = contract_terms.fitted(name, self._contract, self._schema)
        if like is not None:
            self.listing = like.listing
            self._contract, self._reach, self.revoke_signature = like._contract, like._reach, like.revoke_signature
            self.lookup_signature, self.undo_signature = (
                each and _Borrowed(each, like.signature) for each in (like.lookup_signature, like.undo_signature)
            )
