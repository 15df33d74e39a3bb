"""Turns a recorded value back into the type that its function's annotation names."""

import base64
import collections.abc
import inspect
import logging
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

logger = logging.getLogger(__name__)

_AWAITABLES = collections.abc.Awaitable, collections.abc.Coroutine


def returned_by(function: Callable[..., Any]) -> Any:
    """`Any` if it names no type that can be read. A class gives itself."""
    function = inspect.unwrap(getattr(function, "func", function))
    if isinstance(function, type):
        return function
    annotation = getattr(function, "__annotations__", {}).get("return", Any)
    if isinstance(annotation, str):
        holder = SimpleNamespace(__annotations__={"return": annotation})
        try:
            annotation = typing.get_type_hints(holder, function.__globals__, include_extras=True)["return"]
        except Exception:  # such as a name that is imported only for type checkers
            return Any
    return typing.get_args(annotation)[-1] if typing.get_origin(annotation) in _AWAITABLES else annotation


def _decode(kind: type, value: object) -> object:
    if hasattr(kind, "model_validate_json"):  # pydantic, without importing it
        return kind.model_validate_json(msgspec.json.encode(value), by_name=True)
    if issubclass(kind, Path) and isinstance(value, str):
        return kind(value)
    raise TypeError(f"Expected `{kind.__name__}`")


def _with_bytes(value: Any) -> Any:
    """As a receipt holds them."""
    if isinstance(value, dict):
        if value.keys() == {"base64"} and isinstance(value["base64"], str):
            return base64.b64decode(value["base64"])
        return {key: _with_bytes(item) for key, item in value.items()}
    return [_with_bytes(item) for item in value] if isinstance(value, list) else value


def converted(value: Any, kind: Any) -> Any:
    """Raises ValueError or TypeError if it does not fit."""
    if kind is Any:
        return value
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, kind, dec_hook=_decode, str_keys=True)
    return msgspec.convert(_with_bytes(value), kind, dec_hook=_decode, str_keys=True)


def as_type(value: Any, kind: Any, name: str) -> Any:
    """What does not fit stays JSON: it is on record, as a person's word may be, and the program must get past it."""
    try:
        return converted(value, kind)
    except (ValueError, TypeError, NameError) as error:
        logger.warning("the result of %r stays JSON, since it does not fit its annotation: %s", name, error)
        return value
