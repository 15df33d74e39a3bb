"""A contract that binds no tool is an error, since the tool that it was meant for would run without it."""

from deadreckon.adapters.ledgered import Contracts, tool_for
from deadreckon.errors import UsageError
from deadreckon.schemas.values import shorten

HAS_ITS_OWN = "is a @deadreckon.tool, and has its own. State the terms in its decorator"


class Matching:
    """The names in `contracts=`, and the ledgered tools that have been found so far."""

    def __init__(self, contracts: Contracts | None, outer: "Matching | None" = None, remedy: str = "") -> None:
        self.contracts: Contracts = {**(outer.contracts if outer else {}), **(contracts or {})}
        self._own, self._remedy = set(contracts or ()), remedy
        self._found: set[str] = outer._found if outer else set()
        self.need_approval = {name for name in self.contracts if tool_for(name, dict, self.contracts).contract.approval}

    def found(self, *names: str) -> None:
        self._found.update(names)

    @property
    def unmatched(self) -> set[str]:
        return self.contracts.keys() - self._found

    def cannot_bind(self, name: str, why: str) -> None:
        if name in self.contracts:
            raise UsageError(f"contracts= names {name}, but that contract would be ignored: {name} {why}.")

    def before_call(self, name: str) -> None:
        if name not in self.contracts:
            self.check()

    def check(self, *, only_own: bool = False) -> None:
        if strays := self.unmatched & self._own if only_own else self.unmatched:
            raise UsageError(
                f"contracts= names {', '.join(sorted(strays))}, but there is no such tool on the ledger. "
                f"There is: {shorten(', '.join(sorted(self._found)), 600) or 'none'}. "
                f"Use the name that the model calls, or drop the contract.{self._remedy}"
            )
