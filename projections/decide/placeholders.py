"""Paths into JSON, and the placeholders such as `{arguments.to}` that a contract's terms may hold."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

_PATH = r"\w+(?:\.[^.{}|]+)*"
_PLACEHOLDER = re.compile(rf"\{{({_PATH}(?: *\| *{_PATH})*)\}}")
_LONGEST_MEMBER = 4096
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d:.Z+-]+", re.I)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,39})(\.\d{1,40})?")


class Missing(LookupError):
    """Its argument is the path that leads nowhere."""


def at(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:  # a name may have a dot
        return value[path]
    try:
        for step in filter(None, path.split(".")):
            value = value[int(step)] if isinstance(value, list) else value[step]
    except (LookupError, TypeError, ValueError):
        raise Missing(path) from None
    return value


def first_at(value: Any, *paths: str) -> Any:
    """None if none of them has a value."""
    for path in paths:
        with suppress(Missing):
            if (found := at(value, path)) is not None:
                return found
    return None


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text) is not None


def replaced(template: Any, read: Callable[[list[str]], Any]) -> Any:
    """`read` gets a placeholder's alternatives. One that stands alone keeps its value's type."""

    def value_of(match: re.Match[str]) -> Any:
        return read([path.strip() for path in match[1].split("|")])

    if isinstance(template, dict):
        return {name: replaced(each, read) for name, each in template.items()}
    if isinstance(template, list | tuple):
        return [replaced(each, read) for each in template]
    if not isinstance(template, str):
        return template
    if whole := _PLACEHOLDER.fullmatch(template):
        return value_of(whole)
    return _PLACEHOLDER.sub(lambda match: str(value_of(match)), template)


def filled(template: Any, sources: Mapping[str, Any]) -> Any:
    def read(paths: list[str]) -> Any:
        found = first_at(sources, *paths)
        return at(sources, paths[0]) if found is None else found

    return replaced(template, read)


def used(template: Any) -> list[list[str]]:
    """Each placeholder, as its alternatives."""
    found: list[list[str]] = []
    replaced(template, found.append)
    return found


def sources_of(template: Any) -> set[str]:
    return {path.partition(".")[0] for paths in used(template) for path in paths}


def _as_member(value: Any) -> str:
    """Each level's `repr` doubles the escapes of the one below, so a long one goes by its digest."""
    text = comparable(value)
    is_long = len(text) > _LONGEST_MEMBER and isinstance(value, dict | list | tuple)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest() if is_long else text


def comparable(value: Any) -> str:
    """Equal for values that a service may give back for each other: in another case, spacing, order or form."""
    if isinstance(value, dict):
        return repr(sorted((name, _as_member(each)) for name, each in value.items())) if value else ""
    if isinstance(value, list | tuple):
        return ",".join(sorted(map(comparable, value)))
    text = "" if value is None else str(value)
    if _MOMENT.fullmatch(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text.upper())
            return (time.astimezone(UTC) if time.tzinfo else time).isoformat()
    with suppress(ValueError):  # a character's number with thousands of digits
        text = html.unescape(text)
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if _NUMBER.fullmatch(text):
        return format(Decimal(text), "f").rstrip("0").rstrip(".") if "." in text else text
    if "@" in text and all(re.fullmatch(r" ?[^ @]+@[^ @]+ ?", each) for each in re.split("[,;]", text)):
        return ",".join(sorted(each.strip() for each in re.split("[,;]", text)))
    return text
