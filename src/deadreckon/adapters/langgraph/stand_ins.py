"""MessagePack has no lone surrogates and no integers past 64 bits. These are stored as marked text, and come back."""

import re
from typing import Any

from deadreckon.adapters.odd_text import with_leaves

_MARK = "\ufdd0\ufdef"
"""Noncharacters, which Unicode sets aside for a program's own use."""
_ODD = re.compile(f"[\ud800-\udfff]|{_MARK[0]}(?={_MARK[1]})")
_CHARACTER = re.compile(f"{_MARK}u([0-9a-f]{{4}})")
_INTEGER = re.compile(f"{_MARK}i(-?[0-9a-f]+)")


def is_marked(data: bytes) -> bool:
    return _MARK.encode() in data


def marked(value: Any) -> Any:
    def mark(leaf: str | int) -> str | int:
        if isinstance(leaf, str):
            return _ODD.sub(lambda odd: f"{_MARK}u{ord(odd[0]):04x}", leaf)
        return leaf if -(2**63) <= leaf < 2**64 else f"{_MARK}i{leaf:x}"

    return with_leaves(value, mark)


def unmarked(value: Any) -> Any:
    def restore(leaf: str | int) -> str | int:
        if not isinstance(leaf, str):
            return leaf
        if integer := _INTEGER.fullmatch(leaf):
            return int(integer[1], 16)
        return _CHARACTER.sub(lambda code: chr(int(code[1], 16)), leaf)

    return with_leaves(value, restore)
