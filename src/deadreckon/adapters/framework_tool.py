"""A framework's tool, whose defaults are known from its validation: a schema lacks those that a factory makes."""

from typing import Any

from deadreckon.tools.defaults import Default, left_out, recordable, restated
from deadreckon.tools.definition import Rejected
from deadreckon.tools.dynamic import DynamicTool

UNFIT = "the defaults of its first attempt no longer fit the tool"


class FrameworkTool(DynamicTool):
    validated: Any = None
    """This call's arguments as the framework made them: a model, or a dict by parameter."""

    def _left_out(self, stated: dict[str, Any], validated: Any) -> list[Default]:
        if not isinstance(validated, dict):
            return list(left_out(stated, validated, []))
        found = [each for each in super().defaults(stated, stated) if each[0][0] not in validated]
        for name in filter(validated.__contains__, self._schema["properties"]):
            value = validated[name]
            found += left_out(stated[name], value, [name]) if name in stated else recordable([name], value)
        return found

    def defaults(self, stated: dict[str, Any], received: dict[str, Any]) -> list[Default]:
        return self._left_out(stated, {} if self.validated is None else self.validated)

    def pinned(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A framework that has a model of the arguments builds it anew for each attempt. These give it the same."""
        if not hasattr(self.validated, "model_validate"):
            return arguments
        try:
            now = self._left_out(arguments, self.validated.model_validate(arguments))
        except ValueError as error:
            raise Rejected(f"{UNFIT}: {error}") from error
        pinned: dict[str, Any] = restated(arguments, self.defaults(arguments, arguments), now)[0]
        return pinned
