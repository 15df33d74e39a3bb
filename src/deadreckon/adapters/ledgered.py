"""What every adapter needs in order to put a framework's tools on the ledger. No framework is imported here."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from deadreckon.adapters.framework_tool import FrameworkTool
from deadreckon.client.program.task import BlockingTask, Task
from deadreckon.client.program.task_base import checked_tool
from deadreckon.errors import CallFailed, OutcomeUnknown, UsageError
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Payload, problem_with, shorten
from deadreckon.tools.definition import TOOL_NAME, Call, InvalidArguments, Tool

Contracts = Mapping[str, Tool[..., Any] | Mapping[str, Any]]
"""By the name that the model calls: a `@tool` whose contract, lookup and undo to borrow, or the options of `@tool`."""

_current: ContextVar[Call] = ContextVar("current_call")


def current_call() -> Call:
    """The `Call` of the framework's tool that is running: its key, attempt and workspace."""
    try:
        return _current.get()
    except LookupError:
        raise UsageError("current_call() works only inside a tool that runs through an adapter") from None


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around an adapter's imports of its framework."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this adapter needs {error.name}. Install it with: pip install 'deadreckon[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error


def ledger_name(name: str) -> str:
    """A tool's name in the ledger. One that has to be changed gets a digest, so that two never become one."""
    if TOOL_NAME.fullmatch(name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:55]}-{digest(ascii(name).encode())[:8]}"


def tool_for(
    name: str,
    function: Callable[[dict[str, Any]], Any],
    contracts: Contracts | None = None,
    schema: Mapping[str, Any] | None = None,
    validated: object = None,
) -> FrameworkTool:
    """A framework's tool as ours. `function(arguments)` is sync or async, and must let the tool's exceptions out.

    It must pass on all of `arguments`: they hold each default that has changed since the first attempt.
    """

    def run(call: Call, arguments: dict[str, Any]) -> Any:
        _current.set(call)  # each attempt has a context of its own
        return function(made.pinned(arguments))

    match given := (contracts or {}).get(name, {}):
        case Tool():
            made = FrameworkTool(ledger_name(name), run, like=checked_tool(given), parameters=dict(schema or {}))
        case Mapping():
            made = FrameworkTool(ledger_name(name), run, parameters=dict(schema or {}), **given)
        case _:
            raise UsageError(
                f'the contract of {name} must be a @deadreckon.tool, or its options, as in {{"key_ttl": 3600}}'
            )
    made.validated = validated
    return made


def schema_for(tool: Tool[..., Any], schema: Mapping[str, Any], *, strict: bool = False) -> dict[str, Any]:
    """The schema, with `repeat_of` if the repeat guard watches this tool. A strict one has no optional properties."""
    repeat, properties = tool.definition.parameters["properties"].get(REPEAT_ARGUMENT), schema.get("properties", {})
    if REPEAT_ARGUMENT in properties:
        raise UsageError(f"{tool.name}: the parameter name {REPEAT_ARGUMENT} is reserved. Rename it.")
    if repeat is None:
        return dict(schema)
    if not strict:
        return {**schema, "properties": properties | {REPEAT_ARGUMENT: repeat}}
    nullable = {"type": ["string", "null"], "description": repeat["description"].replace("Leave this out", "Pass null")}
    required = [*schema.get("required", ()), REPEAT_ARGUMENT]
    return {**schema, "properties": properties | {REPEAT_ARGUMENT: nullable}, "required": required}


def split_repeat(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The tool's own arguments, and the operation that the model means to repeat."""
    own = dict(arguments)
    return own, shorten(str(own.pop(REPEAT_ARGUMENT, None) or ""), 64) or None


def validated(tool: Tool[..., Any], arguments: dict[str, Any]) -> bytes:
    """The canonical form of what a model sent. It comes again in every run, so it must never end the program."""
    if problem := problem_with(arguments):
        raise InvalidArguments(problem)
    return tool.validate(arguments)[1]


@dataclass
class CallResult:
    """What a model may be told. Anything that needs a person is raised instead."""

    value: Any = None
    """The receipt if it is confirmed, and else the text for the model."""
    confirmed: bool = False
    failed: bool = False
    """It did not happen. With neither flag it is unknown, and must not be shown as an error."""

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else Payload(self.value).text


@contextmanager
def _told() -> Iterator[CallResult]:
    outcome = CallResult()
    try:
        yield outcome
        outcome.confirmed = True
    except InvalidArguments as error:
        outcome.value, outcome.failed = f"Not run: the arguments are not valid: {error}", True
    except CallFailed as error:
        outcome.value, outcome.failed = error.for_model, True
    except OutcomeUnknown as error:
        if error.for_model is None:
            raise
        outcome.value = error.for_model


async def perform(task: Task, name: str, tool: Tool[..., Any], arguments: Mapping[str, Any]) -> CallResult:
    """One call that a model chose, under the repeat guard. `arguments` may hold `repeat_of`."""
    own, repeat_of = split_repeat(arguments)
    with _told() as outcome:
        validated(tool, own)
        outcome.value = await task.perform(name, tool, own, guard_repeats=True, repeat_of=repeat_of)
    return outcome


def perform_blocking(task: BlockingTask, name: str, tool: Tool[..., Any], arguments: Mapping[str, Any]) -> CallResult:
    own, repeat_of = split_repeat(arguments)
    with _told() as outcome:
        validated(tool, own)
        outcome.value = task.perform(name, tool, own, guard_repeats=True, repeat_of=repeat_of)
    return outcome
