"""The values that a call gets without stating them. They are recorded, since a deploy may change them."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from deadreckon.tools.arguments import canonical_json, fields_of, holds_secret, plain

Default = tuple[list[str | int], Any]
"""The path to an argument that the caller left out, and the value that it had, as JSON."""

_SECRET = re.compile(r"secret|passw|passphrase|credential|dsn|(api|access|private|signing)[_-]?key", re.I)
# These also name what is no secret, such as a currency.
_TOKEN = re.compile(r"token(?![si])|auth(?!or(?!i[sz]))|^key$", re.I)
_SHORTEST_TOKEN = 6


def looks_like_credential(name: str, value: str) -> bool:
    return bool(_SECRET.search(name) or (_TOKEN.search(name) and len(value) >= _SHORTEST_TOKEN))


def recordable(path: list[str | int], value: object) -> Iterator[Default]:
    """A credential must stay out of the log, and a resend should have today's."""
    if holds_secret(value) or (
        isinstance(value, str) and (looks_like_credential(str(path[-1]), value) or "@" in value.partition("://")[2])
    ):
        return
    with suppress(TypeError, ValueError, RecursionError):  # such as a connection, which is no part of the request
        yield path, msgspec.json.decode(msgspec.json.encode(plain(value, by_alias=True)))


def left_out(stated: Any, received: Any, path: list[str | int]) -> Iterator[Default]:
    """What `received`, which was made from the JSON `stated`, has beyond it."""
    if isinstance(stated, dict) and (fields := fields_of(received)) is not None:
        for field in fields:
            if (key := next((key for key in field.keys if key in stated), None)) is not None:
                yield from left_out(stated[key], field.value, [*path, key])
            elif field.keys:
                yield from recordable([*path, field.keys[0]], field.value)
    elif isinstance(stated, dict) and isinstance(received, dict):
        for (key, each), value in zip(stated.items(), received.values(), strict=False):
            yield from left_out(each, value, [*path, key])
    elif isinstance(stated, list) and isinstance(received, list | tuple):
        for index, (each, value) in enumerate(zip(stated, received, strict=False)):
            yield from left_out(each, value, [*path, index])


def added(stated: dict[str, Any], received: dict[str, Any]) -> list[Default]:
    """What the values of a function's parameters have beyond the arguments that were stated."""
    found: list[Default] = []
    for name, value in received.items():
        found += left_out(stated[name], value, [name]) if name in stated else recordable([name], value)
    return found


def restated(stated: Any, then: list[Default], now: list[Default]) -> tuple[Any, list[str]]:
    """The arguments with each default that has changed put back, and the names of those that the tool has lost."""
    today, arguments, lost = {tuple(path): canonical_json(value) for path, value in now}, copy.deepcopy(stated), []
    for path, value in then:
        if tuple(path) not in today:
            lost.append(".".join(map(str, path)))
        elif today[tuple(path)] != canonical_json(value):
            place = arguments
            for key in path[:-1]:
                place = place[key]
            place[path[-1]] = value
    return arguments, lost


def gained(then: list[Default], now: list[Default]) -> list[str]:
    """The parameters that have come since, but for those whose default says nothing."""
    known = {tuple(path) for path, _ in then}
    return [".".join(map(str, path)) for path, value in now if value and tuple(path) not in known]
