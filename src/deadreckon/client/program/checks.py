"""What a program passes to its task's methods, checked before anything is recorded."""

import inspect
import math
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
from msgspec import structs

from deadreckon.errors import BadMessage, UsageError
from deadreckon.projections.decide import wants
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.contracts import MAX_SLEEP_SECONDS
from deadreckon.schemas.values import problem_with
from deadreckon.tools import results
from deadreckon.tools.definition import Tool


def checked_function(function: object, form: str) -> None:
    if not callable(function) or isinstance(function, Tool):
        if inspect.iscoroutine(function):
            function.close()
        use = "task.call for a tool" if isinstance(function, Tool) else f'task.{form}("name", function, argument)'
        raise UsageError(
            f"a {form} takes a plain function, not yet called, so that a later run can skip it. Write {use}."
        )


def checked_child(name: str, target: object) -> Tool[..., Any]:
    if not (isinstance(target, Tool) and target.contract.starts_child):
        what = getattr(target, "name", None) or getattr(target, "__name__", repr(target))
        raise UsageError(f"{name!r} needs a @deadreckon.program or deadreckon.agent, and {what} is neither")
    return target


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise UsageError('the name comes first, as in task.call("open-ticket", create_ticket, title="...")')
    if not 0 < len(name) <= limits.CALL_NAME_CHARS or problem_with(name):
        raise UsageError(f"a name is valid Unicode of 1 to {limits.CALL_NAME_CHARS} characters, not {name[:60]!a}")
    return name


def checked_tool(tool: object) -> Tool[..., Any]:
    if not isinstance(tool, Tool):
        what = getattr(tool, "__name__", f"a {type(tool).__name__}")
        raise UsageError(f"{what} is not a tool. Put @deadreckon.tool on the function, and pass it without calling it.")
    _ = tool.contract  # refuses a contract that makes no sense
    return tool


def checked_wait(wanted: wants.Wait) -> wants.Wait:
    seconds = wanted.seconds.total_seconds() if isinstance(wanted.seconds, timedelta) else wanted.seconds
    is_sleep = wanted.topic is None and wanted.child is None
    if not is_sleep and seconds in (None, math.inf):
        seconds = None
    elif not isinstance(seconds, int | float) or not seconds <= MAX_SLEEP_SECONDS:
        raise UsageError(f"{wanted.name!r} takes a number of seconds up to {MAX_SLEEP_SECONDS}, not {seconds!r}")
    if wanted.topic and not (isinstance(wanted.topic, str) and subjects.is_name(wanted.topic)):
        raise UsageError(f"{wanted.topic!r} is not a valid topic. Use 1 to 64 of A-Z, a-z, 0-9, _ and -.")
    return structs.replace(wanted, name=checked_name(wanted.name), seconds=None if seconds is None else max(seconds, 0))


def as_message(content: Any, kind: Any, name: str) -> Any:
    """A sender with only text, as on the command line, gives JSON in it."""
    try:
        with suppress(ValueError):
            return results.converted(content, kind)
        return results.converted(msgspec.json.decode(content) if isinstance(content, str) else content, kind)
    except (ValueError, TypeError) as error:
        raise BadMessage(f"the message that {name!r} received does not fit: {error}", content) from error
