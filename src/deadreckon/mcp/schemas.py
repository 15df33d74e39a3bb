"""A server's tool checks its arguments against the server's schema, which may be out of date."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from deadreckon.schemas.values import shorten
from deadreckon.tools.definition import InvalidArguments
from deadreckon.tools.dynamic import DynamicTool

Schema = dict[str, Any]


def without(schema: Schema, argument: str | None) -> Schema:
    properties = {name: each for name, each in (schema.get("properties") or {}).items() if name != argument}
    required = {"required": [name for name in schema["required"] if name != argument]} if "required" in schema else {}
    return schema | {"properties": properties} | required


def _may_be_renaming(error: ValidationError) -> bool:
    """It is about which fields an object has, and the object has one that the schema does not know."""
    schema, given = error.schema, error.instance
    if error.validator not in ("required", "additionalProperties") or not isinstance(schema, dict):
        return False
    return isinstance(given, dict) and bool(given.keys() - schema.get("properties", {}))


def _errors(schema: Schema, arguments: dict[str, Any]) -> Iterator[ValidationError]:
    kind = validator_for(schema, Draft202012Validator)
    with suppress(SchemaError, Unresolvable):  # a schema that we cannot use is the server's to apply
        kind.check_schema(schema)
        yield from kind(schema, registry=Registry()).iter_errors(arguments)


class ServerTool(DynamicTool):
    refusal_is_known = False
    """The contract can tell the server's refusal from a lost call, so the server may judge a field that is new."""
    latest_schema: Callable[[], Schema | None] = staticmethod(lambda: None)

    def _misfit(self, schema: Schema, arguments: dict[str, Any]) -> ValidationError | None:
        errors = (each for each in _errors(schema, arguments) if not (self.refusal_is_known and _may_be_renaming(each)))
        found: ValidationError | None = best_match(errors)
        return found

    def validate(self, arguments: object) -> tuple[dict[str, Any], bytes]:
        """Checked here, since a server's own complaint may not prove that nothing happened."""
        validated = super().validate(arguments)
        if (error := self._misfit(self._schema, validated[0])) and (latest := self.latest_schema()) is not None:
            error = self._misfit(latest, validated[0])
        if error is not None:
            raise InvalidArguments(f"{shorten(error.message, 300)} - at `{error.json_path}`")
        return validated

    def as_received(self, arguments: object) -> dict[str, Any]:
        return super().validate(arguments)[0]
