"""A request's arguments: its JSON or form body, its query, and the named segments of its path."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from deadreckon.projections.decide.placeholders import comparable
from deadreckon.schemas.gateway import Sending
from deadreckon.schemas.values import problem_with

_FORM = "application/x-www-form-urlencoded"
_EACH = "*"


class Arguments(NamedTuple):
    values: dict[str, Any]
    """It lacks those in `torn`."""
    torn: set[str]
    """Names with two values in different places. Nobody knows which the service takes."""
    repeated: set[str]
    """Names that a form gives several times. They count as a list, though a service may take only one."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name is there twice")
    return found


def _nested(fields: list[tuple[list[str], str]]) -> Any:
    """As `a[b]=1`, `a[0]=1` and `a[]=1` are commonly read."""
    if all(steps in ([], [""]) for steps, _ in fields):
        return fields[0][1] if fields[0][0] == [] and len(fields) == 1 else [value for _, value in fields]
    below = defaultdict(list)
    for steps, value in fields:
        if not steps or not steps[0]:
            raise ValueError("services read this in different ways")
        below[steps[0]].append((steps[1:], value))
    found = {name: _nested(each) for name, each in below.items()}
    return list(found.values()) if list(found) == list(map(str, range(len(found)))) else found


def _form(data: bytes, repeated: set[str]) -> dict[str, Any]:
    fields, seen = defaultdict(list), set()
    for name, value in parse_qsl(data.decode(), keep_blank_values=True, errors="strict"):
        first, *steps = re.split(r"\]?\[", name[:-1]) if name.endswith("]") and "[" in name else [name]
        repeated |= {first} if name in seen and not name.endswith("[]") else set()
        seen.add(name)
        fields[first].append((steps, value))
    return {name: _nested(each) for name, each in fields.items()}


def _body(body: bytes, content_type: str, repeated: set[str]) -> dict[str, Any]:
    """`curl -d` calls JSON a form, unless it is told otherwise."""
    if (text := body.decode("utf-8-sig").strip()).startswith(("{", "[")):
        value = json.loads(text, object_pairs_hook=_unique)
        return value if isinstance(value, dict) else {"body": value}
    if text and not (content_type.lower().startswith(_FORM) and "=" in text):
        raise ValueError("it is neither JSON nor a form")
    return _form(body, repeated) if text else {}


def read(request: Sending, segments: Mapping[str, str]) -> Arguments | None:
    """None if the body is too large, or any of it cannot be read."""
    found = Arguments({}, set(), set())
    try:
        if request.body is None:
            return None
        places = [_body(request.body, request.content_type, found.repeated), _form(request.query, found.repeated)]
    except (ValueError, RecursionError):
        return None
    if any(map(problem_with, places)):
        return None
    for name, value in (each for place in (*places, segments) for each in place.items()):
        if name in found.values and comparable(found.values[name]) != comparable(value):
            found.torn.add(name)
        found.values.setdefault(name, value)
    return found._replace(values={name: each for name, each in found.values.items() if name not in found.torn})


def is_clear(given: Arguments, paths: Iterable[str]) -> bool:
    """Whether the service can have read these paths in only one way."""
    unsure = given.torn | given.repeated
    return not any(unsure if not path else {path, path.partition(".")[0]} & unsure for path in paths)


def _pruned(value: Any, paths: list[list[str]]) -> Any:
    def below(*names: str) -> list[list[str]]:
        return [path[1:] for path in paths if path[0] in names]

    if [] in paths:
        return value
    if isinstance(value, dict):
        return {name: _pruned(each, below(name)) for name, each in value.items() if below(name)}
    if isinstance(value, list) and paths:
        return [_pruned(each, below(_EACH, str(n), str(n - len(value)))) for n, each in enumerate(value)]
    return None


def named(values: dict[str, Any], paths: Iterable[str], batch: str | None) -> Any:
    """Only what these placeholders read."""
    starts = {"arguments": [], "item": [*(batch or "").split("."), _EACH]}
    steps = (path.split(".") for path in paths)
    return _pruned(values, [[*starts[source], *rest] for source, *rest in steps if source in starts])
