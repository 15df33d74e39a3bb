"""A tool's arguments: their JSON Schema, their types, and the form in which equal ones are equal."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import msgspec

from deadreckon.errors import ToolError

Shape = tuple[type[msgspec.Struct], dict[str, Any]]
"""A struct with a field for each parameter, and its schema."""

_STRUCT_NAME = "DeadreckonArguments"  # no parameter's type may have the same


def _decode_model(kind: type, value: object) -> object:
    if hasattr(kind, "model_validate"):  # pydantic, without importing it
        return kind.model_validate(value)
    if issubclass(kind, Path) and isinstance(value, str):
        return kind(value)
    raise TypeError(f"Expected `{kind.__name__}`")


def converted(value: object, kind: Any) -> Any:
    """JSON as that type. Raises msgspec.ValidationError."""
    return msgspec.convert(value, kind, dec_hook=_decode_model)


def _canonical(value: Any) -> Any:
    """Plain values, with every default filled in and every set in order."""
    if isinstance(value, msgspec.Struct):
        return _canonical(msgspec.structs.asdict(value))
    if is_dataclass(value):
        return {field.name: _canonical(getattr(value, field.name)) for field in fields(value)}
    if hasattr(value, "model_dump"):
        return _canonical(value.model_dump())
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value), key=repr)
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return msgspec.to_builtins(value, enc_hook=str)


def canonical_json(value: object) -> bytes:
    return msgspec.json.encode(_canonical(value), order="sorted")


_shapes: dict[object, Shape] = {}


def shape_of(name: str, function: Callable[..., Any], parameters: tuple[inspect.Parameter, ...]) -> Shape:
    """Kept by code and parameters, since the built-in tools are made anew for each lease."""
    key = getattr(function, "__code__", None), parameters
    with suppress(KeyError, TypeError):  # a default may not be hashable
        return _shapes[key]
    arguments = _arguments_struct(name, parameters)
    shape = arguments, _schema(name, arguments)
    with suppress(TypeError):
        _shapes[key] = shape
    return shape


def _arguments_struct(name: str, parameters: Iterable[inspect.Parameter]) -> type[msgspec.Struct]:
    def field(parameter: inspect.Parameter) -> Any:
        default = parameter.default
        if default is parameter.empty:
            return parameter.name, parameter.annotation
        if isinstance(default, list | dict | set):
            default = msgspec.field(default_factory=default.copy)
        return parameter.name, parameter.annotation, default

    specs = [field(parameter) for parameter in parameters]
    try:
        return msgspec.defstruct(_STRUCT_NAME, specs, kw_only=True, forbid_unknown_fields=True)
    except TypeError as error:
        raise ToolError(f"{name}: {error}") from error


def _schema(name: str, arguments: type[msgspec.Struct]) -> dict[str, Any]:
    borrowed: dict[str, Any] = {}

    def hook(kind: type) -> dict[str, Any]:
        if hasattr(kind, "model_json_schema"):
            schema: dict[str, Any] = kind.model_json_schema()
            borrowed.update(schema.pop("$defs", {}))
            return schema
        if issubclass(kind, Path):
            return {"type": "string"}
        raise TypeError(f"{kind.__name__} has no JSON form")

    try:
        definitions = msgspec.json.schema(arguments, schema_hook=hook)["$defs"] | borrowed
    except TypeError as error:
        raise ToolError(f"{name}: {error}. Use JSON types, dataclasses or pydantic models as parameters.") from error
    schema: dict[str, Any] = definitions.pop(_STRUCT_NAME)
    schema.pop("title", None)
    return schema | ({"$defs": definitions} if definitions else {})
