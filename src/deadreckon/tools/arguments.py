"""A tool's arguments: their JSON Schema, their types, and the form in which equal ones are equal."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from deadreckon.errors import ToolError
from deadreckon.schemas import limits

Shape = tuple[type[msgspec.Struct], dict[str, Any]]
"""A struct with a field for each parameter, and its schema."""

_STRUCT_NAME = "DeadreckonArguments"  # no parameter's type may have the same


def _decode_model(kind: type, value: object) -> object:
    if hasattr(kind, "model_validate_json"):  # pydantic, without importing it
        return kind.model_validate_json(msgspec.json.encode(value))
    if issubclass(kind, Path) and isinstance(value, str):
        return kind(value)
    raise TypeError(f"Expected `{kind.__name__}`")


def converted(value: object, kind: Any) -> Any:
    """JSON as that type. Raises msgspec.ValidationError."""
    result = msgspec.convert(value, kind, dec_hook=_decode_model)
    _refuse_ignored(value, result)
    return result


class Field(NamedTuple):
    name: str
    keys: tuple[str, ...]
    """Under which JSON gives it."""
    value: Any


def fields_of(value: Any) -> list[Field] | None:
    """Of a struct, a dataclass or a pydantic model; None for anything else."""
    if isinstance(value, msgspec.Struct):
        names = zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True)
        return [Field(name, (key,), getattr(value, name)) for name, key in names]
    if is_dataclass(value) and not isinstance(value, type):
        return [Field(each.name, (each.name,), getattr(value, each.name, None)) for each in fields(value)]
    if isinstance(value, type) or not hasattr(value, "model_fields_set"):
        return None
    by_name = value.model_config.get("populate_by_name") or value.model_config.get("validate_by_name")
    found = []
    for name, info in type(value).model_fields.items():
        alias = info.validation_alias or name
        keys = (*getattr(alias, "choices", [alias]), *([name] if by_name else []))
        found.append(Field(name, tuple(key for key in keys if isinstance(key, str)), getattr(value, name, None)))
    return found + [Field(name, (name,), each) for name, each in (value.model_extra or {}).items()]


def _refuse_ignored(stated: Any, received: Any) -> None:
    """Models and dataclasses pass over a key that they do not know, and the tool would get a default in its place."""
    if not isinstance(stated, (dict, list)):
        return
    if isinstance(stated, dict) and (found := fields_of(received)) is not None:
        values = {key: field.value for field in found for key in field.keys}
        tag = getattr(getattr(received, "__struct_config__", None), "tag_field", None)
        derived = getattr(type(received), "model_computed_fields", ())
        # A model with a validator of its own, or with a path for an alias, may read any key.
        validators = getattr(getattr(received, "__pydantic_decorators__", None), "model_validators", None)
        reads_any = validators or not all(field.keys for field in found)
        for key, each in stated.items():
            if key in values:
                _refuse_ignored(each, values[key])
            elif key != tag and key not in derived and not reads_any:
                raise msgspec.ValidationError(f"{type(received).__name__} has no `{key}`. It has: {', '.join(values)}")
    elif isinstance(received, dict | list | tuple) and received is not stated:
        for each, value in zip(_parts(stated), _parts(received), strict=False):
            _refuse_ignored(each, value)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return value.values() if isinstance(value, dict) else value
    return (field.value for field in fields_of(value) or ())


def holds_secret(value: Any, depth: int = 0) -> bool:
    """Whether it has one of pydantic's secret types, whose JSON is asterisks."""
    if isinstance(value, str | int | float) or depth > limits.NESTING_LEVELS:
        return False
    return hasattr(value, "get_secret_value") or any(holds_secret(each, depth + 1) for each in _parts(value))


def _private(value: Any) -> dict[str, object]:
    """A pydantic model's private attributes are in no JSON. Those that are not plain, such as locks, say nothing."""
    attributes = getattr(value, "__pydantic_private__", None) or {}
    return {name: each for name, each in attributes.items() if isinstance(each, str | int | float)}


def arrives_whole(given: Any, received: Any) -> bool:
    """Whether what was made again from its JSON says the same. A parameter with no type gets the JSON itself."""
    if (ours := fields_of(given)) is not None:
        if (theirs := fields_of(received)) is None:
            return True
        if _private(given) != _private(received):
            return False
        values = {field.name: field.value for field in theirs}
        return all(field.name in values and arrives_whole(field.value, values[field.name]) for field in ours)
    if isinstance(given, dict | list | tuple) and isinstance(received, dict | list | tuple):
        return len(given) == len(received) and all(map(arrives_whole, _parts(given), _parts(received)))
    if isinstance(given, bytes | bytearray):
        return bool(given == received)
    return type(given) is not type(received) or bool(given == received)


def plain(value: object, *, by_alias: bool = False) -> Any:
    """In JSON's types. Raises TypeError for what has none."""

    def hook(unknown: Any) -> Any:
        if hasattr(unknown, "model_dump"):  # pydantic, without importing it
            return unknown.model_dump(mode="json", **({"by_alias": True, "round_trip": True} if by_alias else {}))
        if isinstance(unknown, Path):
            return str(unknown)
        raise TypeError(f"a {type(unknown).__name__} has no JSON form")

    return msgspec.to_builtins(value, enc_hook=hook, str_keys=True)


def _canonical(value: Any) -> Any:
    """Plain values, with every default filled in and every set in order."""
    if type(value) in (str, int, float, bool):
        return value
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
