"""Any Python value as strict JSON. This never fails: a receipt must not be lost for its shape."""

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from deadreckon.schemas import limits


def as_text(data: bytes) -> str:
    """Valid text for any bytes. NUL is escaped too, because many programs stop at one."""
    return data.decode(errors="backslashreplace").replace("\0", "\\x00")


def jsonable(value: object) -> Any:
    try:
        return _convert(value, limits.NESTING_LEVELS, set())
    except Exception:
        return f"<{type(value).__name__} that cannot be shown>"


def _convert(value: object, levels: int, ancestors: set[int]) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int):
        if -(2**63) <= value < 2**64:
            return int(value)
        return str(value) if value.bit_length() < 10_000 else hex(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return {"base64": base64.b64encode(value).decode()}
    if levels == 0 or id(value) in ancestors:
        return "<nested too deeply>"
    ancestors.add(id(value))
    try:
        if isinstance(value, Mapping):
            return {_key(key): _convert(item, levels - 1, ancestors) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [_convert(item, levels - 1, ancestors) for item in value]
        return _convert(_plain(value), levels - 1, ancestors)
    finally:
        ancestors.discard(id(value))


def _key(key: object) -> str:
    return (key if isinstance(key, str) else str(key)).encode(errors="backslashreplace").decode()


def _plain(value: Any) -> object:
    try:
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if hasattr(value, "model_dump"):
            return value.model_dump()
        return msgspec.to_builtins(value, enc_hook=repr)
    except Exception:
        return f"<{type(value).__name__} that cannot be shown>"
