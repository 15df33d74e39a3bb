"""Lone surrogates are legal in Python and in JSON, but UTF-8 has no form for them, so no request can hold one."""

import copy
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, TypeVar, cast

from deadreckon.storage.jsonable import jsonable

T = TypeVar("T")


def with_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """With each string and integer changed, also in dataclasses and pydantic models. What stays is not copied."""
    if type(value) in (str, int):
        return value if (changed := change(value)) == value else changed
    if isinstance(value, dict):
        pairs = [(with_leaves(key, change), with_leaves(item, change)) for key, item in value.items()]
        same = all(new[0] is old[0] and new[1] is old[1] for new, old in zip(pairs, value.items(), strict=True))
        return value if same else dict(pairs)
    if isinstance(value, list | tuple | set | frozenset):
        items = [with_leaves(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    is_send = type(value).__name__ == "Send"  # LangGraph's, which is a record in all but its declaration
    if isinstance(value, type) or not (is_dataclass(value) or hasattr(value, "model_dump") or is_send):
        return value
    names = [*(getattr(value, "__dict__", None) or getattr(value, "__slots__", ())), "__pydantic_extra__"]
    fields = [getattr(value, name, None) for name in names]
    if (changed := with_leaves(fields, change)) is fields:
        return value
    value = copy.copy(value)
    for name, new, old in zip(names, changed, fields, strict=True):
        if new is not old:
            object.__setattr__(value, name, new)
    return value


def escaped(value: T) -> T:
    """With each lone surrogate spelled out, as in a receipt."""
    return cast(T, with_leaves(value, lambda leaf: leaf if isinstance(leaf, int) or leaf.isascii() else jsonable(leaf)))
