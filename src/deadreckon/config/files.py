"""Files that a person typed: read in spite of ordinary variations, and refused with the place and the remedy."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from deadreckon.errors import UsageError

T = TypeVar("T", bound=Struct)

_SAVE_AS_UTF8 = "It may be UTF-16 or Latin-1. Save it as UTF-8."


def decoded(data: bytes, source: object) -> str:
    """What a person typed, in a file or on stdin. `source` names it in the error."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source} is not UTF-8 text (see line {line}). {_SAVE_AS_UTF8}") from error
    if "\0" in text:  # valid in UTF-8, and what UTF-16 without its mark looks like
        raise UsageError(f"{source} is not UTF-8 text (it has NUL bytes). {_SAVE_AS_UTF8}")
    return text


def read_text(path: Path) -> str:
    try:
        return decoded(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error


def known_keys(table: Mapping[str, Any], names: Iterable[str], where: str) -> dict[str, Any]:
    known = {}
    for written, value in table.items():
        name = written.lower().replace("-", "_")
        if name not in names:
            close = difflib.get_close_matches(name, list(names), n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(names)}."
            raise UsageError(f"{where}: there is no setting {written!r}. {remedy}")
        if name in known:
            raise UsageError(f"{where}: {name} is there twice, once as {written!r}. Spell it one way.")
        known[name] = value
    return known


def as_table(value: object, kind: type[Struct], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table, with some of: {', '.join(kind.__struct_fields__)}")
    return known_keys(value, kind.__struct_fields__, where)


def as_struct(table: dict[str, Any], kind: type[T], where: str, remedy: str = "") -> T:
    try:
        return msgspec.convert(table, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where} is not valid: {error}" + (f". {remedy}" if remedy else "")) from error
