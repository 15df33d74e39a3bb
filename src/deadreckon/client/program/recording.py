"""A program's values and errors as JSON. What would come back as something else is refused."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from deadreckon.errors import UsageError
from deadreckon.schemas.values import problem_with
from deadreckon.storage.jsonable import jsonable
from deadreckon.tools.arguments import arrives_whole, holds_secret, plain
from deadreckon.tools.definition import InvalidArguments, Tool


def as_json(value: object, what: str, *, by_alias: bool = False, escaping: bool = False) -> Any:
    """With `escaping`, text that is not valid Unicode is kept in escapes, since a model's words cannot be refused."""
    try:
        result = plain(value, by_alias=by_alias)
        result = _escaped(result) if escaping else result
        problem = problem_with(result)
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error)
    if problem is not None:
        raise UsageError(f"{what} cannot be recorded: {problem}. Use JSON types, dataclasses or pydantic models.")
    return msgspec.json.decode(msgspec.json.encode(result))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def arguments_for(tool: Tool[..., Any], given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """As the JSON from which the tool gets just what was given. Every attempt is made from that."""
    what = f"the arguments of {name!r}"
    if secret := next((key for key, value in given.items() if holds_secret(value)), None):
        raise UsageError(
            f"{what} hold a secret in {secret}, which the log must not have. Have the tool read it itself."
        )
    problem = ""
    for by_alias in (False, True):
        arguments: dict[str, Any] = as_json(dict(given), what, by_alias=by_alias)
        try:
            received = tool.validate(arguments)[0]
        except InvalidArguments as error:
            takes = ", ".join(map(str, tool.signature.parameters.values()))
            problem = problem or f"do not fit {tool.name}({takes}): {error}"
            continue
        if not (changed := [key for key, value in given.items() if not arrives_whole(value, received[key])]):
            return arguments
        problem = (
            f"would not reach {tool.name} as they are: {changed[0]} comes back from JSON as something else. "
            "Annotate the parameter with its exact type, or pass plain values."
        )
    raise UsageError(f"{what} {problem}")


def error_as_json(error: Exception, own_module: str | None = None) -> dict[str, Any] | None:
    """None if it cannot be made again from JSON."""
    with suppress(Exception):
        reduced: Any = error.__reduce__()
        parts = [list(reduced[1]), dict(*reduced[2:])]
        described = {"class": _class_name(type(error), own_module), "arguments": parts[0], "state": parts[1]}
        if repr(jsonable(parts)) == repr(parts) and repr(error_from_json(described, own_module)) == repr(error):
            return described
    return None


def error_from_json(described: Mapping[str, Any], own_module: str | None = None) -> Exception | None:
    """Only a class that the program has already loaded is used."""
    kinds = [kind for kind in _subclasses(Exception) if _class_name(kind, own_module) == described["class"]]
    if not kinds:
        return None
    try:
        error = kinds[-1](*described["arguments"])
    except Exception:  # its constructor takes other arguments than it keeps
        error = kinds[-1].__new__(kinds[-1])
    if not isinstance(error, OSError):  # whose arguments leave out the file's name
        error.args = tuple(described["arguments"])
    vars(error).update(described["state"])
    return error


def _class_name(kind: type, own_module: str | None) -> str:
    """A registered program's own module has another name after each edit, and in each way of serving it."""
    return f"{'' if kind.__module__ == own_module else kind.__module__}:{kind.__qualname__}"


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for each in type.__subclasses__(kind):
        yield from _subclasses(each)
