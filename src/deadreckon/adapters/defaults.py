"""A schema lacks the defaults that a factory makes, and a strict one those that are None. The ledger needs them all."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, SecretStr
from pydantic_core import from_json, to_json

from deadreckon.storage.jsonable import problem_with

_HIDDEN = str(SecretStr("secret")).encode()


def with_defaults(schema: Mapping[str, Any], sent: Mapping[str, Any], validated: Mapping[str, Any]) -> dict[str, Any]:
    """The schema, with the value that validation gave to each parameter that was not sent, if JSON can hold it."""
    properties = dict(schema.get("properties", {}))
    for name in properties.keys() & validated.keys() - sent.keys():
        with suppress(ValueError):
            if _HIDDEN in (written := to_json(validated[name])) or problem_with(value := from_json(written)):
                properties[name] = {key: each for key, each in properties[name].items() if key != "default"}
            else:
                properties[name] = properties[name] | {"default": value}
    return {**schema, "properties": properties}


def values_of(model: BaseModel) -> dict[str, Any]:
    """By the names in its schema."""
    return {field.alias or name: getattr(model, name) for name, field in type(model).model_fields.items()}
